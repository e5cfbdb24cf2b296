"""Checks a reply against an official SDK's type, field for field, and makes requests from its types."""

import functools
import types
import typing

import pydantic
import typing_extensions

_adapter = functools.cache(pydantic.TypeAdapter)


def missing_fields(kind, value):
    """The path of each field that the type declares and the value lacks. A wrong value raises."""
    return list(_missing(_adapter(kind).validate_python(value), ""))


def _missing(parsed, path):
    if isinstance(parsed, list):
        for index, item in enumerate(parsed):
            yield from _missing(item, f"{path}[{index}]")
    elif isinstance(parsed, pydantic.BaseModel):
        for name in type(parsed).model_fields:
            if name in parsed.model_fields_set:
                yield from _missing(getattr(parsed, name), f"{path}.{name}")
            elif name not in ("phase", "user"):  # which the published schemas do not allow to be null
                yield f"{path}.{name}"


def examples(kind, depth=0):
    """Values of a request type. The first has only what is required, and each other one varies one field."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        return examples(arguments[0], depth)
    if origin in (typing.Union, types.UnionType):
        return [value for each in arguments for value in examples(each, depth)]
    if origin is typing.Literal:
        return list(arguments[:4])
    if typing_extensions.is_typeddict(kind):
        hints = typing_extensions.get_type_hints(kind, include_extras=True)
        needed = {name for name, hint in hints.items() if typing.get_origin(hint) is typing.Required} | {"type"}
        choices = {name: examples(hint, depth + 1) for name, hint in hints.items() if name in needed or depth < 4}
        least = {name: values[0] for name, values in choices.items() if name in needed}
        varied = (least | {name: value} for name, values in choices.items() for value in values)
        return [least, *(value for value in varied if value != least)]
    if origin in (None, dict, typing.IO):
        return {str: ["AAAA"], int: [1], float: [1.0], bool: [True], type(None): [None], object: [{}]}.get(
            kind, [{}] if origin is dict else []
        )
    return [*([value] for value in examples(arguments[0], depth)), []]
