"""News for every front. It is stored in one short stream, and pub/sub only wakes its readers."""

import logging
import time
from collections.abc import Callable

import gevent
from gevent.event import Event
from redis import RedisError
from redis.exceptions import NoPermissionError

from llm_server.queue import redis_keys
from llm_server.queue.connection import QueueUnavailable, connect
from llm_server.queue.link import Link
from llm_server.queue.messages import Cancellation
from llm_server.runtime.loops import start_loop
from llm_server.settings.values import without_credentials

log = logging.getLogger(__name__)

RECONNECT_SECONDS = 1
SECONDS_AFTER_DENIAL = 300
QUIET_SECONDS = 30  # then it subscribes afresh, which follows a failover and finds a dead connection
TIMEOUT_SECONDS = 5

POLL_SECONDS = 1

Listener = Callable[[Cancellation, float], None]  # with the time of its announcement, on the monotonic clock


class Subscription:
    """Calls `wake` with each message on a channel, and with None once it has subscribed, having missed any before."""

    def __init__(self, url: str, channel: str, wake: Callable[[str | None], object]) -> None:
        self.is_listening = False
        self._redis = connect(url, TIMEOUT_SECONDS)
        self._where = without_credentials(url)
        self._channel = channel
        self._wake = wake
        self._has_been_denied = False

    def start(self) -> None:
        start_loop("Listening for news", self.listen, RECONNECT_SECONDS, expected=(RedisError, OSError))

    def listen(self) -> None:
        """Listens on one connection until it has been quiet for a while."""
        try:
            with self._redis.pubsub() as listener:
                listener.subscribe(self._channel)
                while message := listener.get_message(timeout=QUIET_SECONDS):
                    self.is_listening = True
                    self._wake(message["data"].decode(errors="replace") if message["type"] == "message" else None)
        except (RedisError, OSError) as error:
            self.is_listening = False
            if not isinstance(error, NoPermissionError):
                raise
            if not self._has_been_denied:
                log.info("Redis at %s does not let this user subscribe to %s; polling.", self._where, self._channel)
            self._has_been_denied = True
            gevent.sleep(SECONDS_AFTER_DENIAL)


class News:
    def __init__(self, url: str, link: Link, listener: Listener) -> None:
        self._link = link
        self._listener = listener
        self._announced = Event()
        self._subscription = Subscription(url, redis_keys.NEWS, lambda _: self._announced.set())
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
