"""A split model whose stages all run in this process."""

from pathlib import Path

from llm_server.engine import Engine, EngineOptions
from llm_server.engine.runners.loading import load_runner
from llm_server.engine.runners.pipeline import PipelineRunner, StageWorker
from llm_server.engine.runners.stages import Stage


def split_engine(folder, runner, count, **options):
    """The engine, and the worker of each stage."""
    others = [StageWorker(load_runner(Path(folder), runner, Stage(number, count))) for number in range(1, count)]

    def run_others(step, hidden):
        for worker in others:
            hidden = worker.forward(step, hidden)
        return hidden

    def load(found, choice):
        return PipelineRunner(load_runner(found, choice, Stage(0, count)), count, run_others)

    engine = Engine(EngineOptions(folder, runner, **options), load)
    return engine, [engine.runner.first, *others]
