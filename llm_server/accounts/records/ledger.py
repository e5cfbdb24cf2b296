"""Usage by day, its sums by month, and the running totals that quotas are checked against."""

import collections
import functools
import json
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from llm_server.accounts.records import periods, redis_keys
from llm_server.accounts.records.slices import ROWS_PER_CALL, in_slices, pieces
from llm_server.accounts.records.store import Meta, Store
from llm_server.protocol import money
from llm_server.protocol.jsonio import Json
from llm_server.protocol.usage import counted_tokens


class Counts(NamedTuple):
    """A row of usage, in its stored order. Formats 1 and 2 have the first five."""

    requests: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    errors: int = 0
    estimated: int = 0  # requests
    cached_tokens: int = 0
    estimated_cached_tokens: int = 0
    engine_ms: int = 0
    cost: int = 0

    @classmethod
    def decode(cls, text: bytes) -> "Counts":
        return cls(*_decode(text, len(cls._fields)))

    def plus(self, other: "Counts") -> "Counts":
        return Counts._make(map(operator.add, self, other))

    @property
    def counted_tokens(self) -> int:
        return counted_tokens(self.prompt_tokens, self.generated_tokens, self.cached_tokens)


class Spending(NamedTuple):
    """What counts against an account's quotas and budgets."""

    tokens: int = 0
    cost: int = 0

    @classmethod
    def decode(cls, text: bytes | None) -> "Spending":
        return cls(*_decode(text or b"", len(cls._fields)))

    def plus(self, other: "Spending") -> "Spending":
        return Spending(self.tokens + other.tokens, self.cost + other.cost)


NO_COUNTS, NO_SPENDING = Counts(), Spending()


def _decode(text: bytes, length: int) -> list[int]:
    """The last of `length` counts is a cost, which is stored as two."""
    counts = list(map(int, text.split()))
    if len(counts) > length:
        counts[-2:] = [counts[-2] * money.UNIT + counts[-1]]
    return counts


def _stored(counts: Counts | Spending) -> tuple[int, ...]:
    return *counts[:-1], *divmod(counts.cost, money.UNIT)


class Source(NamedTuple):
    """Whose usage it is, and of what. Format 1 has the first two."""

    key: str | None  # all clients without a key share None
    model: str
    user: str | None = None  # an id
    group: str | None = None
    backend: str | None = None

    @staticmethod
    @functools.lru_cache(maxsize=8192)  # most come again day after day
    def decode(text: bytes) -> "Source":
        return Source(*json.loads(text.decode()))

    def encode(self) -> str:
        """Without the nulls at its end, so that a row of format 1 keeps its spelling."""
        values = list(self)
        while values[-1] is None:
            values.pop()
        return json.dumps(values)

    def encode_total(self) -> str:
        """The field in its day's totals."""
        return _encode_total(self.model, self.group, self.backend)


@functools.lru_cache(maxsize=1024)
def _encode_total(model: str, group: str | None, backend: str | None) -> str:
    return Source(None, model, None, group, backend).encode()


class User(NamedTuple):
    """A person as their last request described them."""

    name: str
    email: str
    last_seen: str  # a day


Row = tuple[str, Source]  # with its day
Spent = dict[tuple[str, str], Spending]  # by period, and by account or `on_model`


def on_model(account: str, model: str) -> str:
    """Where an account's spending on one model is kept, beside its total. No account has a tab."""
    return f"{account}\t{model}"


def add_spending(spent: Spent, period: str, account: str, model: str, more: Spending) -> None:
    for entry in ((period, account), (period, on_model(account, model))):
        spent[entry] = spent.get(entry, NO_SPENDING).plus(more)


@dataclass
class UsageBatch:
    usage: dict[Row, Counts] = field(default_factory=dict)
    spent: Spent = field(default_factory=dict)
    users: dict[str, User] = field(default_factory=dict)  # by id


def add_batch(store: Store, writer: str, number: int, batch: UsageBatch) -> None:
    """Adds a front's usage, once however often it is sent. A writer numbers its batches from 1."""
    store.write("count", [redis_keys.USERS, redis_keys.WRITER + writer], number, encode(batch))


def raise_to(store: Store, usage: Iterable[tuple[Row, Counts]], users: dict[str, User]) -> None:
    """Makes each stored count at least the given one, and the quotas' totals follow. Unknown users are added."""
    for people in pieces(users.items()):
        _raise_batch(store, UsageBatch(users=dict(people)))
    for rows in pieces(usage):
        _raise_batch(store, UsageBatch(usage=dict(rows)))
    raise_spending(store)


def raise_spending(store: Store) -> None:
    """Makes the totals of today and this month at least what their usage adds up to."""
    for period in periods.current():
        spent: Spent = {}
        for source, counts in read_rows(store, redis_keys.USAGE + period):
            accounts = (source.user, source.key and f"key:{source.key}", source.group and f"group:{source.group}")
            for account in filter(None, accounts):
                add_spending(spent, period, account, source.model, Spending(counts.counted_tokens, counts.cost))
        for totals in pieces(spent.items()):
            _raise_batch(store, UsageBatch(spent=dict(totals)))


def try_a_write(store: Store) -> None:
    """Raises RecordsUnavailable unless the records can be written. It changes no count."""
    _raise_batch(store, UsageBatch())


def note_followed(store: Store, revision: int) -> None:
    """Tells commands that a front has put this revision of the keys and bans into force."""
    content = encode(UsageBatch())
    content["notes"]["followed"] = str(revision)
    store.write("count", [redis_keys.USERS, redis_keys.WRITER], "", content)


def _raise_batch(store: Store, batch: UsageBatch) -> None:
    store.write("count", [redis_keys.USERS, redis_keys.WRITER], "", encode(batch))


def hashes_of(day: str) -> Json:
    """Where a day's usage is kept, for a script."""
    return {
        "day": day,
        "hash": redis_keys.USAGE + day,
        "month": redis_keys.USAGE + periods.month_of(day),
        "totals": redis_keys.TOTALS + day,
    }


def encode(batch: UsageBatch) -> Json:
    """As lua/usage.lua takes it."""
    usage = collections.defaultdict(list)
    for (day, source), counts in batch.usage.items():
        usage[day].append((source.encode(), source.encode_total(), _stored(counts)))
    spent: dict[str, Json] = {period: {} for period in periods.current()}
    for (period, client), spending in batch.spent.items():
        if period in spent:
            spent[period][client] = _stored(spending)
    return {
        "usage": [hashes_of(day) | {"rows": rows} for day, rows in usage.items()],
        "users": {user_id: json.dumps(user._asdict()) for user_id, user in batch.users.items()},
        "spent": [
            {"hash": redis_keys.SPENT + p, "touched": redis_keys.TOUCHED + p, "counts": counts}
            for p, counts in spent.items()
        ],
        "notes": {redis_keys.SPENT_FIELD + p: "1" for p in spent}
        | {redis_keys.ADDRESSES_FIELD + p: "1" for p in spent if any(c.startswith("ip:") for c in spent[p])},
    }


def read_spent(store: Store, wanted: Sequence[str], clients: Iterable[str]) -> Spent:
    spent: Spent = {}
    for some in pieces(clients):
        _, replies = store.read(*(("HMGET", redis_keys.SPENT + period, *some) for period in wanted))
        with store.parsing():
            for period, reply in zip(wanted, replies, strict=True):
                spent |= {(period, client): Spending.decode(text) for client, text in zip(some, reply, strict=True)}
    return spent


def read_spent_since(store: Store, period: str, tick: int) -> Spent:
    """The totals that have changed since that tick."""
    clients = [
        client.decode() for client in store.call("ZRANGEBYSCORE", redis_keys.TOUCHED + period, f"({tick}", "+inf")
    ]
    return read_spent(store, [period], clients)


def forget_past_totals(store: Store, meta: Meta) -> None:
    """Removes the totals of past periods. An append-only file keeps their IP addresses until it is rewritten."""
    for period in meta.periods_with_totals.difference(periods.current()):
        with store.parsing():
            end = periods.end_of(period)
        if end <= store.call("TIME")[0]:  # this front's own clock may be ahead
            store.call("UNLINK", redis_keys.SPENT + period, redis_keys.TOUCHED + period)
            store.call("HDEL", redis_keys.META, redis_keys.SPENT_FIELD + period)
            if store.call("HDEL", redis_keys.META, redis_keys.ADDRESSES_FIELD + period):
                store.compact()


def read_users(store: Store, ids: Sequence[str] | None = None) -> dict[str, User]:
    """Those of `ids` that are known, or else everyone."""
    if ids is None:
        stored = {user_id.decode(): record for user_id, record in read_hash(store, redis_keys.USERS).items()}
    else:
        stored = dict(zip(ids, store.call("HMGET", redis_keys.USERS, *ids), strict=True)) if ids else {}
    with store.parsing():
        return {user_id: User(**json.loads(record)) for user_id, record in in_slices(stored.items()) if record}


def read_days(store: Store) -> list[str]:
    """Those that have usage, in order."""
    _, (days,) = store.read(("SMEMBERS", redis_keys.DAYS))
    return sorted(map(bytes.decode, days))


def read_usage(store: Store) -> Iterator[tuple[Row, Counts]]:
    """All of it, with one day in memory at a time."""
    for day in read_days(store):
        yield from (((day, source), counts) for source, counts in read_rows(store, redis_keys.USAGE + day))


def read_rows(store: Store, name: str, containing: str = "") -> Iterator[tuple[Source, Counts]]:
    fields = read_hash(store, name, containing)
    with store.parsing():
        for source in in_slices(sorted(fields)):
            yield Source.decode(source), Counts.decode(fields[source])


def read_hash(store: Store, name: str, containing: str = "") -> dict[bytes, bytes]:
    """Reads a piece at a time, so that a long history never holds up Redis. `containing` has no glob's characters."""
    fields: dict[bytes, bytes] = {}
    cursor, match = 0, ("MATCH", f"*{containing}*") if containing else ()
    while True:
        cursor, piece = store.call("HSCAN", name, cursor, *match, "COUNT", ROWS_PER_CALL)
        fields |= piece
        if not cursor:
            return fields
