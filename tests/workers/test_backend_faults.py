"""What a client sees when one backend misbehaves."""

import itertools
import threading

import openai
import pytest

from tests.support.clients import content_of, events, text_of
from tests.support.scripted import counting
from tests.support.waiting import wait_until

SETTINGS = {"failover": False, "timeouts": {"first_token": 1.5, "between_tokens": 0.5, "keep_alive": 0.3}}


def is_trial(call):
    """The daemon's own request, after several failures in a row."""
    return call.text == "Hi"


def unless_trial(script):
    return lambda call: call.count() if is_trial(call) else script(call)


def own_calls(backend):
    return [call for call in backend.calls if not is_trial(call)]


def test_text_split_at_every_byte_with_crlf_and_comments(stack, backend):
    text = "한é🙂\u2028\u0085"

    def script(call):
        for byte in (call.encode(text) + b":\n\n" + call.encode("!", "stop")).replace(b"\n", b"\r\n"):
            call.write(bytes([byte]))
        call.end()

    backend.script = script
    assert text_of(events(stack.chat(stream=True))) == text + "!"


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_keeps_its_name(stack, backend, name):
    backend.script = lambda call: (call.send(**{name: "hm"}), call.send("a", "stop"), call.end())
    assert next(events(stack.chat(stream=True)))["choices"][0]["delta"] == {name: "hm"}


@pytest.mark.parametrize("ending", ["end", "reset"])
def test_a_finish_reason_is_enough_and_the_end_marker_comes_once(stack, backend, ending):
    backend.script = lambda call: (
        call.send("a", "stop"),
        call.reset() if ending == "reset" else call.end(marker=False),
    )
    chunks = list(events(stack.chat(stream=True)))
    assert (text_of(chunks), chunks[1:]) == ("a", ["[DONE]"])


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        (lambda call: (call.write(b'data: {"error": {"message": "out of memory"}}\n\n'), call.end()), "out of memory"),
        (lambda call: call.reset(), "connection broke"),
        (lambda call: call.end(marker=False), "ended before the reply did"),
        (lambda call: call.wait(), "timeouts.between_tokens"),
        (lambda call: (call.write(b"data: <html>\n\n"), call.wait()), "not a JSON object"),
        (lambda call: [call.write(b"x" * 2**20) for _ in itertools.count()], "longer than 16 MB"),
    ],
)
def test_a_stream_that_breaks_off_ends_in_an_error(stack, backend, ending, words):
    backend.script = unless_trial(lambda call: (call.send("a"), call.send("b"), ending(call)))
    chunks = []
    with pytest.raises(openai.APIError, match=words):
        chunks.extend(stack.openai().chat.completions.create(model="m", messages=[{"role": "user"}], stream=True))
    assert [(chunk.choices[0].delta.content, chunk.choices[0].finish_reason) for chunk in chunks] == [
        ("a", None),
        ("b", None),
    ]
    wait_until(lambda: not backend.open_calls, "the proxy to hang up")


@pytest.mark.parametrize("stream", [False, True])
def test_a_backends_4xx_passes_through_once(stack, backend, stream):
    error = {"message": "too long", "type": "exceed_context_size_error", "n_ctx": 8}
    backend.script = lambda call: call.json({"error": error}, 400)
    response = stack.chat(stream=stream)
    assert (response.status_code, response.json(), len(backend.calls)) == (400, {"error": error}, 1)


def test_an_error_as_the_first_event_gets_its_true_status(stack, backend):
    backend.script = lambda call: (call.write(b'data: {"error": {"message": "no", "code": 400}}\n\n'), call.end())
    response = stack.chat(stream=True)
    assert (response.status_code, response.json()["error"]["message"], len(backend.calls)) == (400, "no", 1)


@pytest.mark.parametrize(("body", "status", "seen"), [(b"<h1>Oops</h1>", 500, 500), (b"", 302, 502), (b"{}", 200, 502)])
def test_any_other_answer_becomes_a_json_error(stack, backend, body, status, seen):
    backend.script = unless_trial(lambda call: call.json(body, status))
    response = stack.chat()
    assert (response.status_code, bool(response.json()["error"]["message"])) == (seen, True)


@pytest.mark.parametrize("status", [429, 502, 503, 504, None])
def test_a_failure_before_the_first_byte_is_tried_again(stack, backend, status):
    def script(call):
        if len(backend.calls) > 2:
            return call.count()
        return call.json({}, status) if status else call.reset()

    backend.script = script
    assert content_of(stack.chat()) == counting(3)


def test_retries_are_bounded_and_one_clients_failures_leave_the_backend_in(stack, backend):
    backend.script = lambda call: call.json({"error": {"message": "busy"}}, 503) if call.text == "bad" else call.count()
    response = stack.chat("bad")
    assert (response.status_code, response.headers["x-should-retry"], len(own_calls(backend))) == (503, "false", 5)
    assert any(map(is_trial, backend.calls))
    assert stack.backends_up() == 1


def test_keep_alives_flow_before_the_first_token_and_sdks_skip_them(stack, backend):
    backend.script = lambda call: (call.wait(seconds=1), call.count())
    assert b": keep-alive\n\n" in stack.chat(stream=True).content
    stream = stack.openai().chat.completions.create(model="m", messages=[{"role": "user"}], stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == counting(3)


def test_a_silent_backend_is_given_up_on(stack, backend):
    backend.script = lambda call: call.wait() if len(backend.calls) == 1 else call.count()
    assert text_of(events(stack.chat(stream=True))) == counting(3)
    assert not backend.open_calls
    wait_until(lambda: "attempts=2" in stack.fronts[0].log.splitlines()[-1])


def test_a_reply_that_ends_by_closing_the_connection(stack, backend):
    def script(call):
        call.socket.sendall(b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 200 OK\r\n\r\n")
        call.socket.sendall(b'{"choices": [{"message": {"content": "old style"}}]}')

    backend.script = script
    assert content_of(stack.chat()) == "old style"


@pytest.mark.slow
def test_a_frozen_backend_is_not_sent_the_request_that_it_gave_up(rig, background):
    """Each further attempt would be given up at once, and the request would soon have none left."""
    engine, thawed = rig.backend(), threading.Event()
    stack = rig.stack(engine, slots=2)
    engine.script = lambda call: (call.wait(thawed), call.count())
    listing = engine.routes["/v1/models"]
    engine.routes["/v1/models"] = lambda call: (call.wait(thawed), listing(call))
    reply = background(stack.chat, max_tokens=2)
    wait_until(lambda: not stack.backends_up(), "the backend to be down", 30)
    thawed.set()
    assert content_of(reply.result(30)) == counting(2)
    assert len(engine.calls) <= 3
