"""The admin's routes, `/metrics` and `status`, on a cluster of two fronts."""

import json
import subprocess

import pytest
import requests

from tests.front.monitoring.figures import ADMIN_KEY, once, overview, samples
from tests.front.monitoring.promtool import promtool
from tests.support.clients import events, text_of
from tests.support.processes import LLM_SERVER
from tests.support.scripted import counting
from tests.support.waiting import wait_until

ODD_MODEL = 'a "b" \\ |system\n\x1b[31m é'
METRICS_KEY, CLIENT_KEY = "metrics-0123456789-0123456789-0123456789", "client-0123456789"
BACKEND = {"models": ("m", "counted", ODD_MODEL)}
SETTINGS = {
    "fronts": 2,
    "admin_key": ADMIN_KEY,
    "metrics_key": METRICS_KEY,
    "auth_required": False,
    "scheduler": {"pause": False},
    "default_model": "m",
    "trusted_proxies": ["127.0.0.1"],
    "keys": [{"name": "a|b é", "key": CLIENT_KEY, "priority": 5}],
}


def admin(stack, path, front=0):
    return stack.post(f"/admin/api/{path}", None, key=ADMIN_KEY, front=front)


def status(stack, *flags):
    return subprocess.run([*LLM_SERVER, "status", "--config", stack.path, *flags], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("method", "route"),
    [
        ("GET", "/admin/api/overview"),
        ("POST", "/admin/api/backends/x/drain"),
        ("POST", f"/admin/api/requests/{'0' * 24}/cancel"),
        ("GET", "/metrics"),
    ],
)
def test_only_the_right_key_opens_a_route(stack, method, route):
    def status_with(key):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return requests.request(method, stack.url + route, headers=headers, timeout=30).status_code

    assert (status_with(None), status_with(CLIENT_KEY)) == (401, 401)
    assert status_with(METRICS_KEY) == (200 if route == "/metrics" else 401)


def test_any_front_shows_who_runs_and_who_waits(stack, backend, background, release):
    streams = [stack.chat(stream=True, headers={"X-Forwarded-For": f"192.0.2.{n}"}, front=n) for n in (0, 1)]
    background(stack.chat, headers={"X-Forwarded-For": "2001:db8::1"})
    stack.wait_for_waiting(1)
    background(stack.chat, key=CLIENT_KEY, front=1)
    stack.wait_for_waiting(2)
    for front in (0, 1):
        state, metrics = overview(stack, front), samples(stack, front)
        (shown,) = state["backends"]
        assert (shown["url"], shown["state"], shown["busy"], shown["slots"]) == (backend.url, "up", 2, 2)
        assert {request["id"]: request["client"] for request in shown["requests"]} == {
            stream.headers["X-Request-Id"]: f"ip:192.0.2.{n}" for n, stream in enumerate(streams)
        }
        line = [(request["position"], request["client"]) for request in state["queue"]["requests"]]
        assert line == [(1, "key:a|b é"), (2, "ip:2001:db8::/64")]
        assert (metrics["queue_depth", "m"], metrics["queue_depth", "counted"]) == (2, 0)
        assert metrics["queue_estimated_wait_seconds", "m"] > 0
        assert [metrics[f"backend_{name}", backend.url] for name in ("up", "slots", "busy_slots")] == [1, 2, 2]
        assert (metrics["processes", "front"], metrics["processes", "daemon"]) == (2, 1)


def test_a_deep_queue_is_listed_in_part_with_every_client_in_it(stack, background, release):
    for _ in range(110):
        background(stack.chat)
    stack.wait_for_waiting(108)
    background(stack.chat, headers={"X-Forwarded-For": "192.0.2.9"})
    stack.wait_for_waiting(109)
    queue = overview(stack)["queue"]
    assert (queue["waiting"], len(queue["requests"])) == (109, 100)
    assert "ip:192.0.2.9" in [request["client"] for request in queue["requests"][:2]]


def test_cancelling_ends_one_request_on_another_front(stack, backend, background, release):
    doomed, spared = stack.chat(stream=True), stack.chat(stream=True)
    waiting = background(stack.chat)
    stack.wait_for_waiting(1)
    assert admin(stack, f"requests/{overview(stack)['queue']['requests'][0]['id']}/cancel", front=1).status_code == 202
    assert (waiting.result().status_code, waiting.result().json()["error"]["code"]) == (409, "cancelled")
    admin(stack, f"requests/{doomed.headers['X-Request-Id']}/cancel", front=1)
    assert any("The admin cancelled" in str(event) for event in events(doomed))
    wait_until(lambda: len(backend.open_calls) == 1, "the backend to be hung up on")
    release.set()
    assert text_of(events(spared)) == counting(3)


def test_a_drained_backend_finishes_its_work_and_takes_more_once_resumed(stack, backend, background, release):
    running, backend_id = stack.chat(stream=True), stack.backends()[0]["id"]
    assert admin(stack, f"backends/{backend_id}/drain").json() == {"id": backend_id, "drained": True}
    held = background(stack.chat)
    stack.wait_for_waiting(1)
    assert overview(stack, 1)["backends"][0]["state"] == "draining"
    release.set()
    assert text_of(events(running)) == counting(3)
    once(lambda: overview(stack), lambda state: state["backends"][0]["state"] == "drained")
    assert (samples(stack)["backend_drained", backend.url], len(backend.calls)) == (1, 1)
    admin(stack, f"backends/{backend_id}/resume", front=1)
    assert held.result().status_code == 200


@pytest.mark.parametrize(("path", "code"), [("backends/nope/drain", 404), ("requests/chatcmpl-1/cancel", 400)])
def test_a_wrong_id_is_explained(stack, path, code):
    response = admin(stack, path)
    assert (response.status_code, " id " in response.json()["error"]["message"]) == (code, True)


def test_counters_are_the_sum_over_all_fronts(stack, backend):
    client = {"X-Forwarded-For": "192.0.2.77"}
    backend.script = lambda call: call.count(before_token=lambda number: number == 0 and call.wait(seconds=0.11))
    for front, length in ((0, 100), (1, 200)):
        reply = stack.chat(model="counted", max_tokens=length, stream=bool(front), front=front, headers=client)
        assert str(length - 1) in reply.text
    backend.script = lambda call: call.json({"error": {"message": "no"}}, 422)
    assert stack.chat(model="counted", headers=client).status_code == 422

    for front in (0, 1):
        found = once(
            lambda at=front: samples(stack, at), lambda found: found["queue_wait_seconds_count", "counted"] == 3
        )
        assert [found["requests_total", "counted", outcome] for outcome in ("ok", "refused", "error")] == [2, 1, 0]
        assert found["failed_requests_total", "counted", "422"] == 1
        assert (found["prompt_tokens_total", "counted"], found["generated_tokens_total", "counted"]) == (14, 300)
        assert found["time_to_first_token_seconds_count", "counted"] == 1
        assert [found["request_duration_seconds_bucket", bound, "counted"] for bound in ("0.1", "+Inf")] == [0, 2]
        assert 0.22 < found["request_duration_seconds_sum", "counted"] < 60
    top = {"client": "ip:192.0.2.77", "user_id": None, "name": None, "requests": 3, "tokens": 314}
    assert top in overview(stack)["top_clients"]


def test_the_hour_s_minutes_add_up_to_the_totals(stack):
    def both():
        minutes, found = overview(stack)["minutes"], samples(stack)
        charted = round(sum(minute["tokens_per_second"] for minute in minutes) * 60)
        return charted, sum(value for (name, *_), value in found.items() if name == "generated_tokens_total"), minutes

    assert text_of(events(stack.chat(stream=True, max_tokens=600))) == counting(600)
    *_, minutes = once(both, lambda found: found[1] >= 600 and abs(found[0] - found[1]) <= 1)
    assert [minute["start"] - minutes[0]["start"] for minute in minutes] == list(range(0, 3600, 60))
    timings = [minute[name] for minute in minutes for name in ("wait", "first_token") if minute[name]]
    assert len(timings) >= 2 and all(0 <= timing["mean"] <= timing["longest"] < 60 for timing in timings)


def test_clients_cannot_add_labels(stack):
    before = samples(stack)["requests_total", "", "refused"]
    for number in range(10):
        assert stack.chat(model=f"made-up-{number}", key=CLIENT_KEY).status_code == 404
    stack.chat(model=ODD_MODEL)
    found = once(
        lambda: samples(stack),
        lambda found: (
            found["requests_total", "", "refused"] >= before + 10 and found["requests_total", ODD_MODEL, "ok"]
        ),
    )
    assert {labels[0] for name, *labels in found if name == "requests_total"} == {"", *BACKEND["models"]}
    assert "a|b" not in str(found)


@pytest.mark.large
@pytest.mark.timeout(600)
def test_promtool_accepts_the_metrics(stack):
    stack.chat(model="made-up")
    text_of(events(stack.chat(model=ODD_MODEL, stream=True)))
    once(lambda: samples(stack), lambda found: found["time_to_first_token_seconds_count", ODD_MODEL])
    command = [promtool(), "check", "metrics"]
    result = subprocess.run(command, input=stack.get("/metrics", key=METRICS_KEY).content, capture_output=True)
    assert (result.returncode, result.stdout.strip(), result.stderr.strip()) == (0, b"", b"")


def test_a_config_that_is_not_in_force_is_reported_until_it_is_mended(stack):
    stack.save(limitz={})
    try:
        state = once(lambda: overview(stack), lambda state: state["config_problems"])
        assert "did you mean limits?" in state["config_problems"][0]
        assert samples(stack)["config_in_force",] == 0
    finally:
        del stack.settings["limitz"]
        stack.save()
    once(lambda: samples(stack), lambda found: found["config_in_force",] == 1)


def test_status_prints_the_cluster_and_no_control_characters(stack, backend, release):
    with stack.chat(stream=True):
        text, as_json = status(stack), status(stack, "--json")
    assert (text.returncode, as_json.returncode) == (0, 0)
    assert "2 fronts, 1 daemon" in text.stdout and "1 running, 0 waiting" in text.stdout
    assert next(line for line in text.stdout.splitlines() if backend.url in line).split()[1:3] == ["up", "1/2"]
    assert r"\n\x1b[31m" in text.stdout and "\x1b" not in text.stdout + as_json.stdout
    assert json.loads(as_json.stdout).keys() == overview(stack).keys()
