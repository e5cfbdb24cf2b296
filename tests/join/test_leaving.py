"""Workers, fronts and networks come and go, and replies stay whole."""

import signal
import sys
import threading
from urllib.parse import urlsplit

import psutil
import pytest

from bench.link import Link
from tests.support import batches
from tests.support.clients import content_of, events, text_of
from tests.support.joining import JOIN_TOKENS, TOKEN, state_of
from tests.support.processes import is_alive
from tests.support.scripted import counting
from tests.support.waiting import free_port, wait_until

SETTINGS = {"timeouts": {"outage": 30, "lease": 10}}


def stalling(rig, event=None, **options):
    """An engine that writes five tokens, and then waits for the event or a hang-up."""
    engine = rig.backend(**options)

    def script(call):
        call.count(before_token=lambda number: number == call.counted_so_far + 5 and call.wait(event))

    engine.script = script
    return engine


def begun(stack, **fields):
    """A stream of 30 tokens, of which some have arrived. Returns the function that gives all of its text."""
    chunks, heard = events(stack.chat(stream=True, max_tokens=30, **{"model": "m", **fields})), []
    while len(text_of(heard).split()) < 5:
        heard.append(next(chunks))
    return lambda: text_of([*heard, *chunks])


def test_a_reply_outlives_three_killed_workers(site, rig, join):
    engines = [stalling(rig) for _ in range(3)]
    worker = join(site, engines[0], "first")
    whole_text = begun(site)
    for number, engine in enumerate(engines[1:]):
        worker.kill()
        worker = join(site, engine, f"next-{number}")
        wait_until(lambda engine=engine: engine.open_calls and engine.open_calls[0].has_been_read)
    worker.kill()
    join(site, rig.backend(), "last")
    assert whole_text() == counting(30)
    assert not any(engine.open_calls for engine in engines)
    site.wait_idle()


def test_sigterm_lets_a_reply_finish_and_takes_no_new_one(site, rig, join):
    go_on = threading.Event()
    leaving, other = stalling(rig, go_on), rig.backend()
    worker = join(site, leaving, "leaving", "--drain", "60")
    whole_text = begun(site)
    worker.popen.terminate()
    wait_until(lambda: not state_of(site, "lab/leaving")["up"])
    join(site, other, "other")
    assert content_of(site.chat(model="m")) == counting(3)
    go_on.set()
    assert whole_text() == counting(30)
    assert worker.popen.wait(10) == 0
    assert (len(leaving.calls), len(other.calls)) == (1, 1)


@pytest.fixture(scope="module")
def without_failover(module_rig):
    return module_rig.stack(join_tokens=JOIN_TOKENS, failover=False, **SETTINGS)


@pytest.mark.parametrize(("drain", "signals"), [("0.2", 1), ("60", 2)])
def test_an_unfinished_reply_is_handed_over_even_without_failover(without_failover, rig, join, drain, signals):
    stack = without_failover
    worker = join(stack, stalling(rig), f"leaving-{signals}", "--drain", drain)
    whole_text = begun(stack)
    join(stack, rig.backend(), f"other-{signals}")
    for _ in range(signals):
        worker.popen.send_signal(signal.SIGTERM)
        wait_until(lambda: "Leaving" in worker.log)
    assert worker.popen.wait(10) == 0
    assert whole_text() == counting(30)


@pytest.mark.slow
def test_a_silent_network_loses_no_reply_and_the_worker_comes_back(site, rig, join):
    link, engine = Link(urlsplit(site.url).port), stalling(rig)
    try:
        join(site, engine, "remote", url=link.url)
        whole_text = begun(site)
        join(site, rig.backend(), "near")
        link.is_silent = True
        assert whole_text() == counting(30)
        wait_until(lambda: not engine.open_calls, "the worker to hang up on its engine")
        link.is_silent = False
        wait_until(lambda: state_of(site, "lab/remote")["up"], "the worker to be back")
    finally:
        link.close()
    assert "was silent for 6 s" in site.logs


def test_it_moves_to_another_front_and_outlives_redis(rig, join):
    stack, go_on = rig.stack(join_tokens=JOIN_TOKENS, fronts=2, **SETTINGS), threading.Event()
    link, engine = Link(urlsplit(stack.url).port), stalling(rig, go_on)
    try:
        join(stack, engine, "desk", url=link.url)
        whole_text, owner = begun(stack, front=1), state_of(stack, "lab/desk")["owner"]
        link.target = urlsplit(stack.fronts[1].url).port
        stack.fronts[0].popen.terminate()
        wait_until(lambda: (now := state_of(stack, "lab/desk"))["up"] and now["owner"] != owner, "it to move")
        go_on.set()
        assert whole_text() == counting(30)
        assert len(engine.calls) == 1, "the reply should have ended on the first connection"
        assert stack.fronts[0].popen.wait(10) == 0

        go_on.clear()
        whole_text = begun(stack, front=1)
        stack.redis.kill()
        wait_until(lambda: not engine.open_calls)
        go_on.set()
        stack.redis.start()
        assert whole_text() == counting(30)
    finally:
        link.close()


def test_a_model_whose_workers_are_away_says_so_and_its_batch_waits(rig, join):
    stack = rig.stack(join_tokens=JOIN_TOKENS, admin_key="admin", timeouts={"outage": 1})
    engine, client = rig.backend(models=["qwen-1"]), stack.openai()
    for name in ("first", "last"):
        assert join(stack, engine, name).terminate() == 0
    batch = batches.start(client, [batches.chat_line(n, model="qwen-1") for n in range(3)])
    assert "Its workers are all away" in stack.chat(model="qwen-1").text
    wait_until(lambda: [backend["name"] for backend in stack.backends()] == ["lab/last"])
    overview = stack.get("/admin/api/overview", key="admin").json()
    assert overview["backends"][0]["state"] == "away"
    assert overview["models"][0]["away"]
    assert "No worker has joined with it" in stack.chat(model="qwen-2").text

    never_seen = batches.start(client, [batches.chat_line(n, model="qwen-2") for n in range(3)])
    batches.wait_for(client, never_seen, lambda latest: latest.status != "validating")

    join(stack, rig.backend(models=["qwen-1", "qwen-2"]), "back")
    for each in (batch, never_seen):
        assert batches.ended(client, each).request_counts.completed == 3


def test_a_change_to_its_token_disconnects_it_only_if_that_takes_a_model_away(without_failover, rig, join):
    stack, go_on = without_failover, threading.Event()
    join(stack, stalling(rig, go_on, models=["m", "new"]), "desk")
    whole_text = begun(stack)
    stack.save(join_tokens=[JOIN_TOKENS[0] | {"models": ["m", "new"], "max_workers": 100}])
    wait_until(lambda: "new" in state_of(stack, "lab/desk")["contexts"], "it to serve the new model")
    go_on.set()
    assert whole_text() == counting(30)

    stack.save(join_tokens=JOIN_TOKENS)
    wait_until(lambda: "lab/desk has left: its join token has changed" in stack.logs)
    wait_until(lambda: (now := state_of(stack, "lab/desk"))["up"] and list(now["contexts"]) == ["m"])


def test_a_new_alias_wins_over_a_workers_model_unless_its_token_names_that(rig, join):
    own, names = rig.backend(models=["own"]), ["qwen-1", "qwen-2:latest", "m"]
    stack, engine = rig.stack(own, join_tokens=JOIN_TOKENS), rig.backend(models=names)
    join(stack, engine, "desk", *(f"--model={name}" for name in names))
    stack.save(aliases=dict.fromkeys(["qwen-1", "qwen-2", "m", "new"], "own"))
    wait_until(lambda: stack.chat(model="new").ok)
    assert all(stack.chat(model=name).ok for name in names)
    assert [call.body["model"] for call in engine.calls] == ["m"]


def test_removing_its_token_disconnects_it_in_mid_reply(rig, join):
    other = {"name": "other", "token": TOKEN[::-1], "models": "m"}
    stack, engine = rig.stack(join_tokens=[*JOIN_TOKENS, other]), stalling(rig)
    worker = join(stack, engine, "desk")
    whole_text = begun(stack)
    join(stack, rig.backend(), "desk", token=other["token"], wait="other")
    stack.save(join_tokens=[other])
    assert whole_text() == counting(30)
    assert worker.popen.wait(10) == 1
    assert "it has been revoked" in worker.log
    wait_until(lambda: [backend["name"] for backend in stack.backends()] == ["other/desk"])


def test_the_history_and_the_usage_agree_on_what_a_revoked_worker_left_undone(rig, join):
    stack = rig.stack(join_tokens=JOIN_TOKENS, admin_key="admin", timeouts={"outage": 2})
    engine, client = stalling(rig), stack.openai()
    join(stack, engine, "desk")
    batch = batches.start(client, [batches.chat_line(0, model="m", max_tokens=30)])
    stream = stack.chat(stream=True, max_tokens=30)
    wait_until(lambda: len(engine.open_calls) == 2, "a line and a stream to be under way")
    stack.save(join_tokens=[JOIN_TOKENS[0] | {"name": "next", "token": TOKEN[::-1]}])
    assert "no_backend" in stream.text
    batches.wait_for(client, batch, lambda latest: getattr(latest, "hold_reason", None))
    join(stack, rig.backend(), "desk", token=TOKEN[::-1], wait="next")
    assert batches.ended(client, batch).request_counts.completed == 1

    def history():
        found = stack.get("/admin/api/requests?search=m", key="admin").json()["requests"]
        return any(each["outcome"] == "ok" for each in found) and found

    ended = [(each["outcome"], each["backend"], each["timeline"][0]["backend"]) for each in wait_until(history)]
    assert ended == [("ok", "next/desk", "next/desk"), ("error", "lab/desk", "lab/desk")]
    usage = stack.get("/admin/api/usage?by=backend", key="admin").json()["usage"]
    assert {row["backend"]: (row["requests"], row["errors"]) for row in usage} == {"next/*": (1, 0), "lab/*": (1, 1)}


ENGINE = """
import os, sys, time
from tests.support.scripted import ScriptedBackend
assert "LLM_SERVER_JOIN_TOKEN" not in os.environ
backend = ScriptedBackend(["qwen-own"])
backend.port = int(sys.argv[1])
backend.start()
time.sleep(100)
"""


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGKILL", "the engine's death"])
def test_it_starts_the_engine_and_neither_outlives_the_other(site, join, ending):
    port = free_port()
    worker = join(site, f"127.0.0.1:{port}", f"own-{port}", "--", sys.executable, "-c", ENGINE, port)
    assert content_of(site.chat(model="qwen-own")) == counting(3)
    engine = next(child for child in psutil.Process(worker.popen.pid).children() if ENGINE in child.cmdline())
    if ending == "SIGTERM":
        assert worker.terminate() == 0
    elif ending == "SIGKILL":
        worker.kill()
    else:
        engine.kill()
        assert worker.popen.wait(10) == 1
        assert "The engine exited" in worker.log
    wait_until(lambda: not is_alive(engine))


def test_an_engine_that_never_becomes_ready_is_stopped(site, join):
    worker = join(site, f"127.0.0.1:{free_port()}", "slow", "--load-timeout", "1", "--", "sleep", "100", wait=None)
    assert worker.popen.wait(20) == 1
    assert "Waiting for the engine" in worker.log
    assert "not ready within 1 s (--load-timeout): Connection refused" in worker.log
