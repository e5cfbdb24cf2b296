"""Time that passes only from one thing that is due to the next."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any


class Clock:
    def __init__(self) -> None:
        self.now = 1000.0  # as in Redis, 0 is long ago
        self._due: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._numbers = itertools.count()

    def at(self, moment: float, action: Callable[..., object], *arguments: Any) -> None:
        heapq.heappush(self._due, (max(moment, self.now), next(self._numbers), action, arguments))

    def run(self, until: float) -> None:
        while self._due and self._due[0][0] <= until:
            self.now, _, action, arguments = heapq.heappop(self._due)
            action(*arguments)
        self.now = until
