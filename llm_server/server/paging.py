"""OpenAI's lists, which come a page at a time."""

import itertools
from collections.abc import Iterable

from flask import Response, request

from llm_server.protocol.errors import bad_field
from llm_server.protocol.jsonio import Json
from llm_server.server.responses import json_response


def number_in_query(name: str, default: int, least: int, most: int) -> int:
    try:
        number = int(request.args.get(name) or default)
    except ValueError:
        number = least - 1
    if not least <= number <= most:
        raise bad_field(name, f"must be a whole number from {least} to {most}")
    return number


def wants_oldest_first() -> bool:
    if (order := request.args.get("order", "desc")) not in ("asc", "desc"):
        raise bad_field("order", "must be asc or desc")
    return order == "asc"


def page_of(items: Iterable[Json], default_limit: int, most: int) -> Response:
    """`items` are those that follow the query's `after`."""
    limit = number_in_query("limit", default_limit, 1, most)
    found = list(itertools.islice(items, limit + 1))
    data = found[:limit]
    ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
    return json_response({"object": "list", "data": data, **ends, "has_more": len(found) > limit})
