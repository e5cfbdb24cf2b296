"""KoboldAI's and KoboldCpp's API. Its plain `generate` and its `model` are in webui.py, which has the same routes."""

from flask import Blueprint, Response

from llm_server.front.dialects import classic, token_counts
from llm_server.front.errors import answer_errors_with
from llm_server.front.exchange import Pulse
from llm_server.front.replies import json_response, place_comment, stream_response
from llm_server.front.visit import current_visit
from llm_server.wire import sse
from llm_server.wire.classic_request import DEFAULT_LENGTH, read_generation, read_genkey
from llm_server.wire.errors import ApiError
from llm_server.wire.plain_text import read_output

routes = Blueprint("kobold", __name__)
answer_errors_with(routes, classic.kobold_error)

# Clients switch on stop sequences, streaming and samplers by these numbers.
UNITED_VERSION = "1.2.5"
KOBOLDCPP_VERSION = "1.76"
GUESSED_CONTEXT = 2048  # for a backend that reports none; these clients need a number


class KoboldStream:
    """It ends by closing: a [DONE] would break its clients' parsers."""

    def __init__(self) -> None:
        self._finish_reason = "stop"

    def events(self, events: bytes) -> bytes:
        output = read_output(events)
        self._finish_reason = output.finish_reason or self._finish_reason
        return sse.named_event("message", {"token": output.text, "finish_reason": None}) if output.text else b""

    def pulse(self, pulse: Pulse) -> bytes:
        return place_comment(pulse)

    def end(self) -> bytes:
        return sse.named_event("message", {"token": "", "finish_reason": self._finish_reason})

    def error(self, error: ApiError) -> bytes:
        if classic.was_stopped_by_caller(error):
            return self.end()
        ending = {"token": classic.as_text(error), "finish_reason": "error", **error.openai_body()}
        return sse.named_event("message", ending)


@routes.post("/api/extra/generate/stream")
def generate_stream() -> Response:
    visit, renderer = current_visit(), KoboldStream()
    given = visit.json()
    try:
        return stream_response(visit.open(*read_generation(given), read_genkey(given)), renderer)
    except ApiError as error:
        if not classic.was_stopped_by_caller(error):
            raise
        return Response(renderer.end(), content_type="text/event-stream; charset=utf-8")


@routes.route("/api/extra/generate/check", methods=["GET", "POST"])
def text_so_far() -> Response:
    """Only the front that holds a request has its text."""
    visit, text = current_visit(), ""
    if wanted := classic.own_requests(visit, visit.json(allow_empty=True)):
        for exchange in reversed(visit.gateway.exchanges.values()):
            caller = exchange.ticket.caller
            if wanted.items() <= {"client": caller.id, "user": caller.user, "tag": exchange.tag}.items():
                text = exchange.transcript.text
                break
    return json_response({"results": [{"text": text}]})


@routes.post("/api/extra/abort")
def abort() -> Response:
    verdict = "true" if classic.stop_own_requests(current_visit()) else "false"
    return json_response({"success": verdict, "done": verdict})


@routes.post("/api/extra/tokencount")
@routes.post("/api/extra/tokenize")
def token_count() -> Response:
    counted = token_counts.count(current_visit())
    return json_response({"value": counted.count, "ids": counted.tokens} | token_counts.estimate_mark(counted))


@routes.get("/api/v1/info/version")
@routes.get("/api/latest/info/version")
def united_version() -> Response:
    return json_response({"result": UNITED_VERSION})


@routes.get("/api/extra/version")
def koboldcpp_version() -> Response:
    visit = current_visit()
    is_protected = visit.gateway.identifier.requires_key(visit.settings)
    return json_response({"result": "KoboldCpp", "version": KOBOLDCPP_VERSION, "protected": is_protected})


@routes.get("/api/v1/config/max_length")
@routes.get("/api/latest/config/max_length")
def max_length() -> Response:
    return json_response({"value": min(DEFAULT_LENGTH, current_visit().caller.max_output_tokens or DEFAULT_LENGTH)})


@routes.get("/api/v1/config/max_context_length")
@routes.get("/api/latest/config/max_context_length")
@routes.get("/api/extra/true_max_context_length")
def max_context_length() -> Response:
    visit = current_visit()
    return json_response(
        {"value": visit.gateway.catalog.context_length(classic.default_model(visit)) or GUESSED_CONTEXT}
    )
