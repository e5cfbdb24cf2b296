"""This front's usage on its way to the records, and what each caller has used and has left as far as it knows."""

import secrets
from collections.abc import Sequence

from llm_server.accounts.records import ledger, periods
from llm_server.accounts.records.grants import Account
from llm_server.accounts.records.store import Store
from llm_server.accounts.roster import Roster
from llm_server.protocol.jsonio import Json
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
        self._tick = 0
        self._day = ""

    def count(self, outcome: Outcome) -> None:
        if outcome.model is None:
            return
        if outcome.batch and not outcome.had_slot:  # a line may be turned away many times first
            return
        caller, usage, batch = outcome.caller, outcome.usage, self._open
        day, month = periods.current()
        key = caller.key.name if caller.key else None
        source = ledger.Source(key, outcome.model, caller.user_id or None, caller.group, outcome.backend)
        counts = batch.usage.setdefault((day, source), [0, 0, 0, 0, 0])
        counts[0] += 1
        counts[1] += usage.prompt
        counts[2] += usage.generated
        counts[3] += outcome.result in ("error", "refused")
        counts[4] += usage.estimated
        if caller.user_id:
            batch.users[caller.user_id] = ledger.User(caller.user_name, caller.user_email, day)
        tokens = usage.prompt + usage.generated
        for account in caller.accounts:  # even for no tokens, since the month's totals are how fronts count users
            for period in (day, month) if caller.key else (day,) if account.per_day and tokens else ():
                batch.spent[period, account.id] = batch.spent.get((period, account.id), 0) + tokens

    def spent(self, period: str, client: str) -> int:
        entry = (period, client)
        return self._stored.get(entry, 0) + self._sealed.spent.get(entry, 0) + self._open.spent.get(entry, 0)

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
        for entry, tokens in self._sealed.spent.items():
            self._stored[entry] = self._stored.get(entry, 0) + tokens

    def catch_up(self, store: Store, tick: int) -> None:
        """Reads the totals that any front has changed."""
        running = periods.current()
        starts_over = running[0] != self._day or tick < self._tick
        if tick == self._tick and not starts_over and not self._sealed.usage:
            return
        changed: ledger.Spent = {}
        for period in running:
            changed |= ledger.read_spent_since(store, period, 0 if starts_over else self._tick)
        if starts_over:
            self._stored.clear()
        self._stored.update(changed)
        self._roster.learn(account for period, account in changed if period == running[1])
        self._tick, self._day = tick, running[0]
        if self._is_sealed_stored:
            self._sealed = ledger.UsageBatch()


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
