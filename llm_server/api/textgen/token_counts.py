"""Token counts, under each name that a client asks for them by."""

from flask import Blueprint, Response

from llm_server.api.textgen.request import read_input
from llm_server.gateway.count_tokens import TokenCount
from llm_server.protocol.fields import optional
from llm_server.server.context import RequestContext, current_context
from llm_server.server.responses import json_response

routes = Blueprint("token_counts", __name__)

_SPECIAL_TOKEN_FLAGS = ("add_special_tokens", "add_special", "add_bos_token", "special")
_TEMPLATE_FIELDS = ("tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message")


@routes.post("/tokenize")  # vLLM and llama.cpp
@routes.post("/v1/tokenize")  # Aphrodite
@routes.post("/v1/internal/encode")  # text-generation-webui
@routes.post("/v1/token/encode")  # TabbyAPI
def tokenize() -> Response:
    counted = count(current_context())
    reply = {"count": counted.count, "length": counted.count, "tokens": counted.tokens}
    return json_response(reply | counted.estimate_mark)


def count(context: RequestContext) -> TokenCount:
    given = context.json()
    text_field = next((field for field in ("prompt", "content", "text") if given.get(field) is not None), "prompt")
    kind, body = read_input(given, text_field)
    if kind == "chat":
        body |= {field: given[field] for field in _TEMPLATE_FIELDS if field in given}
    elif flag := next((flag for flag in _SPECIAL_TOKEN_FLAGS if given.get(flag) is not None), None):
        body["add_special_tokens"] = optional(given, flag, bool)
    elif text_field == "content":
        body["add_special_tokens"] = False  # llama.cpp's default
    return context.gateway.count_tokens(context.caller, kind, body)
