"""The whole cluster as its admin sees it: the data behind the admin page and `llm-server status`."""

from collections import Counter, defaultdict
from collections.abc import Callable

from llm_server.accounts.roster import user_id
from llm_server.gateway.catalog import Catalog
from llm_server.protocol.jsonio import Json
from llm_server.queue import cluster, stats
from llm_server.queue.reader import Reader
from llm_server.queue.wire import StoredJob
from llm_server.scheduler.backends import BackendState, LoadState
from llm_server.scheduler.cluster import Requirements
from llm_server.scheduler.events import CacheView, Estimate, Place
from llm_server.scheduler.jobs import BATCH_PRIORITY
from llm_server.telemetry.counters import FIRST_TOKEN, MICROSECONDS, WAIT, WAITED, Timing
from llm_server.telemetry.outcome import rounded

MOST_WAITING_LISTED = 100
TOP_CLIENTS = 10
SECONDS_TO_PAUSE = 0.1
SHORTEST_WAIT = 0.1  # for a model that is full, since 0 says that a slot is free
RESULTS = ("ok", "cancelled", "refused", "error")


def overview(link: Reader) -> Json:
    waiting, running = cluster.sample_of_waiting(link, MOST_WAITING_LISTED), cluster.running_jobs(link)
    snapshot = cluster.snapshot(link)
    cluster_counts = cluster.cluster_counts(link)
    now, hour = stats.read_now(link), stats.read_hour(link, 2 * TOP_CLIENTS)
    catalog = Catalog(snapshot)
    running_on = defaultdict(list)
    for job in sorted(running, key=lambda job: -job.seconds):
        running_on[job.backend].append(_request(job))
    caches = {backend: _cache(view) for backend, view in cluster.caches(link, snapshot.backends).items()}
    return {
        "time": hour.now,
        "config_problems": now.config_problems,
        "records_problems": now.records_problems,
        "fronts": cluster_counts.fronts,
        "daemons": cluster_counts.daemons,
        "tokens_per_second": round(sum(now.tokens_per_second.values()), 1),
        "backends": [
            _backend(backend) | {"requests": running_on[backend.id], "cache": caches.get(backend.id)}
            for backend in snapshot.backends
        ],
        "models": [_model(catalog, model, cluster_counts.waiting.get(model, 0)) for model in sorted(catalog.models)],
        "queue": {
            "waiting": snapshot.waiting,
            "reasons": now.reasons,
            "requests": _in_line(cluster.with_places(link, waiting), is_everyone=len(waiting) >= snapshot.waiting),
        },
        "minutes": [shown_bar(start, 60, counts) for start, counts in hour.minutes.items()],
        "top_clients": _top_clients(hour.clients),
    }


def _in_line(places: list[tuple[StoredJob, Place]], is_everyone: bool) -> list[Json]:
    """Places are estimates, and may tie. Here no two in one line do."""
    last: Counter[str] = Counter()
    listed = []
    for job, place in sorted(places, key=lambda pair: (pair[1].position, pair[0].arrival)):
        last[place.pool] = max(last[place.pool] + 1, 0 if is_everyone else place.position)
        listed.append(
            _request(job) | {"position": last[place.pool], "reason": place.reason, "waits": rounded(place.waits)}
        )
    return listed


def estimated_wait(catalog: Catalog, model: str, waiting: int, is_full: bool) -> float | None:
    """Seconds until a newcomer's request at priority 0 would start. None while no backend is available."""
    if not any(backend.available for backend in catalog.listing(model)):
        return None
    if catalog.seconds_until_loaded(wanted := Requirements(model)):
        return round(catalog.estimated_wait(wanted, waiting + 1), 1)
    # With a slot free, whoever waits is held by their own limit, and is in nobody's way.
    if not is_full:
        return 0
    estimate = catalog.estimates.get(model, Estimate(waiting, would_pause=False))
    if estimate.would_pause:
        return SECONDS_TO_PAUSE
    return max(SHORTEST_WAIT, round(catalog.estimated_wait(wanted, min(waiting, estimate.ahead) + 1), 1))


def is_full(catalog: Catalog, model: str) -> bool:
    return all(backend.busy >= backend.slots for backend in catalog.listing(model) if backend.available)


def _model(catalog: Catalog, model: str, waiting: int) -> Json:
    wait = estimated_wait(catalog, model, waiting, is_full(catalog, model))
    is_away = all(backend.is_away for backend in catalog.listing(model))
    return {"name": model, "waiting": waiting, "estimated_wait": wait, "away": is_away}


def _backend(backend: BackendState) -> Json:
    return {
        "id": backend.id,
        "url": backend.url,
        "name": backend.name,
        "engine": backend.engine,
        "holder": backend.holder or None,
        "joined": backend.joined or None,
        "last_error_at": backend.last_error_at,
        "state": _state(backend),
        "drained": backend.drained,
        "last_error": backend.last_error,
        "models": list(backend.contexts),
        "slots": backend.slots,
        "slots_guessed": backend.slots_guessed,
        "reserved": backend.reserved,
        "overflow_after": backend.overflow,
        "busy": backend.busy,
        "on_demand": [_load(load) for load in backend.loads],
    }


def _state(backend: BackendState) -> str:
    if backend.removed or (backend.is_away and backend.busy):
        return "leaving"
    if backend.is_away:
        return "away"
    if not backend.up:
        return "down"
    if backend.drained:
        return "draining" if backend.busy else "drained"
    engine = next((load for load in backend.loads if load.model is None and load.state != "ready"), None)
    return "up" if engine is None else "failed" if engine.retry_in else engine.state


def _load(load: LoadState) -> Json:
    return load._asdict() | {"ready_in": load.ready_in or None}


def _cache(view: CacheView) -> Json:
    sessions = [
        _person(each.account, each.user) | {"tokens": each.tokens, "state": each.state, "seconds": each.seconds}
        for each in view.sessions
    ]
    return view._asdict() | {"sessions": sessions}


def _person(account: str, user: str) -> Json:
    client = account.removeprefix("batch:")
    return {"client": client, "user_id": user_id(client.removeprefix("key:"), user) if user else _if_person(client)}


def _request(stored: StoredJob) -> Json:
    job = stored.job
    return {
        "id": job.request,
        **_person(job.principal.account, job.principal.user),
        "model": job.requirements.model,
        "priority": BATCH_PRIORITY if job.requirements.is_batch else job.priority,
        "paused": bool(job.paused_on) and not stored.backend,
        "background": job.requirements.is_batch,
        "seconds": round(stored.seconds, 1),
    }


def shown_bar(start: int, seconds: float, counts: Counter[str]) -> Json:
    """One stretch of time in a chart."""
    return {
        "start": start,
        "requests": {result: counts[result] for result in RESULTS},
        "tokens_per_second": round(counts["generated"] / seconds, 2),
        "wait": _timing(counts, WAIT),
        "waits": rounded({reason: counts[name] / MICROSECONDS for reason, name in WAITED.items()}),
        "first_token": _timing(counts, FIRST_TOKEN),
    }


def _timing(counts: Counter[str], timing: Timing) -> Json | None:
    if not counts[timing.count]:
        return None
    return {
        "count": counts[timing.count],
        "mean": round(counts[timing.sum] / counts[timing.count] / MICROSECONDS, 4),
        "longest": round(counts[timing.longest] / MICROSECONDS, 4),
    }


def _top_clients(clients: list[stats.ClientTotal]) -> list[Json]:
    """By tokens. The one with most requests is always listed, since a flood of refused requests costs no tokens."""
    top = sorted(clients, key=lambda total: (-total.tokens, -total.requests, total.client))[:TOP_CLIENTS]
    if clients and (busiest := max((*top, *clients), key=lambda total: total.requests)) not in top:
        top[-1] = busiest
    return [
        {
            "client": total.client,
            "user_id": _if_person(total.client),
            "requests": total.requests,
            "tokens": total.tokens,
        }
        for total in top
    ]


def _if_person(client: str) -> str | None:
    return client if client.startswith("user:") else None


def add_names(state: Json, names_of: Callable[[list[str]], dict[str, str]]) -> Json:
    """Gives each client and request in an overview the `name` of its person, which the queue does not know."""
    entries = [*state["top_clients"], *state["queue"]["requests"]]
    entries += [request for backend in state["backends"] for request in backend["requests"]]
    entries += [each for backend in state["backends"] if backend["cache"] for each in backend["cache"]["sessions"]]
    ids = [entry["user_id"] for entry in entries if entry["user_id"]]
    names = names_of(ids) if ids else {}
    for entry in entries:
        entry["name"] = names.get(entry["user_id"])
    return state
