"""Read-only views of the live state, and the admin's switch for a backend."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import unquote

from llm_server.protocol import jsonio
from llm_server.protocol.endpoints import ModelKind
from llm_server.protocol.jsonio import Json
from llm_server.queue import redis_keys
from llm_server.queue.errors import QueueUnavailable
from llm_server.queue.messages import BackendNotes, TurnNote
from llm_server.queue.reader import Reader, eval_off_link

MAX_POSITIONS = 256  # per snapshot


@dataclass(frozen=True, slots=True)
class BackendView:
    id: str
    url: str  # without credentials
    name: str = ""  # as configured, else the URL
    engine: str = ""
    contexts: dict[str, int] = field(default_factory=dict)  # model -> context length, 0 if unknown
    continues: frozenset[str] = frozenset()  # the kinds of request whose partial replies it can continue
    withheld: frozenset[str] = frozenset()  # the models that it lists, but can neither serve nor load just now
    kinds: dict[str, ModelKind] = field(default_factory=dict)  # of the models whose kind is known
    lacks: dict[str, list[str]] = field(default_factory=dict)  # model -> "tools", "vision" or "thinking", if known
    overflow: float | None = None  # its overflow_after
    hosted: bool = False  # a third party's
    slots: int = 0
    reserved: int = 0
    slots_guessed: bool = False
    busy: int = 0
    up: bool = False  # healthy, and a daemon owns it
    owned: bool = False
    checked: bool = False  # by the daemon that now owns it
    drained: bool = False
    removed: bool = False  # has left the cluster, and is finishing its jobs
    down_since: float = 0  # on this process's monotonic clock; means something only while it is not available
    last_error: str | None = None
    last_error_at: float | None = None  # Unix time
    seconds_per_request: float | None = None
    tokens_per_second: float | None = None  # of one request
    turns: tuple[TurnNote, ...] = ()  # the whole engine's first

    @property
    def available(self) -> bool:
        return self.up and not self.drained

    def serves(self, model: str) -> bool:
        return self.available and model not in self.withheld

    def turn_for(self, model: str) -> TurnNote | None:
        """What has to be loaded before it can serve the model."""
        return _turn_for(self.turns, model)


def _turn_for(turns: Sequence[TurnNote], model: str) -> TurnNote | None:
    return next((turn for turn in turns if turn.model in (None, model) and turn.state != "ready"), None)


def _awaits_turn(turns: Sequence[TurnNote], model: str) -> bool:
    """That is no outage, unless its last load has failed."""
    return (turn := _turn_for(turns, model)) is not None and turn.retry_in is None


@dataclass(frozen=True, slots=True)
class Outlook:
    """What a new request for a model would meet, from someone with nothing running and no priority."""

    ahead: int  # the waiting requests that do not rank below it
    would_pause: bool  # it would be given the slot of a running reply


@dataclass(frozen=True, slots=True)
class Snapshot:
    backends: list[BackendView] = field(default_factory=list)
    waiting: int = 0
    positions: list[int] = field(default_factory=list)  # one per job asked about; 0 if it is not waiting
    outlooks: dict[str, Outlook] = field(default_factory=dict)  # by model, for those whose pool is busy


@dataclass(frozen=True, slots=True)
class JobView:
    id: str
    request_id: str
    client: str  # "ip:..." or "key:..."
    user: str
    system: bool
    model: str
    priority: int
    backend: str | None  # None while it waits
    seconds: float  # since it started, or since it was submitted
    paused: bool = False  # it has given up its slot, and waits to go on
    background: bool = False
    person: str = ""


@dataclass(frozen=True, slots=True)
class ClusterCounts:
    fronts: int
    daemons: int
    waiting: dict[str, int]  # by model, for those that a backend lists


def snapshot(link: Reader, jobs: Sequence[str] = ()) -> Snapshot:
    now_ms, waiting, records, flat_listings, flat_notes, positions, outlooks = link.call(
        "snapshot", *jobs[:MAX_POSITIONS]
    )
    notes = dict(zip(flat_notes[::2], flat_notes[1::2], strict=True))
    listings = dict(zip(flat_listings[::2], map(jsonio.loads, flat_listings[1::2]), strict=True))
    clock_offset = time.monotonic() - now_ms / 1000
    backends = [
        _backend_view(
            record | listings.get(record["id"].encode(), {"contexts": {}, "withheld": {}}),
            BackendNotes.decode(notes.get(record["id"].encode(), b"{}")),
            clock_offset,
        )
        for record in map(jsonio.loads, records)
    ]
    by_model = {unquote(model): Outlook(ahead, bool(would_pause)) for model, ahead, would_pause in outlooks}
    return Snapshot(sorted(backends, key=lambda backend: backend.url), waiting, positions, by_model)


def _backend_view(record: Json, notes: BackendNotes, clock_offset: float) -> BackendView:
    turns = tuple(map(TurnNote._make, notes.turns))
    return BackendView(
        id=record["id"],
        url=notes.url,
        name=notes.name,
        engine=notes.engine,
        kinds=notes.kinds or {},
        lacks=notes.lacks or {},
        contexts={unquote(model): context for model, context in sorted(dict(record["contexts"]).items())},
        continues=frozenset(record["continues"]),
        overflow=record.get("overflow"),
        hosted=record.get("hosted", False),
        withheld=frozenset(model for model in map(unquote, record["withheld"]) if not _awaits_turn(turns, model)),
        turns=turns,
        slots=record["slots"],
        reserved=record["reserved"],
        slots_guessed=notes.slots_guessed,
        busy=record["busy"],
        up=bool(record.get("owner") and record.get("up")),
        owned="owner" in record,
        checked="owner" in record and "checked" in record,
        drained=record.get("drained", False),
        removed=record.get("removed", False),
        down_since=record["down_since"] / 1000 + clock_offset,
        last_error=notes.last_error if record.get("owner") else "No daemon is serving this backend.",
        last_error_at=notes.last_error_at,
        seconds_per_request=notes.seconds_per_request,
        tokens_per_second=notes.tokens_per_second,
    )


def epoch(link: Reader) -> str | None:
    """The random name that tells this queue from any other. None if it cannot be read."""
    with contextlib.suppress(QueueUnavailable):
        return (jsonio.object_or_none(link.command("GET", redis_keys.STATE) or b"") or {}).get("epoch")
    return None


def cluster_counts(link: Reader) -> ClusterCounts:
    processes, waiting = eval_off_link(link, "counts")
    daemons = sum(name.startswith(b"daemon") for name in processes)
    return ClusterCounts(len(processes) - daemons, daemons, {unquote(model): count for model, count in waiting})


def sample_of_waiting(link: Reader, most: int) -> list[JobView]:
    """Up to `most` jobs, spread over the clients that wait: the first few of each."""
    return _job_views(link, eval_off_link(link, "sample_waiting", most))


def waiting_jobs(link: Reader, client: str, user: str = "") -> list[JobView]:
    """The first jobs of a client, or of one of its users."""
    owner = f"{client}|{user}" if user else client
    return _job_views(link, link.command("ZRANGE", redis_keys.WAITING_OF + owner, 0, MAX_POSITIONS - 1))


def running_jobs(link: Reader) -> list[JobView]:
    daemons = [name for name in link.command("ZRANGE", redis_keys.LEASES, 0, -1) if name.startswith(b"daemon")]
    sets = [redis_keys.JOBS_OF + name.decode() for name in daemons]
    jobs = _job_views(link, list(link.command("SUNION", *sets))) if sets else []
    return [job for job in jobs if job.backend]  # a prefetched one is its daemon's, but has no slot yet


def _job_views(link: Reader, ids: list[bytes]) -> list[JobView]:
    if not ids:
        return []
    now_ms, stored = eval_off_link(link, "read_jobs", *ids)
    return [
        JobView(
            id=job["id"],
            request_id=job["id"].partition(".")[0],
            client=unquote(job["client"]).removeprefix(redis_keys.BACKGROUND_CLIENT),
            user=job["user"],
            person=job.get("person", ""),
            system=job.get("system", False),
            model=unquote(job["model"]),
            priority=job["priority"],
            paused="resumed" in job and "daemon" not in job,
            background=job.get("background", False),
            backend=None if "behind" in job else job.get("backend"),
            seconds=max(0.0, now_ms - job.get("started", job["submitted"])) / 1000,
        )
        for job in map(jsonio.loads, stored)
    ]


def set_drained(link: Reader, backend_id: str, drained: bool) -> bool:
    """Returns whether the backend exists."""
    return bool(link.call("drain", backend_id, int(drained)))
