"""Runs the core as a Ray actor. Where the model is split, the core has its first stage, and further actors the rest."""

import asyncio
import logging
import math
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llm_server.engine.core import Engine
from llm_server.engine.errors import EngineError, missing_extra
from llm_server.engine.hosts import NewRequest, advance
from llm_server.engine.jobs import Output
from llm_server.engine.model_card import ModelCard
from llm_server.engine.model_files import find_model
from llm_server.engine.options import EngineOptions
from llm_server.engine.runners.interface import Runner
from llm_server.engine.runners.loading import load_runner
from llm_server.engine.runners.pipeline import PipelineRunner, Results, StageWorker, Step
from llm_server.engine.runners.stages import Stage

log = logging.getLogger(__name__)


class _Actor:
    def live(self) -> None:
        """Never returns, so the call fails at the moment the actor dies."""
        threading.Event().wait()


class StageActor(_Actor):
    def load(self, options: EngineOptions, stage: Stage) -> EngineError | None:
        try:
            self._worker = StageWorker(load_runner(find_model(options.model), options.runner, stage))
        except EngineError as error:
            return error
        return None

    def forward(self, step: Step, arriving: Results) -> Results:
        return self._worker.forward(step, arriving)


class EngineActor(_Actor):
    def load(self, options: EngineOptions, later_stages: Sequence[Any]) -> ModelCard | EngineError:
        """The error is returned, because Ray would wrap a raised one in a traceback."""
        self._later_stages = later_stages
        try:
            self._engine = Engine(options, self._load_pipeline if later_stages else load_runner)
        except EngineError as error:
            return error
        return self._engine.card

    def _load_pipeline(self, folder: Path, choice: str) -> Runner:
        count = 1 + len(self._later_stages)
        return PipelineRunner(load_runner(folder, choice, Stage(0, count)), count, self._run_later_stages)

    def _run_later_stages(self, step: Step, hidden: Results) -> Results:
        """Ray hands each stage's result straight to the next, so only the last one's comes back here."""
        import ray

        result: Any = hidden
        for actor in self._later_stages:
            result = actor.forward.remote(step, result)
        results: Results = ray.get(result)
        return results

    def advance(self, added: Sequence[NewRequest], aborted: Sequence[str]) -> list[Output]:
        outputs = advance(self._engine, added, aborted)
        if isinstance(self._engine.runner, PipelineRunner) and not self._engine.queue_length:
            self._engine.runner.release_caches()
        return outputs


class RayHost:
    def __init__(self, options: EngineOptions, address: str, workers: int) -> None:
        self._ray = _import_ray(address)
        self._owns_connection = not self._ray.is_initialized()
        if self._owns_connection:
            _connect(self._ray, address, workers)
        gpus = self._ray.cluster_resources().get("GPU", 0) if options.runner != "numpy" else 0
        # A private Ray cannot grow, so actors share its GPUs rather than wait for more.
        share = min(1, 1 / math.ceil(workers / gpus)) if address == "local" and gpus >= 1 else int(gpus >= 1)
        log.info(
            "Starting %d Ray actor(s), as soon as the cluster has a free %s for each",
            workers,
            "GPU" if share else "CPU",
        )
        as_actor = self._ray.remote(num_cpus=1, num_gpus=share, max_concurrency=2)
        self._actors = [as_actor(StageActor if number else EngineActor).remote() for number in range(workers)]
        try:
            self.card = self._load(options)
        except BaseException:
            self.close()
            raise

    def _load(self, options: EngineOptions) -> ModelCard:
        core, *others = self._actors
        loads = [actor.load.remote(options, Stage(number, len(self._actors))) for number, actor in enumerate(others, 1)]
        try:
            results = self._ray.get([core.load.remote(options, others), *loads])
        except self._ray.exceptions.RayError as error:
            raise EngineError(f"A Ray actor did not start. Is llm-server installed on every node? {error}") from error
        if failure := next((result for result in results if isinstance(result, EngineError)), None):
            raise failure
        card: ModelCard = results[0]
        return card

    async def advance(self, added: Sequence[NewRequest], aborted: Sequence[str]) -> list[Output]:
        outputs: list[Output] = await self._actors[0].advance.remote(added, aborted)
        return outputs

    async def watch(self) -> None:
        await asyncio.gather(*(actor.live.remote() for actor in self._actors))

    def close(self) -> None:
        for actor in self._actors:
            self._ray.kill(actor)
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


def _connect(ray: Any, address: str, workers: int) -> None:
    private: dict[str, Any] = {}
    if address == "local":
        # Only one step's tokens and hidden states pass through the object store, so its default size would be wasted.
        private = {"include_dashboard": False, "object_store_memory": (128 if workers == 1 else 512) * 2**20}
        private["num_cpus"] = max(workers, os.cpu_count() or 1)  # stages take turns, so they can share cores
    try:
        ray.init(address, logging_level=logging.WARNING, **private)
    except (OSError, ValueError, RuntimeError) as error:
        raise EngineError(f"Could not connect to Ray at {address}: {error}") from error
