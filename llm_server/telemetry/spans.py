"""OpenTelemetry's spans for a request: its own, and a child for each wait and attempt. None has a prompt or a reply.

An attempt's span is made when it has ended, since only then is it known where its waits stop and its run begins.
"""

import logging
import os
import time
from types import MappingProxyType
from typing import Any

import gevent
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from llm_server.protocol.request import Request
from llm_server.protocol.trace_context import TraceHeaders
from llm_server.telemetry.outcome import AttemptRecord, Outcome
from llm_server.telemetry.traces import Trace

NANOSECONDS = 10**9
SPANS_PER_BATCH = 64  # encoding the usual 512 would hold up every stream
SECONDS_TO_FLUSH = 1  # when the front stops
LONGEST_CODE = 40
OPERATIONS = MappingProxyType({"completion": "text_completion", "embedding": "embeddings"})


class _Ids(RandomIdGenerator):
    """Lets a span have an id that an engine has been told already."""

    promised = 0

    def generate_span_id(self) -> int:
        promised, self.promised = self.promised, 0
        return promised or super().generate_span_id()


class Spans:
    """Sends them in the background from a bounded queue, so no request waits for a collector. Make it after a fork."""

    def __init__(self) -> None:
        for name in ("sdk._shared_internal", "exporter"):  # they warn of every retry, and of every span that is dropped
            logging.getLogger(f"opentelemetry.{name}").setLevel(logging.ERROR)
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "llm-server"}))
        self.ids, self.propagator = _Ids(), TraceContextTextMapPropagator()
        self._provider = TracerProvider(resource=resource, id_generator=self.ids, shutdown_on_exit=False)
        is_sized = os.environ.keys() & {"OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "OTEL_BSP_MAX_QUEUE_SIZE"}
        batches = BatchSpanProcessor(OTLPSpanExporter(), max_export_batch_size=None if is_sized else SPANS_PER_BATCH)
        self._provider.add_span_processor(batches)
        self.tracer = self._provider.get_tracer("llm_server")

    def begin(self, parent: TraceHeaders, request: Request | None) -> Trace:
        return _RecordedTrace(self, parent, request)

    def flush(self) -> None:
        gevent.spawn(self._provider.force_flush).join(SECONDS_TO_FLUSH)


class _RecordedTrace(Trace):
    def __init__(self, spans: Spans, parent: TraceHeaders, request: Request | None) -> None:
        self._spans, self._attempt_id = spans, 0
        self._operation = OPERATIONS.get(request.kind, request.kind) if request else None
        asked = {
            "gen_ai.operation.name": self._operation,
            "gen_ai.provider.name": "llm-server",
            "gen_ai.request.max_tokens": request and request.max_tokens,
            "gen_ai.request.stream": request and request.stream,
        }
        context = spans.propagator.extract(parent, Context())
        self._span = spans.tracer.start_span("request", context, trace.SpanKind.SERVER, _known(asked))
        self._context = trace.set_span_in_context(self._span, context)

    def begin_attempt(self) -> TraceHeaders:
        own, self._attempt_id = self._span.get_span_context(), self._spans.ids.generate_span_id()
        attempt = trace.SpanContext(own.trace_id, self._attempt_id, False, own.trace_flags, own.trace_state)
        headers: dict[str, str] = {}
        self._spans.propagator.inject(headers, trace.set_span_in_context(trace.NonRecordingSpan(attempt), Context()))
        return headers

    def end_attempt(self, attempt: AttemptRecord) -> None:
        """The scheduler sums a wait by reason, so the waits are laid end to end, each with its true length."""
        if not self._span.is_recording():
            return
        tracer, now = self._spans.tracer, time.time_ns()
        started = now - int(attempt.ran_seconds * NANOSECONDS)
        moment = started - int(sum(attempt.waits.values()) * NANOSECONDS)
        for reason, seconds in attempt.waits.items():
            attributes = {"llm_server.wait.reason": reason}
            span = tracer.start_span(f"wait {reason}", self._context, attributes=attributes, start_time=moment)
            span.end(moment := moment + int(seconds * NANOSECONDS))
        if attempt.backend is not None:
            self._spans.ids.promised = self._attempt_id
            span = tracer.start_span("attempt", self._context, trace.SpanKind.CLIENT, start_time=started)
            span.set_attributes({"llm_server.backend": attempt.backend, "llm_server.ending": attempt.ending})
            if (attempt.status or 0) >= 500:
                _mark_failed(span, attempt.ending)
            span.end(now)

    def end(self, outcome: Outcome) -> None:
        span, caller, usage = self._span, outcome.caller, outcome.usage
        span.update_name(" ".join(filter(None, (self._operation or "request", outcome.model))))
        attributes = {
            "gen_ai.request.model": outcome.model or outcome.asked_model,
            "gen_ai.response.time_to_first_chunk": outcome.first_token_seconds,
            "gen_ai.usage.input_tokens": usage.prompt,
            "gen_ai.usage.cache_read.input_tokens": usage.cached,
            "gen_ai.usage.output_tokens": usage.generated,
            "http.response.status_code": outcome.status,
            "user.id": caller.user_id or None,
            "llm_server.request.id": outcome.id,
            "llm_server.client": caller.id,
            "llm_server.group": caller.group,
            "llm_server.backend": outcome.backend,
            "llm_server.batch": outcome.batch,
            "llm_server.outcome": outcome.result,
            "llm_server.code": outcome.code and outcome.code[:LONGEST_CODE],
        }
        span.set_attributes(_known(attributes))
        if outcome.result == "error" and not outcome.is_deferred:
            _mark_failed(span, outcome.code or str(outcome.status))
        span.end()


def _mark_failed(span: trace.Span, code: str) -> None:
    """Without the error's message, which may quote a prompt."""
    span.set_attribute("error.type", code[:LONGEST_CODE])
    span.set_status(trace.StatusCode.ERROR)


def _known(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
