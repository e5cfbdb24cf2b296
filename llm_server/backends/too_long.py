"""Knows each engine's way of saying that a request does not fit the context."""

import re
from typing import NamedTuple

from llm_server.protocol.errors import ApiError

CODE = "context_length_exceeded"
_COMPLAINT = re.compile(
    r"maximum (context|model) length|the (model's|available) context|exceeds? the context|exceed context window"
    r"|(exceeds|longer than) the maximum allowed length|`inputs` (tokens \+|must have less)|prompt is too long",
    re.IGNORECASE,
)
_LONG_INPUT = "is too large to process"  # llama.cpp's, with a 500, of a text to embed or rerank
_PROMPT_TOKENS = re.compile(
    r"(?:request|input|input length) \((\d+) tokens\)|(?<!at least )\b(\d+) (?:input tokens|`inputs` tokens)"
    r"|(\d+) (?:tokens from the input|in the messages)|resulted in (\d+) tokens|tokens\. Given: (\d+)",
    re.IGNORECASE,
)
_CONTEXT = re.compile(r"(?:context length is|(?:size|length) \(|model length of|be <=|have less than) ?(\d+)")


class Sizes(NamedTuple):
    prompt: int | None
    context: int | None


def sizes_in(message: str) -> Sizes:
    """The counts that a complaint states."""
    prompt = _PROMPT_TOKENS.search(message)
    context = _CONTEXT.search(message, prompt.end() if prompt else 0) or _CONTEXT.search(message)
    return Sizes(int(prompt[prompt.lastindex or 0]) if prompt else None, int(context[1]) if context else None)


def named(error: ApiError) -> ApiError:
    """The same error under the code that clients act on, if it is such a complaint."""
    is_complaint = error.status in (400, 413, 422) and _COMPLAINT.search(error.message)
    if error.code == CODE or not (is_complaint or _LONG_INPUT in error.message):
        return error
    prompt, context = sizes_in(error.message)
    if prompt and context and prompt >= context:
        return too_long(prompt, context, f"The engine said: {error.message}", error)
    return ApiError(400, error.message, CODE, original=error.original and {**error.original, "code": CODE})


def too_long(prompt: int, context: int, more: str, cause: ApiError | None = None) -> ApiError:
    message = f"The prompt is too long: {prompt} tokens > {context} maximum. {more}"
    original = {**cause.original, "message": message, "code": CODE} if cause and cause.original else None
    return ApiError(400, message, CODE, original=original)
