"""Loads engines and models for the jobs that wait, and unloads those in their way. `swapping` has the rules."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from llm_server.scheduler import swapping
from llm_server.scheduler.events import Action, Configured, Order, Pause, ProcessLeft, Resident, ResidentsChanged, Verb
from llm_server.scheduler.jobs import JobState
from llm_server.scheduler.lanes import EVERYONE, WaitingJobs
from llm_server.scheduler.pools import Slots
from llm_server.scheduler.swapping import Contender, State
from llm_server.settings.model import HIGHEST_PRIORITY

TICK_SECONDS = 0.1
SECONDS_TO_FINISH = 1  # what a running reply gets once its engine has to go, before it is paused
LONGEST_HEAD_START_SECONDS = 1.5
ADMIN_PRIORITY = HIGHEST_PRIORITY + 1


class Demand(NamedTuple):
    """Jobs that the same backends can take."""

    model: str
    priority: int
    jobs: int
    backends: Sequence[Slots]  # those that are available and would do, loaded or not, in the order of the config


def is_worth_loading(
    backend: Slots, load_seconds: float, demand: Demand, everything: Iterable[Demand], now: float
) -> bool:
    """Whether it can be ready for these jobs before any other, or their line would outlast its load."""
    model = demand.model

    def readiness(each: Slots) -> tuple[int, ...]:
        return (load.state != "loading", load.ready_in) if (load := each.state.pending_load(model)) else ()

    able = (each for each in demand.backends if model not in each.state.withheld)
    ranked = sorted((each for each in able if each.state.overflow is None or each is backend), key=readiness)
    ahead = ranked[: ranked.index(backend)] if backend in ranked else ranked
    if not ahead:
        return True
    serving = [each for each in ahead if model in each.state.ready_models]
    if any(len(each.jobs) < max(1, each.state.slots - max(1, each.state.reserved)) for each in serving):
        return False  # those who wait are held by limits of their own
    line = sum(each.jobs for each in everything if each.model == model and backend in each.backends)
    line -= sum(each.state.slots for each in ahead if each not in serving)
    ages = (now - job.started for each in serving for job in each.jobs.values() if job.model == model)
    pace = max(min(ages, default=0), *(each.state.seconds_per_request or 0 for each in ahead))
    return line * pace > load_seconds * sum(each.state.slots for each in ahead)


class Residency:
    """A resident, with what only the scheduler knows of it: who wants it, and when it last had work."""

    def __init__(self, daemon: str, resident: Resident, now: float) -> None:
        self.daemon, self.resident = daemon, resident
        self.state: State = resident.state
        self.since = resident.since
        self._worked: dict[int, float] = {0: now} if resident.state == "ready" else {}  # by priority
        self._wanted: tuple[float, int] | None = None  # since when, and at which priority
        self._loads_for: int | None = None  # the highest priority that has wanted it during this load

    def follow(self, daemon: str, resident: Resident, now: float) -> None:
        if resident.state != self.resident.state:
            self.enter(resident.state, now)
        self.daemon, self.resident = daemon, resident

    def enter(self, state: State, now: float) -> None:
        self.state, self.since = state, now
        self._loads_for = self._wanted[1] if self._wanted and state == "loading" else None
        if state == "ready":  # those that it was loaded for count as its work, until they have started
            self.had_work(self._wanted[1] if self._wanted and self._wanted[1] != ADMIN_PRIORITY else 0, now)
            self._wanted = None
        elif state == "stopped":
            self._worked.clear()
            if self._wanted:  # the time that it took to leave must not come out of the next one's stay
                self._wanted = max(self._wanted[0], now - LONGEST_HEAD_START_SECONDS), self._wanted[1]

    def had_work(self, priority: int, now: float) -> None:
        self._worked[priority] = now

    def want(self, priority: int | None, now: float) -> None:
        """Takes the highest priority among the jobs that wait for it, or None if there are none."""
        if priority is not None and self.state in ("ready", "yielding"):
            self.had_work(priority, now)
        if self.resident.is_ordered:
            priority = ADMIN_PRIORITY
        if priority is None or self.state == "ready" or not self.resident.may_load:
            self._wanted = None
        else:
            self._wanted = self._wanted[0] if self._wanted else now, priority
            if self.state == "loading" and (self._loads_for is None or priority > self._loads_for):
                self._loads_for = priority

    def needs(self, job: JobState) -> bool:
        return self.resident.is_engine or job.model in self.resident.models

    def contender(self, now: float) -> Contender:
        resident = self.resident
        return Contender(
            resident.name,
            resident.devices,
            self.state,
            now - self.since,
            resident.load_seconds,
            waited=now - self._wanted[0] if self._wanted else None,
            priority=self._loads_for or (self._wanted[1] if self._wanted and self.state != "loading" else 0),
            quiet=tuple((priority, now - moment) for priority, moment in self._worked.items()),
            must_go=resident.must_go,
            is_stuck=resident.is_stuck,
        )


class Loader:
    def __init__(self, backends: Mapping[str, Slots], waiting: WaitingJobs) -> None:
        self.forecasts: dict[str, dict[str, int]] = {}  # by backend; see `BackendState.with_forecasts`
        self._backends = backends
        self._waiting = waiting
        self._reports: dict[str, ResidentsChanged] = {}  # by daemon
        self._last_heard: dict[str, float] = {}  # of those daemons that have left
        self._residencies: dict[str, Residency] = {}
        self._on_backend: dict[str, list[Residency]] = {}

    @property
    def is_needed(self) -> bool:
        return bool(self._reports or self._residencies)

    def take_report(self, report: ResidentsChanged) -> None:
        """One from before its daemon had the latest order says nothing of what is loaded now."""
        known = self._reports.get(report.daemon)
        if known and report.obeyed < known.ordered:
            return
        if report.obeyed < report.ordered:
            report = report._replace(residents=[each._replace(state="stopping") for each in report.residents])
        self._reports[report.daemon] = report

    def note_leaving(self, left: ProcessLeft) -> None:
        if left.process in self._reports:
            self._last_heard[left.process] = left.last_heard

    def had_work(self, job: JobState, now: float) -> None:
        for residency in self._on_backend.get(job.backend, ()):
            if residency.needs(job):
                residency.had_work(job.priority, now)

    def plan(self, config: Configured, now: float) -> list[Action]:
        """Brings `forecasts` up to date, and returns the orders and pauses that are due."""
        self._follow_reports(now)
        self._follow_demand(config, now)
        self.forecasts, swap_wait = {}, config.settings.scheduler.swap_wait
        engines = [each for each in self._residencies.values() if each.resident.is_engine]
        contenders = [*(self._as_engine(each, now) for each in engines), *self._undescribed(config, now)]
        actions = list(self._swap(engines, contenders, 1, swap_wait, now))
        for residencies in self._on_backend.values():
            models = [each for each in residencies if not each.resident.is_engine]
            if models and all(each.state == "ready" for each in residencies if each.resident.is_engine):
                contenders = [each.contender(now) for each in models]
                actions += self._swap(models, contenders, models[0].resident.room, swap_wait, now)
        return actions

    def _described(self, now: float) -> Iterator[tuple[str, Resident]]:
        """A dead daemon's reaper needs time to stop its engines. On the same machine, lock files tell when it has."""
        machines = {report.machine for daemon, report in self._reports.items() if daemon not in self._last_heard}
        for daemon, report in list(self._reports.items()):
            residents = report.residents
            if (heard := self._last_heard.get(daemon)) is not None:
                lingering = (each for each in residents if each.stop_seconds and now < heard + each.stop_seconds)
                residents = [each._replace(state="stopping", may_load=False) for each in lingering]
                if not residents or report.machine in machines:
                    del self._reports[daemon], self._last_heard[daemon]
                    continue
            yield from ((daemon, each) for each in residents)

    def _follow_reports(self, now: float) -> None:
        def authority(described: tuple[str, Resident]) -> tuple[bool, bool]:
            daemon, resident = described
            backend = self._backends.get(resident.backend)
            return resident.stop_seconds > 0, backend is not None and backend.state.owner == daemon

        known, self._residencies, self._on_backend = self._residencies, {}, {}
        for daemon, resident in sorted(self._described(now), key=authority, reverse=True):
            if resident.name not in self._residencies:
                residency = known.get(resident.name) or Residency(daemon, resident, now)
                residency.follow(daemon, resident, now)
                self._residencies[resident.name] = residency
                self._on_backend.setdefault(resident.backend, []).append(residency)

    def _follow_demand(self, config: Configured, now: float) -> None:
        everything = list(self._demands(config))
        for backend_id, residencies in self._on_backend.items():
            backend = self._backends.get(backend_id)
            for job in backend.jobs.values() if backend else ():
                self.had_work(job, now)
            own = [demand for demand in everything if backend in demand.backends]
            for residency in residencies:
                resident, is_called = residency.resident, residency.state != "stopped"
                priorities = (
                    demand.priority
                    for demand in own
                    if backend and demand.model in resident.models
                    if is_called or is_worth_loading(backend, resident.load_seconds, demand, own, now)
                )
                residency.want(max(priorities, default=None), now)

    def _demands(self, config: Configured) -> Iterator[Demand]:
        places = {backend.id: place for place, backend in enumerate(config.settings.cluster)}
        available = [backend for backend in self._backends.values() if backend.state.available]
        available.sort(key=lambda backend: places.get(backend.id, len(places)))
        models = {model for each in self._residencies.values() for model in each.resident.models}
        for lane in (lane for lanes in self._waiting.lanes.values() for lane in lanes.values()):
            wanted = sorted(lane.models.keys() & models)
            # A load for a throttled job could unload the very request whose end it waits for.
            for model in wanted if wanted and self._waiting.head(lane, EVERYONE) else ():
                fitting = [backend for backend in available if backend.fits(lane.key, model)]
                yield Demand(model, lane.key.priority, lane.models[model], fitting)
        # Without these, a model that is slow to load would be sent away for ever, and never loaded.
        for job in (job for each in available if each.state.overflow is not None for job in each.jobs.values()):
            if job.model in models:
                home = [each for each in available if each.state.overflow is None and job.model in each.state.contexts]
                yield Demand(job.model, job.priority, 1, home)

    def _as_engine(self, engine: Residency, now: float) -> Contender:
        """An engine counts as loading until the model that it has loaded has had its first jobs."""
        fresh = [
            each.contender(now)
            for each in self._on_backend[engine.resident.backend]
            if each is not engine
            if each.state == "loading" or (each.state == "ready" and now - each.since < each.resident.load_seconds)
        ]
        if engine.state == "ready" and fresh:
            backend = self._backends.get(engine.resident.backend)
            priority = 0 if backend and backend.jobs else min(0, max(each.priority for each in fresh))
            engine.had_work(priority, now)
            return engine.contender(now)._replace(state="loading", priority=priority, must_go=False)
        return engine.contender(now)

    def _undescribed(self, config: Configured, now: float) -> Iterator[Contender]:
        """Engines that no daemon describes, yet may hold their devices: someone else runs them, or Redis restarted."""
        for backend in config.settings.cluster:
            if backend.id not in self._residencies and (not backend.start or now < config.uncertain_until):
                yield Contender(backend.id, backend.own_devices, "stopping")

    def _swap(
        self, residencies: list[Residency], contenders: list[Contender], room: int, swap_wait: float, now: float
    ) -> Iterator[Action]:
        """`contenders` begins with one for each of the `residencies`."""
        plan = swapping.plan(contenders, room, swap_wait)
        stuck = {device for each in contenders if each.is_stuck for device in each.devices}
        for residency, contender in zip(residencies, contenders, strict=False):
            if contender.name in plan.load:
                yield self._order(residency, "load", now)
            elif residency.state == "stopped" and contender.waited is not None and stuck & set(contender.devices):
                yield self._order(residency, "refuse", now)
            elif contender.state == "loading" and contender.name in plan.leave:
                yield self._order(residency, "unload", now)
            elif contender.state in ("ready", "yielding"):
                yield from self._leave_or_stay(residency, contender.name in plan.leave, now)
            if residency.state != "ready":
                ready_in = swapping.seconds_until_ready(residency.contender(now), contenders, room, swap_wait)
                resident, forecast = residency.resident, math.ceil(ready_in)
                names = [""] if resident.is_engine else resident.models
                self.forecasts.setdefault(resident.backend, {}).update(dict.fromkeys(names, forecast))

    def _leave_or_stay(self, residency: Residency, must_leave: bool, now: float) -> Iterator[Action]:
        if must_leave != (residency.state == "yielding"):
            residency.enter("yielding" if must_leave else "ready", now)
        if must_leave:
            backend = self._backends.get(residency.resident.backend)
            jobs = list(filter(residency.needs, backend.jobs.values())) if backend else []
            is_coming_back = backend and not (backend.state.drained or backend.state.removed)  # to continue a reply
            if not jobs:
                yield self._order(residency, "unload", now)
            elif is_coming_back and residency.resident.may_pause and now - residency.since >= SECONDS_TO_FINISH:
                yield from (Pause(job.id, is_for_unload=True) for job in jobs if job.job.pausable)

    def _order(self, residency: Residency, verb: Verb, now: float) -> Order:
        """Takes it as done, until the daemon's answer."""
        daemon, resident = residency.daemon, residency.resident
        if verb == "refuse":
            expected = resident._replace(may_load=False)
        else:
            expected = resident._replace(state="loading" if verb == "load" else "stopping")
        residency.follow(daemon, expected, now)
        report = self._reports[daemon]
        residents = [expected if each.name == resident.name else each for each in report.residents]
        self._reports[daemon] = report._replace(residents=residents, ordered=report.ordered + 1)
        running = [name for name, each in self._residencies.items() if each.resident.stop_seconds]
        return Order(daemon, report.ordered + 1, verb, resident.name, running)
