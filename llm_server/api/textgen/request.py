"""Requests in the words of text-generation-webui, KoboldAI and llama.cpp, read into the inside form.

These clients send every sampler under several names, send numbers as text, and spell "off" as 0, -1 or "".
"""

import math
from collections.abc import Callable
from typing import Any

from llm_server.protocol import jsonio
from llm_server.protocol.bounds import MAX_BANS, MAX_STOPS, check_count
from llm_server.protocol.errors import bad_field
from llm_server.protocol.fields import optional, required
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind
from llm_server.protocol.support import is_in_use

DEFAULT_LENGTH = 200  # text-generation-webui's; vLLM alone would stop a completion after 16 tokens
MAX_GENKEY_CHARACTERS = 200
# These go on only while they are switched on, for the few engines that have them. The others refuse them by name.
_RARE_SAMPLERS = (
    *("top_a", "tfs", "smoothing_factor", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "no_repeat_ngram_size"),
    *("encoder_repetition_penalty", "num_beams", "guidance_scale"),
)
_OTHER_NAMES = ("typical", "nsigma", "mirostat_mode", "tfs_z")  # which stay in a completion, and may be refused too
_RARE_OPTIONS = ("json_schema", "banned_strings", "images")


def read_generation(given: Json) -> tuple[Kind, Json]:
    """A `prompt` or `messages` with samplers. Other keys are dropped: one of them may be the caller's API key."""
    kind, body = read_input(given)
    body |= read_samplers(given)
    body |= {name: given[name] for name in ("user", "response_format", "chat_template_kwargs") if given.get(name)}
    rare = _numbers(given, *_RARE_SAMPLERS) | {name: given.get(name) for name in _RARE_OPTIONS}
    body |= {name: value for name, value in rare.items() if is_in_use(name, value)}
    if kind == "completion":
        body["prompt"] = (optional(given, "memory", str) or "") + body["prompt"]
    return kind, body | {"stream": True}  # even for a plain reply, so that a stopped one has its text so far


def read_completion(given: Json) -> Json:
    """A completion with samplers under any names. Other keys stay, for an engine that knows them."""
    dropped = {"api_type", "api_server", *(name for name, *_ in _SAMPLERS)}
    body = {key: value for key, value in given.items() if key not in dropped} | read_samplers(given)
    body |= _numbers(given, *_RARE_SAMPLERS, *_OTHER_NAMES)
    if given.get("guided_json"):
        body.setdefault("json_schema", given["guided_json"])
    if not body.get("model") or given.get("api_type") == "huggingface":  # that type calls every model "tgi"
        body.pop("model", None)
    return body


def read_input(given: Json, text_field: str = "prompt") -> tuple[Kind, Json]:
    name = optional(given, "model", str)
    model = {} if name in (None, "", "undefined") else {"model": name}  # SillyTavern's word while none is chosen
    if given.get("messages") is not None:
        return "chat", {**model, "messages": given["messages"]}
    return "completion", {**model, "prompt": required(given, text_field, str)}


def read_genkey(given: Json) -> str:
    """The name that a client gives its request, to stop it by."""
    genkey = optional(given, "genkey", str) or ""
    if len(genkey) > MAX_GENKEY_CHARACTERS:
        raise bad_field("genkey", f"may have at most {MAX_GENKEY_CHARACTERS} characters")
    return genkey


def read_samplers(given: Json) -> Json:
    """The samplers that are given and switched on, so that the engine's defaults hold for the rest."""
    samplers: Json = {}
    for name, read, *aliases in _SAMPLERS:
        field = next((field for field in (name, *aliases) if given.get(field) not in (None, "", [], {})), None)
        if field and (value := read(given[field], field)) is not None:
            samplers[name] = value
    if given.get("do_sample") is not None and not _flag(given["do_sample"], "do_sample"):
        samplers["temperature"] = 0
    if bans := _token_bans(given.get("custom_token_bans")):
        samplers["logit_bias"] = samplers.get("logit_bias", {}) | bans
    return samplers


def _numbers(given: Json, *names: str) -> Json:
    return {name: _number(given[name], name) for name in names if given.get(name) not in (None, "")}


def _number(value: Any, field: str) -> float:
    try:
        if math.isfinite(number := float(value)):
            return value if type(value) is int else number
    except (TypeError, ValueError, OverflowError):
        pass
    raise bad_field(field, "must be a number")


def _integer(value: Any, field: str) -> int:
    number = _number(value, field)
    if number != int(number) or abs(number) >= 2**63:
        raise bad_field(field, "must be an integer")
    return int(number)


def _unless_negative(value: Any, field: str) -> int | None:
    return number if (number := _integer(value, field)) >= 0 else None


def _unless_zero(value: Any, field: str) -> int | None:
    return _unless_negative(value, field) or None


def _top_k(value: Any, field: str) -> int:
    return _unless_negative(value, field) or 0


def _penalty_range(value: Any, field: str) -> int:
    """0 is off under llama.cpp's name, and the whole text under the others."""
    return _integer(value, field) or (0 if field == "repeat_last_n" else -1)


def _flag(value: Any, field: str) -> bool:
    word = str(value).lower()
    if word not in ("true", "false", "1", "0"):
        raise bad_field(field, "must be true or false")
    return word in ("true", "1")


def _text(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise bad_field(field, "must be a string")
    return value


def _texts(value: Any, field: str) -> list[str] | None:
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise bad_field(field, "must be a string or a list of strings")
    return [text for text in dict.fromkeys(texts) if text] or None


def _texts_or_their_json(value: Any, field: str) -> list[str] | None:
    if isinstance(value, str):
        check_count(field, value.count(",") + value.count("["), MAX_STOPS)
        try:
            value = jsonio.loads(value if value.lstrip().startswith("[") else f"[{value}]")
        except ValueError:
            value = value.split(",")
    return _texts(value, field)


def _biases(value: Any, field: str) -> Json:
    """An object, or llama.cpp's pairs, where `false` is a ban."""
    if isinstance(value, dict | list):
        check_count(field, value, MAX_BANS)
    pairs = [*map(list, value.items())] if isinstance(value, dict) else value
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise bad_field(field, "must map token ids to biases")
    return {str(token): -100 if bias is False else max(-100, min(100, _number(bias, field))) for token, bias in pairs}


def _token_bans(value: Any) -> Json:
    tokens = value.split(",", MAX_BANS) if isinstance(value, str) else value or []
    if not isinstance(tokens, list):
        raise bad_field("custom_token_bans", "must be token ids with commas between them")
    check_count("custom_token_bans", tokens, MAX_BANS)
    return {str(_integer(token, "custom_token_bans")): -100 for token in tokens if str(token).strip()}


# The inside name, its reader, and its other names. The first name that is given wins.
_SAMPLERS: tuple[tuple[str, Callable[[Any, str], Any], *tuple[str, ...]], ...] = (
    ("max_tokens", _unless_negative, "max_new_tokens", "max_length", "n_predict", "num_predict"),
    ("min_tokens", _unless_zero, "min_length"),
    ("stop", _texts, "stopping_strings", "stop_sequence"),
    ("seed", _unless_negative, "sampler_seed"),
    ("temperature", _number),
    ("top_p", _number),
    ("top_k", _top_k),
    ("min_p", _number),
    ("typical_p", _number, "typical"),
    ("presence_penalty", _number),
    ("frequency_penalty", _number),
    ("repetition_penalty", _number, "rep_pen", "repeat_penalty"),
    ("repeat_last_n", _penalty_range, "repetition_penalty_range", "rep_pen_range"),
    ("logit_bias", _biases),
    ("grammar", _text, "grammar_string", "guided_grammar"),
    ("ignore_eos", _flag, "ban_eos_token", "use_default_badwordsids"),
    ("add_special_tokens", _flag, "add_bos_token"),
    ("skip_special_tokens", _flag),
    ("mirostat", _integer, "mirostat_mode"),
    ("mirostat_tau", _number),
    ("mirostat_eta", _number),
    ("dry_multiplier", _number),
    ("dry_base", _number),
    ("dry_allowed_length", _integer),
    ("dry_penalty_last_n", _integer),
    ("dry_sequence_breakers", _texts_or_their_json),
    ("xtc_probability", _number),
    ("xtc_threshold", _number),
    ("dynatemp_range", _number),
    ("dynatemp_exponent", _number),
    ("top_n_sigma", _number, "nsigma"),
)
