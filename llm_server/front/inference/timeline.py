"""Where a request's time went: each attempt's wait, its backend and how it ended."""

import time
from typing import NamedTuple

MOST_LISTED = 12


class Ending(NamedTuple):
    code: str = "ok"  # "paused", or an error's code
    status: int | None = 200
    message: str | None = None  # of a 5xx, without anything that it quotes from the prompt or the reply


class AttemptRecord(NamedTuple):
    backend: str | None  # None if it never got a slot
    waited_seconds: float
    ran_seconds: float
    ending: str
    status: int | None
    message: str | None


class Timeline:
    """It lists the first attempts and the latest. Its total covers them all."""

    __slots__ = ("_last_job", "_since", "attempts", "waited_seconds")

    def __init__(self, arrived: float) -> None:
        self.attempts: tuple[AttemptRecord, ...] = ()
        self.waited_seconds = 0.0
        self._since = arrived
        self._last_job = ""

    def add(self, job: str, backend: str | None, started_at: float | None, ending: Ending) -> None:
        """Notes that an attempt has ended just now, unless that is known."""
        if job == self._last_job:
            return
        now = time.monotonic()
        waited, ran = (started_at or now) - self._since, now - (started_at or now)
        record = AttemptRecord(backend, round(waited, 3), round(ran, 3), *ending)
        self.attempts = (*self.attempts[: MOST_LISTED - 1], record)
        self.waited_seconds += waited
        self._since, self._last_job = now, job
