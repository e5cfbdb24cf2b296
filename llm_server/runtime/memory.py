"""Keeps a process from swelling for good, whether by one large request or by many small ones."""

import contextlib
import ctypes
import gc
import sys

from llm_server.runtime.loops import start_loop

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BLOCK_BYTES = 4 * 2**20
_OBJECTS_PER_COLLECTION = 5000  # at Python's 700, a deep queue's requests are scanned again and again
_FULL_COLLECTION_SECONDS = 20
_TRIM_SECONDS = 2
_MOST_BLOCKS_TO_SCAN = 100_000  # more would hold up the streams, so those are left to Python's own schedule


def keep_memory_flat() -> None:
    """Call once in each process that serves requests."""
    _give_back_large_blocks()
    gc.freeze()  # what start-up has made stays, and need not be scanned
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    most_blocks = sys.getallocatedblocks() + _MOST_BLOCKS_TO_SCAN
    start_loop("Collecting garbage", lambda: collect_if_small(most_blocks), _FULL_COLLECTION_SECONDS)
    start_loop("Giving back memory", _give_back_free_pages, _TRIM_SECONDS)


def collect_if_small(most_blocks: int) -> None:
    """Frees the cycles that long requests leave behind, which Python would let pile up for many minutes."""
    if sys.getallocatedblocks() <= most_blocks:
        gc.collect()


def _give_back_free_pages() -> None:
    """By itself glibc shrinks its heap only from the top, so one live block there keeps all that a burst has freed."""
    with contextlib.suppress(AttributeError):  # another C library
        ctypes.pythonapi.malloc_trim(0)  # the whole process's symbols, with no new handle each time


def _give_back_large_blocks() -> None:
    """Once glibc has freed a block of up to 32 MB, it keeps later ones of that size in its heap, unless told this."""
    with contextlib.suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * _LARGE_BLOCK_BYTES)
