"""Editing the YAML while the proxy runs."""

import signal
import threading

import pytest
import yaml

from tests.support.clients import events, text_of
from tests.support.request_log import logged
from tests.support.scripted import counting
from tests.support.waiting import wait_until


def test_the_cluster_changes_under_load_with_no_failed_request(rig, background):
    first, second, done = rig.backend(), rig.backend(), threading.Event()
    first.script = second.script = lambda call: call.count(pace=0.01)
    stack = rig.stack(first, slots=2, failover=False, limits={"requests_per_minute": None})

    def client():
        while not done.is_set():
            chunks = list(events(stack.chat(stream=True, max_tokens=15)))
            assert (text_of(chunks), chunks[-1]) == (counting(15), "[DONE]")
            replies.append(chunks)

    replies = []
    clients = [background(client) for _ in range(8)]
    try:
        entries = [{"backend_url": backend.url, "concurrent_gens": 2} for backend in (first, second)]
        stack.save(cluster=entries)
        wait_until(lambda: second.most_open == 2, "the added backend to take work")
        stack.save(cluster=[entries[0], entries[1] | {"concurrent_gens": 5}])
        wait_until(lambda: second.most_open == 5, "the new slots to be used")

        stack.path.write_text("cluster:\n\t- broken")
        wait_until(lambda: stack.logs.count("The last good settings stay in force") == 2)
        assert "line 2" in stack.logs
        for process in (*stack.fronts, *stack.daemons):
            process.popen.send_signal(signal.SIGHUP)
        served = len(first.calls)
        wait_until(lambda: len(first.calls) > served + 2, "work to go on")

        stack.save(cluster=[entries[1] | {"concurrent_gens": 1}])
        wait_until(lambda: [(backend["slots"], backend["busy"]) for backend in stack.backends()] == [(1, 1)])
    finally:
        done.set()
    for finished in clients:
        finished.result()
    assert (first.most_open, first.open_calls, second.most_open) == (2, [], 5)
    assert len(first.calls) + len(second.calls) == len(replies)
    assert "attempts=2" not in stack.logs
    stack.wait_idle()


def test_a_request_on_its_way_to_a_removed_backend_only_waits_on(rig, background):
    removed, kept, gate = rig.backend(), rig.backend(), threading.Event()
    stack = rig.stack(kept, slots=1, timeouts={"lease": 120})
    kept.script = lambda call: gate.wait() and call.count()
    busy = background(stack.chat)
    wait_until(lambda: kept.open_calls, "one backend to be full")
    only_kept = stack.settings["cluster"]
    stack.save(cluster=[*only_kept, {"backend_url": removed.url, "concurrent_gens": 1}])
    stack.wait_ready()

    stack.redis.client.client_pause(30_000, all=False)  # Redis then meets the request first, and the removal next
    late = background(stack.chat)
    stack.save(cluster=only_kept)
    wait_until(lambda: stack.daemons[0].log.count("Reloaded") == 2)
    stack.redis.client.client_unpause()
    wait_until(lambda: len(stack.backends()) == 1, "the backend to be gone")
    gate.set()
    assert busy.result().ok
    assert logged(stack, late.result().headers["x-request-id"])["attempts"] == "1"


@pytest.mark.parametrize("how", ["in place", "symlink"])
def test_any_way_of_saving_is_noticed(stack, how):
    text = yaml.safe_dump(stack.settings | {"aliases": {how: "m"}})
    if how == "in place":
        stack.path.write_text(text)
    else:
        (target := stack.folder / "target.yml").write_text(text)
        (link := stack.folder / "link.yml").symlink_to(target)
        link.replace(stack.path)
    wait_until(lambda: stack.chat(model=how).ok)


def test_a_setting_that_needs_a_restart_says_so(stack):
    stack.save(web_processes=2, aliases={"applied": "m"})
    wait_until(lambda: stack.chat(model="applied").ok)
    assert "Restart to apply: web_processes" in stack.logs


def test_an_emptied_file_leaves_the_keys_in_force(stack):
    stack.save(keys=[{"name": "a", "key": "a"}], aliases={"keyed": "m"})
    wait_until(lambda: stack.chat(key="a", model="keyed").ok)
    stack.path.write_text("")
    wait_until(lambda: "is empty" in stack.fronts[0].log)
    assert (stack.chat().status_code, stack.chat(key="a").status_code) == (401, 200)


def test_an_odd_mistake_does_not_stop_later_reloads(rig):
    stack = rig.stack(rig.backend())
    stack.path.write_text('admin_key: "\\UFFFFFFFF"')
    wait_until(lambda: stack.logs.count("The last good settings stay in force") == 2)
    stack.save(aliases={"applied": "m"})
    wait_until(lambda: stack.chat(model="applied").ok, "the next change to apply")


def test_a_request_that_is_shed_under_a_newer_limit_is_told_of_that_limit(rig, background):
    def keys(most):
        return [{"name": "portal", "key": "portal-key", "per_user": True, "limits": {"queued_requests": most}}]

    gate, backend = threading.Event(), rig.backend()
    backend.script = lambda call: (call.wait(gate), call.count())
    stack = rig.stack(backend, slots=1, keys=keys(None), scheduler={"pause": False})
    replies = [background(stack.chat, key="portal-key", user="hog") for _ in range(4)]
    stack.wait_for_waiting(3)
    stack.save(keys=[*keys(3), {"name": "new", "key": "new-key"}])
    wait_until(lambda: stack.get("/v1/models", key="new-key").ok, "the reload")
    background(stack.chat, key="portal-key", user="other")
    shed = wait_until(lambda: [each.result() for each in replies if each.done()], "a refusal")[0]
    gate.set()
    assert shed.status_code == 429
    assert "3 requests waiting (queued_requests)" in shed.text


def test_a_reload_changes_the_limits_of_callers_who_have_been_seen(rig):
    ann = {"name": "ann", "key": "anns-key"}
    stack = rig.stack(rig.backend(), auth_required=False, keys=[ann])

    def rates():
        return [stack.chat(key=key).headers.get("x-ratelimit-limit-requests") for key in ("anns-key", None)]

    before = rates()
    stack.save(keys=[ann | {"limits": {"requests_per_minute": 7001}}], limits={"requests_per_minute": 7002})
    wait_until(lambda: rates() == ["7001", "7002"], f"the rates to change from {before}")
