"""OpenAI's API. It is the inside form, so events pass as bytes."""

from collections.abc import Mapping
from types import MappingProxyType

from flask import Blueprint, Response, request

from llm_server.front.catalog import unknown_model
from llm_server.front.dialects.textgen.request import read_completion
from llm_server.front.http.context import RequestContext, current_context
from llm_server.front.http.responses import json_response, place_comment, stream_response
from llm_server.front.inference.lifecycle import Inference, KeepAlive
from llm_server.protocol import sse
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind

routes = Blueprint("openai", __name__)

KINDS: Mapping[str, Kind] = MappingProxyType(
    {"/v1/chat/completions": "chat", "/v1/completions": "completion", "/v1/embeddings": "embedding"}
)


class OpenAIStream:
    def __init__(self, inference: Inference) -> None:
        self._inference = inference

    def events(self, events: bytes) -> bytes:
        return events

    def keep_alive(self, keep_alive: KeepAlive) -> bytes:
        return place_comment(keep_alive)

    def end(self) -> bytes:
        wants_usage = self._inference.prepared.request.wants_usage
        return sse.event(self._inference.usage_chunk()) + sse.DONE if wants_usage else sse.DONE

    def error(self, error: ApiError) -> bytes:
        return sse.event(error.openai_body())


@routes.post("/v1/chat/completions")
@routes.post("/v1/completions")
@routes.post("/v1/embeddings")
def generate() -> Response:
    context, kind = current_context(), KINDS[request.path]
    body = context.json()
    if kind == "completion" and "api_type" in body:  # SillyTavern, with each sampler under several names
        body = read_completion(body)
    inference = context.open(kind, body)
    if inference.prepared.request.stream:
        return stream_response(inference, OpenAIStream(inference))
    return json_response(inference.reply())


@routes.get("/v1/models")
@routes.get("/v1/model/list")  # TabbyAPI
def list_models() -> Response:
    context = current_context()
    names = context.gateway.catalog.names_for(context.caller, context.settings)
    return json_response({"object": "list", "data": [_entry(context, *pair) for pair in names.items()]})


@routes.get("/v1/models/<path:name>")
def get_model(name: str) -> Response:
    context = current_context()
    try:
        model = context.gateway.find_model(name, context.caller)
    except ApiError as error:
        if error.code != "model_not_allowed":
            raise
        raise unknown_model(name, context.gateway.catalog.names_for(context.caller, context.settings)) from None
    return json_response(_entry(context, name, model))


def _entry(context: RequestContext, name: str, model: str) -> Json:
    length = context.gateway.catalog.context_length(model)
    return {"id": name, "object": "model", "created": 0, "owned_by": "llm-server", "max_model_len": length}
