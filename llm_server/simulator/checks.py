"""The invariants, stated apart from the code that keeps them."""

from collections import Counter
from collections.abc import Iterable, Mapping

from llm_server.scheduler import events
from llm_server.scheduler.core import Scheduler
from llm_server.scheduler.events import Action
from llm_server.scheduler.jobs import IN_LINE, JobState
from llm_server.simulator.clock import Clock
from llm_server.simulator.engine import Engine
from llm_server.simulator.front import Life
from llm_server.simulator.process import Process
from llm_server.simulator.store import Message, Run, Store

LATE_SECONDS = 0.05  # by which the network may delay or reorder news


class Violation(AssertionError):
    pass


def require(holds: object, problem: str) -> None:
    if not holds:
        raise Violation(problem)


class Observer:
    """It sees what happens in a run. This one checks nothing, which is faster."""

    def __init__(
        self, clock: Clock, store: Store, engines: Mapping[str, Engine], processes: Mapping[str, Process]
    ) -> None:
        self.seen: Counter[str] = Counter()  # what has happened, so that a test can tell what the runs cover
        self._clock, self._store, self._engines, self._processes = clock, store, engines, processes
        self._has_run: set[str] = set()
        self._counts: dict[str, tuple[float, float]] = {}  # by counter: as the leader last heard it, and when

    def delivered(self, message: Message) -> None:
        pass

    def commit(self, token: str, actions: list[Action]) -> bool:
        return self._store.commit(token, actions)

    def engine_changed(self, engine: Engine) -> None:
        pass

    def told(self, news: Iterable[events.Event]) -> None:
        pass

    def stepped(self, scheduler: Scheduler, actions: list[Action]) -> None:
        pass

    def ended(self, lives: Iterable[Life]) -> None:
        pass


class Checks(Observer):
    def delivered(self, message: Message) -> None:
        self.seen[type(message).__name__] += 1
        if isinstance(message, Run):
            require(message.job not in self._has_run, f"{message.job} ran twice")
            self._has_run.add(message.job)

    def commit(self, token: str, actions: list[Action]) -> bool:
        is_stale = token != self._store.leader
        self.seen["stale commit"] += is_stale
        is_taken = self._store.commit(token, actions)
        require(not (is_stale and is_taken), f"the deposed leader {token} has committed {actions}")
        return is_taken

    def engine_changed(self, engine: Engine) -> None:
        """A daemon that is frozen, or has not yet seen its connection break, cannot hang up. That is the exception."""
        model, now = engine.model, self._clock.now
        senders = (self._processes[each.daemon.partition(".")[0]] for each in engine.open.values())
        generating = sum(now > sender.frozen_until and not sender.is_cut_off and sender.has_lease for sender in senders)
        require(generating <= model.slots, f"{model.name} has {generating} requests in {model.slots} slots")
        if model.stated_cache and model.stated_cache.is_strict and generating == len(engine.open) > 1:
            tokens = sum(each.life.request.prompt_tokens for each in engine.open.values())
            require(tokens <= model.stated_cache.tokens, f"{model.name} has prompts of {tokens} tokens at once")
        require(engine.state == "ready" or not engine.open, f"{model.name} is {engine.state} with requests open")
        present = [
            name
            for name, each in self._engines.items()
            if each.model.device == model.device and each.state != "stopped"
        ]
        require(not model.device or len(present) <= 1, f"{present} share the device {model.device}")

    def stepped(self, scheduler: Scheduler, actions: list[Action]) -> None:
        running = [job for job in scheduler.jobs.values() if job.backend]
        for action in actions:
            if isinstance(action, events.Start) and (job := scheduler.jobs.get(action.job)) and job.backend:
                self._check_start(scheduler, job, action, running)
            elif isinstance(action, events.Pause) and (job := scheduler.jobs.get(action.job)):
                self._check_pause(scheduler, job, running)
        for job in scheduler.waiting.jobs.values():
            self._check_wait(scheduler, job, running)

    def _check_start(self, scheduler: Scheduler, job: JobState, start: events.Start, running: list[JobState]) -> None:
        self.seen.update(list(start.waits))
        waited = job.started - job.submitted
        require(abs(sum(start.waits.values()) - waited) < 1e-6, f"{job.id} waited {waited} s, for {start.waits}")
        if self._engines[job.backend].model.overflow_after is not None:
            self.seen["overflowed"] += 1
            require(not job.is_batch, f"the batch line {job.id} has overflowed")
        require(not _is_over(job, running, 0), f"{job.id} has started over a limit")
        for rival in scheduler.waiting.jobs.values():
            is_alike = rival.lane[3:] == job.lane[3:] and rival.reason == "slot" and not rival.has_been_held
            if is_alike and rival.path == job.path and rival.seq < job.seq and rival.lane.pool == job.lane.pool:
                is_ahead = rival.lane.precedence <= job.lane.precedence and not job.job.paused_on
                require(not is_ahead or job.has_been_held or self._was_waited_for(job), f"{job.id} overtook {rival.id}")

    def _was_waited_for(self, job: JobState) -> bool:
        return bool(self.seen[f"paused for {job.id}"])

    def _check_pause(self, scheduler: Scheduler, victim: JobState, running: list[JobState]) -> None:
        require(victim.job.pausable, f"{victim.id} cannot be paused")
        if claimant := scheduler.jobs.get(victim.yields_to or ""):
            self.seen[f"paused for {claimant.id}"] += 1
            require(claimant.priority >= victim.priority, f"{victim.id} gives way to the lower {claimant.id}")
            is_only = sum(job.group is victim.group for job in running) == 1
            require(claimant.priority > victim.priority or not is_only, f"{victim.id} is its group's only reply")

    def _check_wait(self, scheduler: Scheduler, job: JobState, running: list[JobState]) -> None:
        """No engine idles while a job that it could serve waits, but for the reason that is given."""
        reason = job.reason
        if reason == "own_limit":
            require(_is_over(job, running, 1), f"{job.id} waits for a limit that it is not at")
        if reason == "quota":
            self._check_quota_wait(job)
        self.seen["in line for room"] += job.room == IN_LINE
        if reason in ("own_limit", "quota", "cache"):
            return
        is_idle = not any(other.path[1:] == job.path[1:] or other.account is job.user for other in running)
        for backend in scheduler.router.backends.values():
            state = backend.state
            is_open = state.up and not state.silent and state.overflow is None and job.model in state.ready_models
            kept_free = 0 if is_idle else state.reserved + 1
            free = state.slots - sum(other.backend == state.id for other in running)
            require(not is_open or free <= kept_free, f"{job.id} waits ({reason}) while {state.id} has {free} slots")

    def _check_quota_wait(self, job: JobState) -> None:
        meters = [quota.limit.meter for quota in job.quotas if quota.throttle_for(job.user.id, job.is_batch).is_on]
        self.seen.update(f"waits for {meter}" for meter in meters)
        for quota in job.quotas:
            if quota.limit.drains and quota.all_reserved.is_on:
                used = self._counts.get(quota.limit.counter, (0, 0))
                left = max(0, used[0] - quota.limit.drains * (self._clock.now - used[1] - LATE_SECONDS) / 60)
                require(left + quota.reserved >= quota.limit.amount, f"{job.id} waits for a rate that has room")

    def told(self, news: Iterable[events.Event]) -> None:
        """Notes the counts that a scheduler is about to hear."""
        for event in news:
            counted = event.submitted if isinstance(event, events.Recovered) else event
            if isinstance(counted, events.Submitted | events.Settled):
                self._counts |= {counter: (used, self._clock.now) for counter, used in counted.used.items()}

    def ended(self, lives: Iterable[Life]) -> None:
        _check_spending(lives)


def _check_spending(lives: Iterable[Life]) -> None:
    """No request began while those before it had used up a quota, a budget or a rate. A fault may lose counts."""
    used: dict[str, tuple[float, float]] = {}
    for started, _, life in sorted((life.started, life.id, life) for life in lives if life.started):
        for limit in life.request.limits:
            if limit.is_reserved:
                before, at = used.get(limit.counter, (0, started))
                before = max(0, before - limit.drains * (started - at) / 60)
                slack = limit.drains * LATE_SECONDS / 60
                is_past = before >= limit.amount + slack and started > at + LATE_SECONDS
                require(not is_past, f"{life.id} began when {before} of {limit} had been used")
                used[limit.counter] = before + life.used[limit.meter], started


def _is_over(job: JobState, running: list[JobState], more: int) -> bool:
    """Whether its account would be over its running limit with `more` jobs."""
    own = sum(other.job.principal.account == job.job.principal.account for other in running)
    return any(limit.meter == "running" and own + more > limit.amount for limit in job.job.limits)
