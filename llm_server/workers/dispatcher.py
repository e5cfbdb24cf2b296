"""Runs the jobs that the scheduler sends to one process's backends.

A daemon is one such process, and a front that holds joined workers is another. Each comes by its backends its own way.
"""

import contextlib
import time
from collections.abc import Callable

import gevent

from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError
from llm_server.protocol.usage import Usage
from llm_server.queue import ownership
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.leader import FOR_THE_LEADER, Candidate
from llm_server.queue.link import Link
from llm_server.queue.messages import Assignment, End, Failure, MessageKind, Payload
from llm_server.queue.outbox import Call
from llm_server.queue.replies import ReplyBatcher, ReplyChannel, report_lost
from llm_server.runtime.loops import start_loop
from llm_server.runtime.pacing import BYTES_PER_SLICE, Limiter, Pacer
from llm_server.scheduler.events import Configured, Ended
from llm_server.settings.live import LiveSettings
from llm_server.workers.faults import BACKEND_FAULTS
from llm_server.workers.job import Cancelled, JobRunner
from llm_server.workers.pausing import Pauser
from llm_server.workers.served_backend import ServedBackend

WATCH_SECONDS = 0.5
COUNT_SECONDS = 10
COUNTS_PER_BACKEND = 8  # at once, and no more than its slots


class Dispatcher:
    def __init__(self, settings: LiveSettings, config_for_scheduler: Callable[[], Configured] | None) -> None:
        """Without `config_for_scheduler`, it is never elected."""
        self._settings = settings
        self._link = Link(settings.current.queue_url, settings.current.timeouts.lease)
        self._batcher = ReplyBatcher(self._link)
        self._backends: dict[str, ServedBackend] = {}
        self._runners: dict[bytes, JobRunner] = {}
        self._candidate = Candidate(self._link, config_for_scheduler)
        self._pauser = Pauser(self._link, self._runners, lambda: self._candidate.leader)
        self._pacer = Pacer(BYTES_PER_SLICE)
        self._counts = Limiter()

    def _begin(self, instance_id: str) -> None:
        self._link.start(self, instance_id)
        start_loop("Watching running jobs", self._watch, WATCH_SECONDS)
        self._candidate.start()
        self._pauser.start()

    def joined(self) -> None:
        self._candidate.beat_now.set()

    def disconnected(self) -> None:
        self._candidate.step_down()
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
        elif kind is MessageKind.RECONCILE:
            for missing in set(data.split()) - self._runners.keys():
                report_lost(self._link, missing)
        else:
            self._receive_other(kind, data)

    def _receive_other(self, kind: MessageKind, data: bytes) -> None:
        """A message about this process's backends, rather than its jobs."""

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
            del self._runners[job]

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

    def _release(self, backend: ServedBackend, has_left: bool) -> None:
        backend.disown()
        ownership.release(self._link, backend.config.id, has_left)
