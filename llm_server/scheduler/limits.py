"""Limits, and the counts that the scheduler holds them against.

A limit with a window is counted in Redis, and a limit on what is held just now is counted here. A quota needs both:
Redis counts what was used, and the scheduler what is set aside. To the scheduler, a budget and a token rate are quotas.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Literal, NamedTuple

from llm_server.scheduler.ranking import Ranking

Meter = Literal["requests", "tokens", "cost", "token_rate", "running", "waiting", "bytes"]
QUEUE = "queue"  # the scope of all live work
BATCH_QUEUE = "batch:queue"
SMALL_HOLDER_PART = 1 / 500
_RESERVED = frozenset({"tokens", "cost", "token_rate"})


class Limit(NamedTuple):
    """In one window, one scope may use this amount of a meter."""

    kind: str  # its row in the table of limits, which words a refusal
    scope: str  # a group, an account, a user or the queue
    meter: Meter
    window: str  # its name; empty for what is held just now
    amount: float
    models: str = ""  # a glob, if it holds only for those

    @property
    def counter(self) -> str:
        return f"{self.meter} {self.window} {self.scope}\t{self.models}"

    @property
    def is_reserved(self) -> bool:
        """Whether a request sets an estimate aside when it starts, and is counted when it has ended."""
        return self.meter in _RESERVED

    @property
    def drains(self) -> float:
        """By how much what was used falls in a minute."""
        return self.amount if self.meter == "token_rate" else 0


def quotas_among(limits: Iterable[Limit]) -> list[Limit]:
    return [limit for limit in limits if limit.meter in _RESERVED]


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
    """What one scope has used in a window, and what is set aside for its open requests.

    A request starts only if those before it cannot use the quota up, so one request at most overshoots it. Half of
    what is left is kept for people who hold nothing, since a group's members share a quota.
    """

    __slots__ = ("all_reserved", "half_reserved", "holders", "limit", "reserved", "used", "waiting")

    def __init__(self, limit: Limit) -> None:
        self.limit = limit
        self.used: float = 0
        self.reserved = 0
        self.holders: Counter[str] = Counter()
        self.waiting: dict[str, None] = {}  # jobs
        self.all_reserved = Throttle()
        self.half_reserved = Throttle()

    @property
    def is_used_up(self) -> bool:
        return self.used >= self.limit.amount

    def count(self, used: float, now: float) -> bool:
        """Takes Redis's count. Returns whether that is news."""
        is_news, self.used = used != self.used, used
        return is_news

    def opens_at(self) -> float | None:
        """When time alone ends its throttle."""
        return None

    def throttle_for(self, user_scope: str, is_batch: bool) -> Throttle:
        return self.half_reserved if is_batch or user_scope in self.holders else self.all_reserved

    def reserve(self, user_scope: str, estimate: int, step: int, now: float) -> None:
        """With a `step` of -1 it gives it back."""
        self.reserved += step * estimate
        self.holders[user_scope] += step
        if not self.holders[user_scope]:
            del self.holders[user_scope]
        self.check_limit(now)

    def check_limit(self, now: float) -> None:
        left = self.limit.amount - self.used
        self.all_reserved.switch(self.reserved >= left, now)
        self.half_reserved.switch(self.reserved >= left / 2, now)


class TokenRate(Quota):
    """A quota whose use drains away, by its amount in a minute, so that a request waits and is not refused.

    Any request may start while some of it is left. One that is larger than the rate leaves a debt, which the next
    must wait out.
    """

    __slots__ = ("_counted_at",)

    @property
    def is_used_up(self) -> bool:
        return False

    def count(self, used: float, now: float) -> bool:
        self.used, self._counted_at = used, now
        return True

    def opens_at(self) -> float | None:
        return self._drained_at() + 0.001 if self.all_reserved.is_on and self.reserved < self.limit.amount else None

    def throttle_for(self, user_scope: str, is_batch: bool) -> Throttle:
        return self.all_reserved

    def check_limit(self, now: float) -> None:
        self.all_reserved.switch(self.reserved >= self.limit.amount or now <= self._drained_at(), now)

    def _drained_at(self) -> float:
        return self._counted_at + 60 * (self.used + self.reserved - self.limit.amount) / self.limit.amount
