"""Finds the model for a request, and refuses one of a kind that cannot answer it."""

from llm_server.accounts.caller import Caller
from llm_server.gateway import refusals
from llm_server.gateway.catalog import Catalog
from llm_server.gateway.live_catalog import LiveCatalog
from llm_server.protocol.endpoints import ENDPOINTS, Kind, ModelKind
from llm_server.protocol.errors import ApiError
from llm_server.scheduler.cluster import spellings
from llm_server.settings.model import Settings

# Engines also embed, rerank and transcribe with some chat models, and rerank with embedders. Their answer decides.
_MAY_ALSO_SERVE: tuple[tuple[ModelKind, ModelKind], ...] = (("embedding", "rerank"),)


def choose_model(catalog: LiveCatalog, settings: Settings, caller: Caller, kind: Kind, name: str | None) -> str:
    """Raises ApiError."""
    endpoint = ENDPOINTS[kind]
    wanted = endpoint.model_kind
    if kind == "embedding":
        name = name or _default_for_embeddings(catalog, settings, caller)
        _require_one_meaning(catalog.current, settings, name or "")
    elif not name and wanted != "chat":
        name = _default_of_kind(catalog, settings, caller, wanted)
    try:
        model = catalog.find_model(name, caller, settings, may_substitute=kind != "embedding")
    except ApiError as error:
        is_served = wanted in ("chat", "embedding") or catalog.current.names_for(caller, settings, wanted)
        if error.code != "model_not_found" or is_served:
            raise
        message = (
            f"No backend serves {endpoint.path} for you: there is no model of the kind {wanted!r}. {error.message}"
        )
        raise ApiError(404, message, "endpoint_not_served", param="model") from None
    found = catalog.current.kind_of(model)
    if found not in ("chat", wanted) and (found, wanted) not in _MAY_ALSO_SERVE:
        route = next(row.path for row in ENDPOINTS.values() if row.model_kind == found)
        choices = ", ".join(list(catalog.current.names_for(caller, settings, wanted))[:20]) or "there is none"
        article = "an" if found[0] in "aeiou" else "a"
        message = f"{model!r} is {article} {found} model. Use it with {route}, or name a model for {wanted}: {choices}."
        raise ApiError(400, message, "wrong_model_kind", param="model")
    return model


def _default_for_embeddings(catalog: LiveCatalog, settings: Settings, caller: Caller) -> str | None:
    """The same model whichever engines are up, since vectors from two models cannot be compared."""
    default = settings.default_model
    if default and default in catalog.current.names_for(caller, settings, "embedding"):
        return default
    if not catalog.wait_for_every_engine(settings):
        raise refusals.no_backend(None, settings, f"Name a model. {refusals.ENGINE_UNHEARD}")
    embedders = catalog.current.names_for(caller, settings, "embedding")
    if default and catalog.current.resolve(default, caller, settings) in embedders.values():
        return default
    return next(iter(embedders), None) or default or next(iter(catalog.current.names_for(caller, settings)), None)


def _require_one_meaning(catalog: Catalog, settings: Settings, name: str) -> None:
    """Refuses a name for embeddings that would mean one model while an engine lists it, and another while not."""
    if name and (glob := catalog.glob_alias_for(name, settings)):
        problem = f"The model {name[:200]!r} does not exist, and embeddings follow no glob alias such as {glob!r}"
        raise ApiError(404, f"{problem}. Name the model, or ask for an exact alias.", "model_not_found", param="model")
    is_listed = any(each in catalog.models and each not in catalog.configured for each in spellings(name))
    alias = next((settings.aliases[each] for each in spellings(name) if each in settings.aliases), None)
    if is_listed and alias and alias.model not in spellings(name):
        message = f"{name!r} is both a model and an alias for another, whose vectors differ. Ask the admin to drop one."
        raise ApiError(400, message, "invalid_request", param="model")


def _default_of_kind(catalog: LiveCatalog, settings: Settings, caller: Caller, kind: ModelKind) -> str | None:
    """None leaves it to `default_model`."""
    models = catalog.current.names_for(caller, settings, kind)
    return None if catalog.current.resolve(None, caller, settings) in models.values() else next(iter(models), None)
