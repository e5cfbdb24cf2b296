"""OpenAI's Responses API, without its stored state."""

from flask import Blueprint, Response

from llm_server.front.dialects.content_blocks.serve import answer
from llm_server.front.dialects.responses.reply import ResponseWriter, error_body
from llm_server.front.dialects.responses.request import to_chat
from llm_server.front.http.context import current_context
from llm_server.front.http.errors import answer_errors_with
from llm_server.front.http.responses import json_response
from llm_server.front.inference.lifecycle import Inference

routes = Blueprint("responses", __name__)
answer_errors_with(routes, lambda error: json_response(error_body(error), error.status))


@routes.post("/v1/responses")
def create_response() -> Response:
    context = current_context()
    body = context.json()
    chat, toolbox = to_chat(body, context.settings.allow_media_urls)

    def writer(inference: Inference) -> ResponseWriter:
        return ResponseWriter(inference.id, inference.prepared.shown_model, inference.prepared.created, body, toolbox)

    return answer(context, chat, writer)
