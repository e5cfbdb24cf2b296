"""What clients see when the scheduler's daemon is killed or frozen. A test and a benchmark both use it."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.support.clients import content_of, events, text_of
from tests.support.scripted import counting
from tests.support.waiting import wait_until

TOKENS, TOKEN_SECONDS = 150, 0.02


class Seen(NamedTuple):
    seconds_to_answer: float  # a new request for the engine that the leader served
    longest_silence: float  # of a stream on the other daemon


def two_daemons(new_stack, leaders, others, **settings):
    """The first daemon leads, and serves the first engine. Only the second may serve the other."""
    cluster = [{"backend_url": leaders.url, "models": {"a": "m"}}]
    cluster += [{"backend_url": others.url, "models": {"b": "m"}, "runs_on": "second"}]
    stack = new_stack(cluster, **settings).wait_ready(backends=1)
    stack.add_daemon("--name", "second")
    wait_until(lambda: stack.wait_ready().chat(model="b").ok, "the front to know both engines")
    return stack


def lose_the_leader(stack, others, signal_number):
    others.script = lambda call: call.count(pace=TOKEN_SECONDS)
    stream = stack.chat(model="b", stream=True, max_tokens=TOKENS)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(lambda: [(time.monotonic(), chunk) for chunk in events(stream)])
        stack.daemons[0].signal_group(signal_number)
        lost_at = time.monotonic()
        assert content_of(stack.chat(model="a")) == counting(3)
        answered_at = time.monotonic()
    moments, chunks = zip(*reading.result(), strict=True)
    assert text_of(chunks) == counting(TOKENS)
    return Seen(answered_at - lost_at, max(after - before for before, after in itertools.pairwise(moments)))
