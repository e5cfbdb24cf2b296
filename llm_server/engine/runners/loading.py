"""Chooses and loads the runner for a model."""

from importlib.util import find_spec
from pathlib import Path

from llm_server.engine.errors import EngineError, missing_extra
from llm_server.engine.model_files import read_json
from llm_server.engine.runners.interface import Runner
from llm_server.engine.runners.llama_weights import unsupported_feature
from llm_server.engine.runners.numpy_runner import NumpyRunner
from llm_server.engine.runners.stages import WHOLE, Stage


def load_runner(folder: Path, choice: str, stage: Stage = WHOLE) -> Runner:
    """`auto` takes numpy for a model that it can run, unless transformers is installed and has a GPU."""
    unsupported = unsupported_feature(read_json(folder / "config.json"))
    if choice == "numpy" and unsupported:
        raise EngineError(f"The numpy runner lacks {unsupported}. Use the transformers runner.")
    installed = all(map(find_spec, ("torch", "transformers")))
    if choice == "numpy" or (choice == "auto" and not unsupported and not (installed and _has_gpu())):
        return NumpyRunner(folder, stage)
    if not installed:
        raise missing_extra(f"A model with {unsupported}" if unsupported else "This runner", "transformers")
    from llm_server.engine.runners.transformers_runner import load_transformers_runner

    return load_transformers_runner(folder, stage)


def _has_gpu() -> bool:
    import torch

    return bool(torch.accelerator.is_available())
