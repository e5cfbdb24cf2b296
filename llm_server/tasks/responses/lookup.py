"""Finds a caller's stored responses and their items, and lists them."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from llm_server.accounts.caller import Caller
from llm_server.protocol import bounds, jsonio
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.fields import optional, required
from llm_server.protocol.jsonio import Json
from llm_server.settings.model import MEGABYTE, Settings
from llm_server.tasks.records import Items, StoredResponse
from llm_server.tasks.responses.store import ResponseStore, name_of

MAX_ITEMS = 4096  # of one stored conversation
SECONDS_FOR_MIGRATION = 5


class Lookup:
    """What is somebody else's is not found, just as what never was.

    `grow` is called with the size of whatever is about to be loaded, and may refuse it.
    """

    def __init__(self, store: ResponseStore, caller: Caller, settings: Settings, grow: Callable[[int], None]) -> None:
        self.settings = settings
        self._store = store
        self._caller = caller
        self._grow = grow

    def find(self, response_id: str) -> StoredResponse | None:
        self._store.tasks.has_migrated.wait(SECONDS_FOR_MIGRATION)
        stored = self._store.records.get(StoredResponse, response_id)
        return stored if stored and self._is_own(stored) else None

    def _is_own(self, entry: Items) -> bool:
        if not isinstance(entry, StoredResponse):
            return self._caller.owns(entry.owner, entry.created)
        return time.time() < entry.kept_until and any(self._caller.owns(each, entry.created) for each in entry.owners)

    def resolve(self, body: Json) -> tuple[list[Json], Any]:
        """The items of the earlier turns, and this one's own. An `input` of the wrong type is left for `to_chat`."""
        self._caller = self._caller.as_user_in(body)
        previous, given = optional(body, "previous_response_id", str), body.get("input")
        earlier = self._conversation_of(previous) if previous else []
        if isinstance(given, str):
            return earlier, [{"role": "user", "content": given}]
        if isinstance(given, list):
            return earlier, self._with_references_filled(given)
        return earlier, [] if given is None and previous else given

    def _conversation_of(self, response_id: str) -> list[Json]:
        field = "previous_response_id"
        if not self.settings.responses.enabled:
            raise turned_off(field, "Send the whole conversation in 'input'")
        if (stored := self.find(response_id)) is None:
            message = f"Previous response with id {response_id[:64]!r} not found. {why_gone(self.settings)}"
            raise ApiError(400, message, "previous_response_not_found", param=field)
        if not stored.is_finished:
            raise bad_field(field, "names a response that is still running. Wait for it to end")
        self._grow(stored.input_bytes + stored.reply_bytes)
        return self._parsed([*self._store.inputs(stored), *self._store.file_of(stored).items], "The conversation")

    def _with_references_filled(self, given: list[Any]) -> list[Any]:
        ids = {
            index: required(item, "id", str, f"input[{index}].")
            for index, item in enumerate(given)
            if isinstance(item, dict) and _is_reference(item)
        }
        if not ids:
            return given
        if not self.settings.responses.enabled:
            raise turned_off(f"input[{min(ids)}].id", "Set 'store' to false, so that your client sends the item itself")
        if len(ids) > MAX_ITEMS:
            raise bad_field("input", f"may refer to at most {MAX_ITEMS} items")
        places = self._places_of(ids)
        if missing := ids.keys() - places.keys():
            message = f"Item with id {ids[min(missing)][:64]!r} not found. {why_gone(self.settings)}"
            raise ApiError(404, message, "item_not_found", param=f"input[{min(missing)}].id")
        entries = {entry.id: entry for entry, _ in places.values()}
        self._grow(loaded := sum(entry.bytes for entry in entries.values()))
        files = {entry.id: self._store.file_of(entry).items for entry in entries.values()}
        found = [files[entry.id][place] for entry, place in places.values()]
        if (size := sum(map(len, found))) > (most := self.settings.limits.body_mb) * MEGABYTE:
            raise ApiError(413, f"The items that 'input' refers to are over {most:g} MB (limits.body_mb).", "too_large")
        self._grow(max(0, size - loaded))  # one item may be named many times
        filled = dict(zip(places, self._parsed(found, "What 'input' refers to"), strict=True))
        return [filled.get(index, item) for index, item in enumerate(given)]

    def _places_of(self, ids: dict[int, str]) -> dict[int, tuple[Items, int]]:
        """For each id that is found, the entry that holds the item, and its place there."""
        records, places = self._store.records, dict[int, tuple[Items, int]]()
        self._store.tasks.has_migrated.wait(SECONDS_FOR_MIGRATION)
        for owner in (self._caller.owner, self._caller.owner_by_name):
            names = {index: name_of(owner, item_id) for index, item_id in ids.items() if index not in places}
            holders = records.named([*names.values()])
            entries = {entry.id: entry for entry in records.read(Items, holders) if self._is_own(entry)}
            for (index, name), holder in zip(names.items(), holders, strict=True):
                if entry := entries.get(holder):
                    places[index] = entry, entry.names[name]
        return places

    def _parsed(self, items: Sequence[bytes], what: str) -> list[Json]:
        self._store.tasks.gateway.body_pacer.wait_for_slice(sum(map(len, items)), self._caller.principal.account)
        bounds.check_values(items, what)
        return [jsonio.loads(item) for item in items]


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
