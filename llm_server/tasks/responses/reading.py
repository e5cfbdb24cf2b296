"""Streams a background response's events to a reader, from any front and from any event on."""

import time
from collections.abc import Iterator

from llm_server.protocol import sse
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.response_news import ResponseNews
from llm_server.queue.responses import Ref, ResponseStore
from llm_server.settings.model import Timeouts

SECONDS_BETWEEN_TRIES = 0.25
_END_OF_EVENT = b"\n\n"


class _Cursor:
    """A place in a response's log. After a failover, Redis can lose the log's end, and a new holder write another."""

    def __init__(self, store: ResponseStore, ref: Ref) -> None:
        self._store = store
        self._ref = ref
        self._skipped = 0
        self._last: list[bytes] = []  # the last run that was read, which is read again to see that it still stands

    def advance(self) -> tuple[str, list[bytes]]:
        """The response's state, which may also be "rewritten", and its next runs of events."""
        state, runs = self._store.read_events(self._ref, self._skipped)
        if state == "gone" or (state == "running" and not runs):  # its holder may yet write the same again
            return state, []
        if runs[: len(self._last)] != self._last:
            return "rewritten", []
        while runs and not runs[-1]:  # an empty run would match any other
            runs.pop()
        new = runs[len(self._last) :]
        if new:
            self._skipped, self._last = self._skipped + len(runs) - 1, runs[-1:]
        return state, new


def read_events(store: ResponseStore, news: ResponseNews, ref: Ref, after: int, timeouts: Timeouts) -> Iterator[bytes]:
    """The events whose sequence numbers are above `after`. An event's number is its place in the log."""
    cursor, events_read = _Cursor(store, ref), 0
    last_read = last_sent = time.monotonic()
    with news.watching(ref) as changed:
        yield b": attached\n\n"  # sends the headers
        while True:
            changed.clear()
            try:
                state, runs = cursor.advance()
                last_read, pause = time.monotonic(), timeouts.keep_alive / 2
            except QueueUnavailable:
                state, runs, pause = "running", [], SECONDS_BETWEEN_TRIES
                if time.monotonic() > last_read + timeouts.outage:
                    yield _error("queue_unavailable", "The queue's Redis is unavailable. Attach again shortly.")
                    return
            data = b"".join(runs)
            skipped, count = max(0, after + 1 - events_read), data.count(_END_OF_EVENT)
            events_read += count
            if count > skipped:
                yield data.split(_END_OF_EVENT, skipped)[-1]
                last_sent = time.monotonic()
            if state == "gone":
                yield _error("not_found", "The response was deleted, or was lost when the queue's Redis restarted.")
            elif state == "rewritten":
                message = "The queue's Redis failed over and lost some events. Attach again, from the first event."
                yield _error("events_lost", message)
            if state != "running" and not runs:
                return
            if not runs and not changed.wait(pause) and time.monotonic() >= last_sent + timeouts.keep_alive / 2:
                yield b": keep-alive\n\n"
                last_sent = time.monotonic()


def _error(code: str, message: str) -> bytes:
    """An error event. It is no part of the log, so it has no number to resume from."""
    error = {"code": code, "message": message, "param": None}
    return sse.named_event("error", {"type": "error", **error, "error": error})
