"""The one place that knows which JSON library is in use."""

import json
from typing import Any

import ujson

Json = dict[str, Any]

_LARGE_BYTES = 8 * 2**20


def loads(data: bytes | str) -> Any:
    """Parse JSON, or raise ValueError."""
    if len(data) < _LARGE_BYTES:
        return ujson.loads(data)
    try:
        return json.loads(data)  # ujson takes four bytes of memory for each one that it reads
    except RecursionError:
        raise ValueError("it nests too deeply") from None


def dumps(value: Any, *, allow_nan: bool = True) -> bytes:
    """Compact UTF-8. A lone surrogate, which has no UTF-8 form, stays an escape."""
    text = ujson.dumps(value, ensure_ascii=False, escape_forward_slashes=False, allow_nan=allow_nan)
    return text.encode("utf-8", "backslashreplace")


def object_or_none(data: bytes | str) -> Json | None:
    try:
        value = loads(data)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
