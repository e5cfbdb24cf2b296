"""Feeds a batch's lines to the queue, and their results to its journal."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import gevent
from gevent.event import Event
from gevent.pool import Group

from llm_server.front import refusals
from llm_server.front.batches.folder import Folder
from llm_server.front.batches.journal import Journal, Verdict
from llm_server.front.batches.lines import LineRequest, is_worth_waiting_out, result_of
from llm_server.front.batches.plan import Plan, read_line
from llm_server.front.batches.window import Window
from llm_server.front.gateway import Gateway
from llm_server.front.http.context import new_request_id
from llm_server.front.http.responses import as_api_error
from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError
from llm_server.protocol.usage import Usage
from llm_server.queue.errors import QueueUnavailable
from llm_server.records.batches import Batch

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 8
MOST_UNSAVED_BYTES = 8 * 2**20
READ_AHEAD_BYTES = 2**16  # a read goes through a thread, which costs as much as a short line does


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
