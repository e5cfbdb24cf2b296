"""Many streams of bytes over one websocket, between a front and a worker. Neither end trusts the other's frames.

Each stream carries one HTTP exchange with the worker's engine. Streams alternate a slice at a time, and each may be
only a window ahead of its reader, so a large or unread one holds up no other.
"""

import struct
from collections import deque
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import gevent
from gevent.event import Event

from llm_server.protocol import jsonio
from llm_server.protocol.errors import MalformedOutput

SLICE_BYTES = 2**14
MOST_MESSAGE_BYTES = 4 * SLICE_BYTES
WINDOW_BYTES = 2**19
MOST_HEAD_BYTES = 2**13
PING_SECONDS = 2
SILENCE_SECONDS = 6  # under the 7 after which an engine counts as dead, which would count against its requests

_HEADER = struct.Struct(">BQH")  # a frame's kind, its stream, and the size of its data


class Frame(IntEnum):
    OPEN = 1  # a stream's first bytes. Only the front opens one
    DATA = 2
    END = 3
    RESET = 4
    CREDIT = 5  # this many more bytes may be sent
    # The rest are about the whole tunnel.
    LEAVE = 6  # from the worker: give me no new jobs, and close once the others have ended
    HAND_OVER = 7  # from the worker: close now
    MOVE = 8  # from the front: I am stopping, so dial again
    NOTICE = 9  # from the front: a line for the worker's log


class BrokenTunnel(Exception):
    """The other end has not kept to the protocol."""


class Stream:
    """Only the tunnel's own greenlet writes to the socket, so a caller may be interrupted anywhere."""

    def __init__(self, tunnel: "Tunnel", number: int, first: Frame) -> None:
        self.number = number
        self.on_end: Callable[[], object] = lambda: None
        self._tunnel = tunnel
        self._changed = Event()
        self._unsent = bytearray()
        self._next_kind = first
        self._last_kind: Frame | None = None  # follows what is unsent
        self._credit = WINDOW_BYTES
        self._unread = bytearray()
        self._uncredited = 0  # received, and not yet made good to the sender
        self._ending: Frame | None = None  # as received

    def write(self, data: bytes) -> None:
        """Waits while the reader or the link is behind."""
        self._unsent += data
        self._tunnel.schedule(self)
        while len(self._unsent) > SLICE_BYTES and not self._ending:
            self._wait()

    def write_head(self, head: list[Any], body: bytes) -> None:
        self._unsent += jsonio.dumps(head) + b"\n"
        self.write(body)

    def finish(self, is_whole: bool) -> None:
        """Ends it, after all that has been written."""
        self._last_kind = Frame.END if is_whole else Frame.RESET
        self._tunnel.schedule(self)

    def close(self) -> None:
        """Hangs up, unless it has ended."""
        self._unsent.clear()
        self.finish(is_whole=False)

    def read(self) -> bytes:
        """Whatever has arrived, or b"" at its end. Raises OSError if it was broken off."""
        while not (self._unread or self._ending):
            self._wait()
        if not self._unread and self._ending is Frame.RESET:
            raise ConnectionResetError
        data = bytes(self._unread)
        self._unread.clear()
        if self._uncredited >= WINDOW_BYTES // 4:
            self._tunnel.send(Frame.CREDIT, self._uncredited.to_bytes(4), self.number)
            self._uncredited = 0
        return data

    def read_head(self) -> tuple[Any, bytes]:
        """The line of JSON with which each direction begins, and what has arrived after it."""
        data = b""
        while b"\n" not in data and len(data) < MOST_HEAD_BYTES and (more := self.read()):
            data += more
        line, _, rest = data.partition(b"\n")
        try:
            return jsonio.loads(line[:MOST_HEAD_BYTES]), rest
        except ValueError:
            raise MalformedOutput("the reply has no head") from None

    def _wait(self) -> None:
        self._changed.clear()
        self._changed.wait()

    def take_frames(self) -> tuple[bytes, bool]:
        """Its next slice, and whether that is its last."""
        frames = b""
        if size := min(len(self._unsent), self._credit, SLICE_BYTES):
            frames, self._next_kind = _frame(self._next_kind, self.number, self._unsent[:size]), Frame.DATA
            del self._unsent[:size]
            self._credit -= size
            self._changed.set()
        if self._last_kind and not self._unsent:
            return frames + _frame(self._last_kind, self.number, b""), True
        if self._unsent and self._credit:
            self._tunnel.schedule(self)
        return frames, False

    def receive(self, kind: Frame, data: bytes) -> None:
        if kind is Frame.CREDIT:
            self._credit += int.from_bytes(data[:4])
            self._tunnel.schedule(self)
            return
        if kind in (Frame.END, Frame.RESET):
            self._ending = kind
            self._tunnel.forget(self)
            self.on_end()
        else:
            self._unread += data
            self._uncredited += len(data)
            if self._uncredited > WINDOW_BYTES:
                raise BrokenTunnel("it sent more than it was allowed")
        self._changed.set()


class Tunnel:
    def __init__(
        self, on_signal: Callable[[Frame, bytes], None], on_open: Callable[[Stream], None] | None = None
    ) -> None:
        """Neither callback may block. The front has no `on_open`."""
        self._on_signal = on_signal
        self._on_open = on_open
        self._streams: dict[int, Stream] = {}
        self._opened = 0
        self._urgent: deque[bytes] = deque()
        self._ready: dict[Stream, None] = {}  # in the order in which they write
        self._has_work = Event()
        self._is_closed = False

    def open(self) -> Stream:
        """Raises OSError."""
        if self._is_closed:
            raise ConnectionResetError
        self._opened += 1
        stream = self._streams[self._opened] = Stream(self, self._opened, Frame.OPEN)
        return stream

    def send(self, kind: Frame, data: bytes = b"", stream: int = 0) -> None:
        """Ahead of all streams. Does not block."""
        self._urgent.append(_frame(kind, stream, data[:SLICE_BYTES]))
        self._has_work.set()

    def schedule(self, stream: Stream) -> None:
        if stream.number in self._streams:
            self._ready[stream] = None
            self._has_work.set()

    def forget(self, stream: Stream) -> None:
        self._streams.pop(stream.number, None)
        self._ready.pop(stream, None)

    def write_until_closed(self, send_message: Callable[[bytes], None]) -> None:
        """All that is ready leaves in one message, of about a slice at most."""
        while not self._is_closed:
            self._has_work.clear()
            message = bytearray()
            while self._urgent and len(message) < SLICE_BYTES:
                message += self._urgent.popleft()
            while self._ready and len(message) < SLICE_BYTES:
                del self._ready[stream := next(iter(self._ready))]
                frames, is_last = stream.take_frames()
                message += frames
                if is_last:
                    self.forget(stream)
            if message:
                send_message(bytes(message))
            if self._urgent or self._ready:
                gevent.sleep(0)  # so that a token can get in between two slices
            else:
                self._has_work.wait()

    def receive(self, message: bytes) -> None:
        """Raises BrokenTunnel. Does not block."""
        start = 0
        while start < len(message):
            try:
                code, number, size = _HEADER.unpack_from(message, start)
                kind = Frame(code)
            except (struct.error, ValueError):
                raise BrokenTunnel("it sent a frame of no known kind") from None
            start += _HEADER.size + size
            if start > len(message):
                raise BrokenTunnel("it sent part of a frame")
            self._take(kind, number, message[start - size : start])

    def _take(self, kind: Frame, number: int, data: bytes) -> None:
        if kind >= Frame.LEAVE:
            self._on_signal(kind, data)
            return
        if kind is Frame.OPEN:
            if self._on_open is None or number in self._streams:
                raise BrokenTunnel("it opened a stream")
            self._streams[number] = Stream(self, number, Frame.DATA)
            self._on_open(self._streams[number])
        if stream := self._streams.get(number):  # or else this end has hung up on it
            stream.receive(kind, data)

    def close(self) -> None:
        """Breaks off every stream."""
        self._is_closed = True
        self._has_work.set()
        for stream in list(self._streams.values()):
            stream.receive(Frame.RESET, b"")


def _frame(kind: Frame, stream: int, data: bytes | bytearray) -> bytes:
    return _HEADER.pack(kind, stream, len(data)) + data
