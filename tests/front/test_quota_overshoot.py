"""A quota is overshot by one request at most, and an abandoned request is counted in full."""

import collections
import select
import threading

import pytest

from llm_server.queue.cluster import running_jobs
from tests.support.clients import read_until, send_raw
from tests.support.processes import RedisServer
from tests.support.waiting import wait_until

TERMS = {
    "alone": {"tokens_per_day": 1000, "limits": {"simultaneous_requests": 1}},
    "parallel": {"tokens_per_month": 3500},
    "away": {"tokens_per_day": 1000, "limits": {"simultaneous_requests": 1}},
    "modest": {"tokens_per_day": 1000},
    "rich": {"tokens_per_day": 1_000_000},
    "bounded": {"tokens_per_day": 1000, "limits": {"queued_requests": 1}},
    "portal": {"per_user": True, "each_user": {"tokens_per_day": 1000, "limits": {"queued_requests": 1}}},
    "orphan": {"tokens_per_day": 1000},
    "ann": {"group": "class"},
    "bob": {"group": "class"},
    "leaver": {},
    "coder": {"tokens_per_day": 200_000},
    "accountant": {"tokens_per_day": 200_000},
}


def key(name):
    return f"sk-{name}-0123456789abcdef"


@pytest.fixture(scope="module")
def _shared(module_rig, tmp_path_factory):
    backend, records = module_rig.backend(context=8192), RedisServer(tmp_path_factory.mktemp("records"))
    stack = module_rig.stack(
        backend,
        slots=8,
        fronts=2,
        records_url=records.url,
        keys=[{"name": name, "key": key(name), **terms} for name, terms in TERMS.items()],
        groups=[{"name": "class", "tokens_per_day": 1500}],
        scheduler={"pause": False},
    )
    stack.records = records
    yield backend, stack
    records.kill()


def flood(stack, background, *names, count=100):
    """Each request uses 1,000 tokens."""
    replies = [
        background(stack.chat, key=key(names[number % len(names)]), front=number // 2 % 2, max_tokens=993)
        for number in range(count)
    ]
    return collections.Counter(r.result().ok or r.result().json()["error"]["code"] for r in replies)


@pytest.mark.parametrize(("names", "served"), [(["alone"], 1), (["parallel"], 4), (["ann", "bob"], 2)])
def test_a_flood_over_two_fronts_overshoots_by_one_request(stack, backend, background, names, served):
    assert flood(stack, background, *names) == {True: served, "insufficient_quota": 100 - served}
    assert len(backend.calls) == served


def test_what_a_request_does_not_use_is_given_back(stack, backend, background):
    def short(call):
        call.body["max_tokens"] = 3
        call.count()

    backend.script = short
    assert flood(stack, background, "modest", count=20) == {True: 20}


@pytest.mark.parametrize("fields", [{}, {"max_tokens": 1_000_000}])
def test_far_from_its_quota_a_client_runs_requests_together(stack, backend, background, fields):
    gate = threading.Event()
    backend.script = lambda call: (call.wait(gate), call.body.update(max_tokens=3), call.count())
    replies = [background(stack.chat, key=key("rich"), **fields) for _ in range(6)]
    wait_until(lambda: len(backend.open_calls) == 6)
    gate.set()
    assert all(reply.result().ok for reply in replies)


@pytest.mark.parametrize(
    ("name", "line", "together"),
    [("coder", "    total = add(total, item.price)\n", 3), ("accountant", "0123456789", 1)],
)
def test_long_prompts_run_together_unless_their_tokens_are_dense(stack, backend, background, name, line, together):
    gate = threading.Event()
    backend.script = lambda call: (call.wait(gate), call.count())
    replies = [background(stack.chat, line * (120_000 // len(line)), key=key(name)) for _ in range(3)]
    wait_until(lambda: len(backend.open_calls) == together)
    stack.wait_for_waiting(3 - together)
    assert len(stack.get("/v1/queue", key=key(name)).json()["data"]) == 3 - together
    gate.set()
    assert all(reply.result().ok for reply in replies)


@pytest.mark.parametrize("name", ["bounded", "portal"])
def test_those_that_wait_for_their_quota_are_limited_and_may_leave(stack, backend, name):
    backend.script = lambda call: call.wait()
    body, headers = {"prompt": "x", "user": "eve"}, {"Authorization": f"Bearer {key(name)}"}
    with send_raw(stack.url, "/v1/completions", body, headers):
        wait_until(lambda: backend.calls)
        with (
            send_raw(stack.url, "/v1/completions", body, headers) as a,
            send_raw(stack.url, "/v1/completions", body, headers) as b,
        ):
            (refused,), _, _ = select.select([a, b], [], [], 30)
            assert b" 429 " in read_until(refused, b"queued_requests")
        wait_until(lambda: stack.logs.count(f"client=key:{name}") == 2, "the one that waited to end")
    assert len(backend.calls) == 1


def test_an_abandoned_request_counts_each_of_its_choices(stack, backend):
    backend.script = lambda call: call.wait()
    body, headers = {"prompt": "x", "n": 16, "max_tokens": 4}, {"Authorization": f"Bearer {key('leaver')}"}
    with send_raw(stack.url, "/v1/completions", body, headers):
        wait_until(lambda: backend.calls)
        wait_until(lambda: running_jobs(stack.queue)[0].seconds > 0.3, "each choice to have had time for four tokens")
    used = wait_until(lambda: stack.get("/v1/usage", key=key("leaver")).json()["day"]["tokens"])
    assert used == 1 + 16 * 4


def test_what_a_dead_front_set_aside_comes_free(stack, backend):
    backend.script = lambda call: call.wait() if call.text == "x" else call.count()
    front = stack.add_front()
    stack.wait_ready()
    with send_raw(front.url, "/v1/completions", {"prompt": "x"}, {"Authorization": f"Bearer {key('orphan')}"}):
        wait_until(lambda: backend.calls)
        stack.fronts.pop().kill()
    assert stack.chat(key=key("orphan")).ok


def test_it_holds_while_the_records_are_away(stack, background):
    stack.records.kill()
    assert flood(stack, background, "away") == {True: 1, "insufficient_quota": 99}
