"""What a request held is freed when it ends, or else by the full garbage collection that runs from time to time."""

import gc
import socket
import sys
import weakref

import pytest

from llm_server.protocol.errors import ApiError
from llm_server.runtime.memory import collect_if_small
from llm_server.server.connections import HangUpWatch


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


@pytest.fixture
def without_the_collector():
    gc.disable()
    yield
    gc.enable()


class Body:
    def hang_up(self):
        pass


@pytest.mark.usefixtures("without_the_collector")
def test_a_request_that_was_watched_for_a_hang_up_is_freed_at_once():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        reference = weakref.ref(body := Body())
        HangUpWatch(ours.fileno(), body.hang_up).stop()
        del body
        assert reference() is None


@pytest.mark.usefixtures("without_the_collector")
def test_a_request_that_was_refused_is_freed_at_once():
    def refuse(body):
        refusal = ApiError(429, "No room.")
        raise refusal

    reference = weakref.ref(body := Body())
    try:
        refuse(body)
    except ApiError as error:
        error.drop_frames()
    del body
    assert reference() is None
