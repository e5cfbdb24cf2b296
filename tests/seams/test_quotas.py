"""A request near the end of a quota waits in the queue, and outlasts Redis's troubles."""

import json

import pytest

from llm_server.queue import redis_keys
from tests.failures.listeners import listen
from tests.failures.stories import Gate, Story
from tests.support import batches
from tests.support.clients import text_of
from tests.support.on_demand import Journal
from tests.support.waiting import wait_until


def restart(redis, lines, gate):
    redis.kill()
    assert any(b"state=down" in line for line in lines)  # which it sends once it has lost its place
    redis.start()
    gate.open()


def fill(redis, lines, gate):
    redis.client.config_set("maxmemory", 1)
    try:
        gate.open()
        wait_until(lambda: not redis.client.exists(redis_keys.JOBS), "both to end while Redis is full")
    finally:
        redis.client.config_set("maxmemory", 0)


@pytest.mark.parametrize(("trouble", "key"), [(fill, "thrifty"), (restart, "frugal")])
def test_one_that_waits_for_its_quota_ends_whole(cluster, background, trouble, key):
    stack, gate, first, second = cluster.stack, Gate([cluster.engine]), Story(40), Story(3)
    running = background(listen, stack.url, first, key=key)
    gate.wait_for(1)
    waiting = stack.chat(second.prompt, key=key, stream=True, max_tokens=3)  # returns at its first keep-alive
    trouble(stack.redis, lines := waiting.iter_lines(chunk_size=None), gate)
    assert text_of(json.loads(line[6:]) for line in lines if line.startswith(b"data: {")) == second.text
    assert running.result().flaws(first) == {}


def test_a_request_that_waits_for_a_quota_does_not_unload_the_model_that_it_waits_for(rig, tmp_path):
    journal = Journal(tmp_path)
    engines = [journal.entry(name, "--load", 0.1, idle_stop=None) for name in "ab"]
    keys = [{"name": "ada", "key": "ada-key", "tokens_per_day": 3000}]
    stack = rig.stack(*engines, keys=keys, scheduler={"swap_wait": 0.5}, timeouts={"queue": 15})
    client = stack.openai("ada-key")
    batch = batches.start(client, [batches.chat_line(1, "1", model="a")])  # with no length, it sets the quota aside
    journal.wait_for("a request")
    assert stack.chat("0", model="b", key="ada-key", max_tokens=3).status_code == 200
    assert batches.ended(client, batch).request_counts.completed == 1
