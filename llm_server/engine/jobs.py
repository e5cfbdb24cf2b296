"""A request inside the core: its tokens, its cache, and what it makes of the model's results."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

from llm_server.engine.model_card import ModelCard
from llm_server.engine.pooling import Pooling, normalise, pool
from llm_server.engine.runners.interface import Floats, Piece, Wanted
from llm_server.engine.sampling import Sampler, Sampling
from llm_server.engine.stop_strings import StopStrings
from llm_server.engine.vocabulary import ReplyDecoder

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True)
class Output:
    """What one step added to a request. `text` and `token_ids` are new; the counts are totals."""

    request_id: str
    text: str = ""
    token_ids: tuple[int, ...] = ()
    finish_reason: FinishReason | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    embedding: list[float] | None = None
    error: str | None = None


class Job(ABC):
    def __init__(self, request_id: str, prompt: list[int]) -> None:
        self.request_id = request_id
        self.tokens = prompt
        self.prompt_tokens = len(prompt)
        self.cache: list[Any] = []
        self.cached_tokens = 0

    @property
    def uncached_tokens(self) -> int:
        return len(self.tokens) - self.cached_tokens

    def drop_cache(self) -> None:
        self.cache, self.cached_tokens = [], 0

    def next_piece(self, size: int) -> Piece:
        start = self.cached_tokens
        return Piece(self.tokens[start : start + size], start, self.cache, self._wanted(size == self.uncached_tokens))

    def record(self, piece: Piece, result: Floats | None) -> Output | None:
        self.cached_tokens = piece.end
        return None if result is None else self._take(result)

    def output(self, **fields: Any) -> Output:
        generated = len(self.tokens) - self.prompt_tokens
        return Output(self.request_id, prompt_tokens=self.prompt_tokens, completion_tokens=generated, **fields)

    @abstractmethod
    def _wanted(self, is_last_piece: bool) -> Wanted: ...

    @abstractmethod
    def _take(self, result: Floats) -> Output | None: ...


class Generation(Job):
    def __init__(self, request_id: str, prompt: list[int], sampling: Sampling, card: ModelCard) -> None:
        super().__init__(request_id, prompt)
        self._stop_tokens = frozenset(sampling.stop_token_ids).union(() if sampling.ignore_eos else card.end_tokens)
        self._sampler = Sampler(sampling, prompt, self._stop_tokens)
        self._decoder = ReplyDecoder(card.vocabulary, prompt, sampling.skip_special_tokens)
        self._stop_strings = StopStrings(sampling.stop)
        self._shortest = len(prompt) + sampling.min_tokens
        self._longest = min(card.context_length, len(prompt) + (sampling.max_tokens or card.context_length))

    def _wanted(self, is_last_piece: bool) -> Wanted:
        return "logits" if is_last_piece else "nothing"

    def _take(self, result: Floats) -> Output:
        token = self._sampler.choose(result)
        self.tokens.append(token)
        stopped = token in self._stop_tokens
        text = "" if stopped else self._decoder.feed(token)
        if not stopped and len(self.tokens) > self._shortest:
            text, stopped = self._stop_strings.feed(text)
        reason = "stop" if stopped else "length" if len(self.tokens) >= self._longest else None
        if reason:
            text += self._stop_strings.flush()
        return self.output(text=text, token_ids=(token,), finish_reason=reason)


class Embedding(Job):
    def __init__(self, request_id: str, prompt: list[int], pooling: Pooling) -> None:
        super().__init__(request_id, prompt)
        self._pooling = pooling
        self._pooled: Floats | None = None

    def drop_cache(self) -> None:
        super().drop_cache()
        self._pooled = None

    def _wanted(self, is_last_piece: bool) -> Wanted:
        return "hidden"

    def _take(self, result: Floats) -> Output | None:
        self._pooled = pool(self._pooling, self._pooled, result)
        return None if self.uncached_tokens else self.output(embedding=normalise(self._pooled), finish_reason="stop")
