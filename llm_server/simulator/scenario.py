"""What a run consists of: engines, clients' requests and faults. Times are seconds from its start."""

import math
from collections.abc import Iterator, Sequence
from random import Random
from typing import Literal, NamedTuple, get_args

from llm_server.protocol.principal import Principal
from llm_server.queue.leader import HEARTBEAT_SECONDS
from llm_server.scheduler.backends import Cache
from llm_server.scheduler.limits import QUEUE, Limit, Meter
from llm_server.simulator.batcher import BLOCK_TOKENS, NOTHING, TOKENS_PER_STEP, Batcher, Costs, Known

OUTPUT_PRICE = 4  # where a prompt's token costs 1
FaultKind = Literal["kill", "freeze", "disconnect", "delay", "repeat", "lose_data", "engine_down"]


class EngineModel(NamedTuple):
    name: str
    models: Sequence[str] = ("m",)
    slots: int = 2
    reserved: int = 0
    costs: Costs = Costs(step=0.005, read_token=1e-4)
    cache_tokens: int = 10**9
    offloaded_tokens: int = 0
    stated_cache: Cache | None = None  # what it says of those two, which need not be true
    overflow_after: float | None = None
    device: str = ""  # with one, the first daemon starts it on demand
    load_seconds: float = 0
    block_tokens: int = BLOCK_TOKENS
    tokens_per_step: int = TOKENS_PER_STEP
    reuses_prefixes: bool = True
    latency: float = 0  # that each request takes beside its steps

    def batcher(self) -> Batcher:
        return Batcher(self.costs, self.cache_tokens, self.offloaded_tokens, self.block_tokens, self.tokens_per_step)


class Client(NamedTuple):
    principal: Principal
    weight: float = 1
    limits: Sequence[Limit] = ()

    @classmethod
    def named(cls, account: str, group: str = "", user: str = "", weight: float = 1) -> "Client":
        return cls(Principal(group or account, account, user, f"{account}/{user}"), weight)

    def limited(self, *limits: Limit) -> "Client":
        return self._replace(limits=(*self.limits, *limits))


class Request(NamedTuple):
    at: float
    client: Client
    model: str = "m"
    prompt_tokens: int = 100
    tokens: int = 40
    priority: int = 0
    is_batch: bool = False
    is_pausable: bool = True
    blocks: Sequence[int] = ()  # of its prompt. Equal ones stand for equal text, with all that comes before it
    opening_tokens: int = 0  # of its tools and system messages
    calls_tool: bool = False
    leaves_after: float | None = None

    @property
    def limits(self) -> list[Limit]:
        """Those of its client's that hold for it."""
        for_model = (limit for limit in self.client.limits if limit.models in ("", self.model))
        return [limit for limit in for_model if not self.is_batch or limit.meter in ("tokens", "cost")]

    def metered(self, generated: int) -> dict[Meter, float]:
        tokens = self.prompt_tokens + generated
        return {"tokens": tokens, "token_rate": tokens, "cost": self.prompt_tokens + OUTPUT_PRICE * generated}

    block_tokens: int = BLOCK_TOKENS
    known: Known = NOTHING
    delay: float = 0  # before it reaches the queue
    patience: float | None = None  # it leaves if it has had no slot by then
    until: float = math.inf  # its agent stops work, rather than send it later


class Fault(NamedTuple):
    at: float
    kind: FaultKind
    target: str  # "leader", "daemon0", "front1" and so on, or an engine
    seconds: float = 0


class Scenario(NamedTuple):
    engines: Sequence[EngineModel]
    requests: Sequence[Request]
    faults: Sequence[Fault] = ()
    seed: int = 0  # for the network's delays
    fronts: int = 1
    daemons: int = 1
    lease: float = 10
    agents: Sequence[Iterator[Request]] = ()  # each sends a request `at` seconds after its last has ended
    heartbeat: float = HEARTBEAT_SECONDS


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
