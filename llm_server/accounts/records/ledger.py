"""Usage by day, its sums by month, and the running totals that quotas are checked against."""

import collections
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from llm_server.accounts.records import periods, redis_keys
from llm_server.accounts.records.store import Meta, Store
from llm_server.protocol.jsonio import Json

COUNTS = ("requests", "prompt_tokens", "generated_tokens", "errors", "estimated")  # in their stored order
ROWS_PER_CALL = 2000


class Source(NamedTuple):
    """Whose usage it is, and of what. Format 1 has the first two."""

    key: str | None  # all clients without a key share None
    model: str
    user: str | None = None  # an id
    group: str | None = None
    backend: str | None = None

    @classmethod
    def decode(cls, text: bytes) -> "Source":
        return cls(*json.loads(text))

    def encode(self) -> str:
        """Without the nulls at its end, so that a row of format 1 keeps its spelling."""
        values = list(self)
        while values[-1] is None:
            values.pop()
        return json.dumps(values)

    def encode_total(self) -> str:
        """The field in its day's totals."""
        return self._replace(key=None, user=None).encode()


class User(NamedTuple):
    """A person as their last request described them."""

    name: str
    email: str
    last_seen: str  # a day


Row = tuple[str, Source]  # with its day
Spent = dict[tuple[str, str], int]  # (period, account) -> tokens


@dataclass
class UsageBatch:
    usage: dict[Row, list[int]] = field(default_factory=dict)
    spent: Spent = field(default_factory=dict)
    users: dict[str, User] = field(default_factory=dict)  # by id


def add_batch(store: Store, writer: str, number: int, batch: UsageBatch) -> None:
    """Adds a front's usage, once however often it is sent. A writer numbers its batches from 1."""
    store.write("count", [redis_keys.USERS, redis_keys.WRITER + writer], number, _encode(batch))


def raise_to(store: Store, usage: dict[Row, list[int]], users: dict[str, User]) -> None:
    """Makes each stored count at least the given one, and the quotas' totals follow. Unknown users are added."""
    rows, people = list(usage.items()), list(users.items())
    for start in range(0, max(len(rows), len(people)), ROWS_PER_CALL):
        part = slice(start, start + ROWS_PER_CALL)
        _raise_batch(store, UsageBatch(usage=dict(rows[part]), users=dict(people[part])))
    today, month = periods.current()
    spent: Spent = collections.Counter()
    for (day, source), (_, prompt, generated, *_) in read_usage(store, f"{month}-01", today):
        accounts = (source.user, source.key and f"key:{source.key}", source.group and f"group:{source.group}")
        for account in filter(None, accounts):
            for period in (day, month):
                spent[period, account] += prompt + generated
    if spent:
        _raise_batch(store, UsageBatch(spent=spent))


def try_a_write(store: Store) -> None:
    """Raises RecordsUnavailable unless the records can be written. It changes no count."""
    _raise_batch(store, UsageBatch())


def note_followed(store: Store, revision: int) -> None:
    """Tells commands that a front has put this revision of the keys and bans into force."""
    content = _encode(UsageBatch())
    content["notes"]["followed"] = str(revision)
    store.write("count", [redis_keys.USERS, redis_keys.WRITER], "", content)


def _raise_batch(store: Store, batch: UsageBatch) -> None:
    store.write("count", [redis_keys.USERS, redis_keys.WRITER], "", _encode(batch))


def hashes_of(day: str) -> Json:
    """Where a day's usage is kept, for a script."""
    return {
        "day": day,
        "hash": redis_keys.USAGE + day,
        "month": redis_keys.USAGE + periods.month_of(day),
        "totals": redis_keys.TOTALS + day,
    }


def _encode(batch: UsageBatch) -> Json:
    usage = collections.defaultdict(list)
    for (day, source), counts in batch.usage.items():
        usage[day].append((source.encode(), source.encode_total(), " ".join(map(str, counts))))
    spent: dict[str, dict[str, str]] = {period: {} for period in periods.current()}
    for (period, client), tokens in batch.spent.items():
        if period in spent:
            spent[period][client] = str(tokens)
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


def read_spent(store: Store, wanted: Sequence[str], clients: Sequence[str]) -> Spent:
    _, replies = store.read(*(("HMGET", redis_keys.SPENT + period, *clients) for period in wanted))
    with store.parsing():
        return {
            (period, client): int(tokens or 0)
            for period, reply in zip(wanted, replies, strict=True)
            for client, tokens in zip(clients, reply, strict=True)
        }


def read_all_spent(store: Store, period: str) -> dict[str, int]:
    with store.parsing():
        return {name.decode(): int(tokens) for name, tokens in read_hash(store, redis_keys.SPENT + period).items()}


def read_spent_since(store: Store, period: str, tick: int) -> Spent:
    """The totals that have changed since that tick."""
    clients = [
        client.decode() for client in store.call("ZRANGEBYSCORE", redis_keys.TOUCHED + period, f"({tick}", "+inf")
    ]
    return read_spent(store, [period], clients) if clients else {}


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
        return {user_id: User(**json.loads(record)) for user_id, record in stored.items() if record}


def read_usage(store: Store, since: str = "", until: str = "9999") -> Iterator[tuple[Row, list[int]]]:
    _, (days,) = store.read(("SMEMBERS", redis_keys.DAYS))
    for day in sorted(day.decode() for day in days if since <= day.decode() <= until):
        for name, counts in read_hash(store, redis_keys.USAGE + day).items():
            with store.parsing():
                source = Source.decode(name)
                numbers = [int(count) for _, count in zip(COUNTS, counts.split(), strict=True)]
            yield (day, source), numbers


def read_hash(store: Store, name: str, containing: str = "") -> dict[bytes, bytes]:
    """Reads a piece at a time, so that a long history never holds up Redis. `containing` has no glob's characters."""
    fields: dict[bytes, bytes] = {}
    cursor, match = 0, ("MATCH", f"*{containing}*") if containing else ()
    while True:
        cursor, piece = store.call("HSCAN", name, cursor, *match, "COUNT", ROWS_PER_CALL)
        fields |= piece
        if not cursor:
            return fields
