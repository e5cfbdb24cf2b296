"""The backends as they now stand, and the lane that follows from them for each job."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from llm_server.scheduler.backends import BackendState
from llm_server.scheduler.cluster import Cluster, Placement
from llm_server.scheduler.jobs import JobState, LaneKey, Reason
from llm_server.scheduler.pools import Pool, Route, Slots, routes_for
from llm_server.settings.model import Backend


class Prospect(NamedTuple):
    """What the cluster has for a job."""

    placement: Placement | None
    obstacle: Reason | None  # that keeps it from every slot
    overflow_thresholds: Sequence[float]  # those that it has yet to pass


class Router:
    def __init__(self) -> None:
        self.backends: dict[str, Slots] = {}
        self.pools: dict[str, Pool] = {}
        self.routes: dict[str, Route] = {}
        self.cluster = Cluster()
        self.version = 0  # rises whenever a waiting job might need another lane
        self._configs: Sequence[Backend] = ()
        self._reported: dict[str, BackendState] = {}
        self._forecasts: Mapping[str, Mapping[str, int]] = {}
        self._has_changed = False
        self._contexts: list[int] = []  # every length that a backend has
        self._prospects: dict[tuple[object, ...], Prospect] = {}

    def configure(self, configs: Sequence[Backend]) -> None:
        self._has_changed |= configs != self._configs
        self._configs = configs

    def update(self, reported: BackendState) -> Slots:
        self._reported[reported.id] = reported
        state = reported.with_forecasts(self._forecasts.get(reported.id))
        if (backend := self.backends.get(state.id)) is None:
            backend = self.backends[state.id] = Slots(state)
            self._has_changed = True
        self._has_changed |= state.shape != backend.state.shape
        backend.follow(state)
        self.cluster.backends[state.id] = state
        backend.rank_in_pools()
        return backend

    def follow_forecasts(self, forecasts: Mapping[str, Mapping[str, int]]) -> None:
        before, self._forecasts = self._forecasts, forecasts
        for backend, reported in self._reported.items() if forecasts != before else ():
            if forecasts.get(backend) != before.get(backend):
                self.update(reported)

    def refresh(self) -> bool:
        """Works out the pools anew if the backends have changed. Returns whether they had."""
        if not self._has_changed:
            return False
        removed = (each for each in self.backends.values() if each.state.removed)
        for gone in [each for each in removed if not (each.state.busy or each.jobs or each.held)]:
            self._set_pools(gone, [])
            del self.backends[gone.id], self._reported[gone.id]
        states = [backend.state for backend in self.backends.values()]
        self.cluster, self.routes = Cluster(states, self._configs), routes_for(states)
        self._contexts = sorted({context for state in states for context in state.contexts.values()})
        self._has_changed, self._prospects, self.version = False, {}, self.version + 1
        for backend in self.backends.values():
            models = () if backend.state.removed else backend.state.contexts
            self._set_pools(backend, [self.pool(name) for name in sorted({self.routes[each].pool for each in models})])
        return True

    def _set_pools(self, backend: Slots, pools: list[Pool]) -> None:
        for pool in backend.pools:
            pool.open.remove(backend.id)
        backend.pools = pools
        backend.rank_in_pools()

    def pool(self, name: str) -> Pool:
        if (pool := self.pools.get(name)) is None:
            pool = self.pools[name] = Pool(name, self.backends)
        return pool

    def route(self, model: str) -> Route:
        """A model that nobody lists is on its own."""
        return self.routes.get(model) or Route(model, model)

    def prospect(self, job: JobState) -> Prospect:
        """Worked out once for all the jobs whose sizes fall between the same two contexts."""
        needs, contexts = job.job.requirements, self._contexts
        sizes = bisect_left(contexts, needs.least_context), bisect_left(contexts, needs.wanted_context)
        key = needs.model, sizes, needs[3:], job.overflow_wait
        if (prospect := self._prospects.get(key)) is None:
            prospect = self._prospects[key] = self._work_out_prospect(job)
        return prospect

    def _work_out_prospect(self, job: JobState) -> Prospect:
        needs = job.job.requirements
        if (placement := self.cluster.placement(needs, job.overflow_wait)) is None:
            return Prospect(None, "down", ())
        lane = LaneKey("", 0, 0, needs.model, placement, needs.continues)
        serving = (self.backends[each.id] for each in self.cluster.serving(needs))
        able = [backend for backend in serving if backend.takes_jobs and backend.fits(lane, needs.model)]
        obstacle: Reason | None = None if any(each.suits(lane) for each in able) else "loading" if able else "down"
        thresholds = [seconds for seconds in self.cluster.overflow_thresholds(needs) if seconds > job.overflow_wait]
        return Prospect(placement, obstacle, thresholds)

    def lane_for(self, job: JobState, prospect: Prospect) -> LaneKey:
        """A job that needs a certain context cannot wait with other models, which may differ in that."""
        route, given, needs = self.route(job.model), job.job, job.job.requirements
        placement = prospect.placement or Placement(needs.least_context, tuple(needs.declined_by.split()), joined=False)
        return LaneKey(
            route.pool,
            job.priority,
            given.rank,
            job.model if placement.context else route.lane_model,
            placement,
            needs.continues,
            job.held_for,
            given.pausable,
            job.quota_kinds,
            job.room,
        )
