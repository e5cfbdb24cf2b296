"""A FastChat worker's routes, served through the queue."""

from flask import Blueprint, Response, request

from llm_server.api.fastchat import request as fastchat_requests
from llm_server.api.fastchat.credentials import identify_client
from llm_server.api.textgen.common import with_default_length
from llm_server.gateway.attempt import KeepAlive
from llm_server.gateway.inference import Inference
from llm_server.protocol import frames, jsonio, sse
from llm_server.protocol.errors import ApiError, MalformedOutput
from llm_server.protocol.fastchat_errors import failure_body
from llm_server.protocol.fields import optional
from llm_server.protocol.jsonio import Json
from llm_server.protocol.usage import Usage
from llm_server.server.context import RequestContext, current_context
from llm_server.server.errors import answer_errors_with
from llm_server.server.guards import guarded_by
from llm_server.server.responses import json_response, stream_response, vectors_response

routes = guarded_by(identify_client)(Blueprint("fastchat_worker", __name__))

GUESSED_CONTEXT = 4096  # FastChat's clients need a number
FRAMES_TYPE = "application/octet-stream"
_STREAM_ROUTE = "/worker_generate_stream"
_ROUTES_THAT_FAIL_WITH_200 = (_STREAM_ROUTE, "/worker_generate", "/worker_get_embeddings")
_KEY_AND_LIMIT_STATUSES = (401, 403, 429)


def _failure(error: ApiError) -> Response:
    """FastChat's API server reads a failure's message only from a 200, or from a whole frame."""
    path = request.path.rstrip("/")
    is_hidden = path in _ROUTES_THAT_FAIL_WITH_200 and error.status not in _KEY_AND_LIMIT_STATUSES
    status = 200 if is_hidden else error.status
    if path == _STREAM_ROUTE:
        return Response(frames.frame(failure_body(error)), status, content_type=FRAMES_TYPE)
    return json_response(failure_body(error), status)


answer_errors_with(routes, _failure)


class CumulativeStream:
    """FastChat's stream, in which each frame holds the whole text so far."""

    def __init__(self, inference: Inference, echo: bytes) -> None:
        self._inference = inference
        self._echo = echo
        self._text = ""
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
        return frames.frame(_result(self._so_far(), Usage(self._inference.prepared.prompt_tokens, self._tokens), None))

    def keep_alive(self, keep_alive: KeepAlive) -> bytes:
        return frames.KEEP_ALIVE

    def end(self) -> bytes:
        return frames.frame(_result(self._so_far(), self._inference.usage or Usage(), self._finish_reason))

    def error(self, error: ApiError) -> bytes:
        return frames.frame(failure_body(error))

    def _so_far(self) -> str:
        if self._echo:
            self._text, self._echo = jsonio.loads(self._echo) + self._text, b""
        return self._text


def _text_in(choice: Json, part: str) -> str:
    return choice.get("text") or (choice.get(part) or {}).get("content") or ""


def _result(text: str, usage: Usage, finish_reason: str | None) -> Json:
    counts = Usage(usage.prompt, usage.generated).openai_form()
    reason = finish_reason if finish_reason in (None, "length") else "stop"  # its clients accept no other
    return {"text": text, "error_code": 0, "usage": counts, "finish_reason": reason}


def _open(context: RequestContext, stream: bool) -> tuple[Inference, bytes]:
    """Begins the request, and also returns its echo. Only bytes are kept while it waits."""
    kind, body, echo = fastchat_requests.read_generation(context.json())
    body = with_default_length(context.gateway, body, fastchat_requests.DEFAULT_NEW_TOKENS)
    return context.open(kind, body | {"stream": True} if stream else body), echo


@routes.post(_STREAM_ROUTE)
def generate_stream() -> Response:
    inference, echo = _open(current_context(), stream=True)
    return stream_response(inference, CumulativeStream(inference, echo), FRAMES_TYPE)


@routes.post("/worker_generate")
def generate() -> Response:
    inference, echo = _open(current_context(), stream=False)
    choices = jsonio.loads(inference.reply())["choices"]
    if not choices or not isinstance(choices[0], dict):
        raise MalformedOutput("the reply has no choices")
    text, reason = jsonio.loads(echo) + _text_in(choices[0], "message"), choices[0].get("finish_reason") or "stop"
    return json_response(_result(text, inference.usage or Usage(), reason))


@routes.post("/worker_get_embeddings")
def get_embeddings() -> Response:
    context = current_context()
    given = context.json()
    body = {field: given[field] for field in ("model", "input", "encoding_format") if given.get(field) is not None}
    inference = context.open("embedding", body)
    del given, body
    return vectors_response(context, inference, "embedding", lambda: {"token_num": (inference.usage or Usage()).prompt})


@routes.post("/count_token")
def count_token() -> Response:
    context = current_context()
    given = context.json()
    kind, body = fastchat_requests.read_prompt(given)
    counted = context.gateway.count_tokens(context.caller, kind, body | {"model": given.get("model")})
    return json_response({"count": counted.count, "error_code": 0})


@routes.post("/model_details")
def model_details() -> Response:
    context = current_context()
    return json_response({"context_length": context.gateway.catalog.context_length(_model(context)) or GUESSED_CONTEXT})


@routes.post("/worker_get_conv_template")
def get_conv_template() -> Response:
    return json_response({"conv": fastchat_requests.conversation_template()})


@routes.post("/worker_get_status")
def get_status() -> Response:
    context = current_context()
    catalog = context.gateway.catalog
    backends = catalog.backends.values()
    return json_response(
        {
            "model_names": list(catalog.names_for(context.caller, context.settings)),
            "speed": max(1, sum(backend.available for backend in backends)),
            "queue_length": catalog.waiting + sum(backend.busy for backend in backends),
        }
    )


def _model(context: RequestContext) -> str:
    return context.gateway.find_model(optional(context.json(allow_empty=True), "model", str), context.caller)
