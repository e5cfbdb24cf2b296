"""Reduces a text's hidden states to one embedding, in the way that the model was trained for."""

from pathlib import Path
from typing import Literal

import numpy as np

from llm_server.engine.errors import EngineError
from llm_server.engine.model_files import read_json
from llm_server.engine.runners.interface import Floats

Pooling = Literal["mean", "cls", "lasttoken"]


def read_pooling(folder: Path) -> Pooling:
    """What the model's sentence-transformers files ask for; the mean where it has none."""
    stages = {module["type"].rpartition(".")[2] for module in read_json(folder / "modules.json", list)}
    if unknown := stages - {"Transformer", "Pooling", "Normalize"}:
        raise EngineError(f"This embedding model has a {min(unknown)} stage, which the engine lacks. Pick another.")
    config = read_json(folder / "1_Pooling/config.json")
    flags = [key for key, value in config.items() if key.startswith("pooling_mode_") and value]
    match flags or config.get("pooling_mode", "mean"):
        case "mean" | ["pooling_mode_mean_tokens"]:
            return "mean"
        case "cls" | ["pooling_mode_cls_token"]:
            return "cls"
        case "lasttoken" | ["pooling_mode_lasttoken"]:
            return "lasttoken"
        case other:
            raise EngineError(f"This embedding model pools by {other}; the engine has mean, cls and lasttoken.")


def pool(pooling: Pooling, so_far: Floats | None, hidden: Floats) -> Floats:
    """Add one piece's hidden states. A sum stands in for the mean, since the result is normalised."""
    result: Floats
    if pooling == "mean":
        result = hidden.sum(axis=0) if so_far is None else so_far + hidden.sum(axis=0)
    elif pooling == "cls":
        result = hidden[0] if so_far is None else so_far
    else:
        result = hidden[-1]
    return result


def normalise(vector: Floats) -> list[float]:
    if not np.isfinite(vector).all():
        raise EngineError("The model's hidden states are not finite numbers.")
    values: list[float] = (vector / (np.linalg.norm(vector) or 1)).tolist()
    return values
