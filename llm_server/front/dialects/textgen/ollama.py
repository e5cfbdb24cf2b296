"""The two routes of Ollama's API that SillyTavern's Ollama type uses: the model list, and raw generation."""

from flask import Blueprint, Response

from llm_server.front.dialects.textgen import common
from llm_server.front.dialects.textgen.output import read_output
from llm_server.front.dialects.textgen.request import read_generation
from llm_server.front.http.context import current_context
from llm_server.front.http.errors import answer_errors_with
from llm_server.front.http.responses import json_response, stream_response
from llm_server.front.inference.lifecycle import Inference, KeepAlive
from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.fields import optional
from llm_server.protocol.jsonio import Json

routes = Blueprint("ollama", __name__)
answer_errors_with(routes, lambda error: json_response({"error": error.message}, error.status))


class OllamaStream:
    """One line per write: SillyTavern loses the rest of a reply once two arrive together."""

    def __init__(self, inference: Inference) -> None:
        self._model = inference.prepared.shown_model
        self._finish_reason = "stop"

    def events(self, events: bytes) -> bytes:
        output = read_output(events)
        self._finish_reason = output.finish_reason or self._finish_reason
        return self._line(response=output.text, done=False) if output.text else b""

    def keep_alive(self, keep_alive: KeepAlive) -> bytes:
        return self._line(response="", done=False)

    def end(self) -> bytes:
        return self._line(response="", done=True, done_reason=self._finish_reason)

    def error(self, error: ApiError) -> bytes:
        return self._line(response=common.as_text(error), error=error.message)

    def _line(self, **fields: object) -> bytes:
        return jsonio.dumps({"model": self._model, **fields}) + b"\n"


@routes.get("/api/tags")
def list_models() -> Response:
    context = current_context()
    names = context.gateway.catalog.names_for(context.caller, context.settings)
    return json_response({"models": [{"name": name, "model": name} for name in names]})


@routes.post("/api/generate")
def generate() -> Response:
    context = current_context()
    given = context.json()
    if not optional(given, "raw", bool):
        raise bad_field("raw", "must be true. To have the chat template applied, use /v1/chat/completions")
    flat: Json = (optional(given, "options", dict) or {}) | {name: given.get(name) for name in ("model", "prompt")}
    is_plain = optional(given, "stream", bool) is False
    inference = context.open(*read_generation(flat))
    if not is_plain:
        return stream_response(inference, OllamaStream(inference), "application/x-ndjson")
    text, reason = common.whole_text(inference)
    return json_response(
        {"model": inference.prepared.shown_model, "response": text, "done": True, "done_reason": reason}
    )
