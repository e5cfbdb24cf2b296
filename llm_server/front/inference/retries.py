"""Decides whether a failed attempt gets another."""

from llm_server.front.catalog import Catalog, Requirements
from llm_server.front.inference.attempt import Attempt, AttemptFailed
from llm_server.front.inference.continuation import Transcript
from llm_server.front.inference.prepare import PreparedRequest
from llm_server.protocol.errors import ApiError

MAX_BACKEND_FAILURES = 5
MAX_BACKENDS_BROKEN = 2  # so a request that crashes engines takes down two at most
MAX_LOSSES = 10
FIRST_BACK_OFF_SECONDS = 0.1


class Retries:
    __slots__ = ("_backend_failures", "_broken", "_losses", "cuts", "pauses")

    def __init__(self) -> None:
        self._backend_failures = 0
        self._losses = 0
        self.pauses = 0
        self.cuts = 0  # of a prompt that was too long
        self._broken: frozenset[str] = frozenset()

    @property
    def attempts(self) -> int:
        return 1 + self._backend_failures + self._losses + self.cuts

    def allow_or_raise(
        self, failure: AttemptFailed, attempt: Attempt, transcript: Transcript, prepared: PreparedRequest
    ) -> None:
        if failure.cause == "final":
            raise failure.error
        if transcript.tokens and not prepared.settings.failover and failure.cause != "paused":
            raise _cannot_continue(failure, "failover is off")
        if not transcript.is_empty and (obstacle := transcript.obstacle(prepared.request)):
            raise _cannot_continue(failure, obstacle)
        if failure.cause == "paused":
            self.pauses += 1
            return
        is_loss = failure.cause == "lost"
        if failure.cause == "broken":
            self._broken |= {attempt.backend}
        is_last = self._losses + 1 >= MAX_LOSSES if is_loss else self._backend_failures + 1 >= MAX_BACKEND_FAILURES
        if is_last or len(self._broken) >= MAX_BACKENDS_BROKEN:
            failure.error.headers["x-should-retry"] = "false"
            if failure.error.status == 429:
                failure.error.headers["Retry-After"] = "1"
            raise failure.error
        self._losses += is_loss
        self._backend_failures += not is_loss

    def require_backend(self, failure: AttemptFailed, requirements: Requirements, catalog: Catalog) -> None:
        if failure.cause == "lost" and not all(backend.contexts for backend in catalog.backends.values()):
            return  # Redis has lost its data, and has not heard of every backend again
        if requirements.continues and requirements.model in catalog.models and not catalog.fitting(requirements):
            raise _cannot_continue(failure, "no backend of this model is known to continue replies")

    def back_off_seconds(self, failure: AttemptFailed, requirements: Requirements, catalog: Catalog) -> float:
        """None if another backend can take it; else longer each time."""
        if failure.cause == "paused":
            return 0
        if failure.cause == "lost":
            return FIRST_BACK_OFF_SECONDS * (self._losses - 1)
        others = any(
            backend.serves(requirements.model) and backend.id != requirements.failed_on
            for backend in catalog.fitting(requirements)
        )
        return 0 if others else FIRST_BACK_OFF_SECONDS * 2.0 ** (self._backend_failures - 1)


def _cannot_continue(failure: AttemptFailed, obstacle: str) -> ApiError:
    error = failure.error
    return ApiError(error.status, f"{error.message} The reply cannot be continued, because {obstacle}.", error.code)
