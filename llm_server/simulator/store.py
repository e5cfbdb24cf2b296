"""A model of Redis and its scripts. The tests run the same scenarios on the real ones, which keeps it true."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from llm_server.queue.leader import SILENT_SECONDS
from llm_server.scheduler import events
from llm_server.scheduler.backends import BackendState
from llm_server.scheduler.events import Action, Event
from llm_server.scheduler.jobs import Job
from llm_server.scheduler.limits import Limit, Meter
from llm_server.simulator.clock import Clock


class Run(NamedTuple):
    job: str
    backend: str


class Cancel(NamedTuple):
    job: str


class Finished(NamedTuple):
    job: str
    how: Literal["whole", "paused", "lost"]


class Elected(NamedTuple):
    token: str  # empty if it has been deposed


class ClusterChanged(NamedTuple):
    pass


Message = Event | Action | Run | Cancel | Finished | Elected | ClusterChanged


class NoLease(Exception):
    pass


class Store:
    """One method for each script."""

    def __init__(self, clock: Clock, lease: float, deliver: Callable[[str, Message], None]) -> None:
        self.clock, self.lease, self.deliver = clock, lease, deliver
        self._terms = itertools.count(1)
        self.lose_data()

    def lose_data(self) -> None:
        self._leader = ""
        self._leases: dict[str, float] = {}
        self._heartbeats: dict[str, float] = {}
        self._silent: set[str] = set()
        self._jobs: dict[str, events.Recovered] = {}
        self._backends: dict[str, BackendState] = {}
        self._busy: Counter[str] = Counter()
        self._used: dict[str, tuple[float, float, float]] = {}  # by counter: how much, when, and what drains
        self._residents: dict[str, events.ResidentsChanged] = {}

    @property
    def leader(self) -> str:
        """Its token."""
        return self._leader

    def state(self) -> list[Event]:
        jobs = sorted(self._jobs.values(), key=lambda job: not job.backend)
        used = {counter: self._read(counter) for counter in self._used}
        found = (job._replace(submitted=job.submitted._replace(used=used)) for job in jobs)
        return [*map(events.BackendChanged, self._backends.values()), *self._residents.values(), *found]

    def _tell(self, process: str, message: Message) -> None:
        if process in self._leases:
            self.deliver(process, message)

    def tell_leader(self, event: Event) -> None:
        self._tell(self._leader.partition(" ")[0], event)

    def _tell_daemons(self) -> None:
        for daemon in self._heartbeats:
            self._tell(daemon, ClusterChanged())

    def _require_lease(self, process: str) -> None:
        if process not in self._leases:
            raise NoLease

    def join(self, process: str) -> None:
        for other in self._leases:
            if other.partition(".")[0] == process.partition(".")[0]:
                self._leases[other] = 0
        self._leases[process] = self.clock.now + self.lease
        self._sweep()

    def renew(self, process: str) -> None:
        self._require_lease(process)
        self._leases[process] = self.clock.now + self.lease
        self._sweep()

    def _sweep(self) -> None:
        for process in [process for process, end in self._leases.items() if end <= self.clock.now]:
            del self._leases[process]
            if self._leader.startswith(f"{process} "):
                self._leader = ""
            for backend in self._backends.values():
                if backend.owner == process:
                    self._change(replace(backend, owner="", up=False, checked=False, silent=False))
            for name, job in list(self._jobs.items()):
                if job.daemon == process:
                    self._tell(job.submitted.front, Finished(name, "lost"))
                    self._end(name)
                else:
                    self.cancel(process, name)
            self._residents.pop(process, None)
            self._silent.discard(process)
            self.tell_leader(events.ProcessLeft(process, self._heartbeats.pop(process, self.clock.now)))
            self._tell_daemons()

    def heartbeat(self, daemon: str) -> None:
        self._require_lease(daemon)
        since = self.clock.now - SILENT_SECONDS
        is_witness, self._heartbeats[daemon] = self._heartbeats.get(daemon, 0) > since, self.clock.now
        for other, heard in self._heartbeats.items():
            if (heard <= since) != (other in self._silent) and (is_witness or other == daemon):
                self._silent ^= {other}
                for backend in self._backends.values():
                    if backend.owner == other:
                        self._change(replace(backend, silent=heard <= since))
                self._tell_daemons()
        if not self._leader or self._leader.partition(" ")[0] in self._silent:
            self._tell(self._leader.partition(" ")[0], Elected(""))
            self._leader = f"{daemon} {next(self._terms)}"
            self._tell(daemon, Elected(self._leader))

    def _change(self, backend: BackendState) -> None:
        self._backends[backend.id] = backend
        self.tell_leader(events.BackendChanged(backend))

    def claim(self, daemon: str, may_take_over: Mapping[str, bool]) -> list[str]:
        self._require_lease(daemon)
        for name, is_movable in may_take_over.items() if daemon not in self._silent else ():
            backend = self._backends.get(name) or BackendState(name)
            if not backend.owner or (backend.silent and is_movable):
                self._change(replace(backend, owner=daemon, up=False, checked=False, silent=False))
        return [name for name in may_take_over if name in self._backends and self._backends[name].owner == daemon]

    def report_backend(self, daemon: str, state: BackendState) -> None:
        if (known := self._backends.get(state.id)) and known.owner == daemon:
            self._change(replace(state, owner=daemon, checked=True, silent=known.silent))

    def report_residents(self, report: events.ResidentsChanged) -> None:
        self._require_lease(report.daemon)
        known = self._residents.get(report.daemon)
        self._residents[report.daemon] = report._replace(ordered=known.ordered if known else 0)
        self.tell_leader(self._residents[report.daemon])

    def submit(self, front: str, job: Job) -> bool:
        """Returns False if one of its quotas is used up."""
        self._require_lease(front)
        quotas = [limit for limit in job.limits if limit.window]
        used = {limit.counter: self._add(limit, 0) for limit in quotas}
        is_used_up = any(used[limit.counter] >= limit.amount and not limit.drains for limit in quotas)
        if is_used_up and not job.has_started_before:
            return False
        if job.id not in self._jobs:
            self._jobs[job.id] = events.Recovered(events.Submitted(job, front, 1, used), self.clock.now)
            self.tell_leader(self._jobs[job.id].submitted)
        return True

    def commit(self, token: str, actions: Sequence[Action]) -> bool:
        if token != self._leader:
            return False
        for action in actions:
            if isinstance(action, events.Order):
                if report := self._residents.get(action.daemon):
                    self._residents[action.daemon] = report._replace(ordered=action.number)
                    self._tell(action.daemon, action)
            elif job := self._jobs.get(action.job):
                if isinstance(action, events.Pause):
                    self._tell(job.daemon, action)
                elif isinstance(action, events.Start) and not job.daemon:
                    self._start(job, action)
                elif not job.daemon:
                    self._end(action.job)
                    self._tell(job.submitted.front, action)
        return True

    def has_room(self, start: events.Start) -> bool:
        backend = self._backends[start.backend]
        is_open = backend.available and backend.owner == start.daemon and not backend.silent
        return is_open and self._busy[backend.id] < backend.slots

    def _start(self, job: events.Recovered, start: events.Start) -> None:
        if not self.has_room(start):
            self.tell_leader(events.Refused(start.job))
            return
        self._jobs[start.job] = job._replace(backend=start.backend, daemon=start.daemon, started=self.clock.now)
        self._busy[start.backend] += 1
        self._tell(start.daemon, Run(start.job, start.backend))
        self._tell(job.submitted.front, start)

    def _end(self, name: str, ended: events.Ended | None = None) -> None:
        if backend := self._jobs.pop(name).backend:
            self._busy[backend] -= 1
        self.tell_leader(ended or events.Ended(name))

    def finish(self, daemon: str, ending: Finished, ended: events.Ended) -> None:
        if (job := self._jobs.get(ending.job)) and job.daemon == daemon:
            self._tell(job.submitted.front, ending)
            self._end(ending.job, ended)

    def cancel(self, front: str, name: str) -> None:
        if (job := self._jobs.get(name)) and job.submitted.front == front:
            if job.daemon:
                self._jobs[name] = job._replace(is_cancelled=True)
                self._tell(job.daemon, Cancel(name))
            else:
                self._end(name)

    def settle(self, request: str, quotas: Sequence[Limit], adds: Mapping[Meter, float]) -> None:
        used = {
            limit.counter: self._add(limit, adds[limit.meter]) if limit.drains or limit.counter in self._used else 0
            for limit in quotas
        }
        self.tell_leader(events.Settled(request, used))

    def _read(self, counter: str) -> float:
        used, at, drains = self._used.get(counter, (0, 0, 0))
        return max(0, used - drains * (self.clock.now - at) / 60)

    def _add(self, limit: Limit, more: float) -> float:
        self._used[limit.counter] = self._read(limit.counter) + more, self.clock.now, limit.drains
        return self._used[limit.counter][0]
