"""Serves the commonest form of HTTP request with far less CPU than gunicorn's general code.

That form is an HTTP/1.1 GET or POST whose head arrives in one piece, with plain ASCII headers, each once, and a
Content-Length for any body. Nothing is taken off the socket until that is known, so gunicorn can have any other.
"""

import functools
import re
import socket
import sys
import time
from collections.abc import Callable, Iterable
from email.utils import formatdate
from typing import Any

from llm_server.front.auth.caller import Environ

WsgiApp = Callable[[Environ, Any], Iterable[bytes]]

_PEEK_BYTES = 8192
_HEAD = re.compile(
    rb"(GET|POST) (/[\w/.-]{0,200})(?:\?([\w=&.,-]{0,200}))? HTTP/1\.1\r\n((?:[A-Za-z0-9-]+:[ -~]*\r\n){1,64})\r\n"
)
_UNCOMMON = frozenset({"HTTP_TRANSFER_ENCODING", "HTTP_EXPECT", "HTTP_UPGRADE"})


class Body:
    def __init__(self, client: Any, arrived: bytes, length: int) -> None:
        self._client = client
        self._arrived = arrived
        self._unread = length - len(arrived)

    def read(self, size: int = 2**16) -> bytes:
        if self._arrived:
            piece, self._arrived = self._arrived[:size], self._arrived[size:]
            return piece
        piece = self._client.recv(min(size, self._unread)) if self._unread else b""
        self._unread -= len(piece)
        return piece

    def discard_rest(self, seconds: float) -> bool:
        """Returns whether the connection is at the start of its next request."""
        deadline = time.monotonic() + seconds
        while self._unread and time.monotonic() < deadline and self.read():
            pass
        return not self._unread


def connection_environ(client: Any, peer: Any, local: Any) -> Environ:
    return {
        "SCRIPT_NAME": "",
        "SERVER_PROTOCOL": "HTTP/1.1",
        "SERVER_NAME": local[0],
        "SERVER_PORT": str(local[1]),
        "REMOTE_ADDR": peer[0],
        "wsgi.version": (1, 0),
        "wsgi.url_scheme": "http",
        "wsgi.errors": sys.stderr,
        "wsgi.multithread": True,
        "wsgi.multiprocess": True,
        "wsgi.run_once": False,
        "gunicorn.socket": client,
    }


def read_request(client: Any, base: Environ) -> Environ | None:
    """Waits for the next request. None if it is not of the common form, or if the client has closed."""
    waiting = client.recv(_PEEK_BYTES, socket.MSG_PEEK)
    if (head := _HEAD.match(waiting)) is None:
        return None
    lines = [line.partition(":") for line in head[4].decode().splitlines()]
    environ: Environ = {_environ_key(name): value.strip() for name, _, value in lines}
    length = environ.get("CONTENT_LENGTH", "0")
    if (
        len(environ) < len(lines)
        or not _UNCOMMON.isdisjoint(environ)
        or "HTTP_HOST" not in environ
        or environ.get("HTTP_CONNECTION", "keep-alive").lower() != "keep-alive"
        or not (length.isdigit() and len(length) < 16)
    ):
        return None
    taken = client.recv(min(len(waiting), head.end() + int(length)))
    environ |= base
    environ["REQUEST_METHOD"], environ["PATH_INFO"] = head[1].decode(), head[2].decode()
    environ["QUERY_STRING"] = (head[3] or b"").decode()
    environ["wsgi.input"] = Body(client, taken[head.end() :], int(length))
    return environ


def respond(client: Any, app: WsgiApp, environ: Environ, is_last: Callable[[], bool]) -> None:
    """The head leaves in one write with the first piece of the body."""
    unsent, is_chunked = b"", False

    def start_response(status: str, headers: list[tuple[str, str]], exc_info: Any = None) -> None:
        nonlocal unsent, is_chunked
        # Werkzeug has refused any header with a line break in it.
        fields = "".join([f"{name}: {value}\r\n" for name, value in headers])
        is_chunked = "\nContent-Length: " not in f"\n{fields}" and not status.startswith(("204", "304"))
        fields += "Transfer-Encoding: chunked\r\n" * is_chunked + "Connection: close\r\n" * is_last()
        unsent = f"HTTP/1.1 {status}\r\nDate: {_http_date(int(time.time()))}\r\n{fields}\r\n".encode("latin-1")

    pieces = app(environ, start_response)
    try:
        for piece in pieces:
            if piece:
                data = b"%b%x\r\n%b\r\n" % (unsent, len(piece), piece) if is_chunked else unsent + piece
                unsent = b""
                if (sent := client.send(data)) < len(data):
                    client.sendall(memoryview(data)[sent:])
        if ending := unsent + b"0\r\n\r\n" * is_chunked:
            client.sendall(ending)
    finally:
        if close := getattr(pieces, "close", None):
            close()


@functools.lru_cache(maxsize=256)
def _environ_key(header: str) -> str:
    name = header.upper().replace("-", "_")
    return name if name in ("CONTENT_LENGTH", "CONTENT_TYPE") else f"HTTP_{name}"


@functools.lru_cache(maxsize=1)
def _http_date(second: int) -> str:
    return formatdate(second, usegmt=True)
