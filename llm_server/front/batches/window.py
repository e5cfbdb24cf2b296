"""Bounds how many lines are in the queue at once, so that a batch of any size takes little room there."""

import weakref
from collections.abc import Callable, Iterable

from gevent.event import Event
from gevent.lock import Semaphore

from llm_server.front.gateway import Gateway
from llm_server.records.batches import Batch

MOST_WAITING = 64
MOST_BYTES = 16 * 2**20
SECONDS_BETWEEN_LOOKS = 1  # the model may gain slots meanwhile


class Window:
    """Those who wait for room take turns."""

    def __init__(self, size: Callable[[], int]) -> None:
        self._size = size
        self._lines = 0
        self._bytes = 0
        self._turn = Semaphore()
        self._freed = Event()

    def enter(self, size: int) -> None:
        """Waits for room for a line of that many bytes."""
        with self._turn:
            while self._lines and (self._lines >= self._size() or self._bytes + size > MOST_BYTES):
                self._freed.clear()
                self._freed.wait(SECONDS_BETWEEN_LOOKS)
            self._lines += 1
            self._bytes += size

    def leave(self, size: int) -> None:
        self._lines -= 1
        self._bytes -= size
        self._freed.set()


class Windows:
    """A client's or a user's batches on one model share a window, so more of them win no more of the queue."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._in_use: weakref.WeakValueDictionary[tuple[str, str, str], Window] = weakref.WeakValueDictionary()

    def of(self, batch: Batch, model: str) -> Window:
        user = batch.caller["user"][0]  # not its owner, since a client without a key can be any number of those
        return self._in_use.setdefault((batch.client, user, model), Window(lambda: self._size(model)))

    def _size(self, model: str) -> int:
        """A line for every slot, and some more that wait, so that no slot idles."""
        catalog = self._gateway.catalog
        backends = catalog.listing(model) or catalog.backends.values()  # an alias, if it was planned in an outage
        own = [backend for backend in backends if backend.overflow is None] or backends
        slots = sum(backend.slots for backend in own if not backend.removed)
        return max(2, slots + min(2 * slots, MOST_WAITING))

    def side_by_side(self, models: Iterable[str]) -> list[list[str]]:
        """Groups of models that may run at the same time. Those that load on demand share one, and load once."""
        catalog = self._gateway.catalog
        loads = {model: [load for b in catalog.listing(model) if (load := b.pending_load(model))] for model in models}
        on_demand = [model for model, pending in loads.items() if pending]
        on_demand.sort(key=lambda model: min(load.ready_in for load in loads[model]))  # what is loaded goes first
        return [on_demand, *([model] for model, pending in loads.items() if not pending)]
