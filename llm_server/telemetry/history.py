"""The request history: what is kept of each ended request, and finding one again. It holds no prompt or reply."""

import ipaddress
import itertools
import time
from collections import deque
from collections.abc import Mapping
from fnmatch import fnmatchcase
from types import MappingProxyType
from typing import Any, NamedTuple

from llm_server.protocol import jsonio
from llm_server.protocol.jsonio import Json
from llm_server.queue import history
from llm_server.queue.reader import Reader
from llm_server.telemetry.outcome import AttemptRecord, Outcome

MOST_PER_FLUSH = 1000  # of each kind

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
_SEARCHED = ("address", *itertools.chain.from_iterable(_FILTERED.values()))


class Request(NamedTuple):
    """One ended request. It is stored as a JSON array, which takes half the room of an object."""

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
    waits: dict[str, float]  # by reason
    first_token_seconds: float | None
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    estimated: bool
    attempts: int
    pauses: int
    timeline: list[Any]

    def as_json(self) -> Json:
        return self._asdict() | {"timeline": [AttemptRecord(*attempt)._asdict() for attempt in self.timeline]}


class HistoryBuffer:
    """Holds the newest requests between one flush and the next."""

    def __init__(self) -> None:
        self._by_kind = {kind: deque[tuple[float, str, str]](maxlen=MOST_PER_FLUSH) for kind in history.KEPT}

    def add(self, outcome: Outcome) -> None:
        kind = "batch" if outcome.batch else outcome.result
        self._by_kind[kind].append((time.monotonic(), kind, jsonio.dumps(_request(outcome)).decode()))

    def take(self) -> list[tuple[str, str]]:
        """Each one's kind and JSON, in the order in which they ended."""
        taken = sorted(itertools.chain.from_iterable(self._by_kind.values()))
        for waiting in self._by_kind.values():
            waiting.clear()
        return [(kind, encoded) for _, kind, encoded in taken]


def _request(outcome: Outcome) -> Request:
    caller, usage, timeline = outcome.caller, outcome.usage, outcome.timeline
    first_token = outcome.first_token_seconds
    return Request(
        id=outcome.id,
        client_request_id=outcome.client_request_id,
        time=round(time.time() - outcome.seconds, 3),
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
        waits={why: round(seconds, 3) for why, seconds in timeline.waits.items() if seconds >= 0.001}
        if timeline
        else {},
        first_token_seconds=first_token and round(first_token, 3),
        prompt_tokens=usage.prompt,
        cached_tokens=usage.cached,
        generated_tokens=usage.generated,
        estimated=usage.estimated,
        attempts=outcome.attempts,
        pauses=outcome.pauses,
        timeline=list(timeline.attempts) if timeline else [],
    )


class Query(NamedTuple):
    results: list[str]
    filters: Mapping[str, str]  # one of FILTERS -> a name or a glob
    text: str  # any part of any name or id, in any case
    network: ipaddress.IPv4Network | ipaddress.IPv6Network | None
    least_seconds: float
    before: history.Position | None
    limit: int

    @property
    def kinds(self) -> list[str]:
        """The histories to read. Batches' lines would bury all else, so theirs is read only for a search."""
        return [*self.results, "batch"] if self.text or self.filters.keys() & {"id", "batch"} else self.results

    def matches(self, request: Request) -> bool:
        if request.seconds < self.least_seconds or request.outcome not in self.results:
            return False
        for name, wanted in self.filters.items():
            values = filter(None, (getattr(request, field) for field in _FILTERED[name]))
            if not any(value == wanted or fnmatchcase(value, wanted) for value in values):
                return False
        if self.network and ipaddress.ip_address(request.address) not in self.network:
            return False
        if not self.text or self.text.endswith(request.id):  # a reply's id ends in its request's
            return True
        return self.text.casefold() in "\n".join(getattr(request, field) or "" for field in _SEARCHED).casefold()


def search(link: Reader, query: Query) -> Json:
    """The requests that ended last, and in `next` the `before` that leads to older ones."""
    oldest_ms = int((time.time() - history.KEPT_SECONDS) * 1000)
    entries = history.newest_first(link, query.kinds, query.before, oldest_ms)
    read = ((entry.position, Request(*jsonio.loads(entry.data))) for entry in entries)
    found = list(itertools.islice((pair for pair in read if query.matches(pair[1])), query.limit + 1))
    return {
        "requests": [request.as_json() for _, request in found[: query.limit]],
        "next": "{}-{}".format(*found[-2][0]) if len(found) > query.limit else None,
    }
