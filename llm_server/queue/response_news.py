"""Wakes this front's readers of background responses when there are new events, on whichever front those run."""

import contextlib
from collections.abc import Iterator

import gevent
from gevent.event import Event

from llm_server.queue import redis_keys
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.news import Subscription
from llm_server.queue.responses import Ref, ResponseStore
from llm_server.runtime.loops import start_loop

POLL_SECONDS = 0.5
SECONDS_BETWEEN_LOOKS = 0.01  # so that a look serves many announcements


class ResponseNews:
    """It subscribes when the first reader comes."""

    def __init__(self, url: str, store: ResponseStore) -> None:
        self._store = store
        self._announced = Event()
        self._subscription = Subscription(url, redis_keys.RESPONSE_NEWS, self._announced)
        self._readers: dict[Event, Ref] = {}
        self._runs: dict[str, int] = {}  # as last seen
        self._is_started = False

    def readers_of(self, client: str) -> int:
        return sum(ref.client == client for ref in self._readers.values())

    @contextlib.contextmanager
    def watching(self, ref: Ref) -> Iterator[Event]:
        """The event is set whenever the response may have changed."""
        if not self._is_started:
            self._is_started = True
            self._subscription.start()
            start_loop(
                "Following responses", self._look, POLL_SECONDS, wake=self._announced, expected=(QueueUnavailable,)
            )
        self._readers[changed := Event()] = ref
        try:
            yield changed
        finally:
            del self._readers[changed]

    def _look(self) -> None:
        ids = list({ref.id for ref in self._readers.values()})
        before, self._runs = self._runs, dict(zip(ids, self._store.count_runs(ids), strict=True)) if ids else {}
        for changed, ref in self._readers.items():
            if self._runs.get(ref.id) != before.get(ref.id):
                changed.set()
        gevent.sleep(SECONDS_BETWEEN_LOOKS)
