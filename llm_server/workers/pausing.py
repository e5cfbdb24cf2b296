"""A daemon's part in pausing: it has the scheduler look for slots that are owed, and has the last word on each."""

import time
from collections.abc import Mapping
from typing import Protocol

from gevent.event import Event

from llm_server.loops import start_loop
from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError
from llm_server.queue.errors import QueueUnavailable
from llm_server.queue.link import Link
from llm_server.queue.messages import Failure, Payload

LOOK_SECONDS = 0.05
REVIEW_SECONDS = 0.5
MOST_WASTED_SHARE = 0.1  # of a backend's slots
WASTE_WINDOW_SECONDS = 10
SHORT_REPLY_TOKENS = 32
PAUSED = Failure(ApiError(503, "The reply was paused to let another request in.", "reply_paused"), "paused")


class Paused(Exception):
    """The reply gives up its slot, and goes on later."""


def is_worth_keeping(payload: Payload, is_alone: bool) -> bool:
    """Whether to stream a plain request from its engine, so that a pause keeps the text. If not, it starts over.

    Streaming costs CPU for every token. A request that has its backend to itself is the last to be paused.
    """
    is_long = payload.max_tokens is None or payload.max_tokens > SHORT_REPLY_TOKENS
    return payload.pausable and is_long and (not is_alone or payload.resumed or payload.background)


class WasteBudget:
    """Bounds the time that a backend spends on doing again what it had done before a pause."""

    def __init__(self) -> None:
        self._repaid_at = 0.0

    def spend(self, seconds: float, slots: int) -> None:
        self._repaid_at = max(self._repaid_at, time.monotonic()) + seconds / (MOST_WASTED_SHARE * max(slots, 1))

    @property
    def is_spent(self) -> bool:
        return self._repaid_at > time.monotonic() + WASTE_WINDOW_SECONDS


class Pausable(Protocol):
    @property
    def backend_id(self) -> str: ...
    @property
    def waste(self) -> WasteBudget: ...
    @property
    def is_offered(self) -> bool:
        """Whether its front allows a pause."""

    @property
    def is_ending(self) -> bool: ...
    def can_make_way(self) -> bool: ...
    def pause(self) -> bool: ...


class Pauser:
    def __init__(self, link: Link, runners: Mapping[bytes, Pausable]) -> None:
        self._link = link
        self._runners = runners
        self._asked: set[bytes] = set()
        self._declined: set[bytes] = set()  # the scheduler knows that these cannot be paused just now
        self._wake = Event()
        self._seconds = LOOK_SECONDS
        self._next_review = 0.0

    def start(self) -> None:
        start_loop("Pausing replies", self._look, lambda: self._seconds, wake=self._wake, expected=(QueueUnavailable,))

    def ask(self, job: bytes) -> None:
        """The scheduler wants this job's slot. Does not block."""
        if (runner := self._runners.get(job)) is not None:
            if runner.can_make_way():
                runner.pause()
            self._asked.add(job)
            self._wake.set()

    def _look(self) -> None:
        self._seconds = LOOK_SECONDS
        offered = {job: runner for job, runner in self._runners.items() if runner.is_offered}
        asked, self._asked = self._asked, set()
        if not offered and not asked:
            return
        self._declined &= offered.keys()
        again = {job for job in self._declined if offered[job].can_make_way()}
        declined = {job for job in asked if job in self._runners and not self._runners[job].is_ending}
        if time.monotonic() >= self._next_review:  # so that the spare slot is kept once nothing can be paused
            self._next_review = time.monotonic() + REVIEW_SECONDS
            declined |= {job for job in offered.keys() - self._declined if not offered[job].can_make_way()}
        self._declined = self._declined - again | declined
        backends = {runner.backend_id: runner.waste.is_spent for runner in offered.values()}
        lists = (backends, [job.decode() for job in declined], [job.decode() for job in again - declined])
        if due_ms := self._link.call("reclaim", self._link.process, *map(jsonio.dumps, lists)):
            self._seconds = min(LOOK_SECONDS, due_ms / 1000)
