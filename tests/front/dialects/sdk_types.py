"""Checks a reply against an official SDK's type, field for field."""

import functools

import pydantic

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
            else:
                yield f"{path}.{name}"
