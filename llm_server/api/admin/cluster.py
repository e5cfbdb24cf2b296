"""The admin's routes for the cluster: look at it and its charts, drain, load or unload a backend, cancel a request."""

import contextlib
import re
import time

from flask import Response

from llm_server.accounts.records import audit
from llm_server.accounts.records.charts import KEPT_HOURS, Series
from llm_server.accounts.records.keys_and_bans import change_keys_and_bans, drain_edits
from llm_server.accounts.records.store import RecordsUnavailable
from llm_server.api.admin.common import admin_blueprint, read_fields, read_query
from llm_server.api.admin.overview import add_names, overview, shown_bar
from llm_server.protocol.errors import ApiError
from llm_server.protocol.fields import optional
from llm_server.queue import cluster
from llm_server.queue.messages import AdminAction, AdminOrder
from llm_server.server.context import current_context
from llm_server.server.guards import actor_of
from llm_server.server.paging import number_in_query
from llm_server.server.responses import json_response
from llm_server.telemetry.charts import read_bars

routes = admin_blueprint("cluster")


@routes.get("/overview")
def show_overview() -> Response:
    gateway = current_context().gateway
    return json_response(add_names(overview(gateway.link), gateway.records.names_of))


@routes.get("/charts")
def show_charts() -> Response:
    asked, days = read_query("days", "model", "group"), number_in_query("days", 1, 1, KEPT_HOURS // 24)
    series, now = Series(asked.get("model"), asked.get("group")), time.time()
    seconds, bars, seen = read_bars(current_context().gateway.records.store, days, series)
    return json_response(
        {
            "bar_seconds": seconds,
            "bars": [shown_bar(start, max(60, min(seconds, now - start)), counts) for start, counts in bars.items()],
            "models": sorted({each.model for each in seen if each.model}),
            "groups": sorted({each.group for each in seen if each.group}),
        }
    )


@routes.post("/backends/<path:name>/<any(drain, resume):action>")
def switch_backend(name: str, action: str) -> Response:
    """Drains or resumes a backend. That outlasts a restart, unless the records are away, which `saved` shows."""
    gateway, drained, saved = current_context().gateway, action == "drain", False
    backend = cluster.find_backend(gateway.link, name)
    cluster.set_drained(gateway.link, backend.id, drained)
    with contextlib.suppress(RecordsUnavailable):
        by, store = actor_of(current_context()), gateway.records.store
        change_keys_and_bans(store, by, lambda stored: drain_edits(stored, backend.id, drained, backend.name))
        saved = True
        gateway.records.sync()
    return json_response({"id": backend.id, "drained": drained} | ({} if saved else {"saved": False}))


@routes.post("/backends/<path:name>/<any(load, unload):action>")
def order_backend(name: str, action: AdminAction) -> Response:
    """Loads or unloads a backend. Its daemon does so once running replies allow it, so the answer is 202."""
    link, model = current_context().gateway.link, optional(read_fields("model"), "model", str)
    backend = cluster.find_backend(link, name)
    if model is not None and model not in backend.contexts:
        raise ApiError(404, f"This backend has no model {model[:200]!r}.", "model_not_found", param="model")
    if not backend.loads:
        message = "This backend is not loaded on demand. Give it `start`, `devices` or `max_loaded_models`."
        raise ApiError(409, message, "not_on_demand")
    if model is None and action == "load" and backend.loads[0].model is not None:
        raise ApiError(409, 'This backend swaps its models itself. Name one: {"model": NAME}.', "model_required")
    if not backend.up or not cluster.send_order(link, AdminOrder(backend.id, action, model)):
        raise ApiError(409, f"This backend is down: {backend.last_error}", "backend_down")
    with contextlib.suppress(RecordsUnavailable):  # the order has gone, and the front logs the outage
        by, details = actor_of(current_context()), {"name": backend.name} | ({"model": model} if model else {})
        audit.note(current_context().gateway.records.store, by, f"backend.{action}", f"backend:{backend.id}", details)
    return json_response({"id": backend.id, "action": action}, 202)


@routes.post("/requests/<request_id>/cancel")
def cancel_request(request_id: str) -> Response:
    """Cancels a request. Only its own front knows whether it is still open, so the answer is 202 either way."""
    if not re.fullmatch("[0-9a-f]{24}", request_id):
        raise ApiError(400, "A request's id is 24 hex digits, as in its X-Request-Id header.", "invalid_value")
    current_context().gateway.cancel(None, "The admin cancelled this request.", request=request_id)
    return json_response({"id": request_id}, 202)
