"""Translates the parts of Ollama's chat API that differ from OpenAI's, and makes up for its lack of `tool_choice`."""

from typing import Any

from llm_server.backends.openai.fields import only_tool
from llm_server.backends.openai.providers import new_call_id
from llm_server.backends.reading import dig, logprobs_as_lists
from llm_server.protocol import jsonio
from llm_server.protocol.errors import MalformedOutput, bad_field
from llm_server.protocol.fields import optional, required
from llm_server.protocol.jsonio import Json


def image_data(image_url: Any, where: str) -> str:
    url = image_url.get("url") if isinstance(image_url, dict) else image_url
    if not isinstance(url, str) or not url.startswith("data:") or ";base64," not in url:
        raise bad_field(where, "must hold images as base64 data: URLs, since Ollama fetches none")
    return url.partition(";base64,")[2]


def earlier_calls(message: Json, where: str) -> list[Json]:
    """A message's calls for Ollama, which takes arguments as an object rather than as text."""
    calls = []
    for call in optional(message, "tool_calls", list, f"{where}.") or ():
        if not isinstance(call, dict):
            raise bad_field(f"{where}.tool_calls", "must be a list of objects")
        inside = f"{where}.tool_calls.function."
        function = required(call, "function", dict, f"{where}.tool_calls.")
        arguments = jsonio.object_or_none(optional(function, "arguments", str, inside) or "{}")
        if arguments is None:
            raise bad_field(inside + "arguments", "must be a JSON object, as text")
        name = required(function, "name", str, inside)
        calls.append({"id": str(call.get("id") or ""), "function": {"name": name, "arguments": arguments}})
    return calls


def output_format(response_format: Json) -> Json | str | None:
    kind = response_format.get("type") or "text"
    if kind == "json_schema":
        wrapper = required(response_format, "json_schema", dict, "response_format.")
        return optional(wrapper, "schema", dict, "response_format.json_schema.") or "json"
    if kind not in ("text", "json_object"):
        raise bad_field("response_format.type", "must be text, json_object or json_schema")
    return "json" if kind == "json_object" else None


def new_calls(calls: Any, first_index: int) -> list[Json]:
    """Ollama's calls as OpenAI's deltas. Each arrives whole."""
    try:
        return [
            {
                "index": index,
                "id": call.get("id") or new_call_id(),
                "type": "function",
                "function": {
                    "name": call["function"]["name"],
                    "arguments": jsonio.dumps(call["function"].get("arguments") or {}).decode(),
                },
            }
            for index, call in enumerate(calls, first_index)
        ]
    except (AttributeError, KeyError, TypeError):
        raise MalformedOutput("a tool call has the wrong shape") from None


def logprobs(entries: Any, is_chat: bool) -> Json | None:
    if not entries:
        return None
    try:
        if is_chat:
            return {"content": [{"top_logprobs": [], **entry} for entry in entries]}
        return logprobs_as_lists(entries)
    except (AttributeError, KeyError, TypeError):
        raise MalformedOutput("a frame's logprobs have the wrong shape") from None


class ForcedCall:
    def __init__(self, tools: list[Json]) -> None:
        self.tools = tools
        self._schemas = {str(dig(tool, "function", "name")): _parameters(tool) for tool in tools}
        self._text = ""

    @classmethod
    def asked_in(cls, body: Json) -> "ForcedCall | None":
        if (name := dig(body, "tool_choice", "function", "name")) is not None:
            return cls(only_tool(body, name))
        return cls(body["tools"]) if body.get("tool_choice") == "required" and body.get("tools") else None

    @property
    def schema(self) -> Json:
        """What the model must write: a tool's name and arguments, or the arguments alone if there is one tool."""
        if len(self._schemas) == 1:
            return next(iter(self._schemas.values()))
        shared = {name: part for schema in self._schemas.values() for name, part in (schema.get("$defs") or {}).items()}
        calls = [
            {
                "type": "object",
                "properties": {"name": {"const": name}, "arguments": schema},
                "required": ["name", "arguments"],
            }
            for name, schema in self._schemas.items()
        ]
        return {"anyOf": calls, "$defs": shared}

    def as_call(self, frame: Json) -> Json:
        """Holds a frame's text back. The last frame gets all of it, as a call if it is one."""
        message = frame.get("message")
        if not isinstance(message, dict) or not isinstance(text := message.get("content", ""), str):
            return frame
        self._text += text
        message = {**message, "content": ""}
        if frame.get("done"):
            call = self._call()
            message |= {"tool_calls": [{"function": call}]} if call else {"content": self._text}
        return {**frame, "message": message}

    def _call(self) -> Json | None:
        if (written := jsonio.object_or_none(self._text)) is None:
            return None
        if len(self._schemas) == 1:
            return {"name": next(iter(self._schemas)), "arguments": written}
        return written if str(written.get("name")) in self._schemas else None


def _parameters(tool: Json) -> Json:
    schema = dig(tool, "function", "parameters") or {"type": "object"}
    if not isinstance(schema, dict) or not isinstance(schema.get("$defs") or {}, dict):
        raise bad_field("tools", "must give each function's parameters as a JSON schema")
    return schema
