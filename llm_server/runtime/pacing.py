"""Spreads a burst of work over time, so that streams and the lease are served in between."""

import time
from collections import deque
from typing import Any
from weakref import WeakValueDictionary

import gevent
from gevent.event import Event
from gevent.lock import BoundedSemaphore

REQUESTS_PER_SLICE = 64
BYTES_PER_SLICE = 2**19  # of JSON; as token ids, that takes some 20 ms to parse, check and encode
READING_MICROSECONDS_PER_SLICE = 5000
HUGE_BYTES = 4 * 2**20  # each step of the work on such a body gets a slice of its own
SECONDS_BETWEEN_SLICES = 0.001
REST_PER_SECOND = 0.05  # of a long slice. What has piled up behind it needs several passes of the loop to get out


class Pacer:
    """Lets `per_slice` worth of work begin in each slice. What is left over waits, and its clients alternate."""

    def __init__(self, per_slice: int) -> None:
        self._per_slice = per_slice
        self._begun = 0
        self._lines: dict[str, deque[tuple[int, Event]]] = {}
        self._next_slice: Any = None  # a timer, made after the fork

    def wait_for_slice(self, cost: int = 1, client: str = "") -> None:
        """The work must follow at once, without waiting for anything else."""
        if not self._lines and self._begun + cost <= self._per_slice:
            if not self._begun:
                self._next_slice = self._next_slice or gevent.get_hub().loop.timer(0)
                self._next_slice.start(self._begin_slice)
            self._begun += cost
            return
        if not self._lines:
            gevent.spawn(self._release)
        self._lines.setdefault(client, deque()).append((cost, released := Event()))
        released.wait()

    def _begin_slice(self) -> None:
        self._next_slice.stop()
        self._begun = 0

    def _release(self) -> None:
        while self._lines:
            began = time.monotonic()
            gevent.sleep(0)  # those just released do their work first, so that the pause is free time
            gevent.sleep(max(SECONDS_BETWEEN_SLICES, REST_PER_SECOND * (time.monotonic() - began)))
            left = self._per_slice
            while self._lines:
                client = next(iter(self._lines))
                if self._lines[client][0][0] > left < self._per_slice:
                    break  # it has the next slice to itself
                line = self._lines.pop(client)
                cost, released = line.popleft()
                if line:
                    self._lines[client] = line
                left -= cost
                released.set()


class Limiter:
    """Bounds how many calls are open under each name. A name takes no memory while it has none."""

    def __init__(self) -> None:
        self._places: WeakValueDictionary[tuple[str, int], BoundedSemaphore] = WeakValueDictionary()

    def place(self, name: str, most: int) -> BoundedSemaphore:
        """Use it in a `with` statement, which waits for a place."""
        return self._places.setdefault((name, most), BoundedSemaphore(most))
