"""One websocket on gunicorn's socket. wsproto does the framing; this bounds what a peer can make the front hold."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import gevent
import h11
from flask import Response, request
from gevent.event import Event
from gevent.lock import Semaphore
from wsproto import ConnectionType, WSConnection, events
from wsproto.connection import ConnectionState
from wsproto.frame_protocol import CloseReason
from wsproto.utilities import ProtocolError

from llm_server.gateway import refusals
from llm_server.protocol.errors import ApiError
from llm_server.settings.model import Timeouts

MAX_UNREAD_MESSAGES = 8
SECONDS_TO_SAY_GOODBYE = 1
_READ_BYTES = 2**16
_EVENTS_PER_SLICE = 100  # one read may hold ten thousand


class Allowance(Protocol):
    def take(self, more: int, message_size: int) -> None:
        """Account for bytes as they arrive, or raise ApiError."""


class Detached(Response):
    """What a view returns once its websocket has ended: gunicorn must drop the connection and write nothing."""

    def __call__(self, environ: Any, start_response: Any) -> Iterable[bytes]:
        raise StopIteration


class WebSocket:
    """A greenlet of its own reads and pings, so that a close is seen at once, whatever the view is waiting for."""

    def __init__(
        self, allowance: Allowance, timeouts: Timeouts, on_message: Callable[[bytes], None] | None = None
    ) -> None:
        """Accepts the current request's upgrade, with no compression: a small frame could inflate without bound.

        `on_message` takes each message as it comes, in place of `receive`. It must not block.
        """
        self.end: ApiError | None = None  # why no more messages will come
        self.on_end: Callable[[ApiError], None] = lambda _: None
        self._socket = request.environ["gunicorn.socket"]
        self._socket.settimeout(timeouts.client)
        self._on_message = on_message or self._keep
        self._allowance = allowance
        self._timeouts = timeouts
        self._partial = bytearray()
        self._unread: deque[bytes] = deque()
        self._changed = Event()
        self._writing = Semaphore()
        self._close_code: int = CloseReason.NORMAL_CLOSURE
        self._protocol = _read_handshake()
        self._send(events.AcceptConnection())
        self._reader = gevent.spawn(self._read_until_closed)

    def receive(self, seconds: float) -> bytes | None:
        if not self._unread and not self.end:
            self._changed.clear()
            self._changed.wait(seconds)
        return self._unread.popleft() if self._unread else None

    def send(self, data: str | bytes) -> None:
        """A failure sets `end`."""
        self._send(events.TextMessage(data) if isinstance(data, str) else events.BytesMessage(data))

    def close(self, code: int | None = None) -> None:
        try:
            self._finish(refusals.client_left())
            self._send(events.CloseConnection(code or self._close_code))
            # Hanging up on unread bytes would reset the connection, and the peer would lose the last frames.
            self._reader.join(SECONDS_TO_SAY_GOODBYE)
        finally:
            self._reader.kill()

    def _send(self, event: events.Event) -> None:
        with self._writing, contextlib.suppress(ProtocolError):  # which means that it has closed
            try:
                self._socket.sendall(self._protocol.send(event))
            except OSError:
                self._protocol.receive_data(None)  # half a frame may have gone out, so nothing can follow it
                self._finish(refusals.client_left())

    def _finish(self, reason: ApiError, close_code: int = CloseReason.NORMAL_CLOSURE) -> None:
        if self.end is None:
            self.end, self._close_code = reason, close_code
            self._unread.clear()
            self._partial.clear()
            self._changed.set()
            self.on_end(reason)

    def _read_until_closed(self) -> None:
        try:
            while (data := self._read_or_ping()) and self._protocol.state is not ConnectionState.CLOSED:
                self._protocol.receive_data(data)
                for count, event in enumerate(self._protocol.events(), 1):
                    if count % _EVENTS_PER_SLICE == 0:
                        gevent.sleep(0.001)
                    if isinstance(event, events.CloseConnection):  # the peer's, or wsproto's for a broken frame
                        self._finish(refusals.client_left())
                        self._send(event.response())
                        return
                    if isinstance(event, events.Ping):
                        self._send(event.response())
                    elif isinstance(event, events.Message) and not self.end:
                        self._collect(event)
                gevent.sleep(0)  # a peer that never pauses must not keep the process to itself
        except (OSError, ProtocolError):
            pass
        finally:
            self._finish(refusals.client_left())

    def _read_or_ping(self) -> bytes:
        interval, patience = self._timeouts.keep_alive, self._timeouts.client
        for _ in range(1 + math.ceil(patience / interval)):
            with contextlib.suppress(TimeoutError), gevent.Timeout(interval, TimeoutError):
                data: bytes = self._socket.recv(_READ_BYTES)
                return data
            self._send(events.Ping())
        message = f"The client answered no ping for {patience:g} s (timeouts.client)."
        self._finish(ApiError(408, message, "slow_client"), CloseReason.POLICY_VIOLATION)
        return b""

    def _collect(self, part: events.Message[Any]) -> None:
        data = part.data.encode() if isinstance(part.data, str) else part.data
        try:
            if len(self._unread) >= MAX_UNREAD_MESSAGES:
                message = f"Over {MAX_UNREAD_MESSAGES} requests are waiting on this socket. Send each after stream_end."
                raise ApiError(429, message, "queue_limit_exceeded")
            self._allowance.take(len(data), len(self._partial) + len(data))
        except ApiError as error:
            self._finish(error, CloseReason.MESSAGE_TOO_BIG if error.status == 413 else CloseReason.POLICY_VIOLATION)
            return
        self._partial += data
        if part.message_finished:
            whole = bytes(self._partial)
            self._partial.clear()
            self._on_message(whole)

    def _keep(self, message: bytes) -> None:
        self._unread.append(message)
        self._changed.set()


def _read_handshake() -> WSConnection:
    protocol = WSConnection(ConnectionType.SERVER)
    needed = ("Connection", "Upgrade", "Sec-WebSocket-Key", "Sec-WebSocket-Version")
    headers = [(name.encode(), request.headers[name].encode()) for name in needed if name in request.headers]
    try:
        protocol.initiate_upgrade_connection([(b"Host", b"llm-server"), *headers], "/")
        if request.method == "GET" and next(protocol.events(), None):
            return protocol
    except (ProtocolError, h11.ProtocolError, ValueError):
        pass
    raise ApiError(400, "This route takes a websocket handshake, of version 13.", "invalid_request")
