"""Who goes next. One slot and a gate make the order of service exact."""

import hashlib
import threading

import pytest

from tests.support.clients import read_until, send_raw
from tests.support.waiting import wait_until

BACKEND = {"models": ("m", "other")}
SETTINGS = {
    "slots": 1,
    "auth_required": False,
    "scheduler": {"pause": False},
    "queue": {"max_requests": 40},
    "timeouts": {"keep_alive": 0.3},
    "groups": [{"name": "class"}],
    "keys": [
        *({"name": name, "key": name, "group": "class"} for name in ("x", "y")),
        {"name": "tight", "key": "tight", "per_user": True, "limits": {"queued_requests": 3}},
        *({"name": name, "key": name} for name in ("a", "b", "c", "gatekeeper")),
        {"name": "vip", "key": "vip", "priority": 5},
        {"name": "heavy", "key": "heavy", "weight": 3},
        {"name": "webui", "key": "webui", "per_user": True},
    ],
}


class Line:
    """Holds the slot while requests join the queue one by one, then lets them all run."""

    def __init__(self, stack, backend, background, reply=lambda call: call.count()):
        self.stack, self.backend, self.background = stack, backend, background
        self.gate, self.replies = threading.Event(), []
        backend.calls.clear()
        backend.script = lambda call: (call.wait(self.gate), reply(call))
        self.holder = background(stack.chat, "gate", key="gatekeeper")
        wait_until(lambda: backend.calls)

    def join(self, key, label=None, times=1, **fields):
        for _ in range(times):
            before = self.stack.waiting()
            self.replies.append(self.background(self.stack.chat, label or key, key=key, **fields))
            self.stack.wait_for_waiting(before + 1)

    def order(self):
        self.gate.set()
        for reply in (self.holder, *self.replies):
            assert reply.result().content
        return [call.text for call in self.backend.calls[1:]]


@pytest.fixture
def line(stack, backend, background):
    return Line(stack, backend, background)


def test_priority_is_strict_and_a_header_only_lowers_it(line):
    line.join("a", "lowered", headers={"X-Priority": "-1"})
    line.join("b", "raised", headers={"X-Priority": "99"})
    line.join("vip", times=3, max_tokens=200)
    line.join("unknown-key", "anonymous")
    assert line.order() == ["vip", "vip", "vip", "raised", "anonymous", "lowered"]


def test_a_newcomer_does_not_wait_behind_a_flood(line):
    line.join("a", times=10)
    line.join("b")
    assert line.order().index("b") == 1


def test_a_clients_own_requests_keep_their_order(line):
    for number in range(12):
        line.join("a", str(number))
    assert line.order() == [str(number) for number in range(12)]


@pytest.mark.parametrize("stream", [False, True])
def test_shares_go_by_tokens_not_requests(line, stream):
    line.join("a", times=4, max_tokens=100, stream=stream)
    line.join("b", times=14, max_tokens=20, stream=stream)
    # They cost 207 and 47.
    assert "".join(line.order()).startswith("abbbbbabbbba")


def test_weights_divide_the_cost(line):
    line.join("heavy", times=14)
    line.join("a", times=6)
    assert line.order()[:16].count("heavy") == 12


def test_cached_prompt_tokens_cost_a_tenth(stack, backend, background):
    def reply(call):
        cached = 1000 if call.text == "a" else 0
        usage = {"prompt_tokens": 1000, "completion_tokens": 0, "prompt_tokens_details": {"cached_tokens": cached}}
        call.json({"choices": [], "usage": usage})

    line = Line(stack, backend, background, reply)
    line.join("b", times=2)
    line.join("a", times=12)
    assert "".join(line.order()) == "b" + "a" * 10 + "baa"


def test_idle_time_banks_no_credit_and_old_debt_is_forgotten(stack, backend, background):
    first = Line(stack, backend, background)
    first.join("a", times=2, max_tokens=5000)
    first.order()
    second = Line(stack, backend, background)
    second.join("a", times=3)
    second.join("b", times=3)
    assert "".join(second.order()) == "ababab"

    pause = threading.Event()
    third = Line(stack, backend, background, lambda call: (len(backend.calls) < 6 or call.wait(pause), call.count()))
    third.join("a", times=9)
    third.gate.set()
    wait_until(lambda: len(backend.calls) == 6)
    third.join("c", times=4)
    pause.set()
    assert "".join(third.order()) == "aaaaa" + "cacacaca"


def test_a_newcomer_for_another_model_of_the_backend_has_no_credit(stack, backend, background):
    pause = threading.Event()
    line = Line(stack, backend, background, lambda call: (len(backend.calls) < 9 or call.wait(pause), call.count()))
    line.join("a", times=11)
    line.gate.set()
    wait_until(lambda: len(backend.calls) == 9)
    line.join("b", times=5, model="other")
    pause.set()
    assert "".join(line.order()) == "a" * 8 + "bababab" + "b"


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_is_no_way_to_get_tokens_free(stack, backend, background, stream):
    generated = threading.Event()

    def reply(call):
        if call.text != "thief":
            return call.count()
        for _ in range(200 * stream):
            call.send("x")
        call.send("last") if stream else call.wait(seconds=1)
        generated.set()
        return call.wait()

    line = Line(stack, backend, background, reply)
    body = {"messages": [{"role": "user", "content": "thief"}], "stream": stream}
    with send_raw(stack.url, "/v1/chat/completions", body, {"X-API-Key": "a"}) as connection:
        stack.wait_for_waiting(1)
        line.join("a")
        line.join("b", times=3)
        line.gate.set()
        assert generated.wait(20)
        if stream:
            read_until(connection, b"last")
    assert line.order() == ["thief", "b", "b", "b", "a"]


def test_a_front_ends_users_take_turns_within_its_one_share(line):
    line.join("webui", "1", times=4, headers={"X-OpenWebUI-User-Id": "first"}, user="ignored")
    line.join("webui", "2", times=2, user="second")
    line.join("a", times=4, user="no per_user, no effect")
    assert "".join(line.order()) == "1a2a1a2a11"


def test_a_groups_keys_take_turns_within_its_one_share(line):
    line.join("x", times=4)
    line.join("y", times=2)
    line.join("a", times=4)
    assert "".join(line.order()) == "xayaxayaxx"


def test_at_a_keys_waiting_limit_the_user_with_most_waiting_loses_a_request(line, stack, background):
    for label in ("1", "2", "newest"):
        line.join("tight", label, user="greedy")
    newcomer = background(stack.chat, "modest", key="tight", user="modest")
    shed = line.replies[2].result()
    assert (shed.status_code, "(queued_requests)" in shed.text) == (429, True)
    assert stack.chat("refused", key="tight", user="greedy").status_code == 429
    assert line.order() == ["1", "modest", "2"]
    assert newcomer.result().ok


def test_a_retry_goes_first_within_its_priority_and_no_further(stack, backend, background):
    failed = threading.Event()

    def reply(call):
        if call.text == "gate":
            failed.set()
            return call.json({"error": {"message": "busy"}}, 429)
        return call.wait(may_go_on), call.count()

    may_go_on = threading.Event()
    line = Line(stack, backend, background, lambda call: call.count() if may_go_on.is_set() else reply(call))
    line.join("a")
    line.join("vip", times=2)
    line.gate.set()
    assert failed.wait(20)
    wait_until(lambda: len(backend.calls) == 2 and stack.waiting() == 3)
    may_go_on.set()
    assert line.order() == ["vip", "vip", "gate", "a"]


def test_a_full_queue_sheds_the_newest_request_of_the_longest_waiting_list(line, stack, background):
    line.join("vip", times=21)
    line.join("a", times=17)
    line.join("a", "newest")
    line.join("b")
    newcomer = background(stack.chat, "c", key="c")
    shed = line.replies[38].result()
    assert (shed.status_code, "queue.max_requests" in shed.text, "Retry-After" in shed.headers) == (429, True, True)
    assert stack.chat("refused", key="a").status_code == 429
    assert {"newest", "refused"}.isdisjoint(line.order())
    assert newcomer.result().ok


def test_a_waiting_client_sees_its_place(line, stack):
    line.join("vip", times=2)
    line.join("a", times=5)
    with send_raw(stack.url, "/v1/completions", {"prompt": "x", "stream": True}, {"X-API-Key": "b"}) as connection:
        assert b": queue position=4 estimated_wait=" in read_until(connection, b"estimated_wait=")
        (own,) = stack.get("/v1/queue", key="b").json()["data"]
        assert (own["position"], own["model"], own["estimated_wait"] >= 0) == (4, "m", True)
        assert [job["position"] for job in stack.get("/v1/queue", key="a").json()["data"]] == [3, 5, 6, 7, 8]
        assert stack.get("/v1/queue").json()["data"] == []
    line.order()


@pytest.mark.parametrize("pause", [True, False])
def test_reserved_slots_are_for_the_idle_and_the_important(rig, background, pause):
    backend, gate = rig.backend(), threading.Event()
    backend.script = lambda call: (call.text != "long" or call.wait(gate), call.count())
    keys = [{"name": "a", "key": "a"}, {"name": "b", "key": "b"}, {"name": "vip", "key": "vip", "priority": 1}]
    cluster = {"backend_url": backend.url, "concurrent_gens": 3, "reserved_slots": 1}
    stack = rig.stack(cluster, keys=keys, scheduler={"pause": pause})
    flood = [background(stack.chat, "long", key="vip")]
    wait_until(lambda: backend.calls)
    flood += [background(stack.chat, "long", key="a") for _ in range(3)]
    stack.wait_for_waiting(2)
    assert stack.chat(key="b").ok
    assert stack.chat(key="vip").ok
    assert stack.waiting() == 2
    gate.set()
    assert all(reply.result().ok for reply in flood)


def test_each_user_of_a_key_may_have_a_reserved_slot(rig, background):
    backend, gate = rig.backend(), threading.Event()
    backend.script = lambda call: (call.wait(gate), call.count())
    keys = [{"name": "webui", "key": "webui", "per_user": True}]
    cluster = {"backend_url": backend.url, "concurrent_gens": 4, "reserved_slots": 3}
    stack = rig.stack(cluster, keys=keys, scheduler={"pause": False})
    replies = [background(stack.chat, user, key="webui", user=user) for user in "ppqqrrss"]
    wait_until(lambda: len(backend.calls) == 4)
    stack.wait_for_waiting(4)
    assert sorted(call.text for call in backend.calls) == list("pqrs")
    gate.set()
    assert all(reply.result().ok for reply in replies)


def test_a_waiting_client_is_told_when_its_model_is_down(stack, backend):
    backend.stop()
    try:
        wait_until(lambda: not stack.backends_up())
        with send_raw(stack.url, "/v1/completions", {"prompt": "x", "stream": True}, {"X-API-Key": "b"}) as connection:
            read_until(connection, b": queue state=down")
            (own,) = stack.get("/v1/queue", key="b").json()["data"]
            assert (own["state"], own["position"], own["estimated_wait"]) == ("down", None, None)
    finally:
        backend.start()


def test_keys_models_and_limits(rig):
    keys = [
        {"name": "hashed", "key_sha256": hashlib.sha256(b"secret").hexdigest(), "models": ["pub*"]},
        {"name": "slow", "key": "SYSTEM__slow", "limits": {"requests_per_minute": 1}},
        {"name": "a|b {c}", "key": "monitor", "system": True},
    ]
    backend = rig.backend(models=["public", "private"])
    stack = rig.stack(backend, keys=keys, limits={"requests_per_minute": 3})
    with send_raw(stack.url, "/v1/completions", {}, {"Content-Length": 10**6}) as unsent_body:
        assert b" 401 " in read_until(unsent_body, b"invalid_api_key")
    assert [stack.chat(key=key).status_code for key in (None, "wrong", "secret")] == [401, 401, 200]
    assert stack.chat(model="private", headers={"X-API-Key": "secret"}).status_code == 403
    assert [entry["id"] for entry in stack.get("/v1/models", key="secret").json()["data"]] == ["public"]
    assert [stack.chat(key="SYSTEM__slow").status_code for _ in range(2)] == [200, 429]
    assert all(stack.chat(key="monitor").ok for _ in range(5))

    stack.save(auth_required=False, anonymous_models=["public"])
    wait_until(lambda: stack.chat(key="wrong", model="public").ok)
    assert stack.chat(model="private").status_code == 403
