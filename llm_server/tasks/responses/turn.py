"""One request of a conversation, with whatever it refers to filled in from the store."""

import contextlib
import re
from dataclasses import dataclass

from llm_server.accounts.records.store import RecordsUnavailable
from llm_server.api.responses.reply import ReplyPlan, ResponseWriter
from llm_server.api.responses.request import to_chat
from llm_server.gateway.prepare import PreparedRequest
from llm_server.protocol.errors import ApiError
from llm_server.protocol.fields import optional
from llm_server.protocol.jsonio import Json
from llm_server.settings.model import MEGABYTE, Settings
from llm_server.tasks.records import StoredResponse
from llm_server.tasks.responses.lookup import MAX_ITEMS, Lookup, turned_off
from llm_server.tasks.responses.store import Item, ResponseStore, as_items, new_record, room_in

_ITEM_OVERHEAD = 400


@dataclass
class Turn:
    asked: Json  # without `input`. Its `store` says whether the response will be stored
    inputs: list[Item]  # the whole conversation so far, if it is to be stored
    plan: ReplyPlan

    @property
    def may_truncate(self) -> bool:
        return self.asked.get("truncation") == "auto"

    def writer(self, stored: StoredResponse, model: str) -> ResponseWriter:
        return ResponseWriter(stored.id.removeprefix(stored.ID_PREFIX), model, stored.created, self.asked, self.plan)


class StoringWriter(ResponseWriter):
    """Stores the response before its client sees it end, so the next request can refer to it through any front."""

    def __init__(self, store: ResponseStore, prepared: PreparedRequest, turn: Turn) -> None:
        self._response_id = StoredResponse.new_id()
        stem = self._response_id.removeprefix(StoredResponse.ID_PREFIX)
        super().__init__(stem, prepared.shown_model, prepared.created, turn.asked, turn.plan)
        self._store = store
        self._owner = prepared.caller.owner
        self._seconds = prepared.settings.responses.keep_hours * 3600
        self._inputs = turn.inputs

    def snapshot(self, status: str, **fields: object) -> Json:
        response = super().snapshot(status, **fields)
        if response["store"] and status not in ("queued", "in_progress"):
            response["store"] = self._save(response)
        return response

    def _save(self, response: Json) -> bool:
        """Returns whether it was stored. The client gets the reply either way."""
        stored = new_record(self._owner, self._response_id, response["created_at"], self._seconds)
        with contextlib.suppress(RecordsUnavailable):
            try:
                self._store.save(stored, self._inputs, response)
                return True
            except OSError as error:
                self._store.tasks.fault(error)
        return False


def read_turn(lookup: Lookup, body: Json) -> tuple[Turn, Json]:
    """Reads a request into its turn, and the chat request that stands for it."""
    settings, (earlier, items) = lookup.settings, lookup.resolve(body)
    asked = {name: value for name, value in body.items() if name != "input"}
    try:
        whole = earlier + items if isinstance(items, list) else items
        chat, plan = to_chat(asked | {"input": whole}, settings.allow_media_urls)
    except ApiError as error:
        raise _counted_from_own_input(error, len(earlier)) from None
    is_background, wants_store = optional(body, "background", bool), optional(body, "store", bool) is not False
    if is_background and not settings.responses.enabled:
        raise turned_off("background", "Set 'stream' for a long reply")
    inputs = None
    if settings.responses.enabled and (wants_store or is_background):
        inputs = _storable(earlier + (items or []), settings)
    if is_background and inputs is None:
        limit = f"{MAX_ITEMS} items, limits.body_mb and responses.max_mb_per_client"
        raise ApiError(413, f"A background response is stored, and this one is too large ({limit}).", "too_large")
    return Turn(asked | {"store": wants_store and inputs is not None}, inputs or [], plan), chat


def _storable(items: list[Json], settings: Settings) -> list[Item] | None:
    left = min(*room_in(settings), settings.limits.body_mb * MEGABYTE) - _ITEM_OVERHEAD * len(items)
    if len(items) > MAX_ITEMS:
        return None
    encoded = as_items(items)
    return encoded if sum(len(item.data) for item in encoded) <= left else None


def _counted_from_own_input(error: ApiError, earlier: int) -> ApiError:
    """An error names an item by its place in what the client sent."""
    if (place := re.match(r"input\[(\d+)\]", error.param or "")) is None or int(place[1]) < earlier:
        return error
    own = f"input[{int(place[1]) - earlier}]"
    message, param = (text.replace(place[0], own, 1) for text in (error.message, place.string))
    return ApiError(error.status, message, error.code, param=param)
