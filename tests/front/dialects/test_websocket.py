"""The streaming websocket, through the `websockets` package. test_every_dialect.py has the cases that all share."""

import json
import socket as sockets
import threading
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.front.dialects.sockets import ask, open_socket, read_reply, receive, text_in
from tests.support.clients import read_until
from tests.support.scripted import counting
from tests.support.waiting import wait_until

KEY = "alice-secret"
AS_ALICE = {"additional_headers": {"Authorization": f"Bearer {KEY}"}}
BACKEND = {"models": ("m", "other")}
SETTINGS = {
    "slots": 1,
    "keys": [{"name": "alice", "key": KEY}],
    "limits": {"sockets_per_ip": 4, "body_mb": 2},
    "queue": {"max_mb_per_client": 3},
    "timeouts": {"keep_alive": 0.3},
}
HANDSHAKE = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: MDEyMzQ1Njc4OWFiY2RlZg==\r\n"


def close_code(socket):
    with pytest.raises(ConnectionClosed) as closed:
        socket.recv(20)
    return closed.value.rcvd.code


def raw_socket(stack, headers=HANDSHAKE + "Sec-WebSocket-Version: 13\r\n"):
    """A peer that answers nothing unless the test does."""
    address = urlsplit(stack.url)
    connection = sockets.create_connection((address.hostname, address.port), timeout=20)
    connection.sendall(f"GET /api/v1/stream HTTP/1.1\r\nHost: {address.netloc}\r\n{headers}\r\n".encode())
    return connection, read_until(connection, b"\r\n\r\n")


def raw_frame(**request):
    data = json.dumps(request).encode()
    return bytes([0x81, 0x80 | len(data), 0, 0, 0, 0]) + data


def test_requests_take_turns_on_one_socket_which_holds_no_slot_between_them(stack, backend):
    with open_socket(stack, **AS_ALICE) as socket:
        for length in (5, 2):
            *texts, end = ask(socket, prompt="hi", max_new_tokens=length)
            assert text_in(texts) == counting(length)
            assert [frame["message_num"] for frame in texts] == list(range(len(texts)))
            assert end == {"event": "stream_end", "message_num": len(texts)}
            assert stack.chat(key=KEY).ok
        chat = ask(socket, messages=[{"role": "user", "content": "hi"}], model="other")
    assert text_in(chat) == counting(3)
    assert (backend.calls[-1].path, backend.calls[-1].body["model"]) == ("/v1/chat/completions", "other")


def test_requests_sent_together_are_answered_in_order(stack):
    with open_socket(stack, **AS_ALICE) as socket:
        for length in (3, 1, 2):
            socket.send(json.dumps({"prompt": "hi", "max_new_tokens": length}))
        assert [text_in(read_reply(socket)) for _ in range(3)] == [counting(3), counting(1), counting(2)]


@pytest.mark.parametrize("login", [{"X-API-KEY": KEY}, {"Authorization": f"Bearer {KEY}"}])
def test_a_key_in_the_frame_counts_for_that_request_and_goes_no_further(stack, backend, login):
    with open_socket(stack) as socket:
        assert text_in(ask(socket, prompt="private words", max_new_tokens=1, **login)) == counting(1)
        assert ask(socket, prompt="hi")[-1]["status"] == 401
    assert KEY not in json.dumps(backend.calls[0].body)
    assert KEY not in stack.logs
    assert "private words" not in stack.logs


def test_a_revoked_key_stops_working_on_an_open_socket(stack):
    stack.save(keys=[*SETTINGS["keys"], {"name": "bob", "key": "bob-secret"}])
    wait_until(lambda: stack.get("/v1/models", key="bob-secret").ok)
    with open_socket(stack, additional_headers={"X-API-KEY": "bob-secret"}) as socket:
        assert "error" not in ask(socket, prompt="hi", max_new_tokens=1)[-1]
        stack.save(keys=SETTINGS["keys"])
        wait_until(lambda: not stack.get("/v1/models", key="bob-secret").ok)
        assert "not valid" in ask(socket, prompt="hi")[-1]["error"]


def test_reasoning_has_frames_of_its_own(stack, backend):
    backend.script = lambda call: (call.send(reasoning_content="hm"), call.send("yes", "stop"), call.end())
    with open_socket(stack, **AS_ALICE) as socket:
        frames = ask(socket, messages=[{"role": "user", "content": "hi"}])
    assert (frames[0], text_in(frames)) == ({"event": "reasoning_stream", "text": "hm"}, "yes")


def test_only_a_client_that_asks_is_told_its_place(stack, backend, background):
    release = threading.Event()
    backend.script = lambda call: (call.wait(release), call.count())
    background(stack.chat, key=KEY)
    wait_until(lambda: backend.calls)
    with open_socket(stack, **AS_ALICE) as quiet, open_socket(stack, **AS_ALICE) as curious:
        quiet.send(json.dumps({"prompt": "hi"}))
        stack.wait_for_waiting(1)
        curious.send(json.dumps({"prompt": "hi", "queue_updates": True}))
        place = receive(curious)
        release.set()
        assert (place["event"], place["position"]) == ("queue", 2)
        assert place["estimated_wait"] >= 0
        assert {frame["event"] for frame in read_reply(quiet)} == {"text_stream", "stream_end"}
        assert text_in(read_reply(curious)) == counting(200)


def test_a_waiting_socket_is_pinged_and_a_dropped_connection_cancels(stack, backend):
    backend.script = lambda call: call.wait()
    connection, _ = raw_socket(stack)
    with connection:
        connection.sendall(raw_frame(prompt="hi", **{"X-API-KEY": KEY}))
        wait_until(lambda: backend.open_calls)
        read_until(connection, b"\x89\x00")
    wait_until(lambda: not backend.open_calls, "the backend to be hung up on")


@pytest.mark.parametrize(
    ("frame", "named"),
    [("{", "not valid JSON"), ("[]", "JSON object"), (b"\xff\x00\xfe", "UTF-8"), ("{}", "'prompt' is required")],
)
def test_a_bad_frame_is_explained_and_the_socket_stays_usable(stack, frame, named):
    with open_socket(stack, **AS_ALICE) as socket:
        socket.send(frame)
        assert named in receive(socket)["error"]
        assert text_in(ask(socket, prompt="hi", max_new_tokens=1)) == counting(1)


@pytest.mark.parametrize(("options", "size", "named"), [(AS_ALICE, 2**22, "limits.body_mb"), ({}, 2**20, "key")])
def test_a_frame_that_is_too_large_is_explained_before_the_close(stack, options, size, named):
    with open_socket(stack, **options) as socket:
        assert named in ask(socket, prompt="x" * size)[-1]["error"]
        assert close_code(socket) == 1009


def test_frames_count_as_uploads_until_they_are_answered(stack, backend):
    large = {"prompt": "hi", "max_new_tokens": 1, "padding": "x" * 1_800_000}
    backend.script = lambda call: call.wait()
    with open_socket(stack, **AS_ALICE) as first, open_socket(stack, **AS_ALICE) as second:
        first.send(json.dumps(large))
        wait_until(lambda: backend.calls)
        assert "queue.max_mb_per_client" in ask(second, **large)[-1]["error"]
    stack.wait_idle()
    backend.forget()
    with open_socket(stack, **AS_ALICE) as socket:
        assert [text_in(ask(socket, **large)) for _ in range(3)] == [counting(1)] * 3


def test_unread_frames_are_bounded(stack, backend):
    backend.script = lambda call: call.wait()
    with open_socket(stack, **AS_ALICE) as socket:
        for _ in range(10):
            socket.send(json.dumps({"prompt": "hi"}))
        assert "waiting on this socket" in receive(socket)["error"]
        assert close_code(socket) == 1008


def test_sockets_per_ip(stack):
    def try_to_open():
        try:
            return held.enter_context(open_socket(stack))
        except InvalidStatus as refusal:
            assert refusal.response.status_code == 429
            assert b"limits.sockets_per_ip" in refusal.response.body
            return None

    with ExitStack() as held:
        opened = [wait_until(try_to_open) for _ in range(4)]
        assert try_to_open() is None
        opened[0].close()
        wait_until(try_to_open, "a closed socket to make room")


def test_origin_is_checked(stack):
    with pytest.raises(InvalidStatus) as refusal, open_socket(stack, origin="https://elsewhere.example"):
        pass
    assert refusal.value.response.status_code == 403
    with open_socket(stack, origin=stack.url, **AS_ALICE) as socket:
        assert text_in(ask(socket, prompt="hi", max_new_tokens=1)) == counting(1)


@pytest.mark.parametrize("headers", ["", HANDSHAKE, HANDSHAKE + "Sec-WebSocket-Version: 8\r\n"])
def test_a_bad_handshake_gets_400(stack, headers):
    connection, head = raw_socket(stack, headers)
    connection.close()
    assert head.startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize(("frame", "code"), [(b"\x81\x02{}", 1002), (b"\x81\x81\0\0\0\0\xff", 1007)])
def test_broken_framing_closes_the_socket(stack, frame, code):
    connection, _ = raw_socket(stack)
    with connection:
        connection.sendall(frame)
        assert b"\x88" in read_until(connection, code.to_bytes(2))


def test_idle_silent_and_drained_sockets_are_closed(rig):
    backend, release = rig.backend(), threading.Event()
    backend.script = lambda call: (call.wait(release), call.count())
    stack = rig.stack(backend, timeouts={"client": 1, "keep_alive": 0.2})
    with open_socket(stack) as idle, open_socket(stack) as patient:
        patient.send(json.dumps({"prompt": "hi", "max_new_tokens": 2}))
        silent, _ = raw_socket(stack)
        with silent:
            silent.sendall(raw_frame(prompt="hi"))
            read_until(silent, b"answered no ping")
        assert close_code(idle) == 1000
        wait_until(lambda: len(backend.open_calls) == 1, "only the patient client's request to be left")

        stack.save(timeouts={**stack.settings["timeouts"], "client": 60})
        wait_until(lambda: "Reloaded" in stack.fronts[0].log)
        with open_socket(stack) as fresh:
            stack.fronts[0].popen.terminate()
            assert close_code(fresh) == 1001
        release.set()
        assert text_in(read_reply(patient)) == counting(2)
        assert close_code(patient) == 1001
    assert stack.fronts[0].popen.wait(20) == 0
