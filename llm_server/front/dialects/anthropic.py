"""Anthropic's Messages API."""

from flask import Blueprint, Response

from llm_server.front import errands
from llm_server.front.dialects.bridge import answer
from llm_server.front.errors import answer_errors_with
from llm_server.front.exchange import Exchange
from llm_server.front.replies import json_response
from llm_server.front.visit import current_visit
from llm_server.wire.anthropic.reply import MessageWriter, error_body
from llm_server.wire.anthropic.request import to_chat

routes = Blueprint("anthropic", __name__)
answer_errors_with(routes, lambda error: json_response(error_body(error, current_visit().id), error.status))


@routes.post("/v1/messages")
def create_message() -> Response:
    visit = current_visit()
    body = visit.json()

    def writer(exchange: Exchange) -> MessageWriter:
        return MessageWriter(exchange.id, exchange.ticket.shown_model, body.get("stop_sequences") or [])

    return answer(visit, to_chat(body, visit.settings.allow_media_urls), writer)


@routes.post("/v1/messages/count_tokens")
def count_tokens() -> Response:
    visit = current_visit()
    chat = to_chat(visit.json(), visit.settings.allow_media_urls, only_counts=True)
    counted = errands.count_tokens(visit.gateway, visit.caller, "chat", chat)
    return json_response({"input_tokens": counted.count, **({"estimated": True} if counted.estimated else {})})


@routes.after_request
def name_request(response: Response) -> Response:
    response.headers["Request-Id"] = current_visit().id  # where Anthropic's SDKs look for it
    return response
