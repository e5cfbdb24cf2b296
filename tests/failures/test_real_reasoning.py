"""A greedy reply with reasoning goes on from one llama-server to another, word for word."""

import functools

import pytest

from tests.support.reasoning_model import QUESTION, reasoning_llama_server
from tests.support.request_log import history
from tests.support.thoughts import DIALECTS, hear
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

TOKENS = 34


@pytest.fixture(scope="module")
def survivor():
    with reasoning_llama_server() as server:
        yield server


@pytest.fixture(scope="module")
def proxy(module_rig, survivor):
    return module_rig.stack(survivor, timeouts={"lease": 10}, admin_key="admin-key")


@pytest.fixture(scope="module")
def undisturbed(proxy):
    return {dialect: hear(proxy, dialect, QUESTION, TOKENS) for dialect in DIALECTS}


def serve_from(proxy, server):
    proxy.save(cluster=[{"backend_url": server.url}])


@pytest.mark.parametrize("stage", ["reasoning", "answer"])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_killed_reply_equals_the_undisturbed_one(proxy, survivor, undisturbed, dialect, stage):
    def kill_once(doomed, thought):
        if len(getattr(thought, stage)) > 5 and doomed.process.poll() is None:
            doomed.process.kill()
            doomed.process.wait()
            serve_from(proxy, survivor)

    with reasoning_llama_server() as doomed:
        serve_from(proxy, doomed)
        wait_until(lambda: f"{doomed.url} is up" in proxy.daemons[0].log, "the new engine to be up")
        wait_until(lambda: len(proxy.backends()) == proxy.backends_up() == 1, "the other engine to have left")
        thought = hear(proxy, dialect, QUESTION, TOKENS, functools.partial(kill_once, doomed))
    assert thought == undisturbed[dialect]
    assert thought.reasoning and thought.answer
    attempts = history(proxy, thought.id)
    assert doomed.url in attempts and survivor.url in attempts
    assert "reasoning_not_resumed" not in attempts  # a greedy model would also get there by reasoning afresh
