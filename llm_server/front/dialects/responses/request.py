"""A Responses request as a chat request."""

from llm_server.front.dialects.content_blocks.history import (
    Content,
    Conversation,
    image_part,
    not_one_of,
    objects,
    other_fields,
    text_or_objects,
    without_nulls,
)
from llm_server.front.dialects.responses.tools import Tool, Toolbox, wrap_free_text
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.fields import optional, required
from llm_server.protocol.jsonio import Json

_NEEDS_STATE = {
    "previous_response_id": "Send the whole conversation in 'input'",
    "conversation": "Send the whole conversation in 'input'",
    "background": "Leave it out, and set 'stream' for a long reply",
    "prompt": "Send the prompt's text in 'instructions'",
}
_TRANSLATED_OR_DROPPED = frozenset(
    {
        *_NEEDS_STATE,
        *("input", "instructions", "max_output_tokens", "max_tokens", "tools", "tool_choice", "parallel_tool_calls"),
        *("text", "reasoning", "store", "include", "metadata", "client_metadata", "stream_options", "truncation"),
        *("prompt_cache_key", "prompt_cache_retention", "safety_identifier", "service_tier", "max_tool_calls"),
        *("top_logprobs", "context_management"),
    }
)
_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_DROPPED_ITEMS = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("tool_search_call", "tool_search_output", "configuration_update"),
)


def to_chat(body: Json, allow_media_urls: bool) -> tuple[Json, Toolbox]:
    """The toolbox gives the reply's calls their own names back."""
    for field, fix in _NEEDS_STATE.items():
        if body.get(field):
            raise _stateless(field, fix)
    toolbox = Toolbox()
    toolbox.add_from(body)
    messages = _History(toolbox, allow_media_urls).read(body)
    length_field = "max_tokens" if body.get("max_output_tokens") is None else "max_output_tokens"
    length = optional(body, length_field, int)
    if length is not None and length < 1:
        raise bad_field(length_field, "must be at least 1")
    optional(body, "metadata", dict)
    effort = optional(optional(body, "reasoning", dict) or {}, "effort", str, "reasoning.")
    chat = other_fields(body, _TRANSLATED_OR_DROPPED) | {"messages": messages} | toolbox.chat_fields(body)
    return chat | without_nulls(max_tokens=length, reasoning_effort=effort, response_format=_format(body)), toolbox


class _History:
    def __init__(self, toolbox: Toolbox, allow_media_urls: bool) -> None:
        self._toolbox = toolbox
        self._allow_media_urls = allow_media_urls
        self._conversation = Conversation()

    def read(self, body: Json) -> list[Json]:
        if instructions := optional(body, "instructions", str):
            self._conversation.add_system([instructions])
        given = body.get("input")
        if isinstance(given, str):
            self._conversation.add_user([given])
        elif isinstance(given, list):
            for item, where in objects(body, "input"):
                self._add_item(item, where)
        else:
            raise bad_field("input", "must be a string or a list of items")
        if not (messages := self._conversation.messages()):
            raise bad_field("input", "must hold at least one message")
        return messages

    def _add_item(self, item: Json, where: str) -> None:
        kind, conversation = optional(item, "type", str, where), self._conversation
        if kind == "item_reference" or (kind is None and item.keys() == {"id"}):
            raise _stateless(where + "id", "Send the item itself")
        if kind in (None, "message"):
            self._add_message(item, where)
        elif kind in _CALLS:
            if kind == "function_call":
                arguments = required(item, "arguments", str, where) or "{}"
            else:
                arguments = wrap_free_text(required(item, "input", str, where))
            name = Tool.named_in(item, where).flat_name
            conversation.add_call(required(item, "call_id", str, where), name, arguments)
        elif kind in _RESULTS:
            conversation.add_result(required(item, "call_id", str, where), self._content(item, "output", where))
        elif kind == "reasoning":
            for part, inner in objects(item, "content" if item.get("content") else "summary", where):
                conversation.add_reasoning(required(part, "text", str, inner))
        elif kind == "agent_message":
            conversation.add_user([self._agent_part(part, inner) for part, inner in objects(item, "content", where)])
        elif kind == "additional_tools":
            self._toolbox.add_from(item, where)
        elif kind not in _DROPPED_ITEMS:
            raise not_one_of(where + "type", "message", "reasoning", *_CALLS, *_RESULTS)

    def _add_message(self, item: Json, where: str) -> None:
        conversation = self._conversation
        adders = {
            "user": conversation.add_user,
            "assistant": conversation.add_assistant,
            "system": conversation.add_system,
            "developer": conversation.add_system,
        }
        if (role := required(item, "role", str, where)) not in adders:
            raise not_one_of(where + "role", *adders)
        adders[role](self._content(item, "content", where))

    def _content(self, item: Json, field: str, where: str) -> Content:
        if item.get(field) is None:
            raise bad_field(where + field, "is required")
        return [self._part(part, inner) for part, inner in text_or_objects(item, field, where, "input_text")]

    def _agent_part(self, part: Json, where: str) -> str | Json:
        """Codex labels what one agent tells another as encrypted. It is the model's own text, which here never is."""
        if part.get("type") == "encrypted_content":
            return required(part, "encrypted_content", str, where)
        return self._part(part, where)

    def _part(self, part: Json, where: str) -> str | Json:
        kind = required(part, "type", str, where)
        if kind in ("input_text", "output_text", "text"):
            return required(part, "text", str, where)
        if kind == "refusal":
            return required(part, "refusal", str, where)
        if kind != "input_image":
            raise bad_field(where + "type", "must be input_text, output_text or input_image. Send a file as its text")
        if part.get("file_id") and not part.get("image_url"):
            raise _stateless(where + "file_id", "Send the image as a data: URL in 'image_url'")
        detail = optional(part, "detail", str, where)
        url, known_detail = required(part, "image_url", str, where), detail if detail in ("low", "high") else None
        return image_part(url, where + "image_url", self._allow_media_urls, known_detail)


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


def _stateless(field: str, fix: str) -> ApiError:
    message = f"'{field}' is not supported, since this server stores nothing between requests. {fix}."
    return ApiError(400, message, "unsupported_parameter", param=field)
