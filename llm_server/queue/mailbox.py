"""Hands inbox entries to the greenlet that waits for them."""

import contextlib
from collections import deque
from collections.abc import Callable

import gevent
from gevent.hub import Waiter

from llm_server.protocol.errors import ApiError
from llm_server.queue.messages import Blob, MessageKind, Piece

MAX_UNREAD_BYTES = 8 * 2**20

_DATA = MessageKind.DATA
_ENDINGS = (MessageKind.END, MessageKind.ERROR, MessageKind.LOST, MessageKind.SHED)


class Mailbox:
    """The pieces of one job, in order and each once. Nothing that fills it blocks."""

    __slots__ = ("_on_behind", "_pieces", "_sequence", "_unread", "_waiter", "abort_reason", "is_over")

    def __init__(self, on_behind: Callable[[], None] = lambda: None) -> None:
        self._pieces: deque[Piece] = deque()
        self._waiter: Waiter[None] | None = None  # for its one reader. It is much cheaper than an Event
        self._sequence = 0
        self._unread = 0
        self._on_behind = on_behind
        self.is_over = False  # Redis holds nothing more for this job
        self.abort_reason: ApiError | None = None

    def receive(self, kind: MessageKind, sequence: int, data: bytes) -> None:
        """Pieces from the daemon are numbered from 1; notices from the scripts have 0."""
        if sequence:
            if sequence <= self._sequence:
                return
            if sequence > self._sequence + 1:
                self.post(MessageKind.GAP)
                return
            self._sequence = sequence
        is_behind = self._unread > MAX_UNREAD_BYTES  # before this piece, which may be that large by itself
        if kind is _DATA or kind is MessageKind.PART:
            self._unread += len(data)
        elif kind is MessageKind.LARGE:
            blob = Blob.decode(data)
            self._unread += blob.size
            self.is_over |= blob.kind in _ENDINGS
        elif kind in _ENDINGS:
            self.is_over = True
        self.post(kind, data)
        if is_behind and not self.is_over:
            self._on_behind()

    def post(self, kind: MessageKind, data: bytes = b"") -> None:
        self._pieces.append((kind, data))
        if (waiter := self._waiter) is not None:
            self._waiter = None
            waiter.hub.loop.run_callback(waiter.switch, None)

    def _wait(self) -> None:
        while not self._pieces:
            self._waiter = Waiter()
            self._waiter.get()

    def unread_blobs(self) -> list[Blob]:
        return [Blob.decode(data) for kind, data in self._pieces if kind is MessageKind.LARGE]

    def abort(self, reason: ApiError) -> None:
        self.abort_reason = reason
        self._pieces.clear()
        self.post(MessageKind.ABORT)

    def peek(self, seconds: float) -> MessageKind | None:
        """The kind of the next piece, if one comes in time."""
        with contextlib.suppress(TimeoutError), gevent.Timeout(seconds, TimeoutError):
            self._wait()
        return self._pieces[0][0] if self._pieces else None

    def take(self) -> Piece:
        """Waits for the next piece. Runs of events that have piled up come as one."""
        pieces = self._pieces
        self._wait()
        kind, data = pieces.popleft()
        if kind is _DATA:
            if pieces and pieces[0][0] is _DATA:
                run = [data]
                while pieces and pieces[0][0] is _DATA:
                    run.append(pieces.popleft()[1])
                data = b"".join(run)
            self._unread -= len(data)
        elif kind is MessageKind.PART:
            self._unread -= len(data)
        elif kind is MessageKind.LARGE:
            self._unread -= Blob.decode(data).size
        return kind, data
