"""A fallback answers what nobody has seen the start of, and no reply is the work of two models."""

import pytest

from tests.failures.listeners import listen
from tests.failures.stories import Gate, Story
from tests.seams.conftest import ADMIN_KEY
from tests.support.clients import events
from tests.support.waiting import wait_until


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


def test_a_background_stream_keeps_its_model_when_another_front_takes_it_over(cluster, fragile):
    stack, gate, story = cluster.stack, Gate([cluster.engine]), Story(12)
    fragile.stop()
    asked = {"model": "fragile", "input": story.prompt, "max_output_tokens": 12, "background": True, "stream": True}
    with stack.post("/v1/responses", asked, key="ann", front=1, stream=True) as response:
        created = next(read := events(response))["response"]
        next(event for event in read if event["type"] == "response.output_text.delta")
    fragile.start()
    stack.wait_ready()
    stack.fronts[1].terminate()
    stack.fronts[1].start()
    gate.open()
    client = stack.openai("ann")
    ended = wait_until(lambda: (latest := client.responses.retrieve(created["id"])).usage and latest)
    assert (ended.model, ended.output_text) == ("m", story.text)
    assert fragile.calls_for(story) == []


def test_a_conversation_on_a_fallback_is_credited_for_its_cached_prompt(cluster, fragile):
    stack, story = cluster.stack, Story(3)
    messages = [{"role": "system", "content": "Be brief. " * 100}, {"role": "user", "content": story.prompt}]
    fragile.stop()
    for _ in range(2):
        reply = stack.chat(messages=messages, key="ann", model="fragile", max_tokens=3)
        assert reply.json()["model"] == "m"
    path = f"/admin/api/requests?id={reply.headers['X-Request-Id']}"
    (entry,) = wait_until(lambda: stack.get(path, key=ADMIN_KEY).json()["requests"], "its entry in the history")
    assert entry["cached_tokens"] == entry["prompt_tokens"]
