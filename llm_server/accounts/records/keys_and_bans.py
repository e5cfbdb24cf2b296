"""Managed keys and groups, members, bans and drained backends: reading them, changing them, and merging two copies."""

import dataclasses
import json
import random
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from llm_server.accounts.records import periods, redis_keys
from llm_server.accounts.records.slices import in_slices
from llm_server.accounts.records.store import RecordsUnavailable, Store
from llm_server.accounts.records.validation import as_key
from llm_server.protocol.jsonio import Json
from llm_server.settings.model import Group, Key

SECONDS_TO_TRY_A_CHANGE = 10
_HASHES = (redis_keys.KEYS, redis_keys.BANS, redis_keys.GROUPS, redis_keys.MEMBERS)


@dataclass(frozen=True)
class ManagedKey:
    sha256: str
    name: str
    hint: str  # the key's last characters
    created: str
    revoked: str | None
    version: int  # counts its changes, so that the later of two copies can be told
    terms: Json
    owner: str | None = None  # the member who made it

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


@dataclass(frozen=True)
class Ban:
    client: str  # "key:NAME", "group:NAME", "ip:NETWORK" or a user's id
    reason: str
    created: str


Record = ManagedKey | Ban | ManagedGroup | Member
Versioned = TypeVar("Versioned", ManagedGroup, Member)
T = TypeVar("T")


@dataclass(frozen=True)
class KeysAndBans:
    keys: Mapping[str, ManagedKey] = field(default_factory=dict)  # by SHA-256; revoked ones stay
    bans: Mapping[str, Ban] = field(default_factory=dict)  # by client
    groups: Mapping[str, ManagedGroup] = field(default_factory=dict)  # by name
    members: Mapping[str, Member] = field(default_factory=dict)  # by id
    drained: frozenset[str] = frozenset()  # ids of backends
    origin: int = 0
    revision: int = 0

    @cached_property
    def by_name(self) -> dict[str, ManagedKey]:
        """The key that stands for each name: the one in force, else the last that was revoked."""
        return {key.name: key for key in sorted(self.keys.values(), key=lambda key: (not key.revoked, key.revoked))}

    def with_keys(self, changed: Iterable[ManagedKey]) -> "KeysAndBans":
        return dataclasses.replace(self, keys={**self.keys, **{key.sha256: key for key in changed}})

    def with_bans(self, added: Iterable[Ban]) -> "KeysAndBans":
        return dataclasses.replace(self, bans={**{ban.client: ban for ban in added}, **self.bans})

    def with_groups(self, groups: Iterable[ManagedGroup]) -> "KeysAndBans":
        """Of two copies, the later stands."""
        return dataclasses.replace(self, groups=_later(self.groups, {group.name: group for group in groups}))

    def with_members(self, members: Iterable[Member]) -> "KeysAndBans":
        """Of two copies, the later stands."""
        return dataclasses.replace(self, members=_later(self.members, {member.id: member for member in members}))

    def with_drained(self, backends: Iterable[str], drained: bool) -> "KeysAndBans":
        changed = self.drained.union(backends) if drained else self.drained.difference(backends)
        return dataclasses.replace(self, drained=changed)

    def merged_with(self, others: Iterable[ManagedKey]) -> tuple["KeysAndBans", list[ManagedKey]]:
        """Adds another copy's keys, and returns apart those whose name is in use here.

        Of two copies of one key, a revoked one stands, and else the later.
        """
        known, new = [], []
        for other in others:
            if (own := self.keys.get(other.sha256)) is None:
                new.append(other)
            elif (bool(other.revoked), other.version) > (bool(own.revoked), own.version):
                known.append(other)
        merged = self.with_keys(known)
        taken = {key.name for key in merged.keys.values() if not key.revoked}
        clashing = [key for key in new if not key.revoked and key.name in taken]
        return merged.with_keys(key for key in new if key.revoked or key.name not in taken), clashing


def _later(own: Mapping[str, Versioned], others: Mapping[str, Versioned]) -> dict[str, Versioned]:
    newer = {name: other for name, other in others.items() if name not in own or other.version > own[name].version}
    return {**own, **newer}


def read_keys_and_bans(store: Store) -> KeysAndBans:
    meta, (drained, keys, bans, groups, members) = store.read(
        ("SMEMBERS", redis_keys.DRAINED), *(("HGETALL", name) for name in _HASHES)
    )

    def parse(kind: Callable[..., T], stored: dict[bytes, bytes]) -> dict[str, T]:
        return {name.decode(): kind(**json.loads(record)) for name, record in in_slices(stored.items())}

    with store.parsing():
        return KeysAndBans(
            keys=parse(ManagedKey, keys),
            bans=parse(Ban, bans),
            groups=parse(ManagedGroup, groups),
            members=parse(Member, members),
            drained=frozenset(backend.decode() for backend in drained),
            origin=meta.origin,
            revision=meta.revision,
        )


def change_keys_and_bans(store: Store, change: Callable[[KeysAndBans], KeysAndBans]) -> tuple[KeysAndBans, KeysAndBans]:
    """Stores all of the change or none of it. `change` may run more than once. Returns before and after."""
    deadline = time.monotonic() + SECONDS_TO_TRY_A_CHANGE
    with store.changing:
        while time.monotonic() < deadline:
            before = read_keys_and_bans(store)
            after = change(before)
            if after == before:
                return before, after
            difference = {
                "hashes": [
                    _difference(before.keys, after.keys),
                    _difference(before.bans, after.bans),
                    _difference(before.groups, after.groups),
                    _difference(before.members, after.members),
                ],
                "drained": list(after.drained - before.drained),
                "resumed": list(before.drained - after.drained),
            }
            if store.write("change", [redis_keys.DRAINED, redis_keys.CHANGES, *_HASHES], before.revision, difference):
                return before, after
            time.sleep(random.uniform(0, 0.02))
    raise RecordsUnavailable(f"The records at {store.where} are too busy to change. Try again.")


def _difference(before: Mapping[str, Record], after: Mapping[str, Record]) -> Json:
    changed = ((name, new) for name, new in after.items() if before.get(name) is not new)
    return {
        "changed": {name: json.dumps(dataclasses.asdict(new)) for name, new in in_slices(changed)},
        "removed": list(before.keys() - after.keys()),
    }
