"""Batches beside models that load on demand, hosted APIs and fallbacks."""

import threading

from tests.support.batches import chat_line, ended, start, wait_for
from tests.support.on_demand import Journal
from tests.support.waiting import free_port, wait_until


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


def test_a_model_that_fails_or_hangs_as_it_loads_keeps_neither_other_lines_nor_people_waiting(rig, tmp_path):
    journal = Journal(tmp_path)
    entries = [journal.entry("broken", start="false"), journal.entry("same")]
    entries += [journal.entry("hangs", "--load", 600, devices=["gpu1"]), journal.entry("live", devices=["gpu1"])]
    stack = rig.stack(*entries, journal.entry("apart", devices=["gpu2"]), scheduler={"swap_wait": 0})
    client, models = stack.openai(), ["broken", "hangs", *["same", "apart"] * 5]
    batch = start(client, [chat_line(number, "hi", model=model) for number, model in enumerate(models)])
    wait_for(client, batch, lambda latest: latest.request_counts.completed == 10)
    journal.wait_for("hangs start")
    assert stack.chat(model="live").ok
    assert journal.times("hangs exit")[0] < journal.times("live start")[0]


def test_a_batch_waits_for_a_model_whose_machine_is_away(rig):
    away = rig.backend(("far",), started=False)
    away.port = free_port()
    stack = rig.stack(
        rig.backend(), {"backend_url": f"http://127.0.0.1:{away.port}"}, ready=False, timeouts={"outage": 0}
    )
    client = stack.wait_ready(1).openai()
    batch = start(client, [chat_line(1, model="far")])
    held = wait_for(client, batch, lambda latest: getattr(latest, "hold_reason", None) or latest.errors)
    assert held.status == "in_progress"
    away.start()
    assert ended(client, batch).request_counts.completed == 1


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
