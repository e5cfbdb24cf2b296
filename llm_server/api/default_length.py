"""The reply's length in the protocols that have a default of their own."""

from llm_server.gateway.core import Gateway
from llm_server.protocol.fields import optional
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import LENGTH_FIELDS


def with_default_length(gateway: Gateway, body: Json, length: int) -> Json:
    """The request with `length` as its limit, unless it has a limit or names an alias that has one."""
    defaults = gateway.catalog.defaults_for(optional(body, "model", str), gateway.settings.current)
    is_set = any(fields.get(name) is not None for fields in (body, defaults) for name in LENGTH_FIELDS)
    return body if is_set else body | {"max_tokens": length}
