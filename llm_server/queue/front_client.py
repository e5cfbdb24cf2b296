"""The queue as a front uses it: it submits jobs, and sorts what comes back into their mailboxes."""

import secrets
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol, cast

from gevent.event import Event

from llm_server.protocol import jsonio
from llm_server.queue import cluster, redis_keys, wire
from llm_server.queue.connection import QueueOutOfMemory, QueueUnavailable
from llm_server.queue.link import LARGE_BYTES, Link
from llm_server.queue.mailbox import Mailbox
from llm_server.queue.messages import Assignment, Blob, MessageKind, Piece, Verdict, Window
from llm_server.queue.outbox import Call
from llm_server.queue.scripts import Argument
from llm_server.scheduler.events import Place
from llm_server.scheduler.jobs import Job
from llm_server.scheduler.limits import Limit, Meter


class JobQueue(Protocol):
    """All that a request's life needs of the queue."""

    def submit(self, job: Job, windows: Sequence[Window], payload: bytes, mailbox: Mailbox, seconds: float) -> Verdict:
        """Queues a job that may wait that many `seconds`. Its pieces arrive in `mailbox`. Raises QueueUnavailable."""

    def places(self, jobs: Sequence[str]) -> dict[str, Place] | None:
        """Where those of the jobs stand that wait. None if no leader answers. Raises QueueUnavailable."""

    def settle(self, request: str, quotas: Sequence[Limit], used: Mapping[Meter, float]) -> None:
        """Counts what an ended request has used against its quotas. Does not block."""

    def fetch(self, blob: Blob) -> Piece:
        """The piece that a blob stands for. Raises QueueUnavailable."""

    def release(self, job_id: str, mailbox: Mailbox) -> None:
        """Cancels the job unless it has ended, and drops what is unread. It does not block, and may be repeated."""

    def wait_until_connected(self, seconds: float) -> bool: ...


class FrontClient:
    """The JobQueue on Redis, and the calls of a front that take no slot."""

    def __init__(self, url: str, lease_seconds: float) -> None:
        self.link = Link(url, lease_seconds)
        self.cluster_changed = Event()
        self.joined_at = time.monotonic()
        self._mailboxes: dict[bytes, Mailbox] = {}
        self._drains = b""

    def start(self) -> None:
        """Call it after the fork, so that each gunicorn worker has an instance id of its own."""
        self.link.start(self, f"front-{secrets.token_hex(4)}")

    def submit(self, job: Job, windows: Sequence[Window], payload: bytes, mailbox: Mailbox, seconds: float) -> Verdict:
        link, front, is_large = self.link, self.link.process, len(payload) > LARGE_BYTES
        if is_large:
            link.put_blob(job.id, payload, seconds + link.lease_seconds)
        names = job.id, front, redis_keys.safe(job.principal.user_scope), redis_keys.safe(job.requirements.model)
        contents = wire.write_job(job, len(payload)), b"" if is_large else payload
        try:
            if front != link.process:
                raise QueueUnavailable  # submitting under a name that has been given up would break the new link
            self._mailboxes[job.id.encode()] = mailbox
            verdict = Verdict.decode(link.call("submit", *names, *contents, *_flat(windows)))
        except QueueUnavailable as error:
            if isinstance(error, QueueOutOfMemory):
                self._mailboxes.pop(job.id.encode(), None)  # there is nothing to cancel
            if is_large:
                link.drop_blob(job.id)  # no job will, and it may be what has filled Redis
            raise
        mailbox.is_over |= verdict.used_up is not None
        return verdict

    def places(self, jobs: Sequence[str]) -> dict[str, Place] | None:
        return cluster.places(self.link, jobs)

    def settle(self, request: str, quotas: Sequence[Limit], used: Mapping[Meter, float]) -> None:
        self.link.send("settle", request, *wire.write_settled(quotas, used))

    def fetch(self, blob: Blob) -> Piece:
        return blob.kind, self.link.take_blob(blob.name)

    def release(self, job_id: str, mailbox: Mailbox) -> None:
        if self._mailboxes.pop(job_id.encode(), None) is not None and not mailbox.is_over:
            mailbox.is_over = True
            self.link.send("cancel", self.link.process, job_id)
        for blob in mailbox.unread_blobs():
            self.link.drop_blob(blob.name)

    def wait_until_connected(self, seconds: float) -> bool:
        return bool(self.link.connected.wait(seconds))

    def count_call(self, windows: Sequence[Window]) -> Verdict:
        """Holds a call that takes no slot against its rates."""
        return Verdict.decode(self.link.call("count_call", *_flat(windows)))

    def ask_for_count(self, call_id: str, backend: str, payload: bytes, mailbox: Mailbox, seconds: float) -> bool:
        """Has the backend's daemon count tokens, and returns whether it has one. `release` the mailbox afterwards."""
        if len(payload) > LARGE_BYTES:
            self.link.put_blob(call_id, payload, seconds)
            payload = b""
        self._mailboxes[call_id.encode()] = mailbox
        assignment = Assignment(backend, self.link.process.encode(), payload)
        return bool(self.link.call("send_control", backend, MessageKind.COUNT.value, call_id, assignment.encode()))

    def snapshot(self) -> cluster.Snapshot:
        return cluster.snapshot(self.link)

    def follow_drains(self, revision: int, backends: Collection[str]) -> None:
        """Passes on the records' list of drained backends, now and after each join. Does not block."""
        self._drains = jsonio.dumps({"revision": str(revision), "backends": dict.fromkeys(backends, True)})
        self.link.send("follow_drains", self._drains)

    def joined(self) -> None:
        if self._drains:  # ahead of any job, in case Redis has lost its data
            self.link.send("follow_drains", self._drains)
        self.joined_at = time.monotonic()
        self.cluster_changed.set()

    def disconnected(self) -> None:
        for mailbox in self._mailboxes.values():
            mailbox.post(MessageKind.LOST)
        self._mailboxes.clear()

    def gather(self) -> list[Call]:
        return []

    def receive(self, kind: MessageKind, job: bytes, sequence: int, data: bytes) -> None:
        if (mailbox := self._mailboxes.get(job)) is not None:
            mailbox.receive(kind, sequence, data)
        elif kind is MessageKind.LARGE:  # its request has ended
            self.link.drop_blob(Blob.decode(data).name)
        elif kind is MessageKind.RECONCILE:
            for unknown in set(data.split()) - self._mailboxes.keys():
                self.link.send("cancel", self.link.process, unknown)
        elif kind is MessageKind.CLUSTER:
            self.cluster_changed.set()


def _flat(windows: Sequence[Window]) -> list[Argument]:
    return [part for window in windows for part in cast(tuple[Argument, ...], window)]
