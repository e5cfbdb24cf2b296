"""Plays recorded traffic on modelled engines, and measures it in the same way as what really happened."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from llm_server.planner.history import Record, Stretch, busiest
from llm_server.planner.traffic import Traffic, block_tokens_for
from llm_server.queue.leader import HEARTBEAT_SECONDS
from llm_server.settings.model import Settings
from llm_server.simulator.checks import Observer
from llm_server.simulator.scenario import EngineModel, Scenario
from llm_server.simulator.world import World

MOST_TRAFFIC, LEAST_TRAFFIC = 8, 1 / 8  # times today's, between which the limit is sought
PRECISION = 1.2
MOST_MULTIPLIED = 1500  # requests in one try at more traffic, so more of it gets a shorter stretch


class Result(NamedTuple):
    """Of one request that somebody waited for. A batch's lines are load, but have no result."""

    weight: float
    seconds: float
    waited: float  # for a slot
    first_token: float  # less the waits that no engine would shorten
    gave_up: bool


class Figures(NamedTuple):
    requests: int
    mean_seconds: float
    mean_wait_seconds: float
    p95_seconds: float
    gave_up_share: float  # before they had a slot

    @classmethod
    def of(cls, results: Iterable[Result]) -> "Figures":
        listed = list(results) or [Result(1e-9, 0, 0, 0, False)]
        total = sum(each.weight for each in listed)
        return cls(
            round(total),
            round(sum(each.weight * each.seconds for each in listed) / total, 3),
            round(sum(each.weight * each.waited for each in listed) / total, 3),
            round(_slow_end((each.seconds, each.weight) for each in listed), 3),
            round(sum(each.weight * each.gave_up for each in listed) / total, 4),
        )


def _slow_end(weighted: Iterable[tuple[float, float]]) -> float:
    """The 95th percentile."""
    ranked = sorted(weighted)
    left = 0.95 * sum(weight for _, weight in ranked)
    return next((value for value, weight in ranked if (left := left - weight) <= 0), 0)


class Replay:
    def __init__(self, stretches: Sequence[Stretch], settings: Settings) -> None:
        self._block_tokens = block_tokens_for([record for stretch in stretches for record in stretch.records])
        self.parts = [(each, Traffic(each.records, self._block_tokens, settings.timeouts.queue)) for each in stretches]
        self._settings = settings.model_copy(update={"cluster": ()})

    def observed(self) -> Figures:
        return Figures.of(
            Result(stretch.weight, each.seconds, sum(each.waits.values()), 0, not each.runs)
            for stretch, _ in self.parts
            for each in stretch.counted
            if not each.is_batch
        )

    def predicted(self, engines: Sequence[EngineModel]) -> Figures:
        return Figures.of(self._results(engines, 1))

    def slow_first_token(self, engines: Sequence[EngineModel], times: float) -> float:
        """The 95th percentile, with so many times the traffic."""
        return _slow_end((each.first_token, each.weight) for each in self._results(engines, times))

    def _results(self, engines: Sequence[EngineModel], times: float) -> Iterator[Result]:
        engines = [each._replace(block_tokens=self._block_tokens) for each in engines]
        latencies = {each.name: each.latency for each in engines}
        for stretch, traffic in self.parts:
            beat = max(HEARTBEAT_SECONDS, traffic.seconds / len(stretch.records))  # or quiet nights would cost the most
            scenario = Scenario(engines, (), agents=traffic.clients(times), heartbeat=beat, lease=20 * beat)
            world = World(scenario, self._settings, observer=Observer)
            counted_from = world.began + stretch.counted[0].arrival - traffic.began
            for life in world.run(longest=math.inf):
                if life.arrived >= counted_from and not life.request.is_batch:
                    seconds, delay = life.ended - life.arrived, life.request.delay
                    first = life.first_token + latencies[life.backends[0]] if life.first_token else life.ended
                    own = delay + life.waits.get("own_limit", 0)
                    waited = delay + sum(life.waits.values()) if life.started else seconds
                    yield Result(stretch.weight, seconds, waited, first - life.arrived - own, not life.started)


def most_traffic(records: Sequence[Record], engines: Sequence[EngineModel], settings: Settings, wait: float) -> float:
    """How many times the busiest traffic fits. It is 0 if not even LEAST_TRAFFIC does, and MOST_TRAFFIC at most."""
    peak = busiest(records)

    def fits(times: float) -> bool:
        length = round(MOST_MULTIPLIED / times)
        stretch = busiest(peak.records, length) if length < len(peak.counted) else peak
        return Replay([stretch], settings).slow_first_token(engines, times) <= wait

    if fits(1):
        low = 1.0
        while low < MOST_TRAFFIC and fits(2 * low):
            low *= 2
        high = min(2 * low, MOST_TRAFFIC)
    else:
        high = 1.0
        while not fits(low := high / 2):
            if (high := low) <= LEAST_TRAFFIC:
                return 0
    while high / low > PRECISION:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if fits(middle) else (low, middle)
    return round(low, 2)
