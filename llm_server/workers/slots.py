"""Says how many slots a backend has: as configured, as found from its load, as it reports, or as guessed."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import gevent

from llm_server.backends.base import Load
from llm_server.runtime.loops import start_loop
from llm_server.workers.faults import BACKEND_FAULTS
from llm_server.workers.health import CHECK_TIMEOUT_SECONDS, Checker

READ_SECONDS = 0.25
FIRST_SLOTS = 8  # too few cost a moment; too many wait inside the engine, where nothing is fair
MOST_SLOTS = 2048
FULL_SHARE = 0.9  # of the slots, which must be running before there are more
MOST_GROWTH = 0.25
MEMORY_TO_GROW, MEMORY_TO_FILL = 0.85, 0.95
READINGS_TO_REST = 20  # after a pre-emption

UNSEEN_SLOTS = 4  # of an engine that has not answered yet


class SlotSearch:
    def __init__(self, engine: str = "") -> None:
        self.engine = engine
        self.slots = FIRST_SLOTS
        self._before: Load | None = None
        self._step = FIRST_SLOTS  # the next rise. It starts again from 1 after a fall
        self._rest = 0
        self._queued_at = 0  # how many were running when it last queued

    def observe(self, load: Load, open_calls: int, most: int | None, reserved: int = 0) -> None:
        """Adjusts `slots` to one reading. `open_calls` are this proxy's; the engine may have other callers."""
        before, self._before = self._before or load, load
        self._rest = max(0, self._rest - 1)
        if load.preemptions > before.preemptions:
            self._fall_to(math.floor(min(load.running, open_calls or self.slots) * FULL_SHARE))
            self._rest, self._queued_at = READINGS_TO_REST, 0
        elif _is_queueing(before, load) and open_calls:
            self._fall_to(min(load.running, open_calls - load.waiting) + 1)  # the one that waits shows when room comes
            self._queued_at = min(load.running, self.slots - 1)
        elif self._has_room(load, open_calls, self.slots - max(reserved, 1)):
            fitting = math.ceil(min(load.running, MOST_SLOTS) * MEMORY_TO_FILL / max(load.memory, 1 / MOST_SLOTS**2))
            step = min(self._step, math.ceil(self.slots * MOST_GROWTH))
            self.slots, self._step = max(self.slots, min(self.slots + step, fitting)), 2 * step
        self.slots = min(self.slots, most or MOST_SLOTS)

    def _has_room(self, load: Load, open_calls: int, usable: int) -> bool:
        """Whether it copes with the `usable` slots full. Those leave out the reserved ones and the spare one."""
        is_full = min(load.running, open_calls) >= usable * FULL_SHARE and load.running > self._queued_at
        return is_full and not load.waiting and load.memory < MEMORY_TO_GROW and not self._rest

    def _fall_to(self, slots: int) -> None:
        self.slots, self._step = max(1, min(self.slots, slots)), 1


def _is_queueing(before: Load, load: Load) -> bool:
    """Whether requests wait for want of room. While it only reads a burst of prompts, more and more are running."""
    return min(before.waiting, load.waiting) > 0 and load.running <= before.running and load is not before


class SlotCount:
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
