"""Everything that a process wants from the queue in one turn of the event loop leaves in one write."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from gevent.event import AsyncResult, Event
from redis.connection import AbstractConnection
from redis.exceptions import OutOfMemoryError

from llm_server.queue.connection import write
from llm_server.queue.errors import QueueOutOfMemory, QueueUnavailable
from llm_server.queue.scripts import script

Argument = bytes | str | int | float
Call = tuple[str, Sequence[Argument]]  # a script's name and its ARGV


class Outbox:
    """Lives as long as its connection. Scripts run in the order in which they were sent."""

    def __init__(self, connection: AbstractConnection, gather: Callable[[], list[Call]]) -> None:
        self._connection = connection
        self._gather = gather  # batches that are built at the last moment, and go first
        self._waiting: list[tuple[Call, AsyncResult[Any] | None]] = []
        self._in_flight: list[tuple[Call, AsyncResult[Any] | None]] = []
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
        for _, result in self._in_flight:
            try:
                reply = self._connection.read_response()
            except OutOfMemoryError:
                if result is not None:
                    result.set_exception(QueueOutOfMemory())
            else:
                if result is not None:
                    result.set(reply)
        self._in_flight = []

    def fail_callers(self) -> None:
        for _, result in self._in_flight + self._waiting:
            if result is not None and not result.ready():
                result.set_exception(QueueUnavailable())
