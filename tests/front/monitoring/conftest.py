import threading

import pytest


@pytest.fixture
def release(stack, backend):
    """Replies stop after their first token until this is set."""
    event = threading.Event()
    backend.script = lambda call: call.count(before_token=lambda number: number == 1 and call.wait(event))
    yield event
    event.set()
