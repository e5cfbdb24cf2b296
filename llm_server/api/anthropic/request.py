"""A Messages request as a chat request, and its tools as functions."""

from collections.abc import Iterable

from llm_server.api.anthropic.blocks import History
from llm_server.api.content_blocks.reading import (
    function_tool,
    named_choice,
    not_one_of,
    objects,
    other_fields,
    tool_fields,
    without_nulls,
)
from llm_server.api.content_blocks.sealed import ASK_FOR_SUMMARY
from llm_server.api.support import ANTHROPIC
from llm_server.protocol import jsonio
from llm_server.protocol.errors import bad_field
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


def left_out(body: Json) -> list[str]:
    """Of a request that `to_chat` has accepted."""
    kinds = (str(tool.get("type") or "custom") for tool, _ in objects(body, "tools"))
    hosted = [kind for kind in kinds if kind != "custom" and kind.rpartition("_")[0] not in _CLIENT_TOOLS]
    return [*hosted, *ANTHROPIC.left_out_of(body)]


def to_chat(body: Json, allow_media_urls: bool, *, only_counts: bool = False) -> Json:
    if (optional(body, "thread", dict) or {}).get("type") == "continue":
        raise bad_field("thread", "cannot be continued, since this server keeps none. Send the whole conversation")
    history = History(allow_media_urls)
    ask = "" if only_counts else _ask_for_summary(body)
    chat = other_fields(body, ANTHROPIC.own_fields) | history.read(body, ask) | _thinking(body, history.effort)
    if not ask:
        chat |= read_tools(body, history.tool_changes) | without_nulls(response_format=_response_format(body))
    if not only_counts:
        if (length := required(body, "max_tokens", int)) < 0:
            raise bad_field("max_tokens", "must be at least 0")
        chat["max_tokens"] = max(length, 1)  # 0 only warms the cache, and engines need a token for that
    optional(body, "top_k", int)
    stops = optional(body, "stop_sequences", list)
    if stops and not all(isinstance(stop, str) for stop in stops):
        raise bad_field("stop_sequences", "must be a list of strings")
    user = optional(optional(body, "metadata", dict) or {}, "user_id", str, "metadata.")
    return chat | without_nulls(stop=stops or None, user=user)


def _ask_for_summary(body: Json) -> str:
    """What the model is told in a request for compaction, or "" in any other."""
    if (compaction := optional(body, "compaction", dict)) is None:
        return ""
    return (optional(compaction, "instructions", str, "compaction.") or "").strip() or ASK_FOR_SUMMARY


def _thinking(body: Json, later_effort: str | None) -> Json:
    """The chat's fields about reasoning. A type such as `adaptive` leaves it to the model whether to think."""
    thinking = optional(body, "thinking", dict) or {}
    kind = optional(thinking, "type", str, "thinking.")
    effort = later_effort or optional(optional(body, "output_config", dict) or {}, "effort", str, "output_config.")
    if kind not in ("enabled", "disabled"):
        return without_nulls(reasoning_effort=effort)
    given = optional(body, "chat_template_kwargs", dict) or {}
    switch = {"chat_template_kwargs": {"enable_thinking": kind == "enabled", **given}}
    if kind == "disabled":  # some engines take an effort as a wish to think
        return switch
    budget = optional(thinking, "budget_tokens", int, "thinking.")
    if budget is not None and budget < 0:
        raise bad_field("thinking.budget_tokens", "must be at least 0")
    return switch | without_nulls(thinking_budget_tokens=budget, reasoning_effort=effort)


def _response_format(body: Json) -> Json | None:
    config = optional(body, "output_config", dict) or {}
    wanted, where = optional(config, "format", dict, "output_config."), "output_config.format."
    if wanted is None:
        wanted, where = optional(body, "output_format", dict), "output_format."
    if wanted is None:
        return None
    return {"type": "json_schema", "json_schema": {"name": "output", "schema": required(wanted, "schema", dict, where)}}
