"""Reads values out of an engine's JSON or a client's, whatever its shape."""

from typing import Any

from llm_server.protocol.errors import MalformedOutput
from llm_server.protocol.jsonio import Json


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


def without(fields: Json, *names: str) -> Json:
    return {field: value for field, value in fields.items() if field not in names}


def models_in(answer: Json, key: str, name_key: str) -> list[Json]:
    """The entries of an engine's list of models that have a name."""
    if not isinstance(entries := answer.get(key) or [], list):
        raise MalformedOutput("its list of models has the wrong shape")
    return [entry for entry in entries if isinstance(dig(entry, name_key), str)]


def logprobs_as_lists(entries: list[Json]) -> Json:
    """A completion's `logprobs`, from entries in a chat's shape."""
    return {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [{top["token"]: top["logprob"] for top in each.get("top_logprobs", ())} for each in entries],
    }
