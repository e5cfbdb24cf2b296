"""The Responses API's tools as plain functions, which is all that a chat request has."""

from dataclasses import dataclass

from llm_server.front.dialects.content_blocks.history import (
    function_tool,
    named_choice,
    not_one_of,
    objects,
    tool_fields,
)
from llm_server.protocol import jsonio
from llm_server.protocol.errors import bad_field
from llm_server.protocol.fields import optional, required
from llm_server.protocol.jsonio import Json

_MODES = ("auto", "required", "none")


@dataclass(frozen=True, slots=True)
class Tool:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False  # it takes free text, which travels as the argument `input`

    @classmethod
    def named_in(cls, item: Json, where: str) -> "Tool":
        return cls(required(item, "name", str, where), optional(item, "namespace", str, where))

    @property
    def flat_name(self) -> str:
        if not self.namespace or self.namespace == "functions":  # the default one, whose tools prompts name bare
            return self.name
        return f"{self.namespace.removesuffix('__')}__{self.name}"


class Toolbox:
    def __init__(self) -> None:
        self._tools: dict[str, Tool] = {}
        self._functions: dict[str, Json] = {}

    def add_from(self, parent: Json, where: str = "", namespace: str | None = None) -> None:
        """Tools of other types, such as `web_search`, are OpenAI's to run. The model is not told of them."""
        for given, inner in objects(parent, "tools", where):
            kind = required(given, "type", str, inner)
            if kind == "namespace":
                self.add_from(given, inner, required(given, "name", str, inner))
            elif kind in ("function", "custom"):
                self._add(Tool(required(given, "name", str, inner), namespace, kind == "custom"), given, inner)

    def _add(self, tool: Tool, given: Json, where: str) -> None:
        if self._tools.setdefault(tool.flat_name, tool) != tool:
            raise bad_field(where + "name", "is also another tool's, once namespaces are joined on. Rename one")
        schema = _free_text_schema(given, where) if tool.is_custom else optional(given, "parameters", dict, where)
        description, strict = optional(given, "description", str, where), optional(given, "strict", bool, where)
        self._functions[tool.flat_name] = function_tool(tool.flat_name, description, schema, strict)

    def find(self, flat_name: str) -> Tool:
        return self._tools.get(flat_name) or Tool(flat_name)

    def chat_fields(self, body: Json) -> Json:
        choice, functions, where = body.get("tool_choice"), list(self._functions.values()), "tool_choice."
        if isinstance(choice, dict):
            kind = required(choice, "type", str, where)
            if kind == "allowed_tools":
                listed = objects(choice, "tools", where)
                allowed = {Tool.named_in(tool, inner).flat_name for tool, inner in listed if "name" in tool}
                functions = [function for name, function in self._functions.items() if name in allowed]
                if (choice := choice.get("mode") or "auto") not in _MODES:
                    raise not_one_of(where + "mode", *_MODES)
            elif kind in ("function", "custom"):
                choice = named_choice(Tool.named_in(choice, where).flat_name)
            else:
                raise not_one_of(where + "type", "function", "custom", "allowed_tools")
        elif choice is not None and choice not in _MODES:
            raise not_one_of("tool_choice", *_MODES, "an object")
        return tool_fields(functions, choice, optional(body, "parallel_tool_calls", bool))


def _free_text_schema(tool: Json, where: str) -> Json:
    grammar = optional(optional(tool, "format", dict, where) or {}, "definition", str, where + "format.")
    description = f"Text that follows this grammar:\n{grammar}" if grammar else "Free text."
    properties = {"input": {"type": "string", "description": description}}
    return {"type": "object", "properties": properties, "required": ["input"]}


def wrap_free_text(text: str) -> str:
    return jsonio.dumps({"input": text}).decode()


def unwrap_free_text(arguments: str) -> str:
    """Arguments of another shape go to the client as they are, and its tool tells the model what is wrong."""
    text = (jsonio.object_or_none(arguments) or {}).get("input")
    return text if isinstance(text, str) else arguments
