"""A job, which is one attempt at a request: as its front describes it, and as the scheduler follows it."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, get_args

from llm_server.protocol.principal import Principal
from llm_server.protocol.usage import Usage
from llm_server.scheduler.cluster import Placement, Requirements
from llm_server.scheduler.limits import Limit, Meter, Quota, Scope, Throttle
from llm_server.scheduler.sessions import Session

BATCH_PRIORITY = -101  # below any that a key can have
RESTARTABLE = "restartable"
IN_LINE = "in line"  # for room in any cache
GENERATED_TOKEN_COST = 2
CACHED_TOKEN_COST = 0.1
RANKS = 4  # within a priority

Reason = Literal["slot", "cache", "loading", "own_limit", "quota", "paused", "down"]
REASONS: tuple[Reason, ...] = get_args(Reason)
Waits = dict[Reason, float]  # in seconds


def cost(usage: Usage) -> float:
    """What a job costs its fair share."""
    return usage.prompt - usage.cached * (1 - CACHED_TOKEN_COST) + usage.generated * GENERATED_TOKEN_COST


class Job(NamedTuple):
    id: str  # request.attempt
    principal: Principal
    requirements: Requirements
    limits: Sequence[Limit] = ()
    priority: int = 0
    weight: float = 1  # of its group's share
    prompt_cost: int = 0
    estimates: Mapping[Meter, float] | None = None  # to set aside in each of its quotas, budgets and token rates
    has_started_before: bool = False  # an earlier attempt got a slot, and so set those aside
    rank: int = 0  # within its priority: 1 for a retry, 2 if its client is in the middle of a reply
    paused_on: str = ""  # the backend that it gave up
    pausable: str = ""  # the kind of reply that its backend must be able to continue for that, or RESTARTABLE
    prefixes: Sequence[tuple[str, int]] = ()  # hashes of its prompt's prefixes and their bytes, shortest first
    opening_bytes: int = 0  # of the prompt's tools and system messages
    prompt_tokens: int = 0  # an estimate; 0 if it takes no room in a KV cache
    most_reply_tokens: int = 0
    age: float = 0  # seconds since its request arrived, if it takes that request's place in line

    @property
    def request(self) -> str:
        return self.id.partition(".")[0]

    @property
    def opening(self) -> tuple[str, int]:
        """The longest of its prefixes that lies within `opening_bytes`."""
        within = (prefix for prefix in reversed(self.prefixes) if prefix[1] <= self.opening_bytes)
        return next(within, ("", 0)) if self.opening_bytes else ("", 0)

    @property
    def is_first(self) -> bool:
        return self.id.endswith(".1")


class LaneKey(NamedTuple):
    """What jobs must have in common for the same free slots to take them."""

    pool: str
    priority: int
    rank: int
    model: str  # it stands for all that exactly the same backends serve
    placement: Placement
    continues: str = ""
    held_for: str = ""  # the backend whose cache they wait for
    pausable: str = ""
    quotas: tuple[str, ...] = ()  # see `JobState.quota_kinds`
    room: str = ""  # IN_LINE, or the backend in whose cache they have room

    @property
    def precedence(self) -> int:
        """The lower, the sooner."""
        return -(self.priority * RANKS + self.rank)


class WaitTimer:
    """Divides a job's wait among its reasons, without any work for the job while nothing about it changes."""

    __slots__ = ("_marks", "_since", "reason", "waits")

    def __init__(self, since: float, reason: Reason) -> None:
        self.reason = reason
        self.waits: Waits = {}
        self._since = since
        self._marks: Sequence[tuple[Reason, Throttle, float]] = ()

    def restart(self, now: float, reason: Reason, throttles: Sequence[tuple[Reason, Throttle]] = ()) -> None:
        """From now on the job waits for `reason`, except while one of the `throttles` is on."""
        self.waits, self._since, self.reason = self.read(now) if now > self._since else self.waits, now, reason
        self._marks = [(why, throttle, throttle.seconds(now)) for why, throttle in throttles]

    def read(self, now: float) -> Waits:
        waits, left, throttled = dict(self.waits), now - self._since, Waits()
        for why, throttle, mark in self._marks:
            throttled[why] = max(throttled.get(why, 0), throttle.seconds(now) - mark)
        for why, seconds in (*throttled.items(), (self.reason, left)):
            if (seconds := min(seconds, left)) > 0:
                waits[why], left = waits.get(why, 0) + seconds, left - seconds
        return waits


class JobState:
    """A job from its arrival to its end. It runs once it has a `backend`."""

    __slots__ = (
        *("account", "backend", "bytes", "charged", "daemon", "front", "group", "has_been_held", "held_for", "id"),
        *("is_batch", "job", "lane", "model", "overflow_wait", "path", "pausable", "placed_in", "priority", "queue"),
        *("quotas", "scopes", "seq", "started", "submitted", "timer", "user", "yields_to"),
        *("cached_share", "in_line_since", "place_in_line", "room", "session", "tokens"),
    )
    lane: LaneKey

    def __init__(self, job: Job, front: str, size: int, seq: int, submitted: float, scopes: Sequence[Scope]) -> None:
        self.job = job
        self.id = job.id
        self.model = job.requirements.model
        self.is_batch = job.requirements.is_batch
        self.priority = BATCH_PRIORITY if self.is_batch else job.priority
        self.path = job.principal[:3]
        self.front = front
        self.bytes = size
        self.seq = seq
        self.submitted = submitted
        self.queue, self.group, self.account, self.user = scopes
        self.scopes = tuple(dict.fromkeys(scopes))  # each once
        self.quotas: Sequence[Quota] = ()  # in which it has yet to set its tokens aside
        self.charged: float | None = 0  # None if another leader has charged it
        # While it waits
        self.timer = WaitTimer(submitted, "down")  # no scheduler had it until now
        self.placed_in = -1  # the version of the cluster that its lane was chosen for
        self.overflow_wait: float = -1  # the largest overflow_after that it has passed
        self.held_for = ""
        self.has_been_held = False
        self.room = ""  # as its lane has it
        self.in_line_since, self.place_in_line = submitted, 0
        self.session: Session | None = None  # if its prompt is long
        # While it runs
        self.backend = self.daemon = ""
        self.started = 0.0
        self.tokens = 0.0  # in its backend's ledger
        self.cached_share = 0.0  # of its prompt, by that ledger
        self.pausable = False
        self.yields_to: str | None = None  # it has been asked to pause for that job

    @property
    def order(self) -> tuple[bool, float, int]:
        """A paused job goes back ahead of the others in its line, and a declined one to where it was."""
        return not self.job.paused_on, self.submitted - self.job.age, self.seq

    @property
    def is_idle(self) -> bool:
        """Whether its user has nothing running in its pool."""
        return self.lane.pool not in self.user.runs

    @property
    def is_sheddable(self) -> bool:
        return not (self.is_batch or self.job.rank or self.job.paused_on)

    @property
    def quota_kinds(self) -> tuple[str, ...]:
        """Jobs of one group, account or user that agree in these have the same quotas there, so none blocks another.

        They name no scope that the principal implies, or every client would have a lane.
        """
        kinds = []
        for quota in self.quotas:
            limit, scope = quota.limit, quota.limit.scope
            is_one_of_several_keys = scope.startswith("key:") and not self.account.id.endswith(scope)
            kinds.append(limit._replace(scope=scope if is_one_of_several_keys else scope.partition(":")[0]).counter)
        return tuple(kinds)

    def cost(self, usage: Usage) -> float:
        """A paused reply has paid for its prompt. Most engines do not say what they had cached, unless asked to."""
        prompt = 0 if self.job.paused_on else usage.prompt
        return cost(Usage(prompt, usage.generated, min(prompt, usage.cached or int(prompt * self.cached_share))))

    def throttles(self) -> list[tuple[Reason, Throttle]]:
        """All that could keep it from a free slot."""
        throttles: list[tuple[Reason, Throttle]] = [("own_limit", self.account.at_limit)]
        if self.user is not self.account:
            throttles.append(("own_limit", self.user.at_limit))
        for quota in self.quotas:
            throttles.append(("quota", quota.throttle_for(self.user.id, self.is_batch)))
        return throttles

    @property
    def is_throttled(self) -> bool:
        return any(throttle.is_on for _, throttle in self.throttles())

    @property
    def reason(self) -> Reason:
        """Why it waits just now."""
        if self.timer.reason == "down":
            return self.timer.reason
        return next((why for why, throttle in self.throttles() if throttle.is_on), self.timer.reason)
