"""Refuses, drops or bounds what would let one client harm any engine. Each profile drops its own as well."""

from typing import Any

from llm_server.protocol.errors import UNSUPPORTED, ApiError, bad_field
from llm_server.protocol.jsonio import Json
from llm_server.protocol.support import ADMINS_FIELDS, is_in_use

MAX_ALTERNATIVES = 20  # of each token; OpenAI's and vLLM's own limit

ENGINE_CONTROLS = frozenset(
    {
        # These reorder or reconfigure an engine, or hide tokens from the accounts.
        *("priority", "id_slot", "slot_id", "rid", "request_id", "session_params", "data_parallel_rank"),
        *("keep_alive", "options", "num_ctx", "kv_transfer_params", "stream_interval"),
        *("bootstrap_host", "bootstrap_port", "bootstrap_room", "response_fields"),
        "auto_max_new_tokens",  # text-generation-webui then ignores the reply's limit
    }
)
_ALTERNATIVES = ("top_logprobs", "logprobs", "prompt_logprobs", "n_probs")
# Servers in Go match a field in any case of letters, so `Model` would override the `model` that was checked.
_CHECKED = frozenset(
    {
        *("model", "messages", "prompt", "input", "query", "documents", "tools", "chat_template_kwargs"),
        *("n", "n_cmpl", "best_of", "stream", "stream_options", "user", "store", "cache_salt"),
        *("suffix", "input_extra", *_ALTERNATIVES, *ADMINS_FIELDS),
    }
)


def made_safe(given: Json, defaults: Json) -> Json:
    """A copy of a request. `defaults` are the admin's, for the alias that it names."""
    body = {field: value for field, value in given.items() if _may_pass(field)}
    for field in sorted(body.keys() & ADMINS_FIELDS):
        if not is_in_use(field, body[field]):
            del body[field]
        elif body[field] != defaults.get(field):
            raise admins_only(field)
    for field in _ALTERNATIVES:
        if (count := body.get(field)) is not None and not isinstance(count, bool):
            body[field] = _at_most(count, MAX_ALTERNATIVES, field)
    return body


def admins_only(field: str) -> ApiError:
    message = f"'{field}' is not allowed on a shared engine. Leave it out, or ask the admin for an alias that sets it."
    return ApiError(400, message, UNSUPPORTED, param=field)


def _may_pass(field: str) -> bool:
    folded = field.casefold()
    return folded not in ENGINE_CONTROLS and (folded == field or folded not in _CHECKED)


def _at_most(count: Any, most: int, field: str) -> int:
    """Some engines read a negative count as all, and a string as a number."""
    if not isinstance(count, int | float):
        raise bad_field(field, "must be an integer")
    return int(count) if 0 <= count <= most else most
