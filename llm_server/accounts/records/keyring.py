"""What an admin does with keys, for the command line and the HTTP API alike. Mistakes raise ApiError."""

import collections
import dataclasses
import secrets
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

from llm_server.accounts.records import location, periods
from llm_server.accounts.records.grants import Grants
from llm_server.accounts.records.groups import no_such_group
from llm_server.accounts.records.keys_and_bans import KeysAndBans, ManagedKey, change_keys_and_bans, read_keys_and_bans
from llm_server.accounts.records.listings import Listings
from llm_server.accounts.records.slices import in_slices
from llm_server.accounts.records.store import Store
from llm_server.accounts.records.validation import UnknownName, changed_terms, check_name
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.jsonio import Json
from llm_server.settings.model import Settings, key_digest

KEY_PREFIX = "sk-llm-"
MOST_NAMES = 10_000


def make_key(name: str, terms: Json, owner: str | None = None) -> tuple[str, ManagedKey]:
    """The key itself, and what is stored of it."""
    secret = KEY_PREFIX + secrets.token_hex(24)
    return secret, ManagedKey(key_digest(secret), name, secret[-4:], periods.timestamp(), None, 1, terms, owner)


class Keyring:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings
        self._configured = {key.name for key in settings.keys}

    def add(self, wanted: Sequence[tuple[object, Json]], asked: Json) -> list[Json]:
        """Makes a key for each name, with the terms that are `asked` and then its own. Only now are the keys known."""
        if not 0 < len(wanted) <= MOST_NAMES:
            raise bad_field("names", f"must hold 1 to {MOST_NAMES} names")
        common = changed_terms({}, asked)
        made = dict(
            make_key(check_name(name), changed_terms(common, own) if own else common) for name, own in in_slices(wanted)
        )
        repeated, times = collections.Counter(key.name for key in made.values()).most_common(1)[0]
        if times > 1:
            raise bad_field("names", f"has {repeated!r} more than once. No key was made")

        def add_all(stored: KeysAndBans) -> KeysAndBans:
            in_use = self._configured | {key.name for key in stored.keys.values() if not key.revoked}
            if taken := [key.name for key in made.values() if key.name in in_use]:
                problem = f"A key already has the name {', '.join(map(repr, taken[:10]))}"
                fix = "revoke it first" if self._configured.isdisjoint(taken) else "take it out of the config file"
                message = f"{problem}. Choose another, or {fix}. No key was made."
                raise ApiError(409, message, "name_taken", param="name")
            self._require_groups(stored, (key.terms.get("group") for key in made.values()))
            return stored.with_keys(made.values())

        # First, so that nothing can fail between storing a key and showing it.
        described = self._describe(add_all(read_keys_and_bans(self._store)), made.values())
        change_keys_and_bans(self._store, add_all)
        location.note_keys(self._settings.data_dir)
        return [entry | {"key": secret} for entry, secret in zip(described, made, strict=True)]

    def update(self, names: Sequence[str], changes: Json, group: str | None = None, exact: bool = False) -> list[Json]:
        """Changes the keys that `_select` finds, all or none."""

        def updated(stored: KeysAndBans, key: ManagedKey) -> ManagedKey:
            if key.revoked:
                message = f"The key {key.name!r} is revoked for good. Add a new one by that name."
                raise ApiError(409, message, "revoked_key")
            terms = changed_terms(key.terms, changes)
            self._require_groups(stored, [changes.get("group")])
            return dataclasses.replace(key, terms=terms, version=key.version + 1)

        return self._change(names, group, exact, updated)

    def revoke(self, names: Sequence[str], group: str | None = None, exact: bool = False) -> list[Json]:
        return self._change(names, group, exact, lambda _, key: key.as_revoked())

    def _change(
        self,
        names: Sequence[str],
        group: str | None,
        exact: bool,
        edit: Callable[[KeysAndBans, ManagedKey], ManagedKey],
    ) -> list[Json]:
        changed: list[ManagedKey] = []

        def edit_all(stored: KeysAndBans) -> KeysAndBans:
            changed[:] = (edit(stored, key) for key in in_slices(self._select(stored, names, group, exact)))
            return stored.with_keys(changed)

        return self._describe(change_keys_and_bans(self._store, edit_all)[1], changed)

    def _select(self, stored: KeysAndBans, names: Sequence[str], group: str | None, exact: bool) -> list[ManagedKey]:
        """The keys with these names or globs, within the group if one is given. A key's own name is never a glob."""
        if not names and group is None:
            raise bad_field("name", "or 'group' is required")
        grants = Grants(self._settings, stored)
        in_force = [key for key in stored.by_name.values() if not key.revoked]
        found = {} if names else {key.sha256: key for key in in_force}
        for name in in_slices(names):
            if exact or name in stored.by_name or name in self._configured or set(name).isdisjoint("*?["):
                matching = [self._find(stored, name)]
            elif not (matching := [key for key in in_force if fnmatchcase(key.name, name)]):
                raise ApiError(404, f"No managed key in force matches {name[:200]!r}.", "not_found")
            found |= {key.sha256: key for key in matching}
        selected = [
            key
            for digest, key in in_slices(found.items())
            if group is None or ((grant := grants.of_key(digest)) and grant.key.group == group)
        ]
        if not selected:
            self._require_groups(stored, [group])
            raise ApiError(404, f"The group {group!r} has no such managed key in force.", "not_found")
        return selected

    def _find(self, stored: KeysAndBans, name: str) -> ManagedKey:
        key = stored.by_name.get(name)
        if name in self._configured and (key is None or key.revoked):
            raise ApiError(409, f"The key {name!r} is in the config file. Change or remove it there.", "in_config")
        if key is None:
            raise no_such_key(name)
        return key

    def _require_groups(self, stored: KeysAndBans, names: Iterable[str | None]) -> None:
        grants = Grants(self._settings, stored)
        for name in names:
            if name is not None and grants.group(name) is None:
                raise no_such_group(name)

    def _describe(self, stored: KeysAndBans, keys: Iterable[ManagedKey]) -> list[Json]:
        return Listings(self._store, self._settings, stored).describe_keys(key.sha256 for key in keys)


def no_such_key(name: str) -> ApiError:
    if name.startswith(KEY_PREFIX):
        return UnknownName("Give the key's name, not the key. The list of keys shows how each ends.", "keys list")
    return UnknownName(f"No key is named {name[:200]!r}.", "keys list")
