"""Passes on an embeddings reply. A large one goes an entry at a time, so that it is never held or parsed whole."""

import base64
import re
import struct
from collections.abc import Callable, Iterator

from llm_server.protocol import jsonio
from llm_server.protocol.errors import MalformedOutput, backend_error
from llm_server.protocol.jsonio import Json

PART_BYTES = 2**20  # a smaller reply goes whole
MAX_ENTRY_BYTES = 32 * 2**20
_LIST_START = re.compile(rb'"data"\s*:\s*\[')
_AFTER_ENTRY = re.compile(rb"\s*([,\]])")


def relay_embeddings(
    pieces: Iterator[bytes], body: Json, model: str, send: Callable[[bytes], None]
) -> tuple[bytes, Json]:
    """Returns the bytes that have not been sent, and the reply's fields, of which `usage` is one."""
    wants_base64, reader = body.get("encoding_format") == "base64", _Reader(pieces)
    if not reader.read_beyond(PART_BYTES):
        reply: Json = _checked(reader.buffer) | {"model": model}
        if wants_base64:
            reply["data"] = list(map(_in_base64, reply["data"]))
        return jsonio.dumps(reply), reply
    before, part, separator = reader.skip_to_list(), bytearray(b'{"data":['), b""
    for entry in reader.entries():
        if len(part) > PART_BYTES:
            send(bytes(part))
            part.clear()
        part += separator
        part += jsonio.dumps(_in_base64(jsonio.object_or_none(entry))) if wants_base64 and b"[" in entry else entry
        separator = b","
    reader.read_beyond(PART_BYTES)
    fields = _checked(before + b"]" + reader.buffer) | {"model": model}
    del fields["data"]
    return b"%b],%b" % (bytes(part), jsonio.dumps(fields)[1:]), fields


class _Reader:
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


def _checked(data: bytes | bytearray) -> Json:
    if (reply := jsonio.object_or_none(bytes(data))) is None:
        raise MalformedOutput("the reply is not a JSON object")
    if reply.get("error") or reply.get("object") == "error":
        raise backend_error(None, reply)
    if not isinstance(reply.get("data"), list):
        raise MalformedOutput("the reply has no results")
    return reply


def _in_base64(entry: Json | None) -> Json:
    """For engines that ignore `encoding_format`: the Node SDK would misread their floats."""
    if not isinstance(entry, dict) or "embedding" not in entry:
        raise MalformedOutput("the reply holds no list of embeddings")
    if not isinstance(vector := entry["embedding"], list):
        return entry
    try:
        return entry | {"embedding": base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()}
    except (OverflowError, struct.error) as error:
        raise MalformedOutput("an embedding is not a list of numbers") from error
