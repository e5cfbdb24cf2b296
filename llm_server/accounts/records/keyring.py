"""What an admin does with keys, for the command line and the HTTP API alike."""

import collections
import dataclasses
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

from llm_server.accounts.records import group_admins, location, periods
from llm_server.accounts.records.class_list import KEY_HASH
from llm_server.accounts.records.grants import Grants
from llm_server.accounts.records.groups import no_such_group
from llm_server.accounts.records.keys_and_bans import (
    Edit,
    Editor,
    KeysAndBans,
    ManagedKey,
)
from llm_server.accounts.records.listings import Listings, terms_set_by
from llm_server.accounts.records.owners import NameHolders
from llm_server.accounts.records.slices import in_slices
from llm_server.accounts.records.validation import UnknownName, changed_terms, check_name
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.jsonio import Json
from llm_server.settings.model import key_digest

KEY_PREFIX = "sk-llm-"
MOST_NAMES = 10_000
LONGEST_GRACE_SECONDS = 30 * periods.SECONDS_PER_DAY


def make_key(name: str, terms: Json, owner: str | None = None) -> tuple[str, ManagedKey]:
    """The key itself, and what is stored of it."""
    secret = KEY_PREFIX + secrets.token_hex(24)
    return secret, ManagedKey(key_digest(secret), name, secret[-4:], periods.timestamp(), None, 1, terms, owner)


def rotation(stored: KeysAndBans, old: ManagedKey, made: ManagedKey, grace: float) -> list[Edit]:
    """The edits that give a key the secret of `made`. No earlier secret of it works for longer than `grace`."""
    if not 0 <= grace <= LONGEST_GRACE_SECONDS:
        raise bad_field("grace", f"must be from 0 to {LONGEST_GRACE_SECONDS:,} seconds, which is 30 days")
    ends = round(time.time() + grace, 3) if grace else 0  # so that no front's clock can lengthen a grace of none
    earlier = [key for key in stored.keys_with("identity", old.identity) if (key.grace_ends or 0) > ends]
    ended = [dataclasses.replace(key.as_revoked(), grace_ends=ends, version=key.version + 1) for key in (*earlier, old)]
    new = dataclasses.replace(old, sha256=made.sha256, hint=made.hint, created=made.created, first_sha256=old.identity)
    new = dataclasses.replace(new, holder_sha256=made.holder_sha256 or old.holder_sha256)
    details = {"grace_seconds": grace} | ({"reclaim": True} if new.holder not in (old.holder, new.sha256) else {})
    return [*(Edit("", key) for key in ended), Edit("key.rotate", new, details=details)]


def _holder_before(stored: KeysAndBans, key: ManagedKey) -> str:
    """Before the first comes the latest, so that going back can itself be undone."""
    secrets_of_key = sorted(stored.keys_with("identity", key.identity), key=lambda each: (each.created, each.sha256))
    holders = list(dict.fromkeys([key.identity, *(each.holder for each in (*secrets_of_key, key))]))
    if len(holders) == 1:
        message = f"No group's admin has rotated the key {key.name!r}, so it still opens all that it has stored."
        raise ApiError(409, message, "nothing_to_reclaim")
    return holders[holders.index(key.holder) - 1]


def is_glob(name: str) -> bool:
    return not set(name).isdisjoint("*?[")


class Keyring(Editor):
    def add(self, wanted: Sequence[tuple[object, Json]], asked: Json) -> list[Json]:
        """Makes a key for each name, with the terms that are `asked` and then its own. Only now are the keys known.

        With `key_sha256` among its own, a key keeps that secret, which is not known here.
        """
        if not 0 < len(wanted) <= MOST_NAMES:
            raise bad_field("names", f"must hold 1 to {MOST_NAMES} names")
        if self._by.groups and len(self._by.groups) == 1 and asked.get("group") is None:
            asked = asked | {"group": min(self._by.groups)}
        common = changed_terms({}, asked)
        shown, made = zip(*(self._make(name, common, own) for name, own in in_slices(wanted)), strict=True)
        repeated, times = collections.Counter(key.name for key in made).most_common(1)[0]
        if times > 1:
            raise bad_field("names", f"has {repeated!r} more than once. No key was made")
        described: list[Json] = []

        def add_all(stored: KeysAndBans) -> list[Edit]:
            grants = Grants(self._settings, stored)
            self._require_say(grants, made)
            if taken := [key.name for key in made if _is_taken(grants, key.name)]:
                problem = f"A key already has the name {', '.join(map(repr, taken[:10]))}"
                is_configured = any(map(grants.configured, taken))
                fix = "take it out of the config file" if is_configured else "rotate that key to replace its secret"
                message = f"{problem}. Choose another, or {fix}. No key was made."
                raise ApiError(409, message, "name_taken", param="name")
            self._refuse_known_secrets(stored, made)
            _require_groups(grants, (key.terms.get("group") for key in made))
            # First, so that nothing can fail between storing a key and showing it.
            described[:] = self._describe(stored, made)
            return [Edit("key.add", key) for key in made]

        self._apply(add_all)
        location.note_keys(self._settings.data_dir)
        return [entry | {"key": secret} for entry, secret in zip(described, shown, strict=True)]

    def _make(self, name: object, common: Json, own: Json) -> tuple[str | None, ManagedKey]:
        terms = {term: value for term, value in own.items() if term != KEY_HASH}
        secret, key = make_key(check_name(name), changed_terms(common, terms) if terms else common)
        if KEY_HASH not in own:
            return secret, key
        if self._by.groups is not None:  # they could test guesses at other keys
            raise ApiError(403, f"Only the server's admin can add keys by {KEY_HASH}.", "forbidden")
        return None, dataclasses.replace(key, sha256=own[KEY_HASH], hint="")

    def _refuse_known_secrets(self, stored: KeysAndBans, keys: Iterable[ManagedKey]) -> None:
        known = {
            *self._settings.keys_by_digest,
            *(key_digest(key or "") for key in self._settings.service_keys.values()),
        }
        for key in keys:
            if key.sha256 in known or key.sha256 in stored.keys:
                problem = f"The {KEY_HASH} of {key.name!r} is that of another key, a revoked one or the server's own"
                raise ApiError(409, f"{problem}. Remove its row. No key was made.", "key_taken", param="class_list")
            known.add(key.sha256)

    def rotate(self, name: str, grace: float, adopt: bool = False, reclaim: bool = False) -> Json:
        """Gives a key a new secret, and keeps all else. `adopt` lets it make a managed key of the config file's.

        With `reclaim`, the secret opens what the key had stored before a group's admin rotated it.
        """
        secret, made = make_key(name, {})
        if self._by.groups is not None:  # they learn the secret, so it must open nothing that was stored before
            if reclaim:
                raise ApiError(403, "Only the server's admin can reclaim what a key has stored.", "forbidden")
            made = dataclasses.replace(made, holder_sha256=made.sha256)
        described: Json = {}
        if adopt:  # or the key would seem to have had its name only from now on
            NameHolders(self._store, lambda: self._settings).settle()

        def rotate_one(stored: KeysAndBans) -> list[Edit]:
            grants = Grants(self._settings, stored)
            if (configured := grants.configured(name)) and self._by.groups is None:
                if not adopt:
                    raise ApiError(409, _ROTATING_A_CONFIGURED_KEY.format(name=name), "in_config")
                terms = changed_terms({}, terms_set_by(configured))
                known = stored.keys.get(configured.digest)
                old = dataclasses.replace(known or made, sha256=configured.digest, name=name, hint="", terms=terms)
            else:
                (old,) = self._select(grants, [name], None, exact=True)
            _require_in_force(old)
            if old.owner:  # the new secret would open all that its owner has stored
                message = f"Only its owner can rotate the key {name!r}, at /account. You can revoke it."
                raise ApiError(409, message, "owned_key")
            self._require_say(grants, [old])
            given = dataclasses.replace(made, holder_sha256=_holder_before(stored, old)) if reclaim else made
            edits = rotation(stored, old, given, grace)
            (new,) = (edit.record for edit in edits if edit.action and isinstance(edit.record, ManagedKey))
            described.update(self._describe(stored, [new])[0])
            return edits

        self._apply(rotate_one)
        location.note_keys(self._settings.data_dir)
        return described | {"key": secret, "grace_ends": periods.timestamp(time.time() + grace) if grace else None}

    def update(self, names: Sequence[str], changes: Json, group: str | None = None, exact: bool = False) -> list[Json]:
        """Changes the keys that `_select` finds, all or none."""
        if self._by.groups is not None and "group" in changes and changes["group"] not in list(self._by.groups):
            raise group_admins.forbidden("A key must stay in your group")

        def updated(grants: Grants, key: ManagedKey) -> ManagedKey:
            _require_in_force(key)
            new = dataclasses.replace(key, terms=changed_terms(key.terms, changes), version=key.version + 1)
            _require_groups(grants, [changes.get("group")])
            self._require_say(grants, [key, new])
            return new

        return self._change("key.update", names, group, exact, updated)

    def revoke(self, names: Sequence[str], group: str | None = None, exact: bool = False) -> list[Json]:
        def revoked(grants: Grants, key: ManagedKey) -> ManagedKey:
            if self._by.groups is not None:
                group_admins.require_changeable(grants, self._by.groups, key.name)
            return key.as_revoked()

        return self._change("key.revoke", names, group, exact, revoked)

    def find(self, names: Sequence[str], group: str | None = None) -> list[Json]:
        """The keys that `update` or `revoke` would change now."""
        stored = self._read()
        found = self._select(Grants(self._settings, stored), names, group, exact=False)
        return self._describe(stored, sorted(found, key=lambda key: key.name))

    def name_of(self, secret: str) -> str | None:
        """Of the key that has, or has had, this secret."""
        grant = Grants(self._settings, self._read()).of_key(key_digest(secret))
        return grant.key.name if grant and (self._by.groups is None or grant.own_group in self._by.groups) else None

    def _change(
        self,
        action: str,
        names: Sequence[str],
        group: str | None,
        exact: bool,
        edit: Callable[[Grants, ManagedKey], ManagedKey],
    ) -> list[Json]:
        changed: list[ManagedKey] = []

        def edit_all(stored: KeysAndBans) -> list[Edit]:
            grants = Grants(self._settings, stored)
            changed[:] = (edit(grants, key) for key in in_slices(self._select(grants, names, group, exact)))
            return [Edit(action, key) for key in changed]

        return self._describe(self._apply(edit_all), changed)

    def _select(self, grants: Grants, names: Sequence[str], group: str | None, exact: bool) -> list[ManagedKey]:
        """The keys with these names or globs, within the group if one is given. A key's own name is never a glob."""
        if not names and group is None:
            raise bad_field("name", "or 'group' is required")
        stored, found = grants.stored, {}
        if not names and group is not None:
            digests = (digest for digest, _ in grants.keys_in(group))
            found = {key.sha256: key for key in map(stored.keys.get, digests) if key and self._sees(grants, key)}
        for name in in_slices(names):
            if exact or not is_glob(name) or name in stored.by_name or grants.configured(name):
                matching = [self._find(grants, name)]
            else:
                named = [key for key in stored.by_name.values() if not key.revoked and fnmatchcase(key.name, name)]
                if not (matching := [key for key in in_slices(named) if self._sees(grants, key)]):
                    raise ApiError(404, f"No managed key in force matches {name[:200]!r}.", "not_found")
            found |= {key.sha256: key for key in matching}
        selected = [key for key in in_slices(found.values()) if group in (None, grants.of_managed(key).own_group)]
        if not selected:
            if self._by.groups is None:
                _require_groups(grants, [group])
            raise ApiError(404, f"The group {group!r} has no such managed key in force.", "not_found")
        return selected

    def _find(self, grants: Grants, name: str) -> ManagedKey:
        key, configured = grants.stored.by_name.get(name), grants.configured(name)
        if configured and (key is None or key.revoked):
            if self._by.groups is not None and configured.group not in self._by.groups:
                raise no_such_key(name)
            raise ApiError(409, f"The key {name!r} is in the config file. Change or remove it there.", "in_config")
        if key is None or not self._sees(grants, key):
            raise no_such_key(name)
        return key

    def _sees(self, grants: Grants, key: ManagedKey) -> bool:
        return self._by.groups is None or grants.of_managed(key).own_group in self._by.groups

    def _require_say(self, grants: Grants, keys: Iterable[ManagedKey]) -> None:
        if self._by.groups is not None:
            for key in in_slices(keys):
                group_admins.require_changeable(grants, self._by.groups, key.name)
                group_admins.require_within_terms(grants, self._by.groups, key)

    def _describe(self, stored: KeysAndBans, keys: Iterable[ManagedKey]) -> list[Json]:
        return Listings(self._store, self._settings, stored).describe_managed(keys)


_ROTATING_A_CONFIGURED_KEY = (
    "The key {name!r} is in the config file, where a new secret would make it a new owner of stored data. Rotate it "
    "with --adopt, or `adopt` in the API, which makes it a managed key on the same terms. Then delete it from the file."
)


def _is_taken(grants: Grants, name: str) -> bool:
    return bool(grants.configured(name) or ((key := grants.stored.by_name.get(name)) and not key.revoked))


def _require_in_force(key: ManagedKey) -> None:
    if key.revoked:
        raise ApiError(409, f"The key {key.name!r} is revoked for good. Add a new one by that name.", "revoked_key")


def _require_groups(grants: Grants, names: Iterable[str | None]) -> None:
    for name in names:
        if name is not None and grants.group(name) is None:
            raise no_such_group(name)


def no_such_key(name: str) -> ApiError:
    if name.startswith(KEY_PREFIX):
        return UnknownName("Give the key's name, not the key. The list of keys shows how each ends.", "keys list")
    return UnknownName(f"No key is named {name[:200]!r}.", "keys list")
