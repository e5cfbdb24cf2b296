"""The rate limit, for everything but an admitted job, which is counted by the script that admits it."""

import contextlib
import time

from llm_server.front import refusals
from llm_server.front.auth.caller import Caller
from llm_server.protocol.errors import ApiError
from llm_server.queue.errors import QueueUnavailable
from llm_server.queue.front_client import FrontClient
from llm_server.queue.messages import Verdict
from llm_server.settings.model import Settings

MAX_REMEMBERED = 10_000


def count_against_rate(queue: FrontClient, caller: Caller, settings: Settings, apart: str = "") -> None:
    """Raises ApiError if the caller is over its rate, or QueueUnavailable. Calls `apart` have their own count."""
    if (verdict := _ask(queue, caller, apart, 1)) and not verdict.is_accepted:
        raise _refusal(verdict, caller, settings)


class Rates:
    """Refuses a client that is over its rate before its body is read, and counts what is refused for other reasons."""

    def __init__(self, queue: FrontClient) -> None:
        self._queue = queue
        self._spent_until: dict[str, float] = {}  # the clients that this front has seen reach their rate

    def check(self, caller: Caller, settings: Settings, is_large: bool) -> None:
        """Raises ApiError, and counts nothing. A small body costs less to read than asking Redis, as a rule."""
        if is_large or self._spent_until.get(caller.id, 0) > time.monotonic():
            with contextlib.suppress(QueueUnavailable):  # whatever needs Redis later will say so
                if (verdict := _ask(self._queue, caller, "", 0)) and not verdict.is_accepted:
                    raise _refusal(verdict, caller, settings)

    def count_refused(self, caller: Caller, settings: Settings) -> ApiError | None:
        """Returns the error to give instead, if the caller is over its rate."""
        with contextlib.suppress(QueueUnavailable):
            if verdict := _ask(self._queue, caller, "", 1):
                self.note(caller, verdict)
                return None if verdict.is_accepted else _refusal(verdict, caller, settings)
        return None

    def note(self, caller: Caller, verdict: Verdict) -> None:
        if verdict.window_seconds and not verdict.requests_left:
            if len(self._spent_until) >= MAX_REMEMBERED:
                self._spent_until.clear()
            self._spent_until[caller.id] = time.monotonic() + verdict.window_seconds


def _ask(queue: FrontClient, caller: Caller, apart: str, calls: int) -> Verdict | None:
    own, users = caller.requests_per_minute, caller.user_limits.requests_per_minute if caller.user else None
    if own is None and users is None:
        return None
    return queue.count_against_rate(apart + caller.queue_id, own, caller.user, users, calls)


def _refusal(verdict: Verdict, caller: Caller, settings: Settings) -> ApiError:
    error = refusals.over_limit(verdict, caller, settings, 1)
    error.headers |= refusals.rate_headers(verdict, caller)
    return error
