"""The portable form of the records: one JSON document."""

import dataclasses
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from llm_server.accounts.records import audit, ledger, periods
from llm_server.accounts.records.keys_and_bans import (
    Ban,
    Edit,
    KeysAndBans,
    ManagedGroup,
    ManagedKey,
    Member,
    change_keys_and_bans,
    read_keys_and_bans,
)
from llm_server.accounts.records.store import Store
from llm_server.accounts.records.validation import (
    GROUP_TERMS,
    changed_terms,
    check_name,
    is_user_id,
    read_client,
    refuse_unknown,
)
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.fields import optional, required
from llm_server.protocol.jsonio import Json

KIND = "llm-server-backup"
FORMAT = 2
OLDEST_FORMAT = 1
LARGEST_COUNT = 2**53  # Lua's numbers are exact up to here
T = TypeVar("T")


@dataclass(frozen=True)
class Backup:
    keys: list[ManagedKey]
    bans: list[Ban]
    groups: list[ManagedGroup]
    members: list[Member]
    users: dict[str, ledger.User]
    usage: dict[ledger.Row, list[int]]

    def missing_from(self, stored: KeysAndBans) -> tuple[list[Edit], list[ManagedKey]]:
        """The edits that merge it in, and the keys that were left out because another has their name."""
        return stored.missing_from([*self.keys, *self.bans, *self.groups, *self.members], "restore")


def take(store: Store) -> Backup:
    stored = read_keys_and_bans(store)
    return Backup(
        list(stored.keys.values()),
        list(stored.bans.values()),
        list(stored.groups.values()),
        list(stored.members.values()),
        ledger.read_users(store),
        dict(ledger.read_usage(store)),
    )


def restore(store: Store, backup: Backup) -> None:
    """Merges a backup into the records. It removes nothing, undoes no revocation and may be repeated."""

    def merge(keys_and_bans: KeysAndBans) -> list[Edit]:
        merged, clashing = backup.missing_from(keys_and_bans)
        if clashing:
            names = ", ".join(repr(key.name) for key in clashing[:10])
            problem = f"The backup and the records have different keys by the name {names}"
            raise ApiError(409, f"{problem}. Revoke those in the records, then restore again.", "name_taken")
        return merged

    change_keys_and_bans(store, audit.local_actor(), merge)
    ledger.raise_to(store, backup.usage, backup.users)


def encode(backup: Backup) -> bytes:
    """JSON with one record on each line, for grep and diff."""
    lists = {
        "keys": (
            {name: value for name, value in entry.items() if value is not None or name in ("revoked", "owner")}
            for entry in map(dataclasses.asdict, backup.keys)
        ),
        "bans": map(dataclasses.asdict, backup.bans),
        "groups": map(dataclasses.asdict, backup.groups),
        "members": map(dataclasses.asdict, backup.members),
        "users": ({"id": user_id, **user._asdict()} for user_id, user in backup.users.items()),
        "usage": (
            {"day": day, **source._asdict(), **dict(zip(ledger.COUNTS, counts, strict=True))}
            for (day, source), counts in backup.usage.items()
        ),
    }
    parts = [f'"kind": "{KIND}", "format": {FORMAT}, "created": "{periods.timestamp()}"']
    parts += [f'"{name}": [\n' + ",\n".join(sorted(map(json.dumps, items))) + "\n]" for name, items in lists.items()]
    return ("{" + ",\n".join(parts) + "}\n").encode()


def decode(data: bytes) -> Backup:
    """Reads a backup. It checks all of it, so that a bad file restores nothing. Raises ApiError."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"It is cut short, or was not written by `llm-server backup` ({error}).") from None
    if not isinstance(document, dict) or document.get("kind") != KIND:
        raise ApiError(400, "It was not written by `llm-server backup`.")
    if not OLDEST_FORMAT <= (found := required(document, "format", int)) <= FORMAT:
        raise ApiError(400, f"It has format {found}, and this release reads up to {FORMAT}. Upgrade llm-server.")
    if found == OLDEST_FORMAT:
        document = {"groups": [], "members": [], "users": []} | document
    keys, usage = _read_list(document, "keys", _read_key), _read_list(document, "usage", _read_usage)
    in_force = [key.name for key in keys if not key.revoked]
    if len({key.sha256 for key in keys}) < len(keys) or len(set(in_force)) < len(in_force):
        raise bad_field("keys", "holds a key or a name twice")
    if len(dict(usage)) < len(usage):
        raise bad_field("usage", "holds the same row twice")
    return Backup(
        keys,
        _read_list(document, "bans", _read_ban),
        _read_list(document, "groups", _read_group),
        _read_list(document, "members", _read_member),
        dict(_read_list(document, "users", _read_user)),
        dict(usage),
    )


def _read_list(document: Json, name: str, read: Callable[[Json], T]) -> list[T]:
    items = []
    for index, entry in enumerate(required(document, name, list)):
        if not isinstance(entry, dict):
            raise bad_field(f"{name}[{index}]", "must be an object")
        try:
            items.append(read(entry))
        except ApiError as error:
            raise ApiError(400, f"In {name}[{index}]: {error.message}") from None
    return items


def _read_key(entry: Json) -> ManagedKey:
    refuse_unknown(entry, *(field.name for field in dataclasses.fields(ManagedKey)))
    if not re.fullmatch("[0-9a-f]{64}", required(entry, "sha256", str)):
        raise bad_field("sha256", "must be 64 lower-case hex digits")
    if "revoked" not in entry or entry["revoked"] == "":
        raise bad_field("revoked", "must be a time, or null")
    return ManagedKey(
        sha256=entry["sha256"],
        name=check_name(entry.get("name")),
        hint=required(entry, "hint", str),
        created=required(entry, "created", str),
        revoked=optional(entry, "revoked", str),
        version=required(entry, "version", int),
        terms=changed_terms({}, required(entry, "terms", dict)),
        owner=None if entry.get("owner") is None else _user_id(entry, "owner"),
        first_sha256=optional(entry, "first_sha256", str),
        grace_ends=optional(entry, "grace_ends", float),
    )


def _read_group(entry: Json) -> ManagedGroup:
    refuse_unknown(entry, *(field.name for field in dataclasses.fields(ManagedGroup)))
    return ManagedGroup(
        name=check_name(entry.get("name")),
        created=required(entry, "created", str),
        version=required(entry, "version", int),
        terms=changed_terms({}, required(entry, "terms", dict), GROUP_TERMS),
    )


def _read_member(entry: Json) -> Member:
    refuse_unknown(entry, *(field.name for field in dataclasses.fields(Member)))
    if not all(isinstance(group, str) for group in required(entry, "groups", list)):
        raise bad_field("groups", "must be a list of strings")
    return Member(
        id=_user_id(entry, "id"),
        name=required(entry, "name", str),
        email=required(entry, "email", str),
        groups=entry["groups"],
        signed_in=_day(entry, "signed_in"),
        version=required(entry, "version", int),
    )


def _read_user(entry: Json) -> tuple[str, ledger.User]:
    refuse_unknown(entry, "id", *ledger.User._fields)
    user = ledger.User(required(entry, "name", str), required(entry, "email", str), _day(entry, "last_seen"))
    return _user_id(entry, "id"), user


def _user_id(entry: Json, field: str) -> str:
    if not is_user_id(found := required(entry, field, str)):
        raise bad_field(field, "must be a user's id")
    return found


def _day(entry: Json, field: str) -> str:
    return periods.read_day(required(entry, field, str), field)


def _read_ban(entry: Json) -> Ban:
    refuse_unknown(entry, *(field.name for field in dataclasses.fields(Ban)))
    client = read_client(required(entry, "client", str))
    return Ban(client, required(entry, "reason", str), required(entry, "created", str))


def _read_usage(entry: Json) -> tuple[ledger.Row, list[int]]:
    refuse_unknown(entry, "day", *ledger.Source._fields, *ledger.COUNTS)
    counts = {name: required(entry, name, int) for name in ledger.COUNTS}
    for name, count in counts.items():
        if not 0 <= count <= LARGEST_COUNT:
            raise bad_field(name, f"must be from 0 to {LARGEST_COUNT}")
    key, group = optional(entry, "key", str), optional(entry, "group", str)
    for field, found in (("key", key), ("group", group)):
        if found is not None and not found.isprintable():
            raise bad_field(field, f"must be a {field}'s name, or null")
    user = None if entry.get("user") is None else _user_id(entry, "user")
    source = ledger.Source(key, required(entry, "model", str), user, group, optional(entry, "backend", str))
    return (_day(entry, "day"), source), list(counts.values())
