"""Sums usage for a report, from the fewest stored rows that can answer it."""

import collections
import csv
import functools
import io
import operator
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, timedelta
from fnmatch import fnmatchcase
from typing import NamedTuple

from llm_server.accounts.records import ledger, periods, redis_keys
from llm_server.accounts.records.slices import in_slices
from llm_server.accounts.records.store import Store
from llm_server.protocol.errors import bad_field
from llm_server.protocol.jsonio import Json

DEFAULT_COLUMNS = ("day", "key", "model")
FILTERS = ("key", "model", "user", "group", "backend")
COLUMNS = ("month", "day", "key", "user", "group", "model", "backend")  # in the order in which they are shown
SORTS = ("tokens", "requests")
DEFAULT_DAYS = 30
FORMULA_STARTS = ("=", "+", "-", "@")

Values = tuple[str | None, ...]  # one for each column


class Report(NamedTuple):
    since: str
    until: str
    headings: list[str]
    rows: list[tuple[str | int | None, ...]]

    def as_json(self) -> Json:
        usage = [dict(zip(self.headings, row, strict=True)) for row in in_slices(self.rows)]
        return {"since": self.since, "until": self.until, "usage": usage}

    def as_csv(self) -> bytes:
        return as_csv(self.headings, self.rows)


def as_csv(headings: list[str], rows: Iterable[Iterable[object]]) -> bytes:
    """Safe to open in a spreadsheet."""
    text = io.StringIO()
    csv.writer(text).writerow(headings)
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_defused, row) for row in in_slices(rows))
    return text.getvalue().encode()


def report(
    store: Store,
    since: str | None = None,
    until: str | None = None,
    by: Iterable[str] = DEFAULT_COLUMNS,
    filters: Mapping[str, str] | None = None,
    sort: str | None = None,
    limit: int | None = None,
    only_user: str = "",
) -> Report:
    """Sums over the columns that are not in `by`. `filters` hold globs, and `only_user` is exactly one member's id."""
    first, last = _read_period(since, until)
    asked, filters = {name.strip() for name in by} - {""}, filters or {}
    if not asked <= set(COLUMNS):
        raise bad_field("by", f"must be some of {','.join(dict.fromkeys((*DEFAULT_COLUMNS, *COLUMNS)))}")
    if sort not in (None, *SORTS):
        raise bad_field("sort", f"must be {' or '.join(SORTS)}")
    if limit is not None and limit < 1:
        raise bad_field("limit", "must be 1 or more")
    columns, needed = [name for name in COLUMNS if name in asked], {*asked, *filters, *(["user"] if only_user else [])}
    hashes = list(_hashes_for(store, first, last, needed))
    users = ledger.read_users(store) if "user" in (*asked, *filters) else {}

    @functools.cache
    def values_of(field: bytes) -> Values | None:
        """The columns that are not periods, or None for a row that is filtered out."""
        source = ledger.Source.decode(field)
        for name, glob in filters.items():
            value = getattr(source, name)
            spellings = (value, users[value].name, users[value].email) if name == "user" and value in users else [value]
            if not any(text and (text == glob or fnmatchcase(text, glob)) for text in spellings):
                return None
        if only_user and source.user != only_user:
            return None
        return tuple(getattr(source, name) for name in columns if name in FILTERS)

    sums: dict[Values, list[int]] = collections.defaultdict(lambda: [0] * len(ledger.COUNTS))
    for period, name in hashes:
        when = (periods.month_of(period),) * ("month" in asked) + (period,) * ("day" in asked)
        fields = ledger.read_hash(store, name, only_user)
        with store.parsing():
            for field, counts in in_slices(fields.items()):
                if (values := values_of(field)) is not None:
                    total = sums[when + values]
                    total[:] = map(operator.add, total, map(int, counts.split()))
    if "user" in columns:
        at = columns.index("user")
        columns.insert(at + 1, "user_id")
        sums = {(*row[:at], _name_of(row[at], users), *row[at:]): counts for row, counts in sums.items()}
    return Report(first, last, [*columns, *ledger.COUNTS], [(*row, *sums[row]) for row in _sorted(sums, sort)[:limit]])


def _read_period(since: str | None, until: str | None) -> tuple[str, str]:
    last = periods.read_day(until, "until") if until else periods.current()[0]
    span = timedelta(min(DEFAULT_DAYS, date.fromisoformat(last).toordinal()) - 1)
    first = periods.read_day(since, "since") if since else (date.fromisoformat(last) - span).isoformat()
    if first > last:
        raise bad_field("since", f"must not be after {last}")
    return first, last


def _hashes_for(store: Store, first: str, last: str, columns: set[str]) -> Iterator[tuple[str, str]]:
    """The periods that cover these days, each with the smallest hash that has these columns."""
    _, (days,) = store.read(("SMEMBERS", redis_keys.DAYS))
    by_month = collections.defaultdict(list)
    for day in map(bytes.decode, days):
        by_month[periods.month_of(day)].append(day)
    needs_clients = bool(columns & {"key", "user"})
    for month, all_days in by_month.items():
        wanted = [day for day in all_days if first <= day <= last]
        if needs_clients and "day" not in columns and wanted == all_days:
            yield month, redis_keys.USAGE + month
        else:
            for day in wanted:
                yield day, (redis_keys.USAGE if needs_clients else redis_keys.TOTALS) + day


def _name_of(user_id: str | None, users: dict[str, ledger.User]) -> str | None:
    return users[user_id].name if user_id in users else user_id


def _sorted(sums: dict[Values, list[int]], sort: str | None) -> list[Values]:
    rows = sorted(sums, key=lambda row: "\0".join([value or "" for value in row]))
    if sort:
        rows.sort(key=lambda row: -(sums[row][0] if sort == "requests" else sums[row][1] + sums[row][2]))
    return rows


def _defused(value: object) -> object:
    """Keeps a spreadsheet from running text as a formula. In many locales, each semicolon starts a cell."""
    if not isinstance(value, str):
        return value
    parts = (value if value.isprintable() else repr(value)[1:-1]).split(";")
    return ";".join(f"'{part}" if part.lstrip(' "').startswith(FORMULA_STARTS) else part for part in parts)
