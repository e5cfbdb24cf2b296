"""Builds the Flask app."""

from collections.abc import Iterable
from typing import Any, cast

from flask import Flask, Response
from gevent import monkey
from werkzeug.wsgi import ClosingIterator

from llm_server.front import accounts, dialects, fastchat, service, watching
from llm_server.front.browsers import refuse_foreign_pages
from llm_server.front.common_http import WsgiApp
from llm_server.front.cors import add_cors_headers
from llm_server.front.dialects import openai
from llm_server.front.errors import answer_errors_with, error_response, openai_error
from llm_server.front.gateway import Gateway
from llm_server.front.identity import Environ
from llm_server.front.pacing import Pacer
from llm_server.front.visit import ENVIRON_KEY, Visit, current_visit
from llm_server.settings.live import LiveSettings
from llm_server.wire.request import Kind


def create_app(settings: LiveSettings) -> Flask:
    """Connects to nothing. The worker starts `app.extensions["gateway"]` once it has forked."""
    if not monkey.is_module_patched("socket"):
        raise RuntimeError(
            "llm-server needs its gevent worker. Run `llm-server web`, or use gunicorn.conf.py as it is."
        )
    app = Flask(__name__, static_folder=None)
    gateway = app.extensions["gateway"] = Gateway(settings)
    app.wsgi_app = _with_visits(app.wsgi_app, gateway)  # type: ignore[method-assign, assignment]
    app.before_request(lambda: _guard(current_visit()))
    app.after_request(lambda response: add_cors_headers(current_visit(), response))
    answer_errors_with(app, openai_error)
    app.register_blueprint(service.routes)
    for part in (accounts, dialects, fastchat, watching):
        part.register(app)
    return app


def _guard(visit: Visit) -> None:
    refuse_foreign_pages(visit.environ, visit.settings, visit.gateway.identifier.requires_key(visit.settings))


def _generate(visit: Visit, kind: Kind) -> Response:
    """The busiest routes, with the same steps but not Flask's dispatch, which is a fifth of the front's CPU."""
    try:
        _guard(visit)
        response = openai.generate(visit, kind)
    except Exception as error:
        response = error_response(visit, error, openai_error)
    return add_cors_headers(visit, response)


def _with_visits(app: WsgiApp, gateway: Gateway) -> WsgiApp:
    """The visit outlives Flask's request context: it ends when the server has written, or given up on, the body."""
    pacer = Pacer()

    def serve(environ: Environ, start_response: Any) -> Iterable[bytes]:
        if not gateway.is_started:  # under a gevent worker that is not ours
            gateway.start()
        pacer.wait_for_turn()
        visit = environ[ENVIRON_KEY] = Visit(gateway, environ)

        def start(status: str, headers: list[tuple[str, str]], exc_info: Any = None) -> Any:
            headers.append(("X-Request-Id", visit.id))
            if visit.exchange is not None:
                headers += visit.exchange.headers.items()
            return start_response(status, headers, exc_info)

        try:
            kind = openai.KINDS.get(environ["PATH_INFO"]) if environ["REQUEST_METHOD"] == "POST" else None
            if kind is None:
                return ClosingIterator(app(environ, start), visit.close)
            response = _generate(visit, kind)
            start(response.status, list(response.headers))
            return ClosingIterator(cast(Iterable[bytes], response.response), visit.close)
        except BaseException:
            visit.close()
            raise

    return serve
