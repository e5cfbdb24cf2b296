"""What fronts and daemons say to each other through the queue, and what it costs."""

from typing import Any, Literal, NamedTuple

from llm_server.protocol.jsonio import Json
from llm_server.protocol.usage import Usage

GENERATED_TOKEN_COST = 2
CACHED_TOKEN_COST = 0.1
# Added to the priority of a job that has had its turn, and once more if its client is in the middle of a reply.
RETRY_PRIORITY = 1000

# Why an attempt failed, which decides whether there is another.
#   refused: the backend did not start on it      broken: it started, then died or hung
#   lost: a daemon or Redis failed                final: an answer that another try would not change
Cause = Literal["refused", "broken", "lost", "final"]


def own_priority(queued_priority: int) -> int:
    return queued_priority - round(queued_priority / RETRY_PRIORITY) * RETRY_PRIORITY


def cost(usage: Usage) -> float:
    return usage.prompt - usage.cached * (1 - CACHED_TOKEN_COST) + usage.generated * GENERATED_TOKEN_COST


class Verdict(NamedTuple):
    """Redis's answer to a submission."""

    outcome: str  # "accepted", or the name of the limit that was reached
    requests_left: int
    window_seconds: float
    backend: str  # empty while the job waits

    @classmethod
    def from_reply(cls, reply: list[Any]) -> "Verdict":
        return cls(reply[0].decode(), reply[1], reply[2] / 1000, reply[3].decode())


def without_lifted(limits: Json) -> Json:
    """Lua reads JSON's null as true, so a lifted limit is left out."""
    return {name: value for name, value in limits.items() if value is not None}
