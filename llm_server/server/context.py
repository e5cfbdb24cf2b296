"""One HTTP request as a view sees it: its id, its caller, its body, and what must be undone when it ends."""

import contextlib
import io
import secrets
import socket
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import flask
import gevent
from gunicorn.http.errors import ParseException

from llm_server.accounts.caller import Caller, Environ, address_id
from llm_server.gateway import refusals
from llm_server.gateway.core import Gateway
from llm_server.gateway.inference import Inference
from llm_server.protocol.errors import ApiError
from llm_server.protocol.fields import parse_and_weigh
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind, Upload
from llm_server.protocol.trace_context import TraceHeaders, trace_headers
from llm_server.runtime.pacing import HUGE_BYTES, SECONDS_BETWEEN_SLICES
from llm_server.server.bodies import BodyBudget, Held, expand, read_coding, read_uploads
from llm_server.server.connections import READ_BYTES, ClientSocket, HangUpWatch
from llm_server.settings.model import MEGABYTE
from llm_server.telemetry.outcome import LONGEST_NAME, names_in, refused_outcome

ENVIRON_KEY = "llm_server.context"
_SMALL_BODY_BYTES = 2**16


class _TooSlow(Exception):
    pass


def new_request_id() -> str:
    return secrets.token_hex(12)


def current_context() -> "RequestContext":
    context: RequestContext = flask.request.environ[ENVIRON_KEY]
    return context


class RequestContext:
    def __init__(self, gateway: Gateway, body_budget: BodyBudget, environ: Environ) -> None:
        self.id = new_request_id()
        self.gateway = gateway
        self.body_budget = body_budget
        self.environ = environ
        opened = environ.get("gunicorn.socket")
        self._socket = opened if isinstance(opened, ClientSocket) else None  # None under a worker that is not ours
        self.settings = gateway.settings.current
        self.inference: Inference | None = None
        self.is_traffic = True  # False keeps a refusal out of the log, the history and the figures
        self._names: Json = {}
        self._caller: Caller | None = None
        self._is_rated = False  # a refusal counts towards the caller's rate
        self._is_poll = False
        self._held: Held | None = None
        self._body_bytes = self._object_bytes = 0  # of what is held
        self._undo: list[Callable[[], Any]] = []

    @property
    def caller(self) -> Caller:
        """Who is calling. On a public route, this raises 401 where a key is required."""
        return self._caller or self.identify()

    @property
    def client_request_id(self) -> str | None:
        return self.environ.get("HTTP_X_REQUEST_ID", "")[:LONGEST_NAME] or None

    @property
    def traced(self) -> TraceHeaders:
        return trace_headers(self.environ.get("HTTP_TRACEPARENT"), self.environ.get("HTTP_TRACESTATE"))

    def identify(self, offered_key: str | None = None) -> Caller:
        """Finds the caller, or raises ApiError. `offered_key` is for a protocol that carries its key elsewhere."""
        self._caller = self.gateway.identifier.identify(self.environ, self.settings, offered_key)
        return self._caller

    def treat_as_anonymous(self) -> None:
        """For a guard that has let the request in by other means than a client's key."""
        self._caller = self.gateway.identifier.anonymous(self.environ, self.settings)

    def holds_secret(self, offered: str, accepted: Iterable[str | None], what: str) -> bool:
        """Whether `offered` is one of the server's own keys. Wrong guesses from one address are slowed."""
        client = address_id(self.gateway.identifier.address_of(self.environ, self.settings))
        return self.gateway.guesses.is_right(offered, accepted, client, what)

    def set_busy(self, is_busy: bool) -> None:
        """Says whether the connection is serving a request. Any other may be closed to make room."""
        if self._socket is not None:
            (self._socket.mark_busy if is_busy else self._socket.mark_idle)()

    def json(self, allow_empty: bool = False) -> Json:
        """The body, whatever its Content-Type. The caller is identified before any of it is read."""
        data = self._read_within_rate()
        body, self._object_bytes = ({}, 0) if allow_empty and not data.strip() else parse_and_weigh(data)
        self._held_by(self.caller).overdraw(self._object_bytes)
        if len(data) > HUGE_BYTES:
            del data
            gevent.sleep(SECONDS_BETWEEN_SLICES)  # parsing it was a slice's work by itself
        self._names = names_in(body)
        return body

    def form(self, file_field: str) -> tuple[Json, tuple[Upload, ...]]:
        """The fields and files of a multipart body."""
        return read_uploads(self._read_within_rate(), self.environ.get("CONTENT_TYPE", ""), file_field)

    def grow(self, size: int) -> None:
        """Counts bytes that the request is about to gain, as from a stored conversation, and waits for their slice.

        Raises ApiError if the caller has no room for them.
        """
        self._held_by(self.caller).grow(size)
        self.gateway.body_pacer.wait_for_slice(size, self.caller.principal.account)

    def _held_by(self, caller: Caller) -> Held:
        if self._held is None:
            self._held = Held(self.body_budget, caller, self.settings)
            self._undo.append(self._held.release)
        return self._held

    def count_poll(self) -> None:
        """Bounds the calls that ask about requests. They have a count of their own, so that waiting uses up no rate."""
        self._is_poll = True
        self.gateway.rates.count(self.caller, self.settings, apart="polls:")

    def _read_within_rate(self) -> bytes:
        caller, environ = self.caller, self.environ
        if not self._is_poll:
            is_small = 0 < int(environ.get("CONTENT_LENGTH") or 0) <= _SMALL_BODY_BYTES
            self.gateway.rates.check(caller, self.settings, is_large=not is_small or "HTTP_CONTENT_ENCODING" in environ)
            self._is_rated = True
        return self.read_body(caller, self.settings.limits.body_mb * MEGABYTE)

    def read_body(self, caller: Caller | None, most_bytes: float) -> bytes:
        """The body, expanded, once it is its turn to be parsed.

        `caller` is charged for the bytes. Without one, keep `most_bytes` small.
        """
        coding = read_coding(self.environ.get("HTTP_CONTENT_ENCODING", ""))
        data = self._receive(caller, most_bytes)
        self.gateway.body_pacer.wait_for_slice(
            int(most_bytes) if coding else len(data), caller.principal.account if caller else ""
        )
        if not coding:
            return data
        expanded = expand(data, coding, int(most_bytes))
        if len(expanded) > most_bytes:
            raise ApiError(
                413, f"The request expands to over {most_bytes / MEGABYTE:g} MB (limits.body_mb).", "too_large"
            )
        if caller:
            self._held_by(caller).grow(len(expanded) - len(data))
        self._body_bytes = len(expanded)
        return expanded

    def _receive(self, caller: Caller | None, most_bytes: float) -> bytes:
        declared = int(self.environ.get("CONTENT_LENGTH") or 0)
        received, size, seconds = io.BytesIO(), 0, self.settings.timeouts.client
        if caller and self._socket is not None:
            self._socket.account = caller.principal.account
        try:
            with gevent.Timeout(seconds, _TooSlow):
                while max(size, declared) <= most_bytes and (piece := self.environ["wsgi.input"].read(READ_BYTES)):
                    if caller:
                        self._held_by(caller).grow(len(piece))
                    if (size := size + received.write(piece)) == declared:
                        break
        except _TooSlow:
            message = f"The request body took over {seconds:g} s to arrive (timeouts.client)."
            raise ApiError(408, message, "slow_client") from None
        except (OSError, ValueError, ParseException):  # the last quotes the body, so it must not be logged
            raise ApiError(400, "The request body was cut short or is badly framed.", "invalid_body") from None
        if max(size, declared) > most_bytes:
            raise ApiError(413, f"The request is over {most_bytes / MEGABYTE:g} MB (limits.body_mb).", "too_large")
        if size < declared:
            raise ApiError(400, "The request body is shorter than its Content-Length.", "invalid_body")
        self._body_bytes = size
        return received.getvalue()

    def open(
        self, kind: Kind, body: Json, tag: str = "", uploads: tuple[Upload, ...] = (), chosen: Sequence[str] = ()
    ) -> Inference:
        """Start an inference that ends with this context, or as soon as the client hangs up."""
        self._names = names_in(body)
        inference = self.inference = self.gateway.open(
            self.id, self.caller, kind, body, tag, uploads, chosen, traced=self.traced
        )
        inference.client_request_id = self.client_request_id
        self._undo.append(lambda: inference.close(self._write_failure()))
        held = self._held_by(self.caller)
        held.grow(-self._object_bytes)  # the view drops its objects now
        held.grow_to_fit(inference.prepared.request, self._body_bytes)
        self.set_busy(True)
        if (client := self.environ.get("gunicorn.socket")) is not None:
            self._undo.append(HangUpWatch(client.fileno(), lambda: inference.abort(refusals.client_left())).stop)
        return inference

    def hang_up(self) -> None:
        """Breaks off a response whose body has no place for an error."""
        if (client := self.environ.get("gunicorn.socket")) is not None:
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def _write_failure(self) -> ApiError | None:
        if self._socket is None or self._socket.write_error is None:
            return None
        if not isinstance(self._socket.write_error, TimeoutError):
            return refusals.client_left()
        message = f"The client read nothing for {self.settings.timeouts.client:g} s (timeouts.client)."
        return ApiError(408, message, "slow_client")

    def count_refusal(self, error: ApiError) -> ApiError:
        """Counts a request that the queue never saw against its caller's rate. Returns the error to answer with."""
        if not self._is_rated or (self.inference is not None and self.inference.rate):
            return error
        return self.gateway.rates.count_refused(self.caller, self.settings, error)

    def note_error(self, error: ApiError) -> None:
        """Ends the request with an error. One that was refused before it had an inference is logged here."""
        if self.inference is not None:
            self.inference.abort(error)
        elif self.environ["REQUEST_METHOD"] == "POST" and self.is_traffic:
            caller = self._caller or self.gateway.identifier.presented(self.environ, self.settings)
            outcome = refused_outcome(self.id, caller, error, self._names, self.client_request_id)
            self.gateway.record(outcome)
            self.gateway.begin_trace(self.traced, None).end(outcome)

    def close(self) -> None:
        if self.inference is not None:
            self.gateway.rates.note(self.caller, self.inference.rate)
        while self._undo:
            self._undo.pop()()
        self.environ.pop(ENVIRON_KEY, None)
