"""Simulated sites whose true engines the planner never sees. It gets only the history that they would have written."""

import itertools
import math
from collections import defaultdict
from dataclasses import replace
from random import Random
from statistics import mean

from llm_server.planner.history import read_records
from llm_server.planner.plan import make_plan
from llm_server.scheduler import events
from llm_server.settings.model import Settings
from llm_server.simulator.batcher import BLOCK_TOKENS
from llm_server.simulator.checks import Observer
from llm_server.simulator.front import BYTES_PER_TOKEN
from llm_server.simulator.scenario import Client, Request, Scenario
from llm_server.simulator.store import Finished
from llm_server.simulator.world import World
from llm_server.telemetry import history
from llm_server.telemetry.outcome import Traits
from llm_server.telemetry.question import Question

NOON = 1_800_000_000 // 86400 * 86400 + 12 * 3600  # in UTC


class Witness(Observer):
    def __init__(self, *parts):
        super().__init__(*parts)
        self.attempts, self.overlaps = defaultdict(list), {}

    def delivered(self, message):
        request = getattr(message, "job", None)
        if isinstance(message, events.Start):
            self.attempts[request.partition(".")[0]].append([message.backend, self._clock.now, None])
            self.overlaps.setdefault(request.partition(".")[0], message.overlap[:2])
        elif isinstance(message, Finished):
            self.attempts[request.partition(".")[0]][-1][2] = self._clock.now


class Site:
    def __init__(self, engine, count, clients, streams=True, reports_cache=False, models="m", beside=()):
        """The engines take turns at the `models`. Those `beside` them are added as they are."""
        self.engines = [engine._replace(name=f"gpu{n}", models=[models[n % len(models)]]) for n in range(count)]
        self.engines += beside
        self.world = World(Scenario(self.engines, (), agents=clients, heartbeat=1), Settings(), observer=Witness)
        self.lives = self.world.run(longest=math.inf)
        self.mean_seconds = mean(life.ended - life.arrived for life in self.lives)
        self.history = [self._entry(life, streams, reports_cache) for life in reversed(self.lives)]

    def _entry(self, life, streams, reports_cache):
        request, witness, timeline, moment = life.request, self.world.checks, [], life.arrived
        for backend, start, end in witness.attempts[life.id]:
            timeline.append([backend, round(start - moment, 3), round((end or life.ended) - start, 3), "ok", 200, {}])
            moment = end
        account, size = request.client.principal.account, len(request.blocks) * BLOCK_TOKENS * BYTES_PER_TOKEN
        most_running = [next((limit.amount for limit in request.client.limits), None), None]
        sizes = request.prompt_tokens, size, request.opening_tokens * BYTES_PER_TOKEN
        overlap = witness.overlaps.get(life.id, ("", 0))
        traits = Traits(account, 1, most_running, "site", *sizes, *overlap, request.is_pausable, request.calls_tool)
        waits = life.waits if life.started else {"slot": life.ended - life.arrived}
        return history.Request(**dict.fromkeys(history.Request._fields))._replace(
            id=life.id,
            time=round(NOON + life.arrived - self.world.began, 3),
            model=request.model,
            priority=0,
            batch="batch" if request.is_batch else None,
            outcome="ok" if life.ending == "whole" else "cancelled",
            seconds=round(life.ended - life.arrived, 3),
            waited_seconds=sum(waits.values()),
            waits=waits,
            first_token_seconds=round(life.first_token - life.arrived, 3) if streams and life.first_token else None,
            prompt_tokens=request.prompt_tokens,
            cached_tokens=life.cached * reports_cache,
            generated_tokens=life.generated,
            timeline=timeline,
            traits=list(traits),
        )

    def plan(self, **question):
        states = (engine.as_backend() for engine in self.world.engines.values())
        backends = [replace(state, name=state.id) for state in states]
        return make_plan(read_records(self.history), backends, Settings(), Question(**question))


def agents(count, seconds):
    def agent(number):
        chance, new = Random(number), itertools.count(10**6 * (number + 1))
        while True:
            blocks = [*range(10), *itertools.islice(new, chance.choice([40, 80, 140]))]
            for _ in range(chance.randint(10, 40)):
                blocks = [*blocks, *itertools.islice(new, chance.randint(1, 4))]
                sizes = {"prompt_tokens": len(blocks) * BLOCK_TOKENS, "opening_tokens": 10 * BLOCK_TOKENS}
                more = {"blocks": blocks, "calls_tool": True, "is_pausable": False, "until": seconds}
                client = Client.named(f"person {number}")
                yield Request(chance.expovariate(0.3), client, tokens=chance.randint(50, 400), **sizes, **more)

    return [agent(number) for number in range(count)]


def chats(per_second, seconds, client=None):
    """Conversations that begin at random. Each is somebody else's, unless all have one `client`."""
    chance, new, conversations, at = Random(1), itertools.count(), [], 0
    while (at := at + chance.expovariate(per_second)) < seconds:
        person, blocks, turns = client or Client.named(f"person {at}"), [], []
        for turn in range(chance.randint(1, 3)):
            blocks = [*blocks, *itertools.islice(new, chance.randint(1, 4))]
            gap, tokens = chance.uniform(5, 30) if turn else at, chance.randint(30, 500)
            turns.append(Request(gap, person, "m", len(blocks) * BLOCK_TOKENS, tokens, blocks=blocks))
        conversations.append(iter(turns))
    return conversations


def script(workers, seconds, client=None):
    """It sends its next request as soon as it has a reply. No two prompts are alike."""

    def worker(chance):
        while True:
            sizes = chance.randint(50, 200), chance.randint(50, 300)
            yield Request(0.002, client or Client.named("script"), "m", *sizes, until=seconds)

    return [worker(Random(number)) for number in range(workers)]
