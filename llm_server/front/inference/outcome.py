"""What became of a request: the source of its log line, its usage record and its metrics."""

import logging
from typing import Literal, NamedTuple

from llm_server.front.auth.caller import Caller
from llm_server.protocol.errors import ApiError
from llm_server.protocol.usage import Usage

log = logging.getLogger("llm_server.requests")

Result = Literal["ok", "cancelled", "refused", "error"]  # refused: the client's fault or a limit, before any output


class Outcome(NamedTuple):
    id: str
    caller: Caller
    model: str | None  # None unless it names a model that exists
    backend: str | None  # its name, else its URL without credentials
    result: Result
    status: int
    code: str | None
    attempts: int
    wait_seconds: float | None  # None if it never got a slot
    first_token_seconds: float | None  # from its arrival; None for a plain reply
    seconds: float
    usage: Usage


def refused_outcome(request_id: str, caller: Caller, error: ApiError) -> Outcome:
    """For a request that ended before it had an inference."""
    result: Result = "refused" if error.status < 500 else "error"
    return Outcome(request_id, caller, None, None, result, error.status, error.code, 0, None, None, 0, Usage())


def log_outcome(outcome: Outcome) -> None:
    fields = {
        "id": outcome.id,
        "client": outcome.caller.id,
        "model": outcome.model,
        "backend": outcome.backend,
        "wait_ms": _milliseconds(outcome.wait_seconds),
        "first_token_ms": _milliseconds(outcome.first_token_seconds),
        "total_ms": _milliseconds(outcome.seconds),
        "prompt_tokens": outcome.usage.prompt,
        "tokens": outcome.usage.generated,
        "attempts": outcome.attempts,
        "outcome": outcome.result,
        "status": outcome.status,
        "code": outcome.code,
    }
    # Made by hand, since log.info() would walk the stack to find a line number that is never shown.
    log.handle(log.makeRecord(log.name, logging.INFO, "", 0, "request", (), None, extra={"fields": fields}))


def _milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1000)
