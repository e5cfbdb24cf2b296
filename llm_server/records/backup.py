"""The portable form of the records: one JSON document."""

import dataclasses
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.fields import optional, required
from llm_server.protocol.jsonio import Json
from llm_server.records import ledger, periods
from llm_server.records.keys_and_bans import Ban, KeysAndBans, ManagedKey, change_keys_and_bans, read_keys_and_bans
from llm_server.records.store import Store
from llm_server.records.validation import changed_terms, check_name, read_client, refuse_unknown

KIND = "llm-server-backup"
FORMAT = 1
LARGEST_COUNT = 2**53  # Lua's numbers are exact up to here
T = TypeVar("T")


@dataclass(frozen=True)
class Backup:
    keys: list[ManagedKey]
    bans: list[Ban]
    usage: dict[ledger.Row, list[int]]


def take(store: Store) -> Backup:
    keys_and_bans = read_keys_and_bans(store)
    return Backup(list(keys_and_bans.keys.values()), list(keys_and_bans.bans.values()), dict(ledger.read_usage(store)))


def restore(store: Store, backup: Backup) -> None:
    """Merges, so it removes nothing, undoes no revocation and may be repeated."""

    def merge(keys_and_bans: KeysAndBans) -> KeysAndBans:
        merged, clashing = keys_and_bans.merged_with(backup.keys)
        if clashing:
            names = ", ".join(repr(key.name) for key in clashing[:10])
            problem = f"The backup and the records have different keys by the name {names}"
            raise ApiError(409, f"{problem}. Revoke those in the records, then restore again.", "name_taken")
        return merged.with_bans(backup.bans)

    change_keys_and_bans(store, merge)
    ledger.raise_to(store, backup.usage)


def encode(backup: Backup) -> bytes:
    """One record on each line, for grep and diff."""
    names = (*ledger.COLUMNS, *ledger.COUNTS)
    lists = {
        "keys": map(dataclasses.asdict, backup.keys),
        "bans": map(dataclasses.asdict, backup.bans),
        "usage": (dict(zip(names, (*row, *counts), strict=True)) for row, counts in backup.usage.items()),
    }
    parts = [f'"kind": "{KIND}", "format": {FORMAT}, "created": "{periods.timestamp()}"']
    parts += [f'"{name}": [\n' + ",\n".join(sorted(map(json.dumps, items))) + "\n]" for name, items in lists.items()]
    return ("{" + ",\n".join(parts) + "}\n").encode()


def decode(data: bytes) -> Backup:
    """Checks all of it, so that a bad file restores nothing. Raises ApiError."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"It is cut short, or was not written by `llm-server backup` ({error}).") from None
    if not isinstance(document, dict) or document.get("kind") != KIND:
        raise ApiError(400, "It was not written by `llm-server backup`.")
    if (found := required(document, "format", int)) != FORMAT:
        raise ApiError(400, f"It has format {found}, and this release reads up to {FORMAT}. Upgrade llm-server.")
    keys, usage = _read_list(document, "keys", _read_key), _read_list(document, "usage", _read_usage)
    in_force = [key.name for key in keys if not key.revoked]
    if len({key.sha256 for key in keys}) < len(keys) or len(set(in_force)) < len(in_force):
        raise bad_field("keys", "holds a key or a name twice")
    if len(dict(usage)) < len(usage):
        raise bad_field("usage", "holds the same day, key and model twice")
    return Backup(keys, _read_list(document, "bans", _read_ban), dict(usage))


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
    )


def _read_ban(entry: Json) -> Ban:
    refuse_unknown(entry, *(field.name for field in dataclasses.fields(Ban)))
    client = read_client(required(entry, "client", str))
    return Ban(client, required(entry, "reason", str), required(entry, "created", str))


def _read_usage(entry: Json) -> tuple[ledger.Row, list[int]]:
    refuse_unknown(entry, *ledger.COLUMNS, *ledger.COUNTS)
    counts = {name: required(entry, name, int) for name in ledger.COUNTS}
    for name, count in counts.items():
        if not 0 <= count <= LARGEST_COUNT:
            raise bad_field(name, f"must be from 0 to {LARGEST_COUNT}")
    day, key = periods.read_day(required(entry, "day", str), "day"), optional(entry, "key", str)
    if key is not None and not key.isprintable():
        raise bad_field("key", "must be a key's name, or null")
    return (day, key, required(entry, "model", str)), list(counts.values())
