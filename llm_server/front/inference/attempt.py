"""One trip of a request through the queue to a backend."""

import time
from collections.abc import Callable

import gevent

from llm_server.front import refusals
from llm_server.front.catalog import Placement, Requirements
from llm_server.front.inference.continuation import Prefill
from llm_server.front.inference.prepare import PreparedRequest
from llm_server.front.live_catalog import LiveCatalog
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.queue.errors import QueueUnavailable
from llm_server.queue.front_client import JobQueue
from llm_server.queue.mailbox import Mailbox
from llm_server.queue.messages import Blob, Cause, Failure, MessageKind, Piece, Verdict

_FOR_THE_CLIENT = (
    MessageKind.DATA,
    MessageKind.END,
    MessageKind.KEEP_ALIVE,
    MessageKind.PART,
    MessageKind.MEDIA_TYPE,
    MessageKind.TALLY,
)


class AttemptFailed(Exception):
    def __init__(self, error: ApiError, cause: Cause) -> None:
        self.error = error
        self.cause = cause


def lost() -> AttemptFailed:
    message = "The request was lost to a restart inside the proxy."
    return AttemptFailed(ApiError(503, message, "request_lost", retry_after=1), "lost")


class Attempt:
    def __init__(
        self,
        queue: JobQueue,
        catalog: LiveCatalog,
        prepared: PreparedRequest,
        job_id: str,
        requirements: Requirements,
        on_overflow: Callable[[], None],
    ) -> None:
        self._queue = queue
        self._catalog = catalog
        self._prepared = prepared
        self._requirements = requirements
        self._catalog_version = catalog.version
        self._placement = catalog.current.placement(requirements)
        self._begun = time.monotonic()
        self._overflow: float | None = None
        self.is_submitted = False
        self.id = job_id
        self.mailbox = Mailbox(on_overflow)
        self.started_at: float | None = None
        self.backend = ""
        self.position = 0  # in line; 0 until it is known

    @property
    def is_waiting(self) -> bool:
        return self.is_submitted and self.started_at is None

    @property
    def has_no_backend(self) -> bool:
        return self._placement is None

    @property
    def awaits_load(self) -> bool:
        return bool(self._catalog.current.seconds_until_loaded(self._requirements.model))

    def submit(
        self, body: Json | bytes, is_admitted: bool, has_had_turn: bool, prefill: Prefill | None = None
    ) -> Verdict:
        prepared, payload = self._prepared, self._prepared.payload(body, self._requirements, prefill).encode()
        job = prepared.job(self.id, self._requirements, self._placement_or_any(), has_had_turn)
        longest_wait = prepared.settings.timeouts.queue
        verdict = self._queue.submit(job, prepared.limits(is_admitted), payload, self.mailbox, longest_wait)
        self.is_submitted = True
        if verdict.backend:
            self.backend, self.started_at = verdict.backend, time.monotonic()
        return verdict

    def next_piece(self) -> Piece:
        """Waits for a piece that is for the client. Raises AttemptFailed, or ApiError if the request is over."""
        while True:
            piece = self.mailbox.take()
            if piece[0] in _FOR_THE_CLIENT:
                return piece
            kind, data = self._fetch(piece[1]) if piece[0] is MessageKind.LARGE else piece
            if kind in _FOR_THE_CLIENT:
                return kind, data
            if kind is MessageKind.STARTED:
                self.backend, self.started_at = data.decode(), time.monotonic()
            elif kind is MessageKind.HELD:
                gevent.spawn_later(int(data) / 1000, self._reroute)
            else:
                raise self._failure(kind, data)

    def _fetch(self, blob: bytes) -> Piece:
        try:
            return self._queue.fetch(Blob.decode(blob))
        except QueueUnavailable:
            raise lost() from None

    def _failure(self, kind: MessageKind, data: bytes) -> Exception:
        if self.mailbox.abort_reason:
            return self.mailbox.abort_reason
        if kind is MessageKind.SHED:
            prepared, verdict = self._prepared, Verdict(data.decode(), 0, 0, "")
            return refusals.over_limit(verdict, prepared.caller, prepared.settings, self.seconds_until_turn(1))
        if kind is MessageKind.ERROR:
            return AttemptFailed(*Failure.decode(data))
        return lost()

    def seconds_until_turn(self, position: int) -> float:
        return self._catalog.current.seconds_until_turn(self._requirements.model, position)

    def check_wait(self, now: float, deadline: float) -> ApiError | None:
        """Follows changes in the cluster, and says when to stop waiting."""
        catalog, settings = self._catalog, self._prepared.settings
        if self._catalog_version != catalog.version:
            self._catalog_version, before = catalog.version, self._placement
            self._placement = catalog.current.placement(self._requirements)
            if self._placement != before or self._overflow is not None:
                self._reroute()
        if self._requirements.model in catalog.current.overflowing:
            self._consider_overflow(now)
        if self._placement is None and (turn := catalog.current.failed_load(self._requirements)):
            return refusals.load_failed(self._requirements.model, turn)
        if self._placement is None and catalog.outage_seconds(self._requirements, now) >= settings.timeouts.outage:
            return catalog.outage_refusal(self._requirements, settings)
        if now > deadline:
            return refusals.waited_too_long(settings, self.seconds_until_turn(self.position))
        return None

    def _consider_overflow(self, now: float) -> None:
        """Opens an overflow backend to this job once its wait, so far and as expected, is long enough for that."""
        expected = self.seconds_until_turn(self.position) if self.position else 0
        passed = self._catalog.current.overflow_after(self._requirements, max(0, now - self._begun) + expected)
        if passed is not None and (self._overflow is None or passed > self._overflow):
            self._overflow = passed
            self._reroute()

    def _placement_or_any(self) -> Placement:
        placement = self._placement or Placement(self._requirements.least_context)
        if self._overflow is None:
            return placement
        fitting = self._catalog.current.fitting(self._requirements)
        if all(backend.overflow is None for backend in fitting):  # they have been ruled out since
            return placement
        hosted = any(backend.hosted for backend in fitting)
        return placement._replace(overflow=max(self._overflow, placement.overflow or 0), hosted=hosted)

    def _reroute(self) -> None:
        if self.is_waiting and not self.mailbox.is_over:
            self._queue.reroute(self.id, *self._placement_or_any())

    def close(self) -> None:
        self._queue.release(self.id, self.mailbox)
