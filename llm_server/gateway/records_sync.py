"""Keeps this front in step with the records, so that no request has to wait for them."""

import collections
import contextlib
import logging
from collections.abc import Iterator

from gevent.event import Event
from gevent.lock import RLock

from llm_server.accounts.access import Access
from llm_server.accounts.caller import Caller
from llm_server.accounts.limits import over_quota
from llm_server.accounts.records import audit, backup, ledger, listings, location, migration, redis_keys, reloads
from llm_server.accounts.records.keys_and_bans import (
    Edit,
    KeysAndBans,
    Record,
    change_keys_and_bans,
    read_keys_and_bans,
    renamed_drains,
)
from llm_server.accounts.records.store import Meta, RecordsUnavailable, Store, records_url
from llm_server.gateway.open_requests import OpenRequests
from llm_server.protocol.errors import ApiError
from llm_server.queue.front_client import FrontClient
from llm_server.queue.news import Subscription
from llm_server.runtime.loops import start_loop
from llm_server.settings.live import LiveSettings
from llm_server.settings.memory import ways_on
from llm_server.settings.model import Settings
from llm_server.telemetry.outcome import Outcome
from llm_server.telemetry.usage import UsageBuffer

log = logging.getLogger(__name__)

SYNC_SECONDS = 0.5
REDIS_SECONDS = 2
LONGEST_WAIT_FOR_SYNC = 1
MOST_UNSAVED_READINGS = 100  # of the config file, while the records are away


class RecordsSync:
    def __init__(self, settings: LiveSettings, requests: OpenRequests, queue: FrontClient) -> None:
        url = records_url(settings.current)
        self.store = Store(url, REDIS_SECONDS)
        self.access = Access(self._wait_for_sync)
        self.usage = UsageBuffer(self.access.roster)
        self.has_read = Event()
        self.source = settings.source
        self._settings = settings
        self._requests = requests
        self._queue = queue
        self._lock = RLock()
        self._next_sync = Event()
        self._changed = Event()
        self._subscription = Subscription(url, redis_keys.CHANGES, lambda _: self._changed.set())
        self._problems: dict[str, str] = {}  # step -> why it last failed
        self._followed = 0  # the revision that `access` was last given
        self._settings_seen: Settings | None = None
        self._readings: collections.deque[reloads.Reading] = collections.deque(maxlen=MOST_UNSAVED_READINGS)
        self._swept_for: tuple[object, ...] = ()
        self._lets_nobody_in = False

    @property
    def problem(self) -> str | None:
        """Why the records cannot be read or written, for the admin."""
        if not self._problems:
            return None
        settings = self._settings.current
        is_disk_full = location.was_given_private(settings) and location.is_disk_full(settings.data_dir)
        cause = f"The disk under {settings.data_dir} is full." if is_disk_full else next(iter(self._problems.values()))
        return f"Keys, bans and usage cannot be saved. {cause}"

    def start(self) -> None:
        self.access.has_had_keys = location.has_had_keys(self._settings.current.data_dir)
        if self.access.has_had_keys:
            self._settings.note_keys()
        self._subscription.start()
        start_loop("Following the records", self.sync, SYNC_SECONDS, wake=self._changed)
        self._wait_for_sync()

    def flush(self) -> None:
        with self._lock, self._logging_problems("write"):
            for _ in range(2):  # a batch that failed earlier, then the rest
                self.usage.send(self.store)

    def admit(self, caller: Caller) -> None:
        """Refuses a caller who may not begin a request now. A websocket's caller may have been identified long ago."""
        self.access.confirm(caller, self._settings.current)
        if refusal := over_quota(caller, self._settings.current, self.usage.spent):
            raise refusal

    def count(self, outcome: Outcome) -> None:
        self.usage.count(outcome)

    def names_of(self, user_ids: list[str]) -> dict[str, str]:
        """These people's names, as far as known. One whose first request is still open here has no record yet."""
        callers = (inference.prepared.caller for inference in self._requests)
        names = {caller.user_id: caller.user_name for caller in callers if caller.user_id}
        if "read" not in self._problems:
            with contextlib.suppress(RecordsUnavailable):
                names |= listings.names_of(self.store, self.access.keys_and_bans, user_ids)
        return names

    def sync(self) -> None:
        """One pass. A Redis that refuses writes may still be read, so each step stands alone."""
        with self._lock:
            done, self._next_sync = self._next_sync, Event()
            self._notice_reload()
            with self._logging_problems("write"):
                if self._problems or not self.has_read.is_set():  # Redis may also come back from an old snapshot
                    migration.migrate(self.store)
                self.usage.send(self.store)
                while self._readings:
                    self._readings[0].note(self.store)
                    self._readings.popleft()
                if self._problems or self.store.has_failed_a_write:  # only a write can show that writes work again
                    ledger.try_a_write(self.store)
            with self._logging_problems("read"):
                meta = self.store.read_meta()
                self._follow_keys_and_bans(meta)
                self.usage.catch_up(self.store, meta.tick)
                self.has_read.set()
                self._confirm(meta)
                ledger.forget_past_totals(self.store, meta)
            done.set()
            self._end_forbidden_requests()
            self._warn_of_a_lack_of_keys()

    def _notice_reload(self) -> None:
        old, new = self._settings_seen, self._settings.current
        if new is not old and self.source.path:
            self._readings.append(reloads.reading_of(self.source.path, old, new))
        self._settings_seen = new

    def _warn_of_a_lack_of_keys(self) -> None:
        was_so, self._lets_nobody_in = self._lets_nobody_in, self.access.lets_nobody_in(self._settings.current)
        if self._lets_nobody_in and not was_so:
            why = f", since {reason}" if (reason := self._settings.why_closed) else ""
            log.warning("There are no keys, and clients need one%s. %s", why, ways_on(self.source))

    def _confirm(self, meta: Meta) -> None:
        """A command waits for this before it says that its change is in force."""
        if self.access.keys_and_bans and meta.followed != self._followed:
            with contextlib.suppress(RecordsUnavailable):  # the next pass tries a write, and logs why it fails
                ledger.note_followed(self.store, self._followed)

    def _wait_for_sync(self) -> None:
        self._next_sync.wait(LONGEST_WAIT_FOR_SYNC)

    def _follow_keys_and_bans(self, meta: Meta) -> None:
        known = self.access.keys_and_bans
        if known is None:
            self._settle_place()
        elif meta.revision == known.revision == self._followed and known is self.store.copy:
            return
        stored = read_keys_and_bans(self.store)
        if known is not None and known is not stored and _repairs(stored, known):
            stored = change_keys_and_bans(self.store, audit.server_actor(), lambda latest: _repairs(latest, known))
            log.warning("The records' Redis at %s lost keys or bans; this front has put them back.", self.store.where)
        if known is None and renamed_drains(stored, cluster := self._settings.current.cluster):
            stored = change_keys_and_bans(self.store, audit.server_actor(), lambda now: renamed_drains(now, cluster))
        with self.store.parsing():
            self.access.apply(stored)
        self._followed = stored.revision
        self._queue.follow_drains(stored.revision, stored.drained)
        for backend in self._settings.current.cluster if known is None else ():
            if backend.id in stored.drained:
                log.warning("Backend %s is still drained. Resume it on the admin page.", backend.label)
        if stored.keys:
            location.note_keys(self._settings.current.data_dir)
            self._settings.note_keys()

    def _settle_place(self) -> None:
        """Notes where the records are. A first `serve` also fetches those that earlier commands put in redis_url."""
        settings = self._settings.current
        is_private = location.was_given_private(settings)
        if is_private and location.last_place(settings.data_dir) == location.UNDECIDED:
            migration.migrate(shared := Store(settings.queue_url, REDIS_SECONDS))
            backup.restore(self.store, backup.take(shared), audit.server_actor(), skips_clashes=True)
        location.note_place(settings.data_dir, location.PRIVATE if is_private else self.store.where)

    def _end_forbidden_requests(self) -> None:
        """A ban or a revocation ends open requests."""
        settings = self._settings.current
        rules = (self.access.keys_and_bans, self._followed, settings.banned)
        are_rules_new, self._swept_for = rules != self._swept_for, rules
        for inference in self._requests if are_rules_new else ():
            if reason := self.access.ban_or_revocation(inference.prepared.caller, settings):
                inference.abort(ApiError(409, reason.message, "cancelled"))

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


def _repairs(stored: KeysAndBans, known: KeysAndBans) -> list[Edit]:
    """The edits that put back what Redis has lost. Keys, members and tokens stay, and so do revocations."""
    has_gone_back = stored.origin != known.origin or stored.revision < known.revision
    lasting: list[Record] = [*known.keys.values(), *known.members.values(), *known.join_tokens.values()]
    edits, clashing = stored.missing_from(known if has_gone_back else lasting, "repair")
    return [*edits, *(Edit("repair", key.as_revoked()) for key in clashing)]
