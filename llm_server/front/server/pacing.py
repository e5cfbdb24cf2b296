"""Spreads a burst of new requests over turns of the event loop."""

from collections import deque

import gevent
from gevent.event import Event

REQUESTS_PER_TURN = 64


class Pacer:
    """Thousands of requests in one turn would hold up every stream, and the renewal of the lease, for seconds."""

    def __init__(self) -> None:
        self._turn = 0.0
        self._started = 0
        self._line: deque[Event] = deque()

    def wait_for_turn(self) -> None:
        turn = gevent.get_hub().loop.now()
        self._started = self._started + 1 if turn == self._turn else 1
        self._turn = turn
        if self._line or self._started > REQUESTS_PER_TURN:
            if not self._line:
                gevent.spawn(self._release)
            self._line.append(released := Event())
            released.wait()

    def _release(self) -> None:
        while self._line:
            gevent.sleep(0.001)
            for _ in range(min(REQUESTS_PER_TURN, len(self._line))):
                self._line.popleft().set()
