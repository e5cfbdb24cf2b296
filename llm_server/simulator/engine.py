"""A modelled engine as its daemon sees it: a batcher on the simulator's clock, and what it says of itself."""

import math
from collections.abc import Callable
from typing import NamedTuple

from llm_server.protocol.usage import Usage
from llm_server.scheduler.backends import BackendState, CacheCounts, LoadState
from llm_server.scheduler.events import Resident, ResidentState
from llm_server.simulator.batcher import Prompt
from llm_server.simulator.clock import Clock
from llm_server.simulator.front import Life
from llm_server.simulator.scenario import EngineModel


class Generation(NamedTuple):
    job: str
    life: Life
    engine: "Engine"
    daemon: str  # the name under which it was sent
    started: float
    prompt: Prompt
    on_end: Callable[[], object]

    def usage(self) -> Usage:
        """So far. As vLLM on its defaults, it does not say what was cached."""
        self.engine.advance()
        return Usage(self.prompt.tokens, self.prompt.written)


class Engine:
    def __init__(self, model: EngineModel, clock: Clock) -> None:
        self.model = model
        self.is_up = True
        self.state: ResidentState = "stopped" if model.device else "ready"
        self.since = 0.0
        self.open: dict[str, Generation] = {}
        self.batcher = model.batcher()
        self._clock = clock
        self._wake_at = math.inf

    def generate(self, job: str, life: Life, daemon: str, on_end: Callable[[], object]) -> Generation:
        request, now = life.request, self._clock.now
        blocks = request.blocks if self.model.reuses_prefixes else ()
        prompt = Prompt(blocks, request.prompt_tokens + life.generated, request.tokens - life.generated, request.known)
        self.advance()
        self.batcher.add(prompt, now)
        self.open[job] = Generation(job, life, self, daemon, now, prompt, on_end)
        self.advance()
        return self.open[job]

    def hang_up(self, job: str) -> None:
        self.advance()
        self.batcher.remove(self.open.pop(job).prompt, self._clock.now)
        self.advance()

    def advance(self) -> None:
        if ended := self.batcher.advance(self._clock.now):
            for generation in self.open.values():
                if generation.prompt in ended:
                    generation.on_end()
        if self._wake_at <= self._clock.now or self.batcher.next_change < self._wake_at:
            self._wake_at = self.batcher.next_change
            if self._wake_at < math.inf:
                self._clock.at(self._wake_at, self.advance)

    def as_backend(self) -> BackendState:
        model = self.model
        return BackendState(
            model.name,
            up=self.is_up,
            slots=model.slots,
            reserved=model.reserved,
            contexts=dict.fromkeys(model.models, 0),
            continues=frozenset({"chat"}),
            devices=[model.device] if model.device else (),
            overflow=model.overflow_after,
            loads=(LoadState(None, self.state),) if model.device else (),
            seconds_per_request=40 * model.costs.step,
            cache=model.stated_cache,
            cache_counts=CacheCounts(self.batcher.asked, self.batcher.found),
        )

    def as_resident(self) -> Resident:
        model = self.model
        return Resident(
            model.name, model.name, model.models, [model.device], self.state, self.since, model.load_seconds
        )
