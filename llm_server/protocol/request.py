"""The inside form of a request: an OpenAI body, checked and made safe to share."""

from typing import Any, NamedTuple, Self

from llm_server.protocol import bounds, jsonio
from llm_server.protocol.bounds import MAX_SEQUENCES, check_count
from llm_server.protocol.endpoints import ENDPOINTS, Endpoint
from llm_server.protocol.endpoints import Kind as Kind
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.fields import optional, required
from llm_server.protocol.harmful_fields import admins_only, made_safe
from llm_server.protocol.history import with_whole_arguments
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request_fields import check_fields

# Among the fields chosen for a client: the reply's limit must hold, under whichever name the engine obeys.
LIMIT_NAME = "limit_name"
LENGTH_FIELDS = ("max_completion_tokens", "max_tokens", "n_predict", "max_new_tokens", "num_predict", "max_length")
_FIELD_TYPES: tuple[tuple[str, type], ...] = (
    *((name, float) for name in ("temperature", "top_p", "presence_penalty", "frequency_penalty")),
    *(("model", str), ("stream", bool), ("stream_options", dict), ("seed", int), ("tools", list), ("user", str)),
)


class Upload(NamedTuple):
    """A file in a multipart request."""

    field: str
    filename: str
    media_type: str
    data: bytes


class Request(NamedTuple):
    kind: Kind
    content: Json | bytes  # parsed while it is prepared, then `packed`
    prompts: int  # how many prompts or inputs it holds
    sequences: int  # how many choices the reply will have
    work: int  # how many sequences the engine generates; `best_of` makes it more than `sequences`
    max_tokens: int | None
    stream: bool = False
    wants_usage: bool = False
    uploads: tuple[Upload, ...] = ()

    @property
    def endpoint(self) -> Endpoint:
        return ENDPOINTS[self.kind]

    @property
    def body(self) -> Json:
        """Of a packed request, a copy that is parsed anew each time."""
        return jsonio.loads(self.content) if isinstance(self.content, bytes) else self.content

    @property
    def size(self) -> int:
        """The bytes of a packed request."""
        return len(self.content) + sum(len(upload.data) for upload in self.uploads)

    def packed(self, uploads: tuple[Upload, ...] = ()) -> Self:
        """With the body as bytes, which take up to a tenth of the memory of its objects. Raises ApiError."""
        return self._replace(content=encode_body(self.content), uploads=uploads)


def encode_body(body: Json | bytes) -> bytes:
    try:
        return body if isinstance(body, bytes) else jsonio.dumps(body, allow_nan=False)
    except OverflowError:
        raise ApiError(400, "The request holds NaN or Infinity, which JSON lacks.", "invalid_json") from None


def check_request(
    kind: Kind, given: Json, max_output_tokens: int | None, allow_media_urls: bool, defaults: Json | None = None
) -> Request:
    """`defaults` are those of its alias, which `given` holds already."""
    body = made_safe(given, defaults or {})
    for field, expected in _FIELD_TYPES:
        if field in body and (expected is str or not ENDPOINTS[kind].is_multipart):  # a form holds only text
            optional(body, field, expected)
    optional(body, "response_format", dict if ENDPOINTS[kind].generates_text else str)
    check_count("model", body.get("model") or "", bounds.MAX_NAME, "characters")
    check_count("tools", body.get("tools") or (), bounds.MAX_TOOLS, "tools")
    if not ENDPOINTS[kind].generates_text and kind != "embedding":
        body.pop("messages", None)
        inputs = check_fields(kind, body, allow_media_urls)
        return Request(kind, body, inputs, inputs, 1, None)
    if kind == "completion" or (kind == "embedding" and body.get("input") is not None):
        body.pop("messages", None)  # the engine would ignore it, and it must not be measured in the prompt's place
    if template_arguments := optional(body, "chat_template_kwargs", dict):
        if template_arguments.get("chat_template"):
            raise admins_only("chat_template_kwargs.chat_template")
        body["chat_template_kwargs"] = {k: v for k, v in template_arguments.items() if k != "chat_template"}
    if kind == "chat" or body.get("messages") is not None:
        _check_messages(required(body, "messages", list), allow_media_urls)
        body["messages"] = with_whole_arguments(body["messages"])
    if kind == "embedding":
        inputs = 1 if body.get("messages") else _count_prompts(body, "input", bounds.MAX_INPUTS)
        return Request(kind, body, inputs, inputs, 1, None)
    if isinstance(stop := body.get("stop"), list):
        check_count("stop", stop, bounds.MAX_STOPS)
        body["stop"] = [text for text in stop if text != ""]  # some engines refuse one, and others stop at once
    if stop is not None and not all(isinstance(text, str) for text in (stop if isinstance(stop, list) else [stop])):
        raise bad_field("stop", "must be a string or a list of strings")
    if kind == "completion":
        _check_infill(body)
    elif isinstance(choice := body.get("tool_choice"), dict) and choice.get("type") == "allowed_tools":
        _keep_allowed_tools(body, required(choice, "allowed_tools", dict, "tool_choice."))
    prompts = 1 if kind == "chat" else _count_prompts(body, "prompt", MAX_SEQUENCES)
    counts = {field: _count_choices(body, field, prompts) for field in ("n", "n_cmpl", "best_of") if field in body}
    choices, work = max(counts.get("n", 1), counts.get("n_cmpl", 1)), max(counts.values(), default=1)
    length, stream = _settle_length(body, max_output_tokens), body.get("stream") is True
    wants_usage = bool((body.get("stream_options") or {}).get("include_usage"))
    return Request(kind, body, prompts, prompts * choices, prompts * work, length, stream, wants_usage)


def _check_infill(body: Json) -> None:
    optional(body, "suffix", str)
    if not all(
        isinstance(each, dict) and type(each.get("text")) is str for each in optional(body, "input_extra", list) or ()
    ):
        raise bad_field("input_extra", "must hold objects with a 'text'")


def _keep_allowed_tools(body: Json, choice: Json) -> None:
    """Says it in the way that all engines obey. llama.cpp would offer the model every tool."""

    def name_of(tool: Any) -> str:
        inner = (tool.get("function") or tool.get("custom")) if isinstance(tool, dict) else None
        return str(inner.get("name")) if isinstance(inner, dict) else ""

    where = "tool_choice.allowed_tools."
    allowed, mode = set(map(name_of, required(choice, "tools", list, where))), optional(choice, "mode", str, where)
    tools = [tool for tool in body.pop("tools", None) or () if name_of(tool) in allowed]
    del body["tool_choice"]
    if tools:
        body |= {"tools": tools, "tool_choice": mode or "auto"}
    elif mode == "required":
        raise bad_field(where + "tools", "must name one of the request's tools")


def _check_messages(messages: list[Any], allow_media_urls: bool) -> None:
    if not messages:
        raise bad_field("messages", "must hold at least one message")
    check_count("messages", messages, bounds.MAX_MESSAGES, "messages")
    parts = 0
    for index, message in enumerate(messages):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise bad_field(f"messages[{index}]", "must be an object with a 'role'")
        content = message.get("content")
        if content is None or isinstance(content, str):
            continue
        if not isinstance(content, list) or not all(isinstance(part, dict | str) for part in content):
            raise bad_field(f"messages[{index}].content", "must be a string or a list of parts")
        check_count("messages", parts := parts + len(content), bounds.MAX_PARTS, "parts in all")
        if not allow_media_urls and _links_to_media(content):
            raise bad_field(
                f"messages[{index}].content",
                "links to media by URL. Send it as a data: URL, or ask the admin to set allow_media_urls",
            )


def has_media(body: Json) -> bool:
    contents = (message.get("content") for message in body.get("messages", ()))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return any(isinstance(part, dict) and "text" not in part for part in parts)


def _links_to_media(value: Any, key: str = "") -> bool:
    if isinstance(value, dict):
        return any(_links_to_media(item, name) for name, item in value.items())
    if isinstance(value, list):
        return any(_links_to_media(item, key) for item in value)
    if not isinstance(value, str) or value.startswith("data:"):
        return False
    return key.endswith("url") or (key in ("image", "video", "audio", "data") and "://" in value[:16])


def _count_prompts(body: Json, field: str, most: int) -> int:
    value = body.get(field)
    if isinstance(value, str) or _is_token_list(value):
        return 1
    if not value or not isinstance(value, list) or not all(isinstance(p, str) or _is_token_list(p) for p in value):
        raise bad_field(field, "must be a string, a list of strings, or token ids")
    if len(value) > most:
        raise bad_field(field, f"may hold at most {most} entries; split the request")
    return len(value)


def _is_token_list(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int}


def _count_choices(body: Json, field: str, prompts: int) -> int:
    count = optional(body, field, int)
    if count is not None and not 1 <= count * prompts <= MAX_SEQUENCES:
        raise bad_field(field, f"must be at least 1, and give at most {MAX_SEQUENCES} sequences over all prompts")
    return count or 1


def _settle_length(body: Json, most: int | None) -> int | None:
    """Puts the shortest limit into every length field that is present, since engines disagree on which one wins."""
    given = {}
    for field in [field for field in body if field.casefold() in LENGTH_FIELDS]:  # servers in Go ignore case
        if field in LENGTH_FIELDS and (length := optional(body, field, int)) is not None and length >= 0:
            given[field] = length
        else:  # a negative one is "no limit" in llama.cpp's and Ollama's spelling
            del body[field]
    length = min(filter(None, given.values()), default=0) if given else most  # some engines read 0 as no limit
    if length is None:
        return None
    length = min(max(length, 1), most) if most else min(length, 2**31 - 1)
    body.update(dict.fromkeys(given, length))
    if "max_completion_tokens" not in body:
        body["max_tokens"] = length
    return length
