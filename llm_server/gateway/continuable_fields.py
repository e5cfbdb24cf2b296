"""The fields and values under which a reply comes out the same when its start is sent back as part of the prompt.

It is an allow-list, since engines keep gaining options that count what they have generated or hold text back.
"""

from typing import Any

from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import LENGTH_FIELDS
from llm_server.protocol.support import is_switched_off

_WITH_ANY_VALUE = frozenset(
    {
        # These make the prompt.
        *("model", "messages", "prompt", "tools", "tool_choice", "parallel_tool_calls", "documents"),
        *("chat_template_kwargs", "reasoning_effort", "continue_final_message", "add_generation_prompt"),
        *("add_special_tokens", "verbosity"),
        # These do not change the text.
        *("stream", "stream_options", "user", "metadata", "store", "service_tier", "safety_identifier"),
        *("cache_prompt", "cache_salt", "prompt_cache_key", "prompt_cache_retention", "timings_per_token"),
        # What has been used is taken off these.
        *(*LENGTH_FIELDS, "min_tokens", "thinking_budget_tokens", "thinking_token_budget"),
        # These look at one token at a time.
        *("temperature", "top_p", "top_k", "min_p", "top_a", "typical_p", "tfs", "top_n_sigma", "logit_bias"),
        *("xtc_probability", "xtc_threshold", "dynatemp_range", "dynatemp_exponent"),
        *("stop_token_ids", "skip_special_tokens"),
        # These only tune a sampler that must itself be off.
        *("repeat_last_n", "mirostat_tau", "mirostat_eta"),
        *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    }
)


def first_not_continuable(body: Json) -> str | None:
    """The name of a field that is not known to give the same reply when that is continued from its text."""
    return next((field for field, value in body.items() if not _is_continuable(field, value)), None)


def _is_continuable(field: str, value: Any) -> bool:
    if value is None or field in _WITH_ANY_VALUE:
        return True
    match field:
        case "frequency_penalty" | "presence_penalty":
            return bool(value == 0)
        case "repetition_penalty" | "repeat_penalty":  # SGLang counts only generated tokens for these too
            return bool(value == 1)
        case "seed":
            return bool(value == -1)  # llama.cpp's spelling of "none"
        case "stop":  # engines hold back the start of a longer one, so the text may end inside a token
            return all(len(text) <= 1 for text in ([value] if isinstance(value, str) else value))
        case "echo" | "logprobs" | "prompt_logprobs":  # for a completion, 0 asks for the chosen token's
            return value is False
    return is_switched_off(field, value)
