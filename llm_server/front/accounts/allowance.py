"""What a caller has used and has left, as they are shown it."""

from collections.abc import Sequence

from llm_server.front.accounts.usage_buffer import UsageBuffer
from llm_server.protocol.jsonio import Json
from llm_server.records import periods
from llm_server.records.grants import Account


def allowance(accounts: Sequence[Account], usage: UsageBuffer) -> Json:
    """By day and month: the narrowest account's `tokens` and `limit`, and as `remaining` the tightest quota's rest."""
    own, shown = accounts[0], {}
    for name, period in zip(("day", "month"), periods.current(), strict=True):
        limits = {account.id: account.per_day if name == "day" else account.per_month for account in accounts}
        left = [max(0, limit - usage.spent(period, account)) for account, limit in limits.items() if limit]
        is_counted = limits[own.id] or not own.id.startswith("ip:")  # an address only where a quota needs it
        shown[name] = {
            "tokens": usage.spent(period, own.id) if is_counted else None,
            "limit": limits[own.id],
            "remaining": min(left, default=None),
            "resets": periods.timestamp(periods.end_of(period)),
        }
    return shown
