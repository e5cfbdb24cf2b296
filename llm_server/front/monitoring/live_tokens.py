"""Counts a stream's tokens while it runs, so that throughput does not wait for long replies to end."""

import dataclasses
from collections import Counter
from collections.abc import Iterable

from llm_server.front.inference.lifecycle import Inference
from llm_server.front.inference.outcome import Outcome
from llm_server.queue.stats import Batch

EVENTS_WITHOUT_OUTPUT = 2  # the role, and the finish reason


class LiveTokens:
    """Counts tokens before their request has ended. Its total still comes from its outcome."""

    def __init__(self) -> None:
        self._counted: dict[str, int] = {}  # by open request
        self._to_deduct: Counter[tuple[str, bool]] = Counter()

    def settle(self, outcome: Outcome) -> None:
        if counted := self._counted.pop(outcome.id, 0):
            self._to_deduct[outcome.model or "", outcome.caller.is_system] += min(counted, outcome.usage.generated)

    def add_to(self, batch: Batch | None, open_requests: Iterable[Inference]) -> Batch | None:
        """Adds what open streams have generated since last time, and takes off what ended ones had been counted for."""
        generated = Counter(batch.generated if batch else {}) - self._to_deduct
        self._to_deduct.clear()
        for inference in open_requests:
            if inference.transcript.is_empty:
                continue
            tokens = inference.transcript.rough_tokens() - EVENTS_WITHOUT_OUTPUT
            before = self._counted.get(inference.id, 0)
            if tokens > before:
                self._counted[inference.id] = tokens
                generated[inference.prepared.requirements.model, inference.prepared.caller.is_system] += tokens - before
        if batch is None and not generated:
            return None
        batch = batch or Batch({}, {}, {}, {}, {}, {})
        return dataclasses.replace(batch, generated=dict(generated), sums=batch.sums | {"generated": generated.total()})
