"""HTTP to one engine, over a pool of kept-alive connections."""

import copy
import os
import ssl
import time
from collections import deque
from collections.abc import Callable, Generator, Mapping
from typing import Protocol, Self
from urllib.parse import urlsplit

import requests
import urllib3
from requests.structures import CaseInsensitiveDict
from requests.utils import DEFAULT_CA_BUNDLE_PATH
from urllib3.connection import HTTPConnection, HTTPSConnection

from llm_server.backends.connection import Connection
from llm_server.backends.forms import Form
from llm_server.backends.model_names import ModelNames
from llm_server.backends.ticks import TickedReads
from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError, MalformedOutput, backend_error
from llm_server.protocol.jsonio import Json
from llm_server.protocol.trace_context import OUTGOING_TRACE
from llm_server.settings.model import Backend

CONNECT_SECONDS = 5
IDLE_SECONDS = 4  # most engines close an idle connection after 5
MAX_REPLY_BYTES = 256 * 2**20
MAX_ERROR_BYTES = 2**16


class BackendUnreachable(Exception):
    """No connection could be made, so the engine never saw the request."""


class BackendBroke(Exception):
    """The connection failed after the request was sent."""


class Reply(Protocol):
    """An answer whose head has arrived."""

    status: int
    media_type: str

    def read(self) -> bytes:
        """Whatever has arrived of the body, or b"" at its end. Raises OSError if the connection breaks."""

    def close(self) -> None: ...


class Transport:
    """A caller's deadline arrives as a TimeoutError thrown into a read, and is passed on as it is."""

    def __init__(
        self, config: Backend, ticks: TickedReads | None = None, before_sending: Callable[[], None] = lambda: None
    ) -> None:
        """A daemon gives all its transports the same `ticks`. `before_sending` may hold back a connected request."""
        prepared = requests.Request("GET", config.backend_url).prepare()  # turns userinfo into Basic auth
        self._url = urlsplit(config.public_url)
        self.names = ModelNames(config.models)
        self._query = urlsplit(config.backend_url).query
        self.has_v1 = True  # whether OpenAI's routes are under /v1; the adapter finds that out
        headers = {
            "Host": self._url.netloc,
            "User-Agent": "llm-server",
            "Accept-Encoding": "identity",
            "Authorization": f"Bearer {config.api_key}" if config.api_key else prepared.headers.get("Authorization"),
        }
        self._api_key = config.api_key
        self._set_headers(headers, config.headers)
        self._idle: deque[Connection] = deque()
        self._ticks = ticks or TickedReads()
        self._before_sending = before_sending
        self._tls: ssl.SSLContext | None = None

    def _set_headers(self, *layers: Mapping[str, object]) -> None:
        """A later layer wins, and a value that is no text takes a header out."""
        merged = CaseInsensitiveDict([header for layer in layers for header in layer.items()])
        self._headers = {name: value for name, value in merged.items() if isinstance(value, str)}
        self._head = "".join(f"{name}: {value}\r\n" for name, value in self._headers.items())

    def with_anthropics_headers(self) -> Self:
        """Anthropic takes a bearer key for OpenAI's chats, but not for its own list of models."""
        other = copy.copy(self)
        own = {"x-api-key": self._api_key, "anthropic-version": "2023-06-01"}
        other._set_headers(own, self._headers, {"Authorization": None})
        return other

    def under(self, prefix: str) -> Self:
        """For the engine that a gateway has under a path."""
        other = copy.copy(self)
        other._url = self._url._replace(path=self._url.path + prefix)
        return other

    def target(self, path: str) -> str:
        """The path and query to ask for. Callers always spell OpenAI's routes with /v1."""
        path = self._url.path + (path if self.has_v1 else path.removeprefix("/v1"))
        return f"{path}{'&' if '?' in path else '?'}{self._query}" if self._query else path

    def stream(
        self,
        path: str,
        body: Json | Form | None,
        *,
        method: str = "POST",
        reuse: bool = True,
        most_bytes: float = MAX_REPLY_BYTES,
        on_media_type: Callable[[str], None] | None = None,
    ) -> Generator[bytes, None, None]:
        """A 2xx reply's bytes as they arrive. Closing the generator early hangs up."""
        if not isinstance(body, Form):
            body = Form(b"" if body is None else jsonio.dumps(self.names.outgoing(body)), "application/json")
        connection, piece = self._begin(method, self.target(path), body.content_type, body.data, reuse)
        try:
            if connection.status >= 300:
                while len(piece) < MAX_ERROR_BYTES and (more := connection.read()):
                    piece += more
                self._note_refusal(error := _error_in(connection.status, piece), connection)
                raise error
            if on_media_type:
                on_media_type(connection.media_type)
            size = 0
            while piece:
                size += len(piece)
                if size > most_bytes:
                    raise MalformedOutput(f"the reply is longer than {most_bytes / 2**20:g} MB")
                yield piece
                piece = connection.read()
        except TimeoutError:
            raise
        except OSError as cause:
            raise BackendBroke("the connection broke during the reply") from cause
        finally:
            self._end(connection, reuse)

    def _end(self, reply: Reply, reuse: bool) -> None:
        """Keeps the connection of a whole reply for the next request, or else hangs up."""
        if reuse and isinstance(reply, Connection) and reply.is_complete and reply.is_reusable:
            reply.idle_since = time.monotonic()
            self._idle.append(reply)
        else:
            reply.close()

    def _note_refusal(self, error: ApiError, reply: Reply) -> None:
        pass

    def read(self, path: str, body: Json | None = None, *, method: str = "GET") -> bytes:
        return b"".join(self.stream(path, body, method=method))

    def get(self, path: str) -> Json:
        return _as_object(self.read(path))

    def post(self, path: str, body: Json) -> Json:
        return _as_object(self.read(path, body, method="POST"))

    def _begin(self, method: str, target: str, media_type: str, data: bytes, reuse: bool) -> tuple[Reply, bytes]:
        """Sends the request, and waits for the start of the reply's body.

        It is never sent twice: a connection that then breaks looks the same whether it was stale or the request has
        crashed the engine, so only the front, which counts broken engines, may try again.
        """
        head = (
            f"{method} {target} HTTP/1.1\r\n{self._head}Content-Type: {media_type}\r\nContent-Length: {len(data)}\r\n"
        )
        if traced := OUTGOING_TRACE.get():
            head += "".join(f"{name}: {value}\r\n" for name, value in traced.items())
        request = head.encode() + (b"\r\n" if reuse else b"Connection: close\r\n\r\n") + data
        idle = self._idle
        while idle and time.monotonic() - idle[0].idle_since > IDLE_SECONDS:
            idle.popleft().close()
        while True:
            is_reused = bool(idle)
            connection = idle.pop() if is_reused else self._connect()
            try:
                self._before_sending()
                if not (is_reused and connection.was_dropped()):
                    connection.send(request)
                    return connection, connection.read()
            except BaseException as error:
                connection.close()
                if isinstance(error, TimeoutError) or not isinstance(error, OSError):
                    raise
                raise BackendBroke("the connection closed before the reply began") from error
            connection.close()

    def _connect(self) -> Connection:
        host, port = self._url.hostname or "", self._url.port
        try:
            if self._url.scheme == "https":
                self._tls = self._tls or ssl.create_default_context(
                    cafile=os.environ.get("REQUESTS_CA_BUNDLE") or DEFAULT_CA_BUNDLE_PATH
                )
                opener: HTTPConnection = HTTPSConnection(
                    host, port or 443, timeout=CONNECT_SECONDS, ssl_context=self._tls
                )
            else:
                opener = HTTPConnection(host, port or 80, timeout=CONNECT_SECONDS)
            opener.connect()
        except (ssl.SSLError, urllib3.util.ssl_match_hostname.CertificateError) as error:
            raise BackendUnreachable(f"TLS failed ({error}); {tls_advice(error)}") from error
        except (urllib3.exceptions.HTTPError, OSError) as error:
            reason = getattr(error.__cause__ or error, "strerror", None)
            raise BackendUnreachable(reason or "the connection timed out") from error
        return Connection(opener.sock, self._ticks)


def _as_object(data: bytes) -> Json:
    if (reply := jsonio.object_or_none(data)) is None:
        raise MalformedOutput("the reply is not a JSON object")
    return reply


def tls_advice(error: Exception) -> str:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return "set REQUESTS_CA_BUNDLE for a private authority"
    return "if it serves plain HTTP, write http:// in its backend_url"


def _error_in(status: int, data: bytes) -> ApiError:
    if status < 400:
        return ApiError(502, f"The backend answered {status}, a redirect; check its backend_url.", "backend_error")
    body = jsonio.object_or_none(data.strip(b"[] \r\n"))  # Gemini's is in a list
    return backend_error(status, body or {"message": data[:500].decode(errors="replace")})
