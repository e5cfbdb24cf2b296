"""What became of a request, and where its time went: the source of its log line, its usage and its metrics."""

import logging
import time
from typing import Literal, NamedTuple

from llm_server.accounts.caller import Caller
from llm_server.accounts.roster import USER_FIELDS
from llm_server.protocol import money
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.protocol.usage import Usage
from llm_server.scheduler.jobs import Waits

MOST_LISTED = 12

log = logging.getLogger("llm_server.requests")

LONGEST_NAME = 128  # of what a client may put in the log and the history

Result = Literal["ok", "cancelled", "refused", "error"]  # refused: the client's fault or a limit, before any output


class Ending(NamedTuple):
    code: str = "ok"  # "paused", or an error's code
    status: int | None = 200


class AttemptRecord(NamedTuple):
    backend: str | None  # None if it never got a slot
    waited_seconds: float
    ran_seconds: float
    ending: str
    status: int | None
    waits: Waits


def rounded(waits: Waits) -> Waits:
    return {reason: round(seconds, 3) for reason, seconds in waits.items() if seconds >= 0.001}


class Timeline:
    """It lists the first attempts and the latest. Its totals cover them all."""

    __slots__ = (
        "_since",
        "_waits_since",
        "arrived",
        "attempts",
        "engine_seconds",
        "first_slot_seconds",
        "first_token_seconds",
        "waited_seconds",
        "waits",
    )

    def __init__(self) -> None:
        self.arrived = self._since = time.monotonic()
        self.first_slot_seconds: float | None = None  # both from its arrival
        self.first_token_seconds: float | None = None
        self.attempts: tuple[AttemptRecord, ...] = ()
        self.waited_seconds = self.engine_seconds = 0.0
        self.waits: Waits = {}
        self._waits_since: Waits = {}  # the last attempt ended

    def add_waits(self, waits: Waits) -> None:
        for reason, seconds in waits.items():
            self.waits[reason] = self.waits.get(reason, 0) + seconds
            self._waits_since[reason] = self._waits_since.get(reason, 0) + seconds

    def add_attempt(self, backend: str | None, started_at: float | None, ending: Ending) -> None:
        """Notes that one has ended just now."""
        now = time.monotonic()
        waited, ran = (started_at or now) - self._since, now - (started_at or now)
        record = AttemptRecord(backend, round(waited, 3), round(ran, 3), *ending, rounded(self._waits_since))
        self.attempts = (*self.attempts[: MOST_LISTED - 1], record)
        self.waited_seconds += waited
        self.engine_seconds += ran
        self._since, self._waits_since = now, {}


class Traits(NamedTuple):
    """What the planner needs to replay a request, beyond its times and tokens. It has no text and no hash."""

    account: str
    weight: float
    most_running: tuple[int | None, int | None]  # of its account, and of its user
    cache: Literal["person", "group", "site"]  # whose prompts an engine may reuse for it
    cache_tokens: int  # the front's estimate; 0 if it takes no room in a KV cache
    prompt_bytes: int  # 0 if it is too short to be followed
    opening_bytes: int  # its tools and system messages
    shares_with: str  # an earlier request of the same person that began alike, or ""
    shared_bytes: int
    is_pausable: bool
    calls_tool: bool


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
    client_request_id: str | None = None  # its own X-Request-Id
    asked_model: str | None = None  # of a request that was refused before it had a model
    timeline: Timeline | None = None
    pauses: int = 0
    batch: str | None = None  # the id of the batch whose line it is
    traits: Traits | None = None  # None if it was refused before it was prepared
    is_cached_estimated: bool = False  # by the scheduler, since the engine gave no count that the client may see
    cost: int = 0  # see protocol/money.py
    joined: str = ""  # its backend's join token
    is_deferred: bool = False  # its task has not ended, and will make the request again

    @property
    def engine_seconds(self) -> float:
        """For which it held a slot, over all its attempts."""
        return self.timeline.engine_seconds if self.timeline else 0


def names_in(body: Json) -> Json:
    """The little of a body that a refusal's outcome needs."""
    return {field: body[field] for field in ("model", *USER_FIELDS) if isinstance(body.get(field), str)}


def refused_outcome(
    request_id: str, caller: Caller, error: ApiError, names: Json | None = None, client_request_id: str | None = None
) -> Outcome:
    """For a request that ended before it had an inference. `names` is from `names_in`, if its body was read."""
    model, caller = (names or {}).get("model"), caller.as_user_in(names or {})
    result: Result = "refused" if error.status < 500 else "error"
    outcome = Outcome(request_id, caller, None, None, result, error.status, error.code, 0, None, None, 0, Usage())
    asked_model = model and model[:LONGEST_NAME]
    return outcome._replace(asked_model=asked_model, client_request_id=client_request_id)


def log_outcome(outcome: Outcome) -> None:
    waits = outcome.timeline.waits if outcome.timeline else {}
    fields = {
        "id": outcome.id,
        "client_request_id": outcome.client_request_id,
        "client": outcome.caller.id,
        "user": outcome.caller.user_name or None,
        "model": outcome.model or outcome.asked_model,
        "backend": outcome.backend,
        "wait_ms": _milliseconds(outcome.wait_seconds),
        **{f"wait_{reason}_ms": _milliseconds(seconds) for reason, seconds in waits.items() if seconds >= 0.001},
        "first_token_ms": _milliseconds(outcome.first_token_seconds),
        "total_ms": _milliseconds(outcome.seconds),
        "prompt_tokens": outcome.usage.prompt,
        "cached_tokens": outcome.usage.cached or None,
        "tokens": outcome.usage.generated,
        "cost": money.as_number(outcome.cost) or None,
        "attempts": outcome.attempts,
        "pauses": outcome.pauses,
        "outcome": outcome.result,
        "status": outcome.status,
        "code": outcome.code,
    }
    # Made by hand, since log.info() would walk the stack to find a line number that is never shown.
    log.handle(log.makeRecord(log.name, logging.INFO, "", 0, "request", (), None, extra={"fields": fields}))


def _milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1000)
