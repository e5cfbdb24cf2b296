"""Whatever its dialect, a request that waits for a slot is held as bytes, and not as parsed objects."""

import json
import threading
from contextlib import closing

import psutil
import pytest

from tests.front.dialects.sockets import open_socket
from tests.support.clients import send_raw
from tests.support.waiting import wait_until

SETTINGS = {"slots": 1, "timeouts": {"lease": 20}}
SIZE = 3 * 2**20
TEXT = "🙂" + "a" * SIZE  # as a string it takes four bytes for each character
MESSAGES = [{"role": "user", "content": TEXT}]
REQUESTS = {
    "chat": ("/v1/chat/completions", {"messages": MESSAGES}),
    "messages": ("/v1/messages", {"messages": MESSAGES, "max_tokens": 1}),
    "response": ("/v1/responses", {"input": TEXT, "truncation": "auto"}),
    "instructions": ("/v1/responses", {"input": "hi", "instructions": TEXT}),
    "tools": ("/v1/responses", {"input": "hi", "tools": [{"type": "function", "name": "f", "description": TEXT}]}),
    "compact": ("/v1/responses/compact", {"input": TEXT}),
    "ollama-chat": ("/api/chat", {"messages": MESSAGES}),
    "ollama-generate": ("/api/generate", {"prompt": TEXT}),
    "ollama-embed": ("/api/embed", {"input": TEXT}),
    "kobold": ("/api/v1/generate", {"prompt": TEXT}),
    "llama.cpp": ("/completion", {"prompt": TEXT}),
    "fastchat": ("/worker_generate", {"prompt": TEXT}),
}


@pytest.fixture
def is_held_as_bytes(stack, backend, background):
    """Takes the only slot. Then tells whether the front has grown by less than one parsed copy of the text."""
    release, front = threading.Event(), psutil.Process(stack.fronts[0].popen.pid)
    backend.script = lambda call: (call.wait(release), call.count())
    running = background(stack.chat)
    wait_until(lambda: backend.open_calls)

    def memory():
        return sum(process.memory_info().rss for process in (front, *front.children(recursive=True)))

    def is_held_as_bytes():
        stack.wait_for_waiting(1)
        return wait_until(lambda: memory() - before < 4 * SIZE, "the parsed request to be dropped", 5)

    before = memory()
    yield is_held_as_bytes
    stack.wait_for_waiting(0)
    release.set()
    running.result(30)


@pytest.mark.parametrize("name", REQUESTS)
def test_over_http(stack, is_held_as_bytes, name):
    path, body = REQUESTS[name]
    with closing(send_raw(stack.url, path, body | {"model": "m"})):
        assert is_held_as_bytes()


def test_in_the_background(stack, is_held_as_bytes):
    response = stack.openai().responses.create(input="hi", instructions=TEXT, background=True)
    assert is_held_as_bytes()
    stack.openai().responses.delete(response.id)


def test_over_the_websocket(stack, is_held_as_bytes):
    with open_socket(stack) as socket:
        socket.send(json.dumps({"prompt": TEXT}))
        assert is_held_as_bytes()
