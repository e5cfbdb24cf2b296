"""Mends what an engine would refuse in a chat's earlier turns, and so in every later request of that chat."""

import json
from typing import Any

from llm_server.protocol import jsonio
from llm_server.protocol.bounds import check_values
from llm_server.protocol.jsonio import Json


def notice(text: str) -> str:
    """Words for the model, in the place of something that it cannot be given."""
    return f"[{text}.]"


def with_whole_arguments(messages: list[Json]) -> list[Json]:
    """Engines parse the arguments of earlier calls. Those that are no JSON object, as when cut short, are wrapped."""
    with_calls = [index for index, message in enumerate(messages) if isinstance(message.get("tool_calls"), list)]
    if not with_calls:
        return messages
    texts = [_arguments(call) or "" for index in with_calls for call in messages[index]["tool_calls"]]
    check_values([text.encode(errors="replace") for text in texts], "The text of the tool calls' arguments")
    mended = list(messages)
    for index in with_calls:
        mended[index] = messages[index] | {"tool_calls": list(map(_mended, messages[index]["tool_calls"]))}
    return mended


def _arguments(call: Any) -> str | None:
    function = call.get("function") if isinstance(call, dict) else None
    return text if isinstance(function, dict) and isinstance(text := function.get("arguments"), str) else None


def _mended(call: Any) -> Any:
    if (text := _arguments(call)) is None or _is_object(text):
        return call
    arguments = jsonio.dumps({"invalid_json": text} if text.strip() else {}).decode()
    return call | {"function": call["function"] | {"arguments": arguments}}


def _is_object(text: str) -> bool:
    """By the standard parser, which is as strict as the engines'."""
    try:
        return isinstance(json.loads(text, parse_constant=int), dict)  # int refuses NaN and Infinity
    except (ValueError, RecursionError):
        return False


def with_less_media(messages: list[Json]) -> list[Json]:
    """For a model that takes no images or sound, or fewer. Earlier turns lose theirs first, and then a tool's result.

    What the user has just sent stays, since they can send something else.
    """
    *earlier, last = messages
    if (texts := list(map(_only_text, earlier))) != earlier:
        return [*texts, last]
    is_users_own = last["role"] == "user" and not (earlier and earlier[-1]["role"] == "tool")
    return messages if is_users_own else [*earlier, _only_text(last)]


def _only_text(message: Json) -> Json:
    if not isinstance(parts := message.get("content"), list):
        return message
    left_out = notice("An image or a recording was left out, since this model cannot take it")
    texts = [part if isinstance(part, str) else str(part.get("text", left_out)) for part in parts]
    return message | {"content": "\n\n".join(texts)} if left_out in texts else message
