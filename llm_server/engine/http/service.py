"""The engine as both protocols' routes see it."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from llm_server.engine.async_engine import AsyncEngine
from llm_server.engine.errors import EngineError
from llm_server.engine.jobs import Output
from llm_server.engine.model_card import Prompt
from llm_server.engine.sampling import Sampling


@dataclass(frozen=True)
class Service:
    engine: AsyncEngine
    model_names: Sequence[str]
    started: int = field(default_factory=lambda: int(time.time()))

    async def accept(self, prompt: Prompt, sampling: Sampling) -> list[int]:
        """Check a request while its status code can still be chosen."""
        self.engine.check_running()
        return await asyncio.to_thread(self.engine.card.accept, prompt, sampling)

    async def generate_whole(self, tokens: list[int], sampling: Sampling) -> Output:
        async with aclosing(self.engine.generate(tokens, sampling)) as stream:
            outputs = [output async for output in stream]
        return replace(outputs[-1], text="".join(output.text for output in outputs))

    async def embed(self, inputs: Sequence[Prompt]) -> tuple[list[list[float]], int]:
        """The vectors, and the number of tokens read."""
        texts = await asyncio.to_thread(lambda: [self.engine.card.accept(text, None) for text in inputs])
        vectors: list[list[float]] = []
        # A batch at a time, so that other callers are served in between.
        for first in range(0, len(texts), self.engine.options.slots):
            try:
                async with asyncio.TaskGroup() as group:
                    batch = texts[first : first + self.engine.options.slots]
                    tasks = [group.create_task(self.engine.embed(text)) for text in batch]
            except* EngineError as failures:
                raise failures.exceptions[0] from None
            vectors += (task.result() for task in tasks)
        return vectors, sum(map(len, texts))

    def status(self) -> dict[str, object]:
        """FastChat's worker status, and the concurrency limit, which FastChat's own worker does not report."""
        return {
            "model_names": list(self.model_names),
            "speed": 1,
            "queue_length": self.engine.queue_length,
            "slots": self.engine.options.slots,
        }


def usage(output: Output) -> dict[str, int]:
    return {
        "prompt_tokens": output.prompt_tokens,
        "completion_tokens": output.completion_tokens,
        "total_tokens": output.prompt_tokens + output.completion_tokens,
    }
