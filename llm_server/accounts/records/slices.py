"""Keeps a long pass over the records from holding up a front's streams."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

SECONDS_PER_SLICE = 0.01
T = TypeVar("T")


def in_slices(items: Iterable[T]) -> Iterator[T]:
    """Yields the items, and now and then lets the event loop run."""
    slice_ends = time.monotonic() + SECONDS_PER_SLICE
    for item in items:
        yield item
        if time.monotonic() > slice_ends:
            time.sleep(0.001)  # in a front this is gevent's, which looks at no socket for a sleep of 0
            slice_ends = time.monotonic() + SECONDS_PER_SLICE
