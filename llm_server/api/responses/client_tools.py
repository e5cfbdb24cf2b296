"""The tools that OpenAI defines and the client runs. Here a model knows none by heart, so each becomes a function."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from llm_server.protocol.jsonio import Json

_TEXT, _TEXTS = {"type": "string"}, {"type": "array", "items": {"type": "string"}}


class ClientTool(NamedTuple):
    """One such tool. Its type is also its function's name, and its calls are items of the type `TYPE_call`."""

    description: str
    parameters: Json
    field: str  # where its call item keeps the arguments
    output: str  # the type of the item that holds its result
    fields_for: Callable[[Json], Json | None]  # a call item's own fields, or None if the arguments do not fit


def _schema(*required: str, **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}


def _are_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(text, str) for text in value)


def _if(kind: type, value: Any) -> Any:
    return value if type(value) is kind else None


def _search(arguments: Json) -> Json:
    return {"execution": "client", "arguments": arguments, "created_by": None}


def _patch(arguments: Json) -> Json | None:
    kind = arguments.get("type")
    names = ("type", "path") if kind == "delete_file" else ("type", "path", "diff")
    if kind not in ("create_file", "update_file", "delete_file") or not _are_texts([arguments.get(n) for n in names]):
        return None
    return {"operation": {name: arguments[name] for name in names}, "caller": None, "created_by": None}


def _shell(arguments: Json) -> Json | None:
    if not _are_texts(arguments.get("commands")):
        return None
    limits = {name: _if(int, arguments.get(name)) for name in ("timeout_ms", "max_output_length")}
    action = {"commands": arguments["commands"], **limits}
    return {"action": action, "environment": None, "caller": None, "created_by": None}


def _local_shell(arguments: Json) -> Json | None:
    if not _are_texts(arguments.get("command")):
        return None
    action = {"type": "exec", "command": arguments["command"], "env": {}, "user": None}
    folder, timeout = _if(str, arguments.get("working_directory")), _if(int, arguments.get("timeout_ms"))
    return {"action": action | {"working_directory": folder, "timeout_ms": timeout}}


CLIENT_TOOLS: Mapping[str, ClientTool] = MappingProxyType(
    {
        "tool_search": ClientTool(
            "Search for more tools. You can call those that it finds.",
            _schema("query", query=_TEXT),
            "arguments",
            "tool_search_output",
            _search,
        ),
        "apply_patch": ClientTool(
            "Create, update or delete one file. In the diff, each hunk starts with a line '@@', and each other line "
            "with ' ' to keep it, '-' to remove it or '+' to add it. A new file's diff has only '+' lines.",
            _schema(
                "type",
                "path",
                type={"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
                path=_TEXT,
                diff=_TEXT,
            ),
            "operation",
            "apply_patch_call_output",
            _patch,
        ),
        "shell": ClientTool(
            "Run shell commands, in order.",
            _schema("commands", commands=_TEXTS, timeout_ms={"type": "integer"}),
            "action",
            "shell_call_output",
            _shell,
        ),
        "local_shell": ClientTool(
            "Run one program. The command is the program and its arguments.",
            _schema("command", command=_TEXTS, working_directory=_TEXT, timeout_ms={"type": "integer"}),
            "action",
            "local_shell_call_output",
            _local_shell,
        ),
    }
)


def is_run_by_client(tool: Json) -> bool:
    if tool["type"] == "tool_search":
        return tool.get("execution") == "client"
    environment = tool.get("environment")
    return tool["type"] in CLIENT_TOOLS and (not isinstance(environment, dict) or environment.get("type") == "local")
