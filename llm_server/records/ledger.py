"""Usage by day, key and model, and the running totals that quotas are checked against."""

import collections
import contextlib
import json
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta

from llm_server.protocol.errors import bad_field
from llm_server.protocol.jsonio import Json
from llm_server.records import periods, redis_keys
from llm_server.records.store import Meta, RecordsUnavailable, Store

COLUMNS = ("day", "key", "model")
COUNTS = ("requests", "prompt_tokens", "generated_tokens", "errors", "estimated")  # in their stored order
DEFAULT_DAYS = 30
ROWS_PER_WRITE = 2000

Row = tuple[str, str | None, str]  # as COLUMNS; all clients without a key share the key None
Spent = dict[tuple[str, str], int]  # (period, client) -> tokens


@dataclass
class Batch:
    usage: dict[Row, list[int]] = field(default_factory=dict)
    spent: Spent = field(default_factory=dict)


def add_batch(store: Store, writer: str, number: int, batch: Batch) -> None:
    """Counts once, however often it is sent. A writer numbers its batches from 1."""
    store.write("count", [redis_keys.DAYS, redis_keys.WRITER + writer], number, _encode(batch))


def raise_to(store: Store, usage: dict[Row, list[int]]) -> None:
    """Makes each stored count at least the given one, and the quotas' totals follow."""
    rows = list(usage.items())
    for start in range(0, len(rows), ROWS_PER_WRITE):
        _raise_batch(store, Batch(usage=dict(rows[start : start + ROWS_PER_WRITE])))
    today, month = periods.current()
    spent: Spent = collections.Counter()
    for (day, key, _), (_, prompt, generated, *_) in read_usage(store, f"{month}-01", today):
        for period in (day, month) if key is not None else ():
            spent[period, f"key:{key}"] += prompt + generated
    if spent:
        _raise_batch(store, Batch(spent=spent))


def try_a_write(store: Store) -> None:
    """Raises RecordsUnavailable unless the records can be written. It changes no count."""
    _raise_batch(store, Batch())


def _raise_batch(store: Store, batch: Batch) -> None:
    store.write("count", [redis_keys.DAYS, redis_keys.WRITER], "", _encode(batch))


def _encode(batch: Batch) -> Json:
    usage: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for (day, key, model), counts in batch.usage.items():
        usage[day][json.dumps([key, model])] = " ".join(map(str, counts))
    spent: dict[str, dict[str, str]] = collections.defaultdict(dict)
    running = periods.current()
    for (period, client), tokens in batch.spent.items():
        if period in running:
            spent[period][client] = str(tokens)
    return {
        "usage": [{"day": day, "hash": redis_keys.USAGE + day, "counts": counts} for day, counts in usage.items()],
        "spent": [
            {
                "hash": redis_keys.SPENT + p,
                "touched": redis_keys.TOUCHED + p,
                "ends": str(periods.end_of(p)),
                "counts": counts,
            }
            for p, counts in spent.items()
        ],
        "notes": [
            redis_keys.ADDRESSES_FIELD + p for p, counts in spent.items() if any(c.startswith("ip:") for c in counts)
        ],
    }


def read_spent(store: Store, wanted: Sequence[str], clients: Sequence[str]) -> Spent:
    _, replies = store.read(*(("HMGET", redis_keys.SPENT + period, *clients) for period in wanted))
    with store.parsing():
        return {
            (period, client): int(tokens or 0)
            for period, reply in zip(wanted, replies, strict=True)
            for client, tokens in zip(clients, reply, strict=True)
        }


def read_spent_since(store: Store, period: str, tick: int) -> Spent:
    """The totals that have changed since that tick."""
    clients = [
        client.decode() for client in store.call("ZRANGEBYSCORE", redis_keys.TOUCHED + period, f"({tick}", "+inf")
    ]
    return read_spent(store, [period], clients) if clients else {}


def forget_old_addresses(store: Store, meta: Meta) -> None:
    """They expire by themselves, but an append-only file would keep them until it is rewritten."""
    for day in meta.days_with_addresses:
        if day < periods.current()[0]:
            store.call("DEL", redis_keys.SPENT + day, redis_keys.TOUCHED + day)
            if store.call("HDEL", redis_keys.META, redis_keys.ADDRESSES_FIELD + day):
                with contextlib.suppress(RecordsUnavailable):  # a hosted Redis may not allow it
                    if store.call("INFO", "persistence").get("aof_enabled"):
                        store.call("BGREWRITEAOF")


def read_usage(store: Store, since: str = "", until: str = "9999") -> Iterator[tuple[Row, list[int]]]:
    """Reads a day at a time, so that a long history never holds up Redis."""
    _, (days,) = store.read(("SMEMBERS", redis_keys.DAYS))
    for day in sorted(day.decode() for day in days if since <= day.decode() <= until):
        for name, counts in store.call("HGETALL", redis_keys.USAGE + day).items():
            with store.parsing():
                key, model = json.loads(name)
                numbers = [int(count) for _, count in zip(COUNTS, counts.split(), strict=True)]
            yield (day, key, model), numbers


def report(
    store: Store,
    since: str | None = None,
    until: str | None = None,
    key: str | None = None,
    model: str | None = None,
    by: Iterable[str] = COLUMNS,
) -> Json:
    """Sums over the columns that are not in `by`."""
    last = periods.read_day(until, "until") if until else periods.current()[0]
    span = timedelta(min(DEFAULT_DAYS, date.fromisoformat(last).toordinal()) - 1)
    first = periods.read_day(since, "since") if since else (date.fromisoformat(last) - span).isoformat()
    if first > last:
        raise bad_field("since", f"must not be after {last}")
    asked = {name.strip() for name in by} - {""}
    if not asked <= set(COLUMNS):
        raise bad_field("by", f"must be some of {','.join(COLUMNS)}")
    kept = [index for index, name in enumerate(COLUMNS) if name in asked]
    sums: dict[tuple[str | None, ...], list[int]] = {}
    for row, counts in read_usage(store, first, last):
        if key in (None, row[1]) and model in (None, row[2]):
            group = tuple(row[index] for index in kept)
            sums[group] = list(map(operator.add, sums[group], counts)) if group in sums else counts
    names = [*(COLUMNS[index] for index in kept), *COUNTS]
    groups = sorted(sums, key=lambda group: [value or "" for value in group])
    return {"since": first, "until": last, "usage": [dict(zip(names, (*g, *sums[g]), strict=True)) for g in groups]}
