"""Token counts that an engine can add to every event of a stream, so that a reply which is cut off has true ones."""

import re
from collections.abc import Callable
from typing import NamedTuple

from llm_server.backends.reading import dig, positive
from llm_server.protocol.jsonio import Json
from llm_server.protocol.usage import Usage


class RunningUsage(NamedTuple):
    field: str  # of an event
    pattern: re.Pattern[bytes]  # that field, to cut it out without parsing
    switch_on: Callable[[Json], None]
    is_on: Callable[[Json], object]
    read: Callable[[Json], Usage | None]


def _pattern(field: bytes) -> re.Pattern[bytes]:
    return re.compile(rb',"%b":\{[^{}]*+(?:\{[^{}]*+\}[^{}]*+)*+\}' % field)


def _read_timings(chunk: Json) -> Usage | None:
    cached, read, generated = (positive(dig(chunk, "timings", f"{n}_n")) or 0 for n in ("cache", "prompt", "predicted"))
    return Usage(cached + read, generated, cached, hidden_cached=0) if generated else None


CONTINUOUS_USAGE = RunningUsage(
    "usage",
    _pattern(b"usage"),
    lambda body: body["stream_options"].update(continuous_usage_stats=True),
    lambda body: dig(body, "stream_options", "continuous_usage_stats"),
    Usage.reported_in,
)
TIMINGS = RunningUsage(
    "timings",
    _pattern(b"timings"),
    lambda body: body.update(timings_per_token=True),
    lambda body: body.get("timings_per_token"),
    _read_timings,
)
