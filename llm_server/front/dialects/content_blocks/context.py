"""Keeping a request within the model's context, and knowing an engine's complaint that it is not."""

import re

from llm_server.front.inference.prompt_size import read_prompt
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import check_request

_OVERFLOW = re.compile(r"maximum context length|the (model's|available) context|maximum model length", re.IGNORECASE)


def fit_to_context(chat: Json, context: int | None) -> Json:
    """Agents ask for more tokens than a small context has left, which some engines refuse outright."""
    if not context or "max_tokens" not in chat:
        return chat
    prompt = read_prompt(check_request("chat", chat, None, allow_media_urls=True)).estimated_tokens
    left = context - prompt
    margin = min(prompt // 3, left // 2)  # for an estimate that is too low
    floor = max(1, context // 16)  # for one that is too high: whether the prompt fits is for the engine to say
    return {**chat, "max_tokens": min(chat["max_tokens"], max(left - margin, floor))}


def is_overflow(error: ApiError) -> bool:
    return error.code == "context_length_exceeded" or (error.status == 400 and bool(_OVERFLOW.search(error.message)))
