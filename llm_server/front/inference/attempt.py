"""One trip of a request through the queue to a backend."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import gevent

from llm_server.front.catalog import Placement, Requirements
from llm_server.front.inference import refusals
from llm_server.front.inference.prepare import PreparedRequest
from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.queue.errors import QueueOutOfMemory, QueueUnavailable
from llm_server.queue.link import LARGE_BYTES
from llm_server.queue.mailbox import Mailbox, Piece
from llm_server.queue.messages import Cause, Verdict

if TYPE_CHECKING:
    from llm_server.front.gateway import Gateway


class AttemptFailed(Exception):
    def __init__(self, error: ApiError, cause: Cause) -> None:
        self.error = error
        self.cause = cause


def lost() -> AttemptFailed:
    message = "The request was lost to a restart inside the proxy."
    return AttemptFailed(ApiError(503, message, "request_lost", retry_after=1), "lost")


class Attempt:
    def __init__(
        self,
        gateway: "Gateway",
        prepared: PreparedRequest,
        job_id: str,
        requirements: Requirements,
        on_overflow: Callable[[], None],
    ) -> None:
        self._gateway = gateway
        self._link = gateway.link
        self._prepared = prepared
        self._requirements = requirements
        self._front = gateway.link.process
        self._catalog_shape = gateway.catalog_version
        self._placement = gateway.catalog.placement(requirements)
        self.is_submitted = False
        self.id = job_id
        self.mailbox = Mailbox(on_overflow)
        self.started_at: float | None = None
        self.backend = ""
        self.position = 0  # in line; 0 until it is known

    @property
    def is_waiting(self) -> bool:
        return self.is_submitted and self.started_at is None

    def submit(self, body: Json, is_admitted: bool, has_had_turn: bool) -> Verdict:
        prepared, order = self._prepared, self._prepared.order(body)
        placement = self._placement or Placement(self._requirements.least_context)
        job = prepared.job(self.id, self._front, self._requirements, placement, len(order), has_had_turn)
        if len(order) > LARGE_BYTES:
            self._link.put_blob(self.id, order, prepared.settings.timeouts.queue + self._link.lease_seconds)
            job["has_blob"], order = True, b""
        if self._front != self._link.process:
            raise QueueUnavailable  # submitting under a name that has been given up would break the new link
        self._gateway.mailboxes[self.id.encode()] = self.mailbox
        try:
            reply = self._link.call("submit", jsonio.dumps(job), jsonio.dumps(prepared.terms(is_admitted)), order)
        except QueueOutOfMemory:
            self._gateway.mailboxes.pop(self.id.encode(), None)  # there is nothing to cancel
            raise
        verdict = Verdict.from_reply(reply)
        self.is_submitted = True
        if verdict.outcome != "accepted":
            self.mailbox.is_over = True
        elif verdict.backend:
            self.backend, self.started_at = verdict.backend, time.monotonic()
        return verdict

    def next_piece(self) -> Piece:
        """Waits for `data`, `end` or `pulse`. Raises AttemptFailed, or ApiError if the request is over."""
        while True:
            kind, data = self.mailbox.take()
            if kind == b"data":
                return kind, data
            if kind.startswith(b"large-"):
                kind, data = kind.removeprefix(b"large-"), self._take_blob(data)
            if kind in (b"data", b"end", b"pulse"):
                return kind, data
            if kind == b"started":
                self.backend, self.started_at = data.decode(), time.monotonic()
            elif kind == b"held":
                gevent.spawn_later(int(data) / 1000, self._reroute)
            else:
                raise self._failure(kind, data)

    def _take_blob(self, sequence: bytes) -> bytes:
        try:
            return self._link.take_blob(f"{self.id}/{sequence.decode()}")
        except QueueUnavailable:
            raise lost() from None

    def _failure(self, kind: bytes, data: bytes) -> Exception:
        if self.mailbox.abort_reason:
            return self.mailbox.abort_reason
        if kind == b"shed":
            return refusals.queue_full(self._prepared.settings, self.seconds_until_turn(1))
        if kind == b"error":
            report = jsonio.loads(data)
            return AttemptFailed(ApiError(**report["error"]), report["cause"])
        return lost()

    def seconds_until_turn(self, position: int) -> float:
        return self._gateway.catalog.seconds_until_turn(self._requirements.model, position)

    def check_wait(self, now: float, deadline: float) -> ApiError | None:
        """Follows changes in the cluster, and says when to stop waiting."""
        gateway, settings = self._gateway, self._prepared.settings
        if self._catalog_shape != gateway.catalog_version:
            self._catalog_shape, before = gateway.catalog_version, self._placement
            self._placement = gateway.catalog.placement(self._requirements)
            if self._placement not in (None, before):
                self._reroute()
        if self._placement is None and gateway.outage_is_over_long(self._requirements, now):
            return refusals.no_backend(self._requirements.model, settings)
        if now > deadline:
            return refusals.waited_too_long(settings, self.seconds_until_turn(self.position))
        return None

    def _reroute(self) -> None:
        if self.is_waiting and not self.mailbox.is_over:
            placement = self._placement or Placement(self._requirements.least_context)
            self._link.send("reroute", self._front, self.id, placement.context, placement.avoid)

    def close(self) -> None:
        if self._gateway.mailboxes.pop(self.id.encode(), None) is not None and not self.mailbox.is_over:
            self.mailbox.is_over = True
            self._link.send("cancel", self._front, self.id)
        for sequence in self.mailbox.unread_blobs():
            self._link.drop_blob(f"{self.id}/{sequence.decode()}")
