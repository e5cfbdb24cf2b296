"""One request of a conversation, with whatever it refers to filled in from the store."""

import re
from dataclasses import dataclass

from llm_server.accounts.caller import Caller
from llm_server.api.responses.reply import ReplyPlan
from llm_server.api.responses.request import to_chat
from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError
from llm_server.protocol.fields import optional
from llm_server.protocol.jsonio import Json
from llm_server.queue.responses import Item, ResponseStore, Room
from llm_server.settings.model import MEGABYTE, Settings
from llm_server.tasks.responses.lookup import MAX_ITEMS, resolve, turned_off

_ITEM_OVERHEAD = 400


@dataclass
class Turn:
    asked: Json  # without `input`. Its `store` says whether the response will be stored
    inputs: list[Item]  # the whole conversation so far, if it is to be stored
    plan: ReplyPlan

    @property
    def may_truncate(self) -> bool:
        return self.asked.get("truncation") == "auto"


def room_in(settings: Settings) -> Room:
    return Room(settings.responses.max_mb_per_client * MEGABYTE, settings.responses.max_mb * MEGABYTE)


def read_turn(store: ResponseStore, caller: Caller, settings: Settings, body: Json) -> tuple[Turn, Json]:
    """Reads a request into its turn, and the chat request that stands for it."""
    earlier, items = resolve(store, caller, settings, body)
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


def as_items(items: list[Json]) -> list[Item]:
    return [Item(jsonio.dumps(item), item["id"] if isinstance(item.get("id"), str) else "") for item in items]


def _counted_from_own_input(error: ApiError, earlier: int) -> ApiError:
    """An error names an item by its place in what the client sent."""
    if (place := re.match(r"input\[(\d+)\]", error.param or "")) is None or int(place[1]) < earlier:
        return error
    own = f"input[{int(place[1]) - earlier}]"
    message, param = (text.replace(place[0], own, 1) for text in (error.message, place.string))
    return ApiError(error.status, message, error.code, param=param)
