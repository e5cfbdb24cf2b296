"""A background response's log, as its holder writes it: in memory at once, and in Redis a moment later."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import gevent

from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.responses import Item, Ref, ResponseStore, Run
from llm_server.settings.live import LiveSettings
from llm_server.tasks.leases import TakenOver
from llm_server.tasks.responses.turn import room_in

T = TypeVar("T")

SECONDS_BETWEEN_TRIES = 0.25
UNSTORED_SECONDS = 600  # how long a background response with `store: false` can be fetched


def no_room() -> ApiError:
    limits = "responses.max_mb_per_client, responses.max_mb"
    message = f"Running background responses take up all the room for them ({limits}). Wait for some to end."
    return ApiError(429, message, "storage_limit_exceeded", retry_after=5)


class Log:
    """The runs of events. All are kept, since a Redis that fails over can lose some. Methods may raise TakenOver."""

    def __init__(self, store: ResponseStore, settings: LiveSettings, ref: Ref, holder: str) -> None:
        self.ref = ref
        self.holder = holder
        self.runs: list[Run] = []
        self.saved = 0  # how many of them Redis has
        self._store = store
        self._settings = settings

    def flush(self, has_started: bool) -> bool:
        """Writes the runs that Redis lacks, and returns whether there was room."""

        def append() -> int | str:
            room = room_in(self._settings.current)
            return self._store.append(self.ref, self.holder, self.saved, self.runs[self.saved :], has_started, room)

        while isinstance(verdict := self._patiently(append), int):
            was_behind, self.saved = verdict < self.saved, verdict
            if not was_behind:
                return True
        if verdict == "taken":
            raise TakenOver
        return False

    def finish(self, user: str, inputs: Sequence[Item], response: Json, last_events: bytes) -> None:
        """Stores the ended response, in one step with any runs that have not been flushed."""

        def save() -> str:
            settings = self._settings.current
            seconds = settings.responses.keep_hours * 3600
            ends = (self.holder, self.saved, b"".join([*(run.events for run in self.runs[self.saved :]), last_events]))
            kept = seconds if response["store"] else min(seconds, UNSTORED_SECONDS)
            return self._store.save(self.ref, user, inputs, response, room_in(settings), kept, ends=ends)

        while (verdict := self._patiently(save)) == "behind":
            self.flush(has_started=True)
        if verdict == "taken":
            raise TakenOver

    def _patiently(self, call: Callable[[], T]) -> T:
        deadline = time.monotonic() + self._settings.current.timeouts.outage
        while True:
            try:
                return call()
            except QueueUnavailable:
                if time.monotonic() > deadline:
                    raise
            gevent.sleep(SECONDS_BETWEEN_TRIES)
