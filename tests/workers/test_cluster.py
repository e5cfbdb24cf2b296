"""Discovery, health, and the choice of backend."""

import socket
import ssl
import threading

import pytest

from tests.support.certificates import certificate
from tests.support.clients import content_of, events, text_of
from tests.support.scripted import counting
from tests.support.waiting import wait_until


def test_any_spelling_of_a_backends_url_works(rig):
    backends = [rig.backend(models=[f"m{number}"]) for number in range(4)]
    backends[3].routes = {"/llm/v1/models": backends[3].routes["/v1/models"]}
    urls = [backends[0].url + "/", backends[1].url.removeprefix("http://") + "/v1", backends[2].url + "/v1/"]
    cluster = [{"backend_url": url} for url in urls] + [{"backend_url": backends[3].url + "/llm/v1", "api_key": "k"}]
    stack = rig.stack(*cluster)
    for number in range(4):
        wait_until(lambda number=number: stack.chat(model=f"m{number}", key="the client's").ok)
    assert [backend.calls[0].path for backend in backends] == [
        *["/v1/chat/completions"] * 3,
        "/llm/v1/chat/completions",
    ]
    assert [backend.calls[0].headers["Authorization"] for backend in backends] == [None, None, None, "Bearer k"]
    assert "32 slots (a guess; set concurrent_gens)" in stack.logs


def test_a_backend_on_ipv6(rig):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    assert content_of(rig.stack(rig.backend(host="::1")).chat()) == counting(3)


def test_a_late_backend_joins_and_a_long_outage_gets_a_quick_503(rig, background):
    backend = rig.backend(started=False)
    stack = rig.stack(backend, ready=False, timeouts={"outage": 5}).wait_ready(backends=0)
    assert (stack.get("/health").status_code, stack.get("/ready").status_code) == (200, 503)
    early = background(stack.chat, model="m")
    backend.start()
    assert content_of(early.result()) == counting(3)

    backend.stop()
    during = background(stack.chat)
    stack.wait_for_waiting(1)
    wait_until(lambda: stack.backends_up() == 0)
    backend.start()
    assert content_of(during.result()) == counting(3)

    backend.stop()
    waited_out, refused = stack.chat(), stack.chat()
    assert (waited_out.status_code, refused.status_code) == (503, 503)
    assert "has had no working backend" in refused.text
    assert "x-ratelimit-limit-requests" not in refused.headers, "it should never have been queued"
    stack.wait_idle()


def test_failed_checks_take_a_backend_out_unless_it_is_sending_tokens(rig):
    backend, done = rig.backend(), threading.Event()

    def talk(call):
        while not done.wait(0.05):
            call.send("x")
        call.count()

    backend.script = talk
    stack = rig.stack(backend)
    response = stack.chat(stream=True)
    backend.gets.clear()
    healthy, backend.routes["/v1/models"] = backend.routes["/v1/models"], lambda call: call.json({}, 503)

    def checks():
        return sum(call.path == "/v1/models" for call in backend.gets)

    wait_until(lambda: checks() >= 5)
    assert stack.backends_up() == 1
    done.set()
    assert text_of(events(response)).endswith(counting(3))
    before = checks()
    wait_until(lambda: stack.backends_up() == 0)
    assert checks() - before >= 3
    backend.routes["/v1/models"], before = healthy, checks()
    wait_until(lambda: stack.backends_up() == 1)
    assert checks() - before >= 2


def test_a_backend_that_passes_checks_but_fails_requests_is_left_out_then_tried_again(rig):
    sick, healthy = rig.backend(), rig.backend()
    sick.script = lambda call: call.json({}, 503)
    stack = rig.stack(sick, healthy)
    wait_until(lambda: content_of(stack.chat()) == counting(3) and stack.backends_up() == 1)
    assert "it fails requests for m, which is left out" in stack.logs
    sick.forget()
    wait_until(lambda: content_of(stack.chat()) and sick.calls)


def test_a_long_prompt_waits_for_the_backend_that_fits_without_blocking_short_ones(rig, background):
    small, large, gate = rig.backend(context=200), rig.backend(context=5000), threading.Event()
    large.script = lambda call: (call.wait(gate), call.count())
    stack = rig.stack(small, large, slots=1)
    wait_until(lambda: stack.get("/v1/models").json()["data"][0]["max_model_len"] == 5000)
    long_ones = [background(stack.chat, "word " * 300), background(stack.chat, "short", max_tokens=400)]
    stack.wait_for_waiting(1)
    assert content_of(stack.chat("short")) == counting(3)
    gate.set()
    assert all(reply.result().ok for reply in long_ones)
    assert (len(small.calls), len(large.calls)) == (1, 2)


def test_a_backend_behind_tls_needs_a_trusted_certificate(rig, tmp_path, monkeypatch):
    crt, key = certificate(tmp_path, "backend")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(crt, key)
    backend = rig.backend(tls=context)
    doubting = rig.stack(backend, fronts=0, ready=False)
    wait_until(lambda: "set REQUESTS_CA_BUNDLE" in doubting.logs)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(crt))
    backend.script = lambda call: (call.send("secure", "stop"), call.end())
    assert text_of(events(rig.stack(backend).chat(stream=True))) == "secure"
