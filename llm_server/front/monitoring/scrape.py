"""The route that Prometheus scrapes."""

from flask import Blueprint, Response

from llm_server.front.http.context import current_context
from llm_server.front.http.guards import guarded_by, require_admin

routes = Blueprint("metrics", __name__)


@routes.get("/metrics")
@guarded_by(lambda context: require_admin(context, context.settings.metrics_key))
def metrics() -> Response:
    from llm_server.front.monitoring.metrics import exposition  # a front that is never scraped saves the memory

    return Response(exposition(current_context().gateway.link), content_type="text/plain; version=0.0.4; charset=utf-8")
