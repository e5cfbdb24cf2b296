"""The request history: what is kept of each ended request, and finding one again. It holds no prompt or reply."""

import ipaddress
import itertools
import math
import secrets
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from types import MappingProxyType
from typing import Any, NamedTuple

from llm_server.accounts.records import history
from llm_server.accounts.records.store import Store
from llm_server.protocol import jsonio, money
from llm_server.protocol.jsonio import Json
from llm_server.scheduler.jobs import Waits
from llm_server.settings.model import History
from llm_server.telemetry.outcome import AttemptRecord, Outcome, rounded

MOST_BUFFERED = 10_000  # of each kind, while the records are away
MOST_PER_WRITE = 500
SECONDS_BETWEEN_TRIMS = 600  # while nothing is written
MOST_EXAMINED = 100_000  # by one search
LONGEST_SECONDS = 6 * 3600  # a request that took longer is not found by the time of its arrival

_FILTERED = MappingProxyType(
    {
        "id": ("id", "client_request_id"),
        "user": ("user", "user_id", "email"),
        "key": ("key",),
        "group": ("group",),
        "client": ("client",),
        "model": ("model",),
        "backend": ("backend",),
        "code": ("code",),
        "batch": ("batch",),
    }
)
FILTERS = tuple(_FILTERED)
_SEARCHED = ("address", "outcome", *itertools.chain.from_iterable(_FILTERED.values()))


class Request(NamedTuple):
    """One ended request. It is stored as a JSON array, so a new field goes last, with a default."""

    id: str
    client_request_id: str | None
    time: float  # of its arrival
    client: str
    address: str
    key: str | None
    user: str | None
    user_id: str | None
    email: str | None
    group: str | None
    model: str | None
    backend: str | None
    batch: str | None
    priority: int
    outcome: str
    status: int
    code: str | None
    seconds: float
    waited_seconds: float
    waits: Waits
    first_token_seconds: float | None
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    estimated: bool
    attempts: int
    pauses: int
    timeline: list[Any]
    traits: list[Any] | None = None  # for the planner alone
    is_cached_estimated: bool = False
    engine_seconds: float = 0
    cost: float = 0

    def as_json(self) -> Json:
        shown = self._asdict() | {"timeline": [AttemptRecord(*attempt)._asdict() for attempt in self.timeline]}
        del shown["traits"]
        return shown


class HistoryBuffer:
    """Holds this front's ended requests until the records have them."""

    def __init__(self) -> None:
        self._by_kind = {kind: deque[tuple[int, str, bytes]](maxlen=MOST_BUFFERED) for kind in history.SHARES}
        self._order = itertools.count()
        self._sealed = deque[list[tuple[str, bytes]]]()  # sent unchanged until confirmed, so that none counts twice
        self._writer = ""
        self._confirmed = 0
        self._next_trim = 0.0

    def add(self, outcome: Outcome) -> None:
        kind = "batch" if outcome.batch and outcome.result == "ok" else outcome.result
        self._by_kind[kind].append((next(self._order), kind, jsonio.dump_tuples(_request(outcome))))

    def send(self, store: Store, bounds: History) -> None:
        """Stores what failed last time, then all that is new. Raises RecordsUnavailable."""
        self._send_sealed(store, bounds)
        ended = [entry[1:] for entry in sorted(itertools.chain.from_iterable(self._by_kind.values()))]
        for waiting in self._by_kind.values():
            waiting.clear()
        self._sealed.extend(ended[start : start + MOST_PER_WRITE] for start in range(0, len(ended), MOST_PER_WRITE))
        if not ended and time.monotonic() > self._next_trim:
            self._sealed.append([])
        self._send_sealed(store, bounds)

    def _send_sealed(self, store: Store, bounds: History) -> None:
        while self._sealed:
            self._writer = self._writer or secrets.token_hex(8)  # not before the fork
            history.add(store, self._writer, self._confirmed + 1, self._sealed[0], bounds)
            self._sealed.popleft()
            self._confirmed, self._next_trim = self._confirmed + 1, time.monotonic() + SECONDS_BETWEEN_TRIMS


def _request(outcome: Outcome) -> Request:
    caller, usage, timeline = outcome.caller, outcome.usage, outcome.timeline
    first_token = outcome.first_token_seconds
    return Request(
        id=outcome.id,
        client_request_id=outcome.client_request_id,
        time=round(time.time() - (time.monotonic() - timeline.arrived if timeline else outcome.seconds), 3),
        client=caller.id,
        address=str(caller.address),
        key=caller.key.name if caller.key else None,
        user=caller.user_name or None,
        user_id=caller.user_id or None,
        email=caller.user_email or None,
        group=caller.group,
        model=outcome.model or outcome.asked_model,
        backend=outcome.backend,
        batch=outcome.batch,
        priority=caller.priority,
        outcome=outcome.result,
        status=outcome.status,
        code=outcome.code and outcome.code[:40],
        seconds=round(outcome.seconds, 3),
        waited_seconds=round(timeline.waited_seconds, 3) if timeline else 0,
        waits=rounded(timeline.waits) if timeline else {},
        first_token_seconds=first_token and round(first_token, 3),
        prompt_tokens=usage.prompt,
        cached_tokens=usage.cached,
        generated_tokens=usage.generated,
        estimated=usage.estimated,
        attempts=outcome.attempts,
        pauses=outcome.pauses,
        timeline=list(timeline.attempts) if timeline else [],
        traits=list(outcome.traits) if outcome.traits else None,
        is_cached_estimated=outcome.is_cached_estimated,
        engine_seconds=round(outcome.engine_seconds, 3),
        cost=money.as_number(outcome.cost),
    )


def read(store: Store, since: float, until: float = math.inf) -> Iterator[Request]:
    """All that arrived between two Unix times, the last to end first."""
    ended = (request for _, request in _ended(store, list(history.SHARES), since, until))
    return (request for request in ended if since <= request.time <= until)


def _ended(
    store: Store, kinds: Sequence[str], since: float, until: float, before: history.Position | None = None
) -> Iterator[tuple[history.Position, Request]]:
    """Those that may have been open between two times."""
    newest = int(min(max(0, until + LONGEST_SECONDS) * 1000, 2**53)), 0
    for position, data in history.newest_first(store, kinds, min(before or newest, newest), int(since * 1000)):
        yield position, Request(*jsonio.loads(data))


class Query(NamedTuple):
    results: list[str]
    filters: Mapping[str, str]  # one of FILTERS -> a name or a glob
    words: Sequence[str]  # in lower case. Each is part of some name or id, or is the chief reason of the wait
    network: ipaddress.IPv4Network | ipaddress.IPv6Network | None
    least_seconds: float
    since: float  # it was open at some moment between these two Unix times
    until: float
    before: history.Position | None
    limit: int

    @property
    def kinds(self) -> list[str]:
        """The histories to read. Batches' answered lines would bury all else, so they are read only for a search."""
        return [*self.results, "batch"] if self.words or self.filters.keys() & {"id", "batch"} else self.results

    def matches(self, request: Request) -> bool:
        if request.seconds < self.least_seconds or request.outcome not in self.results:
            return False
        if request.time > self.until or request.time + request.seconds < self.since:
            return False
        for name, wanted in self.filters.items():
            values = filter(None, (getattr(request, field) for field in _FILTERED[name]))
            if not any(value == wanted or fnmatchcase(value, wanted) for value in values):
                return False
        if self.network and ipaddress.ip_address(request.address) not in self.network:
            return False
        if not self.words:
            return True
        text = "\n".join(getattr(request, field) or "" for field in _SEARCHED).casefold()
        reason = max(request.waits, key=request.waits.__getitem__, default="")
        names = reason, *reason.split("_")  # the page says "own limit"
        # A reply's id ends in its request's.
        return all(word in text or word in names or word.endswith(request.id) for word in self.words)


def search(store: Store, query: Query) -> Json:
    """The requests that ended last, and in `next` the `before` that leads to older ones."""
    found: list[Json] = []
    last = None  # that has been dealt with
    for examined, (position, request) in enumerate(_ended(store, query.kinds, query.since, query.until, query.before)):
        is_match = query.matches(request)
        if last and (examined == MOST_EXAMINED or (is_match and len(found) == query.limit)):
            return {"requests": found, "next": "{}-{}".format(*last)}
        last = position
        if is_match:
            found.append(request.as_json())
    return {"requests": found, "next": None}
