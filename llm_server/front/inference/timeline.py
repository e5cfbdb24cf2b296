"""Where a request's time went: each attempt's wait, its backend and how it ended."""

import time
from typing import NamedTuple

from llm_server.scheduler.jobs import Waits

MOST_LISTED = 12


class Ending(NamedTuple):
    code: str = "ok"  # "paused", or an error's code
    status: int | None = 200


class AttemptRecord(NamedTuple):
    backend: str | None  # None if it never got a slot
    waited_seconds: float
    ran_seconds: float
    ending: str
    status: int | None


class Timeline:
    """It lists the first attempts and the latest. Its totals cover them all."""

    __slots__ = (
        "_since",
        "arrived",
        "attempts",
        "first_slot_seconds",
        "first_token_seconds",
        "waited_seconds",
        "waits",
    )

    def __init__(self) -> None:
        self.arrived = self._since = time.monotonic()
        self.first_slot_seconds: float | None = None  # both from its arrival
        self.first_token_seconds: float | None = None
        self.attempts: tuple[AttemptRecord, ...] = ()
        self.waited_seconds = 0.0
        self.waits: Waits = {}

    def add_waits(self, waits: Waits) -> None:
        for reason, seconds in waits.items():
            self.waits[reason] = self.waits.get(reason, 0) + seconds

    def add_attempt(self, backend: str | None, started_at: float | None, ending: Ending) -> None:
        """Notes that one has ended just now."""
        now = time.monotonic()
        waited, ran = (started_at or now) - self._since, now - (started_at or now)
        record = AttemptRecord(backend, round(waited, 3), round(ran, 3), *ending)
        self.attempts = (*self.attempts[: MOST_LISTED - 1], record)
        self.waited_seconds += waited
        self._since = now
