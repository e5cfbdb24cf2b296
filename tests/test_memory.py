"""The full garbage collection that a front and a daemon run from time to time."""

import gc
import sys
import weakref

import pytest

from llm_server.runtime.memory import collect_if_small


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.mark.parametrize(("room", "is_freed"), [(10_000, True), (-10_000, False)])
def test_an_old_cycle_is_freed_unless_the_heap_is_too_large_to_scan(room, is_freed):
    cycle = Cycle()
    gc.collect()  # which it survives, into the oldest generation
    reference = weakref.ref(cycle)
    del cycle
    collect_if_small(sys.getallocatedblocks() + room)
    assert (reference() is None) == is_freed
