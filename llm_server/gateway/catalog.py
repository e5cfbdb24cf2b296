"""The cluster as this front last saw it, and the names by which a caller may ask for its models."""

from collections import Counter
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from llm_server.accounts.caller import Caller
from llm_server.protocol.endpoints import ModelKind
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.queue.cluster import Snapshot
from llm_server.scheduler.backends import BackendState
from llm_server.scheduler.cluster import Cluster, Requirements, spellings
from llm_server.settings.model import HIGHEST_PRIORITY, LOWEST_PRIORITY, Backend, JoinToken, Settings

AWAY_SECONDS = 7 * 86400  # for which a model stays listed once its last joined worker has left
MOST_AWAY = 64  # for each join token


class Catalog(Cluster):
    def __init__(self, snapshot: Snapshot, configs: Sequence[Backend] = (), tokens: Sequence[JoinToken] = ()) -> None:
        super().__init__(snapshot.backends, configs)
        self.waiting = snapshot.waiting
        self.estimates = snapshot.estimates
        self.configured = {model for backend in configs for model in backend.models or ()}
        self.configured |= {model for token in tokens for model in token.models if not _is_glob(model)}
        self.has_join_tokens = bool(tokens)
        self._tokens = tokens
        self._can_serve: dict[Requirements, bool] = {}
        self._fitting: dict[Requirements, list[BackendState]] = {}
        self._kinds = {model: self._kind_stated_for(model) for model in self.models}

    @property
    def can_serve(self) -> bool:
        return any(backend.available and backend.contexts for backend in self.backends.values())

    def may_join(self, model: str) -> bool:
        """Whether a worker could bring the model."""
        return any(token.allows(model) for token in self._tokens)

    def forgettable(self, now: float, outage: float) -> list[str]:
        """The workers that have left, but for those that may be right back, and each model's last."""
        away = [backend for backend in self.backends.values() if backend.is_away and not backend.removed]
        if not away:
            return []
        listed = {model for backend in self.backends.values() if not backend.is_away for model in backend.contexts}
        tokens, kept, spent = {token.name: token for token in self._tokens}, Counter[str](), []
        for backend in sorted(away, key=lambda each: -each.down_since):
            token, seconds = tokens.get(backend.joined), now - backend.down_since
            is_last = token and any(model not in listed and token.allows(model) for model in backend.contexts)
            if token and seconds < (AWAY_SECONDS if is_last else outage) and kept[token.name] < MOST_AWAY:
                kept[token.name] += 1
                listed.update(backend.contexts)
            else:
                spent.append(backend.id)
        return spent

    def fitting(self, requirements: Requirements) -> list[BackendState]:
        """Nearly all requests ask the same, so the answers are kept."""
        if requirements not in self._fitting:
            self._fitting[requirements] = super().fitting(requirements)
        return self._fitting[requirements]

    def can_serve_request(self, requirements: Requirements) -> bool:
        """Every waiting request asks several times a second, so the answers are kept."""
        key = requirements._replace(wanted_context=0)
        if key not in self._can_serve:
            self._can_serve[key] = bool(self.serving(key))
        return self._can_serve[key]

    def resolve(self, name: str | None, caller: Caller, settings: Settings) -> str | None:
        """The model behind a name. A real name wins over an alias, and an exact alias over a glob."""
        name = name or settings.default_model
        if not name:
            awaited = sorted(model for models in self.unheard.values() for model in models)
            usable = (model for model in (*self.models, *awaited) if caller.may_use(model))
            return best if (best := min(usable, key=self._rank_as_default, default=None)) in self.models else None
        if (alias := self._alias_for(name, settings)) is not None:
            name = settings.aliases[alias].model
        return name if name in self.models else next(filter(self.models.__contains__, spellings(name)), None)

    def _rank_as_default(self, model: str) -> tuple[bool, ...]:
        """The site's own models come first, even while they are down."""
        backends = self.listing(model)
        is_only_hosted = bool(backends) and all(backend.hosted for backend in backends)
        available = [backend for backend in backends if backend.available]
        is_only_joined = bool(backends) and all(backend.joined for backend in backends)
        is_hosted_now = all(each.hosted for each in available)
        return self.kind_of(model) != "chat", is_only_hosted, is_only_joined, is_hosted_now, not available

    def kind_of(self, model: str) -> ModelKind:
        """A model of which no backend says otherwise is taken to chat."""
        return self._kinds.get(model, "chat")

    def _kind_stated_for(self, model: str) -> ModelKind:
        return next((b.kinds[model] for b in self.witnesses(model) if model in b.kinds), "chat")

    def _alias_for(self, name: str, settings: Settings) -> str | None:
        if self._is_real(name, settings):
            return None
        if name in settings.aliases:
            return name
        if any(self._is_real(model, settings) for model in spellings(name)):
            return None
        if (bare := name.removesuffix(":latest")) in settings.aliases:
            return bare
        return next((pattern for pattern in settings.aliases if fnmatchcase(name, pattern)), None)

    def _is_real(self, name: str, settings: Settings) -> bool:
        """Whether a model has the name. A joined worker's takes an alias's only if its token spells that name out."""
        if name in settings.aliases or name.removesuffix(":latest") in settings.aliases:
            return name in self.configured or any(not backend.joined for backend in self.listing(name))
        return name in self.models or name in self.configured

    def glob_alias_for(self, name: str, settings: Settings) -> str | None:
        alias = self._alias_for(name, settings)
        return alias if alias is not None and _is_glob(alias) else None

    def defaults_for(self, name: str | None, settings: Settings) -> Json:
        """The request fields that go with a name, if it is an alias."""
        name = name or settings.default_model
        alias = self._alias_for(name, settings) if name else None
        return {} if alias is None else settings.aliases[alias].defaults

    def priority_for(self, caller: Caller, name: str | None, model: str, settings: Settings) -> int:
        """The caller's priority, with that of the alias that it named, or else of the model."""
        names = (self._alias_for(name or settings.default_model or model, settings), *spellings(model))
        added = next((settings.priorities[each] for each in names if each in settings.priorities), 0)
        return max(LOWEST_PRIORITY, min(caller.priority + added, HIGHEST_PRIORITY))

    def allows(self, caller: Caller, name: str | None, model: str, settings: Settings) -> bool:
        """Whether the caller may use `model`, which it asked for as `name`. Its list may name the model or an alias."""
        if caller.may_use(model):
            return True
        if not name:
            return False
        if (alias := self.glob_alias_for(name, settings)) is None:
            return caller.may_use(name)
        # The client makes up a name under a glob alias, so it could make one up that also fits an unrelated entry.
        return caller.may_use_alias(alias)

    def fallback(self, wanted: Requirements, caller: Caller, settings: Settings) -> str | None:
        """The first of a model's `fallbacks` that the caller may use, and that has a backend for the request."""
        for name in settings.fallbacks.get(wanted.model) or settings.fallbacks.get(
            wanted.model.removesuffix(":latest"), ()
        ):
            model = self.resolve(name, caller, settings)
            is_allowed = model is not None and self.allows(caller, name, model, settings)
            if model and is_allowed and self.can_serve_request(wanted.moved_to(model)):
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
        return max((backend.contexts[model] for backend in self.witnesses(model)), default=0) or None

    def is_guess(self, name: str | None, model: str, settings: Settings) -> bool:
        """Whether a glob alias or the default has led to a hosted model only because an engine is not heard from."""
        if not self.unheard or not any(backend.hosted for backend in self.listing(model)):
            return False
        name = name or settings.default_model
        if name and not self.glob_alias_for(name, settings):
            return False
        return not all(self.unheard.values())


def open_to(caller: Caller, model: str) -> Requirements:
    """Any backend of the model to which the caller's prompts may go."""
    return Requirements(model, may_use_hosted=caller.may_overflow, may_use_joined=caller.may_use_joined)


def _is_glob(name: str) -> bool:
    return not set(name).isdisjoint("*?[")


def unknown_model(name: str | None, known: Iterable[str], target: str = "") -> ApiError:
    """`target` is the model that an alias or `default_model` has made of the name."""
    choices = ", ".join(list(known)[:20]) or "none"
    problem = f"The model {name[:200]!r} does not exist" if name else "No model was named, and there is no default"
    if target and target != name:
        problem = f"{repr(name[:200]) if name else 'The default'} stands for the model {target!r}, which does not exist"
    return ApiError(404, f"{problem}. Available: {choices}.", "model_not_found", param="model")
