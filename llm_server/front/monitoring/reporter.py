"""Sends this front's counts to Redis, once a second."""

import contextlib
import dataclasses
import secrets
from collections import Counter

from gevent.lock import Semaphore

from llm_server.front.gateway import Gateway
from llm_server.front.monitoring.counters import MetricsBuffer
from llm_server.front.monitoring.history import HistoryBuffer
from llm_server.front.monitoring.live_tokens import LiveTokens
from llm_server.loops import start_loop
from llm_server.queue import stats
from llm_server.queue.errors import QueueUnavailable

FLUSH_SECONDS = 1


class Reporter:
    def __init__(self, gateway: Gateway) -> None:
        self.metrics = MetricsBuffer()
        self._history = HistoryBuffer()
        self._live_tokens = LiveTokens()
        self._gateway = gateway
        self._sender = ""
        self._number = 0
        self._unconfirmed: stats.Batch | None = None
        self._has_stored_status = False
        self._flushing = Semaphore()

    def attach(self) -> None:
        self._gateway.on_start.append(self._start)
        self._gateway.on_outcome += [self.metrics.add, self._history.add, self._live_tokens.settle]
        self._gateway.on_stop.append(self.flush)

    def _start(self) -> None:
        self._sender = secrets.token_hex(8)  # after the fork, so that each worker has its own
        start_loop("Reporting statistics", self._report, FLUSH_SECONDS, expected=(QueueUnavailable,))

    def _report(self) -> None:
        self.flush()
        self._update_status()

    def flush(self) -> None:
        """Sends the counts. A batch that Redis did not confirm goes again unchanged, since it may have been counted."""
        with self._flushing, contextlib.suppress(QueueUnavailable):
            self._send_unconfirmed()
            self._number, self._unconfirmed = self._number + 1, self._take()
            self._send_unconfirmed()

    def _take(self) -> stats.Batch | None:
        batch = self._live_tokens.add_to(self.metrics.take(), self._gateway.requests)
        return batch and dataclasses.replace(batch, history=self._history.take())

    def _send_unconfirmed(self) -> None:
        if self._unconfirmed is not None:
            stats.add(self._gateway.link, self._sender, self._number, self._unconfirmed)
            self._unconfirmed = None

    def _update_status(self) -> None:
        waiting: Counter[str] = Counter()
        running: Counter[str] = Counter()
        for inference in self._gateway.requests:
            if inference.status in ("waiting", "running") and not inference.prepared.caller.is_system:
                counts = waiting if inference.status == "waiting" else running
                counts[inference.prepared.requirements.model] += 1
        status = stats.FrontStatus(waiting, running, self._gateway.settings.problem, self._gateway.records.problem)
        has_news = bool(waiting or running or status.config_problem or status.records_problem)
        if has_news or self._has_stored_status:
            stats.store_status(self._gateway.link, status if has_news else None)
            self._has_stored_status = has_news
