"""The records of what clients have stored. They hold no prompt or reply: those are in the folder.

They have a format of their own, which is part of their keys' names and covers the folder too. It changes only when
what is stored has to be converted. An addition that an earlier release cannot read raises the format of all records.
"""

import dataclasses
import json
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, TypeVar, cast

from llm_server.accounts.records import ledger
from llm_server.accounts.records.owners import Owner
from llm_server.accounts.records.redis_keys import PREFIX, USERS
from llm_server.accounts.records.store import Store, lua
from llm_server.protocol.jsonio import Json
from llm_server.telemetry.outcome import Outcome
from llm_server.telemetry.usage import usage_of

FORMAT = 1
_PREFIX = f"{PREFIX}batches:{FORMAT}:"
ENTRIES = _PREFIX + "entries"  # hash: id -> JSON
EXPIRY = _PREFIX + "expiry"  # sorted set: id -> when it is removed
UNFINISHED = _PREFIX + "unfinished"  # set of the tasks that still need a front
LIST = _PREFIX + "list:"  # + kind of id, and whose they are. Sorted set of ids
NAMES = _PREFIX + "names"  # sorted set of each item's name, followed by the id of an entry that holds it
NEEDED_BY = _PREFIX + "needed-by:"  # + segment. Set of the entries that build on it
# Each book is a hash: client, or * for all -> bytes. With ":ranked" after its name, it is the same as a sorted set.
FILES_BOOK = _PREFIX + "bytes"
STORED_BOOK = _PREFIX + "bytes:stored"
RUNNING_BOOK = _PREFIX + "bytes:running"

ENDINGS = ("completed", "failed", "expired", "cancelled")
_PAGE = 200


@dataclass(frozen=True, kw_only=True)
class Entry:
    ID_PREFIX: ClassVar[str]
    OVERHEAD: ClassVar[int] = 2**15  # it counts this much beside its content, which bounds their number too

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

    @property
    def book(self) -> str:
        """Where the room that it takes is counted."""
        return FILES_BOOK

    @property
    def needs(self) -> list[str]:
        """The segments that stay for as long as it does."""
        return []

    def listed_in(self) -> Iterator[tuple[str, float, str]]:
        """The sorted sets that name it, with its score and its member in each."""
        yield EXPIRY, self.kept_until, self.id
        yield from ((_list_of(type(self), owner), 0, self.id) for owner in (self.owner, None))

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
class Task(Entry):
    """Work that outlives a connection."""

    holder: str = ""  # the only one who may carry it on
    is_finished: bool = False  # it needs a front no more


@dataclass(frozen=True, kw_only=True)
class Batch(Task):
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
    unrun: int = 0  # those among the failed that a cancel or its deadline left unanswered
    tokens: Sequence[int] = (0, 0, 0)  # prompt, generated, cached and, after 0.2.0, reasoning
    errors: Sequence[Json] = ()
    output_file_id: str | None = None
    error_file_id: str | None = None
    hold_reason: str | None = None
    journals: Mapping[str, int] = field(default_factory=dict)  # by holder, the bytes that count and have been charged

    @property
    def has_ended(self) -> bool:
        return self.status in ENDINGS

    def moved_to(self, status: str) -> "Batch":
        return dataclasses.replace(self, status=status, reached={status: int(time.time())} | self.reached)


@dataclass(frozen=True, kw_only=True)
class Items(Entry):
    """An entry whose file holds items of a conversation."""

    OVERHEAD = 2**11

    path: str
    names: Mapping[str, int] = field(default_factory=dict)  # what an item can be found by -> its place in the file
    is_on_disk: bool = True  # else its files are in the queue's Redis

    @property
    def book(self) -> str:
        return STORED_BOOK

    def listed_in(self) -> Iterator[tuple[str, float, str]]:
        return ((NAMES, 0, name + self.id) for name in self.names)


@dataclass(frozen=True, kw_only=True)
class Segment(Items):
    """The items that a conversation has gained since its `parent`. It stays for as long as anything needs it."""

    ID_PREFIX = "items_"

    parent: str

    @property
    def needs(self) -> list[str]:
        return [self.parent] if self.parent else []

    def listed_in(self) -> Iterator[tuple[str, float, str]]:
        yield EXPIRY, 0, self.id
        yield from super().listed_in()


@dataclass(frozen=True, kw_only=True)
class StoredResponse(Items, Task):
    ID_PREFIX = "resp_"

    status: str
    model: str = ""  # that a background response waits for
    log: str = ""  # the path of its events, if it is streamed in the background
    log_bytes: int = 0  # once it has ended
    setup: str = ""  # the segment with its instructions and tools
    inputs: str = ""  # the last segment of its conversation
    input_bytes: int = 0
    reply_bytes: int = 0  # of the Response
    ended: float = 0
    other_user: str = ""  # who owns it too: 0.2.0 stored the user of a header, but not that of the body

    @property
    def book(self) -> str:
        return STORED_BOOK if self.is_finished else RUNNING_BOOK

    @property
    def needs(self) -> list[str]:
        return [segment for segment in (self.setup, self.inputs) if segment]

    @property
    def owners(self) -> list[Owner]:
        return [self.owner, *([Owner(self.client, self.other_user)] if self.other_user else [])]

    @property
    def request_path(self) -> str:
        """A background response's request, until its conversation is in segments."""
        return f"{self.id}/request"

    @property
    def queued_path(self) -> str:
        return f"{self.id}/queued"

    def listed_in(self) -> Iterator[tuple[str, float, str]]:
        yield EXPIRY, self.kept_until, self.id
        if self.is_finished:
            yield LIST + self.ID_PREFIX + self.client, self.ended, self.id
        yield from super().listed_in()

    @classmethod
    def new_id(cls) -> str:
        """It has nothing to do with its request's, which the queue, the history and the log show."""
        return cls.ID_PREFIX + secrets.token_hex(12)


KINDS = (File, Batch, Segment, StoredResponse)
E = TypeVar("E", bound=Entry)
Changes = Sequence[tuple[Entry | None, Entry | None]]  # each entry as it was read, and as it is to be


class Room(NamedTuple):
    """In bytes."""

    client_room: float
    total_room: float


class NoRoom(Exception):
    """Its argument is the field of the Room that is too small."""


class Records:
    """Every method may raise RecordsUnavailable."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def get(self, kind: type[E], entry_id: str) -> E | None:
        return next(self.read(kind, [entry_id]), None)

    def read(self, kind: type[E], ids: Iterable[str]) -> Iterator[E]:
        """Those that exist, and are of this kind."""
        kinds = {each: own for each in ids if each.isascii() for own in KINDS if each.startswith(own.ID_PREFIX)}
        wanted = {each: own for each, own in kinds.items() if issubclass(own, kind)}
        found = self._store.call("HMGET", ENTRIES, *wanted) if wanted else ()
        for own, stored in zip(wanted.values(), found, strict=True):
            if stored:
                with self._store.parsing():
                    entry = own(**json.loads(stored), as_read=stored.decode())
                yield cast(E, entry)

    def listed(self, kind: type[E], owner: Owner | None, after: str = "", oldest_first: bool = False) -> Iterator[E]:
        """Everybody's, without an owner. It reads a page at a time."""
        command, first, last = ("ZRANGEBYLEX", "-", "+") if oldest_first else ("ZREVRANGEBYLEX", "+", "-")
        name = _list_of(kind, owner)
        while ids := self._ids(command, name, f"({after}" if after else first, last, "LIMIT", 0, _PAGE):
            yield from self.read(kind, ids)
            after = ids[-1]

    def unfinished_ids(self) -> list[str]:
        return sorted(self._ids("SMEMBERS", UNFINISHED))

    def unfinished_batches(self) -> list[Batch]:
        return list(self.read(Batch, self.unfinished_ids()))

    def overdue(self, skipped: int) -> list[Entry]:
        """A page of them."""
        return list(self.read(Entry, self._ids("ZRANGEBYSCORE", EXPIRY, 0, int(time.time()), "LIMIT", skipped, _PAGE)))

    def named(self, names: Sequence[str]) -> list[str]:
        """For each name, the id of an entry that has it, or an empty string."""
        return [each.decode() for each in self._store.run(lua(__package__, "find"), [NAMES], *names)] if names else []

    def oldest_response(self, client: str) -> StoredResponse | None:
        """Of those that have ended."""
        return next(
            self.read(StoredResponse, self._ids("ZRANGE", LIST + StoredResponse.ID_PREFIX + client, 0, 0)), None
        )

    def largest_clients(self, book: str) -> list[str]:
        return [client for client in self._ids("ZREVRANGE", f"{book}:ranked", 0, 16) if client != "*"]

    def has(self, entry_id: str) -> bool:
        return bool(self._store.call("HEXISTS", ENTRIES, entry_id))

    def lacking(self, book: str, client: str, room: Room, growth: int = 0) -> str | None:
        """The field of `room` that is exceeded, if any is."""
        taken = (int(count or 0) for count in self._store.call("HMGET", book, client, "*"))
        return next(
            (name for name, used, most in zip(Room._fields, taken, room, strict=True) if used + growth > most), None
        )

    def write(self, changes: Changes, room: Room | None = None, outcomes: Sequence[Outcome] = ()) -> bool:
        """Replaces each entry with its pair and charges the outcomes, all at once. Raises NoRoom.

        False if one has changed since it was read, needs one that is gone, or is to go and is still needed.
        """
        asked: Json = {"changes": [_describe(old, new) for old, new in changes], **(room._asdict() if room else {})}
        if outcomes:
            asked["usage"] = ledger.encode(usage_of(outcomes))
        verdict = self._store.write("write", [USERS, ENTRIES, EXPIRY, UNFINISHED, NEEDED_BY], "", asked, __package__)
        if verdict in Room._fields:
            raise NoRoom(verdict)
        return verdict == "done"

    def change(
        self,
        kind: type[E],
        entry_id: str,
        edit: Callable[[E], E],
        adding: Sequence[Entry] = (),
        owed: Callable[[E], Sequence[Outcome]] = lambda _: (),
    ) -> E | None:
        """Applies `edit` to the entry as it stands, if there is one.

        With a change, `adding` is stored and what is `owed` on the old entry is charged, all at once.
        """
        while (old := self.get(kind, entry_id)) is not None:
            new = edit(old)
            if new == old or self.write([(old, new), *((None, entry) for entry in adding)], outcomes=owed(old)):
                return new
        return None

    def _ids(self, *command: str | int) -> list[str]:
        return [entry_id.decode() for entry_id in self._store.call(*command)]


def _describe(old: Entry | None, new: Entry | None) -> Json:
    def state(entry: Entry, text: str) -> Json:
        size, listed = (
            entry.bytes + entry.OVERHEAD,
            [(name, str(score), each) for name, score, each in entry.listed_in()],
        )
        return {"json": text, "book": entry.book, "bytes": size, "needs": entry.needs, "listed": listed}

    entry = new or old
    assert entry is not None
    change: Json = {"id": entry.id, "client": entry.client, "unfinished": isinstance(new, Task) and not new.is_finished}
    if old:
        change["old"] = state(old, old.as_read)
    if new:
        change["new"] = state(new, json.dumps({name: value for name, value in vars(new).items() if name != "as_read"}))
    return change


def _list_of(kind: type[Entry], owner: Owner | None) -> str:
    return LIST + kind.ID_PREFIX + (json.dumps(owner) if owner else "")
