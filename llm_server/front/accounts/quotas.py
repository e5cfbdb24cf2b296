"""Token quotas."""

import time
from typing import NamedTuple

from llm_server.front.accounts.usage_buffer import UsageBuffer
from llm_server.front.auth.caller import Caller
from llm_server.protocol.errors import ApiError
from llm_server.records import periods


class Quota(NamedTuple):
    account: str
    period: str
    tokens: int

    def used_up(self) -> ApiError:
        kind, _, name = self.account.partition(":")
        is_monthly = self.period == periods.month_of(self.period)
        when, setting = ("this month's", "tokens_per_month") if is_monthly else ("today's", "tokens_per_day")
        setting = {"ip": f"{setting}_per_ip", "user": f"each_user.{setting}"}.get(kind, setting)
        who = f"Your group {name!r} has" if kind == "group" else "You have"
        end = periods.end_of(self.period)
        message = (
            f"{who} used {when} {self.tokens} tokens ({setting}). The quota starts again at {periods.timestamp(end)}."
        )
        error = ApiError(429, message, "insufficient_quota", retry_after=end - time.time())
        error.headers["x-should-retry"] = "false"
        return error


def quotas_of(caller: Caller) -> list[Quota]:
    """Every quota in force. The monthly ones come first, since they say more about when to come back."""
    day, month = periods.current()
    return [
        *(Quota(account.id, month, account.per_month) for account in caller.accounts if account.per_month),
        *(Quota(account.id, day, account.per_day) for account in caller.accounts if account.per_day),
    ]


def over_quota(caller: Caller, usage: UsageBuffer) -> ApiError | None:
    for quota in quotas_of(caller):
        if usage.spent(quota.period, quota.account) >= quota.tokens:
            return quota.used_up()
    return None
