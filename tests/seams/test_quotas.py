"""Requests near the end of a quota, which wait at their front for the ones before them."""

import json

from tests.failures.listeners import listen
from tests.failures.stories import Gate, Story
from tests.support.clients import text_of


def test_one_that_waits_for_its_quota_outlasts_a_restart_of_redis(cluster, background):
    stack, gate, first, second = cluster.stack, Gate([cluster.engine]), Story(40), Story(3)
    running = background(listen, stack.url, first, key="frugal")
    gate.wait_for(1)
    waiting = stack.chat(second.prompt, key="frugal", stream=True, max_tokens=3)  # returns at its first keep-alive
    stack.redis.kill()
    lines = waiting.iter_lines(chunk_size=None)
    for _ in range(8):  # it looks at its quota more often than it sends these
        assert next(lines) in (b": keep-alive", b"")
    stack.redis.start()
    gate.open()
    assert text_of(json.loads(line[6:]) for line in lines if line.startswith(b"data: {")) == second.text
    assert running.result().flaws(first) == {}
