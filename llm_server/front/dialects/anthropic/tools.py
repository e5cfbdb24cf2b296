"""A Messages request's tools as functions."""

from collections.abc import Iterable

from llm_server.front.dialects.content_blocks.fields import not_one_of, objects
from llm_server.front.dialects.content_blocks.functions import function_tool, named_choice, tool_fields
from llm_server.protocol import jsonio
from llm_server.protocol.fields import optional, required
from llm_server.protocol.jsonio import Json

_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
_FILE_FIELDS = {
    **dict.fromkeys(("path", "file_text", "old_str", "new_str", "insert_text"), _TEXT),
    "insert_line": _NUMBER,
    "view_range": {"type": "array", "items": _NUMBER},
}
_FILE_COMMANDS = ["view", "create", "str_replace", "insert"]
_FILE_HELP = (
    "'view' shows a file or folder, or the lines in view_range. 'create' writes file_text. 'str_replace' replaces "
    "old_str, which must occur once, with new_str. 'insert' adds insert_text after the line insert_line."
)
# The tools that Anthropic defines and the client runs, by their type less its date. Only Claude knows them by heart.
_CLIENT_TOOLS: dict[str, tuple[str, Json]] = {
    "bash": ("Run a command in a shell that keeps its state.", {"command": _TEXT, "restart": {"type": "boolean"}}),
    "text_editor": (
        f"View and edit files. {_FILE_HELP}",
        {"command": _TEXT | {"enum": _FILE_COMMANDS}, **_FILE_FIELDS},
    ),
    "memory": (
        f"Keep notes between conversations, in files under /memories. {_FILE_HELP} 'delete' removes a path, and "
        "'rename' moves old_path to new_path.",
        {
            "command": _TEXT | {"enum": [*_FILE_COMMANDS, "delete", "rename"]},
            **_FILE_FIELDS,
            **dict.fromkeys(("old_path", "new_path"), _TEXT),
        },
    ),
}


def read_tools(body: Json, changes: Iterable[tuple[Json, str]]) -> Json:
    """The chat request's fields. `changes` are the history's blocks that add or remove a tool."""
    functions = {f["function"]["name"]: f for tool, where in objects(body, "tools") if (f := _function(tool, where))}
    removed: set[str | None] = set()
    for change, where in changes:
        tool, where = required(change, "tool", dict, where), where + "tool."
        name = optional(tool, "name", str, where)
        definition = optional(tool, "definition", dict, where)
        if definition and (function := _function(definition, where + "definition.")):
            functions[name := function["function"]["name"]] = function
        (removed.add if change.get("type") == "tool_removal" else removed.discard)(name)
    tools = [function for name, function in functions.items() if name not in removed]
    if (choice := optional(body, "tool_choice", dict)) is None:
        return tool_fields(tools, None, None)
    where, modes = "tool_choice.", {"auto": "auto", "any": "required", "none": "none"}
    if (kind := required(choice, "type", str, where)) not in (*modes, "tool"):
        raise not_one_of(where + "type", *modes, "tool")
    is_serial = optional(choice, "disable_parallel_tool_use", bool, where)
    chosen = modes.get(kind) or named_choice(required(choice, "name", str, where))
    return tool_fields(tools, chosen, None if is_serial is None else not is_serial)


def _function(tool: Json, where: str) -> Json | None:
    """A tool as a function, or None for one that Anthropic runs, such as `web_search`."""
    kind = optional(tool, "type", str, where) or "custom"
    if kind == "custom":
        description, schema = optional(tool, "description", str, where), required(tool, "input_schema", dict, where)
    elif known := _CLIENT_TOOLS.get(kind.rpartition("_")[0]):
        description, schema = known[0], {"type": "object", "properties": known[1], "required": ["command"]}
    else:
        return None
    if examples := optional(tool, "input_examples", list, where):
        description = f"{description or ''}\n\nExamples of its input: {jsonio.dumps(examples).decode()}".strip()
    return function_tool(required(tool, "name", str, where), description, schema, optional(tool, "strict", bool, where))
