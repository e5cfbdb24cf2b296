"""Serves a request that is too long with less of it, for the APIs whose clients ask for that and never compact."""

from collections.abc import Callable
from typing import TypeVar

from llm_server.front.dialects.content_blocks.context import is_overflow
from llm_server.front.http.context import RequestContext
from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json

MAX_CUTS = 6
BYTES_PER_TOKEN = 4  # of prose. Each further cut keeps KEPT of the last, which is how denser text comes to fit
KEPT = 0.7
BYTES_PER_MEDIA_PART = 2000
T = TypeVar("T")


def until_it_fits(context: RequestContext, body: Json, serve: Callable[[Json], T]) -> T:
    """Only the engine knows what fits, so each try is a request of its own. `body` is a chat or embedding request."""
    for _ in range(MAX_CUTS):
        try:
            return serve(dict(body))  # it may empty what it is given
        except ApiError as error:
            if not is_overflow(error):
                raise
            model = context.gateway.find_model(body.get("model"), context.caller)
            room = BYTES_PER_TOKEN * (context.gateway.catalog.context_length(model) or 2**31)
            shorter = _without_oldest_turns(body, room) if "messages" in body else _with_shorter_inputs(body, room)
            if shorter == body:
                raise
            context.start_over(error)
            body = shorter
    return serve(body)


def _without_oldest_turns(chat: Json, room: int) -> Json:
    """The system message and the user's last one stay. Once those are all, the oldest calls after them go."""
    messages = chat["messages"]
    first = int(messages[0]["role"] == "system")
    starts = [index for index in range(first + 1, len(messages)) if messages[index]["role"] == "user"]
    if not starts:
        first += 1
        starts = [index for index in range(first + 1, len(messages)) if messages[index]["role"] == "assistant"]
    if not starts:
        return chat
    sizes = list(map(_size, messages))
    size = sum(sizes) + len(jsonio.dumps(chat.get("tools")))
    excess, dropped = size - KEPT * min(size, room), first
    for start in starts:
        excess, dropped = excess - sum(sizes[dropped:start]), start
        if excess <= 0:
            break
    return chat | {"messages": messages[:first] + messages[dropped:]}


def _size(message: Json) -> int:
    parts = message["content"] if isinstance(message["content"], list) else [{"text": message["content"]}]
    sizes = (len(jsonio.dumps(part["text"])) if "text" in part else BYTES_PER_MEDIA_PART for part in parts)
    return sum(sizes) + len(jsonio.dumps(message.get("tool_calls")))


def _with_shorter_inputs(body: Json, room: int) -> Json:
    most = max(1, min(room, int(KEPT * max(map(len, body["input"])))))
    return body | {"input": [text[:most] for text in body["input"]]}
