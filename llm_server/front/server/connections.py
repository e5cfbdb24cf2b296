"""Tracks a front's client connections, so that idle or dawdling ones never crowd out real requests."""

import contextlib
import socket
from typing import Any

HEADROOM = 0.95


class Connections:
    """A connection is busy from the moment its request is accepted until the reply ends. Any other may be closed."""

    def __init__(self, capacity: int) -> None:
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
