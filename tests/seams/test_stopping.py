"""A reply that is paused is stopped through another front, and never goes on."""

import threading

import pytest

from tests.failures.listeners import listen
from tests.failures.stories import Story, read_call
from tests.support import batches
from tests.support.waiting import wait_until


def kobold(stack, story, background):
    background(listen, stack.url, story, "kobold", key="ann", genkey="mine")
    return lambda: stack.post("/api/extra/abort", {"genkey": "mine"}, key="ann", front=1)


def background_response(stack, story, background):
    made = stack.openai("ann").responses.create(input=story.prompt, max_output_tokens=story.tokens, background=True)
    return lambda: stack.openai("ann", front=1).responses.cancel(made.id)


def batch(stack, story, background):
    made = batches.start(stack.openai("ann"), [batches.chat_line(1, story.prompt, max_tokens=story.tokens)])
    return lambda: stack.openai("ann", front=1).batches.cancel(made.id)


@pytest.mark.parametrize("begin", [kobold, background_response, batch])
def test_a_paused_reply_is_stopped(cluster, background, begin):
    stack, engine, story, urgent = cluster.stack, cluster.engine, Story(40), Story(8)
    stalled, may_end = set(), threading.Event()

    def stall(call, number):
        if number == 5:
            stalled.add(read_call(call)[0])
            call.wait(may_end)

    engine.before_token = stall
    stop = begin(stack, story, background)
    wait_until(lambda: story.name in stalled)
    other = background(listen, stack.url, urgent, key="urgent")
    wait_until(lambda: urgent.name in stalled)
    stack.wait_for_waiting(1)
    stop()
    stack.wait_for_waiting(0)
    may_end.set()
    assert other.result().flaws(urgent) == {}
    assert len(engine.calls_for(story)) == 1
