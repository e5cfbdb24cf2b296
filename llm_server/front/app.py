"""Builds the Flask app."""

from collections.abc import Callable, Iterable
from typing import Any

from flask import Flask
from gevent import monkey
from werkzeug.wsgi import ClosingIterator

from llm_server.front import accounts, dialects, fastchat, service, watching
from llm_server.front.browsers import refuse_foreign_pages
from llm_server.front.errors import answer_errors_with, openai_error
from llm_server.front.gateway import Gateway
from llm_server.front.identity import Environ
from llm_server.front.pacing import Pacer
from llm_server.front.visit import ENVIRON_KEY, Visit, current_visit
from llm_server.settings.live import LiveSettings

WsgiApp = Callable[[Environ, Any], Iterable[bytes]]


def create_app(settings: LiveSettings) -> Flask:
    """Connects to nothing. The worker starts `app.extensions["gateway"]` once it has forked."""
    if not monkey.is_module_patched("socket"):
        raise RuntimeError(
            "llm-server needs its gevent worker. Run `llm-server web`, or use gunicorn.conf.py as it is."
        )
    app = Flask(__name__, static_folder=None)
    gateway = app.extensions["gateway"] = Gateway(settings)
    app.wsgi_app = _with_visits(app.wsgi_app, gateway)  # type: ignore[method-assign, assignment]
    app.before_request(_guard)
    answer_errors_with(app, openai_error)
    app.register_blueprint(service.routes)
    for part in (accounts, dialects, fastchat, watching):
        part.register(app)
    return app


def _guard() -> None:
    visit = current_visit()
    refuse_foreign_pages(visit.environ, visit.settings, visit.gateway.identifier.requires_key(visit.settings))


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
            return ClosingIterator(app(environ, start), visit.close)
        except BaseException:
            visit.close()
            raise

    return serve
