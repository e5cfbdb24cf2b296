"""OpenAI's API. It is the inside form, so events pass as bytes."""

from collections.abc import Mapping
from types import MappingProxyType

from flask import Blueprint, Response, request

from llm_server.front.catalog import unknown_model
from llm_server.front.exchange import Exchange, Pulse
from llm_server.front.replies import json_response, place_comment, stream_response
from llm_server.front.visit import Visit, current_visit
from llm_server.wire import sse
from llm_server.wire.classic_request import read_completion
from llm_server.wire.errors import ApiError
from llm_server.wire.jsonio import Json
from llm_server.wire.request import Kind

routes = Blueprint("openai", __name__)

KINDS: Mapping[str, Kind] = MappingProxyType(
    {"/v1/chat/completions": "chat", "/v1/completions": "completion", "/v1/embeddings": "embedding"}
)


class OpenAIStream:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    def events(self, events: bytes) -> bytes:
        return events

    def pulse(self, pulse: Pulse) -> bytes:
        return place_comment(pulse)

    def end(self) -> bytes:
        wants_usage = self._exchange.ticket.request.wants_usage
        return sse.event(self._exchange.usage_chunk()) + sse.DONE if wants_usage else sse.DONE

    def error(self, error: ApiError) -> bytes:
        return sse.event(error.openai_body())


@routes.post("/v1/chat/completions")
@routes.post("/v1/completions")
@routes.post("/v1/embeddings")
def generate_view() -> Response:
    """Flask answers other methods on these routes. A POST reaches `generate` by the shortcut in app.py."""
    return generate(current_visit(), KINDS[request.path])


def generate(visit: Visit, kind: Kind) -> Response:
    body = visit.json()
    if kind == "completion" and "api_type" in body:  # SillyTavern, with each sampler under several names
        body = read_completion(body)
    exchange = visit.open(kind, body)
    if exchange.ticket.request.stream:
        return stream_response(exchange, OpenAIStream(exchange))
    return json_response(exchange.reply())


@routes.get("/v1/models")
@routes.get("/v1/model/list")  # TabbyAPI
def list_models() -> Response:
    visit = current_visit()
    names = visit.gateway.catalog.names_for(visit.caller, visit.settings)
    return json_response({"object": "list", "data": [_entry(visit, *pair) for pair in names.items()]})


@routes.get("/v1/models/<path:name>")
def get_model(name: str) -> Response:
    visit = current_visit()
    try:
        model = visit.gateway.find_model(name, visit.caller)
    except ApiError as error:
        if error.code != "model_not_allowed":
            raise
        raise unknown_model(name, visit.gateway.catalog.names_for(visit.caller, visit.settings)) from None
    return json_response(_entry(visit, name, model))


def _entry(visit: Visit, name: str, model: str) -> Json:
    context = visit.gateway.catalog.context_length(model)
    return {"id": name, "object": "model", "created": 0, "owned_by": "llm-server", "max_model_len": context}
