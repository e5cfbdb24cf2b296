"""What the time went on that requests lost, and in which hours of the day."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Literal, NamedTuple, get_args

from llm_server.planner.fit import Fit
from llm_server.planner.history import Record
from llm_server.scheduler.jobs import Reason

Cause = Literal["compute", "cache", "loading", "own_limits", "down"]
CAUSES: tuple[Cause, ...] = get_args(Cause)
CAUSE_OF: Mapping[Reason, Cause] = MappingProxyType(
    {
        "slot": "compute",
        "paused": "compute",
        "cache": "cache",
        "loading": "loading",
        "own_limit": "own_limits",
        "quota": "own_limits",
        "down": "down",
    }
)
TELLING_SHARE = 0.15  # of all requests' time. If less is lost, nothing limits the site
WORST_HOURS_SHARE = 2 / 3


class Losses(NamedTuple):
    """Of the requests that somebody waited for. The hours are those of this machine's clock."""

    seconds: float  # that they took
    requests: Counter[int]  # by hour
    lost: Mapping[Cause, Mapping[int, float]]  # seconds by hour

    def share(self, cause: Cause) -> float:
        return sum(self.lost[cause].values()) / self.seconds

    @property
    def limit(self) -> Cause | None:
        return max(CAUSES, key=self.share) if sum(map(self.share, CAUSES)) >= TELLING_SHARE else None

    def worst_hours(self, cause: Cause) -> list[int]:
        """The fewest that have most of its loss."""
        lost, hours = self.lost[cause], list[int]()
        for hour in sorted(lost, key=lost.__getitem__, reverse=True):
            if sum(lost[each] for each in hours) < WORST_HOURS_SHARE * sum(lost.values()):
                hours.append(hour)
        return sorted(hours)


def losses_in(records: Iterable[Record], fits: Mapping[str, Fit]) -> Losses:
    """A request loses its waits, and what its engine took beyond what it would have needed for it alone.

    An engine that reads prompts again slows all its requests, and keeps their slots taken. That share is the cache's.
    """
    lost = {cause: dict.fromkeys(range(24), 0.0) for cause in CAUSES}
    seconds, requests = 1e-9, Counter[int]()
    for record in records:
        if record.is_batch:
            continue
        hour, fit = time.localtime(record.arrival).tm_hour, fits.get(record.runs[-1].backend) if record.runs else None
        seconds, requests[hour] = seconds + record.seconds, requests[hour] + 1
        own = [(CAUSE_OF[reason], waited) for reason, waited in record.waits.items()]
        if fit:
            own.append(("compute", sum(run.end - run.start for run in record.runs) - fit.seconds_alone(record)))
        for cause, amount in own:
            reread = amount * fit.reread_share if fit and cause == "compute" else 0
            lost["cache"][hour] += reread
            lost[cause][hour] += amount - reread
    # The fit's errors go both ways, and cancel out only in a sum.
    return Losses(seconds, requests, {cause: {h: max(0, s) for h, s in each.items()} for cause, each in lost.items()})
