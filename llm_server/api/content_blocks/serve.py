"""The request path that Anthropic Messages and OpenAI Responses share."""

import re
from collections.abc import Iterable
from typing import Protocol

from flask import Response, after_this_request

from llm_server.accounts.caller import Caller
from llm_server.gateway.attempt import KeepAlive
from llm_server.gateway.core import Gateway
from llm_server.gateway.inference import Inference
from llm_server.protocol import sse
from llm_server.protocol.errors import ApiError
from llm_server.protocol.fields import optional
from llm_server.protocol.jsonio import Json
from llm_server.protocol.support import LEFT_OUT_HEADER
from llm_server.protocol.usage import Usage
from llm_server.server.context import RequestContext
from llm_server.server.responses import json_response, place_comment, stream_response

# The fields of a translated chat that the daemon may change if the engine refuses them.
TRANSLATED = (
    *("max_tokens", "chat_template_kwargs", "reasoning_effort", "thinking_budget_tokens", "reasoning_content"),
    *("logprobs", "top_logprobs", "verbosity"),
)


class Writer(Protocol):
    """Turns a chat reply into a dialect's: `whole` for a plain one, and the other methods for a stream."""

    model: str

    def whole(self, reply: Json, usage: Usage) -> Json: ...

    def events(self, events: bytes) -> bytes: ...

    def keep_alive(self) -> bytes: ...

    def end(self, usage: Usage) -> bytes: ...

    def error(self, error: ApiError) -> bytes: ...


class _Stream:
    def __init__(self, inference: Inference, writer: Writer) -> None:
        self._inference = inference
        self._given = writer

    @property
    def _writer(self) -> Writer:
        self._given.model = self._inference.prepared.shown_model  # a fallback changes it while the request waits
        return self._given

    def events(self, events: bytes) -> bytes:
        return self._writer.events(events)

    def keep_alive(self, keep_alive: KeepAlive) -> bytes:
        return self._writer.keep_alive() + (place_comment(keep_alive) if keep_alive.wait else b"")

    def end(self) -> bytes:
        assert self._inference.usage is not None
        return self._writer.end(self._inference.usage)

    def error(self, error: ApiError) -> bytes:
        return self._writer.error(error)


def fitted(gateway: Gateway, caller: Caller, chat: Json) -> Json:
    """The chat as its model can take it: with its files as text, and a reply's length that there is room for."""
    model = gateway.find_model(optional(chat, "model", str), caller)
    chat = gateway.with_files_read(caller, chat)  # before it is measured
    context = gateway.catalog.context_length(model)  # agents ask for more tokens than a small one has
    return chat | ({"max_tokens": min(chat["max_tokens"], context)} if context and "max_tokens" in chat else {})


def open_chat(context: RequestContext, chat: Json, may_truncate: bool = False) -> Inference:
    """Begins the request. It then has the chat as bytes, so the caller should drop the objects before it waits."""
    inference = context.open("chat", fitted(context.gateway, context.caller, chat), chosen=TRANSLATED)
    inference.may_truncate = may_truncate
    return inference


def name_left_out(names: Iterable[str]) -> None:
    """Has the reply say which of the request's fields and tool types no model is told of."""
    plain = [re.sub(r"[^\w.-]", "_", name[:64], flags=re.ASCII) for name in list(dict.fromkeys(names))[:32]]

    def add_header(response: Response) -> Response:
        response.headers[LEFT_OUT_HEADER] = ", ".join(plain)
        return response

    if plain:
        after_this_request(add_header)


def respond(inference: Inference, writer: Writer) -> Response:
    if inference.prepared.request.stream:
        return stream_response(inference, _Stream(inference, writer))
    return json_response(whole_reply(inference, writer))


def whole_reply(inference: Inference, writer: Writer) -> Json:
    """Waits for a plain reply, and gives it in the writer's dialect."""
    reply = sse.parse(inference.reply())
    assert inference.usage is not None
    writer.model = inference.prepared.shown_model
    return writer.whole(reply, inference.usage)
