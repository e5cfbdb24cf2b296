"""The two routes of Ollama's API that SillyTavern's Ollama type uses: the model list, and raw generation."""

from flask import Blueprint, Response

from llm_server.front.dialects import classic
from llm_server.front.errors import answer_errors_with
from llm_server.front.exchange import Exchange, Pulse
from llm_server.front.replies import json_response, stream_response
from llm_server.front.visit import current_visit
from llm_server.wire import jsonio
from llm_server.wire.body import optional
from llm_server.wire.classic_request import read_generation
from llm_server.wire.errors import ApiError, bad_field
from llm_server.wire.jsonio import Json
from llm_server.wire.plain_text import read_output

routes = Blueprint("ollama", __name__)
answer_errors_with(routes, lambda error: json_response({"error": error.message}, error.status))


class OllamaStream:
    """One line per write: SillyTavern loses the rest of a reply once two arrive together."""

    def __init__(self, exchange: Exchange) -> None:
        self._model = exchange.ticket.shown_model
        self._finish_reason = "stop"

    def events(self, events: bytes) -> bytes:
        output = read_output(events)
        self._finish_reason = output.finish_reason or self._finish_reason
        return self._line(response=output.text, done=False) if output.text else b""

    def pulse(self, pulse: Pulse) -> bytes:
        return self._line(response="", done=False)

    def end(self) -> bytes:
        return self._line(response="", done=True, done_reason=self._finish_reason)

    def error(self, error: ApiError) -> bytes:
        return self._line(response=classic.as_text(error), error=error.message)

    def _line(self, **fields: object) -> bytes:
        return jsonio.dumps({"model": self._model, **fields}) + b"\n"


@routes.get("/api/tags")
def list_models() -> Response:
    visit = current_visit()
    names = visit.gateway.catalog.names_for(visit.caller, visit.settings)
    return json_response({"models": [{"name": name, "model": name} for name in names]})


@routes.post("/api/generate")
def generate() -> Response:
    visit = current_visit()
    given = visit.json()
    if not optional(given, "raw", bool):
        raise bad_field("raw", "must be true. To have the chat template applied, use /v1/chat/completions")
    flat: Json = (optional(given, "options", dict) or {}) | {name: given.get(name) for name in ("model", "prompt")}
    is_plain = optional(given, "stream", bool) is False
    exchange = visit.open(*read_generation(flat))
    if not is_plain:
        return stream_response(exchange, OllamaStream(exchange), "application/x-ndjson")
    text, reason = classic.whole_text(exchange)
    return json_response({"model": exchange.ticket.shown_model, "response": text, "done": True, "done_reason": reason})
