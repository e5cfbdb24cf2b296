"""The HTTP routes of text-generation-webui's classic API. KoboldAI has `generate` and `model` in the same shape."""

from flask import Blueprint, Response

from llm_server.accounts.caller import key_in_headers
from llm_server.api.textgen import common, token_counts
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.fields import optional
from llm_server.server.context import current_context
from llm_server.server.errors import answer_errors_with
from llm_server.server.guards import public
from llm_server.server.responses import json_response

routes = Blueprint("webui", __name__)
answer_errors_with(routes, common.kobold_error)

HIDDEN_MODEL = "llm-server/protected-model"


@routes.post("/api/v1/generate")
@routes.post("/api/latest/generate")
def generate() -> Response:
    context = current_context()
    text, finish_reason = common.whole_text(common.open_generation(context))
    return json_response({"results": [{"text": text, "finish_reason": finish_reason}]})


@routes.get("/api/v1/model")
@routes.get("/api/latest/model")
@public
def model() -> Response:
    context = current_context()
    try:
        return json_response({"result": common.default_model(context)})
    except ApiError as error:
        if error.status != 401 or key_in_headers(context.environ):
            raise
        return json_response({"result": HIDDEN_MODEL})  # some clients connect without the key that they generate with


@routes.post("/api/v1/model")
def model_action() -> Response:
    context = current_context()
    action = optional(context.json(allow_empty=True), "action", str)
    if action == "list":
        return json_response(
            {"result": list(context.gateway.catalog.names_for(context.caller, context.settings, "chat"))}
        )
    if action not in (None, "", "info"):
        raise bad_field("action", "must be info or list, since others share these models. Name a 'model' per request")
    name = common.default_model(context)
    info = {"model_name": name, "lora_names": [], "shared.settings": {}, "shared.args": {}}
    return json_response({"result": info if action else name})


@routes.post("/api/v1/token-count")
def token_count() -> Response:
    counted = token_counts.count(current_context())
    return json_response({"results": [{"tokens": counted.count}]} | counted.estimate_mark)


@routes.post("/api/v1/stop-stream")
def stop_stream() -> Response:
    if common.stop_own_requests(current_context()):
        return json_response({"results": "success"})
    reason = "People may share your address or key. Name the request's genkey, or close its connection."
    return json_response({"results": "ignored", "reason": reason})
