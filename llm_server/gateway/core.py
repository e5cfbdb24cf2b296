"""Wires up what all requests in one front process share, and starts and stops it."""

import functools
import logging
import time
from collections.abc import Callable, Sequence

import gevent

from llm_server.accounts.caller import Caller
from llm_server.accounts.guesses import Guesses
from llm_server.accounts.identifier import Identifier
from llm_server.accounts.rates import Rates
from llm_server.accounts.records.admin_key import prepare_admin_key
from llm_server.accounts.records.owners import NameHolders
from llm_server.accounts.records.store import RecordsUnavailable
from llm_server.gateway import startup_warnings
from llm_server.gateway.catalog import Catalog
from llm_server.gateway.count_tokens import TokenCount, count_tokens
from llm_server.gateway.documents import Documents, holds_files
from llm_server.gateway.inference import Inference
from llm_server.gateway.live_catalog import REFRESH_SECONDS, LiveCatalog
from llm_server.gateway.open_requests import OpenRequests
from llm_server.gateway.prepare import prepare
from llm_server.gateway.records_sync import RecordsSync
from llm_server.protocol.fields import optional
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind, Request, Upload
from llm_server.protocol.trace_context import TraceHeaders
from llm_server.queue import ownership
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.front_client import FrontClient
from llm_server.queue.messages import Cancellation
from llm_server.queue.news import News
from llm_server.runtime.loops import start_loop
from llm_server.runtime.memory import keep_memory_flat
from llm_server.runtime.pacing import BYTES_PER_SLICE, Limiter, Pacer
from llm_server.settings.live import LiveSettings
from llm_server.settings.model import JoinToken
from llm_server.telemetry.outcome import Outcome, log_outcome
from llm_server.telemetry.traces import Trace, are_spans_wanted

log = logging.getLogger(__name__)

SECONDS_BETWEEN_TRIES = 5
SECONDS_TO_FIRST_CATALOG = 2
COUNTS_PER_CLIENT = 2  # at once, so that one client's token counts do not hold up another's


class Gateway:
    """The front without its HTTP server. Building it connects to nothing, so that may happen before a fork."""

    def __init__(self, settings: LiveSettings) -> None:
        current = settings.current
        self.settings = settings
        self.queue = FrontClient(current.queue_url, current.timeouts.lease)
        self.link = self.queue.link
        self.live_catalog = LiveCatalog(self.queue)
        self.requests = OpenRequests()
        self.news = News(current.queue_url, self.link, self.requests.cancel)
        self.records = RecordsSync(settings, self.requests, self.queue)
        self._name_holders = NameHolders(self.records.store, lambda: settings.current)
        self.identifier = Identifier(self.records.access, self._name_holders)
        self.guesses = Guesses()
        self._counts = Limiter()
        self.rates = Rates(self.queue)
        self.body_pacer = Pacer(BYTES_PER_SLICE)
        self._documents = Documents()
        self.is_draining = False
        self.begin_trace: Callable[[TraceHeaders, Request | None], Trace] = Trace
        self.on_start: list[Callable[[], None]] = []
        self.on_outcome: list[Callable[[Outcome], None]] = [log_outcome]  # none may block
        self.on_stop: list[Callable[[], None]] = [self.records.flush]

    @property
    def catalog(self) -> Catalog:
        return self.live_catalog.current

    @property
    def join_tokens(self) -> list[JoinToken]:
        """The config's, and the managed ones once the records have been read."""
        stored = self.records.access.keys_and_bans
        managed = stored.tokens_in_force() if stored else []
        return [*self.settings.current.join_tokens, *(each.token for each in managed)]

    def start(self) -> None:
        if are_spans_wanted():
            self._send_spans()
        keep_memory_flat()
        self.settings.follow()
        prepare_admin_key(self.settings.current)
        self.records.start()
        start_loop(
            "Noting who holds each key's name",
            self._name_holders.settle,
            SECONDS_BETWEEN_TRIES,
            expected=(RecordsUnavailable,),
        )
        self.queue.start()
        self.news.start()
        start_loop("Watching open requests", self.requests.tick, self.requests.seconds_between_ticks)
        start_loop(
            "Reading the cluster",
            self._read_cluster,
            REFRESH_SECONDS,
            wake=self.queue.cluster_changed,
            expected=(QueueUnavailable,),
        )
        start_loop(
            "Asking for places in line",
            lambda: self.requests.refresh_places(self.queue),
            REFRESH_SECONDS,
            expected=(QueueUnavailable,),
        )
        self.settings.on_change = lambda: startup_warnings.warn_about_settings(self.settings.current)
        startup_warnings.warn_about_settings(self.settings.current)
        startup_warnings.warn_about_short_secrets(self.settings.current)
        gevent.spawn(startup_warnings.warn_about_records, self.settings.current, self.records)
        gevent.spawn(startup_warnings.warn_about_queue, self.settings.current, self.link)
        for step in self.on_start:
            step()
        if not self.live_catalog.has_read:
            self.live_catalog.wait_for_refresh(SECONDS_TO_FIRST_CATALOG)

    def _read_cluster(self) -> None:
        settings, knows_every_token = self.settings.current, self.records.has_read.is_set()
        self.live_catalog.refresh(settings, self.join_tokens)
        for backend in (
            self.catalog.forgettable(time.monotonic(), settings.timeouts.outage) if knows_every_token else ()
        ):
            ownership.forget(self.link, backend)

    def _send_spans(self) -> None:
        try:
            from llm_server.telemetry.spans import Spans

            spans = Spans()
        except ImportError:
            log.warning("No traces are sent, since OpenTelemetry is missing. Install llm-server with its `otel` extra.")
        except ValueError as error:
            log.warning("No traces are sent, since a variable of OpenTelemetry's is wrong: %s", error)
        else:
            self.begin_trace = spans.begin
            self.on_stop.append(spans.flush)

    def stop(self) -> None:
        for step in self.on_stop:
            step()
        self.link.leave()

    def open(
        self,
        request_id: str,
        caller: Caller,
        kind: Kind,
        body: Json,
        tag: str = "",
        uploads: tuple[Upload, ...] = (),
        chosen: Sequence[str] = (),
        is_batch: bool = False,
        sent_elsewhere: bytes | None = None,
        charge: Callable[[Outcome], None] | None = None,
        traced: TraceHeaders | None = None,
    ) -> Inference:
        """Begins a request. `body` is in the OpenAI form, and its `stream` field says which kind of reply it gets.

        `chosen` names the fields that a dialect chose for the client, which may change if an engine refuses them.
        A request that another front admitted comes with the events that it had sent. No quota refuses it again.
        `charge` gets its outcome in the records' place, for a task that counts only the work that it has saved.
        """
        caller = caller.as_user_in(body)
        if sent_elsewhere is None:
            self.records.admit(caller)
        body = self.with_files_read(caller, body)
        settings, spent = self.settings.current, self.records.usage.spent
        prepared = prepare(self.live_catalog, settings, spent, request_id, caller, kind, body, chosen, is_batch)
        prepared = prepared._replace(request=prepared.request.packed(uploads))  # it may have long to wait
        on_close = functools.partial(self.record, charge=charge) if charge else self.record
        inference = Inference(self.queue, self.live_catalog, request_id, prepared, on_close, tag)
        inference.trace = self.begin_trace(traced or {}, prepared.request)
        if sent_elsewhere is not None:
            inference.resume(sent_elsewhere)
        self.requests.add(inference)
        return inference

    def record(self, outcome: Outcome, charge: Callable[[Outcome], None] | None = None) -> None:
        """Takes note that a request has ended."""
        self.requests.remove(outcome.id)
        (charge or self.records.count)(outcome)
        for listener in self.on_outcome:
            listener(outcome)

    def find_model(self, name: str | None, caller: Caller) -> str:
        return self.live_catalog.find_model(name, caller, self.settings.current)

    def with_files_read(self, caller: Caller, body: Json) -> Json:
        """A chat with each file's text in the file's place."""
        if not holds_files(body):
            return body
        model = self.find_model(optional(body, "model", str), caller)
        return self._documents.inline(body, caller.principal.account, self.catalog.context_length(model))

    def count_tokens(self, caller: Caller, kind: Kind, body: Json) -> TokenCount:
        caller = caller.as_user_in(body)
        self.records.access.confirm(caller, self.settings.current)
        body = self.with_files_read(caller, body)
        self.rates.count(caller, self.settings.current)
        with self._counts.place(caller.principal.account, COUNTS_PER_CLIENT):
            return count_tokens(self.queue, self.live_catalog, self.settings.current, caller, kind, body)

    def cancel(self, asker: Caller | None, message: str, **match: str) -> None:
        """On every front, ends the requests whose `request`, `client`, `person` and `tag` equal those that are given.

        They end with ApiError(409, message, "cancelled"). `asker` is None for the admin, who has no rate.
        """
        if asker is not None:
            self.rates.count(asker, self.settings.current)
        self.news.announce(Cancellation(match, message, by_caller=asker is not None))
