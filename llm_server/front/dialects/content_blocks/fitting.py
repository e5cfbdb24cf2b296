"""Keeps a translated request within what its engine takes."""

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
    """Caps the reply's length, and names the fields that the daemon may change if the engine refuses them.

    Agents ask for more tokens than a small context has left.
    """
    limit = {"max_tokens": min(chat["max_tokens"], context)} if context and "max_tokens" in chat else {}
    return {**chat, **limit, CHOSEN_FIELDS: list(_TRANSLATED)}
