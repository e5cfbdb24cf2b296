"""Which running reply should give up its slot, and for which waiting job."""

import heapq
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from llm_server.scheduler.jobs import RANKS, JobState
from llm_server.scheduler.lanes import EVERYONE, IDLE, Head, WaitingJobs
from llm_server.scheduler.pools import Pool, Slots

WAIT_BEFORE_PAUSING_SECONDS = 0.08  # a slot may come free by itself. A batch makes way at once
ANSWER_SECONDS = 1  # for the daemon to pause the job, or to decline
LOOK_SECONDS = 0.05
MOST_CANDIDATES, MOST_CLAIMANTS = 64, 16


class SlotClaim(NamedTuple):
    job: JobState
    victim: JobState

    @property
    def due(self) -> float:
        return self.job.submitted + (0 if self.victim.is_batch else WAIT_BEFORE_PAUSING_SECONDS)


def is_owed(job: JobState, victim: JobState) -> bool:
    """Whether a waiting job is owed the slot of a running one.

    It is if it has the higher priority, or if the slot brings the two sides nearer to their fair shares. The sides are
    those where the two part: groups, accounts or users. So inventing users gains nothing.
    """
    if job.priority != victim.priority:
        return job.priority > victim.priority
    if job.is_batch:
        return False
    # Against pausing back and forth: a paused job takes no slot back, and a slot that was won in line stays won.
    if not job.is_idle and (job.job.paused_on or victim.started > job.submitted):
        return False
    sides = zip((job.group, job.account, job.user), (victim.group, victim.account, victim.user), strict=True)
    ours, theirs = next(((one, other) for one, other in sides if one is not other), (job.user, job.user))
    our_runs, their_runs = ours.runs.get(victim.lane.pool, 0), theirs.runs.get(victim.lane.pool, 0)
    our_weight, their_weight = (ours.weight, theirs.weight) if ours is job.group else (1, 1)
    # The move must lower the sum of runs² / weight, which is least at the fair shares. So no move can undo another.
    is_nearer = (2 * our_runs + 1) / our_weight < (2 * their_runs - 1) / their_weight
    return their_runs > 1 and (is_nearer or not our_runs)


def candidates_in(pool: Pool) -> list[JobState]:
    """The jobs to pause first: the lowest priority, then the group and the user that run most, then the newest."""

    def order(job: JobState) -> tuple[float, ...]:
        return job.priority, -job.group.runs[pool.name] / job.group.weight, -job.user.runs[pool.name], -job.seq

    return heapq.nsmallest(MOST_CANDIDATES, pool.pausable.values(), key=order)


def victim_for(
    job: JobState, pool: Pool, candidates: list[JobState], backends: Mapping[str, Slots], now: float
) -> JobState | None:
    is_spare = not job.is_idle and pool.keeps_spare_from(job.lane, len(candidates) - 1, now)
    for victim in candidates:
        backend = backends[victim.backend]
        if (
            is_owed(job, victim)
            and backend.could_take(job, freed=1)
            and (not is_spare or backend.lends_spare(job.lane))
        ):
            return victim
    return None


def victim_for_room(pool: Pool, backends: Mapping[str, Slots]) -> JobState | None:
    """A reply whose tokens are needed: by the first in line for a cache, or so that a strict one does not overflow.

    Sessions of one priority make way between their turns instead, since a pause would cost them the whole context.
    """
    for victim in candidates_in(pool):
        if ledger := backends[victim.backend].ledger:
            is_outranked = ledger.claim and ledger.claim.is_owed and ledger.claim.job.priority > victim.priority
            is_overflowing = ledger.strict_room() < 0 and len(backends[victim.backend].jobs) > 1
            if is_overflowing or (is_outranked and (victim.session or ledger.cache.is_strict)):
                return victim
    return None


def next_claim(pool: Pool, waiting: WaitingJobs, backends: Mapping[str, Slots], now: float) -> SlotClaim | None:
    """The first claim that is due, or else the one that will be soonest."""
    candidates, early = candidates_in(pool), []
    for job in _claimants(pool, waiting, candidates[0].priority) if candidates else ():
        if victim := victim_for(job, pool, candidates, backends, now):
            if (claim := SlotClaim(job, victim)).due <= now:
                return claim
            early.append(claim)
    return min(early, key=lambda claim: claim.due, default=None)


def _claimants(pool: Pool, waiting: WaitingJobs, lowest_priority: int) -> Iterator[JobState]:
    """The jobs that might be owed a slot: the heads of the first lanes, then the next jobs of those who run least.

    A job that is held for a cache has a free slot to go to.
    """
    heads: list[Head] = []
    for tree, priority in ((EVERYONE, lowest_priority + 1), (IDLE, lowest_priority)):
        for lane in waiting.lanes_in_order(pool.name, tree)[:MOST_CLAIMANTS]:
            if lane.key.precedence <= -priority * RANKS and not lane.key.held_for:
                heads += filter(None, [waiting.head(lane, tree)])
    heads.sort(key=lambda head: (head.job.lane.precedence, head.served[0], head.job.order))
    yield from (head.job for head in heads)

    def runs(job: JobState) -> tuple[float, int]:
        return job.group.runs[pool.name] / job.group.weight, job.user.runs[pool.name]

    wanting = {job.path: job for job in pool.running.values() if job.user.waiting and not job.is_batch}
    for running in heapq.nsmallest(MOST_CLAIMANTS, wanting.values(), key=runs):
        yield from (job for job in waiting.heads_of(running) if not (job.held_for or job.is_throttled))
