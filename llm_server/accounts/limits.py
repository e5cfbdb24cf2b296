"""Every kind of limit, as one table: whom it holds for, what it counts, and how its refusal reads.

A new kind is a row here and a setting. CONTRIBUTING.md lists the meters and windows that go together.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from types import MappingProxyType
from typing import Literal, NamedTuple

from llm_server.accounts.caller import Caller
from llm_server.accounts.records import periods
from llm_server.accounts.records.ledger import Spending
from llm_server.protocol import money
from llm_server.protocol.errors import ApiError
from llm_server.protocol.principal import Principal
from llm_server.protocol.usage import Usage
from llm_server.queue.messages import Verdict, Window
from llm_server.scheduler.cluster import is_named_by
from llm_server.scheduler.limits import BATCH_QUEUE, QUEUE, Limit, Meter
from llm_server.settings.model import MEGABYTE, Price, Settings

MINUTE = "minute"
LIKELY_REPLY_TOKENS = 512  # set aside in a token rate, which later requests repay if that was too few
_FREE = Price()

Amounts = Callable[[Caller, Principal, Settings], Iterable[tuple[str, float | None]]]  # by scope. None lifts it
Spent = Callable[
    [str, str, str], Spending
]  # in a period, by an account, on a glob of models, as far as the records say


def _of_account(setting: str) -> Amounts:
    return lambda caller, principal, _: [(principal.account, caller.limits.get(setting))]


def _of_user(setting: str) -> Amounts:
    return lambda caller, principal, _: (
        [(principal.user_scope, getattr(caller.user_limits, setting))] if caller.user else ()
    )


def _of_each_account(setting: str) -> Amounts:
    return lambda caller, *_: [(account.id, getattr(account.terms, setting)) for account in caller.accounts]


def _token_rate_of_user(caller: Caller, principal: Principal, settings: Settings) -> list[tuple[str, float | None]]:
    return [(caller.accounts[0].id, caller.user_limits.tokens_per_minute)] if caller.user else []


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
    message: str = ""  # may have {amount}, {megabytes}, {money}, {on}, {setting}, {who} and {end}
    holds_for_batches: bool = False


_RATE = "rate_limit_exceeded", "{who} made {amount} requests{on} this minute ({setting})."
_TOKEN_RATE = "rate_limit_exceeded", "{who} used over {amount} tokens a minute{on} ({setting}). Try again later."
_WAITING = "queue_limit_exceeded", "{who} {amount} requests waiting ({setting}). Wait for one to finish."
_BYTES = "queue_limit_exceeded", "Your waiting requests exceed {megabytes:g} MB ({setting})."
_FULL = "queue_full", "The queue is full at {amount} requests ({setting}). Try again shortly."
_FULL_OF_BYTES = "queue_full", "The queue is full at {megabytes:g} MB ({setting}). Try again shortly."
_DAY = "insufficient_quota", "{who} used today's {amount} tokens{on} ({setting}). The quota starts again at {end}."
_MONTH = (
    "insufficient_quota",
    "{who} used this month's {amount} tokens{on} ({setting}). The quota starts again at {end}.",
)
_DAILY_BUDGET = "insufficient_quota", "{who} spent today's budget of {money}{on} ({setting}). It starts again at {end}."
_BUDGET = "insufficient_quota", "{who} spent this month's budget of {money}{on} ({setting}). It starts again at {end}."

# A request that is over several is told of the first.
KINDS = MappingProxyType(
    {
        kind.setting: kind
        for kind in (
            Kind("requests_per_minute", "requests", "minute", _of_account("requests_per_minute"), *_RATE),
            Kind("each_user.limits.requests_per_minute", "requests", "minute", _of_user("requests_per_minute"), *_RATE),
            Kind("tokens_per_month", "tokens", "month", _of_each_account("tokens_per_month"), *_MONTH, True),
            Kind("budget_per_month", "cost", "month", _of_each_account("budget_per_month"), *_BUDGET, True),
            Kind("tokens_per_day", "tokens", "day", _of_each_account("tokens_per_day"), *_DAY, True),
            Kind("budget_per_day", "cost", "day", _of_each_account("budget_per_day"), *_DAILY_BUDGET, True),
            Kind("tokens_per_minute", "token_rate", "minute", _of_account("tokens_per_minute"), *_TOKEN_RATE),
            Kind("each_user.limits.tokens_per_minute", "token_rate", "minute", _token_rate_of_user, *_TOKEN_RATE),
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


def price_of(model: str, settings: Settings) -> Price:
    if not (prices := settings.prices):
        return _FREE
    return prices.get(model) or next((price for glob, price in prices.items() if is_named_by(model, glob)), _FREE)


def limits_of(
    caller: Caller, principal: Principal, settings: Settings, meter: Meter | None = None, model: str = ""
) -> tuple[Limit, ...]:
    """Those that hold for a request now, or those of one meter. Without a model, none that depends on it."""
    question, today = (principal, meter, model), periods.current()
    known = caller.known_limits.get(question)
    if known is None or known[0] is not settings or known[1] != today:
        known = caller.known_limits[question] = settings, today, _find_limits(caller, settings, *question)
    return known[2]


def _find_limits(
    caller: Caller, settings: Settings, principal: Principal, meter: Meter | None, model: str
) -> tuple[Limit, ...]:
    day, month = periods.current()
    windows = {"day": day, "month": month}
    has_price = bool(model) and not price_of(model, settings).is_free
    kinds = {
        setting: kind
        for setting, kind in KINDS.items()
        if meter in (None, kind.meter) and (kind.holds_for_batches or not principal.is_batch)
        if has_price or kind.meter != "cost"
    }
    found = [
        (kind, scope, amount, "")
        for kind in kinds.values()
        for scope, amount in kind.amounts(caller, principal, settings)
        if amount is not None
    ]
    for account in caller.accounts if model else ():
        for glob, terms in account.terms.per_model.items():
            if is_named_by(model, glob):
                found += [(kinds[name], account.id, n, glob) for name, n in terms if n is not None and name in kinds]
    return tuple(
        Limit(kind.setting, scope, kind.meter, windows.get(kind.window, kind.window), _in_units(kind, amount), glob)
        for kind, scope, amount, glob in found
    )


def _in_units(kind: Kind, amount: float) -> float:
    """A budget is a float in the queue, whose JSON has no larger integers than 64 bits."""
    return float(money.from_setting(amount)) if kind.meter == "cost" else amount


def metered(usage: Usage, cost: int) -> dict[Meter, float]:
    """What a request adds to each meter that it is settled on."""
    return {"tokens": usage.counted, "cost": float(cost), "token_rate": usage.counted}


def estimates(most: Usage, price: Price) -> dict[Meter, float]:
    """What to set aside for a request that may use that much."""
    likely = most.prompt + min(most.generated, LIKELY_REPLY_TOKENS)
    return metered(most, price.of(most)) | {"token_rate": likely}


def used_of(limit: Limit, spent: Spent) -> int:
    """As far as the records say, which count by days and months."""
    if limit.window == MINUTE:
        return 0
    spending = spent(limit.window, limit.scope, limit.models)
    return spending.cost if limit.meter == "cost" else spending.tokens


def window_of(limit: Limit, least_used: int = 0, longest_wait: float = 0) -> Window:
    """A token rate refuses a request only if that would have to wait for longer than `longest_wait`."""
    seconds = 60 if limit.window == MINUTE else periods.end_of(limit.window) - time.time()
    amount = limit.amount + limit.drains * longest_wait / 60
    return Window(limit.counter, amount, least_used, int(seconds * 1000), int(limit.meter == "requests"), limit.drains)


def refusal(limit: Limit, caller: Caller, retry_after: float) -> ApiError:
    """`retry_after` is not used for a day's or a month's limit, which says itself when it ends."""
    kind, (scope_kind, _, name) = KINDS[limit.kind], limit.scope.partition(":")
    setting = f"per_model.{kind.setting}" if limit.models else kind.setting
    who = f"Your group {name!r} has" if scope_kind == "group" else "You have"
    end = periods.end_of(limit.window) if kind.window in ("day", "month") else None
    if end or limit.models:
        setting = {"ip": f"{setting}_per_ip", "user": f"each_user.{setting}"}.get(scope_kind, setting)
    elif kind.meter == "waiting":
        is_shared = bool(caller.user) and limit.scope == caller.principal.account
        who = "The users of this key, of whom none has more than you, have" if is_shared else "You already have"
        setting = f"{setting}_per_ip" if scope_kind == "ip" else setting
    message = kind.message.format(
        amount=limit.amount,
        megabytes=limit.amount / MEGABYTE,
        money=str(money.exact(money.from_setting(money.as_number(limit.amount)))),
        on=f" on {limit.models!r}" if limit.models else "",
        setting=setting,
        who=who,
        end=end and periods.timestamp(end),
    )
    error = ApiError(429, message, kind.code, retry_after=end - time.time() if end else retry_after)
    if end:
        error.headers["x-should-retry"] = "false"
    return error


def over_quota(caller: Caller, settings: Settings, spent: Spent) -> ApiError | None:
    """By what this front knows, so that a used-up quota costs no call to Redis."""
    if not any(each.terms.tokens_per_day or each.terms.tokens_per_month for each in caller.accounts):
        return None
    quotas = limits_of(caller, caller.principal, settings, "tokens")
    return next((refusal(each, caller, 0) for each in quotas if used_of(each, spent) >= each.amount), None)


class Rate(NamedTuple):
    """Where a caller stands under the rate of one meter that has least left."""

    limit: Limit
    left: float
    seconds: float  # until all of it is free again

    @classmethod
    def nearest(cls, windowed: Sequence[Limit], verdict: Verdict, meter: Meter = "requests") -> "Rate | None":
        rates = [
            cls(limit, max(0, limit.amount - used), seconds)
            for limit, used, seconds in zip(windowed, verdict.used, verdict.seconds_left, strict=True)
            if limit.meter == meter
        ]
        return min(rates, key=lambda rate: (rate.left, -rate.seconds), default=None)

    def headers(self) -> dict[str, str]:
        unit = "tokens" if self.limit.drains else "requests"
        return {
            f"x-ratelimit-limit-{unit}": str(self.limit.amount),
            f"x-ratelimit-remaining-{unit}": str(self.left),
            f"x-ratelimit-reset-{unit}": f"{self.seconds:.3f}".rstrip("0").rstrip(".") + "s",
        }


def seconds_to_wait(limit: Limit, seconds_left: float) -> float:
    """Until a rate lets a request start. A token rate does so a minute before all of it is free."""
    return max(1, seconds_left - 60) if limit.drains else seconds_left
