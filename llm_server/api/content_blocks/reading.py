"""Reads the pieces of a request that Anthropic Messages and OpenAI Responses have in common."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llm_server.protocol.bounds import MAX_MESSAGES, check_count
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.fields import optional
from llm_server.protocol.history import notice
from llm_server.protocol.jsonio import Json

_SEVERAL_CHOICES = frozenset({"n", "n_cmpl", "best_of"})

_HALF = re.compile("[\ud800-\udfff]")
_ESCAPED_HALF = re.compile(
    r"\\ud(?:[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab]..\\ud)[c-f][0-9a-f]{2})", re.IGNORECASE
)
_STAND_IN = "\ud800"  # for an escaped backslash, in a text that has no such half of its own


def objects(parent: Json, field: str, where: str = "") -> Iterator[tuple[Json, str]]:
    """Each object in an optional list, with the `where` that names its fields in errors."""
    check_count(where + field, items := optional(parent, field, list, where) or (), MAX_MESSAGES)
    for index, item in enumerate(items):
        if not isinstance(item, dict):
            raise bad_field(f"{where}{field}[{index}]", "must be an object")
        yield item, f"{where}{field}[{index}]."


def text_or_objects(parent: Json, field: str, where: str, text_type: str) -> Iterator[tuple[Json, str]]:
    """Like `objects`, where a string is short for one block of text."""
    value = parent.get(field)
    if isinstance(value, str):
        return iter([({"type": text_type, "text": value}, f"{where}{field}.")])
    if value is not None and not isinstance(value, list):
        raise bad_field(where + field, "must be a string or a list")
    return objects(parent, field, where)


def not_one_of(field: str, *choices: str) -> ApiError:
    return bad_field(field, f"must be {', '.join(choices[:-1])} or {choices[-1]}")


def other_fields(body: Json, known: frozenset[str]) -> Json:
    """What the dialect does not define goes to the engine: its own samplers, for instance."""
    return {key: value for key, value in body.items() if key not in known and key not in _SEVERAL_CHOICES}


def without_nulls(**fields: Any) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def whole_characters(text: str) -> str:
    return text if text.isascii() else _HALF.sub("\ufffd", text)


def whole_characters_in_json(text: str) -> str:
    """For a call's arguments, which the engine parses, and where the half may be written as an escape."""
    text = whole_characters(text)
    if "\\ud" not in text and "\\uD" not in text:
        return text
    return _ESCAPED_HALF.sub("\ufffd", text.replace("\\\\", _STAND_IN)).replace(_STAND_IN, "\\\\")


@dataclass(frozen=True, slots=True)
class Media:
    """Reads attachments. One that the model cannot be shown is refused only in the user's newest message.

    Anywhere else the model gets a notice, since a client cannot take something out of its own history.
    """

    allows_urls: bool
    is_newest: bool = False

    def unusable(self, what: str, field: str, problem: str) -> str:
        if self.is_newest:
            raise bad_field(field, problem)
        return notice(f"{what} was left out, since this server cannot show it to you")

    def image(self, url: str, field: str, detail: str | None = None) -> str | Json:
        if not self.allows_urls and not url.startswith("data:"):
            problem = "links to an image. Send the image itself, or ask the admin to set allow_media_urls"
            return self.unusable("A linked image", field, problem)
        return {"type": "image_url", "image_url": without_nulls(url=url, detail=detail)}

    def elsewhere(self, what: str, field: str) -> str:
        """Stands in for a file that is given by its id or its address."""
        return self.unusable(what, field, "names a file that this server does not have. Send the file itself")


def file_part(data: str, name: str | None = None) -> Json:
    """`data` is base64, bare or in a data: URL. The gateway puts the file's text in its place."""
    return {"type": "file", "file": without_nulls(file_data=data, filename=name)}


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None = None) -> Json:
    schema = parameters or {"type": "object", "properties": {}}
    text = whole_characters(description or "")
    function = without_nulls(name=name, description=text, parameters=schema, strict=strict or None)
    return {"type": "function", "function": function}


def tool_fields(tools: list[Json], choice: str | Json | None, parallel: bool | None) -> Json:
    """The chat request's fields about tools. With no tools there are none, since engines refuse them then."""
    if isinstance(choice, dict) and all(tool["function"]["name"] != choice["function"]["name"] for tool in tools):
        raise bad_field("tool_choice", "must name one of the client's own tools; the proxy runs none itself")
    if choice == "required" and not tools:
        raise bad_field("tool_choice", "demands a call, so 'tools' must hold one of the client's own tools")
    return without_nulls(tools=tools, tool_choice=choice, parallel_tool_calls=parallel) if tools else {}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}
