"""The managed keys, the bans and the drained backends: reading them, changing them, and merging two copies."""

import dataclasses
import json
import random
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from llm_server.protocol.jsonio import Json
from llm_server.records import periods, redis_keys
from llm_server.records.store import RecordsUnavailable, Store
from llm_server.records.validation import as_key
from llm_server.settings.model import Key

SECONDS_TO_TRY_A_CHANGE = 10


@dataclass(frozen=True)
class ManagedKey:
    sha256: str
    name: str
    hint: str  # the key's last characters
    created: str
    revoked: str | None
    version: int  # counts its changes, so that the later of two copies can be told
    terms: Json

    @cached_property
    def key(self) -> Key:
        return as_key(self.name, self.sha256, self.terms)

    def as_revoked(self) -> "ManagedKey":
        return dataclasses.replace(self, revoked=self.revoked or periods.timestamp())


@dataclass(frozen=True)
class Ban:
    client: str  # "key:NAME" or "ip:NETWORK"
    reason: str
    created: str


@dataclass(frozen=True)
class KeysAndBans:
    keys: Mapping[str, ManagedKey] = field(default_factory=dict)  # by SHA-256; revoked ones stay
    bans: Mapping[str, Ban] = field(default_factory=dict)  # by client
    drained: frozenset[str] = frozenset()  # ids of backends
    origin: int = 0
    revision: int = 0

    @cached_property
    def by_name(self) -> dict[str, ManagedKey]:
        """A revoked key's name may be given again. The key in force stands for the name, else the last revoked."""
        return {key.name: key for key in sorted(self.keys.values(), key=lambda key: (not key.revoked, key.revoked))}

    def with_keys(self, changed: Iterable[ManagedKey]) -> "KeysAndBans":
        return dataclasses.replace(self, keys={**self.keys, **{key.sha256: key for key in changed}})

    def with_bans(self, added: Iterable[Ban]) -> "KeysAndBans":
        return dataclasses.replace(self, bans={**{ban.client: ban for ban in added}, **self.bans})

    def with_drained(self, backends: Iterable[str], drained: bool) -> "KeysAndBans":
        changed = self.drained.union(backends) if drained else self.drained.difference(backends)
        return dataclasses.replace(self, drained=changed)

    def merged_with(self, others: Iterable[ManagedKey]) -> tuple["KeysAndBans", list[ManagedKey]]:
        """A revocation always stands; else the later copy does. Keys whose name is in use here come back apart."""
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


def read_keys_and_bans(store: Store) -> KeysAndBans:
    meta, (stored_keys, stored_bans, stored_drains) = store.read(
        ("HGETALL", redis_keys.KEYS), ("HGETALL", redis_keys.BANS), ("SMEMBERS", redis_keys.DRAINED)
    )
    with store.parsing():
        managed = [ManagedKey(**json.loads(record)) for record in stored_keys.values()]
        bans = [Ban(**json.loads(record)) for record in stored_bans.values()]
        drained = frozenset(backend.decode() for backend in stored_drains)
    return KeysAndBans(drained=drained, origin=meta.origin, revision=meta.revision).with_keys(managed).with_bans(bans)


def change_keys_and_bans(store: Store, change: Callable[[KeysAndBans], KeysAndBans]) -> tuple[KeysAndBans, KeysAndBans]:
    """Stores all of the change or none of it. `change` may run more than once. Returns before and after."""
    deadline = time.monotonic() + SECONDS_TO_TRY_A_CHANGE
    with store.changing:
        while time.monotonic() < deadline:
            before = read_keys_and_bans(store)
            after = change(before)
            difference = {
                "keys": _changed_records(before.keys, after.keys),
                "bans": _changed_records(before.bans, after.bans),
                "lifted": list(before.bans.keys() - after.bans.keys()),
                "drained": list(after.drained - before.drained),
                "resumed": list(before.drained - after.drained),
            }
            if not any(difference.values()):
                return before, after
            if store.write(
                "change",
                [redis_keys.KEYS, redis_keys.BANS, redis_keys.DRAINED, redis_keys.CHANGES],
                before.revision,
                difference,
            ):
                return before, after
            time.sleep(random.uniform(0, 0.02))
    raise RecordsUnavailable(f"The records at {store.where} are too busy to change. Try again.")


def _changed_records(before: Mapping[str, ManagedKey | Ban], after: Mapping[str, ManagedKey | Ban]) -> dict[str, str]:
    return {name: json.dumps(dataclasses.asdict(new)) for name, new in after.items() if before.get(name) != new}
