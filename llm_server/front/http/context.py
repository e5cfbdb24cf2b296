"""One HTTP request as a view sees it: its id, its caller, its body, and what must be undone when it ends."""

import secrets
import socket
from collections.abc import Callable
from typing import Any

import flask
import gevent

from llm_server.front.auth.caller import Caller, Environ
from llm_server.front.gateway import Gateway
from llm_server.front.http.body_budget import MEGABYTE
from llm_server.front.inference import refusals
from llm_server.front.inference.lifecycle import Inference
from llm_server.front.inference.outcome import refused_outcome
from llm_server.protocol.errors import ApiError
from llm_server.protocol.fields import parse_object
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind

ENVIRON_KEY = "llm_server.visit"
_READ_BYTES = 2**16


def new_request_id() -> str:
    return secrets.token_hex(12)


def current_context() -> "RequestContext":
    context: RequestContext = flask.request.environ[ENVIRON_KEY]
    return context


class RequestContext:
    def __init__(self, gateway: Gateway, environ: Environ) -> None:
        self.id = new_request_id()
        self.gateway = gateway
        self.environ = environ
        self.settings = gateway.settings.current
        self.inference: Inference | None = None
        self._caller: Caller | None = None
        self._undo: list[Callable[[], Any]] = []

    @property
    def caller(self) -> Caller:
        """Raises 401 where a key is required."""
        if self._caller is None:
            self._caller = self.gateway.identifier.identify(self.environ, self.settings)
        return self._caller

    def identify(self, offered_key: str | None) -> None:
        """For a protocol that carries its key somewhere of its own."""
        self._caller = self.gateway.identifier.identify(self.environ, self.settings, offered_key)

    def json(self, allow_empty: bool = False) -> Json:
        """The body, whatever its Content-Type. The caller is identified before any of it is read."""
        data = self.read_body(self.caller, self.settings.limits.body_mb * MEGABYTE)
        return {} if allow_empty and not data.strip() else parse_object(data)

    def read_body(self, caller: Caller | None, most_bytes: float) -> bytes:
        """`caller` is charged for the bytes. Without one, keep `most_bytes` small."""
        declared = int(self.environ.get("CONTENT_LENGTH") or 0)
        pieces, size, seconds = [], 0, self.settings.timeouts.client
        slow = ApiError(408, f"The request body took over {seconds:g} s to arrive (timeouts.client).", "slow_client")
        try:
            with gevent.Timeout(seconds, slow):
                while max(size, declared) <= most_bytes and (piece := self.environ["wsgi.input"].read(_READ_BYTES)):
                    if caller:
                        self.gateway.body_budget.hold(caller, len(piece), self.settings)
                    size += len(piece)
                    pieces.append(piece)
        except (OSError, ValueError):
            raise ApiError(400, "The request body was cut short or is badly framed.", "invalid_body") from None
        finally:
            if caller and size:
                self._undo.append(lambda: self.gateway.body_budget.release(caller, size))
        if max(size, declared) > most_bytes:
            raise ApiError(413, f"The request is over {most_bytes / MEGABYTE:g} MB (limits.body_mb).", "too_large")
        if size < declared:
            raise ApiError(400, "The request body is shorter than its Content-Length.", "invalid_body")
        return b"".join(pieces)

    def open(self, kind: Kind, body: Json, tag: str = "") -> Inference:
        """Start an inference that ends with this context, or as soon as the client hangs up."""
        inference = self.inference = self.gateway.open(self.id, self.caller, kind, body, tag)
        self._undo.append(inference.close)
        if (client := self.environ.get("gunicorn.socket")) is not None:
            self.gateway.connections.mark_busy(client)
            self._undo.append(_on_hang_up(client, lambda: inference.abort(refusals.client_left())))
        return inference

    def note_error(self, error: ApiError) -> None:
        """An inference writes its own log line. This covers a request that was turned away before it had one."""
        if self.inference is not None:
            self.inference.abort(error)
        elif self.environ["REQUEST_METHOD"] == "POST":
            caller = self._caller or self.gateway.identifier.anonymous(self.environ, self.settings)
            self.gateway.record(refused_outcome(self.id, caller, error))

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()
        self.environ.pop(ENVIRON_KEY, None)


def _on_hang_up(client: Any, react: Callable[[], None]) -> Callable[[], None]:
    """A write would show a closed connection late, and a waiting request writes nothing. Returns the way to stop."""
    watcher = gevent.get_hub().loop.io(client.fileno(), 1)

    def readable() -> None:
        watcher.stop()
        try:
            if client.recv(1, socket.MSG_PEEK):
                return  # the client's next request, sent early
        except ValueError:
            return  # a TLS socket cannot be peeked at
        except OSError:
            pass
        react()

    def stop() -> None:
        watcher.stop()
        watcher.close()

    watcher.start(readable)
    return stop
