"""Pages, statistics and metrics."""

from flask import Flask, Response

from llm_server.front.admin import cluster
from llm_server.front.gateway import Gateway
from llm_server.front.http.context import current_context
from llm_server.front.http.guards import require_admin
from llm_server.front.monitoring import pages, public
from llm_server.front.monitoring.reporter import Reporter


def register(app: Flask) -> None:
    gateway: Gateway = app.extensions["gateway"]
    reporter = Reporter(gateway)
    gateway.on_start.append(reporter.start)
    gateway.on_outcome.append(reporter.metrics.add)
    gateway.on_stop.append(reporter.flush)
    app.extensions["public_figures"] = public.CachedFigures(gateway.link)
    for part in (pages, public, cluster):
        app.register_blueprint(part.routes)
    app.add_url_rule("/metrics", "metrics", _metrics)


def _metrics() -> Response:
    require_admin(allow_metrics_key=True)
    from llm_server.front.monitoring.metrics import exposition

    return Response(exposition(current_context().gateway.link), content_type="text/plain; version=0.0.4; charset=utf-8")
