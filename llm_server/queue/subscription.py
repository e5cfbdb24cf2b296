"""Pub/sub, used only to wake a reader. A message can be lost, so what it announces is also stored, and polled for."""

import logging

import gevent
from gevent.event import Event
from redis import RedisError
from redis.exceptions import NoPermissionError

from llm_server.loops import start_loop
from llm_server.queue.connection import connect
from llm_server.settings.values import without_credentials

log = logging.getLogger(__name__)

RECONNECT_SECONDS = 1
SECONDS_AFTER_DENIAL = 300
QUIET_SECONDS = 30  # then it subscribes afresh, which follows a failover and finds a dead connection
TIMEOUT_SECONDS = 5


class Subscription:
    """Sets `wake` at each message on a channel, and whenever it has subscribed, since it may have missed some."""

    def __init__(self, url: str, channel: str, wake: Event) -> None:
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
                while listener.get_message(timeout=QUIET_SECONDS):
                    self._wake.set()
        except NoPermissionError:
            if not self._has_been_denied:
                log.info("Redis at %s does not let this user subscribe to %s; polling.", self._where, self._channel)
            self._has_been_denied = True
            gevent.sleep(SECONDS_AFTER_DENIAL)
