"""The waiting jobs, and whose is next.

A lane holds jobs that the same free slots can take, so its head never blocks a job that could run. Within it the order
is a tree: groups by their counters, then their accounts, then their users, and at last a line of jobs by arrival. A
second tree holds the same for users with nothing running.

Someone who may not start a job is taken out of the tree when they come first, and put back when that changes. So
neither event costs work for every lane in which they wait.
"""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple, cast

from llm_server.protocol.principal import Path
from llm_server.protocol.usage import Usage
from llm_server.scheduler.jobs import JobState, LaneKey
from llm_server.scheduler.limits import Crowd, Scope
from llm_server.scheduler.ranking import Ranking
from llm_server.scheduler.shares import ACCOUNT, GROUP, USER, Shares, competing_levels

EVERYONE, IDLE = 0, 1  # the two trees

SavedShares = dict[tuple[str, int], dict[Path, float]]  # by pool and priority


class Lane:
    __slots__ = ("key", "lines", "models", "number", "shares", "size", "sizes", "trees")

    def __init__(self, key: LaneKey, number: int, shares: Shares) -> None:
        self.key = key
        self.number = number
        self.shares = shares
        self.lines: dict[Path, Ranking[str]] = {}
        self.trees: tuple[dict[Path, Ranking[str]], ...] = {}, {}  # under each path, what comes next
        self.size = 0
        self.sizes: Counter[str] = Counter()  # by group
        self.models: Counter[str] = Counter()


class Head(NamedTuple):
    """The next job of a lane."""

    job: JobState
    served: tuple[float, float, float]  # the counters of its group, its account and its user

    def goes_before(self, other: "Head | None") -> bool:
        if other is None:
            return True
        ours, theirs = self.job.lane, other.job.lane
        if ours.precedence != theirs.precedence:
            return ours.precedence < theirs.precedence
        for level in range(USER) if ours.pool == theirs.pool else ():
            if self.job.path[level] != other.job.path[level]:
                return (self.served[level], self.job.order) < (other.served[level], other.job.order)
        return self.job.order < other.job.order


class Branch(NamedTuple):
    """A part of a tree that has been taken out. Its lane may be gone by the time that it is put back."""

    lane: LaneKey
    tree: int
    path: Path


class WaitingJobs:
    def __init__(self) -> None:
        self.jobs: dict[str, JobState] = {}
        self.by_model: dict[str, dict[str, JobState]] = {}
        self.lanes: dict[str, dict[LaneKey, Lane]] = {}  # by pool
        self.saved_shares: SavedShares = {}  # an earlier leader's
        self._numbered: dict[int, Lane] = {}
        self._numbers = itertools.count()
        self._ranked: dict[tuple[str, int], Ranking[int]] = {}  # by pool and tree: its lanes, by precedence
        self._shares: dict[tuple[str, int], Shares] = {}  # by pool and priority
        self._lanes_of: dict[tuple[Shares, str], dict[Lane, None]] = {}  # where a group waits
        self._not_idle: dict[tuple[str, str], dict[Hashable, None]] = {}  # by user and pool: out of the idle tree

    def add(self, job: JobState, is_new: bool = True) -> None:
        """Puts a job into the lane that it names. One that only changes lanes keeps its counters as they are."""
        key, path = job.lane, job.path
        lane = self.lanes.get(key.pool, {}).get(key) or self._new_lane(key)
        for level in competing_levels(job) if is_new else ():
            rivals = lane.trees[EVERYONE].get(path[: level - 1])
            if rivals is None or path[level - 1] not in rivals.scores:
                lane.shares.lift(job, level, rivals)
                self._reorder(lane.shares, path[:level])
        if (line := lane.lines.get(path)) is None:
            line = lane.lines[path] = Ranking()
        line.put(job.id, job.order)
        for tree in (EVERYONE, IDLE):
            self._attach(lane, tree, path)
        self.jobs[job.id] = self.by_model.setdefault(job.model, {})[job.id] = job
        self._lanes_of.setdefault((lane.shares, path[0]), {})[lane] = None
        self._count(job, lane, 1)
        priority = job.priority if job.is_sheddable else math.inf
        for scope, owner in ((job.queue, path[1]), (job.account, path[2])):
            scope.crowd = scope.crowd or Crowd()
            scope.crowd.add(owner, job.id, priority, job.seq)

    def remove(self, job: JobState) -> None:
        lane = self._leave(job)
        self._drop_unused(lane)

    def move(self, job: JobState, key: LaneKey) -> None:
        """Puts a waiting job into another lane, where it keeps its place."""
        lane = self._leave(job)
        job.lane = key
        self.add(job, is_new=key.pool != lane.key.pool)
        self._drop_unused(lane)

    def _new_lane(self, key: LaneKey) -> Lane:
        if (shares := self._shares.get(key[:2])) is None:
            shares = self._shares[key[:2]] = Shares(self.saved_shares.pop(key[:2], {}))
        lane = self.lanes.setdefault(key.pool, {})[key] = Lane(key, next(self._numbers), shares)
        self._numbered[lane.number] = lane
        return lane

    def _leave(self, job: JobState) -> Lane:
        lane, path = self.lanes[job.lane.pool][job.lane], job.path
        lane.lines[path].remove(job.id)
        if not lane.lines[path]:
            del lane.lines[path]
            for tree in (EVERYONE, IDLE):
                self._detach(lane, tree, path)
        del self.jobs[job.id], self.by_model[job.model][job.id]
        if not self.by_model[job.model]:
            del self.by_model[job.model]
        self._count(job, lane, -1)
        if path[0] not in lane.sizes:
            del (lanes := self._lanes_of[lane.shares, path[0]])[lane]
            if not lanes:
                del self._lanes_of[lane.shares, path[0]]
        for scope, owner in ((job.queue, path[1]), (job.account, path[2])):
            assert scope.crowd is not None
            scope.crowd.remove(owner, job.id)
        return lane

    def _drop_unused(self, lane: Lane) -> None:
        key = lane.key
        if not lane.shares.waiting:
            del self._shares[key[:2]]
        if not lane.size:
            del self._numbered[lane.number], self.lanes[key.pool][key]
            if not self.lanes[key.pool]:
                del self.lanes[key.pool]

    def _count(self, job: JobState, lane: Lane, step: int) -> None:
        lane.size += step
        lane.shares.waiting += step
        for counts, name in ((lane.sizes, job.path[0]), (lane.models, job.model)):
            counts[name] += step
            if not counts[name]:
                del counts[name]
        for scope in job.scopes:
            scope.waiting += step
            scope.bytes += step * job.bytes

    def _attach(self, lane: Lane, tree: int, path: Path) -> None:
        nodes = lane.trees[tree]
        while path:
            if (rivals := nodes.get(path[:-1])) is None:
                rivals = nodes[path[:-1]] = Ranking()
            elif path[-1] in rivals.scores:
                return
            rivals.put(path[-1], lane.shares.counter(path))
            path = path[:-1]
        if (lanes := self._ranked.get((lane.key.pool, tree))) is None:
            lanes = self._ranked[lane.key.pool, tree] = Ranking()
        lanes.put(lane.number, lane.key.precedence)

    def _detach(self, lane: Lane, tree: int, path: Path) -> None:
        nodes = lane.trees[tree]
        while path:
            rivals = nodes.get(path[:-1])
            if rivals is None or not rivals.remove(path[-1]) or rivals:
                return
            path = path[:-1]
            del nodes[path]
        (lanes := self._ranked[lane.key.pool, tree]).remove(lane.number)
        if not lanes:
            del self._ranked[lane.key.pool, tree]

    def _reorder(self, shares: Shares, path: Path) -> None:
        """Writes a changed counter into every lane in which its owner waits."""
        for lane in self._lanes_of.get((shares, path[0]), ()):
            for nodes in lane.trees:
                if (rivals := nodes.get(path[:-1])) is not None and path[-1] in rivals.scores:
                    rivals.put(path[-1], shares.counter(path))

    def charge(self, job: JobState, total: float) -> None:
        """Brings a running job's cost up to `total`."""
        cost, job.charged = 0 if job.charged is None else total - job.charged, total
        if cost and (shares := self._shares.get(job.lane[:2])):
            for level in competing_levels(job):
                shares.add(job, level, cost)
                self._reorder(shares, job.path[:level])

    def note_start(self, job: JobState) -> None:
        if shares := self._shares.get(job.lane[:2]):
            shares.raise_floors(job)
        self.charge(job, job.cost(Usage(job.job.prompt_cost)))

    def shares_to_save(self) -> SavedShares:
        return {key: shares.served for key, shares in self._shares.items()}

    def has_candidates(self, pool: str) -> bool:
        """False if nobody waits in the pool but those who are known to be throttled."""
        return (pool, EVERYONE) in self._ranked

    def lanes_in_order(self, pool: str, tree: int) -> list[Lane]:
        return [self._numbered[number] for number in self._ranked.get((pool, tree), ())]

    def head(self, lane: Lane, tree: int) -> Head | None:
        """The lane's next job that is not throttled."""
        nodes = lane.trees[tree]
        while groups := nodes.get(()):
            group = groups.first()
            account = (accounts := nodes[group,]).first()
            user = (users := nodes[group, account]).first()
            job = self.jobs[lane.lines[group, account, user].first()]
            if (obstacle := self._obstacle(job, tree)) is None:
                return Head(job, (groups.scores[group], accounts.scores[account], users.scores[user]))
            level, throttled = obstacle
            self._detach(lane, tree, job.path[:level])
            throttled[Branch(lane.key, tree, job.path[:level])] = None
        return None

    def _obstacle(self, job: JobState, tree: int) -> tuple[int, dict[Hashable, None]] | None:
        """The widest level at which the job is kept back, and where to note that."""
        if job.account.at_limit.is_on:
            return ACCOUNT, job.account.at_limit.throttled
        if job.user.at_limit.is_on:
            return USER, job.user.at_limit.throttled
        for quota in job.quotas:
            if quota.all_reserved.is_on:
                level = {job.group.id: GROUP, job.account.id: ACCOUNT}.get(quota.limit.scope, USER)
                return level, quota.all_reserved.throttled
            if (throttle := quota.throttle_for(job.user.id, job.is_batch)).is_on:
                return USER, throttle.throttled
        if tree == IDLE and not job.is_idle:
            return USER, self._not_idle.setdefault((job.user.id, job.lane.pool), {})
        return None

    def put_back(self, throttled: dict[Hashable, None]) -> set[str]:
        """Ends a throttle's hold on these. Returns the pools in which they wait."""
        pools = set()
        for key, tree, path in cast(dict[Branch, None], throttled):
            lane = self.lanes.get(key.pool, {}).get(key)
            if lane and path in (lane.lines if len(path) == USER else lane.trees[tree]):
                self._attach(lane, tree, path)
                pools.add(key.pool)
        throttled.clear()
        return pools

    def note_idle(self, scope: Scope, pool: str) -> None:
        """Call it when a scope's last job in a pool has ended."""
        if throttled := self._not_idle.pop((scope.id, pool), None):
            self.put_back(throttled)

    def heads_of(self, job: JobState) -> Iterator[JobState]:
        """The first job in each line of this job's user, at its priority in its pool."""
        shares = self._shares.get(job.lane[:2])
        for lane in self._lanes_of.get((shares, job.path[0]), ()) if shares else ():
            if line := lane.lines.get(job.path):
                yield self.jobs[line.first()]

    def position(self, job: JobState) -> int:
        """An estimate: behind every higher priority, and as if lanes, groups, accounts and users alternated."""
        lanes = self.lanes[job.lane.pool]
        lane, path = lanes[job.lane], job.path
        first = self.head(lane, EVERYONE)
        ahead, own = lane.lines[path].rank(job.id) or 0, lane.sizes[path[0]]
        for level in (USER, ACCOUNT, GROUP):
            rivals = lane.trees[EVERYONE].get(path[: level - 1]) or Ranking()
            rank = rivals.rank(path[level - 1])
            others = len(rivals) - (rank is not None)
            most = lane.size - own if level == GROUP else own - 1 - ahead
            ahead += min((others if rank is None else rank) + ahead * others, most)
        position = ahead + 1
        for other in lanes.values():
            if other.key.precedence < lane.key.precedence:
                position += other.size
            elif other.key.precedence == lane.key.precedence and other is not lane:
                line = other.lines.get(path) or Ranking()
                if line and line.scores[line.last()] < job.order:  # such as its user's paused reply
                    position += len(line)
                if rival := self.head(other, EVERYONE):
                    position += min(other.size - len(line), ahead + rival.goes_before(first))
        return position
