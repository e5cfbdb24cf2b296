"""Fills in the middle of a text, in the way that each engine has for it.

Inside the proxy that is a completion with a `suffix`. It may also have llama.cpp's `input_extra`, and `middle_length`,
which says how much of the prompt's end belongs to the middle already. Nothing here takes a slot.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from llm_server.backends.reading import dig, positive, without
from llm_server.backends.statuses import NO_SUCH_ROUTE, TRY_AGAIN
from llm_server.backends.transport import Transport
from llm_server.protocol.errors import UNSUPPORTED, ApiError, MalformedOutput, bad_field
from llm_server.protocol.fields import optional
from llm_server.protocol.jsonio import Json
from llm_server.protocol.usage import Usage

Tokenize = Callable[[Transport, Json], list[int] | None]

# The special tokens of each family of code models, round the prefix and the suffix.
_TEMPLATES = (
    "<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>",  # Qwen, CodeGemma
    "<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>",  # StarCoder, Granite
    "<\uff5cfim\u2581begin\uff5c>{prefix}<\uff5cfim\u2581hole\uff5c>{suffix}<\uff5cfim\u2581end\uff5c>",  # DeepSeek
    "<|code_prefix|>{prefix}<|code_suffix|>{suffix}<|code_middle|>",  # GLM
    "[SUFFIX]{suffix}[PREFIX]{prefix}",  # Codestral
    "<PRE> {prefix} <SUF>{suffix} <MID>",  # Code Llama
)
# With these a model ends the middle, though its configuration may not name them as an end.
_ENDINGS = ("<|file_sep|>", "<|fim_pad|>", "<|file_separator|>", "<EOT>")
_MOST_TOKENS = 5  # of an empty template: its own, a start token and a space. Spelled out, each marker takes three


class Infill(NamedTuple):
    ask: Callable[[Json], Json]
    path: str = "/v1/completions"
    read: Callable[[Json], Json] | None = None  # makes a completion's chunk of an event


def cannot_fill_in() -> ApiError:
    message = "This model cannot fill in the middle. Leave 'suffix' out, or use a code model that was trained for it."
    return ApiError(400, message, UNSUPPORTED, param="suffix")


def with_context_in_prompt(body: Json) -> Json:
    """For an engine that has no place for other files."""
    if not (body.get("suffix") and isinstance(body["prompt"], str)):
        return body
    texts = [f"{chunk['text']}\n" for chunk in body.get("input_extra") or ()]
    return without(body, "input_extra", "middle_length") | {"prompt": "".join([*texts, body["prompt"]])}


AS_A_SUFFIX = Infill(with_context_in_prompt)


def as_a_suffix(transport: Transport, model: str) -> Infill | None:
    return AS_A_SUFFIX


def never(transport: Transport, model: str) -> Infill | None:
    return None


def by_special_tokens(tokenize: Tokenize, transport: Transport, model: str) -> Infill | None:
    """Writes the prompt itself, with whichever family's markers are single tokens of this model."""

    def tokens_of(text: str) -> list[int]:
        return tokenize(transport, {"model": model, "prompt": text, "add_special_tokens": False}) or []

    try:
        for template in _TEMPLATES:
            count = len(tokens_of(template.format(prefix="", suffix="").replace("  ", " ")))
            if 0 < count <= _MOST_TOKENS - template.startswith("["):  # that one has only two
                endings = [tokens[0] for tokens in map(tokens_of, _ENDINGS) if len(tokens) == 1]
                return Infill(partial(_rendered, template, endings))
    except ApiError as error:
        if error.status not in NO_SUCH_ROUTE:
            raise
    return None


def _rendered(template: str, endings: list[int], body: Json) -> Json:
    if body.get("echo"):
        raise bad_field("echo", "cannot go with 'suffix'")
    prompt = template.format(prefix=_one_text(with_context_in_prompt(body)), suffix=body["suffix"])
    stops = [*(optional(body, "stop_token_ids", list) or ()), *endings]
    fields = {"prompt": prompt} | ({"stop_token_ids": stops} if stops else {})
    return without(body, "suffix", "input_extra", "middle_length") | fields


def _one_text(body: Json) -> str:
    prompt = body["prompt"][0] if isinstance(body["prompt"], list) and len(body["prompt"]) == 1 else body["prompt"]
    if not isinstance(prompt, str):
        raise bad_field("prompt", "must be one text where there is a 'suffix'")
    return prompt


def llama_cpp(transport: Transport, model: str) -> Infill | None:
    """Its completions ignore a suffix. /infill looks for the model's tokens before it misses the request's fields."""
    try:
        transport.read("/infill?autoload=false", {"model": model}, method="POST")
    except ApiError as error:
        if error.status in TRY_AGAIN:
            raise
        if error.status in NO_SUCH_ROUTE:
            return None
    return Infill(_for_llama_cpp, "/infill", _from_llama_cpp)


def _for_llama_cpp(body: Json) -> Json:
    if (body.get("n") or 1) > 1 or (body.get("n_cmpl") or 1) > 1:  # it would report the tokens of only one
        raise ApiError(400, "'n' must be 1 where there is a 'suffix'.", UNSUPPORTED, param="n")
    text = _one_text(body)
    cut = max(0, len(text) - (positive(body.get("middle_length")) or 0))
    parts = {"input_prefix": text[:cut], "prompt": text[cut:], "input_suffix": body["suffix"]}
    return without(body, "suffix", "middle_length") | parts


def _from_llama_cpp(event: Json) -> Json:
    if not isinstance(event.get("content"), str):
        raise MalformedOutput("an event has no text")
    reason = ("length" if event.get("stop_type") == "limit" else "stop") if event.get("stop") else None
    logprobs = {"content": tokens} if (tokens := event.get("completion_probabilities")) else None
    chunk = _chunk({"index": 0, "text": event["content"], "logprobs": logprobs, "finish_reason": reason})
    if reason:
        counts = event.get("tokens_evaluated"), event.get("tokens_predicted"), dig(event, "timings", "cache_n")
        prompt, generated, cached = (positive(count) or 0 for count in counts)
        chunk["usage"] = Usage(prompt, generated, cached).openai_form()
    return chunk | ({"timings": event["timings"]} if "timings" in event else {})


def mistral(transport: Transport, model: str) -> Infill | None:
    return Infill(with_context_in_prompt, "/v1/fim/completions", _from_mistral)


def _from_mistral(event: Json) -> Json:
    """It answers as a chat."""
    text, reason = dig(event, "choices", 0, "delta", "content"), dig(event, "choices", 0, "finish_reason")
    chunk = _chunk({"index": 0, "text": text or "", "logprobs": None, "finish_reason": reason})
    return chunk | {"usage": event.get("usage")}


def _chunk(choice: Json) -> Json:
    """The relay puts in the reply's own id and model."""
    return {"id": "-", "object": "text_completion", "created": int(time.time()), "model": "-", "choices": [choice]}
