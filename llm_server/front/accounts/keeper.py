"""Keeps this front in step with the records, so that no request has to wait for them."""

import contextlib
import logging
from collections.abc import Iterator
from typing import NoReturn

import gevent
from gevent.event import Event
from gevent.lock import RLock

from llm_server.front.accounts.quotas import over_quota
from llm_server.front.accounts.tally import Tally
from llm_server.front.gateway import Gateway
from llm_server.front.identity import Caller
from llm_server.front.outcome import Outcome
from llm_server.records import backup, home, ledger
from llm_server.records.roster import Roster, change_roster, read_roster
from llm_server.records.store import Meta, RecordsUnavailable, Store, records_url
from llm_server.wire.errors import ApiError

log = logging.getLogger(__name__)

SYNC_SECONDS = 0.5
REDIS_SECONDS = 2
LONGEST_WAIT_FOR_SYNC = 1


class Keeper:
    def __init__(self, gateway: Gateway) -> None:
        self.store = Store(records_url(gateway.settings.current), REDIS_SECONDS)
        self.tally = Tally()
        self.has_read = Event()
        self._gateway = gateway
        self._access = gateway.identifier.access
        self._turn = RLock()
        self._next_sync = Event()
        self._problems: dict[str, str] = {}  # step -> why it last failed
        self._swept_for: tuple[object, ...] = ()

    def start(self) -> None:
        self._access.has_had_keys = home.has_had_keys(self._gateway.settings.current.data_dir)
        self._access.wait_for_news = self._wait_for_sync
        gevent.spawn(self._sync_forever)
        self._wait_for_sync()

    def stop(self) -> None:
        with self._turn, self._logging_problems("write"):
            for _ in range(2):  # a batch that failed earlier, then the rest
                self.tally.send(self.store)

    def admit(self, caller: Caller) -> None:
        """A websocket's caller was identified long ago, so everything is checked again."""
        settings = self._gateway.settings.current
        self._access.confirm(caller.id, caller.address, caller.digest, settings)
        if refusal := over_quota(caller, settings, self.tally):
            raise refusal

    def count(self, outcome: Outcome) -> None:
        self.tally.count(outcome, self._gateway.settings.current.limits.tokens_per_day_per_ip is not None)

    def sync(self) -> None:
        """One pass. A Redis that refuses writes may still be read, so each step stands alone."""
        with self._turn:
            done, self._next_sync = self._next_sync, Event()
            has_spent = False
            with self._logging_problems("write"):
                self.tally.send(self.store)
            with self._logging_problems("read"):
                meta = self.store.read_meta()
                self._follow_roster(meta)
                has_spent = self.tally.catch_up(self.store, meta.tick)
                self.has_read.set()
                ledger.forget_old_addresses(self.store, meta)
            done.set()
            self._end_forbidden_requests(has_spent)

    def _sync_forever(self) -> NoReturn:
        while True:
            try:
                self.sync()
            except Exception:
                log.exception("Following the records failed; trying again")
            gevent.sleep(SYNC_SECONDS)

    def _wait_for_sync(self) -> None:
        self._next_sync.wait(LONGEST_WAIT_FOR_SYNC)

    def _follow_roster(self, meta: Meta) -> None:
        known = self._access.roster
        if known is None:
            self._settle_place()
        elif meta.revision == known.revision:
            return
        stored = read_roster(self.store)
        if known is not None and _repaired(stored, known) != stored:
            change_roster(self.store, lambda latest: _repaired(latest, known))
            log.warning("The records' Redis at %s lost keys or bans; this front has put them back.", self.store.where)
            stored = _repaired(read_roster(self.store), known)
        with self.store.parsing():
            self._access.apply(stored)
        if stored.keys:
            home.note_keys(self._gateway.settings.current.data_dir)

    def _settle_place(self) -> None:
        """Before any server had run, a command could not know that it would be `serve`, and used redis_url."""
        settings = self._gateway.settings.current
        is_private = home.is_private(settings)
        if is_private and home.last_place(settings.data_dir) == home.UNDECIDED:
            early = backup.take(Store(settings.queue_url, REDIS_SECONDS))
            change_roster(self.store, lambda roster: roster.merged_with(early.keys)[0].with_bans(early.bans))
            ledger.raise_to(self.store, early.usage)
        home.note_place(settings.data_dir, home.PRIVATE if is_private else self.store.where)

    def _end_forbidden_requests(self, has_spent: bool) -> None:
        """A ban or a revocation ends open requests. A used-up quota ends only those that still wait."""
        settings = self._gateway.settings.current
        rules = (self._access.roster, settings.banned)
        are_rules_new, self._swept_for = rules != self._swept_for, rules
        if not are_rules_new and not has_spent:
            return
        for exchange in list(self._gateway.exchanges.values()):
            caller, attempt = exchange.ticket.caller, exchange.attempt
            if are_rules_new and (reason := self._access.expulsion(caller.id, caller.address, caller.digest, settings)):
                exchange.abort(ApiError(409, reason.message, "cancelled"))
            has_not_begun = attempt is not None and attempt.is_waiting and exchange.transcript.is_empty
            if has_not_begun and (refusal := over_quota(caller, settings, self.tally)):
                exchange.abort(refusal)

    @contextlib.contextmanager
    def _logging_problems(self, step: str) -> Iterator[None]:
        """Logs an outage when it starts and when it ends."""
        try:
            yield
        except RecordsUnavailable as error:
            if error.cause not in self._problems.values():
                log.warning("%s", error.cause)
            self._problems[step] = error.cause
        else:
            if self._problems.pop(step, None) and not self._problems:
                log.info("The records' Redis at %s is back.", self.store.where)


def _repaired(stored: Roster, known: Roster) -> Roster:
    """Keys are never removed and revocations never undone, so whatever Redis lacks of them, it has lost."""
    merged, clashing = stored.merged_with(known.keys.values())
    merged = merged.with_keys(key.as_revoked() for key in clashing)
    has_gone_back = stored.origin != known.origin or stored.revision < known.revision
    return merged.with_bans(known.bans.values()) if has_gone_back else merged
