"""Runs a model that is split into stages, each with only its own weights and its own part of the KV cache."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from llm_server.engine.runners.interface import Floats, Piece, Runner

Results = list[Floats | None]


class Step(NamedTuple):
    """What every stage is told of one forward pass."""

    pieces: list[tuple[int, Piece]]  # each with the number of its cache, and no cache of its own
    released: list[int]  # caches that are no longer needed


class StageWorker:
    """One stage's runner, and its caches."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.caches: defaultdict[int, list[Any]] = defaultdict(list)

    def forward(self, step: Step, arriving: Results | None) -> Results:
        """`arriving` holds the hidden states from the stage before."""
        for number in step.released:
            self.caches.pop(number, None)
        pieces = [
            replace(piece, cache=self.caches[number], arriving=arriving[index] if arriving else None)
            for index, (number, piece) in enumerate(step.pieces)
        ]
        return self.runner.forward(pieces) if pieces else []


class _CacheHandle:
    """Stands in the core's cache for the stages' caches, which are released when the core drops it."""

    def __init__(self, number: int) -> None:
        self.number = number


class PipelineRunner:
    """Holds the first stage. `run_others` takes a step through all the later ones, wherever they are."""

    def __init__(self, first: Runner, stages: int, run_others: Callable[[Step, Results], Results]) -> None:
        self.name = f"{first.name}, in {stages} stages"
        self.vocabulary_size = first.vocabulary_size
        self.context_length = first.context_length
        self.generates = first.generates
        self.prefill_tokens = first.prefill_tokens
        self.first = StageWorker(first)
        self._run_others = run_others
        self._numbers = itertools.count()
        self._released: list[int] = []

    def forward(self, pieces: Sequence[Piece]) -> Results:
        released = self._released[:]
        step = Step([(self._number_of(piece), replace(piece, cache=[])) for piece in pieces], released)
        results = self._run_others(step, self.first.forward(step, None))
        del self._released[: len(released)]  # only now, since a step that failed may not have reached every stage
        return results

    def release_caches(self) -> None:
        """Frees what has been dropped, for when no step is about to follow."""
        if self._released:
            self.forward([])

    def _number_of(self, piece: Piece) -> int:
        if not piece.cache:
            piece.cache.append(handle := _CacheHandle(next(self._numbers)))
            weakref.finalize(handle, self._released.append, handle.number)
        number: int = piece.cache[0].number
        return number
