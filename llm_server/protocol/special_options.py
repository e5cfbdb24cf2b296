"""Options that change an answer and that some engines lack. Ignoring one would give a wrong reply with no sign."""

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any

_EMPTY: tuple[Any, ...] = (False, "", [], {})
# Each with the values that switch it off, since front ends send dozens of options at those values.
_SWITCHED_OFF: Mapping[str, tuple[Any, ...]] = MappingProxyType(
    {
        **dict.fromkeys(("n", "n_cmpl", "best_of", "num_beams", "guidance_scale", "encoder_repetition_penalty"), (1,)),
        **dict.fromkeys(("typical_p", "typical", "tfs", "tfs_z"), (1,)),
        **dict.fromkeys(("top_n_sigma", "nsigma"), (0, -1)),
        **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
        "response_format": ({"type": "text"}, {}),
        "modalities": (["text"], []),
        **dict.fromkeys(("tools", "functions", "documents", "images", "image_data", "audio", "suffix"), _EMPTY),
        **dict.fromkeys(("logprobs", "top_logprobs", "prompt_logprobs", "n_probs", "dimensions"), _EMPTY),
        **dict.fromkeys(("grammar", "grammar_string", "json_schema", "regex", "ebnf", "structured_outputs"), _EMPTY),
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), _EMPTY),
        **dict.fromkeys(("logit_bias", "bad_words", "banned_strings", "custom_token_bans"), _EMPTY),
        **dict.fromkeys(("allowed_token_ids", "stop_token_ids", "ignore_eos", "min_tokens"), _EMPTY),
        **dict.fromkeys(("mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability", "top_a"), _EMPTY),
        **dict.fromkeys(("dynamic_temperature", "dynatemp_range", "smoothing_factor", "penalty_alpha"), _EMPTY),
        **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size", "use_beam_search"), _EMPTY),
        **dict.fromkeys(("chat_template", "truncate_prompt_tokens", "include_stop_str_in_output"), _EMPTY),
    }
)


def is_switched_off(name: str, value: Any) -> bool:
    """Whether this is a special option, at a value that has no effect."""
    return value in _SWITCHED_OFF.get(name, ())


def first_lacked(body: Mapping[str, Any], supported: Collection[str]) -> str | None:
    """The name of a special option that the request uses and that is not among `supported`."""
    for name, off in _SWITCHED_OFF.items():
        is_used = body.get(name) is not None and body[name] not in off
        if is_used and name not in supported and (name != "tools" or body.get("tool_choice") != "none"):
            return name
    return None
