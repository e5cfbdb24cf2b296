"""The portable form of the records: one JSON document, which is written and read a piece at a time."""

import codecs
import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import marshal
import re
import tempfile
from collections.abc import Iterable, Iterator
from datetime import datetime
from types import MappingProxyType
from typing import IO, Annotated, Any, NamedTuple

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, create_model

from llm_server.accounts.records import audit, ledger, periods
from llm_server.accounts.records.join_tokens import checked_terms
from llm_server.accounts.records.keys_and_bans import (
    TABLES,
    Edit,
    KeysAndBans,
    ManagedKey,
    Record,
    change_keys_and_bans,
    read_keys_and_bans,
)
from llm_server.accounts.records.slices import pieces
from llm_server.accounts.records.store import Store
from llm_server.accounts.records.validation import GROUP_TERMS, changed_terms, check_name, is_user_id, read_client
from llm_server.protocol import money
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.settings.model import ShortName

KIND = "llm-server-backup"
FORMAT = 3
CARRIED = tuple(name for name in TABLES if name != "drained")  # a backend's id means nothing at another site
REQUIRED = ("keys", "bans", "usage")  # all that format 1 has
READ_BYTES, LONGEST_ENTRY = 2**20, 2**25
_NOT_OURS = "It was not written by `llm-server backup`."


class Backup(NamedTuple):
    """Its usage and its audit trail are read as they are asked for, and only once."""

    records: list[Record]
    users: dict[str, ledger.User]
    usage: Iterable[tuple[ledger.Row, ledger.Counts]]
    audit: Iterable[Json]


def take(store: Store) -> Backup:
    stored = read_keys_and_bans(store)
    records = [record for name in CARRIED for record in stored.table(name).values()]
    return Backup(records, ledger.read_users(store), ledger.read_usage(store), audit.read_all(store))


def restore(store: Store, backup: Backup, by: audit.Actor, skips_clashes: bool = False) -> None:
    """Merges a backup into the records. It removes nothing, undoes no revocation and may be repeated."""

    def merge(stored: KeysAndBans) -> list[Edit]:
        edits, clashing = stored.missing_from(backup.records, "restore")
        if clashing and not skips_clashes:
            names = ", ".join(repr(key.name) for key in clashing[:10])
            problem = f"The backup and the records have different keys by the name {names}"
            raise ApiError(409, f"{problem}. Revoke those in the records, then restore again.", "name_taken")
        return edits

    change_keys_and_bans(store, by, merge)
    audit.restore(store, backup.audit)
    ledger.raise_to(store, backup.usage, backup.users)


def write(backup: Backup, file: IO[bytes]) -> collections.Counter[str]:
    """With one entry on each line, for grep and diff. Returns the length of each list."""
    in_order = sorted(backup.records, key=lambda record: record.id)
    lists: dict[str, Iterable[Json]] = {
        **{name: [dataclasses.asdict(each) for each in in_order if type(each) is TABLES[name]] for name in CARRIED},
        "users": ({"id": user_id, **backup.users[user_id]._asdict()} for user_id in sorted(backup.users)),
        "audit": backup.audit,
        "usage": (
            {"day": day, **source._asdict(), **counts._asdict(), "cost": str(money.exact(counts.cost))}
            for (day, source), counts in backup.usage
        ),
    }
    lengths = collections.Counter[str]()
    file.write(f'{{"kind": "{KIND}", "format": {FORMAT}, "created": "{periods.timestamp()}"'.encode())
    for name, entries in lists.items():
        file.write(f',\n"{name}": ['.encode())
        for entry in entries:
            file.write(f"{',' if lengths[name] else ''}\n{json.dumps(entry)}".encode())
            lengths[name] += 1
        file.write(b"\n]")
    file.write(b"}\n")
    return lengths


@contextlib.contextmanager
def read(file: IO[bytes]) -> Iterator[tuple[Backup, collections.Counter[str]]]:
    """A backup, and the length of each list. It checks all of it first, so that a bad file restores nothing.

    Meanwhile the long lists wait in temporary files, which have no name. Raises ApiError or OSError.
    """
    records: list[Record] = []
    users, lengths = dict[str, ledger.User](), collections.Counter[str]()
    with tempfile.TemporaryFile() as usage, tempfile.TemporaryFile() as trail:
        for name, entries in _lists(_Document(file)):
            lengths[name] += 0
            for piece in pieces(_checked(name, entries)):
                lengths[name] += len(piece)
                if name in CARRIED:
                    records += (TABLES[name](**entry) for entry in piece)
                elif name == "users":
                    users |= {entry.pop("id"): ledger.User(**entry) for entry in piece}
                elif name == "usage":
                    marshal.dump([tuple(entry.values()) for entry in piece], usage)
                else:
                    marshal.dump(piece, trail)
        if missing := [name for name in REQUIRED if name not in lengths]:
            raise ApiError(400, f"It has no list {missing[0]!r}.")
        in_force = [key.name for key in records if isinstance(key, ManagedKey) and not key.revoked]
        if len({(type(each), each.id) for each in records}) < len(records) or len(set(in_force)) < len(in_force):
            raise ApiError(400, "It holds a key, a name or another record twice.")
        rows = (((row[0], ledger.Source(*row[1:6])), ledger.Counts(*row[6:])) for row in _stored_in(usage))
        yield Backup(records, users, rows, _stored_in(trail)), lengths


def _stored_in(file: IO[bytes]) -> Iterator[Any]:
    end = file.tell()
    file.seek(0)
    while file.tell() < end:
        yield from marshal.load(file)


# What an entry must be


def _time(text: str) -> str:
    datetime.fromisoformat(text)
    return text


def _user_id(text: str) -> str:
    if not is_user_id(text):
        raise ValueError("must be a user's id")
    return text


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("must be a name")
    return text


def _cost(text: str) -> int:
    units, _, rest = text.partition(".")
    return int(units) * money.UNIT + int(rest.ljust(12, "0"))


Day = Annotated[str, AfterValidator(functools.lru_cache(maxsize=16)(lambda text: periods.read_day(text, "day")))]
Time = Annotated[str, AfterValidator(_time)]
UserId = Annotated[str, AfterValidator(_user_id)]
Name = Annotated[str, AfterValidator(check_name)]
FormerName = Annotated[str, AfterValidator(_printable)]
Client = Annotated[str, AfterValidator(read_client)]
Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Count = Annotated[int, Field(ge=0, le=2**53)]  # Lua's numbers are exact up to there
Cost = Annotated[str, Field(pattern=r"^[0-9]{1,15}(\.[0-9]{1,12})?$"), AfterValidator(_cost)]

# The fields of a record that are narrower than their types. Any other is checked by its type alone.
_NARROWER: MappingProxyType[str, dict[str, Any]] = MappingProxyType(
    {
        "keys": {
            "sha256": Digest,
            "first_sha256": Digest | None,
            "holder_sha256": Digest | None,
            "name": Name,
            "created": Time,
            "revoked": Time | None,
            "terms": Annotated[Json, AfterValidator(lambda terms: changed_terms({}, terms))],
            "owner": UserId | None,
        },
        "groups": {
            "name": Name,
            "terms": Annotated[Json, AfterValidator(lambda terms: changed_terms({}, terms, GROUP_TERMS))],
        },
        "members": {"id": UserId, "signed_in": Day},
        "links": {"id": UserId, "clients": list[Client]},
        "bans": {"client": Client},
        "join_tokens": {
            "sha256": Digest,
            "name": ShortName,
            "created": Time,
            "revoked": Time | None,
            "terms": Annotated[Json, AfterValidator(checked_terms)],
        },
    }
)
_OTHER_LISTS: MappingProxyType[str, dict[str, Any]] = MappingProxyType(
    {
        "users": {"id": UserId, "name": str, "email": str, "last_seen": Day},
        "audit": {
            "id": Count,
            "time": Time,
            **dict.fromkeys(("by", "by_name", "from", "action", "target"), str),
            "changes": Json,
        },
        "usage": {  # in the order of a Row and its Counts
            "day": Day,
            "key": (FormerName | None, None),
            "model": str,
            "user": (UserId | None, None),
            "group": (FormerName | None, None),
            "backend": (str | None, None),
            **dict.fromkeys(ledger.Counts._fields[:5], Count),
            **dict.fromkeys(ledger.Counts._fields[5:], (Count, 0)),
            "cost": (Cost, 0),
        },
    }
)


def _model(name: str) -> type[BaseModel]:
    fields = _OTHER_LISTS.get(name) or {
        field.name: (
            _NARROWER.get(name, {}).get(field.name, field.type),
            ... if field.default is dataclasses.MISSING else field.default,
        )
        for field in dataclasses.fields(TABLES[name])
    }
    model: type[BaseModel] = create_model(name, __config__=ConfigDict(strict=True, extra="forbid"), **fields)
    return model


def _checked(name: str, entries: Iterable[Any]) -> Iterator[Json]:
    validate, day, rows_of_day = _model(name).model_validate, "", set[tuple[Any, ...]]()
    for index, given in enumerate(entries):
        try:
            entry = vars(validate(given))
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc']))[:100]!r}: {each['msg']}" for each in error.errors()[:3])
            raise ApiError(400, f"In {name}[{index}]: {'; '.join(problems)}.") from None
        except ApiError as error:
            raise ApiError(400, f"In {name}[{index}]: {error.message}") from None
        if name == "usage":  # a backup has each day's rows together
            day, rows_of_day = entry["day"], rows_of_day if entry["day"] == day else set()
            if (row := tuple(itertools.islice(entry.values(), 6))) in rows_of_day:
                raise ApiError(400, f"In usage[{index}]: it holds the same row twice.")
            rows_of_day.add(row)
        yield entry


# Reading JSON that need not fit in memory


class _Document:
    """It takes any layout, and any encoding that JSON allows."""

    _SPACE = re.compile(r"\s*")

    def __init__(self, file: IO[bytes]) -> None:
        self._file, start = file, file.read(4)
        self._decoder = codecs.getincrementaldecoder(json.detect_encoding(start))()
        self._parse = json.JSONDecoder().raw_decode
        self._text, self._at, self._unread = "", 0, start

    def _read_more(self) -> bool:
        data, self._unread = self._unread + self._file.read(READ_BYTES), b""
        try:
            self._text, self._at = self._text[self._at :] + self._decoder.decode(data), 0
        except UnicodeDecodeError:
            raise ApiError(400, _NOT_OURS) from None
        return bool(data)

    def _skip_space(self) -> None:
        """It reads a little ahead, so that no number is taken for whole when it is cut off."""
        while (space := self._SPACE.match(self._text, self._at)) is not None:
            self._at = space.end()
            if len(self._text) - self._at > 100 or not self._read_more():
                return

    def takes(self, mark: str) -> bool:
        self._skip_space()
        self._at += (is_there := self._text.startswith(mark, self._at))
        return is_there

    def expect(self, mark: str) -> None:
        if not self.takes(mark):
            raise _cut_short(f"Expecting {mark!r}")

    def is_at_end(self) -> bool:
        self._skip_space()
        return self._at == len(self._text)

    def value(self) -> Any:
        self._skip_space()
        while True:
            try:
                value, self._at = self._parse(self._text, self._at)
            except (ValueError, RecursionError) as error:
                if len(self._text) > LONGEST_ENTRY or not self._read_more():
                    raise _cut_short(getattr(error, "msg", "It nests too deeply")) from None
            else:
                return value

    def entries(self) -> Iterator[Any]:
        """Of the list that has just begun."""
        if not self.takes("]"):
            yield self.value()
            while self.takes(","):
                yield self.value()
            self.expect("]")


def _cut_short(problem: str) -> ApiError:
    return ApiError(400, f"It is cut short, or was not written by `llm-server backup` ({problem}).")


def _lists(document: _Document) -> Iterator[tuple[str, Iterator[Any]]]:
    """Each must be read to its end before the next. The kind and the format are checked wherever they come."""
    head: Json = {}
    document.expect("{")
    while True:
        name = str(document.value())
        document.expect(":")
        if not document.takes("["):
            head[name] = document.value()
            _check_head({"kind": KIND, "format": FORMAT} | head)
        elif name in (*CARRIED, *_OTHER_LISTS):
            yield name, document.entries()
        else:
            raise ApiError(400, f"It has a list {name[:40]!r}, which this release does not know. Upgrade llm-server.")
        if not document.takes(","):
            break
    document.expect("}")
    if not document.is_at_end():
        raise _cut_short("Extra data")
    _check_head(head)


def _check_head(head: Json) -> None:
    if head.get("kind") != KIND or not isinstance(found := head.get("format"), int) or found < 1:
        raise ApiError(400, _NOT_OURS)
    if found > FORMAT:
        raise ApiError(400, f"It has format {found}, and this release reads up to {FORMAT}. Upgrade llm-server.")
