"""What happens round every view: a context, the guards, and the headers that all replies carry."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from flask import Flask
from flask.globals import request_ctx
from flask.typing import ResponseReturnValue

from llm_server.accounts.caller import Environ
from llm_server.gateway.core import Gateway
from llm_server.runtime.pacing import REQUESTS_PER_SLICE, Pacer
from llm_server.server.bodies import BodyBudget
from llm_server.server.context import ENVIRON_KEY, RequestContext
from llm_server.server.guards import apply_guard
from llm_server.server.origins import cors_headers, refuse_foreign_pages


class FrontApp(Flask):
    def __init__(self, gateway: Gateway) -> None:
        super().__init__("llm_server", static_folder=None)
        self._gateway = self.extensions["gateway"] = gateway
        self._pacer, self._body_budget = Pacer(REQUESTS_PER_SLICE), BodyBudget()

    def __call__(self, environ: Environ, start_response: Any) -> Iterable[bytes]:
        """Gives the request a context that outlives Flask's: it ends when the body has been written, or dropped."""
        self._pacer.wait_for_slice()
        context = environ[ENVIRON_KEY] = RequestContext(self._gateway, self._body_budget, environ)

        def start(status: str, headers: list[tuple[str, str]], exc_info: Any = None) -> Any:
            headers += [("X-Request-Id", context.id), *cors_headers(environ, context.settings)]
            if context.inference is not None:
                headers += context.inference.headers.items()
            return start_response(status, headers, exc_info)

        try:
            return _Body(self.wsgi_app(environ, start), context)
        except BaseException:
            context.close()
            raise

    def preprocess_request(self) -> ResponseReturnValue | None:
        """Takes the place of `before_request` hooks, which do not run."""
        request = request_ctx.request
        context: RequestContext = request.environ[ENVIRON_KEY]
        refuse_foreign_pages(context.environ, context.settings, self._gateway.identifier.requires_key(context.settings))
        apply_guard(context, self, request)
        return None

    def ensure_sync(self, func: Callable[..., Any]) -> Callable[..., Any]:
        """No view is a coroutine, so none needs inspecting on each request."""
        return func


class _Body:
    """Unlike werkzeug's ClosingIterator, it adds no call to each piece of a stream."""

    def __init__(self, pieces: Iterable[bytes], context: RequestContext) -> None:
        self._pieces, self._context = pieces, context

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._pieces)

    def close(self) -> None:
        try:
            if close := getattr(self._pieces, "close", None):
                close()
        finally:
            self._context.close()
