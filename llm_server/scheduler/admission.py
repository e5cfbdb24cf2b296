"""Holds each job against its limits: whether it may wait, and whether it may start."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from llm_server.scheduler.events import Submitted
from llm_server.scheduler.jobs import JobState
from llm_server.scheduler.lanes import WaitingJobs
from llm_server.scheduler.limits import (
    BATCH_QUEUE,
    QUEUE,
    Limit,
    Quota,
    Scope,
    TokenRate,
    has_room_for_bytes,
    quotas_among,
)


class Reservation(NamedTuple):
    """What is set aside for a request, from its first start until it is settled. It outlives its jobs."""

    front: str
    user_scope: str
    estimates: Mapping[Quota, int]


class Refusal(NamedTuple):
    job: JobState
    limit: Limit


class Admission:
    def __init__(self, waiting: WaitingJobs, wake: Callable[[str, float], None]) -> None:
        """`wake` asks for a call of `review_rate` with that counter, at that time."""
        self._wake = wake
        self.freed_pools: set[str] = set()  # in which someone is no longer throttled. The caller clears it
        self._waiting = waiting
        self._scopes: dict[str, Scope] = {}
        self._quotas: dict[str, Quota] = {}  # by counter
        self._reservations: dict[str, Reservation] = {}  # by request

    @property
    def is_empty(self) -> bool:
        return not (self._scopes or self._quotas or self._reservations)

    def enter(self, submitted: Submitted, seq: int, at: float, now: float) -> JobState:
        """Begins to follow a job.

        A first attempt's limits take the place of any that earlier jobs brought for the same scopes. A later attempt's
        are as old as its request, so they do not.
        """
        given, principal = submitted.job, submitted.job.principal
        queue = BATCH_QUEUE if given.requirements.is_batch else QUEUE
        scopes = [self._scope(name) for name in (queue, principal.group, principal.account, principal.user_scope)]
        job = JobState(given, submitted.front, submitted.bytes, seq, at, scopes)
        if given.is_first or job.group.is_unused:
            job.group.weight = given.weight
        job.account.has_users |= bool(principal.user)
        most_running = {limit.scope: limit.amount for limit in given.limits if limit.meter == "running"}
        for scope in (job.account, job.user):
            if scope.most_running != most_running.get(scope.id) and (given.is_first or scope.is_unused):
                scope.most_running = most_running.get(scope.id)
                self._check_running(scope, now)
        if quotas := [self._quota(limit, submitted, now) for limit in quotas_among(given.limits)]:
            job.quotas = quotas
            for quota in quotas:
                quota.waiting[job.id] = None
            if given.has_started_before or given.request in self._reservations:
                self.reserve(job, now)
        return job

    def _scope(self, name: str) -> Scope:
        if (scope := self._scopes.get(name)) is None:
            scope = self._scopes[name] = Scope(name)
        return scope

    def _quota(self, limit: Limit, submitted: Submitted, now: float) -> Quota:
        if (quota := self._quotas.get(counter := limit.counter)) is None:
            quota = self._quotas[counter] = TokenRate(limit) if limit.drains else Quota(limit)
        is_new_limit = submitted.job.is_first and quota.limit != limit
        quota.limit = limit if is_new_limit else quota.limit
        if quota.count(submitted.used[counter], now) or is_new_limit:
            self._check_quota(quota, now)
        return quota

    def _check_running(self, scope: Scope, now: float) -> None:
        scope.check_limit(now)
        if scope.at_limit.throttled and not scope.at_limit.is_on:
            self.freed_pools |= self._waiting.put_back(scope.at_limit.throttled)

    def _check_quota(self, quota: Quota, now: float) -> None:
        quota.check_limit(now)
        for throttle in (quota.all_reserved, quota.half_reserved):  # whoever is still kept back is taken out again
            self.freed_pools |= self._waiting.put_back(throttle.throttled)
        self._watch(quota)

    def _watch(self, quota: Quota) -> None:
        if at := quota.opens_at():
            self._wake(quota.limit.counter, at)

    def review_rate(self, counter: str, now: float) -> None:
        if quota := self._quotas.get(counter):
            self._check_quota(quota, now)

    def review(self, quotas: Iterable[Quota], now: float) -> None:
        for quota in quotas:
            self._check_quota(quota, now)

    def count_running(self, job: JobState, step: int, now: float) -> None:
        pool = job.lane.pool
        for scope in job.scopes:
            scope.count_running(pool, job.priority, step)
            if scope.most_running is not None:
                self._check_running(scope, now)
            if step < 0 and pool not in scope.runs:
                self._waiting.note_idle(scope, pool)

    def reserve(self, job: JobState, now: float) -> None:
        """Sets aside what a job's request is likely to use, unless that has been done."""
        quotas, job.quotas, request = job.quotas, (), job.job.request
        if held := self._reservations.get(request):
            self._reservations[request] = held._replace(front=job.front)
        else:
            estimates = {quota: int((job.job.estimates or {})[quota.limit.meter]) for quota in quotas}
            self._reservations[request] = Reservation(job.front, job.user.id, estimates)
            for quota, estimate in estimates.items():
                quota.reserve(job.user.id, estimate, 1, now)
                self._watch(quota)
        self._leave_quotas(job.id, quotas)

    def leave(self, job: JobState) -> None:
        """Stops following a job that neither waits nor runs any more."""
        self._leave_quotas(job.id, job.quotas)
        for scope in job.scopes:
            if scope.is_unused:
                del self._scopes[scope.id]

    def _leave_quotas(self, job: str, quotas: Iterable[Quota]) -> None:
        for quota in quotas:
            quota.waiting.pop(job, None)
            if not (quota.waiting or quota.holders):
                self._quotas.pop(quota.limit.counter, None)

    def settle(self, request: str, used: Mapping[str, float], now: float) -> list[Refusal]:
        """Replaces a request's reservation with what it used. Returns the waiting jobs whose quota is now used up."""
        counted = [self._quotas[counter] for counter in used if counter in self._quotas]
        for quota in counted:
            quota.count(used[quota.limit.counter], now)
        held = self._reservations.pop(request, None) or Reservation("", "", {})
        for quota, estimate in held.estimates.items():
            quota.reserve(held.user_scope, estimate, -1, now)
        self.review(dict.fromkeys((*counted, *held.estimates)), now)
        self._leave_quotas("", held.estimates)
        return self.over_quota(counted)

    def over_quota(self, quotas: Sequence[Quota]) -> list[Refusal]:
        limits = {job: quota.limit for quota in reversed(quotas) if quota.is_used_up for job in quota.waiting}
        return [Refusal(self._waiting.jobs[job], limit) for job, limit in limits.items()]

    def release_all_of(self, front: str, now: float) -> None:
        for request in [request for request, held in self._reservations.items() if held.front == front]:
            self.settle(request, {}, now)

    def refusal(self, newcomer: JobState) -> Refusal | None:
        """The job that must go now that the newcomer waits too, by the first of its limits that is exceeded."""
        for limit in newcomer.job.limits:
            if limit.meter == "bytes" and not self._has_room_for_bytes(newcomer, limit):
                return Refusal(newcomer, limit)
            if limit.meter == "waiting" and self._scopes[limit.scope].waiting > limit.amount:
                return Refusal(self._first_to_go(newcomer, self._scopes[limit.scope]), limit)
        return None

    def _has_room_for_bytes(self, job: JobState, limit: Limit) -> bool:
        scope = self._scopes[limit.scope]
        return has_room_for_bytes(scope.bytes, job.account.bytes if scope is job.queue else 0, limit.amount)

    def _first_to_go(self, newcomer: JobState, scope: Scope) -> JobState:
        """Where several share a limit, whoever has most waiting loses a job."""
        if scope.crowd is None or not (scope is newcomer.queue or scope.has_users):
            return newcomer
        owner = newcomer.job.principal.account if scope is newcomer.queue else newcomer.job.principal.user
        victim = self._waiting.jobs[scope.crowd.first_to_go(owner)]
        return victim if victim.is_sheddable else newcomer
