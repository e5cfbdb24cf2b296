"""A Responses request as a chat request."""

from llm_server.api.content_blocks.call_ids import ids_in
from llm_server.api.content_blocks.reading import not_one_of, objects, other_fields, without_nulls
from llm_server.api.responses.echo import echo
from llm_server.api.responses.items import History
from llm_server.api.responses.reply import ReplyPlan
from llm_server.api.responses.tools import Toolbox, hosted_types
from llm_server.api.support import RESPONSES
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.fields import optional, required
from llm_server.protocol.jsonio import Json

_NEEDS_STATE = {
    "conversation": "Send the whole conversation in 'input'",
    "prompt": "Send the prompt's text in 'instructions'",
}


def to_chat(body: Json, allow_media_urls: bool) -> tuple[Json, ReplyPlan]:
    """The chat request, and what is needed to write its reply. References to stored items are filled in already."""
    for field, fix in _NEEDS_STATE.items():
        if body.get(field):
            message = f"'{field}' is not supported, since this server does not store what it names. {fix}."
            raise ApiError(400, message, "unsupported_parameter", param=field)
    toolbox = Toolbox()
    toolbox.add_from(body)
    history = History(toolbox, allow_media_urls)
    messages = history.read(body)
    length_field = "max_tokens" if body.get("max_output_tokens") is None else "max_output_tokens"
    length = optional(body, length_field, int)
    if length is not None and length < 1:
        raise bad_field(length_field, "must be at least 1")
    chat = other_fields(body, RESPONSES.own_fields) | {"messages": messages}
    chat |= without_nulls(max_tokens=length, reasoning_effort=_effort(body))
    chat |= without_nulls(verbosity=optional(optional(body, "text", dict) or {}, "verbosity", str, "text."))
    chat |= without_nulls(user=body.get("user") or optional(body, "safety_identifier", str))  # either names a person
    shape_of_answer = toolbox.take_chat_fields(body) | without_nulls(response_format=_format(body))
    if not history.ends_in_trigger:
        chat |= shape_of_answer
    if "message.output_text.logprobs" in (optional(body, "include", list) or ()):
        chat |= {"logprobs": True, "top_logprobs": optional(body, "top_logprobs", int) or 0}
    echo(body)  # refuses now what could not be repeated in the reply
    return chat, ReplyPlan(toolbox, ids_in(messages), history.ends_in_trigger)


def left_out(body: Json) -> list[str]:
    return [*hosted_types(body), *RESPONSES.left_out_of(body)]


def _effort(body: Json) -> str | None:
    """The reasoning effort: the request's, unless an item has changed it since."""
    effort = optional(optional(body, "reasoning", dict) or {}, "effort", str, "reasoning.")
    for item, where in objects(body, "input") if isinstance(body.get("input"), list) else ():
        if item.get("type") == "configuration_update":
            changed = optional(item, "reasoning", dict, where) or {}
            effort = optional(changed, "effort", str, where + "reasoning.") or effort
    return effort


def _format(body: Json) -> Json | None:
    wanted, where = optional(optional(body, "text", dict) or {}, "format", dict, "text."), "text.format."
    kind = "text" if wanted is None else required(wanted, "type", str, where)
    if wanted is None or kind == "text":
        return None
    if kind == "json_object":
        return {"type": kind}
    if kind != "json_schema":
        raise not_one_of(where + "type", "text", "json_object", "json_schema")
    schema = without_nulls(
        name=optional(wanted, "name", str, where) or "output",
        description=optional(wanted, "description", str, where),
        schema=required(wanted, "schema", dict, where),
        strict=optional(wanted, "strict", bool, where),
    )
    return {"type": kind, "json_schema": schema}
