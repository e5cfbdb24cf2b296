"""The records' Redis, and the check on their format."""

import contextlib
import functools
import json
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from redis import RedisError

from llm_server.accounts.records import redis_keys
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.queue.connection import connect, describe_failure
from llm_server.settings.model import Settings
from llm_server.settings.values import without_credentials

FORMAT = 3
EARLIER_FORMATS = (b"1", b"2")


class RecordsUnavailable(ApiError):
    """The records cannot be used. Clients get a general message; `cause` names an address, for the admin."""

    def __init__(self, cause: str = "") -> None:
        message = "The records of keys and usage cannot be read. Try again shortly; the server's log has the cause."
        super().__init__(503, message, "records_unavailable", retry_after=2)
        self.cause = cause


@dataclass(frozen=True)
class Meta:
    origin: int  # the first revision; it changes only if Redis loses everything
    revision: int  # of keys and bans
    followed: int | None  # the revision that a front last put into force; those of 0.2.0 do not say
    tick: int  # of usage
    periods_with_totals: frozenset[str]


def records_url(settings: Settings) -> str:
    return settings.records_url or settings.queue_url


@functools.cache
def lua(package: str, name: str) -> str:
    """A script in a package's lua/ folder. What it includes comes from that of the records."""
    source = files(package).joinpath(f"lua/{name}.lua").read_text("utf-8")
    return re.sub(r"--include (\w+)\n", lambda included: lua(__package__, included[1]), source)


class Store:
    def __init__(self, url: str, timeout: float) -> None:
        self.where = without_credentials(url)
        self.copy: Any = None  # this process's KeysAndBans
        self.changing = threading.Lock()  # held to bring that up to date, or to change it
        self.has_failed_a_write = False  # the last one that was tried
        self._redis = connect(url, timeout)

    def call(self, *command: str | int | bytes) -> Any:
        with self._translating_errors():
            return self._redis.execute_command(*command)  # type: ignore[no-untyped-call]

    def run(self, source: str, names: Sequence[str], *arguments: str | int | bytes) -> Any:
        """Runs a script on these Redis keys."""
        with self._translating_errors():
            return self._redis.register_script(source)(names, arguments)

    def compact(self) -> None:
        """Has the append-only file rewritten, which until then keeps all that has been removed."""
        with contextlib.suppress(RecordsUnavailable):  # a hosted Redis may not allow it
            if self.call("INFO", "persistence").get("aof_enabled"):
                self.call("BGREWRITEAOF")

    def read_meta(self) -> Meta:
        return self._parse_meta(self.call("HGETALL", redis_keys.META))

    def read(self, *commands: tuple[str | int, ...]) -> tuple[Meta, list[Any]]:
        """The replies as of one moment, from records in this release's format."""
        with self._translating_errors(), self._redis.pipeline() as transaction:
            for command in (("HGETALL", redis_keys.META), ("EXISTS", redis_keys.UNSUMMED), *commands):
                transaction.execute_command(*command)  # type: ignore[no-untyped-call]
            meta, is_migrating, *replies = transaction.execute(raise_on_error=False)
            if isinstance(meta, RedisError):
                raise meta
            known = self._parse_meta(meta)  # first, since another format may use these names for other types
            if is_migrating == 1:
                raise self._older_format()
            if failure := next((reply for reply in replies if isinstance(reply, RedisError)), None):
                raise failure
        return known, replies

    def write(self, script: str, names: Sequence[str], guard: int | str, content: Json, package: str = "") -> str:
        """Runs a script that includes lua/common.lua, and returns its verdict."""
        source = lua(package or __package__, script)
        names = [redis_keys.META, redis_keys.DAYS, redis_keys.UNSUMMED, *names]
        try:
            verdict: str = self.run(source, names, FORMAT, guard, json.dumps(content)).decode()
        except RecordsUnavailable:
            self.has_failed_a_write = True
            raise
        self.has_failed_a_write = False
        if verdict in ("older", "newer"):
            raise self._older_format() if verdict == "older" else self._newer_format()
        return verdict

    @contextlib.contextmanager
    def parsing(self) -> Iterator[None]:
        """Reports whatever the block cannot parse as damage to the records."""
        try:
            yield
        except (ValueError, TypeError, KeyError, ApiError) as error:
            problem = f"The records at {self.where} are damaged ({type(error).__name__})."
            raise RecordsUnavailable(f"{problem} Restore a backup into an empty Redis.") from None

    def _parse_meta(self, fields: dict[bytes, bytes]) -> Meta:
        if (found := fields.get(b"format")) not in (None, b"2", b"%d" % FORMAT):  # format 2 can be read as it is
            raise self._older_format() if found in EARLIER_FORMATS else self._newer_format()
        with self.parsing():
            notes = (redis_keys.SPENT_FIELD, redis_keys.ADDRESSES_FIELD)
            periods = frozenset(name.partition(":")[2] for name in map(bytes.decode, fields) if name.startswith(notes))
            origin, revision, tick = (int(fields.get(name, 0)) for name in (b"origin", b"revision", b"tick"))
            followed = int(fields[b"followed"]) if b"followed" in fields else None
            return Meta(origin, revision, followed, tick, periods)

    def _older_format(self) -> RecordsUnavailable:
        return RecordsUnavailable(
            f"The records at {self.where} have an earlier release's format. If its server is running, stop it. "
            "Then start this release's server, which converts them before it is ready."
        )

    def _newer_format(self) -> RecordsUnavailable:
        return RecordsUnavailable(
            f"The records at {self.where} have a newer format than this release knows ({FORMAT}), "
            "and are left untouched. Upgrade llm-server."
        )

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (RedisError, OSError) as error:
            raise RecordsUnavailable(
                f"The records' Redis at {self.where} is unavailable. {describe_failure(error)}"
            ) from error
