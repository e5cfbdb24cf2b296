"""The recent requests of all fronts. Each kind has a capped stream, so a flood of one pushes out no other."""

import heapq
from collections.abc import Iterator
from types import MappingProxyType
from typing import NamedTuple

from llm_server.queue import redis_keys
from llm_server.queue.reader import Reader

# A kind is a result, or the lines of batches.
KEPT = MappingProxyType({"ok": 10_000, "cancelled": 2000, "refused": 2000, "error": 2000, "batch": 2000})
KEPT_SECONDS = 7 * 86400
PAGE = 250

Position = tuple[int, int]  # when it was stored, in ms, and a number. One sequence runs through all the streams


class Entry(NamedTuple):
    position: Position
    data: bytes


def newest_first(link: Reader, kinds: list[str], before: Position | None, oldest_ms: int) -> Iterator[Entry]:
    """Reads a page at a time, as the entries are asked for."""
    return heapq.merge(*(_read(link, kind, before, oldest_ms) for kind in kinds), reverse=True)


def _read(link: Reader, kind: str, before: Position | None, oldest_ms: int) -> Iterator[Entry]:
    while True:
        end = "({}-{}".format(*before) if before else "+"
        page = link.command("XREVRANGE", redis_keys.HISTORY + kind, end, oldest_ms, "COUNT", PAGE)
        for entry_id, fields in page:
            milliseconds, number = entry_id.split(b"-")
            before = int(milliseconds), int(number)
            yield Entry(before, fields[b""])
        if len(page) < PAGE:
            return
