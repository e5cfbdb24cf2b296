"""Makes a plan for one pool of engines: what limits it now, and what other engines would change."""

import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from llm_server.planner import words
from llm_server.planner.causes import CAUSES, Losses, losses_in
from llm_server.planner.fit import ENDLESS, Fit, Work, fit_engine, peak, work_in
from llm_server.planner.history import Record, sample
from llm_server.planner.replay import Replay, most_traffic
from llm_server.protocol.jsonio import Json
from llm_server.scheduler.backends import BackendState, Cache
from llm_server.settings.model import Backend, Settings
from llm_server.simulator.scenario import EngineModel
from llm_server.telemetry.question import Question

MOST_REPLAYED, MOST_FITTED = 8000, 4000
MOST_REPLAYED_IN_LINE = 3000  # a line for room in a cache makes each request several times dearer to replay
FEWEST_REQUESTS = 20  # that were served whole
FEWEST_PER_ENGINE = 5


def make_plan(
    everything: Sequence[Record], backends: Sequence[BackendState], settings: Settings, asked: Question
) -> Json:
    """`backends` are those of the running server, if there is one."""
    known = {each.name: each for each in (*map(_as_configured, settings.cluster), *backends)}
    outside = {name for name, each in known.items() if each.hosted or each.overflow is not None}
    pools = _pools(everything, outside)
    models = next((each for each in pools if asked.model is None or asked.model in each), {asked.model or ""})
    records = [record for record in everything if record.model in models]
    plan: Json = {
        "models": sorted(filter(None, models)),
        "other_models": sorted(set().union(*pools) - models),
        "requests": len(records),
        "scenarios": [],
    }
    whole = (each for each in records if each.is_whole and len(each.runs) == 1 and not each.is_batch)
    served = sum(each.runs[0].backend not in outside for each in whole)
    fits = _fits(records, known, settings) if served >= FEWEST_REQUESTS else {}
    listed = {backend.name for backend in backends if not (backend.removed or backend.is_away)}
    own = [fit.engine for name, fit in fits.items() if name not in outside]
    beside = [fit.engine for name, fit in fits.items() if name in outside]
    today = [engine for engine in own if engine.name in listed] or own[: _most_at_once(records, own)]
    if not (count := len(today)):
        return plan | {"answer": [words.too_little(plan, served, FEWEST_REQUESTS)], "caveats": []}

    has_line = sum("cache" in record.waits for record in records) > len(records) / 10
    replay = Replay(sample(records, MOST_REPLAYED_IN_LINE if has_line else MOST_REPLAYED), settings)
    today = _resized(today, count, models)
    observed, predicted = replay.observed(), replay.predicted(today + beside)
    scenarios = {count: predicted}
    for each in asked.engines or range(max(1, count - 1), count + 2):
        scenarios[each] = scenarios.get(each) or replay.predicted(_resized(today, each, models) + beside)
    larger = list(map(_with_twice_the_cache, today))
    plan |= {
        "since": records[0].arrival,
        "until": records[-1].end,
        "replayed": sum(len(stretch.counted) for stretch, _ in replay.parts),
        "engines": count,
        "limit": _limit(losses := losses_in(records, fits)),
        "hours": _hours(losses),
        "time_zone": time.strftime("%Z"),
        "observed": observed._asdict(),
        "reproduced": predicted._asdict(),
        "error": round(predicted.mean_seconds / max(observed.mean_seconds, 0.001) - 1, 3),
        "scenarios": [{"engines": each, **scenarios[each]._asdict()} for each in asked.engines or sorted(scenarios)],
        "twice_the_cache": replay.predicted(larger + beside)._asdict() if larger != today else None,
        "headroom": {"wait_seconds": asked.wait, "times": most_traffic(records, today + beside, settings, asked.wait)},
        "fits": [_shown(fit) for fit in fits.values()],
    }
    unused = {name for name in listed - outside if models & known[name].contexts.keys()} - fits.keys()
    caveats = words.caveats(plan, {each.name for each in own}, listed, sorted(unused))
    return plan | {"answer": words.answer(plan), "caveats": list(caveats)}


def _as_configured(backend: Backend) -> BackendState:
    """For when no server runs."""
    return BackendState(
        backend.label,
        name=backend.label,
        slots=backend.concurrent_gens or 0,
        reserved=backend.reserved_slots,
        overflow=backend.overflow_after,
        hosted=backend.is_hosted,
        cache=Cache(backend.cache_tokens) if backend.cache_tokens else None,
    )


def _most_at_once(records: Sequence[Record], engines: Sequence[EngineModel]) -> int:
    """Of those engines, each from its first request to its last. Joined workers follow each other under new names."""
    starts = defaultdict[str, list[float]](list)
    for record in records:
        for run in record.runs:
            starts[run.backend].append(run.start)
    spans = [(min(starts[engine.name]), max(starts[engine.name])) for engine in engines]
    return max((sum(first <= moment <= last for first, last in spans) for moment, _ in spans), default=0)


def _pools(records: Sequence[Record], outside: set[str]) -> list[set[str]]:
    """Sets of models that have shared one of the site's own engines, first the one whose requests took longest."""
    by_backend, seconds = defaultdict(set), defaultdict[str, float](float)
    for record in records:
        seconds[record.model] += 0 if record.is_batch else record.seconds
        for run in record.runs:
            if run.backend not in outside:
                by_backend[run.backend].add(record.model)
    pools: list[set[str]] = []
    for models in by_backend.values():
        pools = [models.union(*(each for each in pools if each & models)), *(p for p in pools if not p & models)]
    return sorted(pools, key=lambda pool: -sum(seconds[model] for model in pool))


def _fits(records: Sequence[Record], known: Mapping[str, BackendState], settings: Settings) -> dict[str, Fit]:
    """By name, first the engine that served the most."""
    works = defaultdict[str, list[list[Work]]](list)
    for stretch, traffic in Replay(sample(records, MOST_FITTED), settings).parts:
        for backend, part in work_in(stretch, traffic.requests).items():
            works[backend].append(part)
    served = Counter((run.backend, record.model) for record in records for run in record.runs)
    models, fits = {model for _, model in served}, []
    for name, work in works.items():
        if sum(each.is_measured for each in itertools.chain.from_iterable(work)) >= FEWEST_PER_ENGINE:
            state = known.get(name) or BackendState(name, name=name)
            offered = {model: 0 for model in sorted(models) if served[name, model] or model in state.contexts}
            is_settled = state.slots and not state.slots_guessed  # a guess moves with the load
            slots = state.slots if is_settled else max(state.slots, peak(work, in_tokens=False))
            fits.append(fit_engine(replace(state, contexts=offered, slots=slots), work))
    return {fit.engine.name: fit for fit in sorted(fits, key=lambda fit: -fit.measured)}


def _resized(today: Sequence[EngineModel], count: int, models: set[str]) -> list[EngineModel]:
    """New engines are like the one that served the most, and the least used go first."""
    first, *others = today[:count]
    unserved = models.difference(*(engine.models for engine in others))
    copies = [first._replace(name=f"{first.name} {number}") for number in range(1 + len(others), count)]
    return [first._replace(models=sorted({*first.models, *unserved})), *others, *copies]


def _with_twice_the_cache(engine: EngineModel) -> EngineModel:
    if engine.cache_tokens >= ENDLESS:
        return engine
    stated = engine.stated_cache and engine.stated_cache._replace(tokens=2 * engine.stated_cache.tokens)
    return engine._replace(cache_tokens=2 * engine.cache_tokens, stated_cache=stated)


def _limit(losses: Losses) -> Json:
    return {
        "cause": losses.limit,
        "hours": losses.worst_hours(losses.limit) if losses.limit else [],
        "shares": {cause: round(losses.share(cause), 3) for cause in CAUSES},
    }


def _hours(losses: Losses) -> list[Json]:
    def lost(hour: int) -> Mapping[str, float]:
        return {cause: round(losses.lost[cause][hour] / max(1, losses.requests[hour]), 3) for cause in CAUSES}

    return [{"hour": hour, "requests": losses.requests[hour], "lost_seconds": lost(hour)} for hour in range(24)]


def _shown(fit: Fit) -> Json:
    engine = fit.engine
    kept = max(engine.cache_tokens, engine.offloaded_tokens) * engine.reuses_prefixes
    return {
        "backend": engine.name,
        "requests": fit.measured,
        "slots": engine.slots,
        "cache_tokens": None if kept >= ENDLESS else kept,
        "seconds": {"latency": engine.latency} | {name: each for name, each in engine.costs._asdict().items() if each},
    }
