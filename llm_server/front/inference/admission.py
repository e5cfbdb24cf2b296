"""A condition that a request must meet before it is queued."""

from typing import Protocol

from llm_server.protocol.usage import Usage


class Admission(Protocol):
    def is_granted(self) -> bool:
        """False means "not yet". Raises ApiError for "never", or QueueUnavailable."""

    def wait(self) -> None:
        """Until it is worth asking again, or a second at most."""

    def wake(self) -> None:
        """Ends `wait` now."""

    def close(self, usage: Usage) -> None:
        """The request has ended. Does not block."""
