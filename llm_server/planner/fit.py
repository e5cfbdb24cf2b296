"""Fits a model of an engine to what it was seen to do. No speed is assumed.

While a reply is written, the engine takes one step for each of its tokens, and reads whatever prompts come meanwhile.
So each stretch of time that the history has measured is a sum of the unknown costs, and least squares finds them.
"""

import bisect
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from llm_server.planner.history import Record, Stretch
from llm_server.scheduler.backends import BackendState
from llm_server.simulator.batcher import Batcher, Costs, Prompt
from llm_server.simulator.scenario import EngineModel, Request

ENDLESS = 10**12  # tokens, in a cache that was never seen to drop anything
STEP_SIZES = 512, 2048, 8192  # the most prompt tokens that a step may read
CLEARLY_BETTER = 0.8  # times the error of the likelier choice
READ_PER_WRITTEN = 30  # in the same time. It only divides a plain reply's time, whose first token is not seen
RESOLUTION = 0.001  # of the history's times
SWEEPS = 1500


class Work(NamedTuple):
    """What an engine did for one attempt."""

    record: Record
    request: Request
    start: float
    end: float
    written: float
    is_measured: bool  # its times and tokens are known exactly


class Fit(NamedTuple):
    engine: EngineModel
    measured: int  # requests
    reread_share: float  # of its busy time, that went on prompts which it or another engine had read before

    def seconds_alone(self, record: Record) -> float:
        """What a request would take on this engine with nothing beside it, and with nothing lost from the cache."""
        costs, written, prompt = self.engine.costs, record.generated_tokens, record.prompt_tokens
        known = max(record.cached_tokens, record.tokens_of(record.traits.shared_bytes) * self.engine.reuses_prefixes)
        step = costs.step + costs.written_token + costs.context_token * (prompt + written / 2)
        return self.engine.latency + _reading_seconds(costs, known, prompt) + max(1, written) * step


def _reading_seconds(costs: Costs, start: int, end: int) -> float:
    return max(0, end - start) * (costs.read_token + costs.read_pair * (start + end) / 2)


def work_in(stretch: Stretch, requests: Mapping[str, Request]) -> dict[str, list[Work]]:
    """By backend, in the order in which it began."""
    work = defaultdict(list)
    for index, record in enumerate(stretch.records):
        is_measured = record.is_whole and len(record.runs) == 1 and index >= stretch.warm_up
        seconds = sum(run.end - run.start for run in record.runs)
        for backend, start, end in record.runs:
            written = record.generated_tokens * (end - start) / seconds
            work[backend].append(Work(record, requests[record.id], start, end, written, is_measured))
    return {backend: sorted(each, key=lambda one: one.start) for backend, each in work.items()}


class Accrual:
    """Amounts that each accrue evenly between two moments."""

    def __init__(self, amounts: Iterable[tuple[float, float, float]]) -> None:
        changes = []
        for start, end, amount in amounts:
            start = min(start, end - RESOLUTION)
            changes += [(start, amount / (end - start)), (end, -amount / (end - start))]
        changes.sort()
        self._moments = [moment for moment, _ in changes]
        self._rates = list(itertools.accumulate(change for _, change in changes))
        lengths = (b - a for a, b in itertools.pairwise(self._moments))
        self._totals = list(itertools.accumulate(map(operator.mul, self._rates, lengths), initial=0))

    def _by(self, moment: float) -> float:
        index = bisect.bisect(self._moments, moment) - 1
        return self._totals[index] + self._rates[index] * (moment - self._moments[index]) if index >= 0 else 0

    def between(self, start: float, end: float) -> float:
        return max(0, self._by(end) - self._by(start))


class Interval(NamedTuple):
    """A measured time, and what the engine did in it."""

    seconds: float
    has_start: bool  # it begins with the request, and so has its latency and the steps that read prompts
    steps: float  # that wrote its tokens
    writers: float  # on average, as is the context
    context: float
    read: float
    pairs: float

    def terms(self, step_size: int) -> tuple[float, ...]:
        """What each cost is multiplied by, in the order in which `_solve` gives them."""
        steps = self.steps + self.has_start * self.read / step_size
        return self.has_start, steps, steps * self.context, self.read, self.pairs, steps * self.writers


def _first_token(work: Work, cached: int) -> float:
    if work.record.first_token is not None and work.start <= work.record.first_token <= work.end + RESOLUTION:
        return min(work.record.first_token, work.end)
    unread = max(1, work.record.prompt_tokens - cached)
    return work.start + (work.end - work.start) * unread / (unread + READ_PER_WRITTEN * work.written)


def _intervals(works: Sequence[Work], cached: Sequence[int]) -> Iterator[Interval]:
    timed = sorted(zip(map(_first_token, works, cached), cached, works, strict=True), key=lambda each: each[0])
    reads, pairs, free_at = [], [], 0.0
    for first, known, work in timed:  # an engine reads one prompt after another
        prompt, start, free_at = work.record.prompt_tokens, max(work.start, free_at), first
        reads.append((start, first, max(0, prompt - known)))
        pairs.append((start, first, max(0, prompt - known) * (prompt + known) / 2))
    read, paired = Accrual(reads), Accrual(pairs)
    writers = Accrual((first, work.end, work.end - first) for first, _, work in timed)
    context = Accrual(
        (first, work.end, (work.end - first) * (work.record.prompt_tokens + work.written / 2))
        for first, _, work in timed
    )

    def interval(start: float, end: float, has_start: bool, steps: float) -> Interval:
        seconds = max(end - start, RESOLUTION)
        load = writers.between(start, end) / seconds, context.between(start, end) / seconds
        return Interval(seconds, has_start, steps, *load, read.between(start, end), paired.between(start, end))

    for first, _, work in timed:
        if work.is_measured and work.record.first_token is not None and work.written > 1:
            yield interval(work.start, first, True, 1)
            yield interval(first, work.end, False, work.written - 1)
        elif work.is_measured:
            yield interval(work.start, work.end, True, max(1, work.written))


class Solution(NamedTuple):
    error: float
    latency: float
    costs: Costs


def _solve(intervals: Sequence[Interval], step_size: int) -> Solution:
    """Least squares with no negative cost. A long interval may be further off than a short one."""
    typical = fmean(each.seconds for each in intervals)
    scales = [(each.seconds + typical) ** -0.5 for each in intervals]
    rows = [(*each.terms(step_size), each.seconds) for each in intervals]
    *columns, times = [list(map(operator.mul, column, scales)) for column in zip(*rows, strict=True)]
    products = [[_dot(one, other) for other in columns] for one in columns]
    targets, found = [_dot(column, times) for column in columns], [0.0] * len(columns)
    for _ in range(SWEEPS):
        before = found.copy()
        for index, row in enumerate(products):
            if row[index]:
                found[index] = max(0, found[index] + (targets[index] - _dot(row, found)) / row[index])
        if all(map(math.isclose, before, found)):
            break
    *sums, seconds = map(sum, zip(*rows, strict=True))
    latency, step, context, read, pair, written = (each * seconds / _dot(found, sums) for each in found)
    costs = Costs(max(step, 1e-6), context, read, pair, written_token=written)
    return Solution(_dot(times, times) - _dot(found, targets), latency, costs)


def _dot(one: Iterable[float], other: Iterable[float]) -> float:
    return float(sum(map(operator.mul, one, other)))


def _cached(works: Sequence[Work], kept_tokens: int) -> list[int]:
    """What a cache of that size would have had of each prompt."""
    if not kept_tokens:
        return [0] * len(works)
    batcher = Batcher(Costs(step=1), kept_tokens, 0, works[0].request.block_tokens, ENDLESS)
    prompts = [Prompt(each.request.blocks, each.request.prompt_tokens, 1, each.request.known) for each in works]
    for step, prompt in enumerate(prompts):
        batcher.add(prompt, step)
        batcher.advance(step + 1)
    return [prompt.cached for prompt in prompts]


def peak(works: Iterable[Sequence[Work]], in_tokens: bool) -> int:
    """The most requests that ran at once, or the most tokens that they had."""
    changes = []
    for work in itertools.chain.from_iterable(works):
        size = work.request.prompt_tokens + work.request.tokens if in_tokens else 1
        changes += [(work.start, size), (max(work.start, work.end - 5 * RESOLUTION), -size)]
    return max(1, *itertools.accumulate(change for _, change in sorted(changes, key=lambda each: each[0])))


def _best(errors: Mapping[int, float]) -> int:
    """The first choice, unless another is clearly better."""
    likeliest, best = next(iter(errors)), min(errors, key=errors.__getitem__)
    return best if errors[best] < CLEARLY_BETTER * errors[likeliest] else likeliest


def fit_engine(state: BackendState, works: Sequence[Sequence[Work]]) -> Fit:
    """`works` has the engine's work in each stretch, of which some must be measured.

    The size of its cache is the one that best explains the cached tokens that it reported, or else its times.
    """
    in_use = peak(works, in_tokens=True)
    stated = state.cache.tokens if state.cache else 0
    likeliest = max(stated, state.cache.offloaded) if state.cache else ENDLESS
    others = (stated // 2, 2 * stated, 4 * stated) if stated else (in_use, 3 * in_use, 9 * in_use)
    guesses = {
        size: [_cached(each, size) for each in works] for size in dict.fromkeys((likeliest, *others, ENDLESS, 0))
    }
    reported = [[work.record.cached_tokens for work in each] for each in works]
    every = list(itertools.chain.from_iterable(works))

    def intervals(cached: Sequence[Sequence[int]]) -> list[Interval]:
        return list(itertools.chain.from_iterable(map(_intervals, works, cached)))

    def misses(cached: Sequence[Sequence[int]]) -> float:
        pairs = zip(every, itertools.chain.from_iterable(cached), strict=True)
        return sum(abs(work.record.cached_tokens - tokens) for work, tokens in pairs if work.is_measured)

    if any(map(any, reported)):
        kept = _best({size: misses(cached) for size, cached in guesses.items()})
        cached = [
            [work.record.cached_tokens if work.is_measured else tokens for work, tokens in zip(*each, strict=True)]
            for each in zip(works, guesses[kept], strict=True)
        ]
    else:
        kept = _best({size: _solve(intervals(each), STEP_SIZES[1]).error for size, each in guesses.items()})
        cached = guesses[kept]
    measured = intervals(cached)
    (_, latency, costs), step_size = min((_solve(measured, size), size) for size in STEP_SIZES)
    room = stated if stated and not 0 < kept < stated else max(kept, in_use) if kept else ENDLESS
    engine = EngineModel(
        state.name,
        tuple(state.contexts),
        state.slots,
        state.reserved,
        costs,
        cache_tokens=room,
        offloaded_tokens=kept if kept > room else 0,
        stated_cache=state.cache,
        overflow_after=state.overflow,
        block_tokens=every[0].request.block_tokens,
        tokens_per_step=step_size,
        reuses_prefixes=bool(kept),
        latency=latency,
    )
    found = zip(every, itertools.chain.from_iterable(cached), strict=True)
    reread = sum(_reading_seconds(costs, tokens, work.request.known.tokens) for work, tokens in found)
    return Fit(engine, sum(work.is_measured for work in every), min(1, reread / sum(map(_busy_seconds, works))))


def _busy_seconds(works: Sequence[Work]) -> float:
    seconds = free_at = 0.0
    for work in works:
        seconds, free_at = seconds + max(0, work.end - max(free_at, work.start)), max(free_at, work.end)
    return seconds
