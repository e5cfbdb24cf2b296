"""Keeps from each engine what would let one user harm it, reach another's state or spend the admin's money.

Each function changes the top level of `body` in place, or raises ApiError. `context` is 0 if it is unknown.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llm_server.backends.reading import dig, without
from llm_server.backends.statuses import TRY_AGAIN
from llm_server.backends.transport import Transport
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.jsonio import Json
from llm_server.protocol.support import PAID_EXTRAS

Guard = Callable[[Transport, Json, int], None]

LONGEST_WINDOW = 2**17  # tokens that a penalty looks back on, where the context is unknown
MOST_LIST_ENTRIES = 64
_VLLM = (
    *("ec_transfer_params", "session_id", "mm_payload", "return_mm_kwargs"),
    *("routed_experts_prompt_start", "watermarking"),
)
_SGLANG = (
    *("routed_dp_rank", "disagg_prefill_dp_rank", "session_id", "extra_key", "custom_labels"),
    *("doc_split_options", "embed_override_token_id", "watermark"),
    *("return_hidden_states", "return_routed_experts", "return_sampling_mask"),
    *("return_flat_raw_sampling_mask", "return_flat_raw_sampling_mask_b64"),
)
_LLAMA_CPP = ("speculative", "speculative.n_max", "speculative.n_min", "n_cache_reuse")
_IN_TGIS_PROMPT = ("messages", "tools", "tool_prompt", "prompt", "suffix", "input_extra")
_LOADS_WEIGHTS = ("draft_model",)
_COSTS_MONEY = (*PAID_EXTRAS, "service_tier")


def nothing(transport: Transport, body: Json, context: int) -> None:
    pass


def vllm(transport: Transport, body: Json, context: int) -> None:
    _drop(body, _VLLM)
    if isinstance(messages := body.get("messages"), list) and any(map(_has_uuid, messages)):
        body["messages"] = list(map(_without_uuids, body["messages"]))  # keys to a cache that all users share


def sglang(transport: Transport, body: Json, context: int) -> None:
    _drop(body, _SGLANG)
    if body.get("stop_regex"):  # its scheduler runs it after every token, with no limit on time
        raise bad_field("stop_regex", "is not allowed on a shared engine; use 'stop'")
    if body.get("min_tokens"):  # it then widens a table of every request's stop ids, and never narrows it
        _require_few(body, "stop_token_ids")
    for field in ("prompt", "input"):
        if ids := list(_token_ids(body.get(field))):
            _require_known_ids(transport, body["model"], field, ids)


def llama_cpp(transport: Transport, body: Json, context: int) -> None:
    """Bounds the samplers, since it allocates a penalty's whole window and searches its vocabulary for a breaker."""
    _drop(body, _LLAMA_CPP)
    longest = context or LONGEST_WINDOW
    for field in ("repeat_last_n", "dry_penalty_last_n"):
        if isinstance(window := body.get(field), int | float) and not 0 <= window <= longest:
            body[field] = longest
    _require_few(body, "samplers")
    _require_few(body, "dry_sequence_breakers")


def tgi(transport: Transport, body: Json, context: int) -> None:
    """Breaks up `![](...)` in any text, since with a vision model it would fetch that URL."""
    for field in body.keys() & _IN_TGIS_PROMPT:
        body[field] = _with_images_as_text(body[field])


def any_engine(transport: Transport, body: Json, context: int) -> None:
    """For an engine behind a gateway, which could be any of them."""
    _drop(body, (*_LOADS_WEIGHTS, *PAID_EXTRAS))
    sglang(transport, body, context)
    vllm(transport, body, context)
    llama_cpp(transport, body, context)


def unknown(transport: Transport, body: Json, context: int) -> None:
    _drop(body, (*_LOADS_WEIGHTS, *_COSTS_MONEY))


def _drop(body: Json, fields: Iterable[str]) -> None:
    for field in body.keys() & fields:
        del body[field]


def _require_few(body: Json, field: str) -> None:
    if isinstance(entries := body.get(field), list | str) and len(entries) > MOST_LIST_ENTRIES:
        raise bad_field(field, f"may have at most {MOST_LIST_ENTRIES} entries")


def _has_uuid(message: Any) -> bool:
    content = dig(message, "content")
    return isinstance(content, list) and any(dig(part, "uuid") is not None for part in content)


def _without_uuids(message: Json) -> Json:
    if not _has_uuid(message):
        return message
    content = message["content"]
    parts = [without(part, "uuid") if isinstance(part, dict) else part for part in content]
    return {**message, "content": parts}


def _token_ids(prompt: Any) -> Iterator[int]:
    for item in prompt if isinstance(prompt, list) else ():
        yield from [item] if isinstance(item, int) else _token_ids(item)


def _require_known_ids(transport: Transport, model: str, field: str, ids: list[int]) -> None:
    """Refuses an id beyond the vocabulary, on which SGLang would exit. Its tokenizer has no text for such an id."""
    try:
        highest = {"model": model, "tokens": [max(ids)], "skip_special_tokens": False}
        is_known = min(ids) >= 0 and bool(transport.post("/detokenize", highest).get("text"))
    except ApiError as error:
        if error.status in (401, *TRY_AGAIN):  # no fault of the client's
            raise
        is_known = False
    if not is_known:
        raise bad_field(field, "holds a token id that this model does not have; send text instead")


def _with_images_as_text(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace("![](http", "![ ](http")
    if isinstance(value, list):
        return list(map(_with_images_as_text, value))
    return {key: _with_images_as_text(item) for key, item in value.items()} if isinstance(value, dict) else value
