"""A chat request's tools, which are all functions."""

from llm_server.front.dialects.content_blocks.fields import without_nulls
from llm_server.front.dialects.content_blocks.half_characters import whole_characters
from llm_server.protocol.errors import bad_field
from llm_server.protocol.jsonio import Json


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None = None) -> Json:
    schema = parameters or {"type": "object", "properties": {}}
    text = whole_characters(description or "")
    function = without_nulls(name=name, description=text, parameters=schema, strict=strict or None)
    return {"type": "function", "function": function}


def tool_fields(tools: list[Json], choice: str | Json | None, parallel: bool | None) -> Json:
    """The chat request's fields about tools. With no tools there are none, since engines refuse them then."""
    if isinstance(choice, dict) and all(tool["function"]["name"] != choice["function"]["name"] for tool in tools):
        raise bad_field("tool_choice", "must name one of the client's own tools; the proxy runs none itself")
    if choice == "required" and not tools:
        raise bad_field("tool_choice", "demands a call, so 'tools' must hold one of the client's own tools")
    return without_nulls(tools=tools, tool_choice=choice, parallel_tool_calls=parallel) if tools else {}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}
