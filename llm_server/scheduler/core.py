"""The scheduler: it takes events, and decides which jobs start, pause or are refused."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Literal

from llm_server.protocol.principal import Principal
from llm_server.scheduler import events, pausing
from llm_server.scheduler.admission import Admission, Refusal
from llm_server.scheduler.affinity import Affinity, Choice, Known
from llm_server.scheduler.cluster import Placement, Requirements
from llm_server.scheduler.events import Action, Estimate, Event, Pause, Place, Shed, Start
from llm_server.scheduler.jobs import IN_LINE, Job, JobState, LaneKey
from llm_server.scheduler.lanes import EVERYONE, IDLE, Head, WaitingJobs
from llm_server.scheduler.limits import Scope
from llm_server.scheduler.line import Line
from llm_server.scheduler.loading import TICK_SECONDS, Loader
from llm_server.scheduler.overlaps import Overlaps
from llm_server.scheduler.pools import Pool, Slots
from llm_server.scheduler.rooms import Rooms
from llm_server.scheduler.routing import Router

PLACEMENTS_PER_STEP = 256  # after the backends have changed, so that a deep queue stalls no stream
ROOM_HOLD_SECONDS = 1  # for a slot where a job has room, before it looks at the other backends again
OVERFLOW_LOOK_SECONDS = 0.25, 1.0  # the least and the most time between looks at a job's expected wait

Timer = tuple[Literal["hold", "overflow", "pause", "load", "room", "rate"], str]  # and its job, pool or counter


class Scheduler:
    """Call `step` whenever there are events, and by `wake_at` if there are none."""

    def __init__(self, config: events.Configured) -> None:
        self.jobs: dict[str, JobState] = {}
        self.waiting = WaitingJobs()
        self.router = Router()
        self.admission = Admission(self.waiting, lambda counter, at: self._set_timer(("rate", counter), at))
        self.affinity = Affinity(self.router.backends)
        self.rooms = Rooms(self.router.backends)
        self.line = Line(self.router.backends, self.waiting)
        self.loader = Loader(self.router.backends, self.waiting)
        self.overlaps = Overlaps()
        self._now = 0.0
        self._seq = 0  # counts arrivals and new conversations
        self._actions: list[Action] = []
        self._to_match: set[str] = set()  # pools whose work or room has changed
        self._to_place: deque[str] = deque()  # jobs whose lanes were chosen for an earlier cluster
        self._timers: dict[Timer, float] = {}
        self._timer_heap: list[tuple[float, Timer]] = []
        self._handlers: dict[type, Callable[[Any], None]] = {
            events.Configured: self._configure,
            events.Submitted: self._submit,
            events.Recovered: self._recover,
            events.Charged: self._charge,
            events.PausabilityChanged: self._change_pausability,
            events.Refused: self._take_back,
            events.Ended: self._end,
            events.Settled: self._settle,
            events.BackendChanged: self._change_backend,
            events.ProcessLeft: self._forget_process,
            events.ResidentsChanged: self._change_residents,
        }
        self._configure(config)

    def step(self, news: Iterable[Event], now: float) -> list[Action]:
        self._now, self._actions = now, []
        for event in news:
            self._handlers[type(event)](event)
        self._run_timers()
        self._match()
        return self._actions

    @property
    def wake_at(self) -> float:
        if self._to_place:
            return self._now
        return self._timer_heap[0][0] if self._timer_heap else math.inf

    def place_of(self, job_id: str, now: float) -> Place | None:
        """None unless the job waits."""
        if (job := self.waiting.jobs.get(job_id)) is None:
            return None
        position, seconds = self.line.expected_wait(job) if job.room == IN_LINE else (self.waiting.position(job), None)
        return Place(position, job.reason, job.timer.read(now), seconds, job.lane.pool)

    def estimates(self, now: float) -> dict[str, Estimate]:
        """For each model whose pool is busy."""
        busy = {name: pool for name, pool in self.router.pools.items() if pool.running or name in self.waiting.lanes}
        candidates = {name: pausing.candidates_in(pool) for name, pool in busy.items()}
        estimates = {}
        for model, route in self.router.routes.items() if busy else ():
            if route.pool in busy:
                lanes = self.waiting.lanes.get(route.pool, {}).values()
                ahead = [lane for lane in lanes if lane.key.priority >= 0 and model in lane.models]
                newcomer = _newcomer(LaneKey(route.pool, 0, 0, model, Placement(hosted=True)))
                victim = pausing.victim_for(
                    newcomer, busy[route.pool], candidates[route.pool], self.router.backends, now
                )
                would_pause = victim is not None and not any(lane.key.priority for lane in ahead)
                estimates[model] = Estimate(sum(lane.models[model] for lane in ahead), would_pause)
        return estimates

    # Events

    def _configure(self, config: events.Configured) -> None:
        self._config = config
        self.router.configure(config.settings.cluster)

    def _submit(self, submitted: events.Submitted) -> None:
        if submitted.job.id in self.jobs:
            return
        self._match()  # whoever waited before it has the first claim on what has come free
        job = self._enter(submitted, self._now)
        pool = self.router.pool(job.lane.pool)
        pool.note_visit(job, self._now)
        if self._starts_unopposed(job, pool):
            return
        self._enqueue(job)
        self._match()
        if job.id not in self.waiting.jobs:
            return
        if refusal := self.admission.refusal(job):
            self._shed([refusal])
        self._shed(self.admission.over_quota(job.quotas))
        if job.id in self.jobs and not job.is_batch and pool.could_pause_a_batch:
            self._pause_if_owed(pool)

    def _recover(self, found: events.Recovered) -> None:
        """Nothing starts until all have been found, and no limit refuses what may have been admitted."""
        self._follow_backends()
        submitted = found.submitted
        if found.is_cancelled:  # or its tokens would be set aside for ever
            limits = [limit for limit in submitted.job.limits if not limit.is_reserved]
            submitted = submitted._replace(job=submitted.job._replace(limits=limits))
        job = self._enter(submitted, found.at)
        self.router.pool(job.lane.pool).note_visit(job, self._now)
        if found.backend:
            job.charged = None
            self._occupy(job, self.router.backends[found.backend], found.daemon, found.started)
        else:
            self._enqueue(job)
            self._shed(self.admission.over_quota(job.quotas))

    def _charge(self, charged: events.Charged) -> None:
        for job_id, usage in charged.totals.items():
            if (job := self.jobs.get(job_id)) and job.backend:
                self.waiting.charge(job, job.cost(usage))
                if self.rooms.note_progress(job, usage):
                    self._set_timer(("room", job.lane.pool), self._now)

    def _change_pausability(self, changed: events.PausabilityChanged) -> None:
        for job_id, can_pause in changed.can_pause.items():
            if (job := self.jobs.get(job_id)) and job.pausable:
                pool = self.router.pool(job.lane.pool)
                pool.withdraw_from_pausing(job)
                if can_pause:
                    pool.pausable[job.id] = job
                    self._to_match.add(pool.name)  # the spare slot may no longer be needed
                self._set_timer(("pause", pool.name), self._now)

    def _take_back(self, refused: events.Refused) -> None:
        if (job := self.jobs.get(refused.job)) and job.backend:
            self._follow_backends()
            self._vacate(job, events.Ended(job.id))
            job.lane = self._lane_for(job)
            self._enqueue(job)

    def _end(self, ended: events.Ended) -> None:
        if (job := self.jobs.get(ended.job)) is None:
            return
        if not job.backend:
            self._drop(job)
            return
        backend, pool = self.router.backends[job.backend], self.router.pool(job.lane.pool)
        claimant = self.waiting.jobs.get(job.yields_to or "")
        self.loader.had_work(job, self._now)
        self._vacate(job, ended)
        if ended.usage is not None:
            self.waiting.charge(job, job.cost(ended.usage))
        pool.note_visit(job, self._now)
        self._forget(job)
        if claimant:
            self._hand_over(claimant, backend)
            self._set_timer(("pause", pool.name), self._now)

    def _settle(self, settled: events.Settled) -> None:
        self._shed(self.admission.settle(settled.request, settled.used, self._now))

    def _change_backend(self, changed: events.BackendChanged) -> None:
        self._to_match.update(pool.name for pool in self.router.update(changed.state).pools)

    def _forget_process(self, left: events.ProcessLeft) -> None:
        self.admission.release_all_of(left.process, self._now)
        self.loader.note_leaving(left)

    def _change_residents(self, report: events.ResidentsChanged) -> None:
        self.loader.take_report(report)
        self._set_timer(("load", ""), self._now)

    # A job's way through

    def _enter(self, submitted: events.Submitted, at: float) -> JobState:
        self._seq += 1
        job = self.jobs[submitted.job.id] = self.admission.enter(submitted, self._seq, at, self._now)
        job.lane = self._lane_for(job)
        return job

    def _lane_for(self, job: JobState) -> LaneKey:
        job.placed_in = self.router.version
        return self.router.lane_for(job, self.router.prospect(job))

    def _starts_unopposed(self, job: JobState, pool: Pool) -> bool:
        """With nobody to overtake, entering a lane and leaving it at once would change nothing."""
        if (
            job.account.waiting
            or self.admission.freed_pools
            or self._to_place
            or self.waiting.has_candidates(pool.name)
        ):
            return False
        if job.is_throttled or (found := self._choose(job, pool)) is None or found[0].must_wait:
            return False
        self._start(job, found[0].backend, found[1])
        return True

    def _enqueue(self, job: JobState) -> None:
        self.waiting.add(job)
        self._note_reason(job)
        self._to_match.add(job.lane.pool)

    def _place(self, job: JobState) -> None:
        """Moves a waiting job to the lane that it now belongs in."""
        lane = self._lane_for(job)
        if job.held_for and not ((warm := self.router.backends[job.held_for]).takes_jobs and warm.suits(lane)):
            self._end_hold(job)
            lane = self._lane_for(job)
        if job.room and not self._can_wait_for_room(job, lane):
            self.line.move(job, "", self._now)
            lane = self._lane_for(job)
        if lane != job.lane:
            self.waiting.move(job, lane)
        self._note_reason(job)
        self._to_match.add(lane.pool)

    def _can_wait_for_room(self, job: JobState, lane: LaneKey) -> bool:
        if job.room == IN_LINE:
            return self.router.prospect(job).obstacle is None
        backend = self.router.backends.get(job.room)
        return backend is not None and backend.takes_jobs and backend.suits(lane)

    def _note_reason(self, job: JobState) -> None:
        """Times the wait under its reason, and sees to it that something will end it."""
        prospect, now = self.router.prospect(job), self._now
        is_for_cache = job.held_for or job.room
        reason = "cache" if is_for_cache else prospect.obstacle or ("paused" if job.job.paused_on else "slot")
        job.timer.restart(now, reason, () if reason == "down" else job.throttles())
        if job.room == IN_LINE:
            self._set_timer(("room", job.lane.pool), now)
        if prospect.obstacle == "loading":
            self._set_timer(("load", ""), now + TICK_SECONDS / 10)
        if prospect.overflow_thresholds:
            self._set_timer(("overflow", job.id), now + OVERFLOW_LOOK_SECONDS[0])

    def _start(self, job: JobState, backend: Slots, known: list[Known]) -> None:
        is_followed = backend.state.overflow is None and self._has_affinity(job)
        if not (is_followed and self.affinity.remember(job, backend.id, known, self._seq)):
            self._seq += 1
            backend.last_new = self._seq
        job.timer.restart(self._now, "down")  # in case Redis refuses it
        self._occupy(job, backend, backend.state.owner, self._now)
        self.waiting.note_start(job)
        overlap = self.overlaps.note_start(job, backend.ledger is not None)
        self._actions.append(Start(job.id, backend.id, job.daemon, job.timer.waits, overlap))

    def _occupy(self, job: JobState, backend: Slots, daemon: str, started: float) -> None:
        job.backend, job.daemon, job.started = backend.id, daemon, started
        job.pausable = backend.could_pause(job.lane)
        self.line.move(job, "", self._now)
        self.rooms.start(job, backend, self._now)
        backend.jobs[job.id] = job
        backend.rank_in_pools()
        if backend.state.overflow is None:
            self.router.pool(job.lane.pool).add(job)
        if job.quotas:
            self.admission.reserve(job, self._now)
        self.admission.count_running(job, 1, self._now)

    def _vacate(self, job: JobState, ended: events.Ended) -> None:
        backend, pool = self.router.backends[job.backend], self.router.pool(job.lane.pool)
        if (ledger := backend.ledger) and ledger.claim and (job.session or job.is_batch or ledger.cache.is_strict):
            self._set_timer(("room", pool.name), self._now)
        self.rooms.end(job, ended, self._now)
        del backend.jobs[job.id]
        backend.rank_in_pools()
        pool.remove(job)
        self.admission.count_running(job, -1, self._now)
        job.backend, job.pausable = "", False
        if self.waiting.jobs:
            self._to_match.update((pool.name, *(each.name for each in backend.pools)))

    def _dequeue(self, job: JobState) -> None:
        self.waiting.remove(job)
        self._end_hold(job)

    def _drop(self, job: JobState) -> None:
        self._dequeue(job)
        self.line.note_leaving(job, self._now)
        self._forget(job)
        if job.quotas:  # the next in its line may have others
            self.admission.review(job.quotas, self._now)

    def _forget(self, job: JobState) -> None:
        del self.jobs[job.id]
        self.admission.leave(job)

    def _shed(self, refusals: list[Refusal]) -> None:
        for job, limit in refusals:
            self._actions.append(Shed(job.id, limit, job.timer.read(self._now)))
            self._drop(job)

    # Matching

    def _follow_backends(self) -> None:
        if self.router.refresh():
            self._to_place = deque(self.waiting.jobs)

    def _match(self) -> None:
        """Gives free slots to waiting jobs, until none that waits could use one."""
        self._follow_backends()
        for _ in range(min(len(self._to_place), PLACEMENTS_PER_STEP)):
            if job := self.waiting.jobs.get(self._to_place.popleft()):
                self._place(job)
        if not (self._to_match or self.admission.freed_pools):
            return
        pools = [self.router.pool(name) for name in sorted(self._to_match | self.admission.freed_pools)]
        while head := self._next_head(pools):
            job = head.job
            if job.placed_in != self.router.version:
                self._place(job)
                continue
            found = self._choose(job, self.router.pool(job.lane.pool))
            assert found is not None
            self._follow_choice(job, *found)
        self._to_match.difference_update(pool.name for pool in pools)
        self.admission.freed_pools.clear()
        for pool in pools:
            if pool.pausable and pool.name in self.waiting.lanes:
                self._set_timer(("pause", pool.name), self._now + pausing.LOOK_SECONDS)
        if self._to_match:
            self._match()

    def _follow_choice(self, job: JobState, choice: Choice, known: list[Known]) -> None:
        if choice.hold_seconds:
            self._hold(job, choice.backend, choice.hold_seconds)
        elif choice.room:
            self._wait_for_room(job, choice.room)
        else:
            self._dequeue(job)
            self._start(job, choice.backend, known)

    def _next_head(self, pools: list[Pool]) -> Head | None:
        best = None
        for pool in pools:
            if pool.open and pool.name in self.waiting.lanes:
                best, was_refused = self._best_in_tree(pool, EVERYONE, best)
                if was_refused:
                    best, _ = self._best_in_tree(pool, IDLE, best)
        return best

    def _best_in_tree(self, pool: Pool, tree: int, best: Head | None) -> tuple[Head | None, bool]:
        """The first job of one tree that has room, or `best` if that goes before it. Also whether any lane had none."""
        was_refused = False
        for lane in self.waiting.lanes_in_order(pool.name, tree):
            if best and best.job.lane.precedence < lane.key.precedence:
                break
            if pool.find_room(lane.key, tree == IDLE, self._now) is None:
                was_refused = True
            elif (head := self.waiting.head(lane, tree)) and head.goes_before(best):
                best = head
        return best, was_refused

    def _has_affinity(self, job: JobState) -> bool:
        return bool(job.job.prefixes) and self.router.route(job.model).has_choice

    def _choose(self, job: JobState, pool: Pool) -> tuple[Choice, list[Known]] | None:
        """Where a job should go, with what is known of its prompt. None if no free slot is open to it."""
        if (free := pool.find_room(job.lane, job.is_idle, self._now)) is None:
            return None
        known = self.affinity.known_prefixes(job, self._now) if self._has_affinity(job) else []
        choice = Choice(free)
        if not (job.held_for or job.room or free.state.overflow is not None):
            longest_hold = 0 if job.has_been_held else self._config.settings.scheduler.warm_wait
            choice = self.affinity.choose(job, free, known, longest_hold, self._seq)
        if choice.hold_seconds:
            return choice, known
        return self.rooms.place(job, choice.backend, bool(known) and not known[0].is_shared, pool, self._now), known

    def _hold(self, job: JobState, warm: Slots, seconds: float) -> None:
        job.held_for, job.has_been_held = warm.id, True
        warm.held += 1
        self.waiting.move(job, self._lane_for(job))
        self._note_reason(job)
        self._set_timer(("hold", job.id), self._now + seconds)

    def _end_hold(self, job: JobState) -> None:
        if job.held_for:
            self.router.backends[job.held_for].held -= 1
            job.held_for = ""

    # Room in caches

    def _wait_for_room(self, job: JobState, room: str) -> None:
        self._end_hold(job)
        self.line.move(job, room, self._now)
        self.waiting.move(job, self._lane_for(job))
        self._note_reason(job)
        self._to_match.add(job.lane.pool)
        if room not in ("", IN_LINE):
            self._set_timer(("hold", job.id), self._now + ROOM_HOLD_SECONDS)

    def _give_room(self, pool: Pool) -> None:
        """Lets those in line compete for a slot once they have room, and pauses a reply where that alone makes room."""
        self._match()
        while found := self.line.next_in(pool, self._now):
            self._wait_for_room(found[0], found[1].id)
            self._match()
        if pool.is_free_to_ask(self._now) and (victim := pausing.victim_for_room(pool, self.router.backends)):
            self._ask_to_pause(pool, victim, "")
        if seconds := self.line.seconds_between_looks(pool):
            self._set_timer(("room", pool.name), self._now + seconds)

    # Pausing

    def _pause_if_owed(self, pool: Pool) -> None:
        """Asks for one pause at a time in a pool."""
        if not (pool.pausable and pool.name in self.waiting.lanes):
            return
        now, look_again = self._now, self._now + pausing.LOOK_SECONDS
        is_free_to_ask = not self._to_place and pool.is_free_to_ask(now)
        if is_free_to_ask and (claim := pausing.next_claim(pool, self.waiting, self.router.backends, now)):
            if claim.due > now:
                look_again = min(look_again, claim.due)
            else:
                self._ask_to_pause(pool, claim.victim, claim.job.id)
        self._set_timer(("pause", pool.name), look_again)

    def _ask_to_pause(self, pool: Pool, victim: JobState, claimant: str) -> None:
        del pool.pausable[victim.id]
        victim.yields_to, pool.pausing = claimant, (victim.id, self._now + pausing.ANSWER_SECONDS)
        self._actions.append(Pause(victim.id))

    def _hand_over(self, job: JobState, backend: Slots) -> None:
        """Gives a slot to the job that its last holder was asked to make way for."""
        self._follow_backends()
        self._place(job)
        if backend.could_take(job) and not job.is_throttled:
            choice = self.rooms.place(job, backend, True, self.router.pool(job.lane.pool), self._now)
            self._follow_choice(job, choice, self.affinity.known_prefixes(job, self._now))

    # Timers

    def _set_timer(self, timer: Timer, at: float) -> None:
        """Of two times for one timer, the earlier stands."""
        if at < self._timers.get(timer, math.inf):
            self._timers[timer] = at
            heapq.heappush(self._timer_heap, (at, timer))

    def _run_timers(self) -> None:
        while self._timer_heap and self._timer_heap[0][0] <= self._now:
            at, timer = heapq.heappop(self._timer_heap)
            if self._timers.get(timer) != at:
                continue
            del self._timers[timer]
            kind, name = timer
            if kind == "pause":
                self._match()  # nobody is paused for a job that has a free slot to go to
                self._pause_if_owed(self.router.pool(name))
            elif kind == "room":
                self._give_room(self.router.pool(name))
            elif kind == "rate":
                self.admission.review_rate(name, self._now)
            elif kind == "load":
                self._load_and_unload()
            elif job := self.waiting.jobs.get(name):
                self._follow_backends()
                if kind == "hold":
                    self._end_hold(job)
                    if job.room not in ("", IN_LINE):
                        self.line.move(job, "", self._now)
                    self._place(job)
                else:
                    self._consider_overflow(job)

    def _consider_overflow(self, job: JobState) -> None:
        """Opens an overflow backend to a job once its wait, so far and as expected, is long enough for that.

        Time at its own limits is not the site's want of room, so it does not count.
        """
        if thresholds := self.router.prospect(job).overflow_thresholds:
            waits = job.timer.read(self._now)
            wait = sum(waits.values()) - waits.get("own_limit", 0) - waits.get("quota", 0)
            if not job.is_throttled:
                wait += self.router.cluster.estimated_wait(job.job.requirements, self.waiting.position(job))
            if wait >= thresholds[0]:
                job.overflow_wait = max(seconds for seconds in thresholds if seconds <= wait)
                self._end_hold(job)
                self._place(job)
            else:
                least, most = OVERFLOW_LOOK_SECONDS
                self._set_timer(("overflow", job.id), self._now + min(max(thresholds[0] - wait, least), most))

    def _load_and_unload(self) -> None:
        self._match()  # a model that has just been loaded gets its jobs first
        self._actions += self.loader.plan(self._config, self._now)
        self.router.follow_forecasts(self.loader.forecasts)
        if self.loader.is_needed:
            self._set_timer(("load", ""), self._now + TICK_SECONDS)


def _newcomer(lane: LaneKey) -> JobState:
    """A job from someone with nothing running."""
    nobody = Job("", Principal("", "", "", ""), Requirements(lane.model))
    job = JobState(nobody, "", 0, 0, 0, [Scope("")] * 4)
    job.lane = lane
    return job
