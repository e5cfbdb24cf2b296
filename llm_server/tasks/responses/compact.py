"""Compaction: the model sums up a conversation, and the client goes on from that summary."""

from llm_server.protocol import jsonio
from llm_server.protocol.jsonio import Json
from llm_server.tasks.responses.lookup import listed_item

SUMMARY_TOKENS = 4096
_KEPT_BYTES_PER_TOKEN = 0.5  # of the context: the users' own words may fill about an eighth of it
_GUESSED_CONTEXT = 32768


def summary_request(body: Json, items: list[Json]) -> Json:
    asked = {name: body[name] for name in ("model", "instructions", "user", "safety_identifier") if name in body}
    return asked | {"input": [*items, {"type": "compaction_trigger"}], "max_output_tokens": SUMMARY_TOKENS}


def compaction(response: Json, kept: bytes) -> Json:
    """The reply to the client: the messages from `kept_messages`, and then the compaction item of `response`."""
    shown = {field: response[field] for field in ("id", "created_at", "usage")}
    return shown | {"object": "response.compaction", "output": [*jsonio.loads(kept), *response["output"]]}


def kept_messages(items: list[Json], name: str, context: int | None) -> bytes:
    """What stays word for word, as JSON: every instruction, and the users' newest messages that fit."""
    kept, room = [], (context or _GUESSED_CONTEXT) * _KEPT_BYTES_PER_TOKEN
    for index, item in reversed(list(enumerate(items))):
        if item.get("type") in (None, "message") and item.get("role") != "assistant":
            data, is_users = jsonio.dumps(item), item.get("role") == "user"
            room -= len(data) * is_users
            if room >= 0 or not is_users:
                kept.append(listed_item(f"msg_{name}_{index}", data))
    return jsonio.dumps(kept[::-1])
