"""Server-sent events. Inside the proxy an event is always `data: <one line>` and a blank line."""

from collections.abc import Iterator
from typing import Any

from llm_server.protocol import jsonio
from llm_server.protocol.errors import MalformedOutput
from llm_server.protocol.jsonio import Json

DONE = b"data: [DONE]\n\n"
MAX_EVENT_BYTES = 16 * 2**20


def event(value: Any) -> bytes:
    return b"data: " + jsonio.dumps(value) + b"\n\n"


def named_event(name: str, value: Any) -> bytes:
    return b"event: " + name.encode() + b"\n" + event(value)


def split(events: bytes) -> list[bytes]:
    """The data of each event in a run of whole events."""
    return events[6:-2].split(b"\n\ndata: ") if events else []


def parse(data: bytes) -> Json:
    chunk = jsonio.object_or_none(data)
    if chunk is None:
        raise MalformedOutput("an event is not a JSON object")
    return chunk


def chunks(events: bytes) -> Iterator[Json]:
    return map(parse, split(events))


class EventReader:
    """Turns bytes, split anywhere, into runs of whole events in the inside form. Comments are dropped."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._data: list[bytes] = []
        self._size = 0
        self._is_error = False
        self._after_cr = False
        self._at_start = True

    def feed(self, piece: bytes) -> bytes:
        if not self._size and not self._line and _is_inside_form(piece):
            self._after_cr = self._at_start = False
            return piece
        if not piece:
            return b""
        if self._after_cr:
            piece = piece.removeprefix(b"\n")
        self._after_cr = piece.endswith(b"\r")
        first, *others = piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        self._line += first
        events = []
        for text in others:
            events.append(self._take(bytes(self._line)))
            self._line = bytearray(text)
        if self._size + len(self._line) > MAX_EVENT_BYTES:
            raise MalformedOutput(f"an event is longer than {MAX_EVENT_BYTES >> 20} MB")
        return b"".join(events)

    def _take(self, line: bytes) -> bytes:
        if self._at_start:
            line, self._at_start = line.removeprefix(b"\xef\xbb\xbf"), False
        if line:
            field, _, value = line.partition(b":")
            if field in (b"data", b"error"):
                self._data.append(value.strip())
            if field == b"error" or (field == b"event" and value.strip() == b"error"):
                self._is_error = True
            if field:
                self._size += len(line)
            return b""
        data, is_error = b" ".join(self._data).strip(), self._is_error
        self._data, self._size, self._is_error = [], 0, False
        if is_error:
            body = jsonio.object_or_none(data) or {"message": data.decode(errors="replace")}
            return event(body if "error" in body else {"error": body})
        return b"data: " + data + b"\n\n" if data else b""


def _is_inside_form(piece: bytes) -> bool:
    return (
        piece.startswith(b"data: {")
        and piece.endswith(b"}\n\n")
        and b"\r" not in piece
        and ((lines := piece.count(b"\n")) == 2 or lines == 2 * piece.count(b"}\n\ndata: {") + 2)
    )
