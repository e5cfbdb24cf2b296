"""Batches beside models that load on demand, hosted APIs and fallbacks."""

import threading

from tests.support.batches import chat_line, ended, start, wait_for
from tests.support.on_demand import Journal
from tests.support.waiting import wait_until


def test_each_model_is_loaded_once_while_another_engine_works_beside_them(rig, tmp_path):
    journal, steady, go_on = Journal(tmp_path), rig.backend(), threading.Event()
    steady.script = lambda call: (call.wait(go_on), call.count())
    entries = [journal.entry(name, idle_stop=None) for name in "ab"]
    client = rig.stack(steady, *entries, slots=2, scheduler={"swap_wait": 0}).openai()
    batch = start(client, [chat_line(number, "hi", model="mab"[number % 3]) for number in range(60)])
    wait_for(client, batch, lambda latest: latest.request_counts.completed == 40)
    assert journal.events("start") == ["a start", "b start"]
    go_on.set()
    assert ended(client, batch).request_counts.completed == 60


def test_a_batch_waits_for_its_own_engine_and_not_for_a_hosted_api_or_a_fallback(rig):
    own, hosted, small = rig.backend(("m", "large")), rig.backend(), rig.backend(("small",))
    overflow = {"backend_url": hosted.url, "overflow_after": 0, "models": ["m"], "concurrent_gens": 4}
    stack = rig.stack(own, small, overflow, slots=1, fallbacks={"large": ["small"]}, timeouts={"outage": 3})
    client, own.script = stack.openai(), lambda call: call.wait()
    batch = start(client, [chat_line(number, model=("m", "large")[number % 2]) for number in range(8)])
    wait_until(lambda: own.calls)
    own.stop()
    wait_for(client, batch, lambda latest: "no working backend" in getattr(latest, "hold_reason", ""))
    assert stack.chat("live", model="m").ok
    assert stack.chat("live", model="large").json()["model"] == "small"
    own.forget()
    own.start()
    assert ended(client, batch).request_counts.completed == 8
    assert [call.text for call in hosted.calls + small.calls] == ["live", "live"]
