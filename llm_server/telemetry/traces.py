"""A request's part in a trace, and whether spans are wanted. `spans.py` makes those, and is imported only then."""

import logging
import os

from llm_server.protocol.request import Request
from llm_server.protocol.trace_context import TraceHeaders
from llm_server.telemetry.outcome import AttemptRecord, Outcome

log = logging.getLogger(__name__)


class Trace:
    """This one records nothing, so the engine's span is a child of the client's."""

    def __init__(self, parent: TraceHeaders, request: Request | None) -> None:
        """`request` is None if it was refused before it was understood."""
        self._parent = parent

    def begin_attempt(self) -> TraceHeaders:
        """What its engine is sent."""
        return self._parent

    def end_attempt(self, attempt: AttemptRecord) -> None:
        pass

    def end(self, outcome: Outcome) -> None:
        pass


def are_spans_wanted() -> bool:
    """By OpenTelemetry's own variables. If they ask for what cannot be done, it logs why and serving goes on."""

    def variable(*names: str) -> str:
        return next(filter(None, (os.environ.get(f"OTEL_{name}", "").strip().lower() for name in names)), "")

    exporter = variable("TRACES_EXPORTER")
    has_endpoint = variable("EXPORTER_OTLP_TRACES_ENDPOINT", "EXPORTER_OTLP_ENDPOINT")
    if variable("SDK_DISABLED") == "true" or exporter == "none" or not (exporter or has_endpoint):
        return False
    protocol = variable("EXPORTER_OTLP_TRACES_PROTOCOL", "EXPORTER_OTLP_PROTOCOL")
    if exporter not in ("", "otlp") or protocol not in ("", "http/protobuf"):
        log.warning(
            "No traces are sent, since only OTLP over HTTP is spoken. Set OTEL_TRACES_EXPORTER=otlp and "
            "OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf, and use the collector's port 4318."
        )
        return False
    return True
