"""Keeping a translated request within what the engine takes, and knowing its complaint that the prompt is not."""

from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import CHOSEN_FIELDS

_TRANSLATED = (
    "max_tokens",
    "chat_template_kwargs",
    "reasoning_effort",
    "thinking_budget_tokens",
    "reasoning_content",
    "logprobs",
    "top_logprobs",
)


def fit_to_context(chat: Json, context: int | None) -> Json:
    """Agents ask for more tokens than a small context has left. If the engine refuses, the daemon asks for less."""
    limit = {"max_tokens": min(chat["max_tokens"], context)} if context and "max_tokens" in chat else {}
    return {**chat, **limit, CHOSEN_FIELDS: list(_TRANSLATED)}


def is_overflow(error: ApiError) -> bool:
    return error.code == "context_length_exceeded"
