"""All that is needed to accept a request without the weights. It can be pickled, to come from another machine."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from llm_server.engine.chat_template import ChatTemplate
from llm_server.engine.errors import InvalidRequest
from llm_server.engine.model_files import read_json
from llm_server.engine.runners.interface import CACHE_BLOCK, Runner
from llm_server.engine.sampling import Sampling
from llm_server.engine.vocabulary import Vocabulary

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class ModelCard:
    vocabulary: Vocabulary
    chat_template: ChatTemplate
    end_tokens: frozenset[int]
    vocabulary_size: int
    context_length: int
    generates: bool
    runner_name: str

    @classmethod
    def read(cls, folder: Path, runner: Runner, token_budget: int) -> Self:
        vocabulary, chat_template = Vocabulary(folder), ChatTemplate.read(folder)
        end_tokens = {vocabulary.token_id(chat_template.special_tokens.get("eos_token", ""))}
        for file_name in ("config.json", "generation_config.json"):
            listed = read_json(folder / file_name).get("eos_token_id")
            end_tokens.update(listed if isinstance(listed, list) else [listed])
        return cls(
            vocabulary=vocabulary,
            chat_template=chat_template,
            end_tokens=frozenset(t for t in end_tokens if t is not None and 0 <= t < runner.vocabulary_size),
            vocabulary_size=runner.vocabulary_size,
            context_length=min(runner.context_length, token_budget - token_budget % CACHE_BLOCK),
            generates=runner.generates,
            runner_name=runner.name,
        )

    def accept(self, prompt: Prompt, sampling: Sampling | None) -> list[int]:
        """The tokens of a request that can run, or InvalidRequest. No `sampling` means an embedding."""
        param = "prompt" if sampling else "input"
        if sampling and not self.generates:
            raise InvalidRequest("This model only makes embeddings. Use /v1/embeddings, or another model.", "model")
        tokens = self.vocabulary.encode(prompt) if isinstance(prompt, str) else list(prompt)
        if not tokens:
            raise InvalidRequest(f"`{param}` is empty. Send at least one token.", param)
        if len(tokens) + bool(sampling) > self.context_length:
            raise InvalidRequest(
                f"This model's maximum context length is {self.context_length} tokens, but the {param} has "
                f"{len(tokens)} tokens{', which leaves no room for a reply' if sampling else ''}. Shorten it.",
                param,
                "context_length_exceeded",
            )
        self._check_ids(tokens, param)
        if sampling:
            self._check_ids(sampling.stop_token_ids, "stop_token_ids")
            self._check_ids(list(sampling.logit_bias), "logit_bias")
        return tokens

    def _check_ids(self, tokens: Sequence[int], param: str) -> None:
        if not all(type(token) is int and 0 <= token < self.vocabulary_size for token in tokens):
            raise InvalidRequest(
                f"Token ids in `{param}` must be integers from 0 to {self.vocabulary_size - 1}.", param
            )
