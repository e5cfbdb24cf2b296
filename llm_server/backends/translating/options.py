"""Reads an OpenAI request for an engine with a protocol of its own."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from llm_server.protocol.errors import bad_field
from llm_server.protocol.fields import optional
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import LENGTH_FIELDS
from llm_server.protocol.support import unsupported

# Name -> type, least, most, and the value that means "not in use". These engines answer a bad value with a 500.
_SAMPLERS: Mapping[str, tuple[type, float, float, float | None]] = MappingProxyType(
    {
        "temperature": (float, 0, 100, None),
        "top_p": (float, 0, 1, None),
        "top_k": (int, -1, 2**31 - 1, None),
        "min_p": (float, 0, 1, 0),
        "typical_p": (float, 0, 1, 1),
        "presence_penalty": (float, -2, 2, 0),
        "frequency_penalty": (float, -2, 2, 0),
        "repetition_penalty": (float, 0.01, 100, 1),
        "seed": (int, -(2**63), 2**63 - 1, -1),
        "min_tokens": (int, 0, 2**31 - 1, 0),
    }
)


def read_samplers(body: Json) -> Json:
    """Those in use, under vLLM's names."""
    samplers: Json = {}
    for name, (expected, least, most, unused) in _SAMPLERS.items():
        value: Any = optional(body, name, expected)
        if value is None or value == unused:
            continue
        if not least <= value <= most:
            raise bad_field(name, f"must be from {least} to {most}")
        samplers[name] = value
    if samplers.get("top_k") == 0:
        samplers["top_k"] = -1
    if optional(body, "ignore_eos", bool):
        samplers["ignore_eos"] = True
    if tokens := optional(body, "stop_token_ids", list):
        if not all(type(token) is int and token >= 0 for token in tokens):
            raise bad_field("stop_token_ids", "must be a list of token ids")
        samplers["stop_token_ids"] = tokens
    stop = body.get("stop") or []
    if stop := [text for text in ([stop] if isinstance(stop, str) else stop) if text]:
        samplers["stop"] = stop
    return samplers


def read_length(body: Json) -> int | None:
    return next((body[field] for field in LENGTH_FIELDS if field in body), None)


def read_texts(engine: str, body: Json, field: str) -> list[str]:
    given = body.get(field)
    texts: list[Any] = given if isinstance(given, list) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise unsupported(engine, f"anything but text in '{field}'", field)
    if not all(texts):
        raise bad_field(field, "must not be empty")
    return texts


def read_prompt(engine: str, body: Json) -> str:
    first, *others = read_texts(engine, body, "prompt")
    if others:
        raise unsupported(engine, "several prompts in one request", "prompt")
    return first


def read_content(engine: str, message: Json, where: str, images: list[Any] | None = None) -> str:
    """A message's text. Image parts go into `images`, or are refused if there is none."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    texts = []
    for part in content:
        if isinstance(text := part if isinstance(part, str) else part.get("text"), str):
            texts.append(text)
        elif images is not None and part.get("type") == "image_url":
            images.append(part.get("image_url"))
        else:
            raise unsupported(engine, f"content of type {str(part.get('type'))[:50]!r}", f"{where}.content")
    return "\n".join(texts)


def read_role(message: Json) -> str:
    return "system" if message["role"] == "developer" else str(message["role"])


def read_text_chat(engine: str, body: Json) -> tuple[list[Json], str]:
    """The messages as plain text, and the start of the reply if the last one is to be continued."""
    messages = []
    for index, message in enumerate(body["messages"]):
        where = f"messages[{index}]"
        if message.get("tool_calls") or message["role"] in ("tool", "function"):
            raise unsupported(engine, "tool calls", where)
        messages.append({"role": read_role(message), "content": read_content(engine, message, where)})
    is_open = body.get("continue_final_message") and messages[-1]["role"] == "assistant"
    return (messages[:-1], messages[-1]["content"]) if is_open else (messages, "")
