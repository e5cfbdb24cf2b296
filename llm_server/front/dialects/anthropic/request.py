"""A Messages request as a chat request."""

from llm_server.front.dialects.anthropic.blocks import History
from llm_server.front.dialects.anthropic.tools import read_tools
from llm_server.front.dialects.content_blocks.fields import other_fields, without_nulls
from llm_server.front.dialects.content_blocks.summary import ASK_FOR_SUMMARY
from llm_server.protocol.errors import bad_field
from llm_server.protocol.fields import optional, required
from llm_server.protocol.jsonio import Json

_TRANSLATED_OR_DROPPED = frozenset(
    {
        *("messages", "system", "max_tokens", "stop_sequences", "tools", "tool_choice", "thinking", "metadata"),
        *("output_config", "output_format", "context_management", "cache_control", "container", "mcp_servers"),
        *("service_tier", "inference_geo", "speed", "betas", "anthropic_version", "anthropic_beta"),
        *("diagnostics", "user_profile_id", "workspace_id", "billing_policy", "compaction", "fallbacks"),
        *("fallback_credit_token", "resumption", "server_timeout_minutes", "thread"),
    }
)


def to_chat(body: Json, allow_media_urls: bool, *, only_counts: bool = False) -> Json:
    if (optional(body, "thread", dict) or {}).get("type") == "continue":
        raise bad_field("thread", "cannot be continued, since this server keeps none. Send the whole conversation")
    history = History(allow_media_urls)
    ask = "" if only_counts else _ask_for_summary(body)
    chat = other_fields(body, _TRANSLATED_OR_DROPPED) | history.read(body, ask) | _thinking(body, history.effort)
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
