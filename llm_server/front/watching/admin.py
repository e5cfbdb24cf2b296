"""The admin's routes for live state: look at it, drain a backend, cancel a request."""

import re

from flask import Blueprint, Response

from llm_server.front.accounts.admin_access import require_admin
from llm_server.front.errands import stop_requests
from llm_server.front.replies import forbid_caching, json_response
from llm_server.front.visit import current_visit
from llm_server.front.watching.overview import overview
from llm_server.queue import cluster
from llm_server.wire.errors import ApiError

routes = Blueprint("watching", __name__, url_prefix="/admin/api")
routes.before_request(require_admin)
routes.after_request(forbid_caching)


@routes.get("/overview")
def show_overview() -> Response:
    return json_response(overview(current_visit().gateway.link))


@routes.post("/backends/<backend_id>/<any(drain, resume):action>")
def switch_backend(backend_id: str, action: str) -> Response:
    if not cluster.set_drained(current_visit().gateway.link, backend_id, action == "drain"):
        message = f"No backend has the id {backend_id[:40]!r}. /admin/api/overview lists them."
        raise ApiError(404, message, "backend_not_found")
    return json_response({"id": backend_id, "drained": action == "drain"})


@routes.post("/requests/<request_id>/cancel")
def cancel_request(request_id: str) -> Response:
    """Only the front that owns a request knows whether it is still open, so the answer is 202 either way."""
    if not re.fullmatch("[0-9a-f]{24}", request_id):
        raise ApiError(400, "A request's id is 24 hex digits, as in its X-Request-Id header.", "invalid_value")
    stop_requests(current_visit().gateway, None, "The admin cancelled this request.", request=request_id)
    return json_response({"id": request_id}, 202)
