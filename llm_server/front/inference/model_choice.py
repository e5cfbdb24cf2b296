"""Finds the model for a request, and refuses one of a kind that cannot answer it."""

from llm_server.front.auth.caller import Caller
from llm_server.front.live_catalog import LiveCatalog
from llm_server.protocol.endpoints import ENDPOINTS, Kind, ModelKind
from llm_server.protocol.errors import ApiError
from llm_server.settings.model import Settings

# Engines also embed, rerank and transcribe with some chat models, and rerank with embedders. Their answer decides.
_MAY_ALSO_SERVE: tuple[tuple[ModelKind, ModelKind], ...] = (("embedding", "rerank"),)


def choose_model(catalog: LiveCatalog, settings: Settings, caller: Caller, kind: Kind, name: str | None) -> str:
    """Raises ApiError."""
    endpoint = ENDPOINTS[kind]
    wanted = endpoint.model_kind
    if not name and wanted != "chat":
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


def _default_of_kind(catalog: LiveCatalog, settings: Settings, caller: Caller, kind: ModelKind) -> str | None:
    """None leaves it to `default_model`."""
    models = catalog.current.names_for(caller, settings, kind)
    return None if catalog.current.resolve(None, caller, settings) in models.values() else next(iter(models), None)
