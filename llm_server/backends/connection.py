"""One HTTP/1.1 connection to an engine.

urllib3 opens it, TLS included, and httptools parses what comes back. Reading through http.client instead costs
over twice the CPU per request.
"""

import socket
import ssl
import time

import httptools

from llm_server.backends.ticks import TickedReads
from llm_server.protocol.errors import MalformedOutput

_READ_BYTES = 2**16
_MAX_BYTES_WITHOUT_BODY = 2**17
_BYTES_PER_SLICE = 2**18
_TRICKLE_BYTES = 2**13
_PROMPT_READS = 3  # the head, the role and the first token wait for no tick


class Connection:
    """Reads have no timeout of their own: the daemon watches each job's deadline, which saves a timer per token."""

    def __init__(self, opened: socket.socket, ticks: TickedReads) -> None:
        opened.settimeout(None)
        self._socket = opened
        self._descriptor = opened.fileno()
        self._ticks = ticks
        self._small_reads = 0  # in a row
        self._body: list[bytes] = []
        self.on_body = self._body.append  # the parser calls it for every token
        self._parser = httptools.HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(lenient_optional_cr_before_lf=True, lenient_data_after_close=True)
        self._bytes_without_body = 0
        self._bytes_this_slice = 0
        self._ends_by_closing = True
        self.status = 0  # until the reply's head has arrived
        self.media_type = ""
        self.is_complete = False
        self.is_reusable = False
        self.idle_since = 0.0

    def was_dropped(self) -> bool:
        """Whether the engine has closed this idle connection, or has sent something unasked. Does not block."""
        self._socket.settimeout(0)
        try:
            self._socket.recv(1)
        except OSError as error:
            return not isinstance(error, BlockingIOError | ssl.SSLWantReadError)
        finally:
            self._socket.settimeout(None)
        return True

    def send(self, request: bytes) -> None:
        self.status, self.is_complete, self._ends_by_closing, self._bytes_without_body = 0, False, True, 0
        self.media_type, self._small_reads = "", 0
        self._socket.sendall(request)

    def read(self) -> bytes:
        """Whatever has arrived of the body, or b"" at its end. Raises OSError if the connection breaks."""
        body = self._body
        while not body and not self.is_complete:
            if self._small_reads >= _PROMPT_READS:
                self._ticks.wait(self._descriptor)
            received = self._socket.recv(_READ_BYTES)
            if len(received) < _TRICKLE_BYTES:
                self._small_reads += 1
            else:
                self._small_reads = 0
                self._ticks.forget(self._descriptor)
            self._bytes_this_slice += len(received)
            if self._bytes_this_slice > _BYTES_PER_SLICE:  # a socket that is never empty would starve the other jobs
                self._bytes_this_slice = 0
                time.sleep(0.001)
            if not received:
                if not (self.status and self._ends_by_closing):
                    raise ConnectionResetError
                self.is_complete, self.is_reusable = True, False
            self._bytes_without_body += len(received)
            try:
                self._parser.feed_data(received)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade):
                raise MalformedOutput("the reply is not valid HTTP") from None
            if not body and self._bytes_without_body > _MAX_BYTES_WITHOUT_BODY:
                raise MalformedOutput("the reply's headers do not end")
        piece = b"".join(body)
        body.clear()
        self._bytes_without_body = 0
        return piece

    def close(self) -> None:
        self._ticks.forget(self._descriptor)
        self._socket.close()
        del self._parser  # it refers back to this object

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() in (b"content-length", b"transfer-encoding"):
            self._ends_by_closing = False
        elif name.lower() == b"content-type":
            self.media_type = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self.is_reusable = status, self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self.is_complete = bool(self.status)
        self._ticks.forget(self._descriptor)
