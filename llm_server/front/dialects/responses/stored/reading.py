"""Streams a background response's events to a reader, from any front and from any event on."""

import time
from collections.abc import Iterator

from llm_server.protocol import sse
from llm_server.queue.errors import QueueUnavailable
from llm_server.queue.response_news import ResponseNews
from llm_server.queue.responses import Ref, ResponseStore
from llm_server.settings.model import Timeouts

SECONDS_BETWEEN_TRIES = 0.25
_END_OF_EVENT = b"\n\n"


def read_events(store: ResponseStore, news: ResponseNews, ref: Ref, after: int, timeouts: Timeouts) -> Iterator[bytes]:
    """The events whose sequence numbers are above `after`. An event's number is its place in the log."""
    runs_read = events_read = 0
    last_read = last_sent = time.monotonic()
    with news.watching(ref) as changed:
        yield b": attached\n\n"  # sends the headers
        while True:
            changed.clear()
            try:
                state, runs = store.read_events(ref, runs_read)
                last_read, pause = time.monotonic(), timeouts.keep_alive / 2
            except QueueUnavailable:
                state, runs, pause = "running", [], SECONDS_BETWEEN_TRIES
                if time.monotonic() > last_read + timeouts.outage:
                    yield _error("queue_unavailable", "The queue's Redis is unavailable. Attach again shortly.")
                    return
            data = b"".join(runs)
            skipped, count = max(0, after + 1 - events_read), data.count(_END_OF_EVENT)
            runs_read, events_read = runs_read + len(runs), events_read + count
            if count > skipped:
                yield data.split(_END_OF_EVENT, skipped)[-1]
                last_sent = time.monotonic()
            if state == "gone":
                yield _error("not_found", "The response was deleted, or was lost when the queue's Redis restarted.")
            if state != "running" and not runs:
                return
            if not runs and not changed.wait(pause) and time.monotonic() >= last_sent + timeouts.keep_alive / 2:
                yield b": keep-alive\n\n"
                last_sent = time.monotonic()


def _error(code: str, message: str) -> bytes:
    """An error event. It is no part of the log, so it has no number to resume from."""
    error = {"code": code, "message": message, "param": None}
    return sse.named_event("error", {"type": "error", **error, "error": error})
