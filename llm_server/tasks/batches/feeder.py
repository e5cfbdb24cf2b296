"""Feeds a batch's lines to the queue, a few at a time, and their results to its journal."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gevent
from gevent.event import Event
from gevent.lock import Semaphore
from gevent.pool import Group

from llm_server.gateway import refusals
from llm_server.gateway.core import Gateway
from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError
from llm_server.protocol.usage import Usage
from llm_server.queue.connection import QueueUnavailable
from llm_server.server.context import new_request_id
from llm_server.server.responses import as_api_error
from llm_server.tasks.batches.folder import Folder
from llm_server.tasks.batches.journal import Journal, Verdict
from llm_server.tasks.batches.lines import LineRequest, is_worth_waiting_out, result_of
from llm_server.tasks.batches.plan import Plan, read_line
from llm_server.tasks.batches.records import Batch

MOST_WAITING = 64
MOST_BYTES = 16 * 2**20
SECONDS_BETWEEN_LOOKS = 1  # the model may gain slots meanwhile

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 8
MOST_UNSAVED_BYTES = 8 * 2**20
READ_AHEAD_BYTES = 2**16  # a read goes through a thread, which costs as much as a short line does


class Window:
    """Those who wait for room take turns."""

    def __init__(self, size: Callable[[], int]) -> None:
        self._size = size
        self._lines = 0
        self._bytes = 0
        self._lock = Semaphore()
        self._freed = Event()

    def enter(self, size: int) -> None:
        """Waits for room for a line of that many bytes."""
        with self._lock:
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


class Feeder:
    def __init__(
        self, gateway: Gateway, folder: Folder, batch: Batch, plan: Plan, journal: Journal, on_news: Callable[[], None]
    ) -> None:
        """`on_news` is called when the batch should be looked at before its next checkpoint is due."""
        self.obstacle: ApiError | None = None  # what lines are waiting out
        self.may_go_on = Event()  # no line begins while this is clear
        self._gateway = gateway
        self._folder = folder
        self._batch = batch
        self._plan = plan
        self._journal = journal
        self._on_news = on_news
        self._greenlets = Group()

    @property
    def is_done(self) -> bool:
        return not self._greenlets

    def start(self, models: list[str], window_for: Callable[[str], Window]) -> None:
        """Runs the lines of these models, one model after another."""
        self._greenlets.spawn(self._feed, models, window_for).link(lambda _: self._on_news())

    def stop(self) -> None:
        self._greenlets.kill()

    def _feed(self, models: list[str], window_for: Callable[[str], Window]) -> None:
        for model in models:
            window, running = window_for(model), Group()
            for request, data in self._unanswered(model):
                self.may_go_on.wait()
                window.enter(size := len(data))
                line: gevent.Greenlet[..., Any] = self._greenlets.spawn(self._run, request, data)
                running.add(line)
                line.rawlink(functools.partial(_leave, window, size))
                gevent.sleep(0)  # lets the client's other batches at the window
            running.join()

    def _unanswered(self, model: str) -> Iterator[tuple[int, bytes]]:
        requests, size = [], 0
        for request in self._plan.by_model[model]:
            if not self._journal.has(request):
                requests.append(request)
                size += self._plan.sizes[request]
            if size >= READ_AHEAD_BYTES:
                yield from zip(requests, self._read(requests), strict=True)
                requests, size = [], 0
        yield from zip(requests, self._read(requests), strict=True)

    def _read(self, requests: list[int]) -> list[bytes]:
        """Waits out a folder that cannot be read. The lines that are running go on meanwhile."""
        spans = [(self._plan.offsets[each], self._plan.sizes[each]) for each in requests]
        while spans:
            try:
                return self._folder.read(self._batch.input_path, spans)
            except OSError as error:
                self.obstacle = ApiError(503, f"The batch's input cannot be read: {error.strerror}.")
                gevent.sleep(1)
        return []

    def _run(self, request: int, data: bytes) -> None:
        pause = FIRST_PAUSE_SECONDS
        while (obstacle := self._try(request, data)) is not None:
            self.obstacle = obstacle
            if obstacle.code in ("cancelled", "revoked_key"):
                self._on_news()
            gevent.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
            self.may_go_on.wait()
        if self._journal.unsaved_bytes > MOST_UNSAVED_BYTES:
            self.may_go_on.clear()
            self._on_news()

    def _try(self, request: int, data: bytes) -> ApiError | None:
        """Gives the line a result, or returns what it has to wait out."""
        gateway, batch, request_id = self._gateway, self._batch, new_request_id()
        line = read_line(data, batch.endpoint)
        try:
            caller = gateway.identifier.restore(batch.caller, gateway.settings.current)
            with contextlib.closing((attempt := LineRequest(gateway, batch, caller, request_id, line.body)).inference):
                self.obstacle = None
                line.body.clear()  # it may have long to wait
                reply, usage = attempt.reply()
        except QueueUnavailable as error:
            return refusals.queue_unavailable(error)
        except Exception as raised:
            if is_worth_waiting_out(failure := as_api_error(raised)):
                return failure
            result = result_of(line, request_id, failure.status, jsonio.dumps(failure.openai_body()))
            self._journal.add(request, Verdict.REFUSED, Usage(), result)
        else:
            self._journal.add(request, Verdict.ANSWERED, usage, result_of(line, request_id, 200, reply))
        return None


def _leave(window: Window, size: int, _: Any) -> None:
    window.leave(size)
