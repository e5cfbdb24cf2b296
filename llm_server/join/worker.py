"""The worker's side of joining: it dials a front, and passes that front's requests to its one engine."""

import contextlib
import logging
import os
import random
import re
import socket
import ssl
from typing import Any, NoReturn
from urllib.parse import unquote

import gevent
from gevent.event import Event
from requests.utils import DEFAULT_CA_BUNDLE_PATH
from websockets.exceptions import ConnectionClosed, InvalidProxy, InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from llm_server.backends.reading import dig
from llm_server.backends.transport import BackendBroke, BackendUnreachable, Transport
from llm_server.join.hello import HEADER, ROUTE, Hello
from llm_server.join.tunnel import (
    MOST_MESSAGE_BYTES,
    PING_SECONDS,
    SILENCE_SECONDS,
    SLICE_BYTES,
    BrokenTunnel,
    Frame,
    Stream,
    Tunnel,
)
from llm_server.protocol import jsonio
from llm_server.protocol.errors import MalformedOutput
from llm_server.protocol.trace_context import OUTGOING_TRACE, trace_headers
from llm_server.settings.model import Backend
from llm_server.settings.values import is_loopback

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.25, 4
SECONDS_TO_HAND_OVER = 2
MOST_REQUEST_BYTES = 2**30
_PASSING_STATUSES = (408, 409, 429)


class Refused(Exception):
    """Dialling again would not help."""


class Engine(Transport):
    """Its address and its key stay on this machine. A front chooses only a path under that address."""

    def answer(self, stream: Stream) -> None:
        is_whole = False
        try:
            self._forward(stream, *_read_request(stream))
            is_whole = True
        except BackendUnreachable as error:
            stream.write_head([None, str(error)], b"")
        except (BackendBroke, MalformedOutput, OSError):
            pass  # the front sees the stream break, as it would have seen the connection break
        finally:
            stream.finish(is_whole)

    def _forward(self, stream: Stream, method: str, path: str, media_type: str, data: bytes, reuse: bool) -> None:
        reply, piece = self._begin(method, self.target(path), media_type, data, reuse)
        try:
            stream.write_head([reply.status, reply.media_type], piece)
            while piece and (piece := reply.read()):
                stream.write(piece)
        finally:
            self._end(reply, reuse)


def _read_request(stream: Stream) -> tuple[str, str, str, bytes, bool]:
    head, start = stream.read_head()
    match head:
        case ["GET" | "POST" as method, str(path), str(media_type), int(size), bool(reuse), dict(traced)] if (
            re.fullmatch(r"/(?!/)[!-~]*", path)
            and ".." not in re.split(r"[/\\;]", unquote(path.partition("?")[0]))
            and re.fullmatch("[ -~]*", media_type)
            and size <= MOST_REQUEST_BYTES
        ):
            OUTGOING_TRACE.set(trace_headers(traced.get("traceparent"), traced.get("tracestate")))
            body = bytearray(start)
            while len(body) < size and (more := stream.read()):
                body += more
            return method, path, media_type, bytes(body), reuse
    raise BackendUnreachable("the worker refuses this request")


class Worker:
    def __init__(self, url: str, token: str, hello: Hello, engine: Backend) -> None:
        self._url = url
        self._headers = {"Authorization": f"Bearer {token}", HEADER: hello.model_dump_json(exclude_none=True)}
        self._engine = Engine(engine)
        self._tunnels: dict[Tunnel, gevent.Greenlet[..., Any]] = {}  # two while it moves to another front
        self._has_joined = False

    def stay_joined(self) -> NoReturn:
        """Dials, and dials again whenever it must. Raises Refused."""
        seconds, last_problem = FIRST_RETRY_SECONDS, ""
        while True:
            try:
                self._join().wait()
                seconds, last_problem = FIRST_RETRY_SECONDS, ""
            except (OSError, WebSocketException) as error:
                if (problem := self._explain(error)) != last_problem:
                    log.warning("Cannot join %s; trying again. %s", self._url, problem)
                seconds, last_problem = min(2 * seconds, LONGEST_RETRY_SECONDS), problem
            gevent.sleep(random.uniform(0.5, 1) * seconds)

    def leave(self, seconds: float, hurry: Event) -> None:
        """Lets the replies finish for that long, or until `hurry` is set. The proxy continues the rest elsewhere."""
        for tunnel in self._tunnels:
            tunnel.send(Frame.LEAVE)
        closing = gevent.spawn(gevent.joinall, list(self._tunnels.values()))
        either: list[Any] = [closing, hurry]
        gevent.wait(either, seconds, count=1)
        for tunnel in self._tunnels:
            tunnel.send(Frame.HAND_OVER)
        closing.join(SECONDS_TO_HAND_OVER)

    def _join(self) -> Event:
        """Returns an event that is set once it is time to dial again."""
        closing, is_due = contextlib.ExitStack(), Event()
        connection = closing.enter_context(self._dial())
        self._has_joined = True

        def hear(kind: Frame, data: bytes) -> None:
            if kind is Frame.NOTICE:
                log.info("%s", data.decode(errors="replace"))
            elif kind is Frame.MOVE:
                is_due.set()

        def carry() -> None:
            with closing:
                try:
                    _carry(connection, tunnel)
                finally:
                    del self._tunnels[tunnel]
                    is_due.set()

        tunnel = Tunnel(hear, self._answer)
        self._tunnels[tunnel] = gevent.spawn(carry)
        return is_due

    def _dial(self) -> ClientConnection:
        authorities = os.environ.get("REQUESTS_CA_BUNDLE") or DEFAULT_CA_BUNDLE_PATH
        return connect(
            "ws" + self._url.removeprefix("http") + ROUTE,
            ssl=ssl.create_default_context(cafile=authorities) if self._url.startswith("https") else None,
            proxy=None if is_loopback(self._url) else True,
            additional_headers=self._headers,
            user_agent_header="llm-server",
            compression=None,
            ping_interval=PING_SECONDS,
            ping_timeout=SILENCE_SECONDS,
            close_timeout=1,
            max_size=MOST_MESSAGE_BYTES,
        )

    def _answer(self, stream: Stream) -> None:
        answering = gevent.spawn(self._engine.answer, stream)
        stream.on_end = lambda: answering.kill(block=False)

    def _explain(self, error: Exception) -> str:
        """Raises Refused for a mistake. Once it has joined, only the proxy's own refusal is taken for one."""
        if isinstance(error, InvalidStatus):
            status, body = error.response.status_code, jsonio.object_or_none(bytes(error.response.body))
            own_words = dig(body, "error", "message")
            problem = str(own_words or f"It answered {status}.")
            if status < 500 and status not in _PASSING_STATUSES and (own_words or not self._has_joined):
                advice = " Check the URL, and that any reverse proxy passes websockets on."
                raise Refused(problem + ("" if status in (401, 403) and own_words else advice))
            return problem
        if isinstance(error, InvalidProxy):  # its text would quote a password
            raise Refused("HTTPS_PROXY is not a URL such as http://proxy.example.edu:3128.")
        if isinstance(error, ssl.SSLCertVerificationError) and not self._has_joined:
            raise Refused(f"TLS failed ({error.verify_message}); set REQUESTS_CA_BUNDLE for a private authority.")
        return getattr(error, "strerror", None) or str(error)


def _carry(connection: ClientConnection, tunnel: Tunnel) -> None:
    """Until the connection closes or falls silent. Then it hangs up on the engine for each of its requests."""

    def write() -> None:
        with contextlib.suppress(ConnectionClosed):
            tunnel.write_until_closed(connection.send)

    try:
        connection.socket.settimeout(SILENCE_SECONDS)  # a write that is stuck would hold up the ping too
        # Otherwise tokens would wait in the kernel behind a large reply.
        connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, SLICE_BYTES)
        gevent.spawn(write)
        while True:
            tunnel.receive(connection.recv(decode=False))
    except (ConnectionClosed, BrokenTunnel, OSError):
        log.info("The connection to the proxy has closed")
    finally:
        tunnel.close()
