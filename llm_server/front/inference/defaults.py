"""Applies an alias's default parameters to a request."""

import copy

from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import LENGTH_FIELDS


def with_defaults(body: Json, defaults: Json) -> Json:
    """The request's own fields win, and null counts as not set. Template arguments are merged one by one."""
    if not defaults:
        return body
    own = {field: value for field, value in body.items() if value is not None or field not in defaults}
    has_length = any(own.get(field) is not None for field in LENGTH_FIELDS)  # under any of its names
    added = {field: value for field, value in defaults.items() if not (has_length and field in LENGTH_FIELDS)}
    merged = copy.deepcopy(added) | own
    arguments = [fields.get("chat_template_kwargs") for fields in (added, own)]
    if isinstance(arguments[0], dict) and isinstance(arguments[1], dict):
        merged["chat_template_kwargs"] = arguments[0] | arguments[1]
    return merged
