"""Every dialect through the same cases. The `stack` fixture checks after each that the slot came back."""

import json
import threading
from collections.abc import Callable
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import pytest

from tests.front.dialects.sockets import ask, open_socket, text_in
from tests.support.clients import read_until, send_raw
from tests.support.scripted import counting
from tests.support.waiting import wait_until

KEY, IMPATIENT_KEY = "alice-secret", "bob-secret"
SETTINGS = {
    "slots": 1,
    "failover": False,
    "keys": [{"name": "alice", "key": KEY}, {"name": "bob", "key": IMPATIENT_KEY, "limits": {"queued_requests": 0}}],
}
CHAT = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 3}
PROMPT = {"model": "m", "prompt": "hi", "max_tokens": 3}


@dataclass
class Answer:
    status: int
    text: str = ""
    error: str | None = None


def at(*path):
    """Reads a nested string, or "" where the path leads nowhere."""

    def read(value):
        try:
            for step in path:
                value = value[step]
        except (LookupError, TypeError):
            return ""
        return value or ""

    return read


@dataclass(frozen=True)
class Http:
    path: str
    body: dict
    text: Callable  # of one event, or of a plain reply
    streams: bool = True
    refusal: Callable = field(default=at("error", "message"))
    failure: Callable = field(default=at("error", "message"))  # of an event

    def ask(self, stack, key=KEY):
        response = stack.post(self.path, self.body | {"stream": self.streams}, key=key)
        if not response.ok:
            assert response.status_code != 429 or response.headers["Retry-After"]
            return Answer(response.status_code, error=self.refusal(response.json()))
        lines = (line.removeprefix(b"data: ") for line in response.content.split(b"\n"))
        events = [json.loads(line) for line in lines if line.startswith(b"{")]
        error = next(filter(None, map(self.failure, events)), None)
        return Answer(200, "".join(self.text(event) for event in events if not self.failure(event)), error)

    @contextmanager
    def pending(self, stack):
        """Gives a way to wait for some text, and hangs up at the end."""
        body, login = self.body | {"stream": self.streams}, {"Authorization": f"Bearer {KEY}"}
        with closing(send_raw(stack.url, self.path, body, login)) as connection:
            yield lambda text: self.streams and read_until(connection, text.encode())


@dataclass(frozen=True)
class Socket:
    body: dict

    def ask(self, stack, key=KEY):
        with open_socket(stack) as socket:
            frames = ask(socket, **self.body, **{"X-API-KEY": key})
        text, end = text_in(frames), frames[-1]
        return Answer(200 if text else end.get("status", 200), text, end.get("error"))

    @contextmanager
    def pending(self, stack):
        with open_socket(stack) as socket:
            socket.send(json.dumps(self.body | {"X-API-KEY": KEY}))
            yield lambda text: wait_until(lambda: text in socket.recv(30))


def _responses_delta(event):
    return event["delta"] if event["type"] == "response.output_text.delta" else ""


RESPONSE = {"model": "m", "input": "hi", "max_output_tokens": 3}
KOBOLD = {"prompt": "hi", "max_length": 3}
OLLAMA = {"model": "m", "prompt": "hi", "raw": True, "options": {"num_predict": 3}}
OLLAMA_CHAT = {"model": "m", "messages": CHAT["messages"], "options": {"num_predict": 3}}
DIALECTS = {
    "openai-chat": Http("/v1/chat/completions", CHAT, at("choices", 0, "delta", "content")),
    "openai-chat-plain": Http("/v1/chat/completions", CHAT, at("choices", 0, "message", "content"), streams=False),
    "openai-completion": Http("/v1/completions", PROMPT, at("choices", 0, "text")),
    "anthropic": Http("/v1/messages", CHAT, at("delta", "text")),
    "anthropic-plain": Http("/v1/messages", CHAT, at("content", 0, "text"), streams=False),
    "responses": Http("/v1/responses", RESPONSE, _responses_delta, failure=at("response", "error", "message")),
    "responses-plain": Http("/v1/responses", RESPONSE, at("output", 0, "content", 0, "text"), streams=False),
    "websocket": Socket({"prompt": "hi", "max_new_tokens": 3}),
    "websocket-chat": Socket(CHAT),
    "kobold": Http("/api/extra/generate/stream", KOBOLD, at("token"), refusal=at("detail", "msg")),
    "kobold-plain": Http("/api/v1/generate", KOBOLD, at("results", 0, "text"), False, at("detail", "msg")),
    "llama.cpp": Http("/completion", {"prompt": "hi", "n_predict": 3}, at("content")),
    "llama.cpp-plain": Http("/completion", {"prompt": "hi", "n_predict": 3}, at("content"), streams=False),
    "ollama": Http("/api/generate", OLLAMA, at("response"), refusal=at("error"), failure=at("error")),
    "ollama-chat": Http("/api/chat", OLLAMA_CHAT, at("message", "content"), True, at("error"), at("error")),
    "ollama-chat-plain": Http("/api/chat", OLLAMA_CHAT, at("message", "content"), False, at("error"), at("error")),
}
BACKEND = {"owner": "llamacpp"}  # which is streamed from even for a plain reply, so one script serves every row


@pytest.fixture(params=DIALECTS)
def dialect(request):
    return DIALECTS[request.param]


@contextmanager
def slot_taken(stack, backend):
    release = threading.Event()
    backend.script = lambda call: (call.wait(release), call.count())
    with DIALECTS["openai-chat"].pending(stack):
        wait_until(lambda: backend.open_calls)
        yield
        release.set()


def test_waiting_in_the_queue(stack, backend, background, dialect):
    with slot_taken(stack, backend):
        answer = background(dialect.ask, stack)
        stack.wait_for_waiting(1)
        assert len(backend.calls) == 1
    assert answer.result(30) == Answer(200, counting(3))
    assert backend.most_open == 1


def test_401(stack, backend, dialect):
    answer = dialect.ask(stack, key="wrong")
    assert (answer.status, backend.calls) == (401, [])
    assert "not valid" in answer.error


def test_429(stack, backend, dialect):
    with slot_taken(stack, backend):
        answer = dialect.ask(stack, key=IMPATIENT_KEY)
    assert (answer.status, len(backend.calls)) == (429, 1)
    assert "queued_requests" in answer.error


def test_a_disconnect_while_waiting(stack, backend, dialect):
    with slot_taken(stack, backend):
        with dialect.pending(stack):
            stack.wait_for_waiting(1)
        stack.wait_for_waiting(0)
    stack.wait_idle()
    assert len(backend.calls) == 1


def test_a_disconnect_while_streaming(stack, backend, dialect):
    backend.script = lambda call: (call.send("first words"), call.wait())
    with dialect.pending(stack) as wait_for:
        wait_until(lambda: backend.open_calls)
        wait_for("first words")
    wait_until(lambda: not backend.open_calls, "the backend to be hung up on")
    stack.wait_idle()


def test_a_backend_error_before_the_stream(stack, backend, dialect):
    backend.script = lambda call: call.json({"error": {"message": "No such sampler"}}, 400)
    assert dialect.ask(stack) == Answer(400, error="No such sampler")


def test_a_backend_error_during_the_stream(stack, backend, dialect):
    def fail_midway(call):
        call.send("first words")
        call.write(b'data: {"error": {"message": "It melted", "code": 400}}\n\n')
        call.end()

    backend.script = fail_midway
    answer = dialect.ask(stack)
    assert "It melted" in answer.error
    assert (answer.status, answer.text) == ((200, "first words") if getattr(dialect, "streams", True) else (400, ""))


def test_multi_byte_text_split_across_chunks(stack, backend, dialect):
    pieces = ["한é", "🙂\u2028", "\x85\n\nend"]

    def byte_by_byte(call):
        for byte in b"".join(map(call.encode, pieces)):
            call.write(bytes([byte]))
        call.send(finish="stop")
        call.end()

    backend.script = byte_by_byte
    assert dialect.ask(stack) == Answer(200, "".join(pieces))
