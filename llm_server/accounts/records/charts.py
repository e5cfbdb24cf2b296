"""Where the overview's charts keep a month: sums for each hour, by model and group.

It has a format of its own, which is part of its keys' names.
"""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from llm_server.accounts.records.redis_keys import PREFIX
from llm_server.accounts.records.store import Store, lua

FORMAT = 1
_PREFIX = f"{PREFIX}charts:{FORMAT}:"
HOUR = _PREFIX + "hour:"  # + hours since 1970. Hash: JSON [model, group], with null for all -> JSON counts. Expires
SEEN = _PREFIX + "seen"  # sorted set: those fields that have a null -> the last hour that had them
WRITER = _PREFIX + "writer:"  # + front process. The number of its last write. Expires

KEPT_HOURS = 31 * 24
MOST_SERIES = 500  # pairs of a model and a group in one hour. Further ones count only in the totals of each

Counts = Mapping[str, int]


class Series(NamedTuple):
    model: str | None = None  # None for all
    group: str | None = None


def add(store: Store, writer: str, number: int, hour: int, counts: Mapping[Series, Counts]) -> None:
    """Safe to repeat with the same number. A counter whose name ends in "longest" keeps its maximum."""
    rows = [(json.dumps(series), None in series, each) for series, each in counts.items()]
    names = f"{HOUR}{hour}", SEEN, WRITER + writer
    store.run(lua(__package__, "charts"), names, number, hour, KEPT_HOURS, MOST_SERIES, json.dumps(rows))


def read(store: Store, hours: Sequence[int], series: Series) -> tuple[list[Counts], list[Series]]:
    """The counts of each hour, and the series that have any since the first."""
    commands = (("HGET", f"{HOUR}{hour}", json.dumps(series)) for hour in hours)
    _, (seen, *stored) = store.read(("ZRANGE", SEEN, hours[0], "+inf", "BYSCORE"), *commands)
    with store.parsing():
        return [json.loads(each or "{}") for each in stored], [Series(*json.loads(each)) for each in seen]
