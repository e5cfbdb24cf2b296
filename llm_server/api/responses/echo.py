"""The fields of a Response that repeat its request. Each is whole, with the default where it was not given."""

from llm_server.api.content_blocks.reading import not_one_of, objects
from llm_server.api.responses.tools import is_hosted
from llm_server.protocol.fields import optional
from llm_server.protocol.jsonio import Json

_DEFAULTS: tuple[tuple[str, type, object], ...] = (
    *((name, str, None) for name in ("instructions", "previous_response_id", "user", "safety_identifier")),
    *((name, str, None) for name in ("prompt_cache_key", "prompt_cache_retention")),
    *((name, int, None) for name in ("max_output_tokens", "max_tool_calls")),
    *(("temperature", float, 1.0), ("top_p", float, 1.0), ("top_logprobs", int, 0)),
    *(("presence_penalty", float, 0.0), ("frequency_penalty", float, 0.0), ("truncation", str, "disabled")),
    *(("parallel_tool_calls", bool, True), ("store", bool, False), ("background", bool, False)),
)
_ONLY_AT_OPENAI = (
    *("access_programs", "conversation", "image", "input_transformations", "moderation", "prompt"),
    *("prompt_cache_diagnostics", "prompt_cache_options", "tool_usage"),
)
_REASONING = ("effort", "summary", "generate_summary", "context", "mode", "experimental")
_ANY_TOOL = ("description", "allowed_callers", "async", "defer_loading")
_TOOL_FIELDS = {
    "function": (*_ANY_TOOL, "parameters", "strict", "output_schema"),
    "custom": (*_ANY_TOOL, "format"),
    "tool_search": ("description", "execution", "parameters"),
    "apply_patch": ("allowed_callers",),
    "shell": ("allowed_callers", "environment"),
}


def echo(asked: Json) -> Json:
    """The fields. Raises ApiError for one of the wrong type."""
    given: Json = {name: optional(asked, name, kind) for name, kind, _ in _DEFAULTS}
    fields = {name: default if given[name] is None else given[name] for name, _, default in _DEFAULTS}
    if fields["truncation"] not in ("auto", "disabled"):
        raise not_one_of("truncation", "auto", "disabled")
    if fields["user"] is None:  # the published schema allows no null
        del fields["user"]
    return {
        **dict.fromkeys(_ONLY_AT_OPENAI),
        **fields,
        "service_tier": "default",
        "metadata": optional(asked, "metadata", dict) or {},
        "reasoning": dict.fromkeys(_REASONING) | (optional(asked, "reasoning", dict) or {}),
        "text": _text(optional(asked, "text", dict) or {}),
        "tools": _tools(asked),
        "tool_choice": _choice(asked.get("tool_choice") or "auto"),
    }


def _text(given: Json) -> Json:
    wanted = given.get("format") or {"type": "text"}
    if wanted["type"] == "json_schema":
        wanted = {"description": None, **wanted, "name": wanted.get("name") or "output"}
        wanted["strict"] = bool(wanted.get("strict"))
    return {"format": wanted, "verbosity": optional(given, "verbosity", str, "text.") or "medium"}


def _tools(parent: Json) -> list[Json]:
    """Those that the model is told of."""
    given = (tool for tool, _ in objects(parent, "tools") if not is_hosted(tool))
    tools = [dict.fromkeys(_TOOL_FIELDS.get(tool["type"], ())) | tool for tool in given]
    for tool in tools:
        if tool["type"] == "namespace":
            tool |= {"description": tool.get("description") or "", "tools": _tools(tool)}
    return tools


def _choice(choice: str | Json) -> str | Json:
    if isinstance(choice, dict) and choice["type"] == "allowed_tools":
        return choice | {"mode": choice.get("mode") or "auto", "tools": choice.get("tools") or []}
    return choice
