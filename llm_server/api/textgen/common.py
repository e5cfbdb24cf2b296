"""What the routes of KoboldAI, text-generation-webui and llama.cpp share: errors, default lengths and stopping."""

import math

from flask import Response

from llm_server.api.textgen.output import read_output
from llm_server.api.textgen.request import DEFAULT_LENGTH, read_generation, read_genkey
from llm_server.gateway.core import Gateway
from llm_server.gateway.inference import Inference
from llm_server.gateway.refusals import StoppedByCaller
from llm_server.protocol.errors import ApiError
from llm_server.protocol.fields import optional
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import LENGTH_FIELDS, Kind
from llm_server.server.context import RequestContext
from llm_server.server.responses import json_response


def kobold_error(error: ApiError) -> Response:
    """KoboldAI's `detail`, and the `error` that SillyTavern reads in its place when it streams."""
    kinds = {400: "bad_input", 401: "unauthorized", 429: "service_unavailable", 503: "service_unavailable"}
    detail = {"msg": error.message, "type": kinds.get(error.status, error.code or "error")}
    return json_response({"detail": detail, **error.openai_body()}, error.status)


def as_text(error: ApiError) -> str:
    """An error as text, for front ends that read nothing else and would show a broken reply as a whole one."""
    return f"\n\n[Error: {error.message}]"


def open_generation(context: RequestContext) -> Inference:
    given = context.json()
    return context.open(*generation_in(context.gateway, given))


def generation_in(gateway: Gateway, given: Json) -> tuple[Kind, Json, str]:
    """A request's kind, its body in the inside form, and its genkey."""
    kind, body = read_generation(given)
    if kind == "completion":
        body = with_default_length(gateway, body, DEFAULT_LENGTH)
    return kind, body, read_genkey(given)


def with_default_length(gateway: Gateway, body: Json, length: int) -> Json:
    """The request with `length` as its limit, unless it has a limit or names an alias that has one."""
    defaults = gateway.catalog.defaults_for(optional(body, "model", str), gateway.settings.current)
    is_set = any(fields.get(name) is not None for fields in (body, defaults) for name in LENGTH_FIELDS)
    return body if is_set else body | {"max_tokens": length}


def own_requests(context: RequestContext, given: Json) -> dict[str, str] | None:
    """What a request must match to be the one that this caller means. None if that could be another person's."""
    caller = context.caller.as_user_in({"user": optional(given, "user", str)})
    owner = {"client": caller.id, "person": caller.principal.person}
    if genkey := read_genkey(given):
        return owner | {"tag": genkey}
    return owner if caller.is_one_person else None


def stop_own_requests(context: RequestContext) -> bool:
    if (match := own_requests(context, context.json(allow_empty=True))) is not None:
        context.gateway.cancel(context.caller, "You stopped this request.", **match)
    return match is not None


def whole_text(inference: Inference) -> tuple[str, str]:
    """The text of a streamed inference, and why it ended."""
    texts, finish_reason = [], "stop"
    try:
        for item in inference.events(math.inf, math.inf):
            if isinstance(item, bytes):
                output = read_output(item)
                texts.append(output.text)
                finish_reason = output.finish_reason or finish_reason
    except StoppedByCaller:
        pass  # it then ends normally. The admin's cancel is an error
    return "".join(texts), finish_reason


def default_model(context: RequestContext) -> str:
    """The model that a request gets when it names none. These protocols know only that one."""
    return context.gateway.find_model(None, context.caller)
