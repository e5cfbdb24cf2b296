"""The history as the planner sees it: the requests that asked an engine for work, and a sample of them to replay."""

import itertools
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from llm_server.scheduler.jobs import Waits
from llm_server.telemetry.history import Request
from llm_server.telemetry.outcome import AttemptRecord, Traits

MOST_READ = 200_000  # the latest requests
STRETCH_REQUESTS, WARM_UP_SHARE = 800, 0.25


class Run(NamedTuple):
    """An attempt that had a slot."""

    backend: str
    start: float
    end: float


class Record(NamedTuple):
    """One request. Its times are Unix times."""

    id: str
    arrival: float
    seconds: float
    first_token: float | None
    model: str
    group: str
    user: str
    priority: int
    is_batch: bool
    is_whole: bool
    prompt_tokens: int
    cached_tokens: int  # by the engine's own count
    generated_tokens: int
    waits: Waits
    runs: Sequence[Run]
    traits: Traits

    @property
    def end(self) -> float:
        return self.arrival + self.seconds

    @property
    def person(self) -> tuple[str, str, bool]:
        return self.traits.account, self.user, self.is_batch

    def tokens_of(self, size: int) -> int:
        """In so many of its prompt's first bytes."""
        return self.prompt_tokens * size // self.traits.prompt_bytes if size else 0


def read_records(history: Iterable[Request]) -> list[Record]:
    """In the order of their arrival. The `history` has the latest first."""
    records = filter(None, map(_record_of, history))
    return sorted(itertools.islice(records, MOST_READ), key=lambda record: record.arrival)


def _record_of(request: Request) -> Record | None:
    """None for a request that was refused at once, and so never competed for an engine."""
    if request.traits is None or request.model is None:
        return None
    traits, runs, moment = Traits(*request.traits), [], request.time
    for attempt in itertools.starmap(AttemptRecord, request.timeline):
        moment += attempt.waited_seconds + attempt.ran_seconds
        if attempt.backend and attempt.ran_seconds:
            runs.append(Run(sys.intern(attempt.backend), moment - attempt.ran_seconds, moment))
    has_waited = not request.batch and request.waited_seconds >= 1
    if not (request.prompt_tokens + request.generated_tokens if runs else has_waited):
        return None
    return Record(
        request.id,
        request.time,
        request.seconds,
        None if request.first_token_seconds is None else request.time + request.first_token_seconds,
        sys.intern(request.model),
        f"group:{request.group}" if request.group else traits.account,
        request.user_id if request.user_id and request.user_id != traits.account else "",
        request.priority,
        bool(request.batch),
        request.outcome == "ok",
        request.prompt_tokens or traits.cache_tokens,
        0 if request.is_cached_estimated else request.cached_tokens,
        request.generated_tokens,
        request.waits,
        runs,
        traits,
    )


class Stretch(NamedTuple):
    """Requests that arrived one after another. The first ones only fill the queue and the caches."""

    records: Sequence[Record]
    warm_up: int = 0
    weight: float = 1  # how many like it the whole history has

    @property
    def counted(self) -> Sequence[Record]:
        return self.records[self.warm_up :]

    @property
    def open_requests(self) -> float:
        """How many were waiting or running, on average."""
        return _seconds(self.counted) / (max(each.end for each in self.counted) - self.counted[0].arrival + 1e-3)


def _seconds(records: Iterable[Record]) -> float:
    return sum(each.seconds for each in records if not each.is_batch)


def stretches(records: Sequence[Record], length: int = STRETCH_REQUESTS) -> list[Stretch]:
    """All of them, in stretches of about that length."""
    count, warm_up = max(1, round(len(records) / length)), int(length * WARM_UP_SHARE)
    cuts = [len(records) * index // count for index in range(count + 1)]
    return [Stretch(records[max(0, a - warm_up) : b], min(a, warm_up)) for a, b in itertools.pairwise(cuts)]


def busiest(records: Sequence[Record], length: int = STRETCH_REQUESTS) -> Stretch:
    return max(stretches(records, length), key=lambda stretch: stretch.open_requests)


def sample(records: Sequence[Record], most: int) -> list[Stretch]:
    """About `most` requests that stand for all. A stretch is the likelier to be taken, the longer its requests took."""
    if len(records) <= most:
        return [Stretch(records)]
    ranked = sorted(((_seconds(each.counted) + 1e-3, each) for each in stretches(records)), key=lambda pair: pair[0])
    spacing = sum(seconds for seconds, _ in ranked) / (most // (STRETCH_REQUESTS * (1 + WARM_UP_SHARE)))
    taken, passed = [], spacing / 2
    for seconds, stretch in ranked:
        hits, passed = divmod(passed + seconds, spacing)
        if hits:
            taken.append(stretch._replace(weight=hits / seconds))
    scale = len(records) / sum(each.weight * len(each.counted) for each in taken)
    return [each._replace(weight=each.weight * scale) for each in taken]
