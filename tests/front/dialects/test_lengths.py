"""How long a prompt and a reply may be: truncation wherever a request runs, and the protocols' default lengths."""

import threading

import pytest

from tests.front.dialects.chat_scripts import OVERFLOWS
from tests.support.batches import ended, lines_of, start
from tests.support.clients import events
from tests.support.scripted import counting
from tests.support.waiting import wait_until

SETTINGS = {"aliases": {"brief": {"model": "m", "defaults": {"max_tokens": 7}}}, "timeouts": {"keep_alive": 0.2}}
HELLO = {"role": "user", "content": "hello"}
HISTORY = [{"role": "user", "content": "Old."}, {"role": "assistant", "content": "So."}, HELLO]
ASKED = {"model": "m", "input": HISTORY, "max_output_tokens": 3, "truncation": "auto"}


def refuses_old_turns(call):
    call.json({"error": OVERFLOWS[0]}, 400) if "Old" in str(call.body) else call.count()


def test_a_batch_line_is_truncated_only_if_it_asks(stack, backend):
    backend.script, client = refuses_old_turns, stack.openai()
    lines = [{"custom_id": how, "body": ASKED | {"truncation": how}} for how in ("auto", "disabled")]
    batch = ended(client, start(client, lines, "/v1/responses"))
    assert [line["custom_id"] for line in lines_of(client, batch.output_file_id)] == ["auto"]
    assert [line["custom_id"] for line in lines_of(client, batch.error_file_id)] == ["disabled"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_background_response_is_truncated(stack, backend, stream):
    backend.script, responses = refuses_old_turns, stack.openai().responses
    begun = responses.create(**ASKED, background=True, stream=stream)
    response_id = list(begun)[-1].response.id if stream else begun.id
    assert wait_until(lambda: responses.retrieve(response_id).output_text) == counting(3)
    assert backend.calls[-1].body["messages"] == [HELLO]


def test_a_stream_is_truncated_after_its_headers_have_gone(stack, backend):
    go_on = threading.Event()
    backend.script = lambda call: (call.wait(go_on), refuses_old_turns(call))
    response = stack.post("/v1/responses", ASKED | {"stream": True}, stream=True)
    go_on.set()
    assert list(events(response))[-1]["response"]["output"][0]["content"][0]["text"] == counting(3)


def test_the_context_of_a_truncated_generation_lacks_the_turns_that_were_cut(stack, backend):
    def generate(prompt, context=None):
        asked = {"model": "m", "prompt": prompt, "context": context, "stream": False, "options": {"num_predict": 1}}
        return stack.post("/api/generate", asked).json()["context"]

    old = generate("Old.")
    backend.script = refuses_old_turns
    assert generate("hello", old) == generate("hello")


@pytest.mark.parametrize(("path", "own_default"), [("/api/v1/generate", 200), ("/worker_generate", 256)])
def test_an_aliass_length_comes_before_the_protocols_default(stack, backend, path, own_default):
    for asked in ({"model": "m"}, {"model": "brief"}, {"model": "brief", "max_new_tokens": 2}):
        assert stack.post(path, {"prompt": "hi", **asked}).ok
    assert [call.body["max_tokens"] for call in backend.calls] == [own_default, 7, 2]
