"""OpenAI's API. It is the inside form, so events pass as bytes."""

from flask import Blueprint, Response, request

from llm_server.api.anthropic import models as anthropic
from llm_server.api.textgen.common import default_model
from llm_server.api.textgen.output import choices_in
from llm_server.api.textgen.request import read_completion
from llm_server.gateway.attempt import KeepAlive
from llm_server.gateway.catalog import unknown_model
from llm_server.gateway.inference import Inference
from llm_server.protocol import sse
from llm_server.protocol.endpoints import ENDPOINTS
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind
from llm_server.server.context import RequestContext, current_context
from llm_server.server.responses import json_response, parts_response, place_comment, stream_response

routes = Blueprint("openai", __name__)


class OpenAIStream:
    def __init__(self, inference: Inference) -> None:
        self._inference = inference

    def events(self, events: bytes) -> bytes:
        return events

    def keep_alive(self, keep_alive: KeepAlive) -> bytes:
        return place_comment(keep_alive)

    def end(self) -> bytes:
        wants_usage = self._inference.prepared.request.wants_usage
        return self.events(sse.event(self._inference.usage_chunk())) + sse.DONE if wants_usage else sse.DONE

    def error(self, error: ApiError) -> bytes:
        return sse.event(error.openai_body())


class _InfillStream(OpenAIStream):
    def events(self, events: bytes) -> bytes:
        return b"".join(sse.event(_as_a_chat(chunk, "delta")) for chunk in sse.chunks(events))


def _as_a_chat(reply: Json, part: str) -> Json:
    choices = [
        {
            "index": choice.get("index") or 0,
            part: {"role": "assistant", "content": choice.get("text") or ""},
            "finish_reason": choice.get("finish_reason"),
        }
        for choice in choices_in([reply])
    ]
    return reply | {"object": "chat.completion" if part == "message" else "chat.completion.chunk", "choices": choices}


@routes.post("/v1/fim/completions")
def fill_in() -> Response:
    """Mistral's route, which takes a completion and answers as a chat."""
    context = current_context()
    body = context.json()
    body["suffix"] = body.get("suffix") or "\n"  # at the end of a file
    if "random_seed" in body:
        body["seed"] = body.pop("random_seed")
    inference = context.open("completion", body, chosen=["max_tokens"])
    del body
    if inference.prepared.request.stream:
        return stream_response(inference, _InfillStream(inference))
    return json_response(_as_a_chat(sse.parse(inference.reply()), "message"))


def generate(kind: Kind, deployment: str = "") -> Response:
    """Azure's clients name the model as a `deployment` in the path."""
    context = current_context()
    inference = _open(context, kind, {"model": deployment} if deployment else {})
    if not ENDPOINTS[kind].generates_text:
        return parts_response(context, inference)
    if inference.prepared.request.stream:
        return stream_response(inference, OpenAIStream(inference))
    return json_response(inference.reply())


def _open(context: RequestContext, kind: Kind, in_path: Json) -> Inference:
    """Apart from the view, so that the parsed body is gone while the request waits."""
    if ENDPOINTS[kind].is_multipart:
        fields, uploads = context.form(ENDPOINTS[kind].input_field)
        return context.open(kind, fields | in_path, uploads=uploads)
    body = context.json()
    if kind == "completion" and "api_type" in body:  # SillyTavern, with each sampler under several names
        body = read_completion(body)
    return context.open(kind, body | in_path)


for _kind, _endpoint in ENDPOINTS.items():
    _azures = "/openai/deployments/<path:deployment>" + _endpoint.path.removeprefix("/v1")
    for _path in (_endpoint.path, *_endpoint.other_paths, _azures):
        routes.add_url_rule(_path, _path.replace("/", "_"), generate, methods=["POST"], defaults={"kind": _kind})


@routes.get("/v1/models")
@routes.get("/v1/model/list")  # TabbyAPI
def list_models() -> Response:
    context = current_context()
    names = context.gateway.catalog.names_for(context.caller, context.settings)
    entries = [_entry(context, *pair) for pair in names.items()]
    if anthropic.VERSION_HEADER in request.headers:
        return json_response(anthropic.page(entries, request.args))
    return json_response({"object": "list", "data": entries})


@routes.get("/v1/models/<path:name>")
def get_model(name: str) -> Response:
    context = current_context()
    try:
        model = context.gateway.find_model(name, context.caller)
    except ApiError as error:
        if error.code != "model_not_allowed":
            raise
        raise unknown_model(name, context.gateway.catalog.names_for(context.caller, context.settings)) from None
    entry = _entry(context, name, model)
    return json_response(anthropic.described(entry) if anthropic.VERSION_HEADER in request.headers else entry)


@routes.get("/v1/internal/model/info", defaults={"field": "model_name"})  # text-generation-webui
@routes.get("/v1/model", defaults={"field": "id"})  # TabbyAPI
@routes.get("/info", defaults={"field": "model_id"})  # Hugging Face
def name_default_model(field: str) -> Response:
    """SillyTavern asks one of these before it calls a server connected."""
    return json_response({field: default_model(current_context())})


def _entry(context: RequestContext, name: str, model: str) -> Json:
    catalog = context.gateway.catalog
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "llm-server",
        "max_model_len": catalog.context_length(model),
        "kind": catalog.kind_of(model),
    }
