"""OpenAI's Responses API."""

import itertools

from flask import Blueprint, Response, request

from llm_server.api.content_blocks.serve import name_left_out, open_chat, respond, whole_reply
from llm_server.api.responses.reply import ResponseWriter, error_body
from llm_server.api.responses.request import left_out, to_chat
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.fields import required
from llm_server.protocol.jsonio import Json
from llm_server.server.context import RequestContext, current_context
from llm_server.server.errors import answer_errors_with
from llm_server.server.paging import number_in_query, page_of, wants_oldest_first
from llm_server.server.responses import json_response
from llm_server.tasks.records import StoredResponse
from llm_server.tasks.responses.compact import compaction, kept_messages, summary_request
from llm_server.tasks.responses.lookup import Lookup, listed_item, why_gone
from llm_server.tasks.responses.service import current_responses
from llm_server.tasks.responses.store import default_ids
from llm_server.tasks.responses.turn import StoringWriter, Turn, read_turn

ADMITTED_AT_ONCE = 4  # background responses of one client. Thousands would take each step together, and stall streams

routes = Blueprint("responses", __name__, url_prefix="/v1/responses")
answer_errors_with(routes, lambda error: json_response(error_body(error), error.status))


@routes.post("")
def create_response() -> Response:
    context = current_context()
    turn, chat = read_turn(_lookup(), context.json())
    name_left_out(left_out(turn.asked))
    if turn.asked.get("background"):
        return _begin_in_background(context, turn, chat)
    inference = open_chat(context, chat, turn.may_truncate)
    writer = StoringWriter(current_responses().store, inference.prepared, turn)
    del turn, chat  # only their bytes are kept while it waits
    return respond(inference, writer)


def _begin_in_background(context: RequestContext, turn: Turn, chat: Json) -> Response:
    responses, response_id = current_responses(), StoredResponse.new_id()
    response, caller = responses.background(), context.caller.as_user_in(turn.asked)
    place = responses.admissions.place(caller.principal.account, ADMITTED_AT_ONCE)
    with place, responses.tasks.leases.beginning(response_id, response.run):
        context.inference = response.open(context.id, caller, response_id, chat, None, context.traced)
        context.inference.client_request_id = context.client_request_id
        chat.clear()  # only its bytes are kept while it waits
        stored, queued = response.begin(turn, context.inference)
    return _stream(stored, -1) if stored.log else json_response(queued)


@routes.get("/<response_id>")
def get_response(response_id: str) -> Response:
    stored = _own(response_id)
    if request.args.get("stream", "").lower() not in ("true", "1"):
        return json_response(_shown(stored))
    if not stored.log:
        raise bad_field("stream", "works only for a response that was created with 'background' and 'stream' both true")
    current_responses().readers.check_room(stored.client)
    current_context().grow(stored.reply_bytes)
    return _stream(stored, number_in_query("starting_after", -1, -1, 2**53))


def _stream(stored: StoredResponse, after: int) -> Response:
    current_context().set_busy(True)
    events = current_responses().readers.events(stored, after)
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return Response(events, headers=headers, content_type="text/event-stream; charset=utf-8", direct_passthrough=True)


@routes.post("/<response_id>/cancel")
def cancel_response(response_id: str) -> Response:
    if not (stored := _own(response_id)).is_finished:
        current_responses().cancel(stored)
    if not (response := _shown(_own(response_id)))["background"]:
        raise ApiError(400, "Only a background response can be cancelled, and this one has ended.", "invalid_request")
    return json_response(response)


@routes.delete("/<response_id>")
def delete_response(response_id: str) -> Response:
    current_responses().delete(_own(response_id))
    return json_response({"id": response_id, "object": "response", "deleted": True})


@routes.get("/<response_id>/input_items")
def list_input_items(response_id: str) -> Response:
    stored = _own(response_id)
    current_context().grow(stored.input_bytes)
    found = current_responses().store.inputs(stored)
    inputs = list(zip(default_ids(stored.user, found), found, strict=True))
    items = itertools.starmap(listed_item, inputs if wants_oldest_first() else reversed(inputs))
    if (after := request.args.get("after")) and not any(item["id"] == after for item in items):
        raise bad_field("after", "is not the id of one of this response's input items")
    return page_of(items, 20, 100)


@routes.post("/input_tokens")
def count_input_tokens() -> Response:
    context = current_context()
    body = context.json() | {"store": False, "background": False}
    _, chat = read_turn(_lookup(), body)
    counted = context.gateway.count_tokens(context.caller, "chat", chat)
    return json_response({"object": "response.input_tokens", "input_tokens": counted.count} | counted.estimate_mark)


@routes.post("/compact")
def compact_conversation() -> Response:
    context = current_context()
    gateway, caller, body = context.gateway, context.caller, context.json()
    model = gateway.find_model(required(body, "model", str), caller)
    earlier, own = _lookup().resolve(body)
    if not isinstance(own, list) or not (items := earlier + own):
        raise bad_field("input", "must be a string or a list of items, unless 'previous_response_id' is given")
    chat, plan = to_chat(summary_request(body, items), context.settings.allow_media_urls)
    inference = open_chat(context, chat)
    writer = ResponseWriter(inference.id, model, inference.prepared.created, {}, plan)
    kept = kept_messages(items, inference.id, gateway.catalog.context_length(model))
    del body, earlier, own, items, chat  # only their bytes are kept while it waits
    return json_response(compaction(whole_reply(inference, writer), kept))


def _lookup() -> Lookup:
    context = current_context()
    return Lookup(current_responses().store, context.caller, context.settings, context.grow)


def _own(response_id: str) -> StoredResponse:
    if (stored := (lookup := _lookup()).find(response_id)) is None:
        raise ApiError(
            404, f"Response with id {response_id[:64]!r} not found. {why_gone(lookup.settings)}", "not_found"
        )
    return stored


def _shown(stored: StoredResponse) -> Json:
    current_context().grow(stored.reply_bytes)
    return current_responses().store.response(stored)
