"""The HTTP routes of text-generation-webui's classic API. KoboldAI has `generate` and `model` in the same shape."""

from flask import Blueprint, Response

from llm_server.front.dialects import classic, token_counts
from llm_server.front.errors import answer_errors_with
from llm_server.front.identity import key_in_headers
from llm_server.front.replies import json_response
from llm_server.front.visit import current_visit
from llm_server.wire.body import optional
from llm_server.wire.classic_request import read_generation, read_genkey
from llm_server.wire.errors import ApiError, bad_field

routes = Blueprint("webui", __name__)
answer_errors_with(routes, classic.kobold_error)

HIDDEN_MODEL = "llm-server/protected-model"


@routes.post("/api/v1/generate")
@routes.post("/api/latest/generate")
def generate() -> Response:
    visit = current_visit()
    given = visit.json()
    text, finish_reason = classic.whole_text(visit.open(*read_generation(given), read_genkey(given)))
    return json_response({"results": [{"text": text, "finish_reason": finish_reason}]})


@routes.get("/api/v1/model")
@routes.get("/api/latest/model")
def model() -> Response:
    visit = current_visit()
    try:
        return json_response({"result": classic.default_model(visit)})
    except ApiError as error:
        if error.status != 401 or key_in_headers(visit.environ):
            raise
        return json_response({"result": HIDDEN_MODEL})  # some clients connect without the key that they generate with


@routes.post("/api/v1/model")
def model_action() -> Response:
    visit = current_visit()
    action = optional(visit.json(allow_empty=True), "action", str)
    if action == "list":
        return json_response({"result": list(visit.gateway.catalog.names_for(visit.caller, visit.settings))})
    if action not in (None, "", "info"):
        raise bad_field("action", "must be info or list, since others share these models. Name a 'model' per request")
    name = classic.default_model(visit)
    info = {"model_name": name, "lora_names": [], "shared.settings": {}, "shared.args": {}}
    return json_response({"result": info if action else name})


@routes.post("/api/v1/token-count")
def token_count() -> Response:
    counted = token_counts.count(current_visit())
    return json_response({"results": [{"tokens": counted.count}]} | token_counts.estimate_mark(counted))


@routes.post("/api/v1/stop-stream")
def stop_stream() -> Response:
    if classic.stop_own_requests(current_visit()):
        return json_response({"results": "success"})
    reason = "People may share your address or key. Name the request's genkey, or close its connection."
    return json_response({"results": "ignored", "reason": reason})
