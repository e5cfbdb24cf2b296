"""Every kind of limit, as one table: whom it holds for, what it counts, and how its refusal reads.

A new kind is a row here and a setting. Its meter and its window decide where it is enforced; see scheduler/limits.py.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from types import MappingProxyType
from typing import Literal, NamedTuple

from llm_server.accounts.caller import Caller
from llm_server.accounts.records import periods
from llm_server.accounts.records.grants import Account
from llm_server.protocol.errors import ApiError
from llm_server.protocol.principal import Principal
from llm_server.queue.messages import Verdict, Window
from llm_server.scheduler.limits import BATCH_QUEUE, QUEUE, Limit, Meter
from llm_server.settings.model import MEGABYTE, Settings

MINUTE = "minute"

Amounts = Callable[[Caller, Principal, Settings], Iterable[tuple[str, float | None]]]  # by scope. None lifts it
Spent = Callable[[str, str], int]  # the tokens of a window and a scope, as far as the records say


def _of_account(setting: str) -> Amounts:
    return lambda caller, principal, _: [(principal.account, caller.limits.get(setting))]


def _of_user(setting: str) -> Amounts:
    return lambda caller, principal, _: (
        [(principal.user_scope, getattr(caller.user_limits, setting))] if caller.user else ()
    )


def _of_each_account(amount: Callable[[Account], int | None]) -> Amounts:
    return lambda caller, *_: [(account.id, amount(account)) for account in caller.accounts]


def _of_queue(amount: Callable[[Settings], float]) -> Amounts:
    return lambda caller, principal, settings: [(BATCH_QUEUE if principal.is_batch else QUEUE, amount(settings))]


def _bytes_of_account(caller: Caller, principal: Principal, settings: Settings) -> list[tuple[str, float | None]]:
    return [(principal.account, None if caller.is_system else settings.queue.max_mb_per_client * MEGABYTE)]


class Kind(NamedTuple):
    setting: str
    meter: Meter
    window: Literal["", "minute", "day", "month"]
    amounts: Amounts
    code: str = ""
    message: str = ""  # may have {amount}, {megabytes}, {setting}, {who} and {end}
    holds_for_batches: bool = False


_RATE = "rate_limit_exceeded", "You have made {amount} requests this minute ({setting})."
_WAITING = "queue_limit_exceeded", "{who} {amount} requests waiting ({setting}). Wait for one to finish."
_BYTES = "queue_limit_exceeded", "Your waiting requests exceed {megabytes:g} MB ({setting})."
_FULL = "queue_full", "The queue is full at {amount} requests ({setting}). Try again shortly."
_FULL_OF_BYTES = "queue_full", "The queue is full at {megabytes:g} MB ({setting}). Try again shortly."
_DAY = "insufficient_quota", "{who} used today's {amount} tokens ({setting}). The quota starts again at {end}."
_MONTH = "insufficient_quota", "{who} used this month's {amount} tokens ({setting}). The quota starts again at {end}."

# A request that is over several is told of the first.
KINDS = MappingProxyType(
    {
        kind.setting: kind
        for kind in (
            Kind("requests_per_minute", "requests", "minute", _of_account("requests_per_minute"), *_RATE),
            Kind("each_user.limits.requests_per_minute", "requests", "minute", _of_user("requests_per_minute"), *_RATE),
            Kind("tokens_per_month", "tokens", "month", _of_each_account(lambda each: each.per_month), *_MONTH, True),
            Kind("tokens_per_day", "tokens", "day", _of_each_account(lambda each: each.per_day), *_DAY, True),
            Kind("simultaneous_requests", "running", "", _of_account("simultaneous_requests")),
            Kind("each_user.limits.simultaneous_requests", "running", "", _of_user("simultaneous_requests")),
            Kind("each_user.limits.queued_requests", "waiting", "", _of_user("queued_requests"), *_WAITING),
            Kind("queue.max_mb_per_client", "bytes", "", _bytes_of_account, *_BYTES),
            Kind("queue.max_mb", "bytes", "", _of_queue(lambda s: s.queue.max_mb * MEGABYTE), *_FULL_OF_BYTES, True),
            Kind("queued_requests", "waiting", "", _of_account("queued_requests"), *_WAITING),
            Kind("queue.max_requests", "waiting", "", _of_queue(lambda s: s.queue.max_requests), *_FULL, True),
        )
    }
)


def limits_of(caller: Caller, principal: Principal, settings: Settings, meter: Meter | None = None) -> list[Limit]:
    """Those that hold for a request now, or those of one meter."""
    day, month = periods.current()
    windows, is_live = {"day": day, "month": month}, not principal.is_batch
    return [
        Limit(kind.setting, scope, kind.meter, windows.get(kind.window, kind.window), amount)
        for kind in KINDS.values()
        if (meter is None or meter == kind.meter) and (is_live or kind.holds_for_batches)
        for scope, amount in kind.amounts(caller, principal, settings)
        if amount is not None
    ]


def window_of(limit: Limit, least_used: int = 0) -> Window:
    seconds = 60 if limit.window == MINUTE else periods.end_of(limit.window) - time.time()
    return Window(limit.counter, limit.amount, least_used, int(seconds * 1000), int(limit.meter == "requests"))


def refusal(limit: Limit, caller: Caller, retry_after: float) -> ApiError:
    """`retry_after` is not used for a day's or a month's limit, which says itself when it ends."""
    kind, (scope_kind, _, name) = KINDS[limit.kind], limit.scope.partition(":")
    setting, who, end = kind.setting, "You have", None
    if kind.window in ("day", "month"):
        end = periods.end_of(limit.window)
        setting = {"ip": f"{setting}_per_ip", "user": f"each_user.{setting}"}.get(scope_kind, setting)
        who = f"Your group {name!r} has" if scope_kind == "group" else who
    elif kind.meter == "waiting":
        is_shared = bool(caller.user) and limit.scope == caller.principal.account
        who = "The users of this key, of whom none has more than you, have" if is_shared else "You already have"
        setting = f"{setting}_per_ip" if scope_kind == "ip" else setting
    words = {"amount": limit.amount, "megabytes": limit.amount / MEGABYTE, "setting": setting, "who": who}
    message = kind.message.format(**words, end=end and periods.timestamp(end))
    error = ApiError(429, message, kind.code, retry_after=end - time.time() if end else retry_after)
    if end:
        error.headers["x-should-retry"] = "false"
    return error


def over_quota(caller: Caller, settings: Settings, spent: Spent) -> ApiError | None:
    """By what this front knows, so that a used-up quota costs no call to Redis."""
    quotas = limits_of(caller, caller.principal, settings, "tokens")
    return next((refusal(each, caller, 0) for each in quotas if spent(each.window, each.scope) >= each.amount), None)


class Rate(NamedTuple):
    """Where a caller stands under the rate that has least left."""

    amount: float
    left: float
    seconds: float  # until its window ends

    @classmethod
    def nearest(cls, windowed: Sequence[Limit], verdict: Verdict) -> "Rate | None":
        rates = [
            cls(limit.amount, max(0, limit.amount - used), seconds)
            for limit, used, seconds in zip(windowed, verdict.used, verdict.seconds_left, strict=True)
            if limit.meter == "requests"
        ]
        return min(rates, key=lambda rate: rate.left, default=None)

    def headers(self) -> dict[str, str]:
        return {
            "x-ratelimit-limit-requests": str(self.amount),
            "x-ratelimit-remaining-requests": str(self.left),
            "x-ratelimit-reset-requests": f"{self.seconds:g}s",
        }
