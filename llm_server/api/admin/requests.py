"""The admin's route for finding recent requests."""

import ipaddress
import re

from flask import Response, request

from llm_server.accounts.records.validation import refuse_unknown
from llm_server.api.admin.blueprint import admin_blueprint
from llm_server.api.admin.overview import RESULTS
from llm_server.protocol.errors import bad_field
from llm_server.server.context import current_context
from llm_server.server.responses import json_response
from llm_server.telemetry.history import FILTERS, Query, search

DEFAULT_LIMIT, LARGEST_LIMIT = 50, 1000

routes = admin_blueprint("requests")


@routes.get("/requests")
def find_requests() -> Response:
    asked = {name: text.strip() for name, text in request.args.items() if text.strip()}
    refuse_unknown(asked, *FILTERS, "search", "address", "outcome", "slower_than", "before", "limit")
    results = asked["outcome"].split(",") if "outcome" in asked else list(RESULTS)
    if not set(results) <= set(RESULTS):
        raise bad_field("outcome", f"must be one or more of {', '.join(RESULTS)}, with commas between them")
    limit = int(_matching(asked, "limit", r"\d{1,9}", "a whole number") or DEFAULT_LIMIT)
    if not 1 <= limit <= LARGEST_LIMIT:
        raise bad_field("limit", f"must be from 1 to {LARGEST_LIMIT}")
    milliseconds, _, number = _matching(asked, "before", r"[1-9]\d{0,14}-\d{1,15}", "an answer's `next`").partition("-")
    try:
        network = ipaddress.ip_network(asked["address"], strict=False) if "address" in asked else None
    except ValueError:
        raise bad_field("address", "must be an IP address, or a range such as 10.0.0.0/8") from None
    query = Query(
        results=list(set(results)),
        filters={name: asked[name] for name in FILTERS if name in asked},
        text=asked.get("search", ""),
        network=network,
        least_seconds=float(_matching(asked, "slower_than", r"\d{1,9}(\.\d+)?", "a number of seconds") or 0),
        before=(int(milliseconds), int(number)) if number else None,
        limit=limit,
    )
    return json_response(search(current_context().gateway.link, query))


def _matching(asked: dict[str, str], name: str, pattern: str, what: str) -> str:
    if name in asked and not re.fullmatch(pattern, asked[name], re.ASCII):
        raise bad_field(name, f"must be {what}")
    return asked.get(name, "")
