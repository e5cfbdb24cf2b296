"""Hosted APIs that take what would wait too long at home."""

import threading
import time

import pytest

from tests.records.helpers import ADMIN_KEY, admin, new_key
from tests.support.clients import content_of, events, text_of
from tests.support.scripted import counting
from tests.support.waiting import wait_until

SETTINGS = {
    "admin_key": ADMIN_KEY,
    "auth_required": False,
    "scheduler": {"pause": False},
    "groups": [{"name": "clinic", "overflow": False}],
    "keys": [
        {"name": "private", "key": "private", "overflow": False},
        {"name": "nurse", "key": "nurse", "group": "clinic"},
    ],
}


@pytest.fixture
def site(rig):
    def start(overflow_after, **more):
        local, hosted = rig.backend(), rig.backend(models=("org/m",), owner="somebody")
        entry = {"backend_url": hosted.url, "name": "cloud", "models": {"m": "org/m"}, "overflow_after": overflow_after}
        return rig.stack(local, entry, slots=1, **SETTINGS, **more), local, hosted

    return start


def hold_the_slot(stack, local, background):
    may_finish = threading.Event()
    local.script = lambda call: call.count(before_token=lambda _: call.wait(may_finish))
    background(stack.chat)
    wait_until(lambda: local.open_calls)
    return may_finish


def test_no_prompt_is_sent_away_to_be_counted(rig):
    local, hosted, counted = rig.backend(), rig.backend(), []
    hosted.routes["/tokenize"] = lambda call: (counted.append(call.body), call.json({"tokens": [1, 2]}))
    stack = rig.stack(local, {"backend_url": hosted.url, "overflow_after": 20}, **SETTINGS)
    local.stop()
    assert content_of(stack.chat()) == counting(3)  # so the front knows that only the hosted API is up
    assert stack.post("/tokenize", {"prompt": "secret"}).json()["estimated"]
    assert "secret" not in str(counted)


def test_only_a_long_wait_goes_there_and_only_for_keys_that_allow_it(site, background):
    stack, local, hosted = site(1)
    assert all(stack.chat().ok for _ in range(10))
    assert hosted.calls == []

    managed = new_key(stack, "managed", overflow=False)
    may_finish = hold_the_slot(stack, local, background)
    kept_home = [background(stack.chat, "secret", key=key) for key in ("private", "nurse", managed)]
    stack.wait_for_waiting(3)
    response = stack.chat(stream=True)
    assert text_of(events(response)) == counting(3)
    assert int(response.headers["X-Queue-Wait-Ms"]) >= 500
    assert content_of(stack.chat()) == counting(3)
    may_finish.set()
    assert [content_of(finished.result()) for finished in kept_home] == [counting(3)] * 3
    assert [call.text for call in hosted.calls] == ["hi", "hi"]

    def by_backend():
        return {row["backend"]: row["requests"] for row in admin(stack, "GET", "usage", by="backend").json()["usage"]}

    wait_until(lambda: by_backend() == {"cloud": 2, local.url: 14}, "usage by backend")


def test_an_expected_wait_counts_before_it_has_been_waited(site, background):
    stack, local, hosted = site(60)
    may_finish = hold_the_slot(stack, local, background)
    asked = [background(stack.chat) for _ in range(15)]  # with nothing to go by, a request is taken to last 5 s
    wait_until(lambda: len(hosted.calls) >= 3, "the end of the line to overflow")
    assert stack.waiting() >= 5
    may_finish.set()
    assert all(finished.result().ok for finished in asked)


def test_it_serves_at_once_while_nothing_else_is_up_and_is_seldom_checked(site):
    stack, local, hosted = site(600, timeouts={"outage": 2})
    checks = len(hosted.gets)
    wait_until(lambda: sum(call.path == "/v1/models" for call in local.gets) >= 6, "several checks at home")
    assert len(hosted.gets) == checks
    local.stop()
    assert content_of(stack.chat()) == counting(3)
    assert stack.chat(key="private").json()["error"]["code"] == "no_backend"
    assert len(hosted.calls) == 1


def test_a_prompt_that_must_stay_home_does_not_wait_for_a_model_that_is_only_hosted(rig):
    hosted = rig.backend(owner="somebody")
    entry = {"backend_url": hosted.url, "overflow_after": 1}
    stack = rig.stack(entry, timeouts={"outage": 1, "queue": 20}, **SETTINGS)
    assert stack.chat(key="private").json()["error"]["code"] == "no_backend"
    assert hosted.calls == []


def test_a_prompt_that_must_stay_home_falls_back_from_a_model_that_is_only_hosted(rig):
    local, hosted = rig.backend(models=("small",)), rig.backend(owner="somebody")
    entry = {"backend_url": hosted.url, "overflow_after": 1}
    stack = rig.stack(local, entry, fallbacks={"m": ["small"]}, timeouts={"queue": 20}, **SETTINGS)
    assert stack.chat(model="m", key="private").json().get("model") == "small"
    assert hosted.calls == []


def test_its_retry_after_is_honoured(rig):
    hosted, times = rig.backend(owner="somebody"), []

    def refuse_once(call):
        times.append(time.monotonic())
        if len(times) > 1:
            return call.count()
        call.is_open = False
        return call.socket.sendall(b"HTTP/1.1 429 Slow down\r\nRetry-After: 2\r\nContent-Length: 2\r\n\r\n{}")

    hosted.script = refuse_once
    stack = rig.stack({"backend_url": hosted.url, "overflow_after": 0})
    assert content_of(stack.chat()) == counting(3)
    assert times[1] - times[0] >= 2


def test_a_hang_up_and_a_silence_end_the_call(rig):
    hosted = rig.backend(owner="somebody")
    hosted.script = lambda call: (call.send("a"), call.send("b"), call.wait())
    stack = rig.stack({"backend_url": hosted.url, "overflow_after": 0}, timeouts={"between_tokens": 3}, failover=False)
    with stack.chat(stream=True) as response:
        next(events(response))
    wait_until(lambda: not hosted.open_calls, "the call to end", 2.5)
    assert "timeouts.between_tokens" in list(events(stack.chat(stream=True)))[-1]["error"]["message"]
    stack.wait_idle()


def test_the_proxy_variables_apply_to_a_hosted_api_that_is_not_local(rig, monkeypatch):
    proxy, nearby = rig.backend(models=("far",), owner="somebody"), rig.backend(models=("near",))
    proxy.routes["http://api.example.test/v1/models"] = proxy.routes["/v1/models"]
    for name in ("http_proxy", "HTTP_PROXY", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    entries = [
        {"backend_url": url, "overflow_after": 0, "mode": "openai"} for url in ("http://api.example.test", nearby.url)
    ]
    stack = rig.stack(*entries, ready=False)
    monkeypatch.delenv("HTTP_PROXY")  # the test's own requests go direct
    stack.wait_ready()
    assert [content_of(stack.chat(model=model)) for model in ("far", "near")] == [counting(3)] * 2
    assert [call.path for call in proxy.calls] == ["http://api.example.test/v1/chat/completions"]


def test_it_is_soon_back_after_a_connection_has_failed(rig):
    hosted = rig.backend(owner="somebody")
    stack = rig.stack({"backend_url": hosted.url, "hosted": True}, timeouts={"outage": 0.5})
    hosted.stop()
    assert not stack.chat().ok
    assert stack.backends_up() == 0
    hosted.start()
    wait_until(stack.backends_up, "a check well before the minute is over", 20)


def test_a_new_key_ends_the_rest_of_a_spent_account(rig):
    hosted = rig.backend(owner="somebody")
    hosted.script = lambda call: (
        call.json({"error": {"message": "Pay."}}, 402) if "spent" in call.headers["Authorization"] else call.count()
    )
    entry = {"backend_url": hosted.url, "hosted": True}
    stack = rig.stack(entry | {"api_key": "the-spent-key"})
    assert not stack.chat().ok
    wait_until(lambda: stack.backends()[0]["suspended"])
    stack.save(cluster=[entry | {"api_key": "the-paid-key"}])
    wait_until(lambda: not stack.backends()[0]["suspended"], "its rest to end", 10)
    assert content_of(stack.chat()) == counting(3)
