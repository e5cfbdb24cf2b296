"""Compaction: the model sums up a conversation, and the client goes on from that summary."""

from llm_server.front.dialects.content_blocks.sealed import seal
from llm_server.front.dialects.responses.stored.listing import listed_item
from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json

ASK_FOR_SUMMARY = (
    "Sum up this conversation for an assistant who will carry it on and cannot see it. Give the user's goals and "
    "wishes, what has been done and found, the names, numbers and paths that matter, and what remains to do. "
    "Call no tool, and write nothing but the summary."
)
SUMMARY_TOKENS = 4096
_KEPT_BYTES_PER_TOKEN = 0.5  # of the context: the users' own words may fill about an eighth of it
_GUESSED_CONTEXT = 32768


def summary_request(body: Json, items: list[Json]) -> Json:
    asked = {name: body[name] for name in ("model", "instructions", "user") if name in body}
    return asked | {
        "input": [*items, {"role": "user", "content": ASK_FOR_SUMMARY}],
        "max_output_tokens": SUMMARY_TOKENS,
    }


def compaction(response: Json, kept: bytes) -> Json:
    """The reply to the client: the messages from `kept_messages`, and then the summary that `response` holds."""
    messages = (item for item in response["output"] if item["type"] == "message")
    if not (summary := "".join(part["text"] for item in messages for part in item["content"]).strip()):
        raise ApiError(502, "The model wrote no summary. Try again, or with another model.", "compaction_failed")
    name = response["id"].removeprefix("resp_")
    output = [*jsonio.loads(kept), {"type": "compaction", "id": f"cmp_{name}", "encrypted_content": seal(summary)}]
    shown = {field: response[field] for field in ("id", "created_at", "usage")}
    return shown | {"object": "response.compaction", "output": output}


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
