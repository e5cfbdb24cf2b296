"""Which backends would do for a request, and how long it would wait for them."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from llm_server.scheduler.backends import BackendState, LoadState
from llm_server.settings.model import Backend

GUESSED_SECONDS_PER_REQUEST = 5


class Requirements(NamedTuple):
    model: str
    least_context: int = 0  # a smaller context would certainly cut the prompt
    wanted_context: int = 0  # the prompt's estimate plus the reply
    continues: str = ""  # the kind of partial reply to be continued, if any
    failed_on: str = ""  # the backend of the last attempt
    asked_model: str = ""  # set once a fallback has taken its place
    may_use_hosted: bool = True
    may_overflow: bool = True
    is_batch: bool = False
    is_embedding: bool = False
    may_use_joined: bool = True
    declined_by: str = ""  # backends that will not answer it, with spaces between them

    def moved_to(self, fallback: str) -> "Requirements":
        return self._replace(model=fallback, asked_model=self.asked_model or self.model)

    def kept_home(self) -> "Requirements":
        return self._replace(may_use_hosted=False, may_overflow=False)


class Offer(NamedTuple):
    """What a backend can do with one of its models, whether or not it is available."""

    model: str
    context: int
    continues: frozenset[str]
    is_overflow: bool
    is_hosted: bool
    is_joined: bool

    def meets(self, requirements: Requirements) -> bool:
        return (
            self.model == requirements.model
            and not 0 < self.context < requirements.least_context
            and (not requirements.continues or requirements.continues in self.continues)
            and (requirements.may_overflow or not self.is_overflow)
            and (requirements.may_use_hosted or not self.is_hosted)
            and (requirements.may_use_joined or not self.is_joined)
        )


class Placement(NamedTuple):
    """Which of a model's backends may take a job, as the cluster now stands."""

    context: int = 0  # the least that a backend must have; 0 for any
    avoid: tuple[str, ...] = ()  # backends
    overflow: float | None = None  # backends with an overflow_after of up to this may take it
    hosted: bool = False  # whether a hosted backend may
    joined: bool = True  # and a joined one


class Cluster:
    """The backends at one moment, beside the admin's list of them."""

    def __init__(self, backends: Iterable[BackendState] = (), configs: Sequence[Backend] = ()) -> None:
        self.backends = {backend.id: backend for backend in backends}
        self._offers: dict[str, dict[str, Offer]] = {}  # model -> backend -> its offer
        for each in self.backends.values():
            for model, context in () if each.removed else each.contexts.items():
                offer = Offer(model, context, each.continues, each.overflow is not None, each.hosted, bool(each.joined))
                self._offers.setdefault(model, {})[each.id] = offer
        self.models = self._offers.keys()
        self._configs = {backend.id: backend for backend in configs}
        self.unheard = _unheard(self._configs, self.backends)

    def offers(self) -> list[Offer]:
        return [offer for offers in self._offers.values() for offer in offers.values()]

    def listing(self, model: str) -> list[BackendState]:
        """The backends that list a model."""
        return [self.backends[backend] for backend in self._offers.get(model, ())]

    def witnesses(self, model: str) -> list[BackendState]:
        """The backends whose word counts on what a model is. A joined worker's does only if no other lists it."""
        return [backend for backend in self.listing(model) if not backend.joined] or self.listing(model)

    def fitting(self, requirements: Requirements) -> list[BackendState]:
        """Those that would do, whether or not they are available."""
        return self._meeting(self.narrowed(requirements))

    def serving(self, requirements: Requirements) -> list[BackendState]:
        """Those that would do, now or after a load."""
        return [backend for backend in self.fitting(requirements) if backend.serves(requirements.model)]

    def _meeting(self, requirements: Requirements) -> list[BackendState]:
        offers, declined = self._offers.get(requirements.model, {}), requirements.declined_by.split()
        meeting = (backend for backend, offer in offers.items() if offer.meets(requirements))
        return [self.backends[backend] for backend in meeting if backend not in declined]

    def narrowed(self, requirements: Requirements) -> Requirements:
        """The requirements, less the hosted and overflow backends that the state of the cluster rules out."""
        if self.awaited(requirements) or self.risks_other_vectors(requirements):
            return requirements.kept_home()
        if requirements.is_batch and any(backend.overflow is None for backend in self.listing(requirements.model)):
            return requirements._replace(may_overflow=False)  # nobody is waiting for it
        return requirements

    def awaited(self, requirements: Requirements) -> list[str]:
        """The engines not heard from that may have the model asked for, unless another of the admin's can serve it."""
        if not self.unheard:
            return []
        model = requirements.asked_model or requirements.model
        if any(each.serves(model) for each in self._meeting(requirements.kept_home()._replace(model=model))):
            return []
        wanted = {*spellings(model), requirements.model}
        return [engine for engine, models in self.unheard.items() if not models or models & wanted]

    def risks_other_vectors(self, requirements: Requirements) -> bool:
        """Whether a hosted or overflow backend has this embedding model under another name than the rest have."""
        if not requirements.is_embedding:
            return False
        model, backends = requirements.model, self.listing(requirements.model)
        if not any(backend.hosted or backend.overflow is not None for backend in backends):
            return False
        renamings = (config.models or {} if (config := self._configs.get(b.id)) else {} for b in backends)
        return len({names.get(model, model).removesuffix(":latest") for names in renamings}) > 1

    def placement(self, requirements: Requirements, waited: float = -1) -> Placement | None:
        """None while no backend that would do is available. `waited` opens the overflow backends that are due."""
        model = requirements.model
        if not (available := _without_overflow(self.serving(requirements))):
            return None
        others = [backend for backend in available if backend.id != requirements.failed_on]
        contexts = sorted(filter(None, (backend.contexts[model] for backend in others or available)))
        enough = next((each for each in contexts if each >= requirements.wanted_context), max(contexts, default=0))
        # Jobs that any backend can take share one lane.
        takes_any = all(not 0 < backend.contexts[model] < enough for backend in self.listing(model))
        failed_on = [requirements.failed_on] if 0 < len(others) < len(available) else []
        avoid = (*failed_on, *requirements.declined_by.split())
        overflow = min((b.overflow for b in others or available if b.overflow is not None), default=None)
        hosted = any(b.hosted and (b.overflow is None or overflow is not None) for b in available)
        if due := [seconds for seconds in self.overflow_thresholds(requirements) if seconds <= waited]:
            overflow, hosted = max(*due, overflow or 0), any(each.hosted for each in self.fitting(requirements))
        return Placement(0 if takes_any else enough, avoid, overflow, hosted, requirements.may_use_joined)

    def overflow_thresholds(self, requirements: Requirements) -> list[float]:
        return sorted({backend.overflow for backend in self.fitting(requirements) if backend.overflow is not None})

    def failed_load(self, requirements: Requirements) -> LoadState | None:
        """Why no backend can take the request, if one of them has just failed to load its model."""
        if self.serving(requirements):
            return None
        loads = (each.pending_load(requirements.model) for each in self.fitting(requirements) if each.available)
        return next((load for load in loads if load and load.retry_in), None)

    def seconds_until_loaded(self, requirements: Requirements) -> float:
        """0 if a backend that would do is serving the model, or none could."""
        model = requirements.model
        able = [each for each in _without_overflow(self.fitting(requirements)) if each.serves(model)]
        return min((max(1, load.ready_in) if (load := each.pending_load(model)) else 0 for each in able), default=0)

    def estimated_wait(self, requirements: Requirements, position: int) -> float:
        """From recent generation times: how long the model takes to load, and `position` slots to come free."""
        model, backends = requirements.model, _without_overflow(self.fitting(requirements))
        known = _mean(backend.seconds_per_request for backend in backends) or GUESSED_SECONDS_PER_REQUEST
        able = [backend for backend in backends if backend.available]
        if loading := self.seconds_until_loaded(requirements):  # the first in line then find every slot free
            able = [min(able, key=lambda backend: load.ready_in if (load := backend.pending_load(model)) else 0)]
            position = max(0, position - able[0].slots)
        else:
            able = [backend for backend in able if backend.pending_load(model) is None]
        per_second = sum(b.slots / (b.seconds_per_request or known) for b in able)
        return loading + (position / per_second if per_second else position * known)

    def tokens_per_second(self, model: str) -> float | None:
        return _mean(backend.tokens_per_second for backend in self.listing(model))


def spellings(model: str) -> tuple[str, str]:
    """A model's two names. To Ollama and its clients, `a` and `a:latest` are the same."""
    return model, model.removesuffix(":latest") if model.endswith(":latest") else f"{model}:latest"


def is_named_by(model: str, glob: str) -> bool:
    return glob in spellings(model) or fnmatchcase(model, glob)


def _unheard(configs: dict[str, Backend], states: dict[str, BackendState]) -> dict[str, frozenset[str]]:
    """The admin's engines that no daemon can speak for yet, each with its models. One with none may have any."""
    engines = {key: frozenset(config.models or ()) for key, config in configs.items() if not config.is_hosted}
    for key, state in states.items():
        if state.checked and (state.up or state.contexts):
            engines.pop(key, None)
        elif key in engines or (key not in configs and state.owner and not (state.hosted or state.joined)):
            engines[key] = engines.get(key) or frozenset(state.contexts)
    return engines


def _without_overflow(backends: list[BackendState]) -> list[BackendState]:
    """Without the overflow backends, unless no other is available."""
    own = [backend for backend in backends if backend.overflow is None]
    return own if any(backend.available for backend in own) else backends


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value]
    return sum(known) / len(known) if known else None
