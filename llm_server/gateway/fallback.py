"""Moves a request that has no output yet to another model, when its own has had no backend for a moment."""

from llm_server.gateway.live_catalog import LiveCatalog
from llm_server.gateway.prepare import PreparedRequest, measured


def substitute_for(prepared: PreparedRequest, catalog: LiveCatalog) -> str | None:
    """The model that should answer in place of the request's own, if there is one."""
    requirements, settings = prepared.requirements, prepared.settings
    if not settings.fallbacks or requirements.is_embedding:
        return None
    if not catalog.has_been_down(requirements, settings):
        return None
    wanted = requirements._replace(model=requirements.asked_model or requirements.model)
    return catalog.current.fallback(wanted, prepared.caller, settings)


def with_model(prepared: PreparedRequest, model: str, catalog: LiveCatalog) -> PreparedRequest:
    request = prepared.request._replace(content=prepared.request.body | {"model": model})
    moved = prepared._replace(request=request, requirements=prepared.requirements.moved_to(model), shown_model=model)
    return measured(moved, catalog.current)._replace(request=request.packed(request.uploads))
