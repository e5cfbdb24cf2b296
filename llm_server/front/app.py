"""Builds the Flask app."""

import sys
from collections.abc import Iterable
from typing import Any
from wsgiref.types import WSGIApplication

from flask import Flask, request
from werkzeug.wsgi import ClosingIterator

from llm_server.front.admin import accounts, cluster, requests
from llm_server.front.admin import batches as admin_batches
from llm_server.front.auth.caller import Environ
from llm_server.front.batches import routes as batches
from llm_server.front.batches.service import Batches
from llm_server.front.dialects.blueprints import dialect_blueprints
from llm_server.front.dialects.responses.stored.service import StoredResponses
from llm_server.front.gateway import Gateway
from llm_server.front.http import health
from llm_server.front.http.body_budget import BodyBudget
from llm_server.front.http.context import ENVIRON_KEY, RequestContext, current_context
from llm_server.front.http.errors import answer_errors_with, openai_error
from llm_server.front.http.guards import apply_guard
from llm_server.front.http.origins import add_cors_headers, refuse_foreign_pages
from llm_server.front.monitoring import markdown, pages, public, scrape
from llm_server.front.monitoring.reporter import Reporter
from llm_server.front.sign_on import account, signing_in
from llm_server.pacing import REQUESTS_PER_TURN, Pacer
from llm_server.settings.live import LiveSettings


def create_app(settings: LiveSettings) -> Flask:
    """Connects to nothing. The worker starts `app.extensions["gateway"]` once it has forked."""
    if "llm_server.front.server.gunicorn_worker" not in sys.modules:  # under any other worker, nothing would start it
        raise RuntimeError("llm-server needs its own worker. Run `llm-server web`, or use gunicorn.conf.py as it is.")
    app = Flask(__name__, static_folder=None)
    gateway = app.extensions["gateway"] = Gateway(settings)
    Reporter(gateway).attach()
    app.extensions |= {"batches": Batches(gateway), "responses": StoredResponses(gateway)}
    app.wsgi_app = _with_contexts(app.wsgi_app, gateway)  # type: ignore[method-assign, assignment]

    @app.before_request
    def guard() -> None:
        context = current_context()
        refuse_foreign_pages(context.environ, context.settings, gateway.identifier.requires_key(context.settings))
        apply_guard(context, app, request)

    app.after_request(lambda response: add_cors_headers(current_context(), response))
    answer_errors_with(app, openai_error)
    for blueprint in (
        health.routes,
        *dialect_blueprints(),
        accounts.own,
        accounts.admin,
        cluster.routes,
        batches.routes,
        admin_batches.routes,
        requests.routes,
        pages.routes,
        markdown.routes(),
        public.routes(gateway.link),
        scrape.routes,
        signing_in.routes(settings.current),
        account.page,
        account.api,
    ):
        app.register_blueprint(blueprint)
    return app


def _with_contexts(app: WSGIApplication, gateway: Gateway) -> WSGIApplication:
    """Gives each request a context that outlives Flask's: it ends when the server has written, or dropped, the body."""
    pacer, body_budget = Pacer(REQUESTS_PER_TURN), BodyBudget()

    def serve(environ: Environ, start_response: Any) -> Iterable[bytes]:
        pacer.wait_for_turn()
        context = environ[ENVIRON_KEY] = RequestContext(gateway, body_budget, environ)

        def start(status: str, headers: list[tuple[str, str]], exc_info: Any = None) -> Any:
            headers.append(("X-Request-Id", context.id))
            if context.inference is not None:
                headers += context.inference.headers.items()
            return start_response(status, headers, exc_info)

        try:
            return ClosingIterator(app(environ, start), context.close)
        except BaseException:
            context.close()
            raise

    return serve
