"""Token quotas."""

import time

from llm_server.front.accounts.usage_buffer import UsageBuffer
from llm_server.front.auth.caller import Caller
from llm_server.protocol.errors import ApiError
from llm_server.records import periods
from llm_server.settings.model import Settings


def quotas_of(caller: Caller, settings: Settings) -> tuple[int | None, int | None]:
    """Tokens per day and per month."""
    if caller.key is None:
        return settings.limits.tokens_per_day_per_ip, None
    return caller.key.tokens_per_day, caller.key.tokens_per_month


def over_quota(caller: Caller, settings: Settings, usage: UsageBuffer) -> ApiError | None:
    per_day, per_month = quotas_of(caller, settings)
    if per_day is None and per_month is None:
        return None
    day, month = periods.current()
    if per_month is not None and usage.spent(month, caller.id) >= per_month:
        return _used_up(f"this month's {per_month} tokens (tokens_per_month)", month)
    if per_day is not None and usage.spent(day, caller.id) >= per_day:
        return _used_up(
            f"today's {per_day} tokens ({'tokens_per_day' if caller.key else 'tokens_per_day_per_ip'})", day
        )
    return None


def _used_up(quota: str, period: str) -> ApiError:
    end = periods.end_of(period)
    message = f"You have used {quota}. The quota starts again at {periods.timestamp(end)}."
    error = ApiError(429, message, "insufficient_quota", retry_after=end - time.time())
    error.headers["x-should-retry"] = "false"
    return error
