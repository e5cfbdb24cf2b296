"""One trip of a request through the queue to a backend, and the signs of life that its client gets meanwhile."""

import math
import time
from collections import Counter
from collections.abc import Callable
from math import inf
from typing import NamedTuple

from llm_server.accounts import limits
from llm_server.gateway.catalog import Catalog
from llm_server.gateway.continuation import Transcript
from llm_server.gateway.live_catalog import LiveCatalog
from llm_server.gateway.prepare import Plan
from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError
from llm_server.protocol.trace_context import TraceHeaders
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.front_client import JobQueue
from llm_server.queue.mailbox import Mailbox
from llm_server.queue.messages import Blob, Failure, MessageKind, Piece
from llm_server.scheduler.backends import BackendState
from llm_server.scheduler.cluster import Requirements
from llm_server.scheduler.events import Place
from llm_server.scheduler.jobs import Reason, Waits
from llm_server.scheduler.limits import Limit
from llm_server.scheduler.overlaps import Overlap

UNLIMITED = 1e300
ROUNDING_SECONDS = 0.001
_FOR_THE_CLIENT = (
    MessageKind.DATA,
    MessageKind.END,
    MessageKind.KEEP_ALIVE,
    MessageKind.PART,
    MessageKind.MEDIA_TYPE,
    MessageKind.PARTIAL_USAGE,
)


class AttemptFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def lost() -> Failure:
    message = "The request was lost to a restart inside the proxy."
    return Failure(ApiError(503, message, "request_lost", retry_after=1), "lost")


class Attempt:
    def __init__(self, queue: JobQueue, catalog: LiveCatalog, job_id: str, plan: Plan, on_behind: Callable[[], None]):
        """`on_behind` is called if the client falls too far behind the reply."""
        self.id = job_id
        self.plan = plan
        self.mailbox = Mailbox(on_behind)
        self.submitted_at: float | None = None
        self.started_at: float | None = None
        self.backend = ""
        self._state: BackendState | None = None  # of that backend, as last seen
        self.traced: TraceHeaders = {}  # for its engine
        self.overlap: Overlap | None = None
        self.place: Place | None = None  # as last heard
        self.rate: limits.Rate | None = None
        self.token_rate: limits.Rate | None = None
        self.is_noted = False  # in its request's timeline
        self._queue = queue
        self._catalog = catalog
        self._waits: Waits | None = None  # once the scheduler has given them all
        self._told: Waits = {}  # by the scheduler, the last time
        self._under_earlier_leaders: Waits = {}

    @property
    def is_waiting(self) -> bool:
        return self.submitted_at is not None and self.started_at is None

    @property
    def served_by(self) -> BackendState | None:
        """Even once that has left the cluster."""
        self._state = self._catalog.current.backends.get(self.backend) or self._state
        return self._state

    @property
    def position(self) -> int:
        """In line; 0 until it is known."""
        return self.place.position if self.place else 0

    def submit(self, transcript: Transcript, is_first: bool, has_started_before: bool) -> None:
        """Queues the job. Raises ApiError if it is over a rate or a quota, or QueueUnavailable."""
        prepared = self.plan.prepared
        job = self.plan.job(self.id, is_first, has_started_before, transcript.rough_tokens())
        windowed = [limit for limit in job.limits if limit.window]
        longest_wait = prepared.settings.timeouts.queue
        windows = [limits.window_of(limit, limits.used_of(limit, prepared.spent), longest_wait) for limit in windowed]
        if has_started_before:  # a quota never ends a reply that has begun
            windows = [window._replace(amount=UNLIMITED) for window in windows]
        payload = self.plan.payload(transcript, self.traced).encode()
        verdict = self._queue.submit(job, windows, payload, self.mailbox, longest_wait)
        self.submitted_at, self.rate = time.monotonic(), limits.Rate.nearest(windowed, verdict)
        self.token_rate = limits.Rate.nearest(windowed, verdict, "token_rate")
        if (used_up := verdict.used_up) is not None:
            seconds = limits.seconds_to_wait(windowed[used_up], verdict.seconds_left[used_up])
            raise limits.refusal(windowed[used_up], prepared.caller, seconds)

    def rate_refusal(self) -> ApiError | None:
        """The error for having waited too long, if that was for a token rate."""
        if self.token_rate and self.reason == "quota":
            return limits.refusal(self.token_rate.limit, self.plan.prepared.caller, 60)
        return None

    def next_piece(self, on_start: Callable[[], None] | None = None) -> Piece:
        """Waits for a piece that is for the client. Raises AttemptFailed, or ApiError if the request is over."""
        while True:
            piece = self.mailbox.take()
            if piece[0] in _FOR_THE_CLIENT:
                return piece
            kind, data = self._fetch(piece[1]) if piece[0] is MessageKind.LARGE else piece
            if kind in _FOR_THE_CLIENT:
                return kind, data
            if kind is not MessageKind.STARTED:
                raise self._failure(kind, data)
            started, _, overlap = data.partition(b"\n")
            backend, waits = started.split(b" ", 1)
            self.overlap = Overlap(*jsonio.loads(overlap)) if overlap else None
            self.backend, self.started_at = backend.decode(), time.monotonic()
            self._waits, self._state = self._under_all_leaders(jsonio.loads(waits)), self.served_by
            if on_start:
                on_start()

    def _fetch(self, blob: bytes) -> Piece:
        try:
            return self._queue.fetch(Blob.decode(blob))
        except QueueUnavailable:
            raise AttemptFailed(lost()) from None

    def _failure(self, kind: MessageKind, data: bytes) -> Exception:
        if self.mailbox.abort_reason:
            return self.mailbox.abort_reason
        if kind is not MessageKind.SHED:
            return AttemptFailed(Failure.decode(data) if kind is MessageKind.ERROR else lost())
        waits, limit = map(jsonio.loads, data.split(b"\n"))
        self._waits = self._under_all_leaders(waits)
        return limits.refusal(Limit(*limit), self.plan.prepared.caller, self.estimated_wait(1))

    def note_place(self, place: Place) -> None:
        self.place = place._replace(waits=self._under_all_leaders(place.waits))

    def _under_all_leaders(self, told: Waits) -> Waits:
        """A new leader calls all the time before its own `down`. What the last one had told us keeps its reasons."""
        before, self._told = self._told, {reason: each for reason, each in told.items() if reason != "down"}
        if not (before or self._under_earlier_leaders):
            return told
        earlier = Counter(self._under_earlier_leaders)
        if math.fsum(self._told.values()) < math.fsum(before.values()) - ROUNDING_SECONDS:
            earlier += Counter(before)
            self._under_earlier_leaders = dict(earlier)
        return dict(Counter(told) + earlier - Counter({"down": earlier.total()}))

    def estimated_wait(self, position: int) -> float:
        return self._catalog.current.estimated_wait(self.plan.requirements, position)

    def wait(self) -> "Wait":
        """Only while it waits."""
        return describe_wait(self._catalog.current, self.plan.requirements, self.plan.paused_on, self.place)

    @property
    def reason(self) -> Reason:
        return _reason(self._catalog.current, self.plan.requirements, self.plan.paused_on, self.place)

    def waits(self, now: float) -> Waits:
        """By reason. If it ends while it waits, the time since the scheduler's last word goes to the last reason."""
        if self._waits is not None or self.submitted_at is None:
            return self._waits or {}
        waits = dict(self.place.waits) if self.place else {}
        reason = self.reason
        waits[reason] = waits.get(reason, 0) + max(0, now - self.submitted_at - math.fsum(waits.values()))
        return waits

    def close(self) -> None:
        self._queue.release(self.id, self.mailbox)


class Wait(NamedTuple):
    """What a waiting request's client is told."""

    reason: Reason
    position: int | None = None  # in line, from 1. None until it is known, and while no backend works
    seconds: float | None = None  # still to go

    @property
    def state(self) -> str:
        return "queued" if self.reason == "slot" else self.reason


def describe_wait(catalog: Catalog, requirements: Requirements, paused_on: str, place: Place | None) -> Wait:
    reason = _reason(catalog, requirements, paused_on, place)
    if reason == "down" or not (place or reason == "loading"):
        return Wait(reason)
    position = place.position if place else 1
    return Wait(reason, position, (place and place.seconds) or catalog.estimated_wait(requirements, position))


def _reason(catalog: Catalog, requirements: Requirements, paused_on: str, place: Place | None) -> Reason:
    """The scheduler's word may be a second old, so it counts only for what the catalog does not show."""
    if not catalog.can_serve_request(requirements):
        return "down"
    if place and place.reason in ("own_limit", "quota"):
        return place.reason
    if catalog.seconds_until_loaded(requirements):
        return "loading"
    return "cache" if place and place.reason == "cache" else "paused" if paused_on else "slot"


class KeepAlive(NamedTuple):
    """Nothing has arrived for a while: time for a keep-alive."""

    wait: Wait | None = None  # None unless the request waits


class KeepAliveClock:
    """By default none is ever due."""

    __slots__ = ("_due_at", "_seconds", "is_quiet")

    def __init__(self, first_at: float = inf, seconds: float = inf) -> None:
        self._due_at = first_at
        self._seconds = seconds
        self.is_quiet = True  # cleared by any output, which is cheaper than noting its time

    def is_due(self, now: float) -> bool:
        is_time = self.is_quiet and now >= self._due_at
        if is_time or not self.is_quiet:
            self.is_quiet, self._due_at = True, now + self._seconds
        return is_time
