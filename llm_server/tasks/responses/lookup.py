"""Finds a caller's stored responses and their items, and lists them."""

import re
import secrets
from typing import Any

from llm_server.accounts.caller import Caller, user_digest
from llm_server.accounts.records.owners import Owner
from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.fields import optional, required
from llm_server.protocol.jsonio import Json
from llm_server.queue import redis_keys
from llm_server.queue.responses import Ref, ResponseStore, Stored
from llm_server.settings.model import MEGABYTE, Settings

MAX_ITEMS = 4096  # of one stored conversation, which a script walks in one go
_ID = re.compile(r"resp_[0-9a-f]{24}")
_OUTPUT_ID = re.compile(r"[a-z]+_([0-9a-f]{24})_[0-9]+")


def new_ref(caller: Caller) -> Ref:
    """Its id has nothing to do with its request's, which the queue, the history and the log show."""
    return Ref(f"resp_{secrets.token_hex(12)}", redis_keys.safe(caller.owner.client))


def find(store: ResponseStore, caller: Caller, response_id: str, with_inputs: bool = False) -> Stored | None:
    """The caller's response. Somebody else's is not found, just as one that never was."""
    for client in dict.fromkeys((caller.owner.client, caller.id)) if _ID.fullmatch(response_id) else ():
        if stored := store.read(Ref(response_id, redis_keys.safe(client)), with_inputs):
            named = stored.response["user"]  # 0.2.0 stored the user of a header, but not that of the body
            users = (stored.user,) if stored.user or not named else ("", user_digest(named))
            is_own = any(caller.owns(Owner(client, user), stored.response["created_at"]) for user in users)
            return stored if is_own else None
    return None


def resolve(store: ResponseStore, caller: Caller, settings: Settings, body: Json) -> tuple[list[Json], Any]:
    """The items of the earlier turns, and this one's own. An `input` of the wrong type is left for `to_chat`."""
    caller = caller.as_user_in(body)
    previous, given = optional(body, "previous_response_id", str), body.get("input")
    earlier = _conversation_of(store, caller, settings, previous) if previous else []
    if isinstance(given, str):
        return earlier, [{"role": "user", "content": given}]
    if isinstance(given, list):
        return earlier, _with_references_filled(store, caller, settings, given)
    return earlier, [] if given is None and previous else given


def _conversation_of(store: ResponseStore, caller: Caller, settings: Settings, response_id: str) -> list[Json]:
    field = "previous_response_id"
    if not settings.responses.enabled:
        raise turned_off(field, "Send the whole conversation in 'input'")
    if (stored := find(store, caller, response_id, with_inputs=True)) is None:
        message = f"Previous response with id {response_id[:64]!r} not found. {why_gone(settings)}"
        raise ApiError(400, message, "previous_response_not_found", param=field)
    if stored.is_running:
        raise bad_field(field, "names a response that is still running. Wait for it to end")
    return [*(jsonio.loads(data) for _, data in stored.inputs), *stored.response["output"]]


def _with_references_filled(store: ResponseStore, caller: Caller, settings: Settings, given: list[Any]) -> list[Any]:
    ids = {
        index: required(item, "id", str, f"input[{index}].")
        for index, item in enumerate(given)
        if isinstance(item, dict) and _is_reference(item)
    }
    if not ids:
        return given
    if not settings.responses.enabled:
        raise turned_off(f"input[{min(ids)}].id", "Set 'store' to false, so that your client sends the item itself")
    if len(ids) > MAX_ITEMS:
        raise bad_field("input", f"may refer to at most {MAX_ITEMS} items")
    most, items = settings.limits.body_mb, list(given)
    found = store.read_items(
        redis_keys.safe(caller.owner.client), caller.principal.person, [*ids.values()], most * MEGABYTE
    )
    if found is None:
        raise _too_large(most)
    left = most * MEGABYTE
    for index, own in zip(ids, found, strict=True):
        if not (data := own or _item_by_name(store, caller, ids[index], most * MEGABYTE)):
            message = f"Item with id {ids[index][:64]!r} not found. {why_gone(settings)}"
            raise ApiError(404, message, "item_not_found", param=f"input[{index}].id")
        if (left := left - len(data)) < 0:
            raise _too_large(most)
        items[index] = jsonio.loads(data)
    return items


def _item_by_name(store: ResponseStore, caller: Caller, item_id: str, most_bytes: float) -> bytes | None:
    """An item that 0.2.0 stored. It is the caller's if its response is, or if all under the caller's name is."""
    client, source = redis_keys.safe(caller.id), _OUTPUT_ID.fullmatch(item_id)
    stored = find(store, caller, f"resp_{source[1]}") if source else None
    if not stored and not caller.owns(caller.owner_by_name, store.oldest(client)):
        return None
    found = store.read_items(client, stored.user if stored else caller.user, [item_id], most_bytes)
    return found[0] if found else None


def _too_large(most: float) -> ApiError:
    return ApiError(413, f"The items that 'input' refers to are over {most:g} MB (limits.body_mb).", "too_large")


def _is_reference(item: Json) -> bool:
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and "id" in item and item.keys() <= {"id", "type"})


def why_gone(settings: Settings) -> str:
    hours = settings.responses.keep_hours
    return f"A response is kept for {hours:g} h (responses.keep_hours), unless 'store' is false or room runs out."


def turned_off(field: str, fix: str) -> ApiError:
    message = f"'{field}' needs stored responses, which the admin has turned off (responses.enabled). {fix}."
    return ApiError(400, message, "unsupported_parameter", param=field)


def listed_item(default_id: str, data: bytes) -> Json:
    item: Json = jsonio.loads(data)
    if not isinstance(item.get("id"), str) or not item["id"]:
        item["id"] = default_id
    item["type"] = item.get("type") or "message"
    if item["type"] in ("message", "function_call", "function_call_output"):
        item["status"] = item.get("status") or "completed"
    if item["type"] == "message" and isinstance(text := item.get("content"), str):
        is_reply = item["role"] == "assistant"
        item["content"] = [
            {"type": "output_text", "text": text, "annotations": []}
            if is_reply
            else {"type": "input_text", "text": text}
        ]
    return item
