"""The audit trail: who changed what, and when. It is a sorted set of JSON objects, scored by their ids."""

import getpass
import itertools
import json
import os
import socket
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from llm_server.accounts.records import periods, redis_keys
from llm_server.accounts.records.slices import ROWS_PER_CALL, in_slices, pieces
from llm_server.accounts.records.store import Store
from llm_server.protocol.jsonio import Json

MOST_ENTRIES = 200_000  # the oldest go first
DEFAULT_LIMIT, LARGEST_LIMIT = 100, 10_000
SECONDS_TO_NOTE_ONCE = 30 * periods.SECONDS_PER_DAY
MICROSECONDS = 1_000_000  # an id is about the time, in these
_SEARCHED = ("by", "by_name", "from", "action", "target", "changes")


class Actor(NamedTuple):
    """Who makes a change."""

    id: str  # "admin_key", a member's id, "key:NAME", "shell:LOGIN", "config" or "server"
    name: str = ""
    origin: str = ""  # the address of the request, or the machine
    groups: frozenset[str] | None = None  # those that a group's admin is confined to


def local_actor() -> Actor:
    """Whoever runs this command. Under sudo, that is the person who ran sudo."""
    try:
        login = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user often has no name
        login = str(os.getuid())
    return Actor(f"shell:{login}", login, socket.gethostname())


def server_actor() -> Actor:
    return Actor("server", origin=socket.gethostname())


def entry(number: int, by: Actor, action: str, target: str, changes: Json) -> Json:
    return {
        "id": number,
        "time": periods.timestamp(number // MICROSECONDS),
        "by": by.id,
        "by_name": by.name,
        "from": by.origin,
        "action": action,
        "target": target,
        "changes": changes,
    }


def differences(old: Mapping[str, object], new: Mapping[str, object], within: str = "") -> Json:
    """Each field that differs, as {"old": ..., "new": ...}. A nested one has a dotted name; an absent one no value."""
    found: Json = {}
    for name in {**old, **new}:
        sides = {side: fields[name] for side, fields in (("old", old), ("new", new)) if name in fields}
        before, after = old.get(name, {}), new.get(name, {})
        if isinstance(before, dict) and isinstance(after, dict):
            found |= differences(before, after, f"{within}{name}.")
        elif len(sides) == 1 or before != after:
            found[within + name] = sides
    return found


def script_input(entries: Iterable[Json]) -> Json:
    """These entries, as lua/change.lua takes them."""
    encoded = [(str(each["id"]), json.dumps(each, sort_keys=True)) for each in in_slices(entries)]
    return {"entries": encoded, "most_entries": MOST_ENTRIES}


def note(store: Store, by: Actor, action: str, target: str, details: Json | None = None) -> None:
    """Records something that changes no record."""
    note_all(store, by, [(action, target, differences({}, details or {}))])


def note_all(store: Store, by: Actor, events: list[tuple[str, str, Json]], once: str = "") -> None:
    """Records actions, each with its target and changes. Of several calls with the same `once`, the first counts."""
    seconds, microseconds = store.call("TIME")
    numbers = itertools.count(seconds * MICROSECONDS + microseconds)
    content = script_input(entry(next(numbers), by, *event) for event in events)
    if once:  # an allowance that no second call can fit into
        key = redis_keys.AUDITED + once
        content["allowance"] = {"key": key, "most": len(events), "seconds": SECONDS_TO_NOTE_ONCE}
    store.write("change", [redis_keys.AUDIT], "", content)


def restore(store: Store, entries: Iterable[Json]) -> None:
    """Adds those that the trail lacks."""
    for piece in pieces(entries):
        store.write("change", [redis_keys.AUDIT], "", script_input(piece))


def read_all(store: Store, before: int | None = None, least: int = 0) -> Iterator[Json]:
    """Newest first, a piece at a time. `before` and `least` are ids."""
    while True:
        span = ("+inf" if before is None else f"({before}", least, "LIMIT", 0, ROWS_PER_CALL)
        _, (piece,) = store.read(("ZREVRANGEBYSCORE", redis_keys.AUDIT, *span))
        with store.parsing():
            entries = [json.loads(text) for text in piece]
        yield from entries
        if len(entries) < ROWS_PER_CALL:
            return
        before = entries[-1]["id"]


def search(store: Store, text: str, since: str, until: str, before: int | None, limit: int) -> Json:
    """The newest entries of these days in which `text` occurs, in any case."""
    least = (periods.end_of(periods.read_day(since, "since")) - periods.SECONDS_PER_DAY) * MICROSECONDS if since else 0
    if until and before is None:
        before = periods.end_of(periods.read_day(until, "until")) * MICROSECONDS
    wanted = json.dumps(text.strip().casefold(), ensure_ascii=False)[1:-1]
    matching = (
        each
        for each in in_slices(read_all(store, before, least))
        if wanted in json.dumps([each[field] for field in _SEARCHED], ensure_ascii=False).casefold()
    )
    found = list(itertools.islice(matching, limit + 1))
    return {"entries": found[:limit], "next": found[limit - 1]["id"] if len(found) > limit else None}
