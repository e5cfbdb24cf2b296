"""Reads an embeddings reply an entry at a time, without parsing its numbers, of which there may be millions."""

import re
from collections.abc import Iterator

from llm_server.protocol.errors import MalformedOutput

PART_BYTES = 2**20  # a smaller reply goes whole
MAX_ENTRY_BYTES = 32 * 2**20
_LIST_START = re.compile(rb'"data"\s*:\s*\[')
_AFTER_ENTRY = re.compile(rb"\s*([,\]])")
_VECTOR_START = re.compile(rb'"embedding"\s*:\s*(["\[])')
_INDEX = re.compile(rb'"index"\s*:\s*([0-9]{1,9})')


class EntryReader:
    """Finds the entries of the list by their braces, which neither numbers nor base64 contain."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self.buffer = bytearray()

    def read_beyond(self, size: int) -> bool:
        """Returns False if the reply ends first."""
        while len(self.buffer) <= size:
            if (piece := next(self._pieces, None)) is None:
                return False
            self.buffer += piece
        return True

    def skip_to_list(self) -> bytes:
        if (start := _LIST_START.search(self.buffer)) is None:
            raise MalformedOutput("the reply has no results")
        return self._take(start.end())

    def entries(self) -> Iterator[bytes]:
        while True:
            entry = self._take(self._end_of_entry())
            while (after := _AFTER_ENTRY.match(self.buffer)) is None:
                self._read_more()
            is_last = after[1] == b"]"
            self._take(after.end())
            yield entry
            if is_last:
                return

    def _end_of_entry(self) -> int:
        depth = end = 0
        while True:
            closing = self.buffer.find(b"}", end)
            start, end = end, len(self.buffer) if closing < 0 else closing + 1
            depth += self.buffer.count(b"{", start, end)
            if closing < 0:
                self._read_more()
            elif (depth := depth - 1) <= 0:
                return end

    def _read_more(self) -> None:
        if len(self.buffer) > MAX_ENTRY_BYTES:
            raise MalformedOutput(f"one embedding is longer than {MAX_ENTRY_BYTES >> 20} MB")
        if not self.read_beyond(len(self.buffer)):
            raise MalformedOutput("the reply ends inside its list of embeddings")

    def _take(self, size: int) -> bytes:
        taken = bytes(self.buffer[:size])
        del self.buffer[:size]
        return taken


def vectors(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """The JSON of each embedding, in the inputs' order. It reads `pieces` to their end."""
    reader, due = EntryReader(pieces), 0
    early: dict[int, bytes] = {}
    reader.read_beyond(PART_BYTES)
    reader.skip_to_list()
    for entry in reader.entries():
        if (start := _VECTOR_START.search(entry)) is None:
            raise MalformedOutput("the reply holds no list of embeddings")
        end = entry.rfind(b"]") if start[1] == b"[" else entry.find(b'"', start.end())
        index = _INDEX.search(entry)
        early[max(due, int(index[1]) if index else 0)] = entry[start.start(1) : end + 1]
        while due in early:
            yield early.pop(due)
            due += 1
    yield from (early[index] for index in sorted(early))
    for _ in pieces:
        pass
