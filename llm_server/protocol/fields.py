"""Reading a client's JSON, with errors that name the field."""

from typing import Any, TypeVar

from llm_server.protocol import jsonio
from llm_server.protocol.bounds import MAX_DEPTH, MAX_FIELDS, check_escapes, check_values
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.jsonio import Json

_BYTES_PER_CONTAINER, _BYTES_PER_ENTRY = 150, 40  # roughly, as Python objects
_CONTAINERS = frozenset({dict, list})
T = TypeVar("T")


def parse_object(data: bytes) -> Json:
    return parse_and_weigh(data)[0]


def parse_and_weigh(data: bytes) -> tuple[Json, int]:
    """The object, and the bytes of memory that it takes beyond its text."""
    check_escapes(data)
    check_values([data], "The request")
    value = _parse(data)
    if not isinstance(value, dict):
        raise ApiError(400, "The request body must be a JSON object.", "invalid_json")
    if len(value) > MAX_FIELDS:
        raise ApiError(413, f"The request may have at most {MAX_FIELDS:,} fields.", "too_large")
    level: list[Any] = [value]
    weight = 0
    for _ in range(MAX_DEPTH):
        weight += _BYTES_PER_CONTAINER * len(level) + _BYTES_PER_ENTRY * sum(map(len, level))
        level = [
            child
            for parent in level
            if isinstance(parent, dict) or not _CONTAINERS.isdisjoint(map(type, parent))  # quick for token ids
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return value, weight
    raise _too_deep()


def _parse(data: bytes) -> Any:
    try:
        return jsonio.loads(data)
    except jsonio.TooDeep:
        raise _too_deep() from None
    except UnicodeDecodeError:
        raise ApiError(400, "The request body is not valid UTF-8. Send it as UTF-8.", "invalid_json") from None
    except ValueError as error:
        raise ApiError(400, f"The request body is not valid JSON: {error}.", "invalid_json") from None


def _too_deep() -> ApiError:
    return ApiError(400, f"The request body nests deeper than {MAX_DEPTH} levels.", "invalid_json")


def optional(body: Json, field: str, expected: type[T], where: str = "") -> T | None:
    """A field's value, or None if it is missing or null. `float` accepts any number."""
    value: Any = body.get(field)
    if value is None or type(value) is expected or (expected is float and type(value) is int):
        return value  # type: ignore[return-value]
    if expected is int and type(value) is float and value.is_integer():
        return int(value)  # type: ignore[return-value]
    names: dict[type, str] = {
        str: "a string",
        int: "an integer",
        float: "a number",
        bool: "true or false",
        list: "a list",
        dict: "an object",
    }
    raise bad_field(where + field, f"must be {names[expected]}")


def required(body: Json, field: str, expected: type[T], where: str = "") -> T:
    value = optional(body, field, expected, where)
    if value is None:
        raise bad_field(where + field, "is required")
    return value
