"""A Messages request as a chat request."""

from collections.abc import Iterator

from llm_server.front.dialects.content_blocks.history import (
    Content,
    Conversation,
    function_tool,
    image_part,
    named_choice,
    not_one_of,
    objects,
    other_fields,
    text_or_objects,
    tool_fields,
    without_nulls,
)
from llm_server.protocol import jsonio
from llm_server.protocol.errors import bad_field
from llm_server.protocol.fields import optional, required
from llm_server.protocol.jsonio import Json

_TRANSLATED_OR_DROPPED = frozenset(
    {
        *("messages", "system", "max_tokens", "stop_sequences", "tools", "tool_choice", "thinking", "metadata"),
        *("output_config", "output_format", "context_management", "cache_control", "container", "mcp_servers"),
        *("service_tier", "inference_geo", "speed", "betas", "anthropic_version", "anthropic_beta"),
    }
)
# Claude Code's first system block. It differs between requests, so no prefix cache would ever hit.
_BILLING_HEADER = "x-anthropic-billing-header:"


def to_chat(body: Json, allow_media_urls: bool, *, only_counts: bool = False) -> Json:
    chat = other_fields(body, _TRANSLATED_OR_DROPPED)
    chat |= _History(allow_media_urls).read(body) | _tools(body) | _thinking(body)
    if not only_counts:
        chat["max_tokens"] = required(body, "max_tokens", int)
        if chat["max_tokens"] < 1:
            raise bad_field("max_tokens", "must be at least 1")
    optional(body, "top_k", int)
    stops = optional(body, "stop_sequences", list)
    if stops and not all(isinstance(stop, str) for stop in stops):
        raise bad_field("stop_sequences", "must be a list of strings")
    user = optional(optional(body, "metadata", dict) or {}, "user_id", str, "metadata.")
    return chat | without_nulls(stop=stops or None, user=user, response_format=_response_format(body))


class _History:
    def __init__(self, allow_media_urls: bool) -> None:
        self._allow_media_urls = allow_media_urls
        self._conversation = Conversation()

    def read(self, body: Json) -> Json:
        if not required(body, "messages", list):
            raise bad_field("messages", "must hold at least one message")
        self._add_system(body, "system", "")
        for message, where in objects(body, "messages"):
            role = required(message, "role", str, where)
            if role not in ("user", "assistant", "system"):
                raise not_one_of(where + "role", "user", "assistant", "system")
            if message.get("content") is None:
                raise bad_field(where + "content", "is required")
            if role == "system":
                self._add_system(message, "content", where)
                continue
            add = self._add_user_block if role == "user" else self._add_assistant_block
            for block, inner in _blocks(message, "content", where):
                add(block, inner)
        messages = self._conversation.messages()
        if messages and messages[-1] == {"role": "assistant", "content": ""}:
            messages.pop()
        if not messages:
            raise bad_field("messages", "must hold some content")
        if messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
            return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
        return {"messages": messages}

    def _add_system(self, parent: Json, field: str, where: str) -> None:
        for block, inner in _blocks(parent, field, where):
            text = required(block, "text", str, inner)
            if text.startswith(_BILLING_HEADER):
                text = text.partition("\n")[2]
            self._conversation.add_system([text] if text else [])

    def _add_user_block(self, block: Json, where: str) -> None:
        if block.get("type") != "tool_result":
            self._conversation.add_user(self._content(block, where))
            return
        content = self._nested(block, where)
        if optional(block, "is_error", bool, where):
            content.insert(0, "The tool failed.")
        self._conversation.add_result(required(block, "tool_use_id", str, where), content)

    def _add_assistant_block(self, block: Json, where: str) -> None:
        kind = required(block, "type", str, where)
        if kind == "text":
            self._conversation.add_assistant([required(block, "text", str, where)])
        elif kind == "thinking":
            self._conversation.add_reasoning(required(block, "thinking", str, where))
        elif kind == "tool_use":
            call_id, name = required(block, "id", str, where), required(block, "name", str, where)
            self._conversation.add_call(call_id, name, jsonio.dumps(required(block, "input", dict, where)).decode())
        elif not kind.endswith(("redacted_thinking", "_tool_use", "_tool_result")):  # only Anthropic can read those
            raise not_one_of(where + "type", "text", "thinking", "tool_use")

    def _content(self, block: Json, where: str) -> Content:
        kind = required(block, "type", str, where)
        if kind == "text":
            return [required(block, "text", str, where)]
        if kind == "image":
            return [self._image(required(block, "source", dict, where), where + "source.")]
        if kind == "document":
            labels = [optional(block, field, str, where) for field in ("title", "context")]
            return [*filter(None, labels), *self._document(required(block, "source", dict, where), where + "source.")]
        if kind == "search_result":
            return [*(required(block, field, str, where) for field in ("title", "source")), *self._nested(block, where)]
        if kind == "tool_reference":
            return [required(block, "tool_name", str, where)]
        raise not_one_of(where + "type", "text", "image", "document", "search_result", "(in a user's turn) tool_result")

    def _nested(self, parent: Json, where: str) -> Content:
        return [part for block, inner in _blocks(parent, "content", where) for part in self._content(block, inner)]

    def _image(self, source: Json, where: str) -> Json:
        if source.get("type") == "base64":
            url = f"data:{required(source, 'media_type', str, where)};base64,{required(source, 'data', str, where)}"
        elif source.get("type") == "url":
            url = required(source, "url", str, where)
        else:
            raise not_one_of(where + "type", "base64", "url")
        return image_part(url, where + "url", self._allow_media_urls)

    def _document(self, source: Json, where: str) -> Content:
        if source.get("type") == "text":
            return [required(source, "data", str, where)]
        if source.get("type") == "content":
            return self._nested(source, where)
        raise bad_field(where + "type", "must be text or content. Send a PDF as its text, or as images")


def _blocks(parent: Json, field: str, where: str) -> Iterator[tuple[Json, str]]:
    return text_or_objects(parent, field, where, "text")


def _tools(body: Json) -> Json:
    tools = [
        function_tool(
            required(tool, "name", str, where),
            optional(tool, "description", str, where),
            required(tool, "input_schema", dict, where),
            optional(tool, "strict", bool, where),
        )
        for tool, where in objects(body, "tools")
        if optional(tool, "type", str, where) in (None, "custom")  # the other types come with no schema
    ]
    if (choice := optional(body, "tool_choice", dict)) is None:
        return tool_fields(tools, None, None)
    where, modes = "tool_choice.", {"auto": "auto", "any": "required", "none": "none"}
    if (kind := required(choice, "type", str, where)) not in (*modes, "tool"):
        raise not_one_of(where + "type", *modes, "tool")
    is_serial = optional(choice, "disable_parallel_tool_use", bool, where)
    chosen = modes.get(kind) or named_choice(required(choice, "name", str, where))
    return tool_fields(tools, chosen, None if is_serial is None else not is_serial)


def _thinking(body: Json) -> Json:
    """Any other type, such as `adaptive`, leaves it to the model."""
    kind = optional(optional(body, "thinking", dict) or {}, "type", str, "thinking.")
    if kind not in ("enabled", "disabled"):
        return {}
    given = optional(body, "chat_template_kwargs", dict) or {}
    return {"chat_template_kwargs": {"enable_thinking": kind == "enabled", **given}}


def _response_format(body: Json) -> Json | None:
    config = optional(body, "output_config", dict) or {}
    wanted, where = optional(config, "format", dict, "output_config."), "output_config.format."
    if wanted is None:
        wanted, where = optional(body, "output_format", dict), "output_format."
    if wanted is None:
        return None
    return {"type": "json_schema", "json_schema": {"name": "output", "schema": required(wanted, "schema", dict, where)}}
