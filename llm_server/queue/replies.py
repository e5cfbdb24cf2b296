"""The daemon's side of a job: its reply pieces, its charges and its end."""

from llm_server.queue.errors import QueueUnavailable
from llm_server.queue.link import LARGE_BYTES, Link
from llm_server.queue.outbox import Argument, Call

ARGUMENTS_PER_CALL = 2000  # Lua's unpack() stops near 8000
REPLY_BLOB_SECONDS = 120


class ReplyBatcher:
    """Collects pieces and charges from all jobs, so that each turn of the loop sends one batch per front."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self._pieces: dict[bytes, list[Argument]] = {}
        self._charges: list[Argument] = []

    def add_piece(self, front: bytes, header: bytes, data: bytes) -> None:
        if (pieces := self._pieces.get(front)) is None:
            self._pieces[front] = [header, data]
            self.link.wake()
        else:
            pieces += (header, data)

    def add_charge(self, job: bytes, total: float) -> None:
        self._charges += (job, total)
        self.link.wake()

    def gather(self) -> list[Call]:
        batches: list[tuple[str, Argument, list[Argument]]] = [("deliver", *batch) for batch in self._pieces.items()]
        if self._charges:
            batches.append(("charge", self.link.process, self._charges))
        self._pieces, self._charges = {}, []
        return [
            (name, (first, *rest[start : start + ARGUMENTS_PER_CALL]))
            for name, first, rest in batches
            for start in range(0, len(rest), ARGUMENTS_PER_CALL)
        ]


class ReplyChannel:
    """Numbers one job's pieces, so that its front can tell a repeat or a gap."""

    def __init__(self, batcher: ReplyBatcher, front: bytes, job: bytes) -> None:
        self._batcher = batcher
        self._daemon = batcher.link.process
        self._front = front
        self._job = job
        self._sequence = 0

    def send(self, kind: bytes, data: bytes) -> None:
        self._batcher.add_piece(self._front, *self._piece(kind, data))

    def charge(self, total: float) -> None:
        self._batcher.add_charge(self._job, total)

    def finish(self, total_cost: float | None, *last: tuple[bytes, bytes]) -> None:
        """Give the slot back, with the last pieces in the same step."""
        pieces = [part for kind, data in last for part in self._piece(kind, data)]
        self._batcher.link.send("finish", self._daemon, self._job, "" if total_cost is None else total_cost, *pieces)

    def _piece(self, kind: bytes, data: bytes) -> tuple[bytes, bytes]:
        if len(data) > LARGE_BYTES:
            try:
                self._batcher.link.put_blob(f"{self._job.decode()}/{self._sequence + 1}", data, REPLY_BLOB_SECONDS)
                kind, data = b"large-" + kind, b"%d" % len(data)
            except QueueUnavailable:
                pass  # out of memory, most likely; the script is still allowed, and a running job must finish
        self._sequence += 1
        return b"%b %b %d" % (kind, self._job, self._sequence), data
