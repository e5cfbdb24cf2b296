"""Reads the streams that are under way together, at regular ticks.

Every read wakes the daemon, Redis and a front, and costs about the same for several tokens as for one. So the more
streams there are, the further apart the ticks. A token after a quiet spell is read at once.
"""

import selectors
from typing import Any

import gevent
from gevent import monkey

TICK_SECONDS_PER_STREAM = 0.001
LONGEST_TICK_SECONDS = 0.05  # text that grows 20 times a second still looks smooth


class TickedReads:
    """Keeps its sockets out of the event loop, in a selector of its own."""

    def __init__(self) -> None:
        self._readers: dict[int, Any] = {}  # by descriptor: the greenlet that is waiting, if one is
        self._selector: Any = None
        self._hub: Any = None
        self._timer: Any = None
        self._any_readable: Any = None

    def wait(self, descriptor: int) -> None:
        """Returns at a tick at which the socket is readable. `forget` the socket before it is closed."""
        if descriptor not in self._readers:
            if not self._readers:
                self._open()
            self._selector.register(descriptor, selectors.EVENT_READ)
        self._readers[descriptor] = gevent.getcurrent()
        try:
            self._hub.switch()
        finally:
            self._readers[descriptor] = None

    def forget(self, descriptor: int) -> None:
        if descriptor in self._readers:
            del self._readers[descriptor]
            self._selector.unregister(descriptor)
            if not self._readers:
                self._close()

    def _open(self) -> None:
        self._selector, self._hub = monkey.get_original("selectors", "DefaultSelector")(), gevent.get_hub()
        self._any_readable = self._hub.loop.io(self._selector.fileno(), 1)
        self._any_readable.start(self._tick)

    def _close(self) -> None:
        self._stop_watching()
        self._any_readable.close()
        self._selector.close()

    def _stop_watching(self) -> None:
        self._any_readable.stop()
        if self._timer is not None:
            self._timer.close()
            self._timer = None

    def _tick(self) -> None:
        self._stop_watching()
        if not (readable := self._selector.select(0)):
            self._any_readable.start(self._tick)
            return
        self._timer = self._hub.loop.timer(min(len(self._readers) * TICK_SECONDS_PER_STREAM, LONGEST_TICK_SECONDS))
        self._timer.start(self._tick)
        for key, _ in readable:
            if (reader := self._readers.get(key.fd)) is not None:
                reader.switch()
