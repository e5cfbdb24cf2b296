"""Reads OpenAI's choices, for protocols that carry little but their text."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from llm_server.protocol import sse
from llm_server.protocol.errors import MalformedOutput
from llm_server.protocol.jsonio import Json


@dataclass(frozen=True, slots=True)
class Output:
    text: str
    reasoning: str
    finish_reason: str | None


def choices_in(chunks: Iterable[Json]) -> Iterator[Json]:
    for chunk in chunks:
        choices = chunk.get("choices") or []
        if not isinstance(choices, list) or not all(isinstance(choice, dict) for choice in choices):
            raise MalformedOutput("an event's choices have the wrong shape")
        yield from choices


def read_output(events: bytes) -> Output:
    text, reasoning, finish_reason = "", "", None
    try:
        for choice in choices_in(sse.chunks(events)):
            delta = choice.get("delta") or {}
            text += choice.get("text") or delta.get("content") or ""
            reasoning += delta.get("reasoning_content") or delta.get("reasoning") or ""
            finish_reason = choice.get("finish_reason") or finish_reason
    except (AttributeError, TypeError) as error:
        raise MalformedOutput("an event's choices have the wrong shape") from error
    return Output(text, reasoning, finish_reason)


def logprobs_in(choice: Json) -> list[Json]:
    """A choice's log probabilities, in a chat's form, which is Ollama's and llama.cpp's too."""
    if not (given := choice.get("logprobs")):
        return []
    try:
        if given.get("content") or not given.get("tokens"):
            return list(given.get("content") or ())
        tops = given.get("top_logprobs") or [None] * len(given["tokens"])
        return [
            {"token": token, "logprob": value, "top_logprobs": [{"token": t, "logprob": top[t]} for t in top or ()]}
            for token, value, top in zip(given["tokens"], given["token_logprobs"], tops, strict=True)
        ]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise MalformedOutput("its reply's 'logprobs' has the wrong shape") from None
