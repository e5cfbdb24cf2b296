"""When a silent stream needs a sign of life, and what that tells of its place in line."""

from dataclasses import dataclass
from math import inf
from typing import Literal

from llm_server.front.inference.attempt import Attempt


@dataclass(frozen=True, slots=True)
class KeepAlive:
    """Nothing has arrived for a while: time for a keep-alive."""

    position: int | None = None  # in line, from 1; None unless the request is waiting and its place is known
    wait_seconds: float | None = None
    state: Literal["queued", "down", "loading"] = "queued"  # down: no backend could take it, so it has no place


def keep_alive_for(attempt: Attempt) -> KeepAlive:
    if not attempt.is_waiting:
        return KeepAlive()
    if (obstacle := attempt.obstacle()) == "down":
        return KeepAlive(state="down")
    if obstacle == "loading":
        position = attempt.position or 1
        return KeepAlive(position, attempt.estimated_wait(position), "loading")
    return KeepAlive(attempt.position, attempt.estimated_wait(attempt.position)) if attempt.position else KeepAlive()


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
