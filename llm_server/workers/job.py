"""A job's life in one slot of a backend: it starts, may be paused or cancelled, and gives the slot back."""

import logging
import time
from math import inf
from typing import Any

import gevent

from llm_server.backends.hosted import without_identity
from llm_server.backends.transport import BackendBroke
from llm_server.protocol import jsonio
from llm_server.protocol.endpoints import ENDPOINTS
from llm_server.protocol.errors import ApiError
from llm_server.protocol.trace_context import OUTGOING_TRACE
from llm_server.protocol.usage import Usage
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.link import Link
from llm_server.queue.messages import REASONING_NOT_RESUMED, End, Failure, MessageKind, Payload, Piece
from llm_server.queue.replies import ReplyChannel
from llm_server.runtime.pacing import HUGE_BYTES, Pacer
from llm_server.scheduler.events import Ended
from llm_server.settings.model import Timeouts
from llm_server.workers.call import BackendCall
from llm_server.workers.faults import BACKEND_FAULTS, failure_for
from llm_server.workers.pausing import PAUSED, Paused
from llm_server.workers.served_backend import ServedBackend

log = logging.getLogger(__name__)

LONGEST_TRIAL_SECONDS = 30
SECONDS_BEFORE_ESTIMATING = 1  # a newcomer starts level with the estimate, so one that is too high costs it turns


class Cancelled(Exception):
    """The front no longer wants the reply."""


class JobRunner:
    def __init__(self, job: bytes, backend: ServedBackend, channel: ReplyChannel, timeouts: Timeouts) -> None:
        self._job = job
        self._backend = backend
        self._channel = channel
        self._timeouts = timeouts
        self._call = BackendCall(backend, channel, timeouts)
        self._interruption: Exception | None = None
        self._calling: Any = None  # the greenlet, while it is talking to the backend

    @property
    def backend(self) -> ServedBackend:
        return self._backend

    @property
    def payload(self) -> Payload:
        return self._call.payload

    def interrupt(self, reason: Exception) -> None:
        """Hang up on the backend. Does not block."""
        if self._interruption is None:
            self._interruption = reason
            gevent.get_hub().loop.run_callback(lambda: self._calling is not None and self._calling.throw(reason))

    @property
    def is_ending(self) -> bool:
        return self._interruption is not None

    @property
    def is_offered(self) -> bool:
        return self.payload.pausable or (self.payload.is_batch and self.payload.unseen)

    def can_make_way(self) -> bool:
        """Whether the scheduler may have this slot for another job."""
        return self._can_pause() and (self.payload.is_batch or not self._backend.waste.is_spent)

    def _can_pause(self) -> bool:
        payload, relay = self._call.payload, self._call.relay
        if self._calling is None or self.is_ending or not self.is_offered or (relay and relay.is_whole):
            return False
        if payload.is_batch and payload.unseen:
            return ENDPOINTS[payload.kind].generates_text
        if payload.kind not in (self._backend.facts.continues or "").split():
            return False
        if relay and relay.tokens >= (
            self._call.body.get("max_tokens") or self._call.body.get("max_completion_tokens") or inf
        ):
            return False  # only its ending is missing
        # A single token would be hard to tell from an engine's echo of it.
        return relay is None or not relay.tokens or (relay.tokens > 1 and self._call.can_be_continued())

    def pause(self) -> bool:
        """Gives up the slot, so that the reply goes on later. Returns False if it cannot. Does not block."""

        def hang_up() -> None:
            if self._can_pause():  # more may have arrived meanwhile
                self._interruption = Paused()
                self._calling.throw(self._interruption)

        if can_pause := self._can_pause():
            gevent.get_hub().loop.run_callback(hang_up)
        return can_pause

    def _give_way(self) -> None:
        is_kept = bool(self._call.relay and self._call.relay.tokens) and (self.payload.stream or self._call.send_held())
        if not is_kept:
            self._call.note_waste()
        elif self.payload.stream:
            self._call.send_partial_usage()
        usage = self._call.usage_so_far() if is_kept else Usage(self.payload.prompt_tokens)
        self._channel.finish(self._call.ended(usage), (MessageKind.ERROR, PAUSED.encode()))

    def watch(self, now: float) -> None:
        if timeout := self._call.timeout_at(now):
            self.interrupt(timeout)
        elif self._backend.is_gone(now):
            self.interrupt(BackendBroke("it went silent, and fails its health checks"))
        elif self._call.awaits_whole_reply and now - self._call.started > SECONDS_BEFORE_ESTIMATING:
            self._channel.charge(self._call.usage_so_far())

    def _read(self, data: bytes, pacer: Pacer) -> None:
        pacer.wait_for_slice(len(data))
        payload = Payload.decode(data)
        del data  # each copy of a large body goes as soon as the next is made
        self._call.body, self._call.payload = jsonio.loads(payload.body), payload._replace(body=b"")
        self._call.request_bytes = len(payload.body)
        if self._backend.config.is_hosted or not self._backend.is_trusted:
            self._call.body = without_identity(self._call.body)
        if len(payload.body) > HUGE_BYTES:
            pacer.wait_for_slice(len(payload.body))  # encoding it again is a slice's work too

    def run(self, link: Link, payload: bytes, pacer: Pacer) -> None:
        try:
            self._read(payload or link.take_blob(self._job.decode()), pacer)
            if not self._channel.holds_slot or self._backend.adapter is None:
                raise QueueUnavailable
            self._calling = gevent.getcurrent()
            OUTGOING_TRACE.set(self.payload.traced)
            self._backend.open_calls += 1
            self._backend.last_call_began = time.monotonic()
            try:
                if self._interruption:
                    raise self._interruption
                reply, usage = self._call.run(self._backend.adapter)
            finally:
                self._calling = None
                self._backend.open_calls -= 1
        except Paused:
            self._give_way()
        except Cancelled:
            self._channel.finish(self._call.ended(self._call.usage_so_far()))
        except QueueUnavailable:
            self._channel.finish(None, (MessageKind.LOST, b""))
        except BACKEND_FAULTS as error:
            self._fail(error)
        except Exception:
            log.exception("Job %s failed in the daemon", self._job.decode())
            failure = Failure(ApiError(502, "The backend's reply was unusable."))
            self._channel.finish(None, (MessageKind.ERROR, failure.encode()))
        else:
            seconds = time.monotonic() - self._call.started
            self._backend.job_succeeded(self._call.body["model"], seconds, 0 if self._call.parts else usage.generated)
            ended = self._call.ended(usage)
            encoded = reply if isinstance(reply, bytes) else jsonio.dumps(reply) if reply else b""
            self._finish(ended, (MessageKind.END, End(usage, encoded, ended.calls_tool).encode()))

    def _finish(self, ended: Ended, ending: Piece) -> None:
        has_reasoned = self._call.relay and self._call.relay.has_reasoned
        is_test_due = has_reasoned and self._backend.should_test_reasoning(self._call.body["model"])
        if not (is_test_due and self._channel.holds_slot):
            self._channel.finish(ended, ending)
            return
        self._channel.send(*ending)
        try:
            self._backend.test_reasoning(self._call.body, LONGEST_TRIAL_SECONDS)
        finally:
            self._channel.finish(ended)

    def _fail(self, fault: Exception) -> None:
        has_output = self._call.has_output
        if self.payload.stream:
            self._call.send_partial_usage()
        failure = failure_for(fault, has_output, self._backend.has_died)
        piece = (MessageKind.ERROR, failure.encode())
        ended = self._call.ended(
            self._call.usage_so_far() if has_output or isinstance(fault, TimeoutError) else Usage()
        )
        self._call.awaits_whole_reply = False
        if failure.cause == "broken":
            self._call.send_held()
        if failure.error.status == 404:
            self._backend.recognise_again()
        if failure.error.status < 500 or failure.error.code == REASONING_NOT_RESUMED:
            self._channel.finish(ended, piece)
            return
        self._channel.send(*piece)  # first, so that the client's next attempt does not wait for a trial
        model, trial_seconds = self._call.body["model"], min(self._timeouts.first_token, LONGEST_TRIAL_SECONDS)
        try:
            if self._backend.job_failed(fault, model) and self._channel.holds_slot:
                self._backend.test_model(self.payload.kind, model, trial_seconds)
        finally:
            self._channel.finish(ended)
