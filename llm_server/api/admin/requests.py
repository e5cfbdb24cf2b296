"""The admin's route for finding recent requests."""

import contextlib
import ipaddress
import math
import re
import time
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo

from flask import Response

from llm_server.api.admin.common import admin_blueprint, read_query
from llm_server.api.admin.overview import RESULTS
from llm_server.protocol.errors import bad_field
from llm_server.server.context import current_context
from llm_server.server.paging import number_in_query
from llm_server.server.responses import json_response
from llm_server.telemetry.history import FILTERS, Query, search

DEFAULT_LIMIT, LARGEST_LIMIT = 50, 1000
MOST_WORDS = 16
ABOUT_SECONDS = 300  # either side of a time in a search

_PARAMETERS = ("search", "since", "until", "utc_offset", "address", "outcome", "slower_than", "before", "limit")
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAY = rf"(?:on )?(today|yesterday|{'|'.join(_WEEKDAYS)}|\d{{4}}-\d\d-\d\d)"
_CLOCK = r"(?:(?:at|about|around) )*(\d\d?)(?:(?::(\d\d)(?::\d\d)?)(?: ?([ap])m)?| ?([ap])m)"

routes = admin_blueprint("requests")


@routes.get("/requests")
def find_requests() -> Response:
    asked = read_query(*FILTERS, *_PARAMETERS)
    results = asked["outcome"].split(",") if "outcome" in asked else list(RESULTS)
    if not set(results) <= set(RESULTS):
        raise bad_field("outcome", f"must be one or more of {', '.join(RESULTS)}, with commas between them")
    milliseconds, _, number = _matching(asked, "before", r"[1-9]\d{0,14}-\d{1,15}", "an answer's `next`").partition("-")
    try:
        network = ipaddress.ip_network(asked["address"], strict=False) if "address" in asked else None
    except ValueError:
        raise bad_field("address", "must be an IP address, or a range such as 10.0.0.0/8") from None
    offset = _matching(asked, "utc_offset", r"-?\d{1,3}", "the minutes by which local time is ahead of UTC")
    now = datetime.now(UTC).astimezone(timezone(timedelta(minutes=int(offset))) if offset else None)
    words, period = read_search(asked.get("search", ""), now)
    since, until = period or (0, math.inf)
    context = current_context()
    oldest = time.time() - context.settings.history.keep_days * 86400
    query = Query(
        results=list(set(results)),
        filters={name: asked[name] for name in FILTERS if name in asked},
        words=words,
        network=network,
        least_seconds=float(_matching(asked, "slower_than", r"\d{1,9}(\.\d+)?", "a number of seconds") or 0),
        since=max(since, oldest, _moment(asked, "since", now.tzinfo, 0)),
        until=min(until, _moment(asked, "until", now.tzinfo, math.inf)),
        before=(int(milliseconds), int(number)) if number else None,
        limit=number_in_query("limit", DEFAULT_LIMIT, 1, LARGEST_LIMIT),
    )
    return json_response(search(context.gateway.records.store, query) | {"period": period})


def read_search(text: str, now: datetime) -> tuple[list[str], tuple[float, float] | None]:
    """Its words, and the period that it names, if any. A time without a day is the latest that has passed."""
    text, days, clocks = " ".join(text.casefold().split()), list[str](), list[tuple[str, ...]]()
    for pattern, found in ((_DAY, days), (_CLOCK, clocks)):
        found += re.findall(rf"(?<!\S){pattern},?(?!\S)", text)
        text = re.sub(rf"(?<!\S){pattern},?(?!\S)", "", text)
    if len(words := text.split()) > MOST_WORDS or len(days) > 1 or len(clocks) > 1:
        raise bad_field("search", f"may have one day, one time and {MOST_WORDS} other words")
    if not (days or clocks):
        return words, None
    try:
        start = datetime.combine(_day(days[0], now.date()) if days else now.date(), datetime.min.time(), now.tzinfo)
        if not clocks:
            return words, (start.timestamp(), start.timestamp() + 86400)
        hours, minutes, *halves = clocks[0]
        hour = int(hours) % 12 + 12 * ("p" in halves) if any(halves) else int(hours)
        moment = start.replace(hour=hour, minute=int(minutes or 0)).timestamp()
    except ValueError:
        raise bad_field("search", "has a day or a time that does not exist") from None
    if not days and moment - ABOUT_SECONDS > now.timestamp():
        moment -= 86400
    return words, (moment - ABOUT_SECONDS, moment + ABOUT_SECONDS)


def _day(name: str, today: date) -> date:
    if name in _WEEKDAYS:
        return today - timedelta((today.weekday() - _WEEKDAYS.index(name)) % 7)
    return today if name == "today" else today - timedelta(1) if name == "yesterday" else date.fromisoformat(name)


def _moment(asked: dict[str, str], name: str, zone: tzinfo | None, default: float) -> float:
    if name not in asked:
        return default
    if re.fullmatch(r"\d{9,11}(\.\d+)?", asked[name], re.ASCII):
        return float(asked[name])
    with contextlib.suppress(ValueError):
        moment = datetime.fromisoformat(asked[name])
        return moment.replace(tzinfo=moment.tzinfo or zone).timestamp()
    raise bad_field(name, "must be a Unix time, or one such as 2027-01-15T14:05Z")


def _matching(asked: dict[str, str], name: str, pattern: str, what: str) -> str:
    if name in asked and not re.fullmatch(pattern, asked[name], re.ASCII):
        raise bad_field(name, f"must be {what}")
    return asked.get(name, "")
