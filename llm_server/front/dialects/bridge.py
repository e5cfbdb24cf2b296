"""The request path that Anthropic Messages and OpenAI Responses share."""

from collections.abc import Callable
from typing import Protocol

from flask import Response

from llm_server.front.exchange import Exchange, Pulse
from llm_server.front.replies import json_response, place_comment, stream_response
from llm_server.front.visit import Visit
from llm_server.wire import sse
from llm_server.wire.body import optional
from llm_server.wire.bridge.context import fit_to_context
from llm_server.wire.errors import ApiError
from llm_server.wire.jsonio import Json
from llm_server.wire.usage import Usage


class Writer(Protocol):
    def whole(self, reply: Json, usage: Usage) -> Json: ...

    def events(self, events: bytes) -> bytes: ...

    def keep_alive(self) -> bytes: ...

    def end(self, usage: Usage) -> bytes: ...

    def error(self, error: ApiError) -> bytes: ...


class _Stream:
    def __init__(self, exchange: Exchange, writer: Writer) -> None:
        self._exchange = exchange
        self._writer = writer

    def events(self, events: bytes) -> bytes:
        return self._writer.events(events)

    def pulse(self, pulse: Pulse) -> bytes:
        return self._writer.keep_alive() + (place_comment(pulse) if pulse.position else b"")

    def end(self) -> bytes:
        assert self._exchange.usage is not None
        return self._writer.end(self._exchange.usage)

    def error(self, error: ApiError) -> bytes:
        return self._writer.error(error)


def answer(visit: Visit, chat: Json, writer_for: Callable[[Exchange], Writer]) -> Response:
    model = visit.gateway.find_model(optional(chat, "model", str), visit.caller)
    exchange = visit.open("chat", fit_to_context(chat, visit.gateway.catalog.context_length(model)))
    writer = writer_for(exchange)
    if exchange.ticket.request.stream:
        return stream_response(exchange, _Stream(exchange, writer))
    reply = sse.parse(exchange.reply())
    assert exchange.usage is not None
    return json_response(writer.whole(reply, exchange.usage))
