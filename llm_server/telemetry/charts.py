"""Counts outcomes by hour, model and group, for the charts that reach back further than the last hour."""

import secrets
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable

from llm_server.accounts.records import charts
from llm_server.accounts.records.charts import KEPT_HOURS, Counts, Series
from llm_server.accounts.records.store import Store
from llm_server.telemetry.counters import FIRST_TOKEN, MICROSECONDS, WAIT
from llm_server.telemetry.outcome import Outcome

HOUR_SECONDS = 3600


def combined(parts: Iterable[Counts]) -> Counter[str]:
    total = Counter[str]()
    for counts in parts:
        for name, count in counts.items():
            total[name] = max(total[name], count) if name.endswith("longest") else total[name] + count
    return total


class ChartsBuffer:
    """Holds this front's counts until the records have them. A request counts in the hour in which it ends."""

    def __init__(self) -> None:
        self._open = defaultdict[tuple[int, str | None, str | None], Counter[str]](Counter)
        self._sealed = deque[tuple[int, dict[Series, Counts]]]()  # sent unchanged until confirmed
        self._writer = ""
        self._confirmed = 0

    def add(self, outcome: Outcome) -> None:
        counts = self._open[int(time.time() // HOUR_SECONDS), outcome.model, outcome.caller.group]
        counts["generated"] += outcome.usage.generated
        if outcome.batch:  # nobody waits for it
            return
        counts[outcome.result] += 1
        for timing, seconds in ((WAIT, outcome.wait_seconds), (FIRST_TOKEN, outcome.first_token_seconds)):
            if seconds is not None:
                microseconds = int(seconds * MICROSECONDS)
                counts[timing.count] += 1
                counts[timing.sum] += microseconds
                counts[timing.longest] = max(counts[timing.longest], microseconds)

    def send(self, store: Store) -> None:
        """Stores what failed last time, or else all that is new. Raises RecordsUnavailable."""
        if not self._sealed:
            self._seal()
        while self._sealed:
            self._writer = self._writer or secrets.token_hex(8)  # not before the fork
            charts.add(store, self._writer, self._confirmed + 1, *self._sealed[0])
            self._sealed.popleft()
            self._confirmed += 1

    def _seal(self) -> None:
        by_hour = defaultdict[int, defaultdict[Series, list[Counts]]](lambda: defaultdict(list))
        for (hour, model, group), counts in self._open.items():
            for series in {Series(), Series(model), Series(None, group), Series(model, group)}:
                by_hour[hour][series].append(counts)
        self._open.clear()
        for hour, parts in by_hour.items():
            self._sealed.append((hour, {series: combined(each) for series, each in parts.items()}))


def read_bars(store: Store, days: int, series: Series) -> tuple[int, dict[int, Counter[str]], list[Series]]:
    """The seconds of one bar, each bar's counts by its start, and the series that could be asked for."""
    width, now = 1 if days <= 3 else 3 if days <= 14 else 6, int(time.time() // HOUR_SECONDS)
    end = (now // width + 1) * width
    hours = range(end - min(24 * days, KEPT_HOURS), end)
    counts, seen = charts.read(store, hours, series)
    bars = {hours[at] * HOUR_SECONDS: combined(counts[at : at + width]) for at in range(0, len(hours), width)}
    return width * HOUR_SECONDS, bars, seen
