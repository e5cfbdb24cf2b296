"""OpenAI's Responses API."""

import itertools

from flask import Blueprint, Response, request

from llm_server.api.content_blocks.serve import TRANSLATED, fitted, open_chat, respond, whole_reply
from llm_server.api.responses.reply import ResponseWriter, error_body
from llm_server.api.responses.request import to_chat
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.fields import required
from llm_server.protocol.jsonio import Json
from llm_server.queue.responses import Ref, Stored
from llm_server.server.context import RequestContext, current_context
from llm_server.server.errors import answer_errors_with
from llm_server.server.paging import number_in_query, page_of, wants_oldest_first
from llm_server.server.responses import json_response
from llm_server.tasks.responses.background import BackgroundResponse
from llm_server.tasks.responses.compact import compaction, kept_messages, summary_request
from llm_server.tasks.responses.foreground import StoringWriter
from llm_server.tasks.responses.lookup import find, listed_item, new_ref, resolve, why_gone
from llm_server.tasks.responses.reading import read_events
from llm_server.tasks.responses.service import current_responses
from llm_server.tasks.responses.turn import Turn, read_turn

MAX_READERS = 512  # of one client, in one front process

routes = Blueprint("responses", __name__, url_prefix="/v1/responses")
answer_errors_with(routes, lambda error: json_response(error_body(error), error.status))


@routes.post("")
def create_response() -> Response:
    context = current_context()
    turn, chat = read_turn(current_responses().store, context.caller, context.settings, context.json())
    if turn.asked.get("background"):
        return _begin_in_background(context, turn, chat)
    inference = open_chat(context, chat, turn.may_truncate)
    writer = StoringWriter(context, inference, turn)
    del turn, chat  # only their bytes are kept while it waits
    return respond(inference, writer)


def _begin_in_background(context: RequestContext, turn: Turn, chat: Json) -> Response:
    gateway, caller = context.gateway, context.caller.as_user_in(turn.asked)
    ref = new_ref(caller)
    with current_responses().tasks.beginning(ref.task, lambda: response.run()):
        chat = fitted(gateway, caller, chat)
        inference = context.inference = gateway.open(context.id, caller, "chat", chat, ref.id, chosen=TRANSLATED)
        response = BackgroundResponse.new(gateway, ref, caller.principal.person, turn, inference)
        queued = response.begin(caller, turn.asked, inference)
    return _stream(context, ref, -1) if turn.asked.get("stream") else json_response(queued)


@routes.get("/<response_id>")
def get_response(response_id: str) -> Response:
    context, stored = current_context(), _own(response_id)
    if request.args.get("stream", "").lower() not in ("true", "1"):
        return json_response(stored.response)
    if not stored.has_events:
        raise bad_field("stream", "works only for a response that was created with 'background' and 'stream' both true")
    if current_responses().news.readers_of(stored.ref.client) >= MAX_READERS:
        raise ApiError(429, f"You are reading {MAX_READERS} streams. Close some.", "too_many_streams", retry_after=1)
    return _stream(context, stored.ref, number_in_query("starting_after", -1, -1, 2**53))


def _stream(context: RequestContext, ref: Ref, after: int) -> Response:
    responses = current_responses()
    context.set_busy(True)
    events = read_events(responses.store, responses.news, ref, after, context.settings.timeouts)
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return Response(events, headers=headers, content_type="text/event-stream; charset=utf-8", direct_passthrough=True)


@routes.post("/<response_id>/cancel")
def cancel_response(response_id: str) -> Response:
    stored = _own(response_id)
    if not stored.response["background"]:
        raise ApiError(400, "Only a background response can be cancelled, and this one has ended.", "invalid_request")
    if stored.is_running:
        current_responses().cancel(stored.ref)
    return json_response(_own(response_id).response)


@routes.delete("/<response_id>")
def delete_response(response_id: str) -> Response:
    responses, stored = current_responses(), _own(response_id)
    if stored.is_running:
        responses.cancel(stored.ref)
    responses.store.drop(stored.ref)
    return json_response({"id": response_id, "object": "response", "deleted": True})


@routes.get("/<response_id>/input_items")
def list_input_items(response_id: str) -> Response:
    inputs = _own(response_id, with_inputs=True).inputs
    items = itertools.starmap(listed_item, inputs if wants_oldest_first() else reversed(inputs))
    if (after := request.args.get("after")) and not any(item["id"] == after for item in items):
        raise bad_field("after", "is not the id of one of this response's input items")
    return page_of(items, 20, 100)


@routes.post("/input_tokens")
def count_input_tokens() -> Response:
    context = current_context()
    body = context.json() | {"store": False, "background": False}
    _, chat = read_turn(current_responses().store, context.caller, context.settings, body)
    counted = context.gateway.count_tokens(context.caller, "chat", chat)
    return json_response({"object": "response.input_tokens", "input_tokens": counted.count} | counted.estimate_mark)


@routes.post("/compact")
def compact_conversation() -> Response:
    context = current_context()
    gateway, caller, body = context.gateway, context.caller, context.json()
    model = gateway.find_model(required(body, "model", str), caller)
    earlier, own = resolve(current_responses().store, caller, context.settings, body)
    if not isinstance(own, list) or not (items := earlier + own):
        raise bad_field("input", "must be a string or a list of items, unless 'previous_response_id' is given")
    chat, plan = to_chat(summary_request(body, items), context.settings.allow_media_urls)
    inference = open_chat(context, chat)
    writer = ResponseWriter(inference.id, model, inference.prepared.created, {}, plan)
    kept = kept_messages(items, inference.id, gateway.catalog.context_length(model))
    del body, earlier, own, items, chat  # only their bytes are kept while it waits
    return json_response(compaction(whole_reply(inference, writer), kept))


def _own(response_id: str, with_inputs: bool = False) -> Stored:
    context = current_context()
    if (stored := find(current_responses().store, context.caller, response_id, with_inputs)) is None:
        raise ApiError(
            404, f"Response with id {response_id[:64]!r} not found. {why_gone(context.settings)}", "not_found"
        )
    return stored
