"""KoboldAI's and KoboldCpp's API. Its plain `generate` and its `model` are in webui.py, which has the same routes."""

from flask import Blueprint, Response

from llm_server.api.textgen import common, token_counts
from llm_server.api.textgen.output import read_output
from llm_server.api.textgen.request import DEFAULT_LENGTH
from llm_server.gateway.attempt import KeepAlive
from llm_server.gateway.refusals import StoppedByCaller
from llm_server.protocol import sse
from llm_server.protocol.errors import ApiError
from llm_server.server.context import current_context
from llm_server.server.errors import answer_errors_with
from llm_server.server.guards import public
from llm_server.server.responses import json_response, place_comment, stream_response

routes = Blueprint("kobold", __name__)
answer_errors_with(routes, common.kobold_error)

# Clients switch on stop sequences, streaming and samplers by these numbers.
UNITED_VERSION = "1.2.5"
KOBOLDCPP_VERSION = "1.76"
GUESSED_CONTEXT = 2048  # for a backend that reports none; these clients need a number


class KoboldStream:
    """KoboldCpp's stream. It ends by closing: a [DONE] would break its clients' parsers."""

    def __init__(self) -> None:
        self._finish_reason = "stop"

    def events(self, events: bytes) -> bytes:
        output = read_output(events)
        self._finish_reason = output.finish_reason or self._finish_reason
        return sse.named_event("message", {"token": output.text, "finish_reason": None}) if output.text else b""

    def keep_alive(self, keep_alive: KeepAlive) -> bytes:
        return place_comment(keep_alive)

    def end(self) -> bytes:
        return sse.named_event("message", {"token": "", "finish_reason": self._finish_reason})

    def error(self, error: ApiError) -> bytes:
        if isinstance(error, StoppedByCaller):
            return self.end()
        ending = {"token": common.as_text(error), "finish_reason": "error", **error.openai_body()}
        return sse.named_event("message", ending)


@routes.post("/api/extra/generate/stream")
def generate_stream() -> Response:
    context, renderer = current_context(), KoboldStream()
    try:
        return stream_response(common.open_generation(context), renderer)
    except StoppedByCaller:
        return Response(renderer.end(), content_type="text/event-stream; charset=utf-8")


@routes.route("/api/extra/generate/check", methods=["GET", "POST"])
def text_so_far() -> Response:
    """The text of the caller's running request. Only the front that holds the request has it."""
    context, text = current_context(), ""
    context.count_poll()
    if wanted := common.own_requests(context, context.json(allow_empty=True)):
        matching = context.gateway.requests.matching(wanted)
        text = matching[-1].transcript.text if matching else ""
    return json_response({"results": [{"text": text}]})


@routes.post("/api/extra/abort")
def abort() -> Response:
    verdict = "true" if common.stop_own_requests(current_context()) else "false"
    return json_response({"success": verdict, "done": verdict})


@routes.post("/api/extra/tokencount")
@routes.post("/api/extra/tokenize")
def token_count() -> Response:
    counted = token_counts.count(current_context())
    return json_response({"value": counted.count, "ids": counted.tokens} | counted.estimate_mark)


@routes.get("/api/v1/info/version")
@routes.get("/api/latest/info/version")
@public
def united_version() -> Response:
    return json_response({"result": UNITED_VERSION})


@routes.get("/api/extra/version")
@public
def koboldcpp_version() -> Response:
    context = current_context()
    is_protected = context.gateway.identifier.requires_key(context.settings)
    return json_response({"result": "KoboldCpp", "version": KOBOLDCPP_VERSION, "protected": is_protected})


@routes.get("/api/v1/config/max_length")
@routes.get("/api/latest/config/max_length")
def max_length() -> Response:
    return json_response({"value": min(DEFAULT_LENGTH, current_context().caller.max_output_tokens or DEFAULT_LENGTH)})


@routes.get("/api/v1/config/max_context_length")
@routes.get("/api/latest/config/max_context_length")
@routes.get("/api/extra/true_max_context_length")
def max_context_length() -> Response:
    context = current_context()
    return json_response(
        {"value": context.gateway.catalog.context_length(common.default_model(context)) or GUESSED_CONTEXT}
    )
