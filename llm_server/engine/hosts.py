"""Where an AsyncEngine's core runs. The default is a thread of the same process."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

from llm_server.engine.core import Engine
from llm_server.engine.jobs import Output
from llm_server.engine.model_card import ModelCard
from llm_server.engine.options import EngineOptions
from llm_server.engine.sampling import Sampling


class NewRequest(NamedTuple):
    tokens: list[int]
    sampling: Sampling | None
    request_id: str


class Host(Protocol):
    card: ModelCard

    async def advance(self, added: Sequence[NewRequest], aborted: Sequence[str]) -> list[Output]:
        """Apply the changes and run one step. If this raises, the core is lost."""

    async def watch(self) -> None:
        """Never return; raise if the core is lost, even while idle."""

    def close(self) -> None: ...


def advance(engine: Engine, added: Sequence[NewRequest], aborted: Sequence[str]) -> list[Output]:
    for request in added:
        engine.add_request(*request)
    for request_id in aborted:
        engine.abort(request_id)
    return engine.step()


class ThreadHost:
    def __init__(self, options: EngineOptions) -> None:
        self._engine = Engine(options)
        self._thread = ThreadPoolExecutor(1, "engine")
        self.card = self._engine.card

    async def advance(self, added: Sequence[NewRequest], aborted: Sequence[str]) -> list[Output]:
        return await asyncio.wrap_future(self._thread.submit(advance, self._engine, added, aborted))

    async def watch(self) -> None:
        await asyncio.Event().wait()

    def close(self) -> None:
        self._thread.shutdown()
