"""Whose a stored thing is. A key's name cannot say, since another key may have the name later."""

import hashlib
import json
import math
from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

from llm_server.accounts.records.keys_and_bans import KeysAndBans, read_keys_and_bans
from llm_server.accounts.records.redis_keys import PREFIX
from llm_server.accounts.records.slices import in_slices
from llm_server.accounts.records.store import Store
from llm_server.settings.model import Settings

NAME_HOLDERS = PREFIX + "name-holders:1"  # JSON: a hash of a key's name and holder -> Unix time


class Owner(NamedTuple):
    client: str  # whose room it takes: "key:NAME", "ip:ADDRESS" or a member's id
    user: str  # `Principal.person`. Release 0.2.0 put `Caller.user` here, which is shorter


def holder_id(digest: str, member_id: str | None) -> str:
    """Who holds a key: the member who made it, or else whoever was given it. It is stored, so it must never change.

    `digest` is `ManagedKey.holder`, or the hash of a key in the config file.
    """
    return member_id or opaque_id("key", digest)


def opaque_id(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class NameHolders:
    """Release 0.2.0 stored things under a key's name. They belong to whoever held that name at the upgrade."""

    def __init__(self, store: Store, settings: Callable[[], Settings]) -> None:
        self._store = store
        self._settings = settings
        self._since: dict[str, float] | None = None

    def since(self, client: str, holder: str) -> float:
        """From when on the things under this name are this holder's. May raise RecordsUnavailable."""
        return self.settle().get(opaque_id(client, holder), math.inf)

    def settle(self) -> dict[str, float]:
        """The first front to get here notes them, once and for all."""
        if self._since is None:
            if (named := self._store.call("GET", NAME_HOLDERS)) is None:
                name_holders = _holders_among(read_keys_and_bans(self._store), self._settings())
                self._store.call("SET", NAME_HOLDERS, json.dumps(name_holders), "NX")
                named = self._store.call("GET", NAME_HOLDERS)
            with self._store.parsing():
                self._since = json.loads(named)
        return self._since


def _holders_among(stored: KeysAndBans, settings: Settings) -> dict[str, float]:
    def since(name: str, holder: str) -> float:
        """When the holder got the name. A second in which it changed hands may have been the other's."""
        made, given_up = [], []
        for key in stored.keys_with("name", name):
            if holder_id(key.holder, key.owner) == holder:
                made.append(datetime.fromisoformat(key.created).timestamp())
            elif key.revoked:
                given_up.append(datetime.fromisoformat(key.revoked).timestamp() + 1)
        return max([min(made, default=0), *given_up])

    holders = [(key.name, holder_id(key.holder, key.owner)) for key in stored.keys.values() if not key.revoked]
    holders += [(key.name, holder_id(digest, None)) for digest, key in settings.keys_by_digest.items()]
    return {opaque_id(f"key:{name}", holder): since(name, holder) for name, holder in in_slices(holders)}
