"""Everything that a process wants from the queue in one turn of the event loop leaves in one write."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from gevent.event import AsyncResult, Event
from redis.connection import AbstractConnection
from redis.exceptions import OutOfMemoryError, ResponseError

from llm_server.queue.connection import QueueOutOfMemory, QueueUnavailable, ScriptFailed, write
from llm_server.queue.scripts import Argument, script

log = logging.getLogger(__name__)

Call = tuple[str, Sequence[Argument]]  # a script's name and its ARGV


class Outbox:
    """Lives as long as its connection. Scripts run in the order in which they were sent."""

    def __init__(self, connection: AbstractConnection, gather: Callable[[], list[Call]]) -> None:
        self._connection = connection
        self._gather = gather  # batches that are built at the last moment, and go first
        self._waiting: list[tuple[Call, AsyncResult[Any] | None]] = []
        self._in_flight: list[tuple[Call, AsyncResult[Any] | None]] = []
        self._last_failures: dict[str, str] = {}  # by script, so that each is logged once
        self._ready = Event()
        self.wake = self._ready.set

    def send(self, name: str, *arguments: Argument) -> None:
        self._waiting.append(((name, arguments), None))
        self.wake()

    def call(self, name: str, *arguments: Argument) -> Any:
        result: AsyncResult[Any] = AsyncResult()
        self._waiting.append(((name, arguments), result))
        self.wake()
        return result.get()

    def run(self) -> NoReturn:
        while True:
            self._ready.wait()
            self._ready.clear()
            self._in_flight, self._waiting = [(call, None) for call in self._gather()] + self._waiting, []
            if self._in_flight:
                self._flush()

    def _flush(self) -> None:
        write(self._connection, [("EVALSHA", script(name).sha, 0, *argv) for (name, argv), _ in self._in_flight])
        for (name, _), result in self._in_flight:
            try:
                reply = self._connection.read_response()
            except OutOfMemoryError:
                if result is not None:
                    result.set_exception(QueueOutOfMemory())
            except ResponseError as error:
                if type(error) is not ResponseError or "user_script" not in str(error):
                    raise  # not about this call alone: the lease is gone, say, or Redis has become a replica
                self._log_failure(name, error)
                if result is not None:
                    result.set_exception(ScriptFailed(f"The script {name} failed: {error}"))
            else:
                if result is not None:
                    result.set(reply)
        self._in_flight = []

    def _log_failure(self, name: str, error: Exception) -> None:
        if self._last_failures.get(name) != str(error):
            log.error("The script %s failed in Redis: %s", name, error)
        self._last_failures[name] = str(error)

    def fail_callers(self) -> None:
        for _, result in self._in_flight + self._waiting:
            if result is not None and not result.ready():
                result.set_exception(QueueUnavailable())
