"""Clients that stop reading, dawdle or sit idle."""

import contextlib
import socket
import threading
from urllib.parse import urlsplit

import pytest

from tests.failures.audience import Audience
from tests.failures.listeners import listen
from tests.failures.stories import Engine, Gate, Story
from tests.support.clients import events, read_until, send_raw, text_of
from tests.support.waiting import wait_until

OPEN_FILES = 356  # which leaves the front 100 connections
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
OPENINGS = {
    "nothing": b"",
    "half of the headers": HEAD + b"X-Slow: ",
    "half of the body": HEAD + b"Content-Length: 1000\r\n\r\n{",
    "half of a chunk": HEAD + b"Transfer-Encoding: chunked\r\n\r\nff\r\n{",
    "a body that nobody reads": b"GET /health HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000\r\n\r\n{",
    "a request, then nothing": b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n",
}


@pytest.fixture(scope="module")
def _cramped(module_rig):
    engine = Engine().start()
    stack = module_rig.stack(engine, slots=7, fronts=0, ready=False)
    front = stack.add_front()
    front.kill()
    front.command = ["sh", "-c", f'ulimit -n {OPEN_FILES} && exec "$@"', "sh", *front.command]
    front.start()
    yield engine, stack
    engine.stop()


@pytest.fixture
def cramped(_cramped):
    engine, stack = _cramped
    yield engine, stack.wait_ready()
    engine.forget()
    stack.wait_idle()


def connect(stack):
    return socket.create_connection((urlsplit(stack.url).hostname, urlsplit(stack.url).port), timeout=30)


def set_client_timeout(stack, seconds):
    """A model's alias shows when the front has read the file."""
    stack.save(timeouts=stack.settings["timeouts"] | {"client": seconds}, aliases={f"after-{seconds}": "m"})
    wait_until(lambda: stack.get(f"/v1/models/after-{seconds}").ok, "the reload")


def flood(engine, event_bytes, events_at_most):
    """Answers the prompt "flood" as fast as it can. Returns an event that is set once the reply is over."""
    over = threading.Event()

    def script(call):
        if call.text != "flood":
            return engine.tell(call)
        try:
            event = call.encode("x" * event_bytes)
            for _ in range(events_at_most):
                call.write(event)
            call.send(finish="stop")
            return call.end()
        finally:
            over.set()

    engine.script = script
    return over


@pytest.mark.parametrize("opening", OPENINGS)
def test_more_dawdlers_than_the_front_has_files_crowd_out_nobody(cramped, background, opening):
    engine, stack = cramped
    gate = Gate([engine])
    audience = Audience(background, stack.url).wait_for_words()
    with contextlib.ExitStack() as sockets:
        for _ in range(OPEN_FILES + 50):
            sockets.enter_context(connect(stack)).sendall(OPENINGS[opening])
        assert listen(stack.url, story := Story(3)).flaws(story) == {}
        gate.open()
        audience.assert_whole()
    assert "Too many open files" not in stack.logs


@pytest.mark.parametrize("event_bytes", [30_000, 300_000])
def test_a_client_that_stops_reading_is_cut_off_and_slows_nobody(cramped, event_bytes):
    engine, stack = cramped
    over = flood(engine, event_bytes, 200 * 2**20 // event_bytes)
    with send_raw(stack.url, "/v1/completions", {"prompt": "flood", "stream": True}) as deaf:
        assert listen(stack.url, story := Story()).flaws(story) == {}
        assert over.wait(40)
        wait_until(lambda: not any(backend["busy"] for backend in stack.backends()), "its slot to be free")
        received = bytearray()
        while b"slow_client" not in received[-500:]:
            received += deaf.recv(2**20) or pytest.fail("it was cut off with no error")
    assert len(engine.calls) == 2, "the flood cost neither request an attempt"
    assert b"[DONE]" not in received


def test_one_event_larger_than_the_buffer_is_no_slow_client(cramped):
    engine, stack = cramped
    engine.script = lambda call: (call.send("x" * 9 * 2**20, "stop"), call.end())
    chunks = list(events(stack.chat("flood", stream=True)))
    assert (len(text_of(chunks)), chunks[-1]) == (9 * 2**20, "[DONE]")


def test_a_stalled_body_or_write_ends_after_the_client_timeout(cramped):
    engine, stack = cramped
    set_client_timeout(stack, 1)
    try:
        with connect(stack) as slow:
            slow.sendall(OPENINGS["half of the body"])
            assert read_until(slow, b"timeouts.client").startswith(b"HTTP/1.1 408")
        flood(engine, 30_000, 250)  # less than the buffer, more than the sockets hold
        before = stack.logs.count("outcome=cancelled")
        with send_raw(stack.url, "/v1/completions", {"prompt": "flood", "stream": True}):
            wait_until(lambda: stack.logs.count("outcome=cancelled") > before, "the front to give up")
    finally:
        set_client_timeout(stack, 60)
