"""What a front or a leader that takes over must know of the work that it finds."""

import threading

from tests.records.helpers import ADMIN_KEY, admin, new_key
from tests.support.scripted import counting
from tests.support.waiting import wait_until


def test_a_background_response_waits_for_an_engine_that_it_may_use_and_outlasts_its_quota(rig):
    own, hosted, gate = rig.backend(models=("m", "big")), rig.backend(), threading.Event()
    cluster = {"backend_url": own.url, "models": ["m", "big"]}, {"backend_url": hosted.url, "overflow_after": 60}
    settings = {"fallbacks": {"big": ["gone"]}, "timeouts": {"outage": 1, "drain": 0.1}}
    stack = rig.stack(*cluster, admin_key=ADMIN_KEY, **settings)
    cases = {
        "private": ("m", {"overflow": False}),
        "with-a-fallback": ("big", {}),
        "over-quota": ("m", {"tokens_per_day": 10**6}),
    }
    keys = {name: new_key(stack, name, **terms) for name, (_, terms) in cases.items()}
    assert stack.chat(key=keys["over-quota"], model="m").ok
    own.script = lambda call: (call.wait(gate), call.count())
    begun = {
        name: stack.openai(keys[name]).responses.create(model=model, input="hi", background=True, max_output_tokens=5)
        for name, (model, _) in cases.items()
    }

    def latest(name):
        return stack.openai(keys[name]).responses.retrieve(begun[name].id)

    wait_until(lambda: all(latest(name).status == "in_progress" for name in cases), "all to have begun")
    assert admin(stack, "PATCH", "keys/over-quota", {"tokens_per_day": 1}).ok
    assert stack.fronts[0].terminate() == 0
    own.stop()
    gate.set()
    wait_until(lambda: stack.backends_up() == 1, "the engine to be down")
    stack.fronts[0].start()
    stack.wait_ready(backends=1)
    wait_until(lambda: latest("over-quota").status != "in_progress", "the one that may overflow to end")
    assert stack.chat(key=keys["private"], model="m").status_code == 503  # so the outage has run out
    own.start()
    wait_until(lambda: all(latest(name).status != "in_progress" for name in cases), "the others to end")
    assert {name: latest(name).error or latest(name).output_text for name in cases} == dict.fromkeys(cases, counting(5))

    def outcomes():
        found = [each["outcome"] for each in admin(stack, "GET", "requests", key="with-a-fallback").json()["requests"]]
        return "ok" in found and found

    assert wait_until(outcomes, "its entry in the history") == ["ok"]


def test_a_cached_conversation_is_credited_under_a_new_leader(rig):
    """Its engine reports no cached tokens, which is vLLM's default."""
    stack = rig.stack({"backend_url": rig.backend().url, "cache_tokens": 10_000}, admin_key=ADMIN_KEY)

    def cached_in_a_turn():
        wanted = stack.chat("A long history. " * 1000).headers["X-Request-Id"]
        (entry,) = wait_until(lambda: admin(stack, "GET", "requests", id=wanted).json()["requests"], "its entry")
        return entry["cached_tokens"]

    assert cached_in_a_turn() == 0
    stack.add_daemon()
    assert stack.daemons[0].terminate() == 0
    stack.wait_ready()
    assert cached_in_a_turn() == 7
