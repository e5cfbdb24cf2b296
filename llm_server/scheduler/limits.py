"""Limits, and the counts that the scheduler holds them against.

A limit with a window is counted in Redis, and a limit on what is held just now is counted here. A quota needs both:
Redis counts the tokens that were used, and the scheduler those that are set aside.
"""

from collections import Counter
from collections.abc import Hashable
from typing import Literal, NamedTuple

from llm_server.scheduler.ranking import Ranking

Meter = Literal["requests", "tokens", "running", "waiting", "bytes"]
QUEUE = "queue"  # the scope of all live work
BATCH_QUEUE = "batch:queue"
SMALL_HOLDER_PART = 1 / 500


class Limit(NamedTuple):
    """In one window, one scope may use this amount of a meter."""

    kind: str  # its row in the table of limits, which words a refusal
    scope: str  # a group, an account, a user or the queue
    meter: Meter
    window: str  # its name; empty for what is held just now
    amount: float

    @property
    def counter(self) -> str:
        return f"{self.meter} {self.window} {self.scope}"


def has_room_for_bytes(total: float, own: float, amount: float) -> bool:
    """The last tenth of a shared space is kept for those who hold little, so that a few cannot lock everyone out."""
    return total <= amount * (0.9 if own > amount * SMALL_HOLDER_PART else 1)


class Throttle:
    """It is on while a limit keeps jobs from starting. It times that, and remembers whom it has taken out of line."""

    __slots__ = ("_seconds", "_since", "is_on", "throttled")

    def __init__(self) -> None:
        self.is_on = False
        self.throttled: dict[Hashable, None] = {}
        self._seconds = self._since = 0.0

    def switch(self, is_on: bool, now: float) -> None:
        if is_on != self.is_on:
            self._seconds, self._since, self.is_on = self.seconds(now), now, is_on

    def seconds(self, now: float) -> float:
        """For how long it has been on, in all."""
        return self._seconds + now - self._since if self.is_on else self._seconds


class Crowd:
    """Waiting jobs by their owner, in the order in which they are shed when there are too many."""

    __slots__ = ("_jobs", "_owners")

    def __init__(self) -> None:
        self._jobs: dict[str, Ranking[str]] = {}
        self._owners: Ranking[str] = Ranking()

    def add(self, owner: str, job: str, priority: float, seq: int) -> None:
        if (jobs := self._jobs.get(owner)) is None:
            jobs = self._jobs[owner] = Ranking()
        jobs.put(job, (-priority, seq))
        self._owners.put(owner, (jobs.scores[jobs.last()][0], len(jobs)))

    def remove(self, owner: str, job: str) -> None:
        jobs = self._jobs[owner]
        jobs.remove(job)
        if jobs:
            self._owners.put(owner, (jobs.scores[jobs.last()][0], len(jobs)))
        else:
            self._owners.remove(owner)
            del self._jobs[owner]

    def first_to_go(self, newcomer: str) -> str:
        """The newest job of whoever has most waiting at the lowest priority. In a tie, that is the newcomer."""
        worst, scores = self._owners.last(), self._owners.scores
        return self._jobs[newcomer if scores[newcomer] >= scores[worst] else worst].last()


class Scope:
    """What a group, an account, a user or the whole queue holds just now."""

    __slots__ = (
        "at_limit",
        "bytes",
        "crowd",
        "has_users",
        "id",
        "most_running",
        "running",
        "runs",
        "waiting",
        "weight",
    )

    def __init__(self, scope_id: str) -> None:
        self.id = scope_id
        self.running = self.waiting = self.bytes = 0
        self.runs: dict[Hashable, int] = {}  # its running jobs by pool, and by pool and priority
        self.weight: float = 1
        self.has_users = False
        self.most_running: float | None = None
        self.at_limit = Throttle()
        self.crowd: Crowd | None = None  # of the queue's accounts, or of an account's users

    @property
    def is_unused(self) -> bool:
        return not (self.running or self.waiting)

    def count_running(self, pool: str, priority: int, step: int) -> None:
        self.running += step
        for key in (pool, (pool, priority)):
            if count := self.runs.get(key, 0) + step:
                self.runs[key] = count
            else:
                del self.runs[key]

    def check_limit(self, now: float) -> None:
        self.at_limit.switch(self.most_running is not None and self.running >= self.most_running, now)


class Quota:
    """The tokens that one scope has used in a window, and those that are set aside for its open requests.

    A request starts only if those before it cannot use the quota up, so one request at most overshoots it. Half of
    what is left is kept for people who hold nothing, since a group's members share a quota.
    """

    __slots__ = ("all_reserved", "half_reserved", "holders", "limit", "reserved", "used", "waiting")

    def __init__(self, limit: Limit) -> None:
        self.limit = limit
        self.used = self.reserved = 0
        self.holders: Counter[str] = Counter()
        self.waiting: dict[str, None] = {}  # jobs
        self.all_reserved = Throttle()
        self.half_reserved = Throttle()

    @property
    def is_used_up(self) -> bool:
        return self.used >= self.limit.amount

    def throttle_for(self, user_scope: str, is_batch: bool) -> Throttle:
        return self.half_reserved if is_batch or user_scope in self.holders else self.all_reserved

    def reserve(self, user_scope: str, tokens: int, step: int, now: float) -> None:
        """With a `step` of -1 it gives them back."""
        self.reserved += step * tokens
        self.holders[user_scope] += step
        if not self.holders[user_scope]:
            del self.holders[user_scope]
        self.check_limit(now)

    def check_limit(self, now: float) -> None:
        left = self.limit.amount - self.used
        self.all_reserved.switch(self.reserved >= left, now)
        self.half_reserved.switch(self.reserved >= left / 2, now)
