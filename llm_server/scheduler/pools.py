"""Backends' slots, the pools that they form, and which free slots a job may take.

Models that share a backend or a device form a *pool*, within which shares compete. Reserved slots, and a busy pool's
last free slot, are for users with nothing running.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from llm_server.scheduler.backends import BackendState
from llm_server.scheduler.jobs import BATCH_PRIORITY, IN_LINE, RESTARTABLE, JobState, LaneKey
from llm_server.scheduler.ledger import Ledger
from llm_server.scheduler.ranking import Ranking

COMPANY_SECONDS = 900  # a pool counts as shared for this long after a second user's visit


class Route(NamedTuple):
    pool: str
    lane_model: str  # models that exactly the same backends serve wait together, so a decision costs the same for many
    has_choice: bool = False  # of backends


def routes_for(backends: Collection[BackendState]) -> dict[str, Route]:
    """Each model's route. Pools and lanes are named after their first model."""
    listed = sorted((backend for backend in backends if not backend.removed), key=lambda backend: backend.id)
    served_by: defaultdict[str, list[tuple[str, bool, bool]]] = defaultdict(list)
    for backend in listed:
        for model in backend.contexts:
            is_ready = model in backend.ready_models
            served_by[model].append((backend.id, is_ready, is_ready and model in backend.unloaded))
    roots, routes = _link_models(listed), {}
    pools: dict[object, str] = {}
    lane_models: dict[object, str] = {}
    for model in sorted(served_by):
        pool = pools.setdefault(roots[model], model)
        lane_model = lane_models.setdefault((pool, *served_by[model]), model)
        routes[model] = Route(pool, lane_model, len(served_by[model]) > 1)
    return routes


def _link_models(backends: Collection[BackendState]) -> dict[str, object]:
    """For each model, something that its whole pool shares. An overflow backend joins no two pools."""
    parents: dict[object, object] = {}

    def root(node: object) -> object:
        while node in parents:
            node = parents[node]
        return node

    own = {model for backend in backends if backend.overflow is None for model in backend.contexts}
    for backend in backends:
        is_own = backend.overflow is None
        models = (model for model in backend.contexts if is_own or model not in own)
        for node in (*models, *(("device", device) for device in backend.devices if is_own)):
            if root(node) != root(("backend", backend.id)):
                parents[root(node)] = root(("backend", backend.id))
    return {model: root(model) for backend in backends for model in backend.contexts}


class Slots:
    """One backend's slots, and what is in them."""

    __slots__ = ("held", "id", "jobs", "last_new", "ledger", "pools", "state")

    def __init__(self, state: BackendState) -> None:
        self.id = state.id
        self.state = state
        self.jobs: dict[str, JobState] = {}
        self.held = 0  # jobs that wait for its cache
        self.last_new = 0  # orders the backends by when each last began a new conversation
        self.pools: list[Pool] = []
        self.ledger: Ledger | None = None  # if the size of its cache is known

    def follow(self, state: BackendState) -> None:
        """Its cache is lost with its engine, and with its daemon, which salts it."""
        before, self.state = self.state, state
        if state.cache is None or state.overflow is not None:
            self.ledger = None
            return
        self.ledger = self.ledger or Ledger(state.cache)
        self.ledger.follow(state, state.cache, not (state.up and state.ready_models) or state.owner != before.owner)

    @property
    def takes_jobs(self) -> bool:
        return self.state.available and not self.state.silent

    @property
    def share_in_use(self) -> float:
        return len(self.jobs) / self.state.slots

    def fits(self, lane: LaneKey, model: str) -> bool:
        """Whether it would do for the lane's jobs once the model is loaded."""
        state, placement = self.state, lane.placement
        context = None if state.removed else state.contexts.get(model)
        return (
            context is not None
            and not 0 < context < placement.context
            and self.id not in placement.avoid
            and lane.held_for in ("", self.id)
            and (not lane.continues or lane.continues in state.continues)
            and (state.overflow is None or (placement.overflow is not None and placement.overflow >= state.overflow))
            and (placement.hosted or not state.hosted)
            and (placement.joined or not state.joined)
        )

    def suits(self, lane: LaneKey) -> bool:
        has_room = lane.room in ("", self.id) or (lane.room == IN_LINE and self.ledger is None)
        return has_room and lane.model in self.state.ready_models and self.fits(lane, lane.model)

    def has_room(self, lane: LaneKey, is_idle: bool, freed: int = 0) -> bool:
        """Whether a slot is open to the lane's jobs, once `freed` more are free."""
        reserved = 0 if is_idle or lane.priority > 0 else self.state.reserved
        return len(self.jobs) - freed < self.state.slots - reserved

    def could_take(self, job: JobState, freed: int = 0) -> bool:
        return self.takes_jobs and self.suits(job.lane) and self.has_room(job.lane, job.is_idle, freed)

    def could_pause(self, lane: LaneKey) -> bool:
        return self.state.overflow is None and (lane.pausable == RESTARTABLE or lane.pausable in self.state.continues)

    def lends_spare(self, lane: LaneKey) -> bool:
        """The spare slot goes to a job that could be asked to give it back, or for which the admin has reserved it."""
        if self.state.reserved and lane.priority > 0:
            return True
        return lane.pausable == RESTARTABLE or (self.could_pause(lane) and not self.state.keeps_jobs)

    def rank_in_pools(self) -> None:
        """The lowest share in use comes first, then the longest without a new conversation. Overflow comes last."""
        busy, state = len(self.jobs), self.state
        for pool in self.pools:
            if self.takes_jobs and busy < state.slots:
                pool.open.put(self.id, (state.overflow is not None, 1000 * busy // state.slots, self.last_new))
            else:
                pool.open.remove(self.id)


class Pool:
    """The running jobs and the free slots of one pool. Jobs on overflow backends are left out."""

    def __init__(self, name: str, backends: Mapping[str, Slots]) -> None:
        self.name = name
        self.open: Ranking[str] = Ranking()  # backends with a free slot
        self.running: dict[str, JobState] = {}
        self.priorities: Counter[int] = Counter()  # of those
        self.pausable: dict[str, JobState] = {}  # those of them that could be paused now
        self.pausing: tuple[str, float] | None = None  # the job that has been asked to, and until when it may answer
        self._backends = backends
        self._visitor: str | None = None
        self._visited = self._shared_until = float("-inf")

    @property
    def could_pause_a_batch(self) -> bool:
        return BATCH_PRIORITY in self.priorities and any(job.is_batch for job in self.pausable.values())

    def is_free_to_ask(self, now: float) -> bool:
        """It asks for one pause at a time."""
        return self.pausing is None or self.pausing[1] <= now

    def add(self, job: JobState) -> None:
        self.running[job.id] = job
        self.priorities[job.priority] += 1
        if job.pausable:
            self.pausable[job.id] = job

    def remove(self, job: JobState) -> None:
        self.withdraw_from_pausing(job)
        if self.running.pop(job.id, None):
            self.priorities[job.priority] -= 1
            if not self.priorities[job.priority]:
                del self.priorities[job.priority]

    def withdraw_from_pausing(self, job: JobState) -> None:
        self.pausable.pop(job.id, None)
        if self.pausing and self.pausing[0] == job.id:
            self.pausing = None
        job.yields_to = None

    def note_visit(self, job: JobState, now: float) -> None:
        if not job.is_batch:
            if self._visitor not in (None, job.user.id):
                self._shared_until = self._visited + COMPANY_SECONDS
            self._visitor, self._visited = job.user.id, now

    def keeps_spare_from(self, lane: LaneKey, pausable: int, now: float) -> bool:
        """Whether its last slot is kept from a lane, once only `pausable` of its running jobs could be paused."""
        if pausable > 0 or self._shared_until < now:
            return False
        below = sum(count for priority, count in self.priorities.items() if priority < lane.priority)
        return bool(self.running) and below <= len(self.running) // 2

    def _open_backends(self) -> Iterable[Slots]:
        return map(self._backends.__getitem__, self.open)

    def _is_only_spare_left(self, lane: LaneKey, now: float) -> bool:
        if not self.keeps_spare_from(lane, len(self.pausable), now):
            return False
        free = 0
        for backend in self._open_backends():
            if backend.state.overflow is None and lane.model in backend.state.ready_models:
                free += backend.state.slots - len(backend.jobs)
                if free > 1:
                    return False
        return free == 1

    def find_room(self, lane: LaneKey, is_idle: bool, now: float) -> Slots | None:
        """The first open backend that may take a job of the lane. One that would have to load the model comes later."""
        is_spare, unloaded = not is_idle and self._is_only_spare_left(lane, now), None
        for backend in self._open_backends():
            if backend.has_room(lane, is_idle) and backend.suits(lane):
                if backend.state.overflow is not None:
                    return unloaded or backend
                if not is_spare or backend.lends_spare(lane):
                    if lane.model not in backend.state.unloaded:
                        return backend
                    unloaded = unloaded or backend
        return unloaded
