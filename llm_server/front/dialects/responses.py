"""OpenAI's Responses API, without its stored state."""

from flask import Blueprint, Response

from llm_server.front.dialects.bridge import answer
from llm_server.front.errors import answer_errors_with
from llm_server.front.exchange import Exchange
from llm_server.front.replies import json_response
from llm_server.front.visit import current_visit
from llm_server.wire.responses.reply import ResponseWriter, error_body
from llm_server.wire.responses.request import to_chat

routes = Blueprint("responses", __name__)
answer_errors_with(routes, lambda error: json_response(error_body(error), error.status))


@routes.post("/v1/responses")
def create_response() -> Response:
    visit = current_visit()
    body = visit.json()
    chat, toolbox = to_chat(body, visit.settings.allow_media_urls)

    def writer(exchange: Exchange) -> ResponseWriter:
        return ResponseWriter(exchange.id, exchange.ticket.shown_model, exchange.ticket.created, body, toolbox)

    return answer(visit, chat, writer)
