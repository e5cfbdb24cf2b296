"""Says how many slots a backend has: as configured, as found from its load, as it reports, or as guessed."""

import contextlib
from collections.abc import Callable
from typing import Any

import gevent

from llm_server.loops import start_loop
from llm_server.workers.checker import CHECK_TIMEOUT_SECONDS, Checker
from llm_server.workers.faults import BACKEND_FAULTS
from llm_server.workers.slot_search import READ_SECONDS, SlotSearch

UNSEEN_SLOTS = 4  # of an engine that has not answered yet


class Slots:
    def __init__(self, checker: Checker, open_calls: Callable[[], int], on_change: Callable[[], None]) -> None:
        self._checker = checker
        self._open_calls = open_calls
        self._on_change = on_change
        self._search: SlotSearch | None = None  # once the engine has reported its load
        self._reader: gevent.Greenlet[..., Any] | None = None

    @property
    def count(self) -> int:
        if configured := self._checker.config.concurrent_gens:
            return configured
        if self._search:
            return self._search.slots
        found = self._checker.description
        return found.slots or found.guessed_slots if found else UNSEEN_SLOTS

    @property
    def adjust_themselves(self) -> bool:
        return self._search is not None and not self._checker.config.concurrent_gens

    @property
    def are_guessed(self) -> bool:
        found = self._checker.description
        return not (self._checker.config.concurrent_gens or self._search or (found and found.slots))

    def begin_search(self) -> None:
        """Follows the engine's load from now on, if it reports that. Call after each health check."""
        config, found = self._checker.config, self._checker.description
        if self._search and found and found.engine != self._search.engine:
            self._search = None  # another kind of engine has come back on this address
        is_wanted = self._checker.health.is_up and not (config.concurrent_gens or config.is_hosted)
        if self._reader is None and is_wanted and self._read_load():
            self._reader = start_loop(f"Reading the load of {config.label}", self._follow_load, READ_SECONDS)

    def end_search(self) -> None:
        if self._reader is not None:
            self._reader.kill(block=False)
            self._reader = None

    def _follow_load(self) -> None:
        before = self.count
        if self._open_calls() and self._read_load() and self.count != before:
            self._on_change()

    def _read_load(self) -> bool:
        """Returns whether the engine told it. A reading that fails changes nothing."""
        checker = self._checker
        adapter, found = checker.adapter if checker.is_recognised else None, checker.description
        with contextlib.suppress(*BACKEND_FAULTS), gevent.Timeout(CHECK_TIMEOUT_SECONDS, TimeoutError):
            if adapter and found and (load := adapter.load()):
                self._search = self._search or SlotSearch(found.engine)
                self._search.observe(load, self._open_calls(), found.slots, checker.config.reserved_slots)
                return True
        return False
