"""A Responses request's `input` as chat messages."""

import re

from llm_server.api.content_blocks.conversation import Content, Conversation
from llm_server.api.content_blocks.reading import Media, file_part, not_one_of, objects, text_or_objects
from llm_server.api.content_blocks.sealed import ASK_FOR_SUMMARY, introduced, unseal
from llm_server.api.responses.client_tools import CLIENT_TOOLS
from llm_server.api.responses.tools import Tool, Toolbox, wrap_free_text
from llm_server.protocol import jsonio
from llm_server.protocol.errors import bad_field
from llm_server.protocol.fields import optional, required
from llm_server.protocol.history import notice
from llm_server.protocol.jsonio import Json

_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_CLIENT_CALLS = {f"{name}_call": name for name in CLIENT_TOOLS}
_CLIENT_RESULTS = tuple(tool.output for tool in CLIENT_TOOLS.values())
# The traces of what OpenAI runs itself. The messages around them say what came of it.
_SKIPPED_ENDINGS = ("_call", "_output", "_list_tools", "_approval_request", "_approval_response")
_SKIPPED = ("configuration_update", "compaction_trigger", "program", "reasoning_deadline")
_SOUND = re.compile(r"data:audio/(?:x-)?([a-z0-9]{1,10});base64,")


class History:
    """Reads the items in order. Tools that they bring are added to the toolbox."""

    def __init__(self, toolbox: Toolbox, allow_media_urls: bool) -> None:
        self.ends_in_trigger = False  # the last item so far asks for compaction
        self._toolbox = toolbox
        self._media = Media(allow_media_urls)
        self._conversation = Conversation()

    def read(self, body: Json) -> list[Json]:
        if instructions := optional(body, "instructions", str):
            self._conversation.add_system([instructions])
        given = body.get("input")
        if isinstance(given, str):
            self._conversation.add_user([given])
        elif isinstance(given, list):
            for item, where in objects(body, "input"):
                self._add_item(item, where, is_last=item is given[-1])
                self.ends_in_trigger = item.get("type") == "compaction_trigger"
            if self.ends_in_trigger:
                self._conversation.add_user([ASK_FOR_SUMMARY])
        elif given is not None or not instructions:
            raise bad_field("input", "must be a string or a list of items")
        if not (messages := self._conversation.messages()):
            raise bad_field("input", "must hold at least one message")
        return messages

    def _add_item(self, item: Json, where: str, is_last: bool) -> None:
        kind, conversation = optional(item, "type", str, where), self._conversation
        if kind is None or kind == "message":
            self._add_message(item, where, is_last)
        elif kind in _CALLS or kind in _CLIENT_CALLS:
            self._add_call(item, kind, where)
        elif kind in _RESULTS:
            call_id = optional(item, "call_id", str, where) or ""
            conversation.add_result(call_id, _content(item, "output", where, self._media))
        elif kind in _CLIENT_RESULTS:
            self._add_client_result(item, kind, where)
        elif kind == "reasoning":
            conversation.add_reasoning(_reasoning(item, where))
        elif kind in ("compaction", "compaction_summary"):
            self._add_summary(unseal(optional(item, "encrypted_content", str, where)))
        elif kind == "agent_message":
            conversation.add_user(_content(item, "content", where, self._media))
        elif kind == "additional_tools":
            self._toolbox.add_found(item, where)
        elif kind == "current_time_reminder":
            conversation.add_system([f"The time is {required(item, 'current_time', str, where)}."])
        elif is_last and kind not in _SKIPPED and not kind.endswith(_SKIPPED_ENDINGS):
            raise not_one_of(where + "type", "message", "reasoning", *_CALLS, *_RESULTS)

    def _add_summary(self, summary: str | None) -> None:
        """Adds a compaction item's summary. One that answers a trigger takes the place of the turns before it."""
        if summary and self.ends_in_trigger:
            self._conversation.forget_turns()
        foreign = notice("Earlier turns were left out, since another server has compacted them")
        self._conversation.add_user([foreign if summary is None else introduced(summary)])

    def _add_message(self, item: Json, where: str, is_last: bool) -> None:
        conversation = self._conversation
        adders = {
            "user": conversation.add_user,
            "assistant": conversation.add_assistant,
            "system": conversation.add_system,
            "developer": conversation.add_system,
        }
        if (role := required(item, "role", str, where)) not in adders:
            raise not_one_of(where + "role", *adders)
        media = Media(self._media.allows_urls, is_newest=is_last and role == "user")
        adders[role](_content(item, "content", where, media))

    def _add_call(self, item: Json, kind: str, where: str) -> None:
        if name := _CLIENT_CALLS.get(kind):
            if item.get("execution") == "server":
                return
            arguments = item.get(CLIENT_TOOLS[name].field)
            call_id = optional(item, "call_id", str, where) or optional(item, "id", str, where) or ""
        else:
            if kind == "function_call":
                arguments = required(item, "arguments", str, where)
            else:
                arguments = wrap_free_text(required(item, "input", str, where))
            name, call_id = Tool.named_in(item, where).flat_name, required(item, "call_id", str, where)
        self._conversation.add_call(call_id, name, arguments)

    def _add_client_result(self, item: Json, kind: str, where: str) -> None:
        output = item.get("output")
        if kind == "tool_search_output":
            found = self._toolbox.add_found(item, where)
            if item.get("execution") == "server":
                return
            text = f"You can now call: {', '.join(found)}." if found else "No tool was found."
        elif kind == "apply_patch_call_output":
            text = f"{'The patch failed.' if item.get('status') == 'failed' else 'Done.'} {output or ''}".strip()
        else:
            text = output if isinstance(output, str) else jsonio.dumps(output).decode()
        call_id = optional(item, "call_id", str, where) or optional(item, "id", str, where) or ""
        self._conversation.add_result(call_id, [text])


def _reasoning(item: Json, where: str) -> str:
    """A reasoning item's text. Some clients keep only its `encrypted_content`."""
    if not item.get("content") and (text := unseal(optional(item, "encrypted_content", str, where))):
        return text
    parts = objects(item, "content" if item.get("content") else "summary", where)
    return "\n\n".join(filter(None, (optional(part, "text", str, inner) for part, inner in parts)))


def _content(item: Json, field: str, where: str, media: Media) -> Content:
    if item.get(field) is None:
        raise bad_field(where + field, "is required")
    return [_part(part, inner, media) for part, inner in text_or_objects(item, field, where, "input_text")]


def _part(part: Json, where: str, media: Media) -> str | Json:
    kind = required(part, "type", str, where)
    if kind in ("input_text", "output_text", "text", "summary_text"):
        return required(part, "text", str, where)
    if kind in ("refusal", "encrypted_content"):  # Codex so labels what one agent tells another, which here is plain
        return required(part, kind, str, where)
    if kind == "input_image":
        if part.get("file_id") and not part.get("image_url"):
            return media.elsewhere("An image", where + "file_id")
        if part.get("image_url") is None:
            return media.unusable("An image", where + "image_url", "is required")
        detail = optional(part, "detail", str, where)
        url, known_detail = required(part, "image_url", str, where), detail if detail in ("low", "high") else None
        return media.image(url, where + "image_url", known_detail)
    if kind == "input_file":
        url = optional(part, "file_url", str, where) or ""
        if data := optional(part, "file_data", str, where) or (url if url.startswith("data:") else None):
            return file_part(data, optional(part, "filename", str, where))
        return media.elsewhere("A file", where + ("file_url" if url else "file_id"))
    if kind == "input_audio" and isinstance(part.get("input_audio"), dict):
        return {"type": kind, "input_audio": part["input_audio"]}
    if kind == "input_audio" and (sound := _SOUND.match(optional(part, "audio_url", str, where) or "")):
        data = sound.string[sound.end() :]
        return {"type": kind, "input_audio": {"data": data, "format": "mp3" if sound[1] == "mpeg" else sound[1]}}
    problem = "must be input_text, output_text, input_image, input_file or input_audio with its data"
    return media.unusable("An attachment", where + "type", problem)
