"""The cluster as this front last saw it: which models exist, and which backends would do for a request."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from llm_server.front.auth.caller import Caller, spellings
from llm_server.protocol.endpoints import ModelKind
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.queue.cluster import BackendView, Snapshot
from llm_server.queue.messages import TurnNote
from llm_server.settings.model import Backend, Settings

GUESSED_SECONDS_PER_REQUEST = 5


@dataclass(frozen=True, slots=True)
class Requirements:
    model: str
    least_context: int  # a smaller context would certainly cut the prompt
    wanted_context: int  # the prompt's estimate plus the reply
    continues: str = ""  # the kind of partial reply to be continued, if any
    failed_on: str = ""  # the backend of the last attempt
    paused_on: str = ""  # the same, if that attempt was paused
    asked_model: str = ""  # set once a fallback has taken its place
    may_use_hosted: bool = True
    may_overflow: bool = True
    is_background: bool = False
    is_embedding: bool = False

    def moved_to(self, fallback: str) -> "Requirements":
        return dataclasses.replace(self, model=fallback, asked_model=self.asked_model or self.model)


class Offer(NamedTuple):
    """What a backend can do with one of its models, whether or not it is available."""

    model: str
    context: int
    continues: frozenset[str]
    is_overflow: bool
    is_hosted: bool

    def meets(self, requirements: Requirements) -> bool:
        return (
            self.model == requirements.model
            and not 0 < self.context < requirements.least_context
            and (not requirements.continues or requirements.continues in self.continues)
            and (requirements.may_overflow or not self.is_overflow)
            and (requirements.may_use_hosted or not self.is_hosted)
        )


class Placement(NamedTuple):
    context: int = 0
    avoid: str = ""
    overflow: float | None = None  # backends with an overflow_after of up to this may take it
    hosted: bool = False  # whether a hosted backend may


class Catalog:
    def __init__(self, snapshot: Snapshot, cluster: Sequence[Backend] = ()) -> None:
        self.waiting = snapshot.waiting
        self.outlooks = snapshot.outlooks
        self.backends = {backend.id: backend for backend in snapshot.backends}
        self.models: dict[str, list[BackendView]] = {}
        for backend in snapshot.backends:
            for model in () if backend.removed else backend.contexts:
                self.models.setdefault(model, []).append(backend)
        self.offers = {
            model: [
                (b, Offer(model, b.contexts[model], b.continues, b.overflow is not None, b.hosted)) for b in backends
            ]
            for model, backends in self.models.items()
        }
        self.overflowing = {model for b in snapshot.backends if b.overflow is not None for model in b.contexts}
        self._configs = {backend.id: backend for backend in cluster}
        self.configured = {model for backend in cluster for model in backend.models or ()}
        self.unheard = _unheard(self._configs, self.backends)
        # What a placement depends on. While this stays the same, no waiting job needs a new one.
        self.shape = (
            [(b.id, b.available, b.removed, b.withheld, b.contexts, b.continues) for b in snapshot.backends],
            [(b.overflow, b.hosted) for b in snapshot.backends],
            self.unheard,
        )

    @property
    def can_serve(self) -> bool:
        return any(backend.available for backends in self.models.values() for backend in backends)

    def resolve(self, name: str | None, caller: Caller, settings: Settings) -> str | None:
        """The model behind a name. A real name wins over an alias, and an exact alias over a glob."""
        name = name or settings.default_model
        if not name:
            awaited = sorted(model for models in self.unheard.values() for model in models)
            usable = (model for model in (*self.models, *awaited) if caller.may_use(model))
            return best if (best := min(usable, key=self._rank_as_default, default=None)) in self.models else None
        if (alias := self._alias_for(name, settings)) is not None:
            name = settings.aliases[alias].model
        return next((model for model in spellings(name) if model in self.models), None)

    def _rank_as_default(self, model: str) -> tuple[bool, ...]:
        """The site's own models come first, even while they are down."""
        backends = self.models.get(model, [])
        is_only_hosted = bool(backends) and all(backend.hosted for backend in backends)
        available = [backend for backend in backends if backend.available]
        return self.kind_of(model) != "chat", is_only_hosted, all(each.hosted for each in available), not available

    def kind_of(self, model: str) -> ModelKind:
        """A model of which no backend says otherwise is taken to chat."""
        return next((b.kinds[model] for b in self.models.get(model, ()) if model in b.kinds), "chat")

    def _alias_for(self, name: str, settings: Settings) -> str | None:
        if name in self.models or name in self.configured:
            return None
        if name in settings.aliases:
            return name
        if any(model in self.models or model in self.configured for model in spellings(name)):
            return None
        if (bare := name.removesuffix(":latest")) in settings.aliases:
            return bare
        return next((pattern for pattern in settings.aliases if fnmatchcase(name, pattern)), None)

    def glob_alias_for(self, name: str, settings: Settings) -> str | None:
        alias = self._alias_for(name, settings)
        return alias if alias is not None and _is_glob(alias) else None

    def defaults_for(self, name: str | None, settings: Settings) -> Json:
        """The request fields that go with a name, if it is an alias."""
        name = name or settings.default_model
        alias = self._alias_for(name, settings) if name else None
        return {} if alias is None else settings.aliases[alias].defaults

    def allows(self, caller: Caller, name: str | None, model: str, settings: Settings) -> bool:
        """Whether the caller may use `model`, which it asked for as `name`. Its list may name the model or an alias."""
        if caller.may_use(model):
            return True
        if not name:
            return False
        if (alias := self.glob_alias_for(name, settings)) is None:
            return caller.may_use(name)
        # The client makes up a name under a glob alias, so it could make one up that also fits an unrelated entry.
        return alias in (caller.models or ())

    def fallback(self, wanted: Requirements, caller: Caller, settings: Settings) -> str | None:
        """The first of a model's `fallbacks` that the caller may use, and that has a backend for the request."""
        for name in settings.fallbacks.get(wanted.model) or settings.fallbacks.get(
            wanted.model.removesuffix(":latest"), ()
        ):
            model = self.resolve(name, caller, settings)
            is_allowed = model is not None and self.allows(caller, name, model, settings)
            if model and is_allowed and self.placement(wanted.moved_to(model)) is not None:
                return model
        return None

    def target_of(self, name: str | None, settings: Settings) -> str:
        """The model that a name stands for, whether or not any backend lists it."""
        name = name or settings.default_model or ""
        return settings.aliases[alias].model if name and (alias := self._alias_for(name, settings)) else name

    def names_for(self, caller: Caller, settings: Settings, kind: ModelKind | None = None) -> dict[str, str]:
        """Every name that the caller can ask for, globs aside, with the model behind it."""
        names = (*self.models, *(alias for alias in settings.aliases if not _is_glob(alias)))
        resolved = {name: self.resolve(name, caller, settings) for name in names}
        return {
            name: model
            for name, model in resolved.items()
            if model and self.allows(caller, name, model, settings) and kind in (None, self.kind_of(model))
        }

    def context_length(self, model: str) -> int | None:
        """The largest that a backend reports."""
        return max((backend.contexts[model] for backend in self.models.get(model, ())), default=0) or None

    def fitting(self, requirements: Requirements) -> list[BackendView]:
        return self._meeting(self.narrowed(requirements))

    def _meeting(self, requirements: Requirements) -> list[BackendView]:
        return [backend for backend, offer in self.offers.get(requirements.model, ()) if offer.meets(requirements)]

    def narrowed(self, requirements: Requirements) -> Requirements:
        """The requirements, less the hosted and overflow backends that the state of the cluster rules out."""
        if self.awaited(requirements) or self.risks_other_vectors(requirements):
            return _kept_home(requirements)
        backends = self.models.get(requirements.model, ())
        if requirements.is_background and any(backend.overflow is None for backend in backends):
            return dataclasses.replace(requirements, may_overflow=False)  # nobody is waiting for it
        return requirements

    def awaited(self, requirements: Requirements) -> list[str]:
        """The engines not heard from that may have the model asked for, unless another of the admin's can serve it."""
        if not self.unheard:
            return []
        model = requirements.asked_model or requirements.model
        if any(
            each.serves(model) for each in self._meeting(dataclasses.replace(_kept_home(requirements), model=model))
        ):
            return []
        wanted = {*spellings(model), requirements.model}
        return [engine for engine, models in self.unheard.items() if not models or models & wanted]

    def is_guess(self, name: str | None, model: str, settings: Settings) -> bool:
        """Whether a glob alias or the default has led to a hosted model only because an engine is not heard from."""
        if not self.unheard or not any(backend.hosted for backend in self.models[model]):
            return False
        name = name or settings.default_model
        if name and not self.glob_alias_for(name, settings):
            return False
        return not all(self.unheard.values())

    def risks_other_vectors(self, requirements: Requirements) -> bool:
        """Whether a hosted or overflow backend has this embedding model under another name than the rest have."""
        model, backends = requirements.model, self.models.get(requirements.model, [])
        if not requirements.is_embedding or not any(b.hosted or b.overflow is not None for b in backends):
            return False
        renamings = (config.models or {} if (config := self._configs.get(b.id)) else {} for b in backends)
        return len({names.get(model, model).removesuffix(":latest") for names in renamings}) > 1

    def placement(self, requirements: Requirements) -> Placement | None:
        """None while no backend that would do is available."""
        available = [backend for backend in self.fitting(requirements) if backend.serves(requirements.model)]
        if not available:
            return None
        available = _without_overflow(available)
        others = [backend for backend in available if backend.id != requirements.failed_on]
        contexts = sorted(filter(None, (backend.contexts[requirements.model] for backend in others or available)))
        enough = next(
            (context for context in contexts if context >= requirements.wanted_context), max(contexts, default=0)
        )
        # Jobs that any backend can take share one lane.
        takes_any = all(
            not 0 < backend.contexts[requirements.model] < enough for backend in self.models[requirements.model]
        )
        avoid = requirements.failed_on if 0 < len(others) < len(available) else ""
        overflow = min((b.overflow for b in others or available if b.overflow is not None), default=None)
        hosted = any(b.hosted and (b.overflow is None or overflow is not None) for b in available)
        return Placement(0 if takes_any else enough, avoid, overflow, hosted)

    def overflow_after(self, requirements: Requirements, wait: float) -> float | None:
        """The largest overflow_after that a request has passed, whose wait is that long."""
        thresholds = (backend.overflow for backend in self.fitting(requirements) if backend.overflow is not None)
        return max((seconds for seconds in thresholds if seconds <= wait), default=None)

    def failed_load(self, requirements: Requirements) -> TurnNote | None:
        """Why no backend can take the request, if one of them has just failed to load its model."""
        model, available = requirements.model, [each for each in self.fitting(requirements) if each.available]
        if any(backend.serves(model) for backend in available):
            return None
        return next((turn for each in available if (turn := each.turn_for(model)) and turn.retry_in), None)

    def seconds_until_loaded(self, model: str) -> float:
        """0 if one of its backends is serving it, or none could."""
        able = [each for each in _without_overflow(self.models.get(model, [])) if each.serves(model)]
        return min((max(1, turn.ready_in) if (turn := each.turn_for(model)) else 0 for each in able), default=0)

    def down_since(self, requirements: Requirements) -> float | None:
        return max((backend.down_since for backend in self.fitting(requirements)), default=None)

    def seconds_until_turn(self, model: str, position: int) -> float:
        """From recent generation times: how long the model takes to load, and `position` slots to come free."""
        backends = _without_overflow(self.models.get(model, []))
        known = _mean(backend.seconds_per_request for backend in backends) or GUESSED_SECONDS_PER_REQUEST
        able = [backend for backend in backends if backend.available]
        if loading := self.seconds_until_loaded(model):  # the first in line then find every slot free
            able = [min(able, key=lambda backend: turn.ready_in if (turn := backend.turn_for(model)) else 0)]
            position = max(0, position - able[0].slots)
        else:
            able = [backend for backend in able if backend.turn_for(model) is None]
        per_second = sum(b.slots / (b.seconds_per_request or known) for b in able)
        return loading + (position / per_second if per_second else position * known)

    def tokens_per_second(self, model: str) -> float | None:
        return _mean(backend.tokens_per_second for backend in self.models.get(model, ()))


def _unheard(configs: dict[str, Backend], views: dict[str, BackendView]) -> dict[str, frozenset[str]]:
    """The admin's engines that no daemon can speak for yet, each with its models. One with none may have any."""
    engines = {key: frozenset(config.models or ()) for key, config in configs.items() if not config.is_hosted}
    for key, view in views.items():
        if view.checked and (view.up or view.contexts):
            engines.pop(key, None)
        elif key in engines or (key not in configs and view.owned and not view.hosted):
            engines[key] = engines.get(key) or frozenset(view.contexts)
    return engines


def _kept_home(requirements: Requirements) -> Requirements:
    return dataclasses.replace(requirements, may_use_hosted=False, may_overflow=False)


def _without_overflow(backends: list[BackendView]) -> list[BackendView]:
    """Without the overflow backends, unless no other is available."""
    own = [backend for backend in backends if backend.overflow is None]
    return own if any(backend.available for backend in own) else backends


def _is_glob(name: str) -> bool:
    return not set(name).isdisjoint("*?[")


def unknown_model(name: str | None, known: Iterable[str], target: str = "") -> ApiError:
    """`target` is the model that an alias or `default_model` has made of the name."""
    choices = ", ".join(list(known)[:20]) or "none"
    problem = f"The model {name[:200]!r} does not exist" if name else "No model was named, and there is no default"
    if target and target != name:
        problem = f"{repr(name[:200]) if name else 'The default'} stands for the model {target!r}, which does not exist"
    return ApiError(404, f"{problem}. Available: {choices}.", "model_not_found", param="model")


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value]
    return sum(known) / len(known) if known else None
