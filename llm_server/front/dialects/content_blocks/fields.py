"""Reads the lists and choices in a request, and passes on the fields that a dialect does not know."""

from collections.abc import Iterator
from typing import Any

from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.fields import optional
from llm_server.protocol.jsonio import Json

_SEVERAL_CHOICES = frozenset({"n", "n_cmpl", "best_of"})


def objects(parent: Json, field: str, where: str = "") -> Iterator[tuple[Json, str]]:
    """Each object in an optional list, with the `where` that names its fields in errors."""
    for index, item in enumerate(optional(parent, field, list, where) or ()):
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
