"""This front's usage on its way to the records, and what each caller has used and has left as far as it knows."""

import secrets
from collections.abc import Sequence

from llm_server.accounts.records import ledger, periods
from llm_server.accounts.records.grants import Account
from llm_server.accounts.records.ledger import NO_COUNTS, NO_SPENDING, Counts, Spending
from llm_server.accounts.records.slices import in_slices
from llm_server.accounts.records.store import Store
from llm_server.accounts.roster import Roster
from llm_server.protocol import money
from llm_server.protocol.jsonio import Json
from llm_server.scheduler.cluster import is_named_by
from llm_server.settings.model import Quotas
from llm_server.telemetry.outcome import Outcome


class UsageBuffer:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._open = ledger.UsageBatch()
        self._sealed = ledger.UsageBatch()  # kept as it is until it is stored, so that sending it again is safe
        self._is_sealed_stored = True
        self._writer = ""
        self._batches = 0
        self._stored: ledger.Spent = {}
        self._models: set[str] = set()  # on which anything was spent
        self._tick = 0
        self._day = ""

    def count(self, outcome: Outcome) -> None:
        if outcome.model is not None:
            self._models.add(outcome.model)
        _add(self._open, outcome)

    def spent(self, period: str, account: str, glob: str = "") -> Spending:
        """In all, or on the models that match."""
        names = (
            [ledger.on_model(account, each) for each in self._models if is_named_by(each, glob)] if glob else [account]
        )
        total = NO_SPENDING
        for name in names:
            for spent in (self._stored, self._sealed.spent, self._open.spent):
                total = total.plus(spent.get((period, name), NO_SPENDING))
        return total

    def send(self, store: Store) -> None:
        """Stores one batch: the one that failed last time, else all that is new."""
        if self._is_sealed_stored:
            if not self._open.usage:
                return
            self._remember_sealed()
            self._sealed, self._open, self._is_sealed_stored = self._open, ledger.UsageBatch(), False
            self._writer = self._writer or secrets.token_hex(8)  # not before the fork
            self._batches += 1
        ledger.add_batch(store, self._writer, self._batches, self._sealed)
        self._is_sealed_stored = True

    def _remember_sealed(self) -> None:
        """Keeps the last batch's tokens in the totals, where no read has followed its write."""
        for entry, spending in self._sealed.spent.items():
            self._stored[entry] = self._stored.get(entry, NO_SPENDING).plus(spending)

    def catch_up(self, store: Store, tick: int) -> None:
        """Reads the totals that any front has changed."""
        running = periods.current()
        starts_over = running[0] != self._day or tick < self._tick
        if tick == self._tick and not starts_over and not self._sealed.usage:
            return
        changed: ledger.Spent = {}
        for period in running:
            changed |= ledger.read_spent_since(store, period, 0 if starts_over else self._tick)
        names = [name.partition("\t") for period, name in in_slices(changed) if period == running[1]]
        self._roster.learn(account for account, _, model in names if not model)
        self._models.update({model for _, _, model in names if model})
        if starts_over:
            self._stored.clear()
        self._stored.update(changed)
        self._tick, self._day = tick, running[0]
        if self._is_sealed_stored:
            self._sealed = ledger.UsageBatch()


def usage_of(outcomes: Sequence[Outcome]) -> ledger.UsageBatch:
    """For a task, which stores its usage together with its results."""
    batch = ledger.UsageBatch()
    for outcome in outcomes:
        _add(batch, outcome)
    return batch


def _add(batch: ledger.UsageBatch, outcome: Outcome) -> None:
    if outcome.model is None:
        return
    caller, usage = outcome.caller, outcome.usage
    day, month = periods.current()
    key = caller.key.name if caller.key else None
    backend = f"{outcome.joined}/*" if outcome.joined else outcome.backend  # workers make up names without end
    source = ledger.Source(key, outcome.model, caller.user_id or None, caller.group, backend)
    counts = Counts(
        1,
        usage.prompt,
        usage.generated,
        outcome.result in ("error", "refused"),
        usage.estimated,
        usage.cached,
        usage.cached * outcome.is_cached_estimated,
        round(outcome.engine_seconds * 1000),
        outcome.cost,
    )
    batch.usage[day, source] = batch.usage.get((day, source), NO_COUNTS).plus(counts)
    if caller.user_id:
        batch.users[caller.user_id] = ledger.User(caller.user_name, caller.user_email, day)
    spending = Spending(usage.counted, outcome.cost)
    for account in caller.accounts:  # even for no tokens, since the month's totals are how fronts count users
        has_daily_quota = account.terms.tokens_per_day and spending.tokens
        for period in (day, month) if caller.key else (day,) if has_daily_quota else ():
            ledger.add_spending(batch.spent, period, account.id, outcome.model, spending)


def allowance(accounts: Sequence[Account], usage: UsageBuffer) -> Json:
    """By day and month, and the same for each glob in `per_model`: what was used, and what is left."""
    globs = dict.fromkeys(glob for account in accounts for glob in account.terms.per_model)
    per_model = {glob: _allowance(accounts, usage, glob) for glob in globs}
    return _allowance(accounts, usage, "") | {"per_model": per_model}


def _allowance(accounts: Sequence[Account], usage: UsageBuffer, glob: str) -> Json:
    """The narrowest account's use and limits, and what the tightest of all leaves. A month's also binds its days."""
    shown: Json = {}
    tokens_left: list[int] = []
    money_left: list[int] = []
    for name, period in zip(("month", "day"), reversed(periods.current()), strict=True):
        for account in reversed(accounts):  # so that the narrowest is the last
            terms = account.terms.per_model.get(glob, Quotas()) if glob else account.terms
            quota, budget = getattr(terms, f"tokens_per_{name}"), getattr(terms, f"budget_per_{name}")
            spent = usage.spent(period, account.id, glob)
            tokens_left += [] if quota is None else [max(0, quota - spent.tokens)]
            money_left += [] if budget is None else [max(0, money.from_setting(budget) - spent.cost)]
        is_counted = quota or not account.id.startswith("ip:")  # an address only where a quota needs it
        shown[name] = {
            "tokens": spent.tokens if is_counted else None,
            "limit": quota,
            "remaining": min(tokens_left, default=None),
            "cost": money.as_number(spent.cost) if is_counted else None,
            "budget": budget,
            "budget_remaining": money.as_number(min(money_left)) if money_left else None,
            "resets": periods.timestamp(periods.end_of(period)),
        }
    return shown
