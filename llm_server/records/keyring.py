"""What an admin does with keys and bans, for the command line and the HTTP API alike. Mistakes raise ApiError."""

import collections
import dataclasses
import secrets
from collections.abc import Sequence

from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.jsonio import Json
from llm_server.records import ledger, location, periods
from llm_server.records.keys_and_bans import Ban, KeysAndBans, ManagedKey, change_keys_and_bans, read_keys_and_bans
from llm_server.records.store import Store
from llm_server.records.validation import TERMS, changed_terms, check_name, read_client
from llm_server.settings.model import Key, Settings, key_digest

KEY_PREFIX = "sk-llm-"
MOST_NAMES = 10_000
LONGEST_REASON = 500


class Keyring:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings
        self._configured = {key.name for key in settings.keys}

    def list_keys(self) -> list[Json]:
        listed = self._describe([*self._settings.keys, *read_keys_and_bans(self._store).by_name.values()])
        return sorted(listed, key=lambda entry: entry["name"])

    def add(self, names: Sequence[object], asked: Json) -> list[Json]:
        """The only moment at which the keys themselves are known."""
        if not 0 < len(names) <= MOST_NAMES:
            raise bad_field("names", f"must hold 1 to {MOST_NAMES} names")
        secret_of = {name: KEY_PREFIX + secrets.token_hex(24) for name in map(check_name, names)}
        if len(secret_of) < len(names):
            repeated = collections.Counter(names).most_common(1)[0][0]
            raise bad_field("names", f"has {repeated!r} more than once. No key was made")
        terms, now = changed_terms({}, asked), periods.timestamp()
        made = [ManagedKey(key_digest(key), name, key[-4:], now, None, 1, terms) for name, key in secret_of.items()]
        described = self._describe(made)  # first, so that nothing can fail between storing a key and showing it

        def add_all(keys_and_bans: KeysAndBans) -> KeysAndBans:
            in_use = self._configured | {key.name for key in keys_and_bans.keys.values() if not key.revoked}
            if taken := [name for name in secret_of if name in in_use]:
                problem = f"A key already has the name {', '.join(map(repr, taken[:10]))}"
                raise ApiError(409, f"{problem}. Choose another, or revoke it first. No key was made.", "name_taken")
            return keys_and_bans.with_keys(made)

        change_keys_and_bans(self._store, add_all)
        location.note_keys(self._settings.data_dir)
        return [entry | {"key": secret_of[entry["name"]]} for entry in described]

    def update(self, name: str, changes: Json) -> Json:
        def update_one(keys_and_bans: KeysAndBans) -> KeysAndBans:
            key = self._find(keys_and_bans, name)
            if key.revoked:
                raise ApiError(409, f"The key {name!r} is revoked for good. Add a new one by that name.", "revoked_key")
            terms = changed_terms(key.terms, changes)
            return keys_and_bans.with_keys([dataclasses.replace(key, terms=terms, version=key.version + 1)])

        return self._describe([change_keys_and_bans(self._store, update_one)[1].by_name[name]])[0]

    def revoke(self, names: Sequence[str]) -> list[Json]:
        def revoke_all(keys_and_bans: KeysAndBans) -> KeysAndBans:
            return keys_and_bans.with_keys(self._find(keys_and_bans, name).as_revoked() for name in names)

        before, after = change_keys_and_bans(self._store, revoke_all)
        return self._describe([after.keys[before.by_name[name].sha256] for name in names])

    def list_bans(self) -> list[Json]:
        configured = [
            {"client": read_client(network), "reason": "", "created": None, "source": "config"}
            for network in self._settings.banned
        ]
        managed = sorted(read_keys_and_bans(self._store).bans.values(), key=lambda ban: (ban.created, ban.client))
        return [*configured, *map(_describe_ban, managed)]

    def ban(self, client: str, reason: str) -> Json:
        if len(reason) > LONGEST_REASON:
            raise bad_field("reason", f"must be at most {LONGEST_REASON} characters")
        ban = Ban(read_client(client), reason, periods.timestamp())

        def add_ban(keys_and_bans: KeysAndBans) -> KeysAndBans:
            kind, _, name = ban.client.partition(":")
            if kind == "key" and name not in self._configured and name not in keys_and_bans.by_name:
                raise _no_such_key(name)
            return dataclasses.replace(keys_and_bans, bans={**keys_and_bans.bans, ban.client: ban})

        change_keys_and_bans(self._store, add_ban)
        return _describe_ban(ban)

    def lift_ban(self, client: str) -> Json:
        client = read_client(client)

        def remove_ban(keys_and_bans: KeysAndBans) -> KeysAndBans:
            if client in keys_and_bans.bans:
                return dataclasses.replace(
                    keys_and_bans, bans={c: ban for c, ban in keys_and_bans.bans.items() if c != client}
                )
            if client in map(read_client, self._settings.banned):
                raise ApiError(409, f"{client} is under `banned` in the config file. Remove it there.", "in_config")
            raise ApiError(404, f"There is no ban on {client}. Name it as the list of bans does.", "not_found")

        return _describe_ban(change_keys_and_bans(self._store, remove_ban)[0].bans[client])

    def _find(self, keys_and_bans: KeysAndBans, name: str) -> ManagedKey:
        key = keys_and_bans.by_name.get(name)
        if name in self._configured and (key is None or key.revoked):
            raise ApiError(409, f"The key {name!r} is in the config file. Change or remove it there.", "in_config")
        if key is None:
            raise _no_such_key(name)
        return key

    def _describe(self, listed: Sequence[Key | ManagedKey]) -> list[Json]:
        if not listed:
            return []
        day, month = periods.current()
        spent = ledger.read_spent(self._store, (day, month), [f"key:{key.name}" for key in listed])
        return [
            _describe_key(key, day)
            | {"tokens_today": spent[day, f"key:{key.name}"], "tokens_this_month": spent[month, f"key:{key.name}"]}
            for key in listed
        ]


def _describe_key(listed: Key | ManagedKey, today: str) -> Json:
    key, managed = (listed.key, listed) if isinstance(listed, ManagedKey) else (listed, None)
    has_expired = key.expires is not None and key.expires.isoformat() < today
    return {
        "name": key.name,
        "source": "managed" if managed else "config",
        "status": "revoked" if managed and managed.revoked else "expired" if has_expired else "active",
        "hint": managed and managed.hint,
        "created": managed and managed.created,
        "revoked": managed and managed.revoked,
        **key.model_dump(mode="json", include=set(TERMS)),
        "limits": key.limits.model_dump(exclude_unset=True),
    }


def _describe_ban(ban: Ban) -> Json:
    return dataclasses.asdict(ban) | {"source": "managed"}


def _no_such_key(name: str) -> ApiError:
    if name.startswith(KEY_PREFIX):
        return ApiError(
            404, "Give the key's name, not the key. `llm-server keys list` shows how each ends.", "not_found"
        )
    return ApiError(404, f"No key is named {name[:200]!r}. `llm-server keys list` shows the names.", "not_found")
