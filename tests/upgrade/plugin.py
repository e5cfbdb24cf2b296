"""Lets 0.1.0's tests run against this release."""

import importlib
import sys

import pytest

from tests.support.stack import Stack

# The internal modules that they import.
MOVED = {
    "llm_server.queue.keys": "llm_server.queue.redis_keys",
    "llm_server.records.keys": "llm_server.records.redis_keys",
    "llm_server.records.terms": "llm_server.records.validation",
    "llm_server.backends.native": "llm_server.backends.translating.native",
    "llm_server.wire.fastchat.conversation": "llm_server.backends.fastchat.templates",
}

for old, new in MOVED.items():
    sys.modules[old] = importlib.import_module(new)

# These watch a newcomer wait behind another client's replies, which this release would pause for it.
WATCH_THE_QUEUE = ("test_admin.py", "test_public.py", "test_scheduler.py")


@pytest.fixture(scope="module", autouse=True)
def _without_pausing(request):
    def save(stack, **changes):
        save_as_given(stack, **{"scheduler": {"pause": False}, **changes})

    save_as_given = Stack.save
    with pytest.MonkeyPatch.context() as patch:
        if request.path.name in WATCH_THE_QUEUE:
            patch.setattr(Stack, "save", save)
        yield
