"""Sends this front's counts to Redis, once a second."""

import contextlib
import secrets
from collections import Counter
from typing import NoReturn

import gevent
from gevent.lock import Semaphore

from llm_server.front.gateway import Gateway
from llm_server.front.monitoring.counters import MetricsBuffer
from llm_server.queue import stats
from llm_server.queue.errors import QueueUnavailable

FLUSH_SECONDS = 1


class Reporter:
    def __init__(self, gateway: Gateway) -> None:
        self.metrics = MetricsBuffer()
        self._gateway = gateway
        self._sender = ""
        self._number = 0
        self._unconfirmed: stats.Batch | None = None
        self._has_left_note = False
        self._flushing = Semaphore()

    def start(self) -> None:
        self._sender = secrets.token_hex(8)  # after the fork, so that each worker has its own
        gevent.spawn(self._report_forever)

    def _report_forever(self) -> NoReturn:
        while True:
            gevent.sleep(FLUSH_SECONDS)
            self.flush()
            with contextlib.suppress(QueueUnavailable):
                self._update_note()

    def flush(self) -> None:
        """A batch that Redis did not confirm goes again unchanged, since it may have been counted."""
        with self._flushing, contextlib.suppress(QueueUnavailable):
            self._send_unconfirmed()
            self._number, self._unconfirmed = self._number + 1, self.metrics.take()
            self._send_unconfirmed()

    def _send_unconfirmed(self) -> None:
        if self._unconfirmed is not None:
            stats.add(self._gateway.link, self._sender, self._number, self._unconfirmed)
            self._unconfirmed = None

    def _update_note(self) -> None:
        waiting: Counter[str] = Counter()
        running: Counter[str] = Counter()
        for inference in self._gateway.inferences.values():
            if inference.attempt and not inference.prepared.caller.is_system:
                (waiting if inference.attempt.started_at is None else running)[
                    inference.prepared.requirements.model
                ] += 1
        problem = self._gateway.settings.problem
        note = stats.FrontStatus(waiting, running, problem) if waiting or running or problem else None
        if note or self._has_left_note:
            stats.store_status(self._gateway.link, note)
            self._has_left_note = note is not None
