"""A fallback answers what nobody has seen the start of, and no reply is the work of two models."""

import pytest

from tests.failures.listeners import listen
from tests.failures.stories import Gate, Story


@pytest.fixture
def fragile(cluster):
    yield cluster.fragile
    cluster.fragile.stop()
    cluster.fragile.start()


def test_a_plain_reply_whose_only_engine_dies_starts_over_on_the_fallback(cluster, fragile, background):
    gate, story = Gate([fragile]), Story(40)
    reply = background(listen, cluster.stack.url, story, stream=False, key="ann", model="fragile")
    gate.wait_for(1)
    fragile.stop()
    assert reply.result().flaws(story) == {}
    assert [len(call.body["messages"]) for call in cluster.engine.calls_for(story)] == [1]
