"""A reply that was paused, or whose engine failed, is the one that would have come without that."""

import contextlib
import json

import pytest
import requests

from tests.failures.listeners import listen
from tests.failures.stories import Story
from tests.support.real_engines import MODEL, bundled_engine
from tests.support.request_log import logged

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

TOKENS, DISTURBED_AFTER = 28, 10
KEYS = [{"name": "ann", "key": "ann"}, {"name": "vip", "key": "vip", "priority": 5}]
REPEAT = "Repeat this exactly: " + "red, blue, " * 12
CASES = {
    "plain": (REPEAT, {}),
    "penalty": (REPEAT, {"frequency_penalty": 1}),
    "ignore_eos": ("What is the capital of France?", {"ignore_eos": True}),  # the text lacks the end token
}


def ask(url, case, **options):
    question, fields = CASES[case]
    messages = [{"role": "user", "content": question}]
    return listen(url, Story(TOKENS), model=MODEL, messages=messages, temperature=0, **fields, **options)


@pytest.fixture(scope="module")
def bundled():
    with bundled_engine() as server:
        yield server


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def undisturbed(bundled, case):
    return ask(bundled.url, case)


@pytest.fixture(scope="module")
def _relayed(module_rig):
    relay = module_rig.backend(models=(MODEL,), owner="llm-server")
    return relay, module_rig.stack(relay, slots=1, keys=KEYS, timeouts={"lease": 20})


@pytest.fixture
def disturbed(bundled, _relayed):
    """Makes a stack whose engine's first reply is handed to `disturb` after its first few tokens."""
    relay, stack = _relayed

    def make(disturb):
        def script(call):
            tokens, is_first = 0, len(relay.calls) == 1
            with contextlib.closing(requests.post(bundled.url + call.path, json=call.body, stream=True)) as reply:
                for line in filter(None, reply.iter_lines(chunk_size=None)):
                    call.write(line + b"\n\n")
                    if is_first and tokens < DISTURBED_AFTER:
                        tokens += bool(json.loads(line[6:])["choices"][0]["delta"].get("content"))
                        if tokens == DISTURBED_AFTER:
                            disturb(call)
            call.end(marker=False)

        relay.forget()
        relay.script = script
        return stack

    return make


def test_a_newcomer_does_not_change_the_bundled_engines_reply(disturbed, undisturbed, case, background):
    newcomers = []

    def let_a_newcomer_ask(call):
        newcomers.append(background(listen, stack.url, Story(1), key="vip", model=MODEL))
        call.wait(seconds=None if case == "plain" else 1)  # a pause takes a tenth of that, and ends the wait

    stack = disturbed(let_a_newcomer_ask)
    heard = ask(stack.url, case, key="ann")
    assert newcomers[0].result().endings == ["finish"]
    assert heard.text == undisturbed.text
    assert heard.usage == undisturbed.usage
    assert logged(stack, heard.headers["x-request-id"])["pauses"] == ("1" if case == "plain" else "0")


def test_a_failure_does_not_change_the_bundled_engines_reply(disturbed, undisturbed, case):
    def hang_up(call):
        raise ConnectionResetError

    stack = disturbed(hang_up)
    heard = ask(stack.url, case, key="ann")
    assert heard.text == undisturbed.text
    assert heard.usage == undisturbed.usage
    assert logged(stack, heard.headers["x-request-id"])["attempts"] == "2"
