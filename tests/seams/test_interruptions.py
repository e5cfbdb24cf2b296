"""A reply that is paused or broken reads as one, and is charged once, however it was asked for."""

import threading

import pytest

from tests.failures.listeners import listen
from tests.failures.stories import PROMPT_TOKENS, Story, crash, read_call
from tests.seams.ways import WAYS, WAYS_WITH_REASONING, used_by
from tests.support.waiting import wait_until


def interrupt(cluster, story, events):
    """`events` says what happens before which token. Returns those that have not happened yet."""
    left = dict(events)

    def before_token(call, number):
        event = left.pop(number, None) if read_call(call)[0] == story.name else None
        if event == "crash":
            crash(call)
        elif event == "pause":
            urgent = {"url": cluster.stack.fronts[1].url, "story": Story(1), "key": "urgent"}
            threading.Thread(target=listen, kwargs=urgent).start()
            call.wait(seconds=4)
            left[number] = "no pause"

    cluster.engine.before_token = before_token
    return left


@pytest.fixture(scope="module")
def _reasoning_is_known(_cluster):
    """A daemon pauses reasoning only once it has tried that the model can resume it."""
    for _ in range(2):  # the second waits for the trial, which holds the slot
        listen(_cluster.stack.wait_ready().url, Story(4, thoughts=2), key="urgent")


def test_every_way_survives_a_pause_and_a_crash_and_is_charged_once(cluster):
    flaws = {}
    for name, ask in WAYS.items():
        left = interrupt(cluster, story := Story(40), {5: "pause", 10: "crash"})
        flaws[name] = ask(cluster.stack, story, "m", "counted").flaws(story) | left
    assert flaws == {name: {} for name in WAYS}
    expected = len(WAYS) * (PROMPT_TOKENS + 40)
    wait_until(lambda: used_by(cluster.stack, "counted") >= expected, "the usage to be counted")
    assert used_by(cluster.stack, "counted") == expected


@pytest.mark.usefixtures("_reasoning_is_known")
@pytest.mark.parametrize(
    "events", [{5: "pause"}, {5: "crash", 20: "pause"}], ids=["only while it reasons", "in both parts"]
)
def test_reasoning_and_its_answer_survive_them_too(cluster, events):
    flaws = {}
    for name in WAYS_WITH_REASONING:
        left = interrupt(cluster, story := Story(40, thoughts=15), events)
        flaws[name] = WAYS[name](cluster.stack, story, "m", "ann").flaws(story) | left
    assert flaws == {name: {} for name in WAYS_WITH_REASONING}


def test_every_way_survives_the_end_of_its_models_turn(cluster, background):
    stack, journal = cluster.stack, cluster.journal
    stories = {name: Story(45) for name in WAYS}
    replies = {name: background(WAYS[name], stack, story, "first", "ann") for name, story in stories.items()}
    journal.wait_for("first request", len(WAYS))
    assert listen(stack.fronts[1].url, story := Story(2), key="urgent", model="second").flaws(story) == {}
    flaws = {name: reply.result().flaws(stories[name]) for name, reply in replies.items()}
    assert flaws == {name: {} for name in WAYS}
    assert journal.events("start") == ["first start", "second start", "first start"]
    assert journal.most_at_once() == 1
