"""Reads values out of what an engine sent, whatever its shape."""

from typing import Any


def positive(value: Any) -> int | None:
    return value if type(value) is int and 0 < value < 10**12 else None


def dig(value: Any, *path: str | int) -> Any:
    """A nested value, or None."""
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value
