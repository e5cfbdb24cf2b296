"""llama.cpp's own completion route, and the properties that its clients ask for first."""

from flask import Blueprint, Response, request

from llm_server.front.exchange import Exchange, Pulse
from llm_server.front.replies import json_response, place_comment, stream_response
from llm_server.front.visit import current_visit
from llm_server.wire import sse
from llm_server.wire.classic_request import read_completion
from llm_server.wire.errors import ApiError
from llm_server.wire.jsonio import Json
from llm_server.wire.plain_text import choices_in

routes = Blueprint("llama_cpp", __name__)


class LlamaCppStream:
    """Each choice ends in an event with `stop: true`, and there is no end marker."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._finish_reasons: dict[str, object] = {}

    def events(self, events: bytes) -> bytes:
        pieces = []
        for choice in choices_in(sse.chunks(events)):
            if choice.get("finish_reason"):
                self._finish_reasons[str(choice.get("index") or 0)] = choice["finish_reason"]
            if choice.get("text"):
                pieces.append(sse.event(_content(choice) | {"stop": False}))
        return b"".join(pieces)

    def pulse(self, pulse: Pulse) -> bytes:
        return place_comment(pulse)

    def end(self) -> bytes:
        return b"".join(
            sse.event({"index": index, "content": ""} | _ending(self._exchange, self._finish_reasons.get(str(index))))
            for index in range(self._exchange.ticket.request.sequences)
        )

    def error(self, error: ApiError) -> bytes:
        return sse.event(error.openai_body())


@routes.post("/completion")
def complete() -> Response:
    visit = current_visit()
    exchange = visit.open("completion", read_completion(visit.json()))
    if exchange.ticket.request.stream:
        return stream_response(exchange, LlamaCppStream(exchange))
    choices = choices_in([sse.parse(exchange.reply())])
    results = [_content(choice) | _ending(exchange, choice.get("finish_reason")) for choice in choices]
    return json_response(results[0] if len(results) == 1 else results)


@routes.get("/props")
def properties() -> Response:
    """The template is empty because a model's backends may each have their own."""
    visit = current_visit()
    model = visit.gateway.find_model(request.args.get("model"), visit.caller)
    defaults = {"n_ctx": visit.gateway.catalog.context_length(model) or 0}
    return json_response({"model_alias": model, "chat_template": "", "default_generation_settings": defaults})


def _content(choice: Json) -> Json:
    content = {"index": choice.get("index") or 0, "content": choice.get("text") or ""}
    if isinstance(logprobs := choice.get("logprobs"), dict) and logprobs.get("content"):
        content["completion_probabilities"] = logprobs["content"]
    return content


def _ending(exchange: Exchange, finish_reason: object) -> Json:
    assert exchange.usage is not None
    return {
        "stop": True,
        "stop_type": "limit" if finish_reason == "length" else "eos",
        "model": exchange.ticket.shown_model,
        "tokens_evaluated": exchange.usage.prompt,
        "tokens_predicted": exchange.usage.generated,
    }
