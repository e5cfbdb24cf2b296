"""What an engine is started with."""

from dataclasses import dataclass
from typing import Literal

from llm_server.engine.errors import EngineError
from llm_server.engine.runners.interface import CACHE_BLOCK


@dataclass(frozen=True)
class EngineOptions:
    model: str
    """A Hugging Face name, or a folder."""
    runner: Literal["auto", "numpy", "transformers"] = "auto"
    slots: int = 8
    """How many requests run at once."""
    token_budget: int = 16384
    """How many tokens the KV cache holds, over all running requests."""

    def __post_init__(self) -> None:
        if self.runner not in ("auto", "numpy", "transformers"):
            raise EngineError(f"The runner must be auto, numpy or transformers, not {self.runner!r}.")
        if self.slots < 1:
            raise EngineError("The number of slots must be at least 1.")
        if self.token_budget < CACHE_BLOCK:
            raise EngineError(f"The token budget must be at least {CACHE_BLOCK}.")
