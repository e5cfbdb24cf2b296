"""Streams a background response's events to a reader, from any front and from any event on."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

from gevent.event import Event

from llm_server.accounts.records.store import RecordsUnavailable
from llm_server.protocol import jsonio, sse
from llm_server.protocol.errors import ApiError
from llm_server.queue import redis_keys
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.news import Subscription
from llm_server.tasks.log import read_log, size_in_log
from llm_server.tasks.records import StoredResponse
from llm_server.tasks.responses.store import Packed
from llm_server.tasks.service import Tasks

MAX_READERS = 512  # of one client, in one front process
RUNS_AT_ONCE = 100
POLL_SECONDS = 0.5  # while announcements cannot be heard
QUIET_SECONDS = 30  # then a reader looks anyway, since an announcement can be lost
_END_OF_EVENT = b"\n\n"


class Run(NamedTuple):
    """One entry in a background response's log."""

    chunks: bytes  # from the engine, for a front that has to take over
    events: bytes  # for readers

    def encode(self) -> bytes:
        return jsonio.dumps([part.decode(errors="replace") for part in self])

    @classmethod
    def decode(cls, entry: bytes) -> "Run":
        return cls(*(part.encode() for part in jsonio.loads(entry)))


class Readers:
    """This front's readers. Each sleeps until its response is announced, on whichever front that runs."""

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._subscription = Subscription(
            tasks.gateway.settings.current.queue_url, redis_keys.RESPONSE_NEWS, self._wake
        )
        self._asleep: dict[str, dict[Event, str]] = {}  # by response: each reader, and its client
        self._is_started = False

    def announce(self, response_id: str) -> None:
        with contextlib.suppress(QueueUnavailable):
            self._tasks.gateway.link.command("PUBLISH", redis_keys.RESPONSE_NEWS, response_id)

    def _wake(self, response_id: str | None) -> None:
        for readers in self._asleep.values() if response_id is None else [self._asleep.get(response_id, {})]:
            for changed in readers:
                changed.set()

    def check_room(self, client: str) -> None:
        if sum(each == client for readers in self._asleep.values() for each in readers.values()) >= MAX_READERS:
            raise ApiError(
                429, f"You are reading {MAX_READERS} streams. Close some.", "too_many_streams", retry_after=1
            )

    def events(self, stored: StoredResponse, after: int) -> Iterator[bytes]:
        """The events whose sequence numbers are above `after`. An event's number is its place in the log."""
        if not self._is_started:
            self._is_started = True
            self._subscription.start()
        (readers := self._asleep.setdefault(stored.id, {}))[changed := Event()] = stored.client
        try:
            yield b": attached\n\n"  # sends the headers
            events_read, last_sent = 0, time.monotonic()
            for data in self._follow(stored, changed):
                skipped, count = max(0, after + 1 - events_read), data.count(_END_OF_EVENT)
                events_read += count
                if count > skipped or time.monotonic() >= last_sent + self._keep_alive_seconds:
                    yield data.split(_END_OF_EVENT, skipped)[-1] if count > skipped else b": keep-alive\n\n"
                    last_sent = time.monotonic()
        except ApiError as error:  # its event is no part of the log, so it has no number to resume from
            fields = {"code": error.code, "message": error.message, "param": None}
            yield sse.named_event("error", {"type": "error", **fields, "error": fields})
        finally:
            del readers[changed]
            if not readers:
                del self._asleep[stored.id]

    @property
    def _keep_alive_seconds(self) -> float:
        return self._tasks.gateway.settings.current.timeouts.keep_alive / 2

    def _follow(self, stored: StoredResponse, changed: Event) -> Iterator[bytes]:
        """Runs of events, and an empty one whenever it has waited for a while."""
        offset, last_read = 0, time.monotonic()
        while True:
            changed.clear()
            try:
                latest, entries = self._read(stored, offset)
                if stored.is_finished and not entries:
                    yield self._last_events(stored, offset)
                    return
            except (OSError, RecordsUnavailable) as error:
                if time.monotonic() > last_read + self._tasks.gateway.settings.current.timeouts.outage:
                    raise self._tasks.fault(error) if isinstance(error, OSError) else error from None
                pause = POLL_SECONDS
            else:
                pause = QUIET_SECONDS if self._subscription.is_listening else POLL_SECONDS
                pause = 0 if latest != stored or len(entries) == RUNS_AT_ONCE or latest.is_finished else pause
                stored, last_read, offset = latest, time.monotonic() + pause, offset + sum(map(size_in_log, entries))
                yield b"".join(Run.decode(entry).events for entry in entries)
            until = time.monotonic() + pause
            while (left := until - time.monotonic()) > 0 and not changed.wait(min(left, self._keep_alive_seconds)):
                yield b""

    def _read(self, stored: StoredResponse, offset: int) -> tuple[StoredResponse, list[bytes]]:
        """Its record and its next entries. They stand if the log's writer is the holder even after they were read."""
        entries, missing = [], None
        try:
            log = read_log(self._tasks.place_of(stored), stored.log, offset)
            entries = [entry for _, entry in itertools.islice(log, RUNS_AT_ONCE)]
        except FileNotFoundError as error:
            missing = error
        if (latest := self._tasks.records.get(StoredResponse, stored.id)) is None:
            raise ApiError(404, "The response was deleted, or has expired.", "not_found")
        if missing and latest == stored:
            raise self._tasks.fault(missing)
        return latest, entries if stored.log == f"{stored.id}/{latest.holder}.log" else []

    def _last_events(self, stored: StoredResponse, offset: int) -> bytes:
        if offset != stored.log_bytes:
            raise ApiError(500, "Some of the response's events were lost. Fetch it without 'stream'.", "events_lost")
        return Packed.decode(self._tasks.place_of(stored).get(stored.path)).events
