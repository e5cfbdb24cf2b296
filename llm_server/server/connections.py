"""A front's client connections: each as gunicorn and the views see it, and which to close when there are too many."""

import contextlib
import select
import socket
import time
from collections.abc import Callable
from typing import Any

import gevent
from gevent import monkey

from llm_server.runtime.pacing import READING_MICROSECONDS_PER_SLICE, Pacer

HEADROOM = 0.95
READ_BYTES = 2**16  # gunicorn would read a megabyte ahead on each connection, which no budget counts

UNSENT_BYTES = 2**16  # the kernel would take megabytes, and report no progress until a third of them had been read
SECONDS_BETWEEN_LOOKS = 0.1
_HUNG_UP = select.POLLHUP | select.POLLERR | getattr(select, "POLLRDHUP", 0)


class Connections:
    """A connection is busy from the moment its request is accepted until the reply ends. Any other may be closed."""

    def __init__(self, capacity: int) -> None:
        self.reading = Pacer(READING_MICROSECONDS_PER_SLICE)
        self._most = int(capacity * HEADROOM)
        self._open: set[Any] = set()
        self._idle: dict[Any, None] = {}  # longest idle first

    def __len__(self) -> int:
        return len(self._open)

    def opened(self, client: Any) -> None:
        if len(self._open) >= self._most and self._idle:
            self._shut(next(iter(self._idle)))
        self._open.add(client)
        self._idle[client] = None

    def closed(self, client: Any) -> None:
        self._open.discard(client)
        self._idle.pop(client, None)

    def mark_busy(self, client: Any) -> None:
        self._idle.pop(client, None)

    def mark_idle(self, client: Any) -> None:
        self._idle.pop(client, None)
        if client in self._open:
            self._idle[client] = None

    def close_idle(self, spare: set[Any]) -> None:
        for client in self._idle.keys() - spare:
            self._shut(client)

    def _shut(self, client: Any) -> None:
        self.closed(client)
        # Its own greenlet reads the end, and closes it. `client.shutdown` would raise there, and gunicorn log that.
        with contextlib.suppress(OSError, ValueError):
            twin = socket.socket(fileno=client.fileno())
            try:
                twin.shutdown(socket.SHUT_RDWR)
            finally:
                twin.detach()


class ClientSocket:
    """Its timeout bounds a pause in a write, not the whole write, and it remembers a write that failed."""

    __slots__ = ("_connections", "_read_at", "_socket", "account", "write_error")

    def __init__(self, opened: socket.socket, connections: Connections) -> None:
        self._socket = opened
        self._connections = connections
        self._read_at = 0.0
        self.account = ""  # that sends on it, once that is known
        self.write_error: OSError | None = None
        with contextlib.suppress(OSError):  # not TCP
            opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)

    def recv(self, size: int) -> bytes:
        """Waits for a slice, at the cost of the work since the last read. While bytes are there, nothing else would.

        That also holds for a refused body, which gunicorn reads to its end.
        """
        if self._read_at:
            self._connections.reading.wait_for_slice(int((time.monotonic() - self._read_at) * 1e6) + 1, self.account)
        data = self._socket.recv(min(size, READ_BYTES))
        self._read_at = time.monotonic() if len(data) >= min(size, READ_BYTES) else 0.0
        return data

    def forget_reads(self) -> None:
        """Call it when a request ends, since the time since its last read was not spent on reading."""
        self._read_at = 0.0

    def sendall(self, data: bytes) -> None:
        try:
            sent = self._socket.send(data if len(data) <= UNSENT_BYTES else memoryview(data)[:UNSENT_BYTES])
            while sent < len(data):
                sent += self._socket.send(memoryview(data)[sent : sent + UNSENT_BYTES])
        except OSError as error:
            self.write_error = error
            raise

    def mark_busy(self) -> None:
        """Keeps it from being closed to make room for another."""
        self._connections.mark_busy(self)

    def mark_idle(self) -> None:
        self._connections.mark_idle(self)


class HangUpWatch:
    """Calls `react` as soon as the peer closes the connection. Once stopped, it is in no cycle that would keep a body.

    A write would show that late, and a waiting request writes nothing. Unread bytes, such as a line break after the
    body or the next request, keep the socket readable, so from then on it is looked at on a timer.
    """

    def __init__(self, descriptor: int, react: Callable[[], None]) -> None:
        loop = gevent.get_hub().loop
        self._descriptor, self._react = descriptor, react
        self._readable, self._timer = loop.io(descriptor, 1), loop.timer(SECONDS_BETWEEN_LOOKS)
        self._readable.start(self._look)

    def _look(self) -> None:
        self._readable.stop()
        self._timer.stop()
        poller = monkey.get_original("select", "poll")()
        poller.register(self._descriptor, _HUNG_UP)
        if poller.poll(0):
            self._react()
        else:
            self._timer.start(self._look)

    def stop(self) -> None:
        for watcher in (self._readable, self._timer):
            watcher.stop()
            watcher.close()
