"""Anthropic's Messages API."""

from flask import Blueprint, Response

from llm_server.api.anthropic.reply import CompactionWriter, MessageWriter, Prompt, error_body
from llm_server.api.anthropic.request import left_out, to_chat
from llm_server.api.content_blocks.call_ids import ids_in
from llm_server.api.content_blocks.serve import name_left_out, open_chat, respond
from llm_server.server.context import current_context
from llm_server.server.errors import answer_errors_with
from llm_server.server.responses import json_response

routes = Blueprint("anthropic", __name__)
answer_errors_with(routes, lambda error: json_response(error_body(error, current_context().id), error.status))


@routes.post("/v1/messages")
def create_message() -> Response:
    context = current_context()
    body = context.json()
    chat = to_chat(body, context.settings.allow_media_urls)
    name_left_out(left_out(body))
    inference = open_chat(context, chat)
    prepared = inference.prepared
    length = context.gateway.catalog.context_length(prepared.requirements.model)
    prompt = Prompt(ids_in(chat["messages"]), prepared.prompt_tokens, length)
    kind = MessageWriter if body.get("compaction") is None else CompactionWriter
    writer = kind(inference.id, prepared.shown_model, body, prompt)
    del body, chat  # they are not kept while the request waits
    return respond(inference, writer)


@routes.post("/v1/messages/count_tokens")
def count_message_tokens() -> Response:
    context = current_context()
    chat = to_chat(context.json(), context.settings.allow_media_urls, only_counts=True)
    counted = context.gateway.count_tokens(context.caller, "chat", chat)
    return json_response({"input_tokens": counted.count} | counted.estimate_mark)


@routes.after_request
def name_request(response: Response) -> Response:
    response.headers["Request-Id"] = current_context().id  # where Anthropic's SDKs look for it
    return response
