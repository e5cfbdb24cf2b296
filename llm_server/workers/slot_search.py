"""Finds how many requests an engine has room for, from the load that it reports. No I/O."""

import math

from llm_server.backends.base import Load

READ_SECONDS = 0.25
FIRST_SLOTS = 8  # too few cost a moment; too many wait inside the engine, where nothing is fair
MOST_SLOTS = 2048
FULL_SHARE = 0.9  # of the slots, which must be running before there are more
MOST_GROWTH = 0.25
MEMORY_TO_GROW, MEMORY_TO_FILL = 0.85, 0.95
READINGS_TO_REST = 20  # after a pre-emption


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
            fitting = math.ceil(load.running * MEMORY_TO_FILL / load.memory) if load.memory else MOST_SLOTS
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
