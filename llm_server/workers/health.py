"""Decides whether a backend should get work, and for which of its models. No I/O."""

import time
from collections import defaultdict
from dataclasses import dataclass

FAILURES_TO_GO_DOWN = 3
SUCCESSES_TO_COME_UP = 2
FAILED_REQUESTS_TO_SUSPECT = 3
MOST_DOUBLINGS = 5


@dataclass
class _Trouble:
    """What has gone wrong with a model since its last good reply."""

    failed_requests: int = 0
    suspensions: int = 0
    suspended_until: float = 0.0


class Health:
    def __init__(self, check_seconds: float) -> None:
        self._check_seconds = check_seconds
        self._has_been_up = False
        self._streak = 0  # checks in a row that disagree with is_up
        self._troubles: defaultdict[str, _Trouble] = defaultdict(_Trouble)
        self.is_up = False  # by its checks
        self.silent_since: float | None = None  # when the checks began to go unanswered
        self.last_error: str | None = None
        self.last_error_at: float | None = None  # Unix time

    @property
    def suspended(self) -> set[str]:
        now = time.monotonic()
        return {model for model, trouble in self._troubles.items() if now < trouble.suspended_until}

    def note_error(self, reason: str) -> None:
        self.last_error, self.last_error_at = reason, time.time()

    def check_passed(self) -> None:
        self.silent_since = None
        self._streak = 0 if self.is_up else self._streak + 1
        if self._streak >= (SUCCESSES_TO_COME_UP if self._has_been_up else 1):
            self.is_up, self._has_been_up, self._streak = True, True, 0

    def check_failed(self, reason: str, at_once: bool, silent_since: float | None = None) -> None:
        """Counts towards going down. `silent_since` is None if the engine lives and has merely refused the check."""
        self.note_error(reason)
        self.silent_since = silent_since and (self.silent_since or silent_since)
        self._streak = self._streak + 1 if self.is_up else 0
        if at_once or self._streak >= FAILURES_TO_GO_DOWN:
            self.is_up, self._streak = False, 0

    def request_succeeded(self, model: str) -> None:
        self._troubles.pop(model, None)

    def request_failed(self, model: str, reason: str) -> bool:
        """Returns whether the model is now suspect. The fault may still be the clients'."""
        self.note_error(reason)
        trouble = self._troubles[model]
        trouble.failed_requests += 1
        is_suspect = trouble.failed_requests >= (1 if trouble.suspensions else FAILED_REQUESTS_TO_SUSPECT)
        return is_suspect and self.is_up and model not in self.suspended

    def suspend(self, model: str) -> float:
        """Take it out for twice as long as last time. Returns the seconds."""
        trouble = self._troubles[model]
        seconds: float = self._check_seconds * 2 ** min(trouble.suspensions, MOST_DOUBLINGS)
        trouble.suspensions += 1
        trouble.suspended_until = time.monotonic() + seconds
        return seconds
