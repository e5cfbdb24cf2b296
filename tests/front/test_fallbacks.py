"""Other models answer for one that has no backend."""

import re

import pytest

from tests.support.clients import events, text_of
from tests.support.scripted import counting
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def cluster(module_rig):
    big, small = module_rig.backend(models=("big",)), module_rig.backend(models=("small", "tiny"))
    stack = module_rig.stack(
        big,
        small,
        slots=1,
        fallbacks={"big": ["gone", "small", "tiny"], "unlisted": "small"},
        aliases={"smart": "big"},
        timeouts={"outage": 3},
        auth_required=False,
        keys=[
            {"name": "strict", "key": "strict", "models": ["big"]},
            {"name": "picky", "key": "picky", "models": ["big", "tiny"]},
            {"name": "small", "key": "small", "models": ["small"]},
        ],
    )
    return stack, big, small


def test_a_busy_model_is_waited_for_and_its_line_moves_on_when_it_dies(cluster, background):
    stack, big, small = cluster
    assert stack.chat(model="smart").json()["model"] == "smart"
    big.script = lambda call: call.wait()
    running = background(stack.chat, model="big")
    wait_until(lambda: big.open_calls)
    streamed = background(stack.chat, model="smart", stream=True)
    asked = {"model": "smart", "max_tokens": 3, "input": "hi", "messages": [{"role": "user", "content": "hi"}]}
    paths = ("/v1/messages", "/v1/responses", "/api/chat")
    others = [background(stack.post, path, asked | {"stream": way}) for path in paths for way in (True, False)]
    stack.wait_for_waiting(1 + len(others))
    assert small.calls == []
    big.stop()
    chunks = list(events(streamed.result()))
    assert text_of(chunks) == counting(3)
    assert {chunk["model"] for chunk in chunks[:-1]} == {"small"}
    assert running.result().json()["model"] == "small"
    for other in others:
        assert set(re.findall(r'"model":"(\w+)"', other.result().text)) == {"small"}
    assert {call.body["model"] for call in small.calls} == {"small"}
    stack.wait_idle()


@pytest.fixture
def without_big(cluster):
    stack, big, _ = cluster
    big.stop()
    wait_until(lambda: stack.backends_up() == 1)
    return stack


@pytest.mark.parametrize(
    ("name", "key", "answered"), [("big", None, "small"), ("big", "picky", "tiny"), ("unlisted", None, "small")]
)
def test_the_first_fallback_that_is_up_and_allowed_answers_under_its_own_name(without_big, name, key, answered):
    response = wait_until(lambda: without_big.chat(model=name, key=key))
    assert response.json()["model"] == answered
    wait_until(lambda: f"model={answered} " in without_big.logs.partition(response.headers["X-Request-Id"])[2])


def test_a_key_must_be_allowed_both_models(without_big):
    assert without_big.chat(model="big", key="strict").json()["error"]["code"] == "no_backend"
    assert without_big.chat(model="big", key="small").status_code == 403
    assert without_big.chat(model="unlisted", key="small").status_code == 404


@pytest.mark.parametrize(("name", "status"), [("big", 503), ("unlisted", 404)])
def test_embeddings_are_never_made_by_another_model(without_big, name, status):
    assert without_big.post("/v1/embeddings", {"model": name, "input": "hi"}).status_code == status
