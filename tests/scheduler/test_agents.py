"""Made-up agents on a modelled engine whose cache holds about a third of them, beside the same without a ledger."""

import collections
import functools
import itertools
import random
from statistics import mean, median
from types import SimpleNamespace

import pytest

from llm_server.scheduler.backends import Cache
from llm_server.settings.model import Settings
from llm_server.simulator.batcher import BLOCK_TOKENS, H100
from llm_server.simulator.scenario import Client, EngineModel, Fault, Request, Scenario
from llm_server.simulator.world import World

CACHE, SECONDS = 400_000, 600


def agent(number, person, tools, until):
    chance, blocks = random.Random(number), itertools.count(10**6 * (number + 1))
    while True:
        history = [*range(20), *itertools.islice(blocks, chance.choice([150, 200, 350]))]
        for _ in range(40):
            history = [*history, *itertools.islice(blocks, 2)]
            sizes = {"prompt_tokens": len(history) * BLOCK_TOKENS, "tokens": 200, "opening_tokens": 20 * BLOCK_TOKENS}
            gap = chance.expovariate(0.5) / tools
            yield Request(
                gap, Client.named(person), blocks=history, calls_tool=True, is_pausable=False, until=until, **sizes
            )


@functools.cache
def day(stated=CACHE, agents=18, hogged=0, speed=1, tools=1, faults=(), **engine):
    """Its times are scaled by the engine's speed."""
    model = EngineModel("a", slots=64, costs=H100.faster(speed), **{"cache_tokens": CACHE} | engine)
    chats = [Request(at / speed, Client.named("chat"), prompt_tokens=500) for at in range(5, SECONDS, 20)]
    turns = [agent(number, f"person {max(number, hogged - 1)}", tools, SECONDS / speed) for number in range(agents)]
    engines = [model._replace(stated_cache=stated and Cache(stated))]
    world = World(
        Scenario(engines, chats, faults, agents=turns, daemons=1 + len(faults)),
        Settings(),
    )
    lives = world.run(longest=2 * SECONDS / speed)
    assert {life.ending for life in lives} == {"whole"}
    done = [life for life in lives if life.request.blocks and life.ended < world.began + SECONDS / speed]
    each = collections.Counter(life.request.blocks[-1] // 10**6 - 1 for life in done)
    return SimpleNamespace(
        turns=len(done),
        cached=sum(life.cached for life in done) / sum(life.request.prompt_tokens for life in done),
        fewest=min(each[number] for number in range(agents)),
        others=mean(each[number] for number in range(hogged, agents)),
        longest=speed * max(life.first_token - life.arrived for life in lives),
        chat=speed * median(life.first_token - life.arrived for life in lives if not life.request.blocks),
    )


@pytest.mark.parametrize(("speed", "tools"), [(1, 1), (10, 10), (1, 10), (10, 3)])
def test_there_is_no_cliff_and_nobody_starves_at_any_speed(speed, tools):
    plain, ours = day(None, speed=speed, tools=tools), day(speed=speed, tools=tools)
    assert plain.cached < 0.4 < 0.7 < ours.cached
    assert ours.turns > 2 * plain.turns
    assert ours.chat < plain.chat / 20
    assert (ours.fewest >= 4, ours.longest < 300) == (True, True)


def test_one_persons_many_agents_do_not_crowd_out_the_others():
    plain, ours = day(None, hogged=15), day(hogged=15)
    assert ours.others > 2 * ours.turns / 18 > 4 * plain.turns / 18
    assert ours.fewest >= 1


@pytest.mark.parametrize(
    "case", [{"agents": 4}, {"offloaded_tokens": 10 * CACHE}], ids=["they fit", "offloading that it does not state"]
)
def test_no_harm_is_done_where_there_is_no_cliff(case):
    assert day(**case).turns >= 0.95 * day(None, **case).turns


def test_a_cache_that_is_half_its_stated_size_is_found_out():
    assert day(stated=2 * CACHE).turns > 1.5 * day(None).turns


def test_a_new_leader_soon_has_the_sessions_again():
    assert day(faults=(Fault(200, "kill", "leader", 5),)).turns > 0.85 * day().turns
