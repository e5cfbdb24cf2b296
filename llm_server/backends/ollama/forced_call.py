"""A forced `tool_choice`, which Ollama lacks: its output is held to a call's schema, and read back as that call."""

from llm_server.backends.openai.fields import only_tool
from llm_server.backends.reading import dig
from llm_server.protocol import jsonio
from llm_server.protocol.errors import bad_field
from llm_server.protocol.jsonio import Json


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
