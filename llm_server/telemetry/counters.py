"""Counts outcomes in memory, between one flush and the next. Durations are whole microseconds."""

from bisect import bisect_left
from collections import Counter, defaultdict
from types import MappingProxyType

from llm_server.protocol import money
from llm_server.queue.stats import StatsBatch
from llm_server.scheduler.jobs import REASONS
from llm_server.telemetry.outcome import Outcome

MICROSECONDS = 10**6
COST_PARTS = 10**8  # of the currency. The records have the exact sums
BUCKET_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, float("inf"))
MOST_CLIENTS = 2000  # per batch, which keeps growing while Redis is away


class Timing:
    """The names of one histogram's counters."""

    def __init__(self, name: str) -> None:
        self.sum, self.count, self.longest = f"{name}:sum", f"{name}:count", f"{name}:longest"
        self.buckets = tuple(f"{name}:{bound:g}" for bound in BUCKET_SECONDS)


WAIT, FIRST_TOKEN, DURATION = Timing("wait"), Timing("first_token"), Timing("duration")
WAITED = MappingProxyType({reason: f"waited:{reason}" for reason in REASONS})  # the names of those counters
_CHARTED = ("ok", "cancelled", "refused", "error", "generated", WAIT.sum, FIRST_TOKEN.sum)


class MetricsBuffer:
    def __init__(self) -> None:
        self._counts: dict[tuple[str, bool], defaultdict[str, int]] = defaultdict(lambda: defaultdict(int))
        self._maxima: defaultdict[str, int] = defaultdict(int)
        self._requests: defaultdict[str, int] = defaultdict(int)
        self._tokens: defaultdict[str, int] = defaultdict(int)

    def add(self, outcome: Outcome) -> None:
        caller, usage = outcome.caller, outcome.usage
        counts = self._counts[outcome.model or "", caller.is_system]
        counts[outcome.result] += 1
        counts["prompt"] += usage.prompt
        counts["cached"] += usage.cached
        counts["generated"] += usage.generated
        counts["engine"] += int(outcome.engine_seconds * MICROSECONDS)
        if outcome.is_cached_estimated:
            counts["estimated_cached"] += usage.cached
        if outcome.cost:
            counts["cost"] += round(outcome.cost * COST_PARTS / money.UNIT)
        if outcome.attempts > 1:
            counts["retries"] += outcome.attempts - 1
        if outcome.pauses:
            counts["pauses"] += outcome.pauses
        if outcome.result == "ok":
            self._time(counts, DURATION, outcome.seconds)
        else:
            counts[f"status:{outcome.status}"] += 1
        if outcome.wait_seconds is not None:
            self._time(counts, WAIT, outcome.wait_seconds)
        if outcome.first_token_seconds is not None:
            self._time(counts, FIRST_TOKEN, outcome.first_token_seconds)
        if outcome.timeline and not outcome.batch:  # a batch's lines wait by design, and would drown the rest
            for reason, seconds in outcome.timeline.waits.items():
                counts[WAITED[reason]] += int(seconds * MICROSECONDS)
        client = caller.user_id or caller.id
        if len(self._requests) < MOST_CLIENTS or client in self._requests:
            self._requests[client] += 1
            self._tokens[client] += usage.counted

    def _time(self, counts: defaultdict[str, int], timing: Timing, seconds: float) -> None:
        microseconds = int(seconds * MICROSECONDS)
        counts[timing.buckets[bisect_left(BUCKET_SECONDS, seconds)]] += 1
        counts[timing.sum] += microseconds
        if microseconds > self._maxima[timing.longest]:
            self._maxima[timing.longest] = microseconds

    def take(self) -> StatsBatch | None:
        """Everything since the last take, if there is anything."""
        if not self._counts:
            return None
        totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for (model, _), counts in self._counts.items():
            totals[model].update(counts)
        overall = sum(totals.values(), Counter[str]())
        sums = {name: overall[name] for name in _CHARTED}
        sums |= {timing.count: sum(overall[name] for name in timing.buckets) for timing in (WAIT, FIRST_TOKEN)}
        sums |= {name: overall[name] for name in WAITED.values() if overall[name]}
        generated = {source: counts["generated"] for source, counts in self._counts.items()}
        batch = StatsBatch(dict(totals), sums, dict(self._maxima), generated, dict(self._requests), dict(self._tokens))
        for counted in (self._counts, self._maxima, self._requests, self._tokens):
            counted.clear()
        return batch
