"""Reads request bodies: what both protocols share."""

import base64
import json
from dataclasses import fields
from types import MappingProxyType
from typing import Any

import numpy as np
from aiohttp import web

from llm_server.engine.errors import InvalidRequest
from llm_server.engine.model_card import Prompt
from llm_server.engine.sampling import Sampling
from llm_server.protocol.endpoints import Kind
from llm_server.protocol.support import first_refused

Body = dict[str, Any]

MAX_EMBEDDING_INPUTS = 2048

OTHER_NAMES = MappingProxyType(
    {
        "max_tokens": ("max_completion_tokens", "max_new_tokens", "n_predict"),
        "repetition_penalty": ("repeat_penalty", "rep_pen"),
        "stop": ("stopping_strings",),
        "ignore_eos": ("ban_eos_token",),
    }
)


async def read_body(request: web.Request) -> Body:
    """The JSON object, without its nulls: a null means the same as leaving the key out."""
    try:
        body = json.loads(await request.read())
    except (ValueError, RecursionError):
        raise InvalidRequest("The body is not valid JSON.") from None
    if not isinstance(body, dict):
        raise InvalidRequest("The body must be a JSON object.")
    return {key: value for key, value in body.items() if value is not None}


def read_flag(body: Body, name: str, default: bool) -> bool:
    value = body.get(name)
    if value is not None and not isinstance(value, bool):
        raise InvalidRequest(f"`{name}` must be true or false.", name)
    return default if value is None else value


def read_object(body: Body, name: str) -> Body:
    value = body.get(name, {})
    if not isinstance(value, dict):
        raise InvalidRequest(f"`{name}` must be an object.", name)
    return value


def read_text(body: Body, name: str) -> str:
    value = body.get(name)
    if not isinstance(value, str):
        raise InvalidRequest(f"`{name}` must be a string.", name)
    return value


def read_prompts(body: Body, name: str) -> list[Prompt]:
    """A string, a list of token ids, or a list of either."""
    value = body.get(name)
    if isinstance(value, str) or (isinstance(value, list) and all(type(token) is int for token in value)):
        return [value]
    if isinstance(value, list) and all(isinstance(prompt, str | list) for prompt in value):
        return value
    raise InvalidRequest(f"`{name}` must be a string, a list of token ids, or a list of either.", name)


def read_sampling(body: Body, default_max_tokens: int | None) -> Sampling:
    _refuse_lacked_options(body)
    given = {field.name: body[field.name] for field in fields(Sampling) if field.name in body}
    for name, others in OTHER_NAMES.items():
        for other in others:
            if other in body:
                given.setdefault(name, body[other])
    if given.get("seed") == -1:  # front ends' word for a random seed
        del given["seed"]
    given["logit_bias"] = _read_logit_bias(body.get("logit_bias") or {})
    return Sampling(**{"max_tokens": default_max_tokens, **given})


def _refuse_lacked_options(body: Body) -> None:
    kind: Kind = "chat" if "messages" in body else "completion"  # the roles are checked with the template
    if name := first_refused("llm-server", kind, body | {"messages": []}) or ("suffix" if body.get("suffix") else None):
        message = f"This engine does not support `{name}`. Leave it out, or use an engine such as vLLM or llama.cpp."
        raise InvalidRequest(message, name, "unsupported_parameter")


def _read_logit_bias(value: Any) -> dict[int, float]:
    try:
        return {int(token): bias for token, bias in value.items()}
    except (AttributeError, ValueError):
        raise InvalidRequest("`logit_bias` must be an object from token ids to numbers.", "logit_bias") from None


def read_embedding_request(body: Body) -> tuple[list[Prompt], bool]:
    """The inputs, and whether the caller wants base64."""
    inputs = read_prompts(body, "input")
    if len(inputs) > MAX_EMBEDDING_INPUTS:
        raise InvalidRequest(f"`input` holds more than {MAX_EMBEDDING_INPUTS} texts. Send them in parts.", "input")
    if body.get("encoding_format", "float") not in ("float", "base64"):
        raise InvalidRequest('`encoding_format` must be "float" or "base64".', "encoding_format")
    return inputs, body.get("encoding_format") == "base64"


def encode_embedding(vector: list[float], as_base64: bool) -> list[float] | str:
    return base64.b64encode(np.array(vector, "<f4").tobytes()).decode() if as_base64 else vector
