"""`/api/stats`: what anyone may know. It has no system key's traffic, and no model that its reader may not use."""

import time

from flask import Blueprint, Response
from gevent.lock import Semaphore

from llm_server.accounts.caller import key_in_headers
from llm_server.api.admin.overview import estimated_wait
from llm_server.gateway.catalog import Catalog
from llm_server.protocol.jsonio import Json
from llm_server.queue import stats
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.reader import Reader
from llm_server.scheduler.backends import BackendState
from llm_server.server.context import RequestContext, current_context
from llm_server.server.guards import public
from llm_server.server.responses import forbid_caching, json_response

CACHE_SECONDS = 1
STATES = ("busy", "ready", "loading", "stopped", "failed", "down")  # the server has the first that a model has


class CachedFigures:
    """However many people look, Redis is asked once a second. A failure is remembered too."""

    def __init__(self, link: Reader) -> None:
        self._link = link
        self._figures: stats.Now | None = None
        self._stale_at = float("-inf")
        self._reading = Semaphore()

    def get(self) -> stats.Now:
        with self._reading:
            if time.monotonic() >= self._stale_at:
                try:
                    self._figures = stats.read_now(self._link)
                except QueueUnavailable:
                    self._figures = None
                self._stale_at = time.monotonic() + CACHE_SECONDS
        if self._figures is None:
            raise QueueUnavailable
        return self._figures


def routes(link: Reader) -> Blueprint:
    blueprint, figures = public(Blueprint("public", __name__)), CachedFigures(link)
    blueprint.add_url_rule("/api/stats", "stats", lambda: _public_stats(figures))
    return blueprint


def _public_stats(cached: CachedFigures) -> Response:
    context = current_context()
    catalog, needs_key = context.gateway.catalog, context.gateway.identifier.requires_key(context.settings)
    names = _visible_names(context, catalog, needs_key)
    now = cached.get()
    figures = {model: _figures(catalog, model, now) for model in names or catalog.models}
    waits = [entry["estimated_wait"] for entry in figures.values() if entry["estimated_wait"] is not None]
    body = {
        "auth_required": needs_key,
        "has_key": bool(key_in_headers(context.environ)) and context.caller.key is not None,
        "available": bool(waits),
        "state": min((entry["state"] for entry in figures.values()), key=STATES.index, default="down"),
        "waiting": sum(entry["waiting"] for entry in figures.values()),
        "running": sum(entry["running"] for entry in figures.values()),
        "estimated_wait": max(waits, default=None),
        "tokens_per_second": round(sum(entry["tokens_per_second"] for entry in figures.values()), 1),
        "models": [{"name": name, "kind": catalog.kind_of(model), **figures[model]} for model, name in names.items()],
    }
    return forbid_caching(json_response(body))


def _visible_names(context: RequestContext, catalog: Catalog, needs_key: bool) -> dict[str, str]:
    """Model -> the name to show: its own, or an alias where only that is allowed. The default model comes first."""
    if key_in_headers(context.environ):
        caller = context.caller
    elif needs_key:
        return {}
    else:
        caller = context.gateway.identifier.anonymous(context.environ, context.settings)
    names: dict[str, str] = {}
    for name, model in catalog.names_for(caller, context.settings).items():
        names.setdefault(model, name)
    default = catalog.resolve(None, caller, context.settings)
    return dict(sorted(names.items(), key=lambda item: (item[0] != default, item[1])))


def _state(backends: list[BackendState], model: str, is_full: bool) -> str:
    """A model whose last load failed stays `failed` until a request has it tried again."""
    if any(model in backend.ready_models for backend in backends):
        return "busy" if is_full else "ready"
    loads = [load for backend in backends if (load := backend.pending_load(model))]
    states = ("loading" if load.state == "loading" else "failed" if load.error else "stopped" for load in loads)
    return min(states, key=STATES.index, default="down")


def _figures(catalog: Catalog, model: str, now: stats.Now) -> Json:
    backends = [backend for backend in catalog.listing(model) if backend.available]
    waiting = now.public_waiting[model]
    sharing_slots = {other for backend in backends for other in backend.contexts}
    has_public_load = waiting > 0 or any(now.public_running[other] for other in sharing_slots)
    is_full = has_public_load and all(backend.busy >= backend.slots for backend in backends)
    state = _state(backends, model, is_full)
    return {
        "available": bool(backends),
        "state": state,
        "context_length": catalog.context_length(model),
        "slots": sum(backend.slots for backend in backends),
        "running": now.public_running[model],
        "waiting": waiting,
        "estimated_wait": None if state == "failed" else estimated_wait(catalog, model, waiting, is_full),
        "tokens_per_second": round(now.public_tokens_per_second.get(model, 0), 1),
    }
