"""A client that leaves frees its slot, whatever it was waiting for."""

import random

import pytest

from tests.support.clients import content_of, events, read_until, send_raw, text_of
from tests.support.scripted import counting
from tests.support.waiting import wait_until

SETTINGS = {"slots": 1, "limits": {"simultaneous_requests_per_ip": 1}}
CHAT = "/v1/chat/completions"


def body(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


@pytest.mark.parametrize(("stream", "tokens"), [(False, 0), (True, 0), (True, 2)])
def test_leaving_hangs_up_on_the_backend(stack, backend, stream, tokens):
    backend.script = lambda call: ([call.send("tok") for _ in range(tokens)], call.wait())
    for done in range(5):
        with send_raw(stack.url, CHAT, body("x", stream=stream)) as connection:
            wait_until(lambda done=done: len(backend.calls) > done, "the call to arrive")
            if tokens:
                read_until(connection, b"tok")
        wait_until(lambda: not backend.open_calls, "the backend's connection to close")
    backend.forget()
    assert content_of(stack.chat()) == counting(3)


@pytest.mark.parametrize("size", [1, 200_000])
def test_a_request_that_leaves_the_queue_never_runs(stack, backend, size):
    backend.script = lambda call: call.wait()
    with send_raw(stack.url, CHAT, body("running")):
        wait_until(lambda: backend.calls)
        with send_raw(stack.url, CHAT, body("w" * size)):
            stack.wait_for_waiting(1)
        stack.wait_for_waiting(0)
    stack.wait_idle()
    assert [call.text for call in backend.calls] == ["running"]


def test_a_plain_request_is_streamed_from_an_engine_that_would_not_notice_a_hang_up(rig):
    backend = rig.backend(owner="llamacpp")
    reply = rig.stack(backend).chat(max_tokens=4).json()
    assert backend.calls[0].body["stream"] is True
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": counting(4), "refusal": None}
    assert (reply["object"], reply["usage"]["total_tokens"]) == ("chat.completion", 11)


def test_two_fronts_and_two_daemons_never_exceed_four_slots(rig, background):
    backend = rig.backend()
    backend.script = lambda call: call.count(pace=0.002)
    stack = rig.stack(backend, slots=4, fronts=2, daemons=2)

    def one_request(number):
        chance = random.Random(number)
        front, length, stream = number % 2, chance.randint(1, 8), chance.random() < 0.6
        if chance.random() < 0.6:
            response = stack.chat(front=front, max_tokens=length, stream=stream)
            assert (text_of(events(response)) if stream else content_of(response)) == counting(length)
            return
        with send_raw(stack.fronts[front].url, CHAT, body("x", max_tokens=50, stream=stream)) as connection:
            connection.settimeout(chance.uniform(0.001, 0.3))
            try:
                connection.recv(1)
            except TimeoutError:
                return

    clients = [background(lambda first=first: list(map(one_request, range(first, 500, 20)))) for first in range(20)]
    assert sum(len(client.result()) for client in clients) == 500
    stack.wait_idle()
    assert backend.most_open == 4
    assert "outcome=cancelled" in stack.logs
