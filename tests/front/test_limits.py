"""Limits are exact across fronts, and count the right client."""

import collections
import contextlib
import threading

import pytest

from tests.support.clients import read_until, send_raw
from tests.support.waiting import wait_until

SETTINGS = {
    "slots": 4,
    "fronts": 3,
    "trusted_proxies": ["127.0.0.1", "10.0.0.0/8"],
    "limits": {"requests_per_minute": 10, "simultaneous_requests_per_ip": 2, "queued_requests_per_ip": 3},
    "queue": {"max_mb_per_client": 0.5},
}


def coming_from(address):
    return {"X-Forwarded-For": address}


def test_ten_a_minute_admits_ten_of_thirty(stack, background):
    def six_in_turn(front):
        return [stack.chat(front=front % 3, headers=coming_from("192.0.2.1")) for _ in range(6)]

    replies = [reply for client in [background(six_in_turn, front) for front in range(5)] for reply in client.result()]
    assert collections.Counter(reply.status_code for reply in replies) == {200: 10, 429: 20}
    assert sorted(int(reply.headers["x-ratelimit-remaining-requests"]) for reply in replies if reply.ok) == [*range(10)]
    refused = next(reply for reply in replies if not reply.ok)
    assert "requests_per_minute" in refused.text
    assert 0 < int(refused.headers["Retry-After"]) <= 60
    assert refused.headers["x-ratelimit-limit-requests"] == "10"


def test_running_then_waiting_then_refused_without_blocking_others(stack, backend, background):
    gate = threading.Event()
    backend.script = lambda call: (call.text == "other" or call.wait(gate), call.count())
    replies = [background(stack.chat, front=number % 3, headers=coming_from("192.0.2.2")) for number in range(8)]
    wait_until(lambda: sum(reply.done() for reply in replies) == 3 and len(backend.calls) == 2)
    assert stack.waiting() == 3
    refused = next(reply.result() for reply in replies if reply.done())
    assert (refused.status_code, "queued_requests_per_ip" in refused.text) == (429, True)
    assert int(refused.headers["Retry-After"]) >= 1
    assert stack.chat("other", headers=coming_from("192.0.2.3")).ok
    gate.set()
    assert sum(reply.result().ok for reply in replies) == 5


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("192.0.2.10", "192.0.2.11", False),
        ("198.51.100.1, 192.0.2.12", "198.51.100.2, 192.0.2.12", True),
        ("192.0.2.13, 10.1.1.1", "192.0.2.13", True),
        ("::ffff:192.0.2.14", "192.0.2.14:51000", True),
        ("2001:db8:0:1::1", "[2001:db8:0:1:ffff::2]:443", True),
        ("2001:db8:0:2::1", "2001:db8:0:3::1", False),
        ("nonsense, 10.2.2.2", "10.2.2.2", True),
    ],
)
def test_who_counts_as_one_client(stack, first, second, is_same):
    left = [stack.chat(headers=coming_from(at)).headers["x-ratelimit-remaining-requests"] for at in (first, second)]
    assert left == ["9", "8" if is_same else "9"]


def test_one_client_cannot_fill_memory_across_fronts(stack, backend):
    backend.script = lambda call: call.wait()
    body, headers = {"prompt": "x" * 300_000}, coming_from("192.0.2.4")
    small = [send_raw(stack.url, "/v1/completions", {"prompt": "x"}, headers) for _ in range(2)]
    wait_until(lambda: len(backend.calls) == 2)
    with small[0], small[1], send_raw(stack.url, "/v1/completions", body, headers):
        stack.wait_for_waiting(1)
        for front in (0, 1):  # its own front holds the first body; the other learns of it from Redis
            with send_raw(stack.fronts[front].url, "/v1/completions", body, headers) as refused:
                assert b" 429 " in read_until(refused, b"max_mb_per_client")


def test_an_untrusted_peers_header_is_ignored_with_one_warning(rig):
    stack = rig.stack(rig.backend(), limits={"requests_per_minute": 2})
    assert [stack.chat(headers=coming_from(f"192.0.2.{n}")).status_code for n in range(3)] == [200, 200, 429]
    assert stack.logs.count("add it to trusted_proxies") == 1


def test_time_in_the_queue_is_limited(rig):
    backend = rig.backend()
    backend.script = lambda call: call.wait()
    stack = rig.stack(backend, slots=1, timeouts={"queue": 0.5})
    with send_raw(stack.url, "/v1/completions", {"prompt": "x"}):
        wait_until(lambda: backend.calls)
        response = stack.chat(stream=True)
    assert (response.status_code, "timeouts.queue" in response.text) == (503, True)
    stack.wait_idle()


@pytest.mark.parametrize("front", [0, 1])
def test_large_requests_cannot_lock_small_ones_out(rig, front):
    backend = rig.backend()
    backend.script = lambda call: call.wait()
    stack = rig.stack(backend, slots=1, fronts=1 + front, queue={"max_mb": 1}, trusted_proxies=["127.0.0.1"])

    def send(size, client, url=stack.url):
        return send_raw(url, "/v1/completions", {"prompt": "x" * size}, coming_from(f"192.0.2.{client}"))

    with send(1, 1):
        wait_until(lambda: backend.calls)
        with send(900_000, 2):
            stack.wait_for_waiting(1)
            with send(100_000, 3, stack.fronts[front].url) as large:
                assert b" 429 " in read_until(large, b"queue.max_mb")
            with send(100, 4, stack.fronts[front].url):
                stack.wait_for_waiting(2)


def test_with_default_settings_a_document_can_be_embedded_a_chunk_at_a_time(rig):
    """As Open WebUI does it: 304 KB are 530 requests at once."""
    gate, embedder, chat = threading.Event(), rig.backend(["embedder"]), rig.backend()
    embedder.script = lambda call: (call.wait(gate), call.json({"data": [{"index": 0, "embedding": [0.5]}]}))
    stack = rig.stack(embedder, chat, slots=4)
    with contextlib.ExitStack() as cleanup:
        chunk = {"model": "embedder", "input": ["x" * 600]}
        chunks = [cleanup.enter_context(send_raw(stack.url, "/v1/embeddings", chunk)) for _ in range(530)]
        stack.wait_for_waiting(526)
        assert stack.chat(model="m").ok
        gate.set()
        assert all(b" 200 " in read_until(sent, b"[0.5]") for sent in chunks)
