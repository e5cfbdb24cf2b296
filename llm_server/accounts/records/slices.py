"""Keeps a long pass over the records from holding up a front's streams, or filling its memory."""

import contextlib
import heapq
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

SECONDS_PER_SLICE = 0.01
ROWS_PER_CALL = 1000
ROWS_PER_RUN = 20_000
T = TypeVar("T")


def in_slices(items: Iterable[T]) -> Iterator[T]:
    """Yields the items, and now and then lets the event loop run."""
    slice_ends = time.monotonic() + SECONDS_PER_SLICE
    for item in items:
        yield item
        if time.monotonic() > slice_ends:
            time.sleep(0.001)  # in a front this is gevent's, which looks at no socket for a sleep of 0
            slice_ends = time.monotonic() + SECONDS_PER_SLICE


def pieces(items: Iterable[T]) -> Iterator[list[T]]:
    """Short enough that no call holds up Redis."""
    rest = iter(items)
    return iter(lambda: list(itertools.islice(rest, ROWS_PER_CALL)), [])


def sorted_in_runs(rows: Iterable[Sequence[Any]], key: Callable[[Sequence[Any]], Any]) -> Iterator[Sequence[Any]]:
    """Sorts rows of JSON's values. All but the last run wait in temporary files, which have no name."""
    rest = iter(rows)
    with contextlib.ExitStack() as files:
        runs = []
        while len(run := sorted(in_slices(itertools.islice(rest, ROWS_PER_RUN)), key=key)) == ROWS_PER_RUN:
            file = files.enter_context(tempfile.TemporaryFile("w+", encoding="ascii"))
            file.writelines(json.dumps(row) + "\n" for row in in_slices(run))
            file.seek(0)
            runs.append(map(json.loads, file))
        yield from heapq.merge(*runs, run, key=key)
