"""Claims backends, runs their jobs, and drains on request."""

import contextlib
import logging
import secrets
import time
from typing import TYPE_CHECKING

import gevent
from gevent.event import Event

from llm_server.backends.ticks import TickedReads
from llm_server.loops import start_loop
from llm_server.memory import keep_memory_flat
from llm_server.pacing import BYTES_PER_TURN, Limiter, Pacer
from llm_server.protocol import jsonio
from llm_server.protocol.usage import Usage
from llm_server.queue import ownership, registry
from llm_server.queue.errors import QueueUnavailable
from llm_server.queue.link import Link
from llm_server.queue.messages import Assignment, End, MessageKind, Order, Payload
from llm_server.queue.outbox import Call
from llm_server.queue.replies import ReplyBatcher, ReplyChannel, report_lost
from llm_server.settings.daemon_names import DaemonName
from llm_server.settings.live import LiveSettings
from llm_server.settings.model import Backend
from llm_server.workers.faults import BACKEND_FAULTS
from llm_server.workers.job import Cancelled, JobRunner
from llm_server.workers.pausing import Pauser
from llm_server.workers.prefetch import PrefetchedJobs, hand_back
from llm_server.workers.served_backend import ServedBackend

if TYPE_CHECKING:
    from llm_server.workers.on_demand.controller import OnDemand

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.5
COUNT_SECONDS = 10
COUNTS_PER_BACKEND = 8  # at once, and no more than its slots


class Daemon:
    def __init__(self, settings: LiveSettings, instance_id: str | None = None, name: str | None = None) -> None:
        """A daemon that is given a dead one's `instance_id` takes over without waiting for that one's lease to end."""
        self._settings = settings
        current = settings.current
        self._link = Link(current.queue_url, current.timeouts.lease)
        self._instance_id = f"daemon-{instance_id or secrets.token_hex(4)}"
        self._batcher = ReplyBatcher(self._link)
        self._registry = registry.Registry(self._link)
        self._backends: dict[str, ServedBackend] = {}
        self._runners: dict[bytes, JobRunner] = {}
        self._prefetched = PrefetchedJobs()
        self._pauser = Pauser(self._link, self._runners)
        self._pacer = Pacer(BYTES_PER_TURN)
        self._ticks = TickedReads()
        self._counts = Limiter()
        self._changed = Event()
        self._stopping = Event()
        self._owned_before_rejoining: set[str] | None = None
        self._cautious_until = 0.0
        self._name = DaemonName(name)
        self._left_to_others: set[str] = set()
        self._on_demand: OnDemand | None = None

    def run(self) -> None:
        keep_memory_flat()
        self._settings.on_change = self._changed.set
        self._link.start(self, self._instance_id)
        self._settings.follow()
        start_loop("Watching running jobs", self._watch, WATCH_SECONDS)
        self._pauser.start()
        seconds = self._link.interval / 2
        claimer = start_loop(
            "Claiming backends", self._claim, seconds, wake=self._changed, expected=(QueueUnavailable,)
        )
        self._stopping.wait()
        claimer.kill()
        self._drain()

    def stop(self) -> None:
        self._stopping.set()

    def _drain(self) -> None:
        for backend_id in self._backends:
            self._release(backend_id, has_left=False)
        if self._on_demand:
            self._on_demand.drain()
        deadline = time.monotonic() + self._settings.current.timeouts.drain
        while time.monotonic() < deadline and self._is_running_jobs():
            gevent.sleep(0.05)
        self._hang_up(QueueUnavailable)  # their fronts continue them elsewhere
        gevent.sleep(0.01)
        if self._on_demand:
            self._on_demand.close()
        self._link.leave()

    def _is_running_jobs(self) -> bool:
        try:
            return bool(self._runners or self._link.job_count())
        except QueueUnavailable:
            return False

    def joined(self) -> None:
        # If Redis forgot who owned what, the real owner may not have hung up yet.
        if self._owned_before_rejoining is not None:
            self._cautious_until = time.monotonic() + self._link.lease_seconds
        self._changed.set()

    def disconnected(self) -> None:
        owned = {backend_id for backend_id, backend in self._backends.items() if backend.is_owned}
        if owned or time.monotonic() >= self._cautious_until:
            self._owned_before_rejoining = owned
        for backend in self._backends.values():
            backend.disown()
        self._hang_up(Cancelled)  # the sweep tells their fronts; QueueUnavailable could pass for a failed write

    def _hang_up(self, reason: type[Exception]) -> None:
        for runner in self._runners.values():
            runner.interrupt(reason())
        for backend in self._backends.values():
            backend.abandon_trial()

    def gather(self) -> list[Call]:
        return self._batcher.gather()

    def receive(self, kind: MessageKind, job: bytes, sequence: int, data: bytes) -> None:
        if kind is MessageKind.RUN:
            self._start(job, Assignment.decode(data))
        elif kind is MessageKind.CANCEL and job in self._runners:
            self._runners[job].interrupt(Cancelled())
        elif kind is MessageKind.CANCEL:
            self._prefetched.cancel(job)
        elif kind is MessageKind.PAUSE:
            self._prefetched.hand_back(job)  # first, or it would inherit the slot
            self._pauser.ask(job)
        elif kind is MessageKind.COUNT:
            gevent.spawn(self._count_tokens, job, Assignment.decode(data))
        elif kind is MessageKind.ORDER and self._on_demand:
            self._on_demand.obey(Order.decode(data))
        elif kind is MessageKind.ROLL_CALL:
            for missing in set(data.split()) - self._runners.keys() - self._prefetched.jobs:
                report_lost(self._link, missing)
        elif kind is MessageKind.CLUSTER:
            self._changed.set()

    def _start(self, job: bytes, assignment: Assignment) -> None:
        channel = ReplyChannel(self._batcher, assignment.front, job)
        if assignment.behind in self._runners:
            self._prefetched.add(assignment.behind, job, assignment, channel)
        elif self._add_runner(job, assignment, channel):
            gevent.spawn_raw(self._work, job, assignment.payload)

    def _add_runner(self, job: bytes, assignment: Assignment, channel: ReplyChannel) -> bool:
        if (backend := self._backends.get(assignment.backend)) is None:  # removed while the job was on its way
            hand_back(channel)
            return False
        self._runners[job] = JobRunner(job, backend, channel, self._settings.current.timeouts)
        return True

    def _work(self, job: bytes, payload: bytes) -> None:
        """Runs a job, and then any that inherit its slot."""
        self._run(job, payload)
        while (heir := self._prefetched.take(job)) and self._add_runner(heir.job, heir.assignment, heir.channel):
            self._run(job := heir.job, heir.assignment.payload)

    def _run(self, job: bytes, payload: bytes) -> None:
        try:
            self._runners[job].run(self._link, payload, self._pacer)
        finally:
            runner = self._runners.pop(job)
            if not runner.has_succeeded:
                self._prefetched.hand_back(job)
            if self._on_demand:
                self._on_demand.had_job(runner)

    def _count_tokens(self, call_id: bytes, assignment: Assignment) -> None:
        backend, counted = self._backends.get(assignment.backend), None
        with contextlib.suppress(*BACKEND_FAULTS, QueueUnavailable), gevent.Timeout(COUNT_SECONDS, TimeoutError):
            data = assignment.payload or self._link.take_blob(call_id.decode())
            if backend and backend.adapter:
                with self._counts.place(assignment.backend, min(backend.facts.slots or 1, COUNTS_PER_BACKEND)):
                    self._pacer.wait_for_turn(len(data))
                    payload = Payload.decode(data)
                    body = jsonio.loads(payload.body)
                    if not backend.awaits_turn(body["model"]):
                        counted = backend.adapter.count_tokens(payload.kind, body)
        end = End(Usage(), jsonio.dumps(counted))
        ReplyChannel(self._batcher, assignment.front, call_id).send(MessageKind.END, end.encode())

    def _watch(self) -> None:
        now = time.monotonic()
        for runner in self._runners.values():
            runner.watch(now)
        self._prefetched.watch(now)

    def _wanted(self) -> dict[str, Backend]:
        settings = self._settings.current
        registered = self._registry.backends() if settings.registration_key else []
        backends = {backend.id: backend for backend in (*registered, *settings.cluster)}
        others = {self._name.why_not(each) for each in backends.values() if not self._name.may_serve(each)}
        for note in sorted(others - self._left_to_others):
            log.warning("%s", note)
        self._left_to_others = others
        return {key: each for key, each in backends.items() if self._name.may_serve(each)}

    def _claim(self) -> None:
        wanted = self._wanted()
        for backend_id in self._backends.keys() - wanted.keys():
            self._release(backend_id, has_left=True)
            del self._backends[backend_id]
        for backend_id, config in wanted.items():
            if backend_id not in self._backends:
                self._backends[backend_id] = ServedBackend(config, self._link, self._ticks)
            elif self._backends[backend_id].config != config:
                self._backends[backend_id].reconfigure(config)
        claimable = set(wanted)
        if time.monotonic() < self._cautious_until:
            claimable &= self._owned_before_rejoining or set()
        process = self._link.process
        for owned in ownership.claim(self._link, claimable):
            backend = self._backends[owned]
            if not backend.is_owned and self._link.has_lease and process == self._link.process:
                backend.own()
        if self._link.has_lease and process == self._link.process:
            self._hand_over_turns()
        ownership.rematch(self._link)

    def _hand_over_turns(self) -> None:
        if self._on_demand is None and any(backend.takes_turns for backend in self._backends.values()):
            from llm_server.workers.on_demand.controller import OnDemand

            self._on_demand = OnDemand(self._settings, self._link, self._runners.values)
        if self._on_demand:
            self._on_demand.follow(self._backends)

    def _release(self, backend_id: str, has_left: bool) -> None:
        self._backends[backend_id].disown()
        ownership.release(self._link, backend_id, has_left)
