"""The records that decide access: keys, groups, members, links, bans, join tokens and drains.

A process reads them once, and then follows a log of edits. So a change costs the same however many there are.
"""

import collections
import dataclasses
import json
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

from llm_server.accounts.records import audit, periods, redis_keys
from llm_server.accounts.records.slices import in_slices
from llm_server.accounts.records.store import RecordsUnavailable, Store
from llm_server.accounts.records.validation import as_key
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.settings.model import Backend, Group, JoinToken, Key, Settings

SECONDS_TO_TRY_A_CHANGE = 10
MOST_LOGGED = 2000  # a process that is further behind reads everything again
MOST_EDITS_A_DAY = 2000  # by one group's admin, who could otherwise push everything else out of the audit trail
_NOT_AUDITED = frozenset(
    {"id", "name", "client", "sha256", "first_sha256", "holder_sha256", "created", "version", "terms"}
)


@dataclass(frozen=True)
class ManagedKey:
    """One secret of a key. Rotating the key revokes this record, and adds another of the same name."""

    sha256: str
    name: str
    hint: str  # the key's last characters
    created: str
    revoked: str | None
    version: int  # counts its changes, so that the later of two copies can be told
    terms: Json
    owner: str | None = None  # the member who made it
    first_sha256: str | None = None  # of the secret that the key was made with, if this is a later one
    grace_ends: float | None = None  # once another secret has replaced this one: until when it still works
    holder_sha256: str | None = None  # of the secret whose stored things it opens, once a group's admin has rotated it

    @property
    def id(self) -> str:
        return self.sha256

    @property
    def target(self) -> str:
        return f"key:{self.name}"

    @property
    def identity(self) -> str:
        """What all the secrets of one key have in common."""
        return self.first_sha256 or self.sha256

    @property
    def holder(self) -> str:
        """The secret's hash that stands for whose its stored things are."""
        return self.holder_sha256 or self.identity

    @cached_property
    def key(self) -> Key:
        return as_key(self.name, self.sha256, self.terms)

    def as_revoked(self) -> "ManagedKey":
        return dataclasses.replace(self, revoked=self.revoked or periods.timestamp())


@dataclass(frozen=True)
class ManagedGroup:
    name: str
    created: str
    version: int
    terms: Json

    @property
    def id(self) -> str:
        return self.name

    @property
    def target(self) -> str:
        return f"group:{self.name}"

    @cached_property
    def group(self) -> Group:
        return Group.model_validate({**self.terms, "name": self.name})


@dataclass(frozen=True)
class Member:
    """A person who has signed in, as the provider last described them."""

    id: str  # "user:HASH", of the provider and its id for them
    name: str
    email: str  # empty unless the provider vouches for it
    groups: list[str]  # the provider's
    signed_in: str  # the last day on which they did
    version: int

    @property
    def target(self) -> str:
        return self.id


@dataclass(frozen=True)
class Link:
    """Clients who are one person."""

    id: str  # the user's id under which they are counted
    clients: list[str]  # "key:NAME", or a user's id
    created: str

    @property
    def target(self) -> str:
        return self.id


@dataclass(frozen=True)
class Ban:
    client: str  # "key:NAME", "group:NAME", "ip:NETWORK" or a user's id
    reason: str
    created: str

    @property
    def id(self) -> str:
        return self.client

    @property
    def target(self) -> str:
        return self.client


@dataclass(frozen=True)
class ManagedToken:
    sha256: str
    name: str
    hint: str
    created: str
    revoked: str | None
    terms: Json

    @property
    def id(self) -> str:
        return self.sha256

    @property
    def target(self) -> str:
        return f"join_token:{self.name}"

    @cached_property
    def token(self) -> JoinToken:
        return JoinToken.model_validate({**self.terms, "name": self.name, "token_sha256": self.sha256})


@dataclass(frozen=True)
class Drain:
    id: str  # of a backend

    @property
    def target(self) -> str:
        return f"backend:{self.id}"


Record = ManagedKey | ManagedGroup | Member | Link | Ban | ManagedToken | Drain
# A table's name is its attribute of KeysAndBans, and the end of its Redis key.
TABLES = MappingProxyType(
    {
        "keys": ManagedKey,
        "groups": ManagedGroup,
        "members": Member,
        "links": Link,
        "bans": Ban,
        "join_tokens": ManagedToken,
        "drained": Drain,
    }
)
_TABLE_OF = MappingProxyType({kind: table for table, kind in TABLES.items()})


class Edit(NamedTuple):
    action: str  # as the audit trail names it, such as "key.add". Empty for what is nobody's decision
    record: Record
    removes: bool = False
    details: Json | None = None  # what the trail shows beside the fields that changed


class KeysAndBans:
    """One process's copy. It changes in place, so take a list of a table before a pass that lets others run."""

    def __init__(self, records: Iterable[Record] = (), origin: int = 0, revision: int = 0) -> None:
        self.origin = origin
        self.revision = revision
        self.keys: dict[str, ManagedKey] = {}  # revoked ones stay
        self.groups: dict[str, ManagedGroup] = {}
        self.members: dict[str, Member] = {}
        self.links: dict[str, Link] = {}
        self.bans: dict[str, Ban] = {}
        self.join_tokens: dict[str, ManagedToken] = {}  # revoked ones stay
        self.drained: dict[str, Drain] = {}
        self.by_name: dict[str, ManagedKey] = {}  # the key in force, else the last that was revoked
        self.link_of: dict[str, Link] = {}  # by its id, and by each of its clients
        self.changes_to_bans = 0
        self._keys_with: dict[tuple[str, str | None], dict[str, ManagedKey]] = collections.defaultdict(dict)
        for record in in_slices(records):
            self.put(_TABLE_OF[type(record)], record.id, record)

    def __iter__(self) -> Iterator[Record]:
        return iter([record for table in TABLES for record in self.table(table).values()])

    def table(self, name: str) -> dict[str, Record]:
        records: dict[str, Record] = getattr(self, name)
        return records

    def stored_as(self, record: Record) -> Record | None:
        return self.table(_TABLE_OF[type(record)]).get(record.id)

    def keys_with(self, field: str, value: str) -> list[ManagedKey]:
        """Those with this `name`, `identity`, `owner` or own `group`, revoked ones too."""
        return list(self._keys_with.get((field, value), {}).values())

    def current(self, digest: str) -> ManagedKey | None:
        """The record that stands for the key of this secret now."""
        key = self.keys.get(digest)
        return key if key is None or key.grace_ends is None else _current_of(self.keys_with("identity", key.identity))

    def tokens_in_force(self) -> list[ManagedToken]:
        return [token for token in self.join_tokens.values() if not token.revoked]

    def bans_any(self, clients: Iterable[str]) -> bool:
        """Whether a ban holds for any of these, or for a client who is the same person."""
        for client in clients if self.bans else ():
            link = self.link_of.get(client)
            if not self.bans.keys().isdisjoint((link.id, *link.clients) if link else (client,)):
                return True
        return False

    def put(self, table: str, record_id: str, record: Record | None) -> None:
        """Sets or removes a record, in this copy alone."""
        old = self.table(table).pop(record_id, None)
        if isinstance(old, ManagedKey):
            for index in _indexes_of(old):
                del self._keys_with[index][old.sha256]
        elif isinstance(old, Link):
            for client in (old.id, *old.clients):
                if self.link_of.get(client) is old:
                    del self.link_of[client]
        if record is not None:
            self.table(table)[record_id] = record
        if isinstance(record, ManagedKey):
            for index in _indexes_of(record):
                self._keys_with[index][record.sha256] = record
            self.by_name[record.name] = _current_of(self.keys_with("name", record.name))
        elif isinstance(record, Link):
            self.link_of |= dict.fromkeys((record.id, *record.clients), record)
        self.changes_to_bans += table == "bans"

    def missing_from(self, others: Iterable[Record], action: str = "") -> tuple[list[Edit], list[ManagedKey]]:
        """The edits that add what another copy has, and apart from them its keys whose name is in use here.

        Of two copies of one record, a revoked one stands, and else the later.
        """
        newer = [other for other in in_slices(others) if _is_newer(other, self.stored_as(other))]
        ending = {key.sha256 for key in newer if isinstance(key, ManagedKey) and key.revoked}
        edits, clashing = [], []
        for other in in_slices(newer):
            if isinstance(other, Link) and not self.link_of.keys().isdisjoint(other.clients):
                continue
            if isinstance(other, ManagedKey) and not other.revoked and other.sha256 not in self.keys:
                if any(key.revoked and key.grace_ends is None for key in self.keys_with("identity", other.identity)):
                    other = other.as_revoked()
                elif (own := self.by_name.get(other.name)) and not own.revoked and own.sha256 not in ending:
                    clashing.append(other)
                    continue
            edits.append(Edit("" if isinstance(other, Member) else action, other))
        return edits, clashing


def _indexes_of(key: ManagedKey) -> list[tuple[str, str | None]]:
    fields = {"name": key.name, "identity": key.identity, "owner": key.owner, "group": key.terms.get("group")}
    return [index for index in fields.items() if index[1] is not None]


def _current_of(keys: Iterable[ManagedKey]) -> ManagedKey:
    return max(keys, key=lambda key: (not key.revoked, key.grace_ends is None, key.revoked or ""))


def _is_newer(other: Record, own: Record | None) -> bool:
    def age(record: Record) -> tuple[bool, int]:
        return bool(getattr(record, "revoked", None)), getattr(record, "version", 0)

    return own is None or age(other) > age(own)


def drain_edits(stored: KeysAndBans, backend_id: str, drained: bool, label: str) -> list[Edit]:
    edit = Edit("backend.drain" if drained else "backend.resume", Drain(backend_id), not drained, {"name": label})
    return [] if (backend_id in stored.drained) == drained else [edit]


def renamed_drains(stored: KeysAndBans, cluster: Sequence[Backend]) -> list[Edit]:
    """The edits that carry over what 0.2.0 had drained under an id that did not yet name the backend's machine."""
    ids = {backend.id for backend in cluster}
    moves = [(old, each) for each in cluster for old in each.ids_in_0_2_0 - ids if old in stored.drained]
    moves = [(old, each) for old, each in moves if each.location != each.public_url]
    return [edit for old, each in moves for edit in (Edit("", Drain(old), removes=True), Edit("", Drain(each.id)))]


def read_keys_and_bans(store: Store) -> KeysAndBans:
    """The store's copy, brought up to date. It is a new object only where the log does not reach back to the last."""
    with store.changing:
        return _catch_up(store)[0]


def change_keys_and_bans(store: Store, by: audit.Actor, plan: Callable[[KeysAndBans], Iterable[Edit]]) -> KeysAndBans:
    """Stores all of the edits, with their entries in the audit trail, or none. `plan` may run more than once."""
    deadline = time.monotonic() + SECONDS_TO_TRY_A_CHANGE
    with store.changing:
        while time.monotonic() < deadline:
            stored, now = _catch_up(store)
            edits = [edit for edit in plan(stored) if edit.removes or edit.record != stored.stored_as(edit.record)]
            if not edits or _write(store, by, stored, dict(enumerate(edits, max(now, stored.revision + 1)))):
                return stored
            time.sleep(random.uniform(0, 0.02))
    raise RecordsUnavailable(f"The records at {store.where} are too busy to change. Try again.")


class Editor:
    """What an admin reads and changes one kind of record with. Mistakes raise ApiError."""

    def __init__(self, store: Store, settings: Settings, by: audit.Actor) -> None:
        self._store = store
        self._settings = settings
        self._by = by

    def _read(self) -> KeysAndBans:
        return read_keys_and_bans(self._store)

    def _apply(self, plan: Callable[[KeysAndBans], Iterable[Edit]]) -> KeysAndBans:
        return change_keys_and_bans(self._store, self._by, plan)


def _write(store: Store, by: audit.Actor, stored: KeysAndBans, edits: dict[int, Edit]) -> bool:
    """Each edit has a revision of its own. They come from the clock, so a Redis that lost data repeats none."""
    content = audit.script_input(
        audit.entry(revision, by, edit.action, edit.record.target, _changes_by(edit, stored))
        for revision, edit in edits.items()
        if edit.action
    )
    if by.groups is not None:
        content["allowance"] = _allowance(store, by, len(content["entries"]))
    content["most_logged"] = MOST_LOGGED
    content["edits"] = [
        (str(revision), redis_keys.PREFIX + _TABLE_OF[type(record)], record.id, "" if removes else _encode(record))
        for revision, (_, record, removes, _) in in_slices(edits.items())
    ]
    names = [redis_keys.AUDIT, redis_keys.LOG, redis_keys.DRAINED, redis_keys.CHANGES]
    if store.write("change", names, stored.revision, content) == "stale":
        return False
    for edit in edits.values():
        stored.put(_TABLE_OF[type(edit.record)], edit.record.id, None if edit.removes else edit.record)
    stored.revision = max(edits)
    stored.origin = stored.origin or stored.revision
    return True


def _allowance(store: Store, by: audit.Actor, wanted: int) -> Json:
    key = f"{redis_keys.AUDITED}{periods.current()[0]}:{by.id}"
    if int(store.call("GET", key) or 0) + wanted > MOST_EDITS_A_DAY:
        message = f"A group's admin may make {MOST_EDITS_A_DAY:,} changes to keys in a day. Ask the server's admin."
        raise ApiError(429, message, "too_many_changes")
    return {"key": key, "most": MOST_EDITS_A_DAY, "seconds": periods.SECONDS_PER_DAY}


def _changes_by(edit: Edit, stored: KeysAndBans) -> Json:
    def shown(record: Record | None) -> Json:
        fields = dataclasses.asdict(record) if record else {}
        terms = fields.get("terms", {})
        return {**{name: value for name, value in fields.items() if value and name not in _NOT_AUDITED}, **terms}

    record = edit.record
    before = stored.stored_as(record) or (stored.current(record.identity) if isinstance(record, ManagedKey) else None)
    return audit.differences(shown(before), shown(None if edit.removes else record) | (edit.details or {}))


def _encode(record: Record) -> str:
    return json.dumps(dataclasses.asdict(record))


def _catch_up(store: Store) -> tuple[KeysAndBans, int]:
    """The store's copy, and the time by Redis's clock."""
    stored: KeysAndBans | None = store.copy
    if stored is not None:
        sizes = (("SCARD" if table == "drained" else "HLEN", redis_keys.PREFIX + table) for table in TABLES)
        meta, (now, log, *lengths) = store.read(("TIME",), ("XRANGE", redis_keys.LOG, stored.revision, "+"), *sizes)
        if len(log) > 1 and log[0][0] == b"%d-0" % stored.revision:
            with store.parsing():
                edits = [_read_edit(*fields.popitem()) for _, fields in in_slices(log[1:])]
            for edit in edits:  # all at once, so that no request sees half a change
                stored.put(*edit)
            stored.revision = meta.revision
        if stored.revision == meta.revision and lengths == [len(stored.table(table)) for table in TABLES]:
            return stored, now[0] * audit.MICROSECONDS + now[1]
    whole = (("SMEMBERS" if table == "drained" else "HVALS", redis_keys.PREFIX + table) for table in TABLES)
    meta, (now, *tables) = store.read(("TIME",), *whole)
    records: Iterable[Any] = (
        Drain(text.decode()) if kind is Drain else kind(**json.loads(text))
        for kind, texts in zip(TABLES.values(), tables, strict=True)
        for text in texts
    )
    with store.parsing():
        store.copy = KeysAndBans(records, meta.origin, meta.revision)
    return store.copy, now[0] * audit.MICROSECONDS + now[1]


def _read_edit(key: bytes, logged: bytes) -> tuple[str, str, Record | None]:
    table, (record_id, text) = key.decode().removeprefix(redis_keys.PREFIX), json.loads(logged)
    return table, record_id, TABLES[table](**json.loads(text)) if text else None
