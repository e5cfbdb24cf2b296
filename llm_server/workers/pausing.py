"""A daemon's part in pausing: it tells the scheduler which replies could be paused, and has the last word on each."""

import time
from collections.abc import Callable, Mapping
from typing import Protocol

from gevent.event import Event

from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.link import Link
from llm_server.queue.messages import Failure, MessageKind, Payload
from llm_server.runtime.loops import start_loop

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
    return payload.pausable and is_long and (not is_alone or payload.resumed or payload.is_batch)


class WasteBudget:
    """Bounds the time that a backend spends on doing again what it had done before a pause."""

    def __init__(self) -> None:
        self._repaid_at = 0.0

    def spend(self, seconds: float, slots: int) -> None:
        self._repaid_at = max(self._repaid_at, time.monotonic()) + seconds / (MOST_WASTED_SHARE * max(slots, 1))

    @property
    def is_spent(self) -> bool:
        return self._repaid_at > time.monotonic() + WASTE_WINDOW_SECONDS


class PausingBackend(Protocol):
    def report_waste(self) -> None: ...


class Pausable(Protocol):
    @property
    def backend(self) -> PausingBackend: ...

    @property
    def is_offered(self) -> bool:
        """Whether its front allows a pause."""

    @property
    def is_ending(self) -> bool: ...

    def can_make_way(self) -> bool: ...

    def pause(self) -> bool: ...


class Pauser:
    def __init__(self, link: Link, runners: Mapping[bytes, Pausable], leader: Callable[[], bytes]) -> None:
        self._link = link
        self._runners = runners
        self._leader = leader
        self._told = b""  # the leader who knows that the jobs in `_declined` cannot be paused just now
        self._declined: set[bytes] = set()
        self._asked: set[bytes] = set()
        self._wake = Event()
        self._next_review = 0.0

    def start(self) -> None:
        start_loop("Reviewing pauses", self._look, self._seconds_to_rest, wake=self._wake, expected=(QueueUnavailable,))

    def _seconds_to_rest(self) -> float:
        return LOOK_SECONDS if self._declined else max(LOOK_SECONDS, self._next_review - time.monotonic())

    def ask(self, job: bytes, is_for_unload: bool) -> None:
        """The scheduler wants this job's slot. Does not block."""
        if (runner := self._runners.get(job)) is None:
            return
        if is_for_unload or runner.can_make_way():
            runner.pause()
        if not is_for_unload:  # which is asked again and again, and needs no answer
            self._asked.add(job)
            self._wake.set()

    def _look(self) -> None:
        runners, asked, self._asked = self._runners, self._asked, set()
        self._declined &= runners.keys() if self._told == self._leader() else set()
        self._told = self._leader()
        again = {job for job in self._declined if runners[job].can_make_way()}
        declined = {job for job in asked if job in runners and not runners[job].is_ending}
        is_review_due = time.monotonic() >= self._next_review
        if is_review_due:  # so that the spare slot is kept once nothing can be paused
            self._next_review = time.monotonic() + REVIEW_SECONDS
            offered = (job for job, runner in runners.items() if runner.is_offered and job not in self._declined)
            declined |= {job for job in offered if not runners[job].can_make_way()}
        self._declined = self._declined - again | declined
        if changes := {job.decode(): job not in declined for job in again | declined}:
            self._link.send("tell_leader", MessageKind.PAUSABILITY.value, "-", jsonio.dumps(changes))
        for backend in {runner.backend for runner in runners.values()} if is_review_due or asked else ():
            backend.report_waste()
