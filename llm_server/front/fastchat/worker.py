"""A FastChat worker's routes, served through the queue."""

from flask import Blueprint, Response, request

from llm_server.front import errands
from llm_server.front.errors import answer_errors_with
from llm_server.front.exchange import Exchange, Pulse
from llm_server.front.fastchat.credentials import identify_client
from llm_server.front.replies import json_response, stream_response
from llm_server.front.visit import Visit, current_visit
from llm_server.wire import frames, jsonio, sse
from llm_server.wire.body import optional
from llm_server.wire.errors import ApiError, MalformedOutput
from llm_server.wire.fastchat import requests as fastchat_requests
from llm_server.wire.fastchat.errors import failure_body
from llm_server.wire.jsonio import Json
from llm_server.wire.usage import Usage

routes = Blueprint("fastchat_worker", __name__)

GUESSED_CONTEXT = 4096  # FastChat's clients need a number
FRAMES_TYPE = "application/octet-stream"
_STREAM_ROUTE = "/worker_generate_stream"
_ROUTES_THAT_FAIL_WITH_200 = (_STREAM_ROUTE, "/worker_generate", "/worker_get_embeddings")
_KEY_AND_LIMIT_STATUSES = (401, 403, 429)


def _failure(error: ApiError) -> Response:
    """FastChat's API server reads a failure's message only from a 200, or from a whole frame."""
    is_hidden = request.path in _ROUTES_THAT_FAIL_WITH_200 and error.status not in _KEY_AND_LIMIT_STATUSES
    status = 200 if is_hidden else error.status
    if request.path == _STREAM_ROUTE:
        return Response(frames.frame(failure_body(error)), status, content_type=FRAMES_TYPE)
    return json_response(failure_body(error), status)


answer_errors_with(routes, _failure)
routes.before_request(lambda: identify_client(current_visit()))


class CumulativeStream:
    def __init__(self, exchange: Exchange, echo: str) -> None:
        self._exchange = exchange
        self._text = echo
        self._tokens = 0
        self._finish_reason = "stop"

    def events(self, events: bytes) -> bytes:
        before = self._tokens
        for chunk in sse.chunks(events):
            for choice in chunk.get("choices") or ():
                if text := _text_in(choice, "delta"):
                    self._text += text
                    self._tokens += 1
                self._finish_reason = choice.get("finish_reason") or self._finish_reason
        if self._tokens == before:
            return b""
        return frames.frame(_result(self._text, Usage(self._exchange.ticket.prompt_tokens, self._tokens), None))

    def pulse(self, pulse: Pulse) -> bytes:
        return frames.KEEP_ALIVE

    def end(self) -> bytes:
        return frames.frame(_result(self._text, self._exchange.usage or Usage(), self._finish_reason))

    def error(self, error: ApiError) -> bytes:
        return frames.frame(failure_body(error))


def _text_in(choice: Json, part: str) -> str:
    return choice.get("text") or (choice.get(part) or {}).get("content") or ""


def _result(text: str, usage: Usage, finish_reason: str | None) -> Json:
    counts = Usage(usage.prompt, usage.generated).openai_form()
    reason = finish_reason if finish_reason in (None, "length") else "stop"  # its clients accept no other
    return {"text": text, "error_code": 0, "usage": counts, "finish_reason": reason}


@routes.post(_STREAM_ROUTE)
def generate_stream() -> Response:
    visit = current_visit()
    kind, body, echo = fastchat_requests.read_generation(visit.json())
    exchange = visit.open(kind, body | {"stream": True})
    return stream_response(exchange, CumulativeStream(exchange, echo), FRAMES_TYPE)


@routes.post("/worker_generate")
def generate() -> Response:
    visit = current_visit()
    kind, body, echo = fastchat_requests.read_generation(visit.json())
    exchange = visit.open(kind, body)
    choices = jsonio.loads(exchange.reply())["choices"]
    if not choices or not isinstance(choices[0], dict):
        raise MalformedOutput("the reply has no choices")
    text, reason = echo + _text_in(choices[0], "message"), choices[0].get("finish_reason") or "stop"
    return json_response(_result(text, exchange.usage or Usage(), reason))


@routes.post("/worker_get_embeddings")
def get_embeddings() -> Response:
    visit = current_visit()
    given = visit.json()
    body = {field: given[field] for field in ("model", "input", "encoding_format") if given.get(field) is not None}
    exchange = visit.open("embedding", body)
    try:
        items = sorted(jsonio.loads(exchange.reply())["data"], key=lambda item: item.get("index", 0))
        vectors = [item["embedding"] for item in items]
    except (AttributeError, KeyError, TypeError):
        raise MalformedOutput("the reply holds no list of embeddings") from None
    return json_response({"embedding": vectors, "token_num": (exchange.usage or Usage()).prompt})


@routes.post("/count_token")
def count_token() -> Response:
    visit = current_visit()
    given = visit.json()
    kind, body = fastchat_requests.read_prompt(given)
    counted = errands.count_tokens(visit.gateway, visit.caller, kind, body | {"model": given.get("model")})
    return json_response({"count": counted.count, "error_code": 0})


@routes.post("/model_details")
def model_details() -> Response:
    visit = current_visit()
    return json_response({"context_length": visit.gateway.catalog.context_length(_model(visit)) or GUESSED_CONTEXT})


@routes.post("/worker_get_conv_template")
def get_conv_template() -> Response:
    return json_response({"conv": fastchat_requests.conversation_template()})


@routes.post("/worker_get_status")
def get_status() -> Response:
    visit = current_visit()
    catalog = visit.gateway.catalog
    backends = catalog.backends.values()
    return json_response(
        {
            "model_names": list(catalog.names_for(visit.caller, visit.settings)),
            "speed": max(1, sum(backend.available for backend in backends)),
            "queue_length": catalog.waiting + sum(backend.busy for backend in backends),
        }
    )


def _model(visit: Visit) -> str:
    return visit.gateway.find_model(optional(visit.json(allow_empty=True), "model", str), visit.caller)
