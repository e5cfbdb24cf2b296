"""Ollama's requests in the inside form. What would load, unload or resize a model is dropped."""

from collections import OrderedDict

from llm_server.api.content_blocks.conversation import Content, Conversation
from llm_server.api.content_blocks.reading import function_tool, not_one_of, objects, tool_fields, without_nulls
from llm_server.api.ollama import generate_context
from llm_server.api.textgen.request import read_samplers
from llm_server.protocol.bounds import MAX_PARTS, check_count
from llm_server.protocol.errors import bad_field
from llm_server.protocol.fields import optional, required
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind

_IMAGE_TYPES = {"/9j/": "jpeg", "R0lG": "gif", "UklG": "webp"}  # by how their base64 starts


def read_model(body: Json) -> str | None:
    name = optional(body, "model", str) or optional(body, "name", str)  # the second is its older name
    return None if name in ("", "undefined") else name  # SillyTavern's word while none is chosen


def read_chat(body: Json) -> Json:
    conversation, calls, parts = Conversation(), _Calls(), 0
    for message, where in objects(body, "messages"):
        role, content = required(message, "role", str, where).lower(), _content(message, "content", where)
        check_count("messages", parts := parts + len(content), MAX_PARTS, "parts in all")
        if role == "assistant":
            conversation.add_reasoning(optional(message, "thinking", str, where) or "")
            conversation.add_assistant(content)
            for call_id, name, arguments in calls.read(message, where):
                conversation.add_call(call_id, name, arguments)
        elif role == "tool":
            conversation.add_result(calls.answered_by(message, where), content)
        elif role == "user":
            conversation.add_user(content)
        elif role in ("system", "developer"):
            conversation.add_system(content)
        elif message is not body["messages"][-1]:  # some templates have roles of their own, such as `document`
            conversation.add_user(content)
        else:
            raise not_one_of(where + "role", "system", "user", "assistant", "tool")
    tools = [_function(tool, where) for tool, where in objects(body, "tools")]
    return _options(body, "chat") | conversation.prefilled_chat() | tool_fields(tools, None, None)


def read_generate(body: Json) -> tuple[Kind, Json]:
    """A completion if the prompt is raw or has a suffix. Otherwise a chat, so that the model's template applies."""
    is_raw, suffix = optional(body, "raw", bool), optional(body, "suffix", str)
    prompt = optional(body, "prompt", str) or ""
    if is_raw or suffix:
        if body.get("images"):
            raise bad_field("images", "cannot go with 'raw' or 'suffix'. Leave those out")
        completion = {**_options(body, "completion"), "prompt": prompt}
        return "completion", completion | without_nulls(suffix=suffix or None)
    if body.get("template"):
        raise bad_field("template", "cannot replace the model's own. Apply yours to the prompt, and set 'raw'")
    conversation, earlier = Conversation(), generate_context.unpack(optional(body, "context", list))
    conversation.add_system(_content({"system": body.get("system")}, "system", ""))
    for index, text in enumerate(earlier):
        (conversation.add_assistant if index % 2 else conversation.add_user)([text])
    conversation.add_user(_content(body, "prompt", ""))
    return "chat", _options(body, "chat") | {"messages": conversation.messages()}


def read_embed(body: Json, field: str) -> Json:
    """An embedding request. Its `input` is always a list, and may be empty."""
    given = body.get(field) or []
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise bad_field(field, "must be a string or a list of strings")
    dimensions = optional(body, "dimensions", int) or None
    return without_nulls(model=read_model(body), input=texts, dimensions=dimensions, user=optional(body, "user", str))


class _Calls:
    """Pairs results with calls. Most of Ollama's clients send no ids, so a result goes by its tool's name or place."""

    def __init__(self) -> None:
        self._count = 0
        self._unanswered: OrderedDict[str, str] = OrderedDict()  # id -> name
        self._by_name: dict[str | None, list[str]] = {}  # their ids, last first. Some may have been answered since

    def read(self, message: Json, where: str) -> list[tuple[str, str, object]]:
        """A message's calls, each as its id, name and arguments."""
        calls = []
        for call, inner in objects(message, "tool_calls", where):
            self._count += 1
            function = required(call, "function", dict, inner)
            call_id = optional(call, "id", str, inner) or f"call{self._count:05}"  # Mistral's template needs 9 long
            calls.append((call_id, required(function, "name", str, inner + "function."), function.get("arguments")))
        if calls:
            self._unanswered, self._by_name = OrderedDict((call_id, name) for call_id, name, _ in calls), {}
            for call_id, name in reversed(self._unanswered.items()):
                self._by_name.setdefault(name, []).append(call_id)
        return calls

    def answered_by(self, message: Json, where: str) -> str:
        call_id, waiting = optional(message, "tool_call_id", str, where) or "", self._unanswered
        name = optional(message, "tool_name", str, where) or optional(message, "name", str, where)
        if call_id not in waiting:
            named = self._by_name.get(name, [])
            while named and named[-1] not in waiting:
                named.pop()
            call_id = named[-1] if named else next(iter(waiting), call_id)
        waiting.pop(call_id, None)
        return call_id


def _content(parent: Json, field: str, where: str) -> Content:
    content: Content = []
    check_count(where + "images", images := optional(parent, "images", list, where) or (), MAX_PARTS)
    for index, data in enumerate(images):
        if not isinstance(data, str) or "://" in data[:16]:
            raise bad_field(f"{where}images[{index}]", "must be an image in base64")
        url = data if data.startswith("data:") else f"data:image/{_IMAGE_TYPES.get(data[:4], 'png')};base64,{data}"
        content.append({"type": "image_url", "image_url": {"url": url}})
    text = optional(parent, field, str, where)
    return [*content, text] if text else content


def _function(tool: Json, where: str) -> Json:
    function, where = required(tool, "function", dict, where), where + "function."
    name, description = required(function, "name", str, where), optional(function, "description", str, where)
    return function_tool(name, description, optional(function, "parameters", dict, where))


def _options(body: Json, kind: Kind) -> Json:
    fields = read_samplers(optional(body, "options", dict) or {})
    fields |= without_nulls(model=read_model(body), response_format=_format(body.get("format")))
    fields |= without_nulls(user=optional(body, "user", str))  # not Ollama's, but a per_user key's holder may send it
    if optional(body, "logprobs", bool):
        top = optional(body, "top_logprobs", int) or 0
        fields |= {"logprobs": True, "top_logprobs": top} if kind == "chat" else {"logprobs": top}
    if (think := body.get("think")) is not None and kind == "chat":
        if not isinstance(think, bool | str):
            raise bad_field("think", "must be true, false, or a level such as low, medium or high")
        fields["chat_template_kwargs"] = {"enable_thinking": bool(think)}
        fields |= {"reasoning_effort": think} if think and isinstance(think, str) else {}
    return fields | {"stream": optional(body, "stream", bool) is not False}


def _format(wanted: object) -> Json | None:
    if wanted in (None, "", {}):
        return None
    if wanted == "json":
        return {"type": "json_object"}
    if not isinstance(wanted, dict):
        raise bad_field("format", 'must be "json" or a JSON schema')
    return {"type": "json_schema", "json_schema": {"name": "output", "schema": wanted}}
