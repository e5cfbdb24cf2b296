"""The scenario that a seed stands for."""

from random import Random
from typing import get_args

from llm_server.scheduler.backends import Cache
from llm_server.scheduler.limits import QUEUE, Limit
from llm_server.simulator.batcher import BLOCK_TOKENS, Costs
from llm_server.simulator.scenario import Client, EngineModel, Fault, FaultKind, Request, Scenario


def random_scenario(seed: int) -> Scenario:
    """A small cluster under a burst of every kind of request, with a few overlapping faults."""
    chance = Random(seed)
    engines = [EngineModel("a", slots=chance.randint(1, 3), reserved=chance.choice([0, 0, 1]))]
    engines[0] = engines[0]._replace(slots=engines[0].slots + engines[0].reserved)
    engines += chance.sample([EngineModel("b", ("m", "n")), EngineModel("api", slots=1, overflow_after=0.5)], 1)
    if has_caches := chance.random() < 0.4:
        cache = Cache(8000, is_strict=chance.random() < 0.5)
        for index in chance.choice([[0], [0, 1], [0, 1]]):
            engines[index] = engines[index]._replace(stated_cache=cache, costs=Costs(step=0.005, read_token=2e-5))
    if chance.random() < 0.2:
        engines += [EngineModel(name, (name,), device="gpu", load_seconds=0.3) for name in "xy"]
    models = [*"mmm", *(model for engine in engines for model in engine.models)]
    full = Limit("queue", QUEUE, "waiting", "", chance.choice([5, 100]))
    quota = Limit("quota", "class", "tokens", "today", chance.choice([1500, 8000]))
    budget = Limit("budget", "class", "cost", "today", chance.choice([800, 10**5]), models="m")
    rate = Limit("rate", "eve", "token_rate", "minute", 300 if chance.random() < 0.08 else 10**5)
    clients = [
        Client.named("ann"),
        Client.named("eve").limited(rate),
        Client.named("bob", weight=3).limited(Limit("running", "bob", "running", "", 1)),
        *(Client.named(name, group="class").limited(quota, budget) for name in ("cy", "di")),
        *(Client.named("portal", user=user).limited(Limit("own", "portal", "waiting", "", 3)) for user in "uv"),
    ]
    requests = [
        Request(
            at=0.3 + chance.random() * 1.2,
            client=chance.choice(clients).limited(full),
            model=chance.choice(models),
            tokens=chance.choice([5, 40, 120]),
            priority=chance.choice([0, 0, 0, 0, 1, -1]),
            is_batch=chance.random() < 0.1,
            is_pausable=chance.random() < 0.7,
            calls_tool=chance.random() < 0.5,
            leaves_after=chance.random() if chance.random() < 0.1 else None,
        )
        for _ in range(chance.randint(8, 20))
    ]
    for index, request in enumerate(requests):
        is_slow = rate.amount < 1000 and rate in request.limits  # a long prompt would take it minutes to repay
        if conversation := 0 if is_slow else chance.choice([0, 0, 1, 2, 3]):
            blocks = range(100 * conversation, 100 * conversation + (chance.randint(9, 20) if has_caches else 4))
            requests[index] = request._replace(blocks=blocks, prompt_tokens=len(blocks) * BLOCK_TOKENS)
    targets = ["leader", "leader", "daemon0", "daemon1", "front0", "front1"]
    faults = []
    for kind in chance.choices(get_args(FaultKind), k=chance.randint(0, 3)):
        target = chance.choice(engines[:2]).name if kind == "engine_down" else chance.choice(targets)
        faults.append(Fault(0.2 + chance.random() * 1.5, kind, target, chance.choice([0.2, 1.6, 3])))
    return Scenario(engines, requests, faults, seed, fronts=2, daemons=2, lease=2.5)
