"""What a client may send and how often: refusals count, polls and token counts are bounded, bodies are expanded."""

import gzip
import itertools
import json
import re
import socket
import sys
import threading

import pytest
import requests

from tests.front.dialects.sockets import ask, open_socket
from tests.support.batches import CHAT, chat_line, jsonl
from tests.support.clients import read_until
from tests.support.waiting import wait_until

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SETTINGS = {
    "fronts": 2,
    "trusted_proxies": ["127.0.0.1"],
    "limits": {"requests_per_minute": 3, "body_mb": 1},
    "queue": {"max_mb_per_client": 1},
}
CODINGS = {"gzip": gzip.compress, "zstd": zstd.compress}


@pytest.fixture(scope="module")
def addresses():
    return ({"X-Forwarded-For": f"192.0.2.{number}"} for number in itertools.count(1))


@pytest.fixture
def client(addresses):
    return next(addresses)


def compressed(stack, client, data, coding):
    headers = client | {"Content-Encoding": coding}
    return requests.post(stack.url + "/v1/completions", data=data, headers=headers, timeout=60)


def prompt(size):
    return json.dumps({"prompt": "é" * (size // 2)}, ensure_ascii=False).encode()


@pytest.mark.parametrize(("front", "size"), [(0, 100), (1, 500_000)])
def test_over_its_rate_a_client_is_refused_before_it_sends_its_body(stack, client, front, size):
    assert [stack.chat(headers=client).status_code for _ in range(4)] == [200, 200, 200, 429]
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n"
    port = int(stack.fronts[front].url.rpartition(":")[2])
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        connection.sendall(f"{head}X-Forwarded-For: {client['X-Forwarded-For']}\r\n\r\n".encode())
        assert b" 429 " in read_until(connection, b"requests_per_minute")


def test_refused_requests_count_towards_the_rate(stack, client):
    replies = [stack.chat(model="nope", headers=client, front=number % 2) for number in range(4)]
    assert [reply.status_code for reply in replies] == [404, 404, 404, 429]
    assert stack.chat(headers=client).status_code == 429


def test_so_do_those_on_a_websocket(stack, client):
    with open_socket(stack, additional_headers=client) as socket:
        assert [ask(socket, prompt="hi", model="nope")[-1]["status"] for _ in range(4)] == [404, 404, 404, 429]


def test_the_last_request_that_the_rate_allows_may_create_a_batch(stack, client):
    files = {"file": jsonl([chat_line(1)])}
    file = requests.post(stack.url + "/v1/files", {"purpose": "batch"}, files=files, headers=client, timeout=60).json()
    asked = {"input_file_id": file["id"], "endpoint": CHAT}
    assert [stack.post("/v1/batches", asked, headers=client).status_code for _ in range(3)] == [200, 200, 429]


def test_a_request_that_its_engine_refuses_counts_once(stack, backend, client):
    backend.script = lambda call: call.json({"error": {"message": "No."}}, 400)
    assert [stack.chat(headers=client).status_code for _ in range(4)] == [400, 400, 400, 429]


@pytest.mark.parametrize("path", ["/v1/queue", "/api/extra/generate/check"])
def test_polls_are_bounded_and_use_up_no_requests(stack, client, path):
    assert [stack.get(path, headers=client).status_code for _ in range(4)] == [200, 200, 200, 429]
    assert stack.chat(headers=client).ok


def test_token_counts_take_no_more_than_a_backends_slots(stack, backend, addresses, background):
    gate, asked = threading.Event(), []
    backend.routes["/tokenize"] = lambda call: (asked.append(call), call.wait(gate), call.json({"tokens": [1, 2]}))
    with stack.redis.client.monitor() as commands:
        counts = [
            background(stack.post, "/tokenize", {"prompt": "x"}, headers=next(addresses), front=n % 2)
            for n in range(20)
        ]
        posted = (each for each in commands.listen() if re.match(r"XADD .* count ", each["command"]))
        assert len(list(itertools.islice(posted, 20))) == 20
    assert stack.chat(headers=next(addresses)).ok  # the daemon has read its inbox this far
    assert len(asked) == 2
    gate.set()
    assert [count.result().json()["tokens"] for count in counts] == [[1, 2]] * 20


@pytest.mark.parametrize("coding", CODINGS)
def test_a_compressed_body_is_read(stack, backend, client, coding):
    assert compressed(stack, client, CODINGS[coding](prompt(1000)), coding.upper()).ok
    assert backend.calls[0].text == "é" * 500


@pytest.mark.parametrize("coding", CODINGS)
def test_the_size_limit_applies_to_what_it_expands_to(stack, client, coding):
    response = compressed(stack, client, CODINGS[coding](prompt(2**20)), coding)
    assert response.status_code == 413
    assert "limits.body_mb" in response.text


def test_what_it_expands_to_counts_as_held(stack, backend, client, background):
    gate, data = threading.Event(), gzip.compress(prompt(600_000))
    backend.script = lambda call: (call.wait(gate), call.count())
    first = background(compressed, stack, client, data, "gzip")
    wait_until(lambda: backend.calls)
    assert "max_mb_per_client" in compressed(stack, client, data, "gzip").text
    gate.set()
    assert first.result().ok


@pytest.mark.parametrize("coding", CODINGS)
@pytest.mark.parametrize("spoil", [lambda data: data[:-4], lambda data: data + b"x", lambda data: b"{}"])
def test_a_spoilt_stream_is_named(stack, client, coding, spoil):
    response = compressed(stack, client, spoil(CODINGS[coding](prompt(1000))), coding)
    assert response.status_code == 400
    assert f"not one whole {coding} stream" in response.text


@pytest.mark.parametrize("coding", ["br", "deflate", "gzip, gzip"])
def test_any_other_coding_gets_415(stack, client, coding):
    response = compressed(stack, client, b"x", coding)
    assert response.status_code == 415
    assert response.headers["Accept-Encoding"] == "gzip, zstd"
