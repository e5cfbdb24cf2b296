"""An engine that has not been heard from may have the model, so no hosted API answers in its place."""

import pytest

from tests.support import batches
from tests.support.clients import content_of
from tests.support.scripted import counting
from tests.support.waiting import wait_until


def test_work_waits_for_an_engine_that_starts_after_the_proxy(rig, background):
    local, hosted = rig.backend(models=("m", "only-here"), started=False), rig.backend(owner="somebody")
    entry = {"backend_url": hosted.url, "overflow_after": 600}
    stack = rig.stack(local, entry, slots=2, aliases={"*": "m"}, ready=False).wait_ready(1)
    client = stack.openai()
    caught_by_the_glob = background(stack.chat, model="only-here")
    batch = batches.start(client, [batches.chat_line(number, model="m") for number in range(20)])
    live = background(stack.chat, model="m")
    wait_until(lambda: stack.waiting() >= 3 or hosted.calls, "the work to be placed")
    local.start()
    assert batches.ended(client, batch).request_counts.completed == 20
    assert content_of(live.result()) == counting(3)
    assert caught_by_the_glob.result().ok
    assert hosted.calls == []
    assert "only-here" in {call.body["model"] for call in local.calls}


@pytest.fixture(scope="module")
def misspelt(module_rig):
    local = module_rig.backend(models=("m", "big"))
    hosted = module_rig.backend(models=("m", "far"), owner="somebody")
    stack = module_rig.stack(
        {"backend_url": local.url, "models": ["m", "big"], "runs_on": "no-such-daemon"},
        {"backend_url": hosted.url, "overflow_after": 0},
        fallbacks={"big": "far"},
        timeouts={"outage": 1},
        ready=False,
    )
    return stack.wait_ready(1), hosted


@pytest.mark.parametrize("model", ["m", "big", None])
def test_a_misspelt_runs_on_sends_nothing_away(misspelt, model):
    stack, hosted = misspelt
    hosted.forget()
    assert stack.chat(model=model).status_code == 503
    assert hosted.calls == []


def test_the_refusal_names_the_fix(misspelt):
    assert "correct its `runs_on`" in misspelt[0].chat(model="m").json()["error"]["message"]


def test_embeddings_get_no_default_model_meanwhile(misspelt):
    assert "Name a model" in misspelt[0].post("/v1/embeddings", {"input": "hi"}).text


def test_a_model_that_the_engine_does_not_list_is_still_served(misspelt):
    assert content_of(misspelt[0].chat(model="far")) == counting(3)


def test_a_batch_outlasts_a_refusal_and_runs_at_home_once_runs_on_is_corrected(misspelt):
    stack, hosted = misspelt
    hosted.forget()
    client = stack.openai()
    batch = batches.start(client, [batches.chat_line(number, model="m") for number in range(4)])
    batches.wait_for(client, batch, lambda latest: latest.status != "validating")
    stack.chat(model="m")  # returns once timeouts.outage has passed
    own, entry = stack.settings["cluster"]
    stack.save(cluster=[own | {"runs_on": None}, entry])
    assert batches.ended(client, batch).request_counts.completed == 4
    assert hosted.calls == []
