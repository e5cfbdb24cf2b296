"""Stored responses in the folder and the records.

A conversation is a chain of segments, each with the items that a request added to the longest start that was stored
already. So it takes room in proportion to its text, whether its client names the last response or sends it all again.
A response's own file has its output, and whatever else no later turn includes.
"""

import contextlib
import dataclasses
import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from llm_server.accounts.records.owners import Owner
from llm_server.accounts.records.store import RecordsUnavailable
from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.settings.model import MEGABYTE, Settings
from llm_server.tasks.folder import in_thread
from llm_server.tasks.records import STORED_BOOK, Entry, Items, Room, Segment, StoredResponse
from llm_server.tasks.service import Tasks
from llm_server.telemetry.outcome import Outcome

NAME_BYTES = 150  # what each name of an item takes in the records
SETUP = ("instructions", "tools")  # large, and the same from one response to the next


class Item(NamedTuple):
    data: bytes  # JSON
    id: str = ""  # its own, if it has one


def as_items(items: Sequence[Json]) -> list[Item]:
    return [Item(jsonio.dumps(item), item["id"] if isinstance(item.get("id"), str) else "") for item in items]


class Packed(NamedTuple):
    """A file: a line of JSON, a line for each item, an empty line, and a stream's last events."""

    head: bytes
    items: Sequence[bytes] = ()
    events: bytes = b""

    def encode(self) -> bytes:
        return b"\n".join([self.head, *self.items, b"", self.events])

    @classmethod
    def decode(cls, data: bytes) -> "Packed":
        lines, _, events = data.partition(b"\n\n")
        head, *items = lines.split(b"\n")
        return cls(head, items, events)


def room_in(settings: Settings) -> Room:
    return Room(settings.responses.max_mb_per_client * MEGABYTE, settings.responses.max_mb * MEGABYTE)


def default_ids(user: str, items: Sequence[bytes], root: bytes = b"items") -> Iterator[str]:
    """The id of each item that has none of its own. It stands for the whole conversation up to there."""
    chain = hashlib.sha256(b"%b %b" % (root, jsonio.dumps(user)))
    for item in items:
        chain.update(item)
        yield f"item_{chain.hexdigest()[:32]}"


def name_of(owner: Owner, item_id: str, is_end: bool = False) -> str:
    """An id comes from the client, and means something only to its owner. A segment's last has a second name."""
    return hashlib.sha256(jsonio.dumps([*owner, item_id, is_end])).hexdigest()[:24]


class ResponseStore:
    """Every method may raise RecordsUnavailable. Those that write raise OSError, and those that read ApiError."""

    def __init__(self, tasks: Tasks) -> None:
        self.records = tasks.records
        self.tasks = tasks

    def save(
        self,
        stored: StoredResponse,
        inputs: Sequence[Item],
        response: Json,
        last_events: bytes = b"",
        replacing: Callable[[], StoredResponse] | None = None,
        outcomes: Sequence[Outcome] = (),
    ) -> None:
        """Stores a response that has ended.

        For one that ran in the background, `replacing` reads its record, and the same write charges `outcomes`.
        """
        outputs = as_items(response["output"])
        setup = Item(jsonio.dumps({name: response.get(name) for name in SETUP}))
        left_out = dict.fromkeys(("output", *SETUP) if stored.is_on_disk else ("output",))
        data = Packed(jsonio.dumps(response | left_out), [item.data for item in outputs], last_events).encode()
        names = {name_of(owner, item.id): place for owner in stored.owners for place, item in enumerate(outputs)}
        stored = dataclasses.replace(
            stored,
            status=response["status"],
            is_finished=True,
            names=names,
            bytes=stored.bytes + len(data) + NAME_BYTES * len(names),
            input_bytes=sum(len(item.data) for item in inputs),
            reply_bytes=len(data) + len(setup.data),
        )
        is_saved = False
        while not is_saved:  # a segment that it builds on may be removed meanwhile
            old, added = replacing() if replacing else self.records.get(StoredResponse, stored.id), list[Segment]()
            if old and old.is_finished:
                return
            try:
                if stored.is_on_disk:
                    setup_id, inputs_id = (
                        self._chain(stored, [setup], b"setup", added),
                        self._chain(stored, inputs, b"items", added),
                    )
                    stored = dataclasses.replace(stored, setup=setup_id, inputs=inputs_id)
                self.tasks.place_of(stored).write(stored.path, 0, data, durably=True)
            except BaseException:
                self._discard(added if replacing else [*added, stored])
                raise
            changes = [*((None, segment) for segment in added), (old, stored)]
            if not (is_saved := self.tasks.write(changes, outcomes=outcomes)):
                self._discard(added)
        with contextlib.suppress(RecordsUnavailable):  # the next one makes the room
            self._make_room(stored)

    def _chain(self, stored: StoredResponse, items: Sequence[Item], root: bytes, added: list[Segment]) -> str:
        """Writes the segments that these items lack, and puts their records in `added`. Returns the last one's id.

        Items that are stored only in the middle of a segment get one of their own, for the next turn to build on.
        """
        owner, ids = stored.owner, list(default_ids(stored.user, [item.data for item in items], root))
        ends = self.records.named([name_of(owner, each, is_end=True) for each in ids])
        start = max((place + 1 for place, found in enumerate(ends) if found), default=0)
        parent, names = ends[start - 1] if start else "", [name_of(owner, each) for each in ids]
        known = start + sum(map(bool, self.records.named(names[start:])))
        for first, stop in ((start, known), (known, len(items))):
            if own := items[first:stop]:
                places = {name: place for place, name in enumerate(names[first:stop])}
                places |= {name_of(owner, item.id): place for place, item in enumerate(own) if item.id}
                places[name_of(owner, ids[stop - 1], is_end=True)] = len(own) - 1
                data = Packed(jsonio.dumps({"parent": parent}), [item.data for item in own]).encode()
                segment = Segment(
                    id=(segment_id := Segment.new_id()),
                    client=stored.client,
                    user=stored.user,
                    created=stored.created,
                    kept_until=0,
                    bytes=len(data) + NAME_BYTES * len(places),
                    path=segment_id,
                    names=places,
                    parent=parent,
                )
                added.append(segment)
                self.tasks.folder.write(segment.path, 0, data, durably=True)
                parent = segment.id
        return parent

    def _discard(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self.tasks.remove_files(entry)

    def _make_room(self, newest: StoredResponse) -> None:
        """Removes the oldest of its client's, or of whoever has most, until the rest fit."""
        records, room = self.records, room_in(self.tasks.gateway.settings.current)
        if not records.lacking(STORED_BOOK, newest.client, room):
            return
        with self.tasks.evicting:
            while full := records.lacking(STORED_BOOK, newest.client, room):
                clients = [newest.client] if full == "client_room" else records.largest_clients(STORED_BOOK)
                oldest = (each for each in map(records.oldest_response, clients) if each and each.id != newest.id)
                if (victim := next(oldest, None)) is None:
                    return
                self.tasks.remove(victim)

    def has_lost_files(self, running: StoredResponse) -> bool:
        """Whether it can never go on, as when a failover has undone the write after which its files were removed.

        A front that sees none of its files may only have another folder.
        """
        has, needed = self.tasks.folder.has, filter(None, (running.request_path, running.log))
        return running.is_on_disk and has(running.queued_path) and not all(map(has, needed))

    def file_of(self, entry: Items, path: str = "") -> Packed:
        with self._reading(entry):
            return Packed.decode(self.tasks.place_of(entry).get(path or entry.path))

    def response(self, stored: StoredResponse) -> Json:
        file = self.file_of(stored)
        response: Json = jsonio.loads(file.head)
        for setup in self._segments(stored, stored.setup):
            response |= jsonio.loads(setup)
        response["output"] = [jsonio.loads(item) for item in file.items]
        return response | {"status": stored.status}

    def inputs(self, stored: StoredResponse) -> Sequence[bytes]:
        """Its conversation, up to its output."""
        if stored.is_finished and stored.is_on_disk:
            return self._segments(stored, stored.inputs)
        return self.file_of(stored, stored.request_path).items

    def _segments(self, stored: StoredResponse, last: str) -> list[bytes]:
        with self._reading(stored):
            return in_thread(_read_chain, self.tasks.folder.root, last) if last else []

    @contextlib.contextmanager
    def _reading(self, entry: Items) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not entry.is_on_disk and self.tasks.remove(entry):
                message = "The response had 'store' set to false, and was lost when the queue's Redis restarted."
                raise ApiError(404, message, "not_found") from None
            if entry.is_on_disk and self.records.get(Items, entry.id) == entry:
                raise self.tasks.fault(error) from None
            raise ApiError(
                503, "The response cannot be read just now. Try again.", "try_again", retry_after=1
            ) from None


def _read_chain(root: Path, segment: str) -> list[bytes]:
    items: list[bytes] = []
    while segment:
        file = Packed.decode((root / segment).read_bytes())
        items += reversed(file.items)
        segment = jsonio.loads(file.head)["parent"]
    return items[::-1]


def new_record(owner: Owner, response_id: str, created: int, seconds: float) -> StoredResponse:
    """For a response that is kept for that long from now."""
    now = time.time()
    return StoredResponse(
        id=response_id,
        client=owner.client,
        user=owner.user,
        created=created,
        kept_until=int(now + seconds + 1),
        path=response_id,
        status="queued",
        ended=now,
    )
