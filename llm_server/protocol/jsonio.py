"""The one place that knows which JSON libraries are in use."""

import json
from typing import Any

import ujson
from pydantic_core import PydanticSerializationError, from_json, to_json

Json = dict[str, Any]


class TooDeep(ValueError):
    """The text nests too deeply to be parsed."""


def loads(data: bytes | str) -> Any:
    """Parse JSON, or raise ValueError."""
    try:
        return from_json(data, cache_strings="keys")
    except (ValueError, TypeError):
        pass  # it refuses lone surrogates, raw line breaks, UTF-16 and deep nesting
    try:
        return json.loads(data, strict=False)
    except RecursionError:
        raise TooDeep("it nests too deeply") from None


def loads_accepted(data: bytes) -> Any:
    """Parse a client's stored text, which this release or an earlier one has accepted."""
    try:
        return loads(data)
    except ValueError:
        return ujson.loads(data)  # 0.2.0 took numbers such as 01 and 1.


def dumps(value: Any, *, allow_nan: bool = True) -> bytes:
    """Compact UTF-8. A lone surrogate, which has no UTF-8 form, stays an escape."""
    try:
        data = to_json(value)  # takes a quarter of ujson's time for an agent's history
        if allow_nan or not (b"NaN" in data or b"Infinity" in data):
            return data
    except PydanticSerializationError:
        pass  # it refuses lone surrogates and deep nesting
    return dump_tuples(value, allow_nan=allow_nan)


def dump_tuples(value: Any, *, allow_nan: bool = True) -> bytes:
    """As `dumps`, but in a quarter of the time where the value is made of named tuples."""
    text = ujson.dumps(value, ensure_ascii=False, escape_forward_slashes=False, allow_nan=allow_nan)
    return text.encode("utf-8", "backslashreplace")


def object_or_none(data: bytes | str) -> Json | None:
    try:
        value = loads(data)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
