"""Settings that no other test runs at another value than their default."""

import json

import psutil

from llm_server.queue import redis_keys
from tests.support.clients import events, text_of
from tests.support.scripted import counting
from tests.support.waiting import wait_until

SETTINGS = {"web_processes": 2, "log_format": "json", "allow_media_urls": True, "slots": 4, "failover": False}


def test_two_web_processes_serve_ten_clients_whole(stack, backend, background):
    backend.script = lambda call: call.count(pace=0.005)
    wait_until(lambda: stack.redis.client.zcard(redis_keys.LEASES) == 3, "both workers and the daemon to join")
    leases = set(stack.redis.client.zrange(redis_keys.LEASES, 0, -1))

    def client():
        return [text_of(events(stack.chat(stream=True, max_tokens=10))) for _ in range(10)]

    clients = [background(client) for _ in range(10)]
    assert [finished.result() for finished in clients] == [[counting(10)] * 10] * 10
    assert len(psutil.Process(stack.fronts[0].popen.pid).children()) == 2
    assert set(stack.redis.client.zrange(redis_keys.LEASES, 0, -1)) == leases
    assert backend.most_open == 4


def test_every_log_line_is_json(stack):
    request_id = stack.chat().headers["X-Request-Id"]
    wait_until(lambda: request_id in stack.logs)
    lines = [json.loads(line) for line in stack.logs.splitlines()]
    assert [line["outcome"] for line in lines if line.get("id") == request_id] == ["ok"]


def test_media_urls_reach_the_engine_when_they_are_allowed(stack, backend):
    content = [{"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/cat.png"}}]
    assert stack.chat(content).ok
    assert backend.calls[0].body["messages"][0]["content"] == content


def test_plain_reply_bounds_a_reply_that_is_not_streamed_and_context_length_overrides_the_engine(rig):
    backend = rig.backend(context=4096)
    backend.script = lambda call: call.wait()
    stack = rig.stack({"backend_url": backend.url, "context_length": 512}, timeouts={"plain_reply": 0.2})
    assert stack.get("/v1/models").json()["data"][0]["max_model_len"] == 512
    response = stack.chat()
    assert response.status_code == 504
    assert "0.2 s (timeouts.plain_reply)" in response.text
