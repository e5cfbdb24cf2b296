"""The engine for asyncio programs."""

import asyncio
import itertools
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Self

from llm_server.engine.errors import EngineError, EngineStopped, InvalidRequest
from llm_server.engine.hosts import Host, NewRequest, ThreadHost
from llm_server.engine.jobs import Output
from llm_server.engine.model_card import Prompt
from llm_server.engine.options import EngineOptions
from llm_server.engine.ray_host import RayHost
from llm_server.engine.sampling import Sampling

log = logging.getLogger(__name__)


@dataclass
class _Consumer:
    request_id: str
    latest: Output
    outputs: asyncio.Queue[Output | EngineError] = field(default_factory=asyncio.Queue)


class AsyncEngine:
    """Making one loads the model, which blocks. It then serves requests inside `async with`.

    `ray_address` runs the core as a Ray actor: "local" starts a private Ray, and any other address joins a cluster.
    `ray_workers` splits the model's layers over that many actors, on a private Ray unless an address is given.
    """

    def __init__(self, options: EngineOptions, ray_address: str | None = None, ray_workers: int = 1) -> None:
        if ray_workers < 1:
            raise EngineError("The number of Ray workers must be at least 1.")
        uses_ray = ray_address or ray_workers > 1
        self._host: Host = RayHost(options, ray_address or "local", ray_workers) if uses_ray else ThreadHost(options)
        self.options = options
        self.card = self._host.card
        # The core knows a request by an id of our own, so a late output never reaches a newer one of the same name.
        self._counter = itertools.count()
        self._core_ids: dict[str, str] = {}
        self._consumers: dict[str, _Consumer] = {}
        self._added: dict[str, NewRequest] = {}
        self._aborted: list[str] = []
        self._changed = asyncio.Event()
        self._stopped = asyncio.Event()
        self._stop_reason: str | None = "The engine is not running. Use it inside `async with`."

    async def __aenter__(self) -> Self:
        if self._stop_reason is None or self._stopped.is_set():
            raise EngineError("An AsyncEngine runs once. Make a new one.")
        self._stop_reason = None
        self._tasks = [asyncio.create_task(self._step_while_busy()), asyncio.create_task(self._host.watch())]
        for task in self._tasks:
            task.add_done_callback(self._notice_loss)
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._stop("The engine is shutting down.")
        await asyncio.wait(self._tasks)
        await asyncio.to_thread(self._host.close)

    @property
    def queue_length(self) -> int:
        """Requests that are running or waiting."""
        return len(self._consumers)

    def generate(
        self, prompt: Prompt, sampling: Sampling, request_id: str | None = None
    ) -> AsyncGenerator[Output, None]:
        """Yield an output for each token; the last has a finish reason. Cancelling or closing aborts the request."""
        return self._outputs(prompt, sampling, request_id)

    async def embed(self, prompt: Prompt) -> list[float]:
        """The text's embedding, of length 1."""
        async with aclosing(self._outputs(prompt, None, None)) as outputs:
            return (await anext(outputs)).embedding or []

    async def abort(self, request_id: str) -> None:
        """End a request with the finish reason "abort". An unknown or finished id is ignored."""
        if core_id := self._core_ids.get(request_id):
            consumer = self._consumers[core_id]
            consumer.outputs.put_nowait(replace(consumer.latest, text="", token_ids=(), finish_reason="abort"))
            self._withdraw(core_id)

    def check_running(self) -> None:
        if self._stop_reason:
            raise EngineStopped(self._stop_reason)

    async def wait_until_stopped(self) -> None:
        await self._stopped.wait()

    async def _outputs(
        self, prompt: Prompt, sampling: Sampling | None, request_id: str | None
    ) -> AsyncGenerator[Output, None]:
        core_id, consumer = self._enrol(request_id)
        try:
            # Tokenizing a long text takes a while. The request can be aborted meanwhile.
            tokens = await asyncio.to_thread(self.card.accept, prompt, sampling)
            if core_id in self._consumers:
                consumer.latest = replace(consumer.latest, prompt_tokens=len(tokens))
                self._added[core_id] = NewRequest(tokens, sampling, core_id)
                self._changed.set()
            while True:
                output = await consumer.outputs.get()
                if isinstance(output, EngineError):
                    raise output
                yield output
                if output.finish_reason:
                    return
        finally:
            self._withdraw(core_id)

    def _enrol(self, request_id: str | None) -> tuple[str, _Consumer]:
        self.check_running()
        core_id = f"request-{id(self):x}-{next(self._counter)}"
        request_id = core_id if request_id is None else request_id
        if request_id in self._core_ids:
            raise InvalidRequest("A request with this id is still running. Give each its own id.", "request_id")
        self._core_ids[request_id] = core_id
        self._consumers[core_id] = _Consumer(request_id, Output(request_id))
        return core_id, self._consumers[core_id]

    def _forget(self, core_id: str) -> None:
        del self._core_ids[self._consumers.pop(core_id).request_id]

    def _withdraw(self, core_id: str) -> None:
        if core_id in self._consumers:
            self._forget(core_id)
            if not self._added.pop(core_id, None):
                self._aborted.append(core_id)
                self._changed.set()

    async def _step_while_busy(self) -> None:
        in_core: set[str] = set()
        while True:
            if not in_core:
                await self._changed.wait()
            self._changed.clear()
            added, aborted, self._added, self._aborted = self._added, self._aborted, {}, []
            in_core.update(added)
            in_core.difference_update(aborted)
            for output in await self._host.advance(list(added.values()), aborted):
                if output.finish_reason:
                    in_core.discard(output.request_id)
                self._deliver(output.request_id, output)

    def _deliver(self, core_id: str, output: Output) -> None:
        if consumer := self._consumers.get(core_id):
            consumer.latest = replace(output, request_id=consumer.request_id)
            consumer.outputs.put_nowait(EngineError(output.error) if output.error else consumer.latest)
            if output.finish_reason:
                self._forget(core_id)

    def _notice_loss(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) and not self._stop_reason:
            log.error("The engine's core is lost", exc_info=error)
            self._stop(f"The engine's core was lost ({type(error).__name__}). Start the engine again.")

    def _stop(self, reason: str) -> None:
        self._stop_reason = self._stop_reason or reason
        self._stopped.set()
        for task in self._tasks:
            task.cancel()
        for core_id, consumer in list(self._consumers.items()):
            consumer.outputs.put_nowait(EngineStopped(reason))
            self._forget(core_id)
