"""Looking at the queue, from one of its members or from a command that holds no lease."""

from typing import Any, Protocol

from redis import RedisError

from llm_server.queue.connection import QueueUnavailable, connect, describe_failure
from llm_server.queue.scripts import Argument, script


class Reader(Protocol):
    """A Link, or a ReadOnlyClient. Both raise QueueUnavailable."""

    def call(self, name: str, *arguments: Argument) -> Any: ...
    def command(self, *arguments: Argument) -> Any: ...


class ReadOnlyClient:
    def __init__(self, url: str, timeout: float) -> None:
        self._redis = connect(url, timeout)

    def call(self, name: str, *arguments: Argument) -> Any:
        return eval_off_link(self, name, *arguments)

    def command(self, *arguments: Argument) -> Any:
        try:
            return self._redis.execute_command(*arguments)  # type: ignore[no-untyped-call]
        except RedisError as error:
            raise QueueUnavailable(describe_failure(error)) from error


def eval_off_link(link: Reader, name: str, *arguments: Argument) -> Any:
    """Runs a script off the connection that tokens take, where neither its size nor its failure touches a request."""
    return link.command("EVAL", script(name).source, 0, *arguments)
