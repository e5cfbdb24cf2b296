"""Decides whether a backend should get work. No I/O."""

import time

FAILURES_TO_GO_DOWN = 3
SUCCESSES_TO_COME_UP = 2
FAILED_REQUESTS_TO_SUSPECT = 3
MOST_DOUBLINGS = 5


class Health:
    def __init__(self, check_seconds: float) -> None:
        self._check_seconds = check_seconds
        self._passes_checks = False
        self._has_been_up = False
        self._streak = 0  # checks in a row that disagree with _passes_checks
        self._failed_requests = 0
        self._suspensions = 0
        self._suspended_until = 0.0
        self.last_error: str | None = None

    @property
    def is_up(self) -> bool:
        return self._passes_checks and time.monotonic() >= self._suspended_until

    def check_passed(self) -> None:
        self._streak = 0 if self._passes_checks else self._streak + 1
        if self._streak >= (SUCCESSES_TO_COME_UP if self._has_been_up else 1):
            self._passes_checks, self._has_been_up, self._streak = True, True, 0

    def check_failed(self, reason: str, at_once: bool) -> None:
        self.last_error = reason
        self._streak = self._streak + 1 if self._passes_checks else 0
        if at_once or self._streak >= FAILURES_TO_GO_DOWN:
            self._passes_checks, self._streak = False, 0

    def request_succeeded(self) -> None:
        self._failed_requests = self._suspensions = 0

    def request_failed(self, reason: str) -> bool:
        """Returns whether the backend is now suspect. The fault may still be the clients'."""
        self.last_error = reason
        self._failed_requests += 1
        return self.is_up and self._failed_requests >= (1 if self._suspensions else FAILED_REQUESTS_TO_SUSPECT)

    def suspend(self) -> float:
        """Take it out for twice as long as last time. Returns the seconds."""
        seconds: float = self._check_seconds * 2 ** min(self._suspensions, MOST_DOUBLINGS)
        self._suspensions += 1
        self._suspended_until = time.monotonic() + seconds
        return seconds
