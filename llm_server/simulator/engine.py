"""A modelled engine: it reads a prompt that it has not cached, and then writes tokens at a steady pace."""

from typing import NamedTuple

from llm_server.scheduler.backends import BackendState, LoadState
from llm_server.scheduler.events import Resident, ResidentState
from llm_server.simulator.front import Life
from llm_server.simulator.scenario import EngineModel


class Generation(NamedTuple):
    job: str
    life: Life
    engine: "Engine"
    daemon: str  # the name under which it was sent
    first_token: float
    tokens_before: int

    @property
    def end(self) -> float:
        return self.first_token + (self.life.request.tokens - self.tokens_before) / self.engine.model.tokens_per_second

    def tokens(self, now: float) -> int:
        """Of the whole reply."""
        written = int(max(0, now - self.first_token) * self.engine.model.tokens_per_second + 1e-6)
        return min(self.tokens_before + written, self.life.request.tokens)


class Engine:
    def __init__(self, model: EngineModel) -> None:
        self.model = model
        self.is_up = True
        self.state: ResidentState = "stopped" if model.device else "ready"
        self.since = 0.0
        self.open: dict[str, Generation] = {}
        self._cached: set[str] = set()  # conversations and requests

    def generate(self, job: str, life: Life, daemon: str, now: float) -> Generation:
        prompt = life.request.conversation or life.id
        reading = 0 if prompt in self._cached else life.request.prompt_tokens / self.model.prompt_tokens_per_second
        self._cached.add(prompt)
        self.open[job] = Generation(job, life, self, daemon, now + reading, life.generated)
        return self.open[job]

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
            seconds_per_request=40 / model.tokens_per_second,
        )

    def as_resident(self) -> Resident:
        model = self.model
        return Resident(
            model.name, model.name, model.models, [model.device], self.state, self.since, model.load_seconds
        )
