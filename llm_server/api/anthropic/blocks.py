"""A Messages request's `system` and `messages` as chat messages."""

from collections.abc import Iterator

from llm_server.api.content_blocks.conversation import Content, Conversation
from llm_server.api.content_blocks.reading import Media, file_part, not_one_of, objects, text_or_objects
from llm_server.api.content_blocks.sealed import introduced, unseal
from llm_server.protocol import jsonio
from llm_server.protocol.errors import bad_field
from llm_server.protocol.fields import optional, required
from llm_server.protocol.history import notice
from llm_server.protocol.jsonio import Json

# Claude Code's first system block. It differs between requests, so no prefix cache would ever hit.
_BILLING_HEADER = "x-anthropic-billing-header:"
# What only Anthropic can read or run. The text around such a block says what came of it.
_SKIPPED_ENDINGS = ("redacted_thinking", "_tool_use", "_tool_result", "_tool_listing", "fallback")


class History:
    """Reads the messages in order, and notes what they change about the request."""

    def __init__(self, allow_media_urls: bool) -> None:
        self.tool_changes: list[tuple[Json, str]] = []  # blocks that add or remove a tool, each with its place
        self.effort: str | None = None  # the last that a system message has set
        self._media = Media(allow_media_urls)
        self._conversation = Conversation()

    def read(self, body: Json, last_words: str = "") -> Json:
        """The chat request's messages. `last_words` are added as the user's."""
        if not (given := required(body, "messages", list)):
            raise bad_field("messages", "must hold at least one message")
        for block, where in _blocks(body, "system", ""):
            self._add_system_block(block, where)
        messages = list(objects(body, "messages"))
        users_last = max((index for index, message in enumerate(given) if message.get("role") == "user"), default=0)
        for index, (message, where) in enumerate(messages):
            role = required(message, "role", str, where)
            if role not in ("user", "assistant", "system"):
                raise not_one_of(where + "role", "user", "assistant", "system")
            if message.get("content") is None and role != "system":
                raise bad_field(where + "content", "is required")
            config = optional(message, "output_config", dict, where) or {}
            self.effort = optional(config, "effort", str, where + "output_config.") or self.effort
            is_cleared = message.get("clear_at") == "next_user_message" and index < users_last
            for block, inner in _blocks(message, "content", where):
                if not is_cleared or block.get("type") != "text":
                    self._add_block(role, block, inner, is_last=message is given[-1])
        if last_words:
            self._conversation.add_user([last_words])
        return self._conversation.prefilled_chat()

    def _add_block(self, role: str, block: Json, where: str, is_last: bool) -> None:
        kind, conversation = optional(block, "type", str, where) or "", self._conversation
        if kind in ("tool_addition", "tool_removal"):
            self.tool_changes.append((block, where))
        elif kind == "compaction":
            self._add_compaction(block, where)
        elif kind.endswith(_SKIPPED_ENDINGS):
            return
        elif role == "system":
            self._add_system_block(block, where)
        elif role == "assistant":
            self._add_assistant_block(block, where)
        elif kind == "tool_result":
            content = _nested(block, where, self._media)
            if optional(block, "is_error", bool, where) or block.get("status") == "failed":
                content.insert(0, "The tool failed.")
            conversation.add_result(required(block, "tool_use_id", str, where), content)
        else:
            conversation.add_user(_content(block, where, Media(self._media.allows_urls, is_newest=is_last)))

    def _add_system_block(self, block: Json, where: str) -> None:
        text = required(block, "text", str, where)
        if text.startswith(_BILLING_HEADER):
            text = text.partition("\n")[2]
        self._conversation.add_system([text] if text else [])

    def _add_assistant_block(self, block: Json, where: str) -> None:
        kind = required(block, "type", str, where)
        if kind == "thinking":
            text = required(block, "thinking", str, where)
            self._conversation.add_reasoning(text or unseal(optional(block, "signature", str, where)) or "")
        elif kind == "tool_use":
            call_id, name = required(block, "id", str, where), required(block, "name", str, where)
            self._conversation.add_call(call_id, name, block.get("input"))
        else:
            self._conversation.add_assistant(_content(block, where, self._media))

    def _add_compaction(self, block: Json, where: str) -> None:
        """Puts a summary in the place of all the turns before it. A block with none failed, and changes nothing."""
        if summary := optional(block, "content", str, where):
            self._conversation.forget_turns()
            self._conversation.add_user([introduced(summary)])
        self.tool_changes += objects(block, "tool_changes", where)


def _content(block: Json, where: str, media: Media) -> Content:
    kind = required(block, "type", str, where)
    if kind == "text":
        return [required(block, "text", str, where)]
    if kind == "image":
        return [_image(required(block, "source", dict, where), where + "source.", media)]
    if kind == "document":
        labels = [optional(block, field, str, where) for field in ("title", "context")]
        return [*filter(None, labels), *_document(required(block, "source", dict, where), where + "source.", media)]
    if kind == "search_result":
        return [*(required(block, field, str, where) for field in ("title", "source")), *_nested(block, where, media)]
    if kind == "tool_reference":
        return [required(block, "tool_name", str, where)]
    if kind == "browser_state":
        return [jsonio.dumps({field: block.get(field) for field in ("tabs", "state_changes")}).decode()]
    if kind == "container_upload":
        return [notice("A file for a code container was left out, since this server has none")]
    problem = "must be text, image, document, search_result or (in a user's turn) tool_result"
    return [media.unusable("An attachment", where + "type", problem)]


def _nested(parent: Json, where: str, media: Media) -> Content:
    return [part for block, inner in _blocks(parent, "content", where) for part in _content(block, inner, media)]


def _image(source: Json, where: str, media: Media) -> str | Json:
    if source.get("type") == "base64":
        url = f"data:{required(source, 'media_type', str, where)};base64,{required(source, 'data', str, where)}"
    elif source.get("type") == "url":
        url = required(source, "url", str, where)
    elif source.get("type") == "file":
        return media.elsewhere("An image", where + "file_id")
    else:
        return media.unusable("An image", where + "type", "must be base64 or url")
    return media.image(url, where + "url")


def _document(source: Json, where: str, media: Media) -> Content:
    kind = source.get("type")
    if kind == "text":
        return [required(source, "data", str, where)]
    if kind == "content":
        return _nested(source, where, media)
    if kind == "base64":
        return [file_part(required(source, "data", str, where))]
    if kind in ("url", "file"):
        return [media.elsewhere("A document", where + ("url" if kind == "url" else "file_id"))]
    return [media.unusable("A document", where + "type", "must be text, content or base64")]


def _blocks(parent: Json, field: str, where: str) -> Iterator[tuple[Json, str]]:
    return text_or_objects(parent, field, where, "text")
