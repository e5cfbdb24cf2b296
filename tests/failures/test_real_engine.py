"""A greedy reply from llama-server continues on another one."""

import contextlib
import json

import pytest
import requests

from tests.failures.listeners import PATHS, listen
from tests.failures.stories import Story
from tests.support.real_engines import MODEL, llama_server
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200), pytest.mark.filterwarnings("ignore::DeprecationWarning")]

# The model is sure of these replies, so rounding does not change them. Spaces and line ends are tokens of their own.
COUNT = "1, 2,\n3, 4,\n5, 6,\n7, 8,\n9, 10,\n11, 12,\n13, 14,\n"
TURNS = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": COUNT.strip()}]
QUESTIONS = {"chat": {"messages": [*TURNS, *TURNS, TURNS[0]]}, "completions": {"prompt": COUNT}}
GREEDY = {"model": MODEL, "temperature": 0}


def ask(url, dialect, tokens, **options):
    return listen(url, Story(tokens), dialect, **QUESTIONS[dialect], **GREEDY, **options)


def start_engine():
    return llama_server(slots=1, context=512)


@pytest.fixture(scope="module")
def survivor():
    with start_engine() as server:
        yield server


@pytest.mark.parametrize("dialect", QUESTIONS)
def test_a_killed_engines_reply_continues_on_a_second(rig, survivor, dialect):
    direct = ask(survivor.url, dialect, 40)
    with start_engine() as doomed:
        spare = {"backend_url": survivor.url}
        stack = rig.stack(doomed, timeouts={"lease": 10})

        def kill_once(heard):
            if len(heard.text) > 5 and doomed.process.poll() is None:
                doomed.process.kill()
                doomed.process.wait()
                stack.save(cluster=[*stack.settings["cluster"], spare])

        heard = ask(stack.url, dialect, 40, on_text=kill_once)
    assert (heard.text, heard.usage, heard.endings) == (direct.text, direct.usage, ["finish"])
    assert (len(heard.ids), heard.openings) == (1, direct.openings)
    stack.wait_idle()
    wait_until(lambda: f"backend={survivor.url}" in stack.fronts[0].log, "the log to name the second engine")


@pytest.mark.large
def test_a_seam_after_each_token_whitespace_included(rig, survivor):
    """A relay passes on the engine's own events, and breaks off after a given number of tokens."""
    relay, cuts = rig.backend(models=(MODEL,), owner="llamacpp"), []

    def script(call):
        cut = cuts.pop() if cuts else None
        with contextlib.closing(requests.post(survivor.url + call.path, json=call.body, stream=True)) as reply:
            for line in filter(None, reply.iter_lines(chunk_size=None)):
                if cut == 0:
                    return call.reset()
                call.write(line + b"\n\n")
                if cut and (choice := json.loads(line[6:])["choices"][0]):
                    cut -= bool(choice.get("text") or choice.get("delta", {}).get("content"))
        return call.end()

    relay.script = script
    stack = rig.stack(relay, timeouts={"lease": 10})
    for dialect in QUESTIONS:
        direct = ask(survivor.url, dialect, 10)
        assert " " in direct.text and "\n" in direct.text.strip()
        for cut in range(1, 8):
            cuts.append(cut)
            heard = ask(stack.url, dialect, 10)
            assert (dialect, cut, heard.text, heard.usage) == (dialect, cut, direct.text, direct.usage)
    assert {call.path for call in relay.calls} == {PATHS[dialect] for dialect in QUESTIONS}
    assert len(relay.calls) >= 2 * 7 * len(QUESTIONS)
