"""The proxy as a FastChat controller, and as the worker that its clients are sent to."""

import base64
import json
from unittest.mock import ANY

import pytest
import requests

from llm_server.backends.fastchat.templates import Conversation
from llm_server.queue import ownership, redis_keys
from tests.backends.engines import FastChat
from tests.front.dialects.chat_scripts import OVERFLOWS
from tests.support.clients import content_of
from tests.support.scripted import counting
from tests.support.stack import LEASE_SECONDS
from tests.support.waiting import wait_until

JOINING, ALICE, LIMITED = "joining-secret", "alice/se:cr@et", "limited-secret"
BACKEND = {"context": 1000}
SETTINGS = {
    "registration_key": JOINING,
    "keys": [
        {"name": "alice", "key": ALICE},
        {"name": "limited", "key": LIMITED, "limits": {"requests_per_minute": 1, "max_output_tokens": 2}},
        {"name": "picky", "key": "picky-secret", "models": ["other"]},
    ],
}


def call(stack, route, key=ALICE, **body):
    return requests.post(stack.url + route, json=body or None, auth=("anyone", key) if key else None, timeout=60)


def join(stack, url, key=JOINING, **more):
    return call(stack, "/register_worker", key, **{"worker_name": url, "check_heart_beat": True, **more})


def is_known(stack, url):
    return call(stack, "/receive_heart_beat", JOINING, worker_name=url, queue_length=0).json()["exist"]


def models(stack):
    return call(stack, "/list_models").json()["models"]


def frames(response):
    assert response.content.endswith(b"\0")
    return [json.loads(frame) for frame in response.content.split(b"\0") if frame]


@pytest.fixture
def worker():
    engine = FastChat()
    yield engine
    engine.stop()


def test_a_worker_joins_before_it_listens_serves_and_leaves_when_its_beats_stop(stack, worker):
    url = worker.url.replace("//", "//me:worker-secret@")
    assert not is_known(stack, url)
    response = join(stack, url)
    assert (response.status_code, response.json()) == (200, None)
    worker.start()
    wait_until(lambda: is_known(stack, url) and "fastchat" in models(stack), "the worker to be listed")
    assert content_of(stack.chat(model="fastchat", max_tokens=3, key=ALICE)) == counting(3)
    assert worker.calls[0].headers["Authorization"] == "Basic " + base64.b64encode(b"me:worker-secret").decode()
    assert not is_known(stack, worker.url)  # it must register again if its credentials change
    wait_until(lambda: models(stack) == ["m"], "the worker to leave", LEASE_SECONDS + 20)
    assert not is_known(stack, url)
    assert not stack.redis.client.exists(redis_keys.REGISTERED)
    assert "secret" not in stack.logs


def test_joining_needs_the_registration_key_and_a_url(stack, worker):
    for key in (None, "wrong", ALICE, "é"):
        assert join(stack, worker.url, key).status_code == 401
        assert call(stack, "/receive_heart_beat", key, worker_name=worker.url).status_code == 401
    for name in (None, 1, "", "ftp://me:secret@127.0.0.1", "http://127.0.0.1/" + "x" * 3000):
        response = join(stack, name)
        assert (response.status_code, response.json()["error"]["param"]) == (400, "worker_name")
        assert "secret" not in response.text
    assert "cluster" in join(stack, worker.url, check_heart_beat=False).json()["error"]["message"]
    assert stack.post("/register_worker", {}, headers={"Authorization": "Basic é=="}).status_code == 401
    assert not stack.redis.client.exists(redis_keys.REGISTERED)


def test_registration_is_off_until_a_key_is_set(proxy, worker):
    response = join(proxy, worker.url)
    assert (response.status_code, response.json()["error"]["code"]) == (403, "registration_off")
    assert call(proxy, "/get_worker_address", None, model="openai").json() == {"address": proxy.url}


def test_the_number_of_workers_is_bounded(rig, worker):
    stack = rig.stack(daemons=0, registration_key=JOINING)
    wait_until(lambda: join(stack, f"{worker.url}/0").ok and is_known(stack, f"{worker.url}/0"))
    statuses = [join(stack, f"{worker.url}/{number}").status_code for number in range(ownership.MAX_WORKERS + 1)]
    assert statuses == [200] * ownership.MAX_WORKERS + [429]


def test_a_registration_outlasts_redis_without_a_beat(rig, worker):
    stack = rig.stack(registration_key=JOINING)
    worker.start()
    wait_until(lambda: join(stack, worker.url).ok and models(stack))
    stack.redis.kill()
    wait_until(lambda: call(stack, "/receive_heart_beat", JOINING, worker_name=worker.url).status_code == 503)
    assert join(stack, worker.url).status_code == 200  # anything else would end a stock worker's heartbeats
    stack.redis.start()
    stack.wait_ready(1)
    assert content_of(stack.chat(model="fastchat", max_tokens=3)) == counting(3)
    assert is_known(stack, worker.url)


def test_clients_are_sent_to_the_proxy_with_their_own_key_and_no_other(stack):
    address = call(stack, "/get_worker_address", model="m").json()["address"]
    assert requests.post(address + "/model_details", json={"model": "m"}).json() == {"context_length": 1000}
    assert call(stack, "/get_worker_address", JOINING, model="m").json() == {"address": stack.url}
    assert call(stack, "/get_worker_address", model="absent").json() == {"address": ""}
    assert call(stack, "/get_worker_address", "picky-secret", model="m").json() == {"address": ""}
    assert call(stack, "/list_models", "picky-secret").json() == {"models": []}
    assert call(stack, "/refresh_all_workers").json() is None
    assert call(stack, "/worker_get_status").json()["model_names"] == ["m"]


def test_every_route_is_under_the_keys_and_limits(stack, backend):
    lookups = ["/list_models", "/list_multimodal_models", "/refresh_all_workers", "/get_worker_address"]
    work = ["/worker_generate", "/worker_generate_stream", "/worker_get_embeddings", "/count_token"]
    work += ["/model_details", "/worker_get_conv_template", "/worker_get_status"]
    for route, key in [*((route, None) for route in lookups + work), *((route, JOINING) for route in work)]:
        assert call(stack, route, key, model="m", prompt="Hi").status_code == 401, route
    assert call(stack, "/worker_generate", "picky-secret", model="m", prompt="Hi").json()["error_code"] == 40103
    assert backend.calls == []
    assert call(stack, "/worker_generate", LIMITED, prompt="Hi").json()["text"] == "Hi" + counting(2)
    refusals = [call(stack, "/worker_generate_stream", LIMITED, prompt="Hi") for _ in range(2)]  # a minute may turn
    assert (429, 42901) in [(refusal.status_code, frames(refusal)[0]["error_code"]) for refusal in refusals]


def test_frames_hold_all_the_text_so_far(stack, backend):
    body = {"model": "m", "prompt": "Count", "max_new_tokens": 3, "top_k": -1, "logprobs": None, "stop": []}
    *growing, last = frames(call(stack, "/worker_generate_stream", **body))
    usage = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
    assert last == {"text": "Count 0 1 2", "error_code": 0, "usage": usage, "finish_reason": "length"}
    assert growing[-1]["text"] == last["text"]
    assert all(last["text"].startswith(frame["text"]) and frame["finish_reason"] is None for frame in growing)
    assert call(stack, "/worker_generate", **body, echo=False).json() == last | {"text": " 0 1 2"}
    assert backend.calls[-1].body == {"model": "m", "prompt": "Count", "max_tokens": 3, "cache_salt": ANY}


def test_a_prompt_in_the_proxys_template_reaches_the_backend_as_a_chat(stack, backend):
    template = Conversation(call(stack, "/worker_get_conv_template").json()["conv"])
    turns = [("system", "Be brief."), ("user", " a: b\n"), ("assistant", "c"), ("user", "d")]
    messages = [{"role": role, "content": text} for role, text in turns]
    for chat in (messages, messages[1:]):
        reply = call(stack, "/worker_generate", prompt=template.prompt(chat), max_new_tokens=2, echo=False).json()
        assert (reply["text"], backend.calls[-1].body["messages"]) == (counting(2), chat)


def test_a_failure_is_an_error_code(stack, backend):
    backend.script = lambda call: call.json({"error": OVERFLOWS[1]}, 400)
    cases = [({"model": "absent"}, 40301), ({"prompt": 1}, 40001), ({"prompt": "a " * 5000}, 40303)]
    for fields, number in [*cases, ({"images": ["x"]}, 40001), ({"temperature": "hot"}, 40001)]:
        plain = call(stack, "/worker_generate", **{"prompt": "Hi", **fields})
        assert (plain.status_code, plain.json()["error_code"]) == (200, number)
        assert frames(call(stack, "/worker_generate_stream", **{"prompt": "Hi", **fields})) == [plain.json()]
    backend.script = lambda call: (call.send("a"), call.write(b'data: {"error": "It died."}\n\n'), call.end())
    assert frames(call(stack, "/worker_generate_stream", prompt="Hi"))[-1] == {"text": "It died.", "error_code": 50001}


def test_embeddings_and_token_counts(proxy, engines):
    engines["openai"].script = lambda call: engines["openai"].embed(call, [[0.5], [1.0]])
    reply = call(proxy, "/worker_get_embeddings", model="openai", input=["a", "b"], encoding_format=None).json()
    assert reply == {"embedding": [[0.5], [1.0]], "token_num": 7}
    assert call(proxy, "/count_token", model="fastchat", prompt="a b c").json() == {"count": 3, "error_code": 0}
