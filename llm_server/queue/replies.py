"""The daemon's side of a job: its reply pieces, its charges and its end."""

import time
from collections import deque
from typing import Any

import gevent

from llm_server.protocol import jsonio
from llm_server.protocol.usage import Usage
from llm_server.queue import redis_keys, wire
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.link import LARGE_BYTES, Link
from llm_server.queue.messages import Blob, MessageKind, Piece, header
from llm_server.queue.outbox import Call
from llm_server.queue.scripts import Argument
from llm_server.scheduler.events import Ended

ARGUMENTS_PER_CALL = 2000  # Lua's unpack() stops near 8000
REPLY_BLOB_SECONDS = 120
SECONDS_BETWEEN_BATCHES = 0.004
PROMPT_PIECES = 2  # the role and the first token wait for no batch
SECONDS_BETWEEN_CHARGES = 0.25
UNREAD_PART_BYTES = 4 * 2**20  # of one job, in Redis
SECONDS_BETWEEN_LOOKS = 0.02


class ReplyBatcher:
    """Collects pieces and charges from all jobs, and sends one batch per front.

    A batch costs far more CPU than a piece in it, so a busy daemon lets pieces gather for a moment. A piece after a
    quiet spell leaves at once, and so do the start and the end of any reply, with all that has gathered.
    """

    def __init__(self, link: Link) -> None:
        self.link = link
        self._pieces: dict[bytes, list[Argument]] = {}
        self._charges: dict[str, Usage] = {}
        self._ends: list[tuple[str, bytes, list[bytes]]] = []  # a daemon's name, a front, and last pieces yet to leave
        self._next_batch = self._next_charges = 0.0
        self._timer: Any = None

    def add_piece(self, front: bytes, head: bytes, data: bytes) -> None:
        if (pieces := self._pieces.get(front)) is None:
            self._pieces[front] = [head, data]
            self._send_soon()
        else:
            pieces += (head, data)

    def add_charge(self, job: bytes, total: Usage) -> None:
        """It leaves with the first batch after charges are due, which is ahead of any job's end."""
        self._charges[job.decode()] = total
        if time.monotonic() >= self._next_charges:
            self._send_soon()

    def finish(self, daemon: str, job: bytes, *arguments: Argument) -> None:
        self._next_charges = 0  # the slot goes to whoever has been served least
        self.link.send("finish", daemon, job, *arguments)

    def keep_end(self, daemon: str, front: bytes, pieces: list[bytes]) -> None:
        """Unsent calls are lost with their connection. A reply that was whole by then leaves on the next one."""
        self._ends.append((daemon, front, pieces))

    def _send_soon(self) -> None:
        if self._timer is not None:
            return
        if (seconds := self._next_batch - time.monotonic()) <= 0:
            self.link.wake()
        else:
            self._timer = gevent.get_hub().loop.timer(seconds)
            self._timer.start(self._time_is_up)

    def _time_is_up(self) -> None:
        self._timer.close()
        self._timer = None
        self.link.wake()

    def gather(self) -> list[Call]:
        now = time.monotonic()
        for daemon, front, pieces in self._ends:
            if daemon != self.link.process or not self.link.connected.is_set():
                self._pieces.setdefault(front, []).extend(pieces)
        self._ends.clear()
        if self._pieces:
            self._next_batch = now + SECONDS_BETWEEN_BATCHES
        calls: list[Call] = [
            ("deliver", (front, *pieces[start : start + ARGUMENTS_PER_CALL]))
            for front, pieces in self._pieces.items()
            for start in range(0, len(pieces), ARGUMENTS_PER_CALL)
        ]
        self._pieces = {}
        if self._charges and now >= self._next_charges:
            calls.append(("tell_leader", (MessageKind.CHARGED.value, "-", jsonio.dump_tuples(self._charges))))
            self._charges, self._next_charges = {}, now + SECONDS_BETWEEN_CHARGES
        return calls


def report_lost(link: Link, job: bytes) -> None:
    """Ends a job that Redis counts as this daemon's, and that it does not hold."""
    link.send("finish", link.process, job, "", header(MessageKind.LOST, job), b"")


class ReplyChannel:
    """Numbers one job's pieces, so that its front can tell a repeat or a gap."""

    def __init__(self, batcher: ReplyBatcher, front: bytes, job: bytes) -> None:
        self._batcher = batcher
        self._daemon = batcher.link.process
        self._front = front
        self._job = job
        self._sequence = 0
        self._part_bytes = 0
        self._unread: deque[tuple[int, str]] | None = None  # where each stored part begins, and its key

    @property
    def holds_slot(self) -> bool:
        """False once the lease under which the job came is in doubt or gone, even if the daemon has joined again."""
        link = self._batcher.link
        return link.has_lease and link.process == self._daemon

    def send(self, kind: MessageKind, data: bytes) -> None:
        self._batcher.add_piece(self._front, *self._piece(kind, data))
        if self._sequence <= PROMPT_PIECES:
            self._batcher.link.wake()

    def send_part(self, data: bytes) -> None:
        """Waits while the client is behind. After the first megabyte parts are stored, and reading one deletes it."""
        unread = self._unread = self._unread or deque()
        while unread and self._part_bytes - unread[0][0] > UNREAD_PART_BYTES:
            if self._batcher.link.command("EXISTS", unread[0][1]):
                gevent.sleep(SECONDS_BETWEEN_LOOKS)
            else:
                unread.popleft()
        unread.append((self._part_bytes, redis_keys.BLOB + self._next_blob_name()))
        self._part_bytes += len(data)
        self._batcher.add_piece(self._front, *self._piece(MessageKind.PART, data, self._part_bytes > 8 * LARGE_BYTES))

    def charge(self, total: Usage) -> None:
        self._batcher.add_charge(self._job, total)

    def finish(self, ended: Ended | None, *last: Piece) -> None:
        """Give the slot back, with the last pieces in the same step."""
        pieces = [part for kind, data in last for part in self._piece(kind, data)]
        if last and last[-1][0] is MessageKind.END:
            self._batcher.keep_end(self._daemon, self._front, pieces)
        self._batcher.finish(self._daemon, self._job, wire.write_ended(ended) if ended else "", *pieces)

    def _next_blob_name(self) -> str:
        return f"{self._job.decode()}/{self._sequence + 1}"

    def _piece(self, kind: MessageKind, data: bytes, is_stored: bool = False) -> tuple[bytes, bytes]:
        if is_stored or len(data) > LARGE_BYTES:
            blob = Blob(kind, self._next_blob_name(), len(data))
            try:
                self._batcher.link.put_blob(blob.name, data, REPLY_BLOB_SECONDS)
                kind, data = MessageKind.LARGE, blob.encode()
            except QueueUnavailable:
                pass  # out of memory, most likely; the script is still allowed, and a running job must finish
        self._sequence += 1
        return header(kind, self._job, self._sequence), data
