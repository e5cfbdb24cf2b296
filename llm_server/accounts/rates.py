"""Counts against a caller's rates whatever is not a job. A job is counted by the script that queues it."""

import contextlib
import time

from llm_server.accounts.caller import Caller
from llm_server.accounts.limits import Rate, limits_of, refusal, window_of
from llm_server.protocol.errors import ApiError
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.front_client import FrontClient
from llm_server.settings.model import Settings

MAX_REMEMBERED = 10_000


class Rates:
    def __init__(self, queue: FrontClient) -> None:
        self._queue = queue
        self._spent_until: dict[str, float] = {}  # the users that this front has seen reach a rate

    def count(self, caller: Caller, settings: Settings, apart: str = "") -> None:
        """Raises ApiError if the caller is over a rate, or QueueUnavailable. Calls `apart` have their own count."""
        if error := self._ask(caller, settings, apart, calls=1):
            raise error

    def check(self, caller: Caller, settings: Settings, is_large: bool) -> None:
        """Refuses a caller who is over a rate before their body is read, and counts nothing.

        A small body costs less to read than asking Redis, as a rule.
        """
        if is_large or self._spent_until.get(caller.principal.user_scope, 0) > time.monotonic():
            with contextlib.suppress(QueueUnavailable):  # whatever needs Redis later will say so
                if error := self._ask(caller, settings, "", calls=0):
                    raise error

    def count_refused(self, caller: Caller, settings: Settings, error: ApiError) -> ApiError:
        """Counts a request that the queue never saw. Returns the error to answer with, which may be the rate's."""
        if error.code != "rate_limit_exceeded" and error.status < 499:
            with contextlib.suppress(QueueUnavailable):
                return self._ask(caller, settings, "", calls=1) or error
        return error

    def note(self, caller: Caller, rate: Rate | None) -> None:
        if rate and not rate.left:
            if len(self._spent_until) >= MAX_REMEMBERED:
                self._spent_until.clear()
            self._spent_until[caller.principal.user_scope] = time.monotonic() + rate.seconds

    def _ask(self, caller: Caller, settings: Settings, apart: str, calls: int) -> ApiError | None:
        principal = caller.principal._replace(account=apart + caller.principal.account)
        if not (limits := limits_of(caller, principal, settings, "requests")):
            return None
        verdict = self._queue.count_call([window_of(limit)._replace(adds=calls) for limit in limits])
        rate = Rate.nearest(limits, verdict)
        if not apart:
            self.note(caller, rate)
        if verdict.used_up is None or rate is None:
            return None
        error = refusal(limits[verdict.used_up], caller, verdict.seconds_left[verdict.used_up])
        error.headers |= rate.headers()
        return error
