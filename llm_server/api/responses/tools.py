"""The Responses API's tools as plain functions, which is all that a chat request has."""

from collections.abc import Iterator
from dataclasses import dataclass

from llm_server.api.content_blocks.reading import function_tool, named_choice, not_one_of, objects, tool_fields
from llm_server.api.responses.client_tools import CLIENT_TOOLS, ClientTool, is_run_by_client
from llm_server.protocol import jsonio
from llm_server.protocol.bounds import MAX_NAME, MAX_TOOLS, check_count
from llm_server.protocol.errors import bad_field
from llm_server.protocol.fields import optional, required
from llm_server.protocol.jsonio import Json

_MODES = ("auto", "required", "none")


@dataclass(frozen=True, slots=True)
class Tool:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    kind: str = "function"  # or "custom", whose free text travels as the argument `input`, or one of CLIENT_TOOLS

    @classmethod
    def named_in(cls, item: Json, where: str) -> "Tool":
        return cls(required(item, "name", str, where), optional(item, "namespace", str, where))

    @property
    def built_in(self) -> ClientTool | None:
        return CLIENT_TOOLS.get(self.kind)

    @property
    def flat_name(self) -> str:
        if not self.namespace or self.namespace == "functions":  # the default one, whose tools prompts name bare
            return self.name
        return f"{self.namespace.removesuffix('__')}__{self.name}"


class Toolbox:
    """A request's tools: as functions for the engine, and by their own names for the calls in the reply."""

    def __init__(self) -> None:
        self._tools: dict[str, Tool] = {}
        self._functions: dict[str, Json] = {}
        self._count = 0  # with those that are given twice, or that the model is not told of

    def add_from(self, body: Json) -> None:
        for tool, function, where in self._read(body, ""):
            if self._tools.setdefault(tool.flat_name, tool) != tool:
                raise bad_field(where + "name", "is also another tool's, once namespaces are joined on. Rename one")
            self._functions[tool.flat_name] = function

    def add_found(self, item: Json, where: str) -> list[str]:
        """Adds the tools in an item of the history, but for any whose name is taken, and gives their names."""
        names = []
        for tool, function, _ in self._read(item, where):
            if self._tools.setdefault(tool.flat_name, tool) == tool:
                self._functions[tool.flat_name] = function
                names.append(tool.flat_name)
        return names

    def find(self, flat_name: str) -> Tool:
        return self._tools.get(flat_name) or Tool(flat_name)

    def take_chat_fields(self, body: Json) -> Json:
        """The chat request's fields about tools. Only the names stay here, since the request may have long to wait."""
        by_name, self._functions = self._functions, {}
        choice, functions, where = body.get("tool_choice"), list(by_name.values()), "tool_choice."
        if isinstance(choice, dict):
            kind = required(choice, "type", str, where)
            if kind == "allowed_tools":
                listed = objects(choice, "tools", where)
                allowed = {_chosen_name(tool, inner) for tool, inner in listed}
                functions = [function for name, function in by_name.items() if name in allowed]
                if (choice := choice.get("mode") or "auto") not in _MODES:
                    raise not_one_of(where + "mode", *_MODES)
            elif kind in ("function", "custom", *CLIENT_TOOLS):
                choice = named_choice(_chosen_name(choice, where))
            else:
                raise not_one_of(where + "type", "function", "custom", *CLIENT_TOOLS, "allowed_tools")
        elif choice is not None and choice not in _MODES:
            raise not_one_of("tool_choice", *_MODES, "an object")
        return tool_fields(functions, choice, optional(body, "parallel_tool_calls", bool))

    def _read(self, parent: Json, where: str, namespace: str | None = None) -> Iterator[tuple[Tool, Json, str]]:
        """Each tool with its function. The model is not told of hosted ones."""
        for given, inner in objects(parent, "tools", where):
            self._count += 1
            check_count("tools", self._count, MAX_TOOLS, "tools")
            kind = required(given, "type", str, inner)
            if kind == "namespace":
                check_count(inner + "name", name := required(given, "name", str, inner), MAX_NAME, "characters")
                yield from self._read(given, inner, name)
            elif not is_hosted(given):
                tool = Tool(kind if kind in CLIENT_TOOLS else required(given, "name", str, inner), namespace, kind)
                schema = (
                    _free_text_schema(given, inner) if kind == "custom" else optional(given, "parameters", dict, inner)
                )
                description, strict = optional(given, "description", str, inner), optional(given, "strict", bool, inner)
                if tool.built_in:
                    description, schema = description or tool.built_in.description, schema or tool.built_in.parameters
                yield tool, function_tool(tool.flat_name, description, schema, strict), inner


def is_hosted(tool: Json) -> bool:
    """Whether OpenAI itself would run it, as it does `web_search`."""
    return tool.get("type") not in ("function", "custom", "namespace") and not is_run_by_client(tool)


def hosted_types(parent: Json) -> Iterator[str]:
    for tool, where in objects(parent, "tools"):
        if required(tool, "type", str, where) == "namespace":
            yield from hosted_types(tool)
        elif is_hosted(tool):
            yield tool["type"]


def _chosen_name(choice: Json, where: str) -> str:
    kind = optional(choice, "type", str, where) or "function"
    return Tool.named_in(choice, where).flat_name if kind in ("function", "custom") else kind


def _free_text_schema(tool: Json, where: str) -> Json:
    grammar = optional(optional(tool, "format", dict, where) or {}, "definition", str, where + "format.")
    description = f"Text that follows this grammar:\n{grammar}" if grammar else "Free text."
    properties = {"input": {"type": "string", "description": description}}
    return {"type": "object", "properties": properties, "required": ["input"]}


def wrap_free_text(text: str) -> str:
    return jsonio.dumps({"input": text}).decode()


def unwrap_free_text(arguments: str) -> str:
    """A custom tool's text. Arguments of another shape go as they are, and the tool tells the model so."""
    text = (jsonio.object_or_none(arguments) or {}).get("input")
    return text if isinstance(text, str) else arguments
