"""Feeds a batch's lines to the queue, a few at a time, and their results to its journal."""

import functools
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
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
from llm_server.server.bodies import BodyBudget
from llm_server.server.responses import as_api_error
from llm_server.tasks.batches.journal import Journal, Verdict
from llm_server.tasks.batches.lines import LineRequest, engine_obstacle, is_in_doubt, obstacle_in
from llm_server.tasks.batches.plan import Plan, read_line
from llm_server.tasks.records import Batch
from llm_server.tasks.service import Tasks

MOST_WAITING = 64
MOST_BYTES = 16 * 2**20
SECONDS_BETWEEN_LOOKS = 1  # the model may gain slots meanwhile

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 8
MOST_UNSAVED_BYTES = 8 * 2**20
BYTES_PER_READ = 2**16  # a read goes through a thread, which costs as much as a short line does


class ReadAhead:
    """Bounds the lines that are in memory, and so in the queue. When each of them runs is for the scheduler."""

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

    def leave(self, size: int, _line: object) -> None:
        self._lines -= 1
        self._bytes -= size
        self._freed.set()


class ReadAheads:
    """A client's or a user's batches on one model share one, so more of them put no more in the queue."""

    def __init__(self, gateway: Gateway) -> None:
        self.budget = BodyBudget()  # for the stored conversations that lines go on from
        self._gateway = gateway
        self._in_use: weakref.WeakValueDictionary[tuple[str, str, str], ReadAhead] = weakref.WeakValueDictionary()

    def of(self, batch: Batch, model: str) -> ReadAhead:
        user = batch.caller["user"][0]  # not its owner, since a client without a key can be any number of those
        return self._in_use.setdefault((batch.client, user, model), ReadAhead(lambda: self._size(model)))

    def _size(self, model: str) -> int:
        """A line for every slot, and some more that wait, so that no slot idles."""
        catalog = self._gateway.catalog
        backends = catalog.listing(model) or catalog.backends.values()  # an alias, if it was planned in an outage
        own = [backend for backend in backends if backend.overflow is None] or backends
        slots = sum(backend.slots for backend in own if not backend.removed)
        return max(2, slots + min(2 * slots, MOST_WAITING))


@dataclass
class Model:
    """One of a batch's models. Those that load on demand in the same place run one after another, and load once."""

    name: str
    places: set[str]  # the devices and backends where it is loaded on demand
    ready_in: int
    rivals: list[Event] = field(default_factory=list)  # the `gives_way` of each that shares one of them
    gives_way: Event = field(default_factory=Event)  # it is done, or cannot be had
    failing_since: float | None = None  # when lines began to fail in a way that may be the engine's fault


def _models(gateway: Gateway, names: Iterable[str]) -> list[Model]:
    """What is loaded comes first."""
    devices, models = {backend.id: backend.own_devices for backend in gateway.settings.current.cluster}, []
    for name in names:
        backends = [backend for backend in gateway.catalog.listing(name) if backend.loads]
        places = {place for backend in backends for place in (backend.id, *devices.get(backend.id, ()))}
        waits = (load.ready_in if (load := backend.pending_load(name)) else 0 for backend in backends)
        models.append(Model(name, places, min(waits, default=0)))
    return sorted(models, key=lambda model: model.ready_in)


class Feeder:
    def __init__(
        self,
        tasks: Tasks,
        read_aheads: ReadAheads,
        batch: Batch,
        plan: Plan,
        journal: Journal,
        on_news: Callable[[], None],
    ) -> None:
        """`on_news` is called when the batch should be looked at before its next checkpoint is due."""
        self.may_go_on = Event()  # no line begins while this is clear
        self._tasks = tasks
        self._read_aheads = read_aheads
        self._batch = batch
        self._plan = plan
        self._journal = journal
        self._on_news = on_news
        self._obstacles: dict[int, ApiError] = {}  # by request, the latest last
        self._greenlets = Group()
        models = _models(tasks.gateway, plan.by_model)
        for place, model in enumerate(models):
            model.rivals = [other.gives_way for other in models if other.places & model.places]
            ahead = [other.gives_way for other in models[:place] if other.places & model.places]
            self._greenlets.spawn(self._feed, model, ahead).link(lambda _: on_news())

    @property
    def is_done(self) -> bool:
        return not self._greenlets

    @property
    def obstacle(self) -> ApiError | None:
        """What lines are waiting out."""
        return next(reversed(self._obstacles.values()), None)

    def stop(self) -> None:
        self._greenlets.kill()

    def _feed(self, model: Model, ahead: list[Event]) -> None:
        gevent.wait(ahead)
        read_ahead, running = self._read_aheads.of(self._batch, model.name), Group()
        for request, data in self._unanswered(model.name):
            self.may_go_on.wait()
            read_ahead.enter(size := len(data))
            line: gevent.Greenlet[..., Any] = self._greenlets.spawn(self._run, model, request, data)
            running.add(line)
            line.rawlink(functools.partial(read_ahead.leave, size))
            gevent.sleep(0)  # the client's other batches get room too
        running.join()
        model.gives_way.set()

    def _unanswered(self, model: str) -> Iterator[tuple[int, bytes]]:
        requests, size = [], 0
        for request in self._plan.by_model[model]:
            if not self._journal.has(request):
                requests.append(request)
                size += self._plan.sizes[request]
            if size >= BYTES_PER_READ:
                yield from zip(requests, self._read(requests), strict=True)
                requests, size = [], 0
        yield from zip(requests, self._read(requests), strict=True)

    def _read(self, requests: list[int]) -> list[bytes]:
        """Waits out a folder that cannot be read. The lines that are running go on meanwhile."""
        spans = [(self._plan.offsets[each], self._plan.sizes[each]) for each in requests]
        while spans:
            try:
                lines = self._tasks.folder.read(self._batch.input_path, spans)
                self._obstacles.pop(requests[0], None)
                return lines
            except OSError as error:
                self._obstacles[requests[0]] = self._tasks.fault(error)
                gevent.sleep(1)
        return []

    def _run(self, model: Model, request: int, data: bytes) -> None:
        pause, doubted_since = FIRST_PAUSE_SECONDS, None
        while True:
            line = LineRequest(self._tasks, self._batch, read_line(data, self._batch.endpoint))
            try:
                reply, usage = line.run(self._read_aheads.budget)
                model.failing_since = None
                self._journal.add(request, Verdict.ANSWERED, line.result(200, reply), usage, line.outcomes)
                break
            except QueueUnavailable as error:
                failure = refusals.queue_unavailable(error)
            except Exception as raised:
                failure = as_api_error(raised)
            obstacle = obstacle_in(failure)
            if not obstacle and is_in_doubt(failure) and self._may_be_the_engine(model, doubted_since):
                obstacle, doubted_since = engine_obstacle(failure), model.failing_since
            if not obstacle:
                result = line.result(failure.status, jsonio.dumps(failure.openai_body()))
                self._journal.add(request, Verdict.REFUSED, result, Usage(), line.outcomes)
                break
            self._wait_out(model, request, obstacle, pause)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
        self._obstacles.pop(request, None)
        if self._journal.unsaved_bytes > MOST_UNSAVED_BYTES:
            self.may_go_on.clear()
            self._on_news()

    def _may_be_the_engine(self, model: Model, doubted_since: float | None) -> bool:
        """It is the line's fault if another was answered since it last failed, or all have failed for too long."""
        if doubted_since not in (None, model.failing_since):
            return False
        model.failing_since = model.failing_since or time.monotonic()
        return time.monotonic() < model.failing_since + self._tasks.gateway.settings.current.timeouts.outage

    def _wait_out(self, model: Model, request: int, obstacle: ApiError, pause: float) -> None:
        self._obstacles.pop(request, None)
        self._obstacles[request] = obstacle
        if obstacle.code in ("cancelled", "revoked_key"):
            self._on_news()
        if obstacle.code in ("model_load_failed", "no_backend", "model_not_found"):  # so it goes to the back
            model.gives_way.set()
            gevent.wait(model.rivals)
        gevent.sleep(pause)
        self.may_go_on.wait()
