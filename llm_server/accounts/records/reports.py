"""Sums usage for a report, from the fewest stored rows that can answer it, and one day or month at a time."""

import codecs
import csv
import heapq
import io
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from datetime import date, timedelta
from fnmatch import fnmatchcase
from types import MappingProxyType
from typing import Any, NamedTuple

from llm_server.accounts.records import ledger, periods, redis_keys
from llm_server.accounts.records.ledger import NO_COUNTS, Counts, Source, User
from llm_server.accounts.records.slices import ROWS_PER_RUN, in_slices, pieces, sorted_in_runs
from llm_server.accounts.records.store import Store
from llm_server.protocol import money
from llm_server.protocol.errors import bad_field
from llm_server.protocol.jsonio import Json

DEFAULT_COLUMNS = ("day", "key", "model")
STATEMENT_COLUMNS = ("month", "group")
FILTERS = ("key", "model", "user", "group", "backend")
COLUMNS = ("month", "day", "key", "user", "group", "model", "backend")  # in the order in which they are shown
FIGURES = (*Counts._fields[:5], "cached_tokens", "cost", "engine_seconds", "estimated_cached_tokens")
SORTS = MappingProxyType(
    {"tokens": "counted_tokens", "requests": "requests", "cost": "cost", "engine_seconds": "engine_ms"}
)
DEFAULT_DAYS = 30
TOTAL = "Total"  # in place of the month, in the last row of a statement
FORMULA_STARTS = ("=", "+", "-", "@")

Values = tuple[str | None, ...]  # one for each column
Sum = Sequence[Any]  # its Values and its Counts


class Report(NamedTuple):
    """Its rows are read from the records as they are asked for, and only once."""

    since: str
    until: str
    headings: list[str]
    rows: Iterator[tuple[Any, ...]]

    def as_json(self) -> Json:
        """For a short report."""
        whole: Json = json.loads(b"".join(self.json_pieces()))
        return whole

    def json_pieces(self) -> Iterator[bytes]:
        yield f'{{"since": "{self.since}", "until": "{self.until}", "usage": ['.encode()
        for number, rows in enumerate(pieces(in_slices(self.rows))):
            entries = json.dumps([dict(zip(self.headings, row, strict=True)) for row in rows], default=float)
            yield (", " * bool(number) + entries[1:-1]).encode()
        yield b"]}\n"

    def csv_pieces(self) -> Iterator[bytes]:
        """Without its byte-order mark, Excel would not read it as UTF-8."""
        yield codecs.BOM_UTF8
        yield from csv_pieces(self.headings, self.rows)


def csv_pieces(headings: list[str], rows: Iterable[Iterable[object]]) -> Iterator[bytes]:
    """Safe to open in a spreadsheet."""
    yield f"{','.join(headings)}\r\n".encode()
    for some in pieces(in_slices(rows)):
        safe = ([_defused(cell) if isinstance(cell, str) else cell for cell in row] for row in some)
        csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows(safe)
        yield text.getvalue().encode()


def report(
    store: Store,
    since: str | None = None,
    until: str | None = None,
    by: Iterable[str] | None = None,
    filters: Mapping[str, str] | None = None,
    sort: str | None = None,
    limit: int | None = None,
    only_user: str = "",
    only_groups: Collection[str] | None = None,
    statement: str | None = None,
) -> Report:
    """Sums over the columns that are not in `by`. `filters` hold globs, and `only_user` and `only_groups` are exact.

    A `statement` names a month. It is by group unless `by` says otherwise, and ends in a row of totals.
    """
    if statement and (since or until or limit):
        raise bad_field("statement", "covers all of one month, so it takes no since, until or limit")
    first, last = _read_month(statement) if statement else _read_period(since, until)
    by = (STATEMENT_COLUMNS if statement else DEFAULT_COLUMNS) if by is None else by
    asked, filters = {name.strip() for name in by} - {""} | ({"month"} if statement else set()), filters or {}
    if not asked <= set(COLUMNS):
        raise bad_field("by", f"must be some of {','.join(dict.fromkeys((*DEFAULT_COLUMNS, *COLUMNS)))}")
    if sort not in (None, *SORTS):
        raise bad_field("sort", f"must be one of {', '.join(SORTS)}")
    columns, needed = [name for name in COLUMNS if name in asked], {*asked, *filters, *(["user"] if only_user else [])}
    users = ledger.read_users(store) if "user" in (*asked, *filters) else {}

    def is_wanted(source: Source) -> bool:
        if (only_user and source.user != only_user) or (only_groups is not None and source.group not in only_groups):
            return False
        return all(_matches(name, getattr(source, name), glob, users) for name, glob in filters.items())

    hashes = list(_hashes_for(store, first, last, needed))
    sums = _sums(store, hashes, columns, is_wanted, only_user, users)
    if sort:
        sums = _largest_first(sums, SORTS[sort], limit)
    if has_people := "user" in columns:
        columns.insert(columns.index("user") + 1, "user_id")
    if statement:
        sums = _with_total(sums, len(columns))

    def as_row(values: Values, counts: Counts) -> tuple[Any, ...]:
        cached, estimated_cached, engine_ms, cost = counts[5:]
        row = (*values, *counts[:5], cached, money.exact(cost), engine_ms / 1000, estimated_cached)
        if not has_people:
            return row
        user = users.get(values[columns.index("user_id")] or "")
        return *row, (user and user.email) or None

    rows = itertools.starmap(as_row, itertools.islice(sums, limit))
    return Report(first, last, [*columns, *FIGURES, *(["email"] if has_people else [])], rows)


def _matches(column: str, value: str | None, glob: str, users: Mapping[str, User]) -> bool:
    """A person's name and email match in any case."""
    if value and (value == glob or fnmatchcase(value, glob)):
        return True
    user, folded = users.get(value or "") if column == "user" else None, glob.lower()
    return any(
        text and (text == folded or fnmatchcase(text, folded)) for text in map(str.lower, user[:2] if user else ())
    )


def _sums(
    store: Store,
    hashes: Sequence[tuple[str, str]],
    columns: Sequence[str],
    is_wanted: Callable[[Source], bool],
    containing: str,
    users: Mapping[str, User],
) -> Iterator[Sum]:
    """In the order of their columns, where a person is their name and then their id."""
    by_month, by_day = "month" in columns, "day" in columns
    places = [Source._fields.index(name) for name in columns if name in FILTERS]
    person = places.index(user) if (user := Source._fields.index("user")) in places else None

    def when(period_and_hash: tuple[str, str]) -> Values:
        return (periods.month_of(period_and_hash[0]),) * by_month + period_and_hash[:1] * by_day

    def named(values: Values) -> Values:
        if person is None:
            return values
        known = users.get(values[person] or "")
        return *values[:person], known.name if known else values[person], *values[person:]

    for period, its_hashes in itertools.groupby(hashes, when):
        sums: dict[Values, Counts] = {}
        for _, name in its_hashes:
            for source, counts in ledger.read_rows(store, name, containing):
                if is_wanted(source):
                    values = tuple([source[place] for place in places])
                    sums[values] = sums[values].plus(counts) if values in sums else counts
        rows = ((period + named(values), counts) for values, counts in sums.items())
        runs = [sorted(piece, key=_by_columns) for piece in pieces(in_slices(rows))]  # one sort could not pause
        yield from heapq.merge(*runs, key=_by_columns)


def _by_columns(row: Sum) -> str:
    return "\0".join([value or "" for value in row[0]])


def _largest_first(sums: Iterator[Sum], figure: str, limit: int | None) -> Iterator[Sum]:
    def key(row: Sum) -> int:
        return -int(getattr(Counts._make(row[1]), figure))

    yield from (
        heapq.nsmallest(limit, in_slices(sums), key) if limit and limit < ROWS_PER_RUN else sorted_in_runs(sums, key)
    )


def _with_total(sums: Iterator[Sum], width: int) -> Iterator[Sum]:
    total = NO_COUNTS
    for row in sums:
        total = total.plus(row[1])
        yield row
    yield (TOTAL, *[None] * (width - 1)), total


def _read_month(month: str) -> tuple[str, str]:
    if not re.fullmatch("[1-8][0-9]{3}-(0[1-9]|1[0-2])", month):
        raise bad_field("statement", f"must be a month such as 2027-01, not {month[:40]!r}")
    return f"{month}-01", periods.timestamp(periods.end_of(month) - 1)[: len("2027-01-31")]


def _read_period(since: str | None, until: str | None) -> tuple[str, str]:
    last = periods.read_day(until, "until") if until else periods.current()[0]
    span = timedelta(min(DEFAULT_DAYS, date.fromisoformat(last).toordinal()) - 1)
    first = periods.read_day(since, "since") if since else (date.fromisoformat(last) - span).isoformat()
    if first > last:
        raise bad_field("since", f"must not be after {last}")
    return first, last


def _hashes_for(store: Store, first: str, last: str, columns: set[str]) -> Iterator[tuple[str, str]]:
    """The periods that cover these days, in order, each with the smallest hash that has these columns."""
    needs_clients = bool(columns & {"key", "user"})
    for month, days in itertools.groupby(ledger.read_days(store), periods.month_of):
        all_days = list(days)
        wanted = [day for day in all_days if first <= day <= last]
        if needs_clients and "day" not in columns and wanted == all_days:
            yield month, redis_keys.USAGE + month
        else:
            for day in wanted:
                yield day, (redis_keys.USAGE if needs_clients else redis_keys.TOTALS) + day


def _defused(text: str) -> str:
    """Keeps a spreadsheet from running text as a formula. In many locales, each semicolon starts a cell."""
    parts = (text if text.isprintable() else repr(text)[1:-1]).split(";")
    return ";".join([f"'{part}" if part.lstrip(' "').startswith(FORMULA_STARTS) else part for part in parts])
