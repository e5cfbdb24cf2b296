"""Claims backends, runs their jobs, and drains on request."""

import contextlib
import logging
import secrets
import time
from typing import TYPE_CHECKING

import gevent
from gevent.event import Event

from llm_server.backends.ticks import TickedReads
from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError
from llm_server.protocol.usage import Usage
from llm_server.queue import ownership
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.leader import FOR_THE_LEADER, Candidate
from llm_server.queue.link import Link
from llm_server.queue.messages import AdminOrder, Assignment, End, Failure, MessageKind, Payload
from llm_server.queue.outbox import Call
from llm_server.queue.ownership import Registry
from llm_server.queue.replies import ReplyBatcher, ReplyChannel, report_lost
from llm_server.runtime.loops import start_loop
from llm_server.runtime.memory import keep_memory_flat
from llm_server.runtime.pacing import BYTES_PER_SLICE, Limiter, Pacer
from llm_server.scheduler.events import Configured, Ended, Order
from llm_server.settings.daemon_names import DaemonName
from llm_server.settings.live import LiveSettings
from llm_server.settings.model import Backend
from llm_server.workers.faults import BACKEND_FAULTS
from llm_server.workers.job import Cancelled, JobRunner
from llm_server.workers.pausing import Pauser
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
        self._registry = Registry(self._link)
        self._backends: dict[str, ServedBackend] = {}
        self._runners: dict[bytes, JobRunner] = {}
        self._configured = Configured(current)
        self._candidate = Candidate(self._link, self._config_for_scheduler)
        self._pauser = Pauser(self._link, self._runners, lambda: self._candidate.leader)
        self._pacer = Pacer(BYTES_PER_SLICE)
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
        self._candidate.start()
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
        self._candidate.hand_over()
        self._link.leave()

    def _config_for_scheduler(self) -> Configured:
        """The same object for as long as nothing has changed."""
        settings, uncertain_until = self._configured
        if settings is not self._settings.current or uncertain_until != self._cautious_until:
            self._configured = Configured(self._settings.current, self._cautious_until)
        return self._configured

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
        self._candidate.beat_now.set()

    def disconnected(self) -> None:
        self._candidate.step_down()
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
        elif kind in FOR_THE_LEADER:
            self._candidate.receive(kind, job, data)
        elif kind is MessageKind.CANCEL and job in self._runners:
            self._runners[job].interrupt(Cancelled())
        elif kind is MessageKind.PAUSE:
            self._pauser.ask(job, is_for_unload=data == b"1")
        elif kind is MessageKind.COUNT:
            gevent.spawn(self._count_tokens, job, Assignment.decode(data))
        elif kind is MessageKind.ORDER and self._on_demand:
            self._on_demand.obey_scheduler(Order(*jsonio.loads(data)))
        elif kind is MessageKind.ADMIN_ORDER and self._on_demand:
            self._on_demand.obey_admin(AdminOrder.decode(data))
        elif kind is MessageKind.RECONCILE:
            for missing in set(data.split()) - self._runners.keys():
                report_lost(self._link, missing)
        elif kind is MessageKind.CLUSTER:
            self._changed.set()
            self._candidate.beat_now.set()  # the leader may have left

    def _start(self, job: bytes, assignment: Assignment) -> None:
        channel = ReplyChannel(self._batcher, assignment.front, job)
        if (backend := self._backends.get(assignment.backend)) is None:
            moved = Failure(ApiError(503, "The backend was removed while the request was on its way."), "moved")
            channel.finish(Ended("", Usage()), (MessageKind.ERROR, moved.encode()))
            return
        self._runners[job] = JobRunner(job, backend, channel, self._settings.current.timeouts)
        gevent.spawn_raw(self._run, job, assignment.payload)

    def _run(self, job: bytes, payload: bytes) -> None:
        try:
            self._runners[job].run(self._link, payload, self._pacer)
        finally:
            runner = self._runners.pop(job)
            if self._on_demand:
                self._on_demand.had_job(runner.backend)

    def _count_tokens(self, call_id: bytes, assignment: Assignment) -> None:
        backend, counted = self._backends.get(assignment.backend), None
        with contextlib.suppress(*BACKEND_FAULTS, QueueUnavailable), gevent.Timeout(COUNT_SECONDS, TimeoutError):
            data = assignment.payload or self._link.take_blob(call_id.decode())
            if backend and backend.adapter:
                with self._counts.place(assignment.backend, min(backend.facts.slots or 1, COUNTS_PER_BACKEND)):
                    self._pacer.wait_for_slice(len(data))
                    payload = Payload.decode(data)
                    body = jsonio.loads(payload.body)
                    if not backend.awaits_load(body["model"]):
                        counted = backend.adapter.count_tokens(payload.kind, body)
        end = End(Usage(), jsonio.dumps(counted))
        ReplyChannel(self._batcher, assignment.front, call_id).send(MessageKind.END, end.encode())

    def _watch(self) -> None:
        now = time.monotonic()
        for runner in self._runners.values():
            runner.watch(now)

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
        owned = ownership.claim(self._link, (wanted[backend_id] for backend_id in sorted(claimable)))
        if not self._link.has_lease or process != self._link.process:
            return
        for backend_id, backend in self._backends.items():
            if backend_id in owned and not backend.is_owned:
                backend.own()
            elif backend_id not in owned and backend.is_owned:  # it was taken while this daemon was silent
                backend.disown()
        if self._on_demand is None and any(backend.is_on_demand for backend in self._backends.values()):
            from llm_server.workers.on_demand.controller import OnDemand

            self._on_demand = OnDemand(self._settings, self._link)
        if self._on_demand:
            self._on_demand.follow(self._backends)

    def _release(self, backend_id: str, has_left: bool) -> None:
        self._backends[backend_id].disown()
        ownership.release(self._link, backend_id, has_left)
