"""Pages, statistics and metrics."""

from flask import Flask, Response

from llm_server.front.accounts.admin_access import require_admin
from llm_server.front.gateway import Gateway
from llm_server.front.visit import current_visit
from llm_server.front.watching import admin, pages, public
from llm_server.front.watching.reporter import Reporter


def register(app: Flask) -> None:
    gateway: Gateway = app.extensions["gateway"]
    reporter = Reporter(gateway)
    gateway.on_start.append(reporter.start)
    gateway.on_outcome.append(reporter.tally.add)
    gateway.on_stop.append(reporter.flush)
    app.extensions["public_figures"] = public.CachedFigures(gateway.link)
    for part in (pages, public, admin):
        app.register_blueprint(part.routes)
    app.add_url_rule("/metrics", "metrics", _metrics)


def _metrics() -> Response:
    require_admin(allow_metrics_key=True)
    from llm_server.front.watching.metrics import exposition  # a front that is never scraped saves the memory

    return Response(exposition(current_visit().gateway.link), content_type="text/plain; version=0.0.4; charset=utf-8")
