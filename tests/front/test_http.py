"""The forms that HTTP allows, those that it does not, and clients that hang up or read slowly."""

import http.client
import json
import socket
import time
from urllib.parse import urlsplit

import pytest

from tests.support.clients import read_until
from tests.support.scripted import counting
from tests.support.waiting import wait_until

SETTINGS = {"timeouts": {"client": 1}}
BODY = b'{"prompt": "x"}'
LENGTH = b"Content-Length: %d\r\n" % len(BODY)
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


def post(headers=LENGTH, body=BODY, path=b"/v1/completions"):
    return b"POST %b HTTP/1.1\r\nHost: localhost\r\n%b\r\n%b" % (path, headers, body)


@pytest.fixture
def connection(stack):
    with socket.create_connection(("127.0.0.1", urlsplit(stack.url).port), timeout=30) as opened:
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield opened


def next_reply(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, response.read().decode()


@pytest.mark.parametrize(
    "pieces",
    [
        [post()],
        [post(body=b""), BODY],
        [bytes([byte]) for byte in post()],
        [post(b"Transfer-Encoding: chunked\r\n", b"%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY))],
        [post(LENGTH + b"Expect: 100-continue\r\n", b""), BODY],
        [post(LENGTH + b"Accept: a\r\nAccept: b\r\n")],
        [post(LENGTH + "X-Name: café\r\n".encode())],
        [post(path=b"/v1/%63ompletions?a=%20")],
    ],
    ids=["whole", "body later", "by byte", "chunked", "expect", "repeated header", "not ascii", "escaped"],
)
def test_any_form_of_request_between_two_common_ones(connection, pieces):
    for request in ([post()], pieces, [post()]):
        for piece in request:
            connection.sendall(piece)
        status, text = next_reply(connection)
        assert (status, counting(3) in text) == (200, True)


def test_requests_sent_together_are_answered_in_order(connection):
    connection.sendall(post() + HEALTH)
    first, second = read_until(connection, b'"ok"').split(b"HTTP/1.1 200")[1:]
    assert (counting(3).encode() in first, b'"ok"' in second) == (True, True)


def test_a_body_that_was_never_read_is_not_taken_for_a_request(connection):
    body = HEALTH * 2000
    connection.sendall(post(b"Content-Length: %d\r\nX-Priority: none\r\n" % len(body), body))
    assert next_reply(connection)[0] == 400
    connection.sendall(post())
    assert counting(3) in next_reply(connection)[1]


@pytest.mark.parametrize(
    "headers",
    [LENGTH * 2, LENGTH + b"Transfer-Encoding: chunked\r\n", b"Content-Length: +15\r\n", b"Content-Length : 15\r\n"],
)
def test_a_length_that_can_be_read_two_ways_is_refused(connection, backend, headers):
    connection.sendall(post(headers))
    assert (next_reply(connection)[0], backend.calls) == (400, [])


def test_connection_close_is_honoured(connection):
    connection.sendall(post(LENGTH + b"Connection: close\r\n"))
    assert next_reply(connection)[0] == 200
    assert connection.recv(1) == b""


@pytest.mark.parametrize("body", [b'{"prompt": "a zebra"}\r\n\r\n', b"5\r\na zebra\r\n0\r\n\r\n", b"7;\ra zebra\r\n"])
def test_a_body_that_is_not_in_chunks_as_it_claims_gets_400_and_stays_out_of_the_log(stack, connection, body):
    connection.sendall(post(b"Transfer-Encoding: chunked\r\n", body))
    status, text = next_reply(connection)
    assert status == 400
    assert "badly framed" in text
    assert "zebra" not in stack.logs


@pytest.mark.parametrize("after", [b"\r\n", HEALTH], ids=["line break", "next request"])
@pytest.mark.parametrize("is_late", [False, True])
def test_a_hang_up_stops_the_engine_whatever_followed_the_body(connection, backend, after, is_late):
    backend.script = lambda call: call.wait()
    connection.sendall(post() + after * (not is_late))
    wait_until(lambda: backend.open_calls, "the engine to start")
    connection.sendall(after * is_late)
    connection.close()
    wait_until(lambda: not backend.open_calls, "the engine to stop")


def ask_for_a_large_reply(stack, backend):
    text = "x" * 6_000_000
    backend.script = lambda call: call.json({"choices": [{"index": 0, "text": text, "finish_reason": "stop"}]})
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    connection.connect(("127.0.0.1", urlsplit(stack.url).port))
    connection.sendall(post())
    response = http.client.HTTPResponse(connection)
    response.begin()
    connection.close()  # the response keeps it open
    return response, text


def log_line(stack, response):
    request_id = response.getheader("X-Request-Id")
    return wait_until(lambda: next((line for line in stack.logs.splitlines() if request_id in line), None))


def test_a_client_that_reads_slowly_but_steadily_gets_the_whole_reply(stack, backend):
    response, text = ask_for_a_large_reply(stack, backend)
    pieces = []
    for _ in range(30):  # 500 kB a second, for three times timeouts.client
        pieces.append(response.read(50_000))
        time.sleep(0.1)
    assert json.loads(b"".join(pieces) + response.read())["choices"][0]["text"] == text
    assert "outcome=ok" in log_line(stack, response)


def test_a_client_that_stops_reading_is_not_logged_as_served(stack, backend):
    response, _ = ask_for_a_large_reply(stack, backend)
    with response:
        assert "outcome=cancelled status=408 code=slow_client" in log_line(stack, response)


@pytest.mark.parametrize(("path", "status"), [(b"/v1/models", 200), (b"/nowhere", 404), (b"/v1/completions", 405)])
def test_a_reply_to_head_has_a_length_and_no_body(connection, path, status):
    connection.sendall(b"HEAD %b HTTP/1.1\r\nHost: localhost\r\n\r\n" % path + HEALTH)
    with connection.makefile("rb") as replies:
        assert int(replies.readline().split()[1]) == status
        headers = http.client.parse_headers(replies)
        assert int(headers["Content-Length"]) > 0
        assert headers["X-Request-Id"]
        assert replies.readline() == b"HTTP/1.1 200 OK\r\n"


@pytest.mark.parametrize(
    "start", [post(body=BODY[:5]), post(b"Transfer-Encoding: chunked\r\n", b"%x\r\n%b\r\n" % (len(BODY), BODY))]
)
def test_a_body_that_stalls_gets_408(connection, backend, start):
    connection.sendall(start)
    status, text = next_reply(connection)
    assert (status, "timeouts.client" in text, backend.calls) == (408, True, [])
