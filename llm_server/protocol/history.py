"""Mends what an engine would refuse in a chat's earlier turns, and so in every later request of that chat."""

import json
from typing import Any

from llm_server.protocol import jsonio
from llm_server.protocol.jsonio import Json


def notice(text: str) -> str:
    """Words for the model, in the place of something that it cannot be given."""
    return f"[{text}.]"


def with_whole_arguments(message: Json) -> Json:
    """Engines parse the arguments of earlier calls. Those that are no JSON object, as when cut short, are wrapped."""
    calls = message.get("tool_calls")
    return message | {"tool_calls": [_mended(call) for call in calls]} if isinstance(calls, list) else message


def _mended(call: Any) -> Any:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(text := function.get("arguments"), str) or _is_object(text):
        return call
    arguments = jsonio.dumps({"invalid_json": text} if text.strip() else {}).decode()
    return call | {"function": function | {"arguments": arguments}}


def _is_object(text: str) -> bool:
    """By the standard parser, which is as strict as the engines'."""
    try:
        return isinstance(json.loads(text, parse_constant=int), dict)  # int refuses NaN and Infinity
    except (ValueError, RecursionError):
        return False
