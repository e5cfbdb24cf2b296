"""Keeps a dictionary to its latest entries, where clients choose the keys."""

from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


def put_latest(entries: dict[Key, Value], key: Key, value: Value, most: int) -> None:
    """Makes it the newest entry, and drops the oldest if there are then more than `most`."""
    entries.pop(key, None)
    entries[key] = value
    if len(entries) > most:
        del entries[next(iter(entries))]
