"""What is known of a backend. Fronts, the scheduler and the admin's views all read this one description."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from llm_server.protocol.endpoints import ModelKind

ShownState = Literal["stopped", "loading", "ready", "stopping", "asleep"]


class LoadState(NamedTuple):
    """Where an engine that is loaded on demand stands, or one model of an engine that swaps them."""

    model: str | None  # None for the whole engine
    state: ShownState
    ready_in: int = 0  # seconds, for a request that wants it now
    load_seconds: float | None = None
    error: str | None = None  # of its last load, if that failed
    retry_in: int | None = None  # seconds for which its requests are refused after that
    last_lines: Sequence[str] = ()  # of that load, or of the one that is under way
    loading_for: int | None = None  # seconds


class Cache(NamedTuple):
    """An engine's KV cache."""

    tokens: int
    offloaded: int = 0  # what it can keep in the machine's memory
    is_strict: bool = False  # all running requests fail if they overflow it together


class CacheCounts(NamedTuple):
    """Prompt tokens since an engine started."""

    asked: int
    found: int


@dataclass(frozen=True)
class BackendState:
    id: str
    url: str = ""  # without credentials
    name: str = ""  # as configured, else the URL
    engine: str = ""
    owner: str = ""  # the daemon that serves it
    holder: str = ""  # that daemon's name, or for a joined worker the machine of the front that it has dialled
    joined: str = ""  # the name of its join token, if it has dialled in
    up: bool = False  # healthy, and a daemon owns it
    checked: bool = False  # by the daemon that now owns it
    silent: bool = False  # that daemon has missed its heartbeats, so it gets no new job
    drained: bool = False
    removed: bool = False  # has left the cluster, and is finishing its jobs
    down_since: float = 0  # on the reader's clock; means something only while it is not available
    slots: int = 0
    reserved: int = 0
    slots_guessed: bool = False
    busy: int = 0  # when it was read. The scheduler keeps its own count
    contexts: Mapping[str, int] = field(default_factory=dict)  # model -> context length, 0 if unknown
    suspended: frozenset[str] = frozenset()  # models that it keeps failing, or all while it has asked for a rest
    unloaded: frozenset[str] = frozenset()  # models that the engine itself would have to load first
    continues: frozenset[str] = frozenset()  # the kinds of request whose partial replies it can continue
    keeps_jobs: bool = False  # it has lost enough time to pauses for now
    devices: Sequence[str] = ()
    overflow: float | None = None  # its overflow_after
    hosted: bool = False  # a third party's
    loads: tuple[LoadState, ...] = ()  # the whole engine's first
    kinds: Mapping[str, ModelKind] = field(default_factory=dict)  # of the models whose kind is known
    lacks: Mapping[str, list[str]] = field(default_factory=dict)  # model -> "tools", "vision" or "thinking", if known
    last_error: str | None = None
    last_error_at: float | None = None  # Unix time
    seconds_per_request: float | None = None
    tokens_per_second: float | None = None  # of one request
    cache: Cache | None = None
    cache_counts: CacheCounts | None = None

    @cached_property
    def available(self) -> bool:
        return self.up and not self.drained

    @property
    def is_away(self) -> bool:
        return bool(self.joined) and not self.owner

    @cached_property
    def ready_models(self) -> frozenset[str]:
        """The models whose jobs could start on it now, if it is available."""
        return frozenset(model for model in self.contexts if not (model in self.suspended or self.pending_load(model)))

    @cached_property
    def withheld(self) -> frozenset[str]:
        """The models that it lists, but can neither serve nor load just now."""
        unready = self.contexts.keys() - self.ready_models
        return frozenset(each for each in unready if not (load := self.pending_load(each)) or load.retry_in is not None)

    @cached_property
    def shape(self) -> tuple[object, ...]:
        """All that decides which jobs it could take."""
        health = self.available, self.up, self.checked, self.silent, self.removed, bool(self.owner)
        models = self.contexts, self.ready_models, self.withheld, self.unloaded
        return health, models, self.continues, self.devices, self.overflow, self.hosted, self.cache

    @cached_property
    def _pending_loads(self) -> dict[str | None, LoadState]:
        return {load.model: load for load in self.loads if load.state != "ready"}

    def serves(self, model: str) -> bool:
        """Whether it can serve a model that it lists, now or after a load."""
        return self.available and model not in self.withheld

    def pending_load(self, model: str) -> LoadState | None:
        """What has to be loaded before it can serve the model."""
        return self._pending_loads.get(None) or self._pending_loads.get(model)

    def with_forecasts(self, forecasts: Mapping[str, int] | None) -> "BackendState":
        """Adds what the scheduler knows: the seconds until each model, or "" for the engine, will take jobs.

        One that is loaded and has a forecast is on its way out.
        """

        def informed(load: LoadState) -> LoadState:
            if (ready_in := (forecasts or {}).get(load.model or "")) is None:
                return load
            return load._replace(state="stopping" if load.state == "ready" else load.state, ready_in=ready_in)

        return replace(self, loads=tuple(map(informed, self.loads))) if forecasts else self
