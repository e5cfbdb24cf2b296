"""Ollama's routes that generate and embed."""

import time

from flask import Blueprint, Response

from llm_server.api.content_blocks.call_ids import CallIds, ids_in
from llm_server.api.content_blocks.serve import open_chat
from llm_server.api.ollama.models import ollama_error
from llm_server.api.ollama.reply import Durations, ReplyWriter, stamp
from llm_server.api.ollama.request import read_chat, read_embed, read_generate, read_model
from llm_server.api.textgen.common import as_text
from llm_server.gateway.attempt import KeepAlive
from llm_server.gateway.inference import Inference
from llm_server.protocol import jsonio, sse
from llm_server.protocol.entries import vectors
from llm_server.protocol.errors import ApiError
from llm_server.protocol.fields import optional
from llm_server.protocol.jsonio import Json
from llm_server.server.context import RequestContext, current_context
from llm_server.server.errors import answer_errors_with
from llm_server.server.responses import json_response, stream_response, vectors_response

routes = Blueprint("ollama", __name__)
answer_errors_with(routes, ollama_error)


class _Stream:
    """Ollama's stream, with one line per write: SillyTavern loses the rest once two arrive together."""

    def __init__(self, inference: Inference, writer: ReplyWriter) -> None:
        self._inference = inference
        self._writer = writer
        self._first_token: float | None = None

    def events(self, events: bytes) -> bytes:
        if (piece := self._writer.events(events)) is None:
            return b""
        self._first_token = self._first_token or time.monotonic()
        return self._line(piece)

    def keep_alive(self, keep_alive: KeepAlive) -> bytes:
        return self._line(self._writer.blank())

    def end(self) -> bytes:
        assert self._inference.usage is not None
        durations = _durations(self._inference, self._first_token)
        return b"".join(map(self._line, self._writer.end(self._inference.usage, durations)))

    def error(self, error: ApiError) -> bytes:
        is_raw = self._inference.prepared.request.kind == "completion"  # SillyTavern reads nothing but the text
        return self._line({"response": as_text(error), "error": error.message} if is_raw else {"error": error.message})

    def _line(self, fields: Json) -> bytes:
        return jsonio.dumps(stamp(self._inference.prepared.shown_model) | fields) + b"\n"


@routes.post("/api/chat")
def chat() -> Response:
    context = current_context()
    given = context.json()
    if not optional(given, "messages", list):
        return _as_if_loaded(context, given, {"message": {"role": "assistant", "content": ""}})
    body = read_chat(given)
    inference = open_chat(context, body, _may_truncate(given))
    writer = ReplyWriter(CallIds(inference.id, taken=ids_in(body["messages"])), is_chat=True)
    del given, body  # only their bytes are kept while it waits
    return _answer(inference, writer)


@routes.post("/api/generate")
def generate() -> Response:
    context = current_context()
    given = context.json()
    if not any(given.get(field) for field in ("prompt", "images", "suffix")):
        return _as_if_loaded(context, given, {"response": ""})
    kind, body = read_generate(given)
    inference = (
        open_chat(context, body, _may_truncate(given))
        if kind == "chat"
        else context.open(kind, body, chosen=["max_tokens"])
    )
    del given, body
    messages = (lambda: inference.prepared.request.body["messages"]) if kind == "chat" else None
    return _answer(inference, ReplyWriter(CallIds(inference.id), is_chat=False, messages=messages))


@routes.post("/api/embed")
def embed() -> Response:
    context = current_context()
    if isinstance(opened := _open_embedding(context, "input"), str):
        return json_response({"model": opened, "embeddings": []})
    return vectors_response(context, opened, "embeddings", lambda: _embedding_counts(opened))


@routes.post("/api/embeddings")
def embed_one() -> Response:
    opened = _open_embedding(current_context(), "prompt")
    found = [] if isinstance(opened, str) else list(vectors(iter([opened.reply()])))
    return json_response(b'{"embedding":%b}' % (found[0] if found else b"[]"))


def _open_embedding(context: RequestContext, field: str) -> Inference | str:
    """Begins the request. If it has nothing to embed, this only checks the model, and returns its name."""
    given = context.json()
    body, may_truncate = read_embed(given, field), _may_truncate(given)
    if not body["input"]:
        model = context.gateway.find_model(name := read_model(given), context.caller)
        return name or model
    inference = context.open("embedding", body)
    inference.may_truncate = may_truncate
    return inference


def _may_truncate(given: Json) -> bool:
    return optional(given, "truncate", bool) is not False


def _embedding_counts(inference: Inference) -> Json:
    assert inference.usage is not None
    started, _, ended = (round(seconds * 1e9) for seconds in _durations(inference, None))
    counts = {"total_duration": ended, "load_duration": started, "prompt_eval_count": inference.usage.prompt}
    return {"model": inference.prepared.shown_model, **counts}


def _answer(inference: Inference, writer: ReplyWriter) -> Response:
    if inference.prepared.request.stream:
        return stream_response(inference, _Stream(inference, writer), "application/x-ndjson")
    reply = sse.parse(inference.reply())
    assert inference.usage is not None
    whole = writer.whole(reply, inference.usage, _durations(inference, None))
    return json_response(stamp(inference.prepared.shown_model) | whole)


def _as_if_loaded(context: RequestContext, given: Json, said: Json) -> Response:
    """Answers an empty request, with which Ollama loads or unloads a model. Here it only checks the name."""
    model = context.gateway.find_model(name := read_model(given), context.caller)
    reason = "unload" if given.get("keep_alive") in (0, "0", "0s", "0m") else "load"
    return json_response(stamp(name or model) | said | {"done": True, "done_reason": reason})


def _durations(inference: Inference, first_token: float | None) -> Durations:
    started = (inference.attempt and inference.attempt.started_at) or inference.timeline.arrived
    moments = (min(started, first_token or started), first_token or started, time.monotonic())
    return Durations(*(moment - inference.timeline.arrived for moment in moments))
