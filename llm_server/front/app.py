"""Builds the Flask app."""

from collections.abc import Iterable
from typing import Any, cast

from flask import Flask, Response
from gevent import monkey
from werkzeug.wsgi import ClosingIterator

from llm_server.front import accounts, monitoring
from llm_server.front.auth.caller import Environ
from llm_server.front.dialects import openai
from llm_server.front.dialects.blueprints import BLUEPRINTS
from llm_server.front.gateway import Gateway
from llm_server.front.http import health
from llm_server.front.http.context import ENVIRON_KEY, RequestContext, current_context
from llm_server.front.http.cors import add_cors_headers
from llm_server.front.http.errors import answer_errors_with, error_response, openai_error
from llm_server.front.http.origins import refuse_foreign_pages
from llm_server.front.server.common_http import WsgiApp
from llm_server.front.server.pacing import Pacer
from llm_server.protocol.request import Kind
from llm_server.settings.live import LiveSettings


def create_app(settings: LiveSettings) -> Flask:
    """Connects to nothing. The worker starts `app.extensions["gateway"]` once it has forked."""
    if not monkey.is_module_patched("socket"):
        raise RuntimeError(
            "llm-server needs its gevent worker. Run `llm-server web`, or use gunicorn.conf.py as it is."
        )
    app = Flask(__name__, static_folder=None)
    gateway = app.extensions["gateway"] = Gateway(settings)
    app.wsgi_app = _with_contexts(app.wsgi_app, gateway)  # type: ignore[method-assign, assignment]
    app.before_request(lambda: _guard(current_context()))
    app.after_request(lambda response: add_cors_headers(current_context(), response))
    answer_errors_with(app, openai_error)
    app.register_blueprint(health.routes)
    for blueprint in BLUEPRINTS:
        app.register_blueprint(blueprint)
    for part in (accounts, monitoring):
        part.register(app)
    return app


def _guard(context: RequestContext) -> None:
    refuse_foreign_pages(context.environ, context.settings, context.gateway.identifier.requires_key(context.settings))


def _generate(context: RequestContext, kind: Kind) -> Response:
    """The busiest routes, with the same steps but not Flask's dispatch, which is a fifth of the front's CPU."""
    try:
        _guard(context)
        response = openai.generate(context, kind)
    except Exception as error:
        response = error_response(context, error, openai_error)
    return add_cors_headers(context, response)


def _with_contexts(app: WsgiApp, gateway: Gateway) -> WsgiApp:
    """The context outlives Flask's request context: it ends when the server has written, or given up on, the body."""
    pacer = Pacer()

    def serve(environ: Environ, start_response: Any) -> Iterable[bytes]:
        if not gateway.is_started:  # under a gevent worker that is not ours
            gateway.start()
        pacer.wait_for_turn()
        context = environ[ENVIRON_KEY] = RequestContext(gateway, environ)

        def start(status: str, headers: list[tuple[str, str]], exc_info: Any = None) -> Any:
            headers.append(("X-Request-Id", context.id))
            if context.inference is not None:
                headers += context.inference.headers.items()
            return start_response(status, headers, exc_info)

        try:
            kind = openai.KINDS.get(environ["PATH_INFO"]) if environ["REQUEST_METHOD"] == "POST" else None
            if kind is None:
                return ClosingIterator(app(environ, start), context.close)
            response = _generate(context, kind)
            start(response.status, list(response.headers))
            return ClosingIterator(cast(Iterable[bytes], response.response), context.close)
        except BaseException:
            context.close()
            raise

    return serve
