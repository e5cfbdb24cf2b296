"""What a run consists of: engines, clients' requests and faults. Times are seconds from its start."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from llm_server.protocol.principal import Principal
from llm_server.queue.leader import HEARTBEAT_SECONDS
from llm_server.scheduler.backends import Cache
from llm_server.scheduler.limits import Limit, Meter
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
    block_tokens: int = BLOCK_TOKENS
    known: Known = NOTHING
    delay: float = 0  # before it reaches the queue
    patience: float | None = None  # it leaves if it has had no slot by then
    until: float = math.inf  # its agent stops work, rather than send it later

    @property
    def limits(self) -> list[Limit]:
        """Those of its client's that hold for it."""
        for_model = (limit for limit in self.client.limits if limit.models in ("", self.model))
        return [limit for limit in for_model if not self.is_batch or limit.meter in ("tokens", "cost")]

    def metered(self, generated: int) -> dict[Meter, float]:
        tokens = self.prompt_tokens + generated
        return {"tokens": tokens, "token_rate": tokens, "cost": self.prompt_tokens + OUTPUT_PRICE * generated}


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
