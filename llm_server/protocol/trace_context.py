"""The headers of W3C Trace Context, which pass from a client to its engine."""

import re
from collections.abc import Mapping
from contextvars import ContextVar

TraceHeaders = Mapping[str, str]

# Those of the job that this greenlet runs. The transport adds them, so no adapter has to know of them.
OUTGOING_TRACE: ContextVar[TraceHeaders | None] = ContextVar("outgoing_trace", default=None)

_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_TRACESTATE = re.compile(r"[ -~]{1,512}")


def trace_headers(parent: object, state: object) -> TraceHeaders:
    """One that is malformed is dropped, as the standard asks."""
    if not (isinstance(parent, str) and _TRACEPARENT.fullmatch(parent)):
        return {}
    has_state = isinstance(state, str) and _TRACESTATE.fullmatch(state)
    return {"traceparent": parent, "tracestate": str(state)} if has_state else {"traceparent": parent}
