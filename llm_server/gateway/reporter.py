"""Sends this front's counts and history to Redis once a second, with the tokens of the streams that still run."""

import contextlib
import dataclasses
import secrets
from collections import Counter
from collections.abc import Iterable

import gevent
from gevent.lock import Semaphore

from llm_server.accounts.records.store import RecordsUnavailable
from llm_server.gateway.core import Gateway
from llm_server.gateway.inference import Inference
from llm_server.queue import stats
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.stats import StatsBatch
from llm_server.runtime.loops import start_loop
from llm_server.telemetry.charts import ChartsBuffer
from llm_server.telemetry.counters import MetricsBuffer
from llm_server.telemetry.history import HistoryBuffer
from llm_server.telemetry.outcome import Outcome

EVENTS_WITHOUT_OUTPUT = 2  # the role, and the finish reason

FLUSH_SECONDS = 1
GATHER_SECONDS = 0.05  # outcomes cost less when they are noted together, and then delay no client's next request


class LiveTokens:
    """Counts tokens before their request has ended. Its total still comes from its outcome."""

    def __init__(self) -> None:
        self._counted: dict[str, int] = {}  # by open request
        self._to_deduct: Counter[tuple[str, bool]] = Counter()

    def settle(self, outcome: Outcome) -> None:
        if counted := self._counted.pop(outcome.id, 0):
            self._to_deduct[outcome.model or "", outcome.caller.is_system] += min(counted, outcome.usage.generated)

    def add_to(self, batch: StatsBatch | None, open_requests: Iterable[Inference]) -> StatsBatch | None:
        """Adds what open streams have generated since last time, and takes off what ended ones had been counted for."""
        generated = Counter(batch.generated if batch else {}) - self._to_deduct
        self._to_deduct.clear()
        for inference in open_requests:
            if inference.transcript.is_empty:
                continue
            tokens = inference.transcript.rough_tokens() - EVENTS_WITHOUT_OUTPUT
            before = self._counted.get(inference.id, 0)
            if tokens > before:
                self._counted[inference.id] = tokens
                generated[inference.prepared.requirements.model, inference.prepared.caller.is_system] += tokens - before
        if batch is None and not generated:
            return None
        batch = batch or StatsBatch({}, {}, {}, {}, {}, {})
        return dataclasses.replace(batch, generated=dict(generated), sums=batch.sums | {"generated": generated.total()})


class Reporter:
    def __init__(self, gateway: Gateway) -> None:
        self.metrics = MetricsBuffer()
        self._history = HistoryBuffer()
        self._charts = ChartsBuffer()
        self._live_tokens = LiveTokens()
        self._gateway = gateway
        self._ended: list[Outcome] = []
        self._sender = ""
        self._number = 0
        self._unconfirmed: stats.StatsBatch | None = None
        self._has_stored_status = False
        self._flushing, self._saving = Semaphore(), Semaphore()

    def attach(self) -> None:
        self._gateway.on_start.append(self._start)
        self._gateway.on_outcome.append(self._add)
        self._gateway.on_stop += [self.flush, self._save_history]

    def _add(self, outcome: Outcome) -> None:
        if not self._ended:
            gevent.spawn_later(GATHER_SECONDS, self._note_ended)
        self._ended.append(outcome)

    def _note_ended(self) -> None:
        ended, self._ended = self._ended, []
        for outcome in ended:
            if not outcome.is_deferred:
                self.metrics.add(outcome)
                self._history.add(outcome)
                self._charts.add(outcome)
            self._live_tokens.settle(outcome)

    def _start(self) -> None:
        self._sender = secrets.token_hex(8)  # after the fork, so that each worker has its own
        start_loop("Reporting statistics", self._report, FLUSH_SECONDS, expected=(QueueUnavailable,))
        start_loop("Saving the history", self._save_history, FLUSH_SECONDS)

    def _save_history(self) -> None:
        with self._saving, contextlib.suppress(RecordsUnavailable):  # RecordsSync tells the admin of an outage
            if self._gateway.records.has_read.is_set():  # or they may be a newer release's, which stay untouched
                self._history.send(self._gateway.records.store, self._gateway.settings.current.history)
                self._charts.send(self._gateway.records.store)

    def _report(self) -> None:
        self.flush()
        self._update_status()

    def flush(self) -> None:
        """Sends the counts. A batch that Redis did not confirm goes again unchanged, since it may have been counted."""
        self._note_ended()
        with self._flushing, contextlib.suppress(QueueUnavailable):
            self._send_unconfirmed()
            self._number += 1
            self._unconfirmed = self._live_tokens.add_to(self.metrics.take(), self._gateway.requests)
            self._send_unconfirmed()

    def _send_unconfirmed(self) -> None:
        if self._unconfirmed is not None:
            stats.add(self._gateway.link, self._sender, self._number, self._unconfirmed)
            self._unconfirmed = None

    def _update_status(self) -> None:
        waiting: Counter[str] = Counter()
        running: Counter[str] = Counter()
        reasons: Counter[str] = Counter()
        for inference in self._gateway.requests:
            if inference.attempt and inference.status == "waiting":
                reasons[inference.attempt.reason] += 1
            if inference.status in ("waiting", "running") and not inference.prepared.caller.is_system:
                counts = waiting if inference.status == "waiting" else running
                counts[inference.prepared.requirements.model] += 1
        status = stats.FrontStatus(
            waiting, running, self._gateway.settings.problem, self._gateway.records.problem, reasons
        )
        has_news = bool(reasons or running or status.config_problem or status.records_problem)
        if has_news or self._has_stored_status:
            stats.store_status(self._gateway.link, status if has_news else None)
            self._has_stored_status = has_news
