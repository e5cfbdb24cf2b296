"""How a request chooses its tokens and when it stops."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from llm_server.engine.errors import EngineError, InvalidRequest
from llm_server.engine.runners.interface import Floats

MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
GREEDY_BELOW = 1e-5


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Names and meanings are vLLM's. A value out of range raises InvalidRequest."""

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        _check_number("temperature", self.temperature, 0, 100)
        _check_number("top_p", self.top_p, 0, 1)
        _check_number("min_p", self.min_p, 0, 1)
        _check_number("presence_penalty", self.presence_penalty, -2, 2)
        _check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        _check_number("repetition_penalty", self.repetition_penalty, 0.01, 100)
        for bias in self.logit_bias.values():
            _check_number("logit_bias", bias, -100, 100)
        _check_integer("top_k", self.top_k, -1)
        _check_integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None:
            _check_integer("max_tokens", self.max_tokens, max(1, self.min_tokens))
        if self.seed is not None:
            _check_integer("seed", self.seed, -(2**63))
        for name in ("ignore_eos", "skip_special_tokens"):
            if not isinstance(getattr(self, name), bool):
                raise InvalidRequest(f"`{name}` must be true or false.", name)
        if not isinstance(self.stop_token_ids, list | tuple):
            raise InvalidRequest("`stop_token_ids` must be a list of token ids.", "stop_token_ids")
        self._check_stop()

    def _check_stop(self) -> None:
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", (self.stop,))
        if not (
            isinstance(self.stop, list | tuple)
            and len(self.stop) <= MAX_STOPS
            and all(isinstance(stop, str) and len(stop) <= MAX_STOP_LENGTH for stop in self.stop)
        ):
            raise InvalidRequest(
                f"`stop` must be a string or a list of up to {MAX_STOPS}, each of up to {MAX_STOP_LENGTH} characters.",
                "stop",
            )


def _check_number(name: str, value: object, lowest: float, highest: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not lowest <= value <= highest:
        raise InvalidRequest(f"`{name}` must be a number from {lowest} to {highest}.", name)


def _check_integer(name: str, value: object, lowest: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < lowest:
        raise InvalidRequest(f"`{name}` must be an integer of at least {lowest}.", name)


class Sampler:
    """One request's choices. It has its own random numbers, so its neighbours in a batch do not use them up."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], stop_tokens: frozenset[int]) -> None:
        self._sampling = sampling
        self._stop_tokens = stop_tokens
        self._random = np.random.default_rng(None if sampling.seed is None else sampling.seed % 2**64)
        self._seen = set(prompt)
        self._chosen: Counter[int] = Counter()

    def choose(self, logits: Floats) -> int:
        scores = self._penalise(logits.astype(np.float64))
        token = int(scores.argmax())
        if not np.isfinite(scores[token]):
            raise EngineError("The model's scores left no token to choose.")
        if self._sampling.temperature >= GREEDY_BELOW:
            token = self._draw(np.exp((scores - scores[token]) / self._sampling.temperature))
        self._seen.add(token)
        self._chosen[token] += 1
        return token

    def _penalise(self, scores: NDArray[np.float64]) -> NDArray[np.float64]:
        sampling = self._sampling
        if sampling.logit_bias:
            scores[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        if (penalty := sampling.repetition_penalty) != 1:
            seen = list(self._seen)
            scores[seen] *= np.where(scores[seen] > 0, 1 / penalty, penalty)
        if sampling.frequency_penalty or sampling.presence_penalty:
            counts = np.array(list(self._chosen.values()))
            scores[list(self._chosen)] -= sampling.frequency_penalty * counts + sampling.presence_penalty
        if sampling.min_tokens and self._chosen.total() < sampling.min_tokens:
            scores[list(self._stop_tokens)] = -np.inf
        return scores

    def _draw(self, weights: NDArray[np.float64]) -> int:
        """The likeliest token has weight 1. Filters apply in vLLM's order: min-p, top-k, top-p."""
        sampling = self._sampling
        if sampling.min_p:
            weights[weights < sampling.min_p] = 0
        if 0 < sampling.top_k < len(weights):
            weights[weights < np.partition(weights, -sampling.top_k)[-sampling.top_k]] = 0
        if sampling.top_p < 1:
            falling = np.sort(weights)[::-1]
            running_total = falling.cumsum()
            weights[weights < falling[running_total.searchsorted(sampling.top_p * running_total[-1])]] = 0
        running_total = weights.cumsum()
        return int(running_total.searchsorted(self._random.random() * running_total[-1], side="right"))
