"""News for every front. It is stored in one short stream, and announced over pub/sub."""

import time
from collections.abc import Callable

from gevent.event import Event

from llm_server.loops import start_loop
from llm_server.queue import redis_keys
from llm_server.queue.errors import QueueUnavailable
from llm_server.queue.link import Link
from llm_server.queue.messages import Cancellation
from llm_server.queue.subscription import Subscription

POLL_SECONDS = 1

Listener = Callable[[Cancellation, float], None]  # with the time of its announcement, on the monotonic clock


class News:
    def __init__(self, url: str, link: Link, listener: Listener) -> None:
        self._link = link
        self._listener = listener
        self._announced = Event()
        self._subscription = Subscription(url, redis_keys.NEWS, self._announced)
        self._last_id = b"0-0"
        self._read_as = ""

    def start(self) -> None:
        self._subscription.start()
        start_loop("Reading the news", self.read, POLL_SECONDS, wake=self._announced, expected=(QueueUnavailable,))

    def announce(self, item: Cancellation) -> None:
        """It is in force on this front when this returns. Raises QueueUnavailable."""
        began = time.monotonic()
        self._link.call("announce", item.encode())
        self._listener(item, began)

    def read(self) -> None:
        """Hands each new item to the listener, which may see one twice."""
        if self._read_as != self._link.process:  # Redis may have restarted, and numbers its entries afresh
            self._read_as, self._last_id = self._link.process, b"0-0"
        asked = time.monotonic()
        for entry_id, age_ms, data in self._link.call("read_news", self._last_id):
            self._last_id = entry_id
            self._listener(Cancellation.decode(data), asked - age_ms / 1000)
