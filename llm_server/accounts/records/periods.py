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
    """Also takes 31.01.2027 and 2027/01/31, and a spreadsheet's midnight. 01/02/2027 could be either of two days."""
    day = re.sub(r"[ T]00:00(:00)?Z?$", "", text)
    try:
        if day_first := re.fullmatch(r"(\d\d?)\. ?(\d\d?)\. ?(\d{4})", day):
            return date(*map(int, reversed(day_first.groups()))).isoformat()
        if year_first := re.fullmatch(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)", day):
            return date(*map(int, year_first.groups())).isoformat()
        return date.fromisoformat(day).isoformat()
    except ValueError:
        raise bad_field(field, f"must be a date such as 2027-01-31, not {text[:40]!r}") from None
