"""Fits a request to its backend and its person's cache, and again if the backend refuses what the proxy put in."""

import hmac
import re
import secrets

from llm_server.backends.base import Adapter
from llm_server.backends.openai import providers
from llm_server.backends.openai.fields import without_empty_content
from llm_server.backends.reading import without
from llm_server.backends.too_long import CODE, sizes_in, too_long
from llm_server.protocol.bounds import MAX_COUNTED_BYTES
from llm_server.protocol.errors import UNSUPPORTED, ApiError, MalformedOutput
from llm_server.protocol.history import with_less_media
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import LENGTH_FIELDS, LIMIT_NAME
from llm_server.queue.messages import Payload

# A backend has one daemon at a time, so nobody else needs this. A new daemon begins new caches.
_SECRET = secrets.token_bytes(32)
_SHOW_THE_CACHE = ("timings_per_token", "return_progress", "verbose")  # llama.cpp's
_TELL_NOTHING = ("prompt_tokens", "completion_tokens", "total_tokens", "completion_tokens_details", "reasoning_tokens")

MOST_AMENDMENTS = 8
# What the proxy adds and a reply can do without, with the words by which engines refuse each.
_DISPENSABLE = (
    ("chat_template_kwargs", re.compile("chat_template_kwargs|enable_thinking")),
    ("reasoning_effort", re.compile("reasoning.effort|thinking.(level|budget)", re.IGNORECASE)),
    ("top_logprobs", re.compile("logprobs", re.IGNORECASE)),
    ("logprobs", re.compile("logprobs", re.IGNORECASE)),
    ("thinking_budget_tokens", re.compile("thinking_(budget_tokens|token_budget)")),
    ("verbosity", re.compile("verbosity")),
    ("response_format", re.compile("response_format")),  # of an image
)
_PREFILL = ("continue_final_message", "add_generation_prompt")
# Not a template's complaint that it cannot continue the message, which must stand.
_UNKNOWN_PREFILL = re.compile(
    rf"\A(?=.*(?:{'|'.join(_PREFILL)})).*(?:unknown|unrecognized|unsupported|not permitted)", re.IGNORECASE | re.DOTALL
)
_OUR_REASONING = ("reasoning_content", "reasoning")  # in a history that the proxy has translated
# What a history needs once another model has written it, with the words by which APIs ask for each.
_REPAIRS = (
    (re.compile("thought.signature", re.IGNORECASE), providers.with_signatures_waived),
    (re.compile(r"with a length of 9|tool_call(_id|s\[\d+\]\.id)': string too long"), providers.with_mistrals_ids),
    (re.compile("role 'user' after role 'tool'"), providers.with_answered_results),
    (re.compile("Assistant with prefix True"), providers.with_prefix_mark),
    (re.compile("content blocks must be non-empty"), without_empty_content),
)
REFUSES_A_STREAM = re.compile(r"to stream|support(s|ed with)? streaming|streaming is not|'stream'", re.IGNORECASE)
_TOO_MUCH_MEDIA = re.compile(
    "(image|audio) input is not supported|not a multimodal model|may be provided in one prompt|required for image input"
    "|Failed to load image|reads only text|content of type '(image_url|input_audio)'"
)
_LONGEST_REPLY = re.compile(
    r"max_(?:completion_|new_)?tokens.{0,80}?(?:at most |or equal to |<= |\d > |is \[1, )`?(\d+)"
)


def kept_apart(body: Json, salt: str, can_salt: bool) -> Json:
    """The engine's salt cannot be worked out, even by one who knows the person and can reach the engine."""
    if can_salt:
        return body | {"cache_salt": hmac.digest(_SECRET, salt.encode(), "sha256")[:16].hex()}
    return without(body, *_SHOW_THE_CACHE)


def without_cache_counts(reply: Json) -> Json:
    """A reply or an event. Engines have many names for cached tokens, and a price or a time shows them too."""
    shown = without(reply, "timings", "__verbose")
    if isinstance(usage := shown.get("usage"), dict):
        return shown | {"usage": {name: count for name, count in usage.items() if name in _TELL_NOTHING}}
    return shown


def fitted(payload: Payload, body: Json, adapter: Adapter, context: int) -> Json:
    """The request to send first. Raises ApiError. `context` is 0 if it is unknown."""
    if adapter.cuts_prompts and 0 < context < payload.fewest_tokens:
        raise too_long(payload.fewest_tokens, context, "That is its lowest possible count. Shorten it.")
    if context and payload.kind == "completion" and "max_tokens" in payload.chosen and payload.max_tokens is None:
        body["max_tokens"] = context
    if LIMIT_NAME in payload.chosen and "max_completion_tokens" in body:  # which some servers ignore
        body["max_tokens"] = body.pop("max_completion_tokens")
    return kept_apart(body, payload.cache_salt, adapter.salts_cache) if payload.cache_salt else body


def amended(error: ApiError, payload: Payload, body: Json, adapter: Adapter, context: int) -> Json | None:
    """The request to send instead, or None if the refusal stands."""
    if payload.kind == "chat" and _TOO_MUCH_MEDIA.search(error.message):  # llama.cpp says so with a 500
        messages = with_less_media(body["messages"])
        return {**body, "messages": messages} if messages != body["messages"] else None
    if error.status not in (400, 422):  # and so it passes on what a template has raised
        return _without_ours(error.message, payload, body) if error.status == 500 else None
    if body.get("continue_final_message") and _UNKNOWN_PREFILL.search(error.message):
        # Without the field it might begin a new message, which would pass for the rest of this one.
        message = "This model's API cannot continue a final assistant message. Leave that out, or use another model."
        raise ApiError(400, message, UNSUPPORTED, param="messages")
    if error.code == CODE:
        return _within_context(error, payload, body, adapter, context) if "max_tokens" in payload.chosen else None
    if "max_tokens" in payload.chosen and (longest := _LONGEST_REPLY.search(error.message)):
        return _limited(body, int(longest[1]))
    may_rename = "max_tokens" in body and ("max_tokens" in payload.chosen or LIMIT_NAME in payload.chosen)
    if may_rename and "max_completion_tokens" in error.message:  # OpenAI's reasoning models know no other name
        return without(body, "max_tokens") | {"max_completion_tokens": body["max_tokens"]}
    if shorter := _without_ours(error.message, payload, body):
        return shorter
    for words, repair in _REPAIRS if payload.kind == "chat" else ():
        if words.search(error.message) and (messages := repair(body["messages"])) != body["messages"]:
            return body | {"messages": messages}
    # Some hosted APIs do not say which field they mind.
    return _without_ours(None, payload, body) if adapter.config.is_hosted else None


def _without_ours(complaint: str | None, payload: Payload, body: Json) -> Json | None:
    """The request less the fields of the proxy's own that the complaint names, or less all of them."""
    ours = [field for field, words in _DISPENSABLE if field in payload.chosen and words.search(complaint or field)]
    shorter = without(body, *ours)
    if "reasoning_content" in payload.chosen:
        named = [field for field in _OUR_REASONING if re.search(rf"\b{field}\b(?!.effort)", complaint or field)]
        shorter["messages"] = providers.without_in_messages(body["messages"], *named)
    return shorter if shorter != body else None


def _within_context(error: ApiError, payload: Payload, body: Json, adapter: Adapter, context: int) -> Json | None:
    stated = sizes_in(error.message)
    context = min(filter(None, (context, stated.context)), default=0)
    prompt = stated.prompt or _count(adapter, payload, body)
    if prompt and context:
        if prompt >= context and not stated.prompt:
            raise too_long(prompt, context, "Shorten it.", error)
        return _limited(body, context - prompt)
    limit = max((body[field] for field in LENGTH_FIELDS if field in body), default=0)
    return _limited(body, min(limit, context - payload.prompt_tokens if context else limit) // 2)


def _count(adapter: Adapter, payload: Payload, body: Json) -> int | None:
    if payload.prompt_tokens > MAX_COUNTED_BYTES // 4:  # its token ids would take long to parse
        return None
    try:
        counted = adapter.count_tokens(payload.kind, body)
    except (ApiError, MalformedOutput):
        return None
    return counted["count"] if counted else None


def _limited(body: Json, most: int) -> Json | None:
    lowered = {field: most for field in LENGTH_FIELDS if body.get(field, 0) > most}
    return body | lowered if lowered and most > 0 else None
