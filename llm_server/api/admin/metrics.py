"""The route that Prometheus scrapes."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from flask import Blueprint, Response
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from llm_server.api.admin.overview import RESULTS, estimated_wait, is_full
from llm_server.gateway.catalog import Catalog
from llm_server.queue import cluster, stats
from llm_server.queue.reader import Reader
from llm_server.scheduler.events import CacheView
from llm_server.server.context import current_context
from llm_server.server.guards import guarded_by, require_admin
from llm_server.telemetry.counters import BUCKET_SECONDS, COST_PARTS, DURATION, FIRST_TOKEN, MICROSECONDS, WAIT, WAITED

Totals = dict[str, Counter[str]]

_BACKEND_GAUGES = (
    ("up", "up", "1 if the backend is healthy and a daemon serves it."),
    ("drained", "drained", "1 if the admin has drained the backend."),
    ("slots", "slots", "Requests that the backend may have open at once."),
    ("busy_slots", "busy", "Requests that the backend has open."),
)
_COUNTERS = (
    ("prompt_tokens", "prompt", "Prompt tokens of requests that have ended."),
    ("cached_prompt_tokens", "cached", "Prompt tokens that a backend found in its cache."),
    ("estimated_cached_prompt_tokens", "estimated_cached", "Those of them that are the scheduler's estimate."),
    ("engine_seconds", "engine", "Time in a slot, of requests that have ended."),
    ("cost", "cost", "What requests that have ended cost, in the currency of the prices."),
    ("generated_tokens", "generated", "Generated tokens of requests that have ended."),
    ("retries", "retries", "Attempts after a request's first, failovers included."),
    ("pauses", "pauses", "Times that a reply gave up its slot to another, for requests that have ended."),
)
_HISTOGRAMS = (
    ("queue_wait_seconds", WAIT, "From a request's arrival to its first slot."),
    ("time_to_first_token_seconds", FIRST_TOKEN, "From a stream's arrival to its first event, waiting included."),
    ("request_duration_seconds", DURATION, "From a successful request's arrival to its end."),
)

routes = Blueprint("metrics", __name__)


def exposition(link: Reader) -> bytes:
    return generate_latest(_ClusterCollector(link))


class _ClusterCollector(Collector):
    def __init__(self, link: Reader) -> None:
        self._link = link

    def collect(self) -> Iterator[Metric]:
        catalog, cluster_counts = Catalog(cluster.snapshot(self._link)), cluster.cluster_counts(self._link)
        # Zeros for what has not happened yet, so that rate() sees the first time that it does.
        totals = {model: Counter[str]() for model in ("", *catalog.models)} | stats.read_totals(self._link)
        now = stats.read_now(self._link)
        yield from _processes(cluster_counts, now)
        yield from _waits(now, totals)
        yield from _queue(catalog, cluster_counts)
        yield from _backends(catalog)
        yield from _caches(catalog, cluster.caches(self._link, list(catalog.backends.values())))
        yield from _outcomes(totals)
        yield from _work({model: counts for model, counts in totals.items() if model})


def _processes(cluster_counts: cluster.ClusterCounts, now: stats.Now) -> Iterator[Metric]:
    processes = GaugeMetricFamily("llm_server_processes", "Processes that hold a lease.", labels=["role"])
    processes.add_metric(["front"], cluster_counts.fronts)
    processes.add_metric(["daemon"], cluster_counts.daemons)
    yield processes
    yield GaugeMetricFamily(
        "llm_server_config_in_force", "1 if every front's saved config is wholly in force.", not now.config_problems
    )
    yield GaugeMetricFamily(
        "llm_server_records_up", "1 if every front can read and save keys and usage.", not now.records_problems
    )


def _queue(catalog: Catalog, cluster_counts: cluster.ClusterCounts) -> Iterator[Metric]:
    depth = GaugeMetricFamily("llm_server_queue_depth", "Requests that wait for a slot.", labels=["model"])
    wait = GaugeMetricFamily(
        "llm_server_queue_estimated_wait_seconds", "For a newcomer at priority 0.", labels=["model"]
    )
    for model, waiting in sorted((dict.fromkeys(catalog.models, 0) | cluster_counts.waiting).items()):
        depth.add_metric([model], waiting)
        if model in catalog.models:
            seconds = estimated_wait(catalog, model, waiting, is_full(catalog, model))
            if seconds is not None:
                wait.add_metric([model], seconds)
    yield from (depth, wait)


def _waits(now: stats.Now, totals: Totals) -> Iterator[Metric]:
    waiting = GaugeMetricFamily("llm_server_waiting_requests", "Requests that wait, by reason.", labels=["reason"])
    waited = CounterMetricFamily(
        "llm_server_wait_seconds", "What ended requests waited, batches aside.", labels=["model", "reason"]
    )
    for reason, counter in WAITED.items():
        waiting.add_metric([reason], now.reasons[reason])
        for model in sorted(filter(None, totals)):
            waited.add_metric([model, reason], totals[model][counter] / MICROSECONDS)
    yield from (waiting, waited)


def _backends(catalog: Catalog) -> Iterator[Metric]:
    for name, attribute, description in _BACKEND_GAUGES:
        gauge = GaugeMetricFamily(f"llm_server_backend_{name}", description, labels=["backend"])
        for backend in catalog.backends.values():
            gauge.add_metric([backend.name or backend.id], getattr(backend, attribute))
        yield gauge


def _caches(catalog: Catalog, views: dict[str, CacheView]) -> Iterator[Metric]:
    prefix, by_backend, by_state = "llm_server_backend_cache_", ["backend"], ["backend", "state"]
    size = GaugeMetricFamily(f"{prefix}size_tokens", "The size of the engine's KV cache.", labels=by_backend)
    sessions = GaugeMetricFamily(f"{prefix}sessions", "Sessions in it: running, held or idle.", labels=by_state)
    tokens = GaugeMetricFamily(f"{prefix}session_tokens", "What those sessions take of it.", labels=by_state)
    hit_rate = GaugeMetricFamily(f"{prefix}hit_ratio", "Of recent prompt tokens, by its counters.", labels=by_backend)
    reread = CounterMetricFamily(f"{prefix}reread_seconds", "Spent on reading histories again.", labels=by_backend)
    for backend in catalog.backends.values():
        if view := views.get(backend.id):
            name = backend.name or backend.id
            size.add_metric([name], view.tokens)
            reread.add_metric([name], view.reread_seconds)
            if view.hit_rate is not None:
                hit_rate.add_metric([name], view.hit_rate)
            for state in ("running", "held", "idle"):
                sizes = [session.tokens for session in view.sessions if session.state == state]
                sessions.add_metric([name, state], len(sizes))
                tokens.add_metric([name, state], sum(sizes))
    yield from (size, sessions, tokens, hit_rate, reread)


def _outcomes(totals: Totals) -> Iterator[Metric]:
    requests = CounterMetricFamily("llm_server_requests", "Requests that have ended.", labels=["model", "outcome"])
    failures = CounterMetricFamily(
        "llm_server_failed_requests", "Requests that did not end ok, by HTTP status.", labels=["model", "status"]
    )
    for model, counts in sorted(totals.items()):
        for result in RESULTS:
            requests.add_metric([model, result], counts[result])
        for name in sorted(name for name in counts if name.startswith("status:")):
            failures.add_metric([model, name.removeprefix("status:")], counts[name])
    yield from (requests, failures)


def _work(totals: Totals) -> Iterator[Metric]:
    for name, field, description in _COUNTERS:
        counter = CounterMetricFamily(f"llm_server_{name}", description, labels=["model"])
        for model, counts in sorted(totals.items()):
            counter.add_metric([model], counts[field] / {"engine": MICROSECONDS, "cost": COST_PARTS}.get(field, 1))
        yield counter
    bounds = [floatToGoString(bound) for bound in BUCKET_SECONDS]  # type: ignore[no-untyped-call]
    for name, timing, description in _HISTOGRAMS:
        histogram = HistogramMetricFamily(f"llm_server_{name}", description, labels=["model"])
        for model, counts in sorted(totals.items()):
            buckets = list(zip(bounds, accumulate(counts[bucket] for bucket in timing.buckets), strict=True))
            histogram.add_metric([model], buckets, counts[timing.sum] / MICROSECONDS)
        yield histogram


@routes.get("/metrics")
@guarded_by(lambda context: require_admin(context, context.settings.metrics_key))
def metrics() -> Response:

    return Response(exposition(current_context().gateway.link), content_type="text/plain; version=0.0.4; charset=utf-8")
