"""Where the history of ended requests is stored: in streams of compressed blocks, bounded in age and in size.

It has a format of its own, which is part of its keys' names.
"""

import heapq
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from types import MappingProxyType
from typing import NamedTuple

from llm_server.accounts.records.redis_keys import PREFIX
from llm_server.accounts.records.store import Store, lua
from llm_server.settings.model import MEGABYTE, History

FORMAT = 1
_PREFIX = f"{PREFIX}history:{FORMAT}:"
BLOCKS = _PREFIX + "of:"  # + kind. Stream of zlib blocks, whose lines are a number, a space and an entry
STATE = _PREFIX + "state"  # hash: each stream -> its bytes; `last`, the latest id's ms; `aged`, a day's number
WRITER = _PREFIX + "writer:"  # + front process. The number of its last write. Expires

# A kind is a result, or the answered lines of batches. Each has its share, so a flood of one pushes out no other.
SHARES = MappingProxyType({"ok": 0.7, "batch": 0.15, "cancelled": 0.05, "refused": 0.05, "error": 0.05})
BLOCKS_PER_READ = 100
SECONDS_BETWEEN_READS, LINES_PER_PAUSE = 0.001, 500  # so that a long search stalls no stream

Position = tuple[int, int]  # when it was stored, in ms, and its number in that write


class Entry(NamedTuple):
    position: Position
    data: bytes


def add(store: Store, writer: str, number: int, entries: Sequence[tuple[str, bytes]], bounds: History) -> None:
    """Stores entries, each with its kind. Safe to repeat with the same number. With none, it only drops old ones."""
    arguments: list[str | int | bytes] = [number, int(bounds.keep_days * 86_400_000), int(bounds.max_mb * MEGABYTE)]
    for kind, share in SHARES.items():
        lines = [b"%d %b" % (index, data) for index, (own_kind, data) in enumerate(entries) if own_kind == kind]
        arguments += str(share), zlib.compress(b"\n".join(lines), 3) if lines else b""
    names = STATE, WRITER + writer, *(BLOCKS + kind for kind in SHARES)
    if store.run(lua(__package__, "history"), names, *arguments):
        store.compact()


def newest_first(store: Store, kinds: Iterable[str], before: Position, oldest_ms: int) -> Iterator[Entry]:
    """Reads a few blocks at a time, as the entries are asked for."""
    merged = heapq.merge(*(_read(store, kind, before, oldest_ms) for kind in kinds), reverse=True)
    for count, entry in enumerate(merged, 1):
        yield entry
        if count % LINES_PER_PAUSE == 0:
            time.sleep(SECONDS_BETWEEN_READS)


def _read(store: Store, kind: str, before: Position, oldest_ms: int) -> Iterator[Entry]:
    newest_ms = before[0]
    while blocks := store.call("XREVRANGE", BLOCKS + kind, newest_ms, max(0, oldest_ms), "COUNT", BLOCKS_PER_READ):
        for block_id, fields in blocks:
            ms = int(block_id.partition(b"-")[0])
            for line in reversed(zlib.decompress(fields[b""]).split(b"\n")):
                number, _, data = line.partition(b" ")
                if (position := (ms, int(number))) < before:
                    yield Entry(position, data)
        newest_ms = ms - 1
