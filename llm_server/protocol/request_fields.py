"""Checks the fields of rerank, audio and image requests, and bounds those that decide how much an engine does."""

import re
from typing import Any

from llm_server.protocol import jsonio
from llm_server.protocol.bounds import MAX_INPUTS, MAX_QUERY_CHARACTERS, MAX_RANK_FIELDS, check_count
from llm_server.protocol.endpoints import ENDPOINTS, Kind
from llm_server.protocol.errors import bad_field
from llm_server.protocol.fields import optional, required
from llm_server.protocol.jsonio import Json

MAX_SPEECH_CHARACTERS = 4096
MAX_IMAGE_PROMPT_CHARACTERS = 32_000
_IMAGE_BOUNDS = (("n", 10), ("width", 4096), ("height", 4096), ("num_inference_steps", 200), ("steps", 200))
_LONGEST_SIDE = 4096
_FREE_TEXT = ("model", "user", "input", "prompt", "negative_prompt", "instructions", "ref_text")
_LINK = re.compile(r"\s*(file:|[a-z][a-z0-9+.-]{0,15}://)", re.IGNORECASE)


def check_fields(kind: Kind, body: Json, allow_media_urls: bool) -> int:
    """Changes `body` in place, and returns how many inputs it holds. Raises ApiError."""
    model_kind = ENDPOINTS[kind].model_kind
    if model_kind == "rerank":
        return _check_rerank(body)
    body.pop("output_path", None)  # some engines would write there
    for field, value in body.items():
        if not allow_media_urls and field not in _FREE_TEXT and _is_link(value):
            raise bad_field(field, "is a link. Send the file itself, or ask the admin to set allow_media_urls")
    if model_kind == "speech":
        _check_text(body, "input", MAX_SPEECH_CHARACTERS)
    elif model_kind == "image":
        _check_image(body)
    elif str(body.get("stream")).lower() == "true" and body.get("response_format") == "text":
        body["response_format"] = "json"  # the events are the same, and an engine's whole reply can be made into them
    return 1


def document_texts(body: Json) -> list[str]:
    fields = body.get("rank_fields") or ["text"]
    return [each if isinstance(each, str) else _text_of(each, fields) for each in body["documents"]]


def _text_of(document: Json, fields: list[str]) -> str:
    """The fields that count, in their order. Several are labelled, as Cohere does it."""
    values = {field: document[field] for field in fields if document.get(field) is not None}
    texts = {field: each if isinstance(each, str) else jsonio.dumps(each).decode() for field, each in values.items()}
    return "\n".join(f"{field}: {text}" if len(fields) > 1 else text for field, text in texts.items())


def _check_rerank(body: Json) -> int:
    query = required(body, "query", str)
    documents = required(body, "documents", list)
    if not 1 <= len(documents) <= MAX_INPUTS:
        raise bad_field("documents", f"must hold from 1 to {MAX_INPUTS} entries")
    check_count("query", len(query) * len(documents), MAX_QUERY_CHARACTERS, "characters, counted for each document")
    fields = optional(body, "rank_fields", list) or ["text"]
    check_count("rank_fields", fields, MAX_RANK_FIELDS)
    if not all(isinstance(field, str) for field in fields):
        raise bad_field("rank_fields", "must be a list of strings")
    for each in documents:
        if not (isinstance(each, str) or (isinstance(each, dict) and any(each.get(f) is not None for f in fields))):
            raise bad_field("documents", "must hold strings, or objects with a 'text' or one of the 'rank_fields'")
    most = optional(body, "max_tokens_per_doc", int)
    if most and all(len(text.encode(errors="replace")) <= most for text in document_texts(body)):
        del body["max_tokens_per_doc"]  # it would cut nothing, and some clients always send it
    if "top_k" in body:  # Voyage's name
        body.setdefault("top_n", body.pop("top_k"))
    if (optional(body, "top_n", int) or 0) < 0:
        raise bad_field("top_n", "cannot be negative")
    optional(body, "return_documents", bool)
    return len(documents)


def _check_text(body: Json, field: str, most: int) -> None:
    if not 1 <= len(required(body, field, str)) <= most:
        raise bad_field(field, f"must have from 1 to {most} characters")


def _check_image(body: Json) -> None:
    _check_text(body, "prompt", MAX_IMAGE_PROMPT_CHARACTERS)
    for field, most in _IMAGE_BOUNDS:
        if body.get(field) is not None and not _is_within(body[field], most):
            raise bad_field(field, f"must be a whole number from 1 to {most}")
    size = optional(body, "size", str) or "auto"
    sides = size.split("x")
    if size != "auto" and not (len(sides) == 2 and all(_is_within(side, _LONGEST_SIDE) for side in sides)):
        raise bad_field("size", f"must be 'auto' or WIDTHxHEIGHT, with sides of at most {_LONGEST_SIDE}")
    if body.get("response_format") not in (None, "b64_json"):
        raise bad_field("response_format", "must be 'b64_json', since a URL would lead to the engine")
    body["response_format"] = "b64_json"


def _is_within(number: Any, most: int) -> bool:
    """A form's numbers are text."""
    return bool(re.fullmatch("[0-9]{1,9}", str(number))) and 1 <= int(number) <= most


def _is_link(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_link, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(_LINK.match(value))
