"""Views of the live state, and the admin's switches for a backend."""

import contextlib
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.queue import redis_keys
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.messages import AdminOrder, MessageKind
from llm_server.queue.reader import Reader, eval_off_link
from llm_server.queue.wire import StoredJob, read_backend
from llm_server.scheduler.backends import BackendState
from llm_server.scheduler.events import CacheView, Estimate, Place, ShownSession

MOST_PLACES = 256  # in one question
ANSWER_POLLS, ANSWER_POLL_SECONDS = 4, 0.25  # each is shorter than any timeout on the connection


@dataclass(frozen=True, slots=True)
class Snapshot:
    backends: list[BackendState] = field(default_factory=list)
    waiting: int = 0
    estimates: dict[str, Estimate] = field(default_factory=dict)  # by model, for those whose pool is busy


@dataclass(frozen=True, slots=True)
class ClusterCounts:
    fronts: int
    daemons: int
    waiting: dict[str, int]  # by model, for those that have any


def snapshot(link: Reader) -> Snapshot:
    now_ms, waiting, forecast, described = link.call("snapshot")
    (estimates, loads), clock_offset = jsonio.loads(forecast), time.monotonic() - now_ms / 1000
    states = (read_backend(each, clock_offset) for each in described)
    backends = sorted((state.with_forecasts(loads.get(state.id)) for state in states), key=lambda state: state.url)
    return Snapshot(backends, waiting, {model: Estimate(*each) for model, each in estimates.items()})


def epoch(link: Reader) -> str | None:
    """The random name that tells this queue from any other. None if it cannot be read."""
    with contextlib.suppress(QueueUnavailable):
        return (link.command("GET", redis_keys.EPOCH) or b"").decode() or None
    return None


def cluster_counts(link: Reader) -> ClusterCounts:
    processes, flat = eval_off_link(link, "counts")
    fronts, daemons = (sum(name.startswith(role) for name in processes) for role in (b"front", b"daemon"))
    waiting = {redis_keys.unsafe(model): int(count) for model, count in zip(flat[::2], flat[1::2], strict=True)}
    return ClusterCounts(fronts, daemons, waiting)


def places(link: Reader, jobs: Sequence[str]) -> dict[str, Place] | None:
    """Asks the scheduler where those of the jobs stand that wait. None if no leader answers."""
    answer = _ask(link, MessageKind.ASK, " ".join(jobs[:MOST_PLACES])) if jobs else {}
    return None if answer is None else {job: Place(*place) for job, place in answer.items()}


def caches(link: Reader, backends: Sequence[BackendState]) -> dict[str, CacheView]:
    """Asks the scheduler what the backends' caches hold. Empty if no leader answers."""
    answer = _ask(link, MessageKind.ASK_CACHES, "") if any(backend.cache for backend in backends) else None
    views = {backend: CacheView(*view) for backend, view in (answer or {}).items()}
    return {name: view._replace(sessions=list(map(ShownSession._make, view.sessions))) for name, view in views.items()}


def _ask(link: Reader, kind: MessageKind, data: str) -> Json | None:
    question = secrets.token_hex(8)
    has_leader = link.call("tell_leader", kind.value, question, data)
    for _ in range(ANSWER_POLLS if has_leader else 0):
        if answer := link.command("BLPOP", redis_keys.ANSWER + question, ANSWER_POLL_SECONDS):
            return dict(jsonio.loads(answer[1]))
    return None


def with_places(link: Reader, jobs: Sequence[StoredJob]) -> list[tuple[StoredJob, Place]]:
    """Those that still wait, in order, each with its place in line. Without a leader, that is by arrival."""
    if (known := places(link, [job.id for job in jobs])) is None:
        by_arrival = sorted(jobs, key=lambda job: job.arrival)
        return [(job, Place(position, "down", {})) for position, job in enumerate(by_arrival, 1)]
    return sorted(((job, known[job.id]) for job in jobs if job.id in known), key=lambda pair: pair[1].position)


def sample_of_waiting(link: Reader, most: int) -> list[StoredJob]:
    """Up to `most` jobs, spread over the users that wait: the first few of each."""
    return read_jobs(link, eval_off_link(link, "sample_waiting", most))


def waiting_jobs(link: Reader, user_scope: str) -> list[StoredJob]:
    """A user's first jobs."""
    return read_jobs(
        link, link.command("ZRANGE", redis_keys.WAITING_OF + redis_keys.safe(user_scope), 0, MOST_PLACES - 1)
    )


def running_jobs(link: Reader) -> list[StoredJob]:
    return read_jobs(link, link.command("HKEYS", redis_keys.RUNNING))


def read_jobs(link: Reader, ids: Sequence[bytes]) -> list[StoredJob]:
    if not ids:
        return []
    now_ms, stored = eval_off_link(link, "read_jobs", *ids)
    clock_offset = time.monotonic() - now_ms / 1000
    return [StoredJob.read(record, running, clock_offset) for record, running in stored]


def find_backend(link: Reader, name: str) -> BackendState:
    """The backend with this id, or else this name, or else this URL. Raises ApiError."""
    backends = snapshot(link).backends
    for field_name in ("id", "name", "url"):
        found = [each for each in backends if getattr(each, field_name) == name]
        if len(found) > 1:
            choices = ", ".join(f"{each.id} ({each.name}, held by {each.holder or 'nobody'})" for each in found[:20])
            raise ApiError(409, f"Several backends go by that name. Give an id: {choices}.", "ambiguous_backend")
        if found:
            return found[0]
    names = ", ".join(each.name for each in backends[:20]) or "none"
    raise ApiError(404, f"No backend has the name or id {name[:200]!r}. There are: {names}.", "backend_not_found")


def set_drained(link: Reader, backend_id: str, drained: bool) -> None:
    link.call("drain", backend_id, int(drained))


def send_order(link: Reader, order: AdminOrder) -> bool:
    """Passes the admin's order to the backend's daemon. Returns whether it has one."""
    return bool(link.call("send_control", order.backend, MessageKind.ADMIN_ORDER.value, "-", order.encode()))
