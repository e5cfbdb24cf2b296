"""Runs the core as a Ray actor."""

import logging
import os
import threading
from collections.abc import Sequence
from typing import Any

from llm_server.engine.core import Engine
from llm_server.engine.errors import EngineError, missing_extra
from llm_server.engine.hosts import NewRequest, advance
from llm_server.engine.jobs import Output
from llm_server.engine.model_card import ModelCard
from llm_server.engine.options import EngineOptions

log = logging.getLogger(__name__)


class EngineActor:
    def load(self, options: EngineOptions) -> ModelCard | EngineError:
        """The error is returned, because Ray would wrap a raised one in a traceback."""
        try:
            self._engine = Engine(options)
        except EngineError as error:
            return error
        return self._engine.card

    def advance(self, added: Sequence[NewRequest], aborted: Sequence[str]) -> list[Output]:
        return advance(self._engine, added, aborted)

    def live(self) -> None:
        """Never returns, so the call fails at the moment the actor dies."""
        threading.Event().wait()


class RayHost:
    def __init__(self, options: EngineOptions, address: str) -> None:
        self._ray = _import_ray(address)
        self._owns_connection = not self._ray.is_initialized()
        if self._owns_connection:
            _connect(self._ray, address)
        gpus = int(options.runner != "numpy" and self._ray.cluster_resources().get("GPU", 0) >= 1)
        log.info("Starting a Ray actor, as soon as the cluster has a free %s", "GPU" if gpus else "CPU")
        self._actor = self._ray.remote(num_cpus=1, num_gpus=gpus, max_concurrency=2)(EngineActor).remote()
        try:
            self.card = self._load(options)
        except BaseException:
            self.close()
            raise

    def _load(self, options: EngineOptions) -> ModelCard:
        try:
            result: ModelCard | EngineError = self._ray.get(self._actor.load.remote(options))
        except self._ray.exceptions.RayError as error:
            raise EngineError(f"The Ray actor did not start. Is llm-server installed on every node? {error}") from error
        if isinstance(result, EngineError):
            raise result
        return result

    async def advance(self, added: Sequence[NewRequest], aborted: Sequence[str]) -> list[Output]:
        outputs: list[Output] = await self._actor.advance.remote(added, aborted)
        return outputs

    async def watch(self) -> None:
        await self._actor.live.remote()

    def close(self) -> None:
        self._ray.kill(self._actor)
        if self._owns_connection:
            self._ray.shutdown()


def _import_ray(address: str) -> Any:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == "local":
        # Despite its name, this keeps Ray's ports on loopback on Linux too. Ray reads it at import.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        # Ray would otherwise hold the actor to one core.
        os.environ.setdefault("OMP_NUM_THREADS", str(os.cpu_count() or 1))
    try:
        import ray
    except ImportError as error:
        raise missing_extra("Running on Ray", "ray") from error
    return ray


def _connect(ray: Any, address: str) -> None:
    # Only token ids and text pass through the object store, so its default third of the memory would be wasted.
    private = {"include_dashboard": False, "object_store_memory": 128 * 2**20} if address == "local" else {}
    try:
        ray.init(address, logging_level=logging.WARNING, **private)
    except (OSError, ValueError, RuntimeError) as error:
        raise EngineError(f"Could not connect to Ray at {address}: {error}") from error
