"""Days and months, in UTC. A period is written 2026-03-01 or 2026-03."""

import functools
import re
import time
from datetime import UTC, date, datetime, timedelta

from llm_server.protocol.errors import bad_field

SECONDS_PER_DAY = 86400


def current() -> tuple[str, str]:
    """Today and this month."""
    return _named(int(time.time() // SECONDS_PER_DAY))


@functools.lru_cache(maxsize=2)
def _named(day_number: int) -> tuple[str, str]:
    day = (date(1970, 1, 1) + timedelta(day_number)).isoformat()
    return day, day[:7]


def month_of(day: str) -> str:
    return day[: len("2026-03")]


def end_of(period: str) -> int:
    """In Unix time."""
    if len(period) > len("2026-03"):
        following = date.fromisoformat(period) + timedelta(1)
    else:
        following = (date.fromisoformat(f"{period}-01") + timedelta(31)).replace(day=1)
    return (following - date(1970, 1, 1)).days * SECONDS_PER_DAY


def timestamp(seconds: float | None = None) -> str:
    return datetime.fromtimestamp(time.time() if seconds is None else seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def read_day(text: str, field: str) -> str:
    """Takes a day in any spelling that has one meaning. With dots the day comes first; 01/02/2027 has two."""
    from dateutil.parser import parse  # few processes ever read a date

    is_year_first, is_dotted = re.match(r"\d{4}", text), re.match(r"\d\d?\.", text)
    orders = (False,) if is_year_first else (True,) if is_dotted else (False, True)
    try:  # whatever the text leaves open differs between two defaults
        readings = {
            parse(text[:40], default=default, dayfirst=order, ignoretz=True)
            for order in orders
            for default in (datetime(2000, 1, 1), datetime(2000, 3, 3))
        }
    except (ValueError, OverflowError):
        readings = set()
    if (
        len(readings) != 1
        or (moment := readings.pop()).time() != datetime.min.time()
        or f"{moment.year:04}" not in text
    ):
        raise bad_field(field, f"must be a date with one meaning, such as 2027-01-31, not {text[:40]!r}")
    return moment.date().isoformat()
