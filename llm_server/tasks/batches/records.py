"""The records of files and batches. They hold no prompt or reply: those are in the batches' folder.

They have a format of their own, which is part of their keys' names and covers the folder too.
"""

import dataclasses
import functools
import json
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import ClassVar, NamedTuple, TypeVar

from llm_server.accounts.records.owners import Owner
from llm_server.accounts.records.redis_keys import PREFIX
from llm_server.accounts.records.store import Store
from llm_server.protocol.jsonio import Json

FORMAT = 1
_PREFIX = f"{PREFIX}batches:{FORMAT}:"
ENTRIES = _PREFIX + "entries"  # hash: id of a file or a batch -> JSON
EXPIRY = _PREFIX + "expiry"  # sorted set: id -> when it is removed
UNFINISHED = _PREFIX + "unfinished"  # set of the batches that still need a front
BYTES = _PREFIX + "bytes"  # hash: client, or * for all -> what its entries take up
LIST = _PREFIX + "list:"  # + kind of id, and for an owner's own, JSON [client, user]. Sorted set of ids

ENTRY_BYTES = 2**15  # each entry counts this much beside its content, which bounds their number too
ENDINGS = ("completed", "failed", "expired", "cancelled")
_PAGE = 200


@dataclass(frozen=True, kw_only=True)
class Entry:
    ID_PREFIX: ClassVar[str]

    id: str
    client: str
    user: str
    created: int
    kept_until: int
    bytes: int = 0  # in the folder
    as_read: str = field(default="", compare=False, repr=False)

    @property
    def owner(self) -> Owner:
        return Owner(self.client, self.user)

    @property
    def asked_for(self) -> int:
        """When its owner was there to ask for it."""
        return self.created

    @classmethod
    def new_id(cls) -> str:
        """Ids sort by age, so a list can go on after one that has been deleted."""
        return f"{cls.ID_PREFIX}{time.time_ns() // 1000:014x}{secrets.token_hex(8)}"


@dataclass(frozen=True, kw_only=True)
class File(Entry):
    ID_PREFIX = "file-"

    path: str  # within the folder
    filename: str = ""
    purpose: str = ""  # empty while it is being uploaded

    @property
    def asked_for(self) -> int:
        """A batch's results may come after its key is gone. Their path begins with its id, which holds its time."""
        return int(self.path.partition("/")[0][-30:-16], 16) // 10**6


@dataclass(frozen=True, kw_only=True)
class Batch(Entry):
    ID_PREFIX = "batch_"

    caller: Json
    endpoint: str
    input_file_id: str
    input_path: str
    completion_window: str
    deadline: int
    output_seconds: int  # how long its results are kept
    longest_line: int  # fixed, so that every holder reads the input alike
    metadata: Json | None = None
    status: str = "validating"
    reached: dict[str, int] = field(default_factory=dict)  # status -> when
    model: str | None = None
    total: int = 0
    completed: int = 0
    failed: int = 0
    tokens: Sequence[int] = (0, 0, 0)  # prompt, generated, cached
    errors: Sequence[Json] = ()
    output_file_id: str | None = None
    error_file_id: str | None = None
    hold_reason: str | None = None
    holder: str = ""
    is_finished: bool = False  # it has ended, and its journals have been removed

    @property
    def has_ended(self) -> bool:
        return self.status in ENDINGS

    def moved_to(self, status: str) -> "Batch":
        return dataclasses.replace(self, status=status, reached={status: int(time.time())} | self.reached)


E = TypeVar("E", bound=Entry)


class Room(NamedTuple):
    """In bytes."""

    client_room: float
    total_room: float


class BatchRecords:
    """Every method may raise RecordsUnavailable."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def get(self, kind: type[E], entry_id: str) -> E | None:
        return next(self._read(kind, [entry_id]), None)

    def listed(self, kind: type[E], owner: Owner | None, after: str = "", oldest_first: bool = False) -> Iterator[E]:
        """Everybody's, without an owner. It reads a page at a time."""
        command, first, last = ("ZRANGEBYLEX", "-", "+") if oldest_first else ("ZREVRANGEBYLEX", "+", "-")
        name = _list_of(kind, owner)
        while ids := self._ids(command, name, f"({after}" if after else first, last, "LIMIT", 0, _PAGE):
            yield from self._read(kind, ids)
            after = ids[-1]

    def unfinished_ids(self) -> list[str]:
        return sorted(self._ids("SMEMBERS", UNFINISHED))

    def unfinished(self) -> list[Batch]:
        return list(self._read(Batch, self.unfinished_ids()))

    def overdue(self) -> list[File | Batch]:
        ids = self._ids("ZRANGEBYSCORE", EXPIRY, "-inf", int(time.time()), "LIMIT", 0, _PAGE)
        return [*self._read(File, ids), *self._read(Batch, ids)]

    def has(self, entry_id: str) -> bool:
        return bool(self._store.call("HEXISTS", ENTRIES, entry_id))

    def taken(self, client: str) -> Room:
        return Room(*(int(count or 0) for count in self._store.call("HMGET", BYTES, client, "*")))

    def add(self, entry: Entry, room: Room) -> str | None:
        """Returns the name of the room that it does not fit into, if any."""
        verdict = self._write([(None, entry)], room)
        return verdict if verdict in Room._fields else None

    def change(self, kind: type[E], entry_id: str, edit: Callable[[E], E], adding: Sequence[File] = ()) -> E | None:
        """Applies `edit` to the entry as it stands, if there is one. `adding` is stored with a change, at once."""
        while (old := self.get(kind, entry_id)) is not None:
            new = edit(old)
            if new == old or self._write([(old, new), *((None, file) for file in adding)]) == "done":
                return new
        return None

    def remove(self, entry: Entry) -> bool:
        """False if it has changed since it was read."""
        return self._write([(entry, None)]) == "done"

    def _ids(self, *command: str | int) -> list[str]:
        return [entry_id.decode() for entry_id in self._store.call(*command)]

    def _read(self, kind: type[E], ids: Sequence[str]) -> Iterator[E]:
        wanted = [entry_id for entry_id in ids if entry_id.startswith(kind.ID_PREFIX) and entry_id.isascii()]
        for stored in filter(None, self._store.call("HMGET", ENTRIES, *wanted) if wanted else ()):
            with self._store.parsing():
                entry = kind(**json.loads(stored), as_read=stored.decode())
            yield entry

    def _write(self, changes: Sequence[tuple[Entry | None, Entry | None]], room: Room | None = None) -> str:
        asked = {"changes": [_describe(old, new) for old, new in changes], **(room._asdict() if room else {})}
        verdict: bytes = self._store.call("EVAL", _script(), 4, ENTRIES, EXPIRY, UNFINISHED, BYTES, json.dumps(asked))
        return verdict.decode()


def _describe(old: Entry | None, new: Entry | None) -> Json:
    entry = new or old
    assert entry is not None
    return {
        "id": entry.id,
        "old": old.as_read if old else "",
        "new": json.dumps({name: value for name, value in vars(new).items() if name != "as_read"}) if new else "",
        "client": entry.client,
        "growth": (new.bytes + ENTRY_BYTES if new else 0) - (old.bytes + ENTRY_BYTES if old else 0),
        "lists": [_list_of(type(entry), owner) for owner in (entry.owner, None)],
        "expires": entry.kept_until,
        "unfinished": isinstance(new, Batch) and not new.is_finished,
    }


def _list_of(kind: type[Entry], owner: Owner | None) -> str:
    return LIST + kind.ID_PREFIX + (json.dumps(owner) if owner else "")


@functools.cache
def _script() -> str:
    return files(__package__).joinpath("lua/batches.lua").read_text("utf-8")
