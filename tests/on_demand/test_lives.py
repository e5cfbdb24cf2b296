"""How an engine's process begins and ends: failures, idleness, sleep, and daemons that come and go."""

import os
import signal
import subprocess
import sys
import time

import pytest

from tests.support.clients import content_of, events, text_of
from tests.support.on_demand import ADMIN_KEY, Journal, order, shown, wait_for_state
from tests.support.processes import LLM_SERVER, Process
from tests.support.scripted import counting
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def _stack(module_rig):
    return module_rig.stack(admin_key=ADMIN_KEY, scheduler={"swap_wait": 0.5})


@pytest.fixture
def journal(tmp_path):
    journal = Journal(tmp_path)
    yield journal
    wait_until(lambda: not journal.alive(), "every engine to be gone")


@pytest.fixture
def serve(_stack, journal):
    """Saves a config with these backends, and returns the stack once it lists them."""

    def save(*entries, **settings):
        _stack.save(cluster=list(entries), timeouts={"lease": 4, **settings.pop("timeouts", {})}, **settings)
        _stack.wait_ready()
        models = {model for each in entries for model in each["models"]}
        wait_until(lambda: {each["id"] for each in _stack.get("/v1/models").json()["data"]} >= models)
        return _stack

    yield save
    _stack.save(cluster=[], fallbacks={})
    wait_until(lambda: not _stack.backends() and not _stack.get("/v1/models").json()["data"], "an empty cluster")


def test_a_start_that_fails_tells_clients_at_once_shows_its_output_and_backs_off(serve, journal):
    crash = f"echo 0 x start $$ >> {journal.path}; echo out of memory with key secret-key >&2; exit 3"
    missing = journal.entry("missing", start="no-such-program")
    broken = journal.entry("x", start=["sh", "-c", crash], api_key="secret-key")
    stack = serve(broken, missing, journal.entry("spare"), fallbacks={"missing": ["spare"]})
    for _ in range(2):
        refusal = stack.chat(model="x")
        assert refusal.status_code == 503
        assert "exited with status 3" in refusal.json()["error"]["message"]
        assert "memory" not in refusal.text
        assert int(refusal.headers["Retry-After"]) >= 1
    assert journal.events() == ["x start"]
    assert shown(stack, "x")["on_demand"][0]["last_lines"] == ["out of memory with key ***"]
    status = subprocess.run([*LLM_SERVER, "status", "--config", stack.path], capture_output=True, text=True)
    assert "x failed: it exited with status 3\n  out of memory" in status.stdout
    assert stack.chat(model="missing").json()["model"] == "spare"
    assert shown(stack, "missing")["on_demand"][0]["last_lines"] == ["no-such-program: No such file or directory"]
    wait_for_state(stack, "x", "stopped")
    assert int(stack.chat(model="x").headers["Retry-After"]) > 3


def test_a_start_that_hangs_is_given_up_and_killed(serve, journal):
    stack = serve(journal.entry("a", "--load", 600), timeouts={"load": 2})
    assert "timeouts.load" in stack.chat(model="a").json()["error"]["message"]
    assert not journal.alive()


def test_an_idle_engine_stops_despite_its_health_checks_and_one_that_crashes_is_started_again(serve, journal):
    stack = serve(journal.entry("a", idle_stop=1))
    stream = events(stack.chat("0.05", model="a", stream=True, max_tokens=30))
    first = [next(stream) for _ in range(3)]
    os.kill(journal.pids()[0], signal.SIGKILL)
    assert text_of([*first, *stream]) == counting(30)
    journal.wait_for("a exit")
    assert journal.events() == ["a start", "a request", "a start", "a request", "a exit"]
    assert "prompt:" not in stack.logs + str(shown(stack, "a"))


def test_even_the_briefest_requests_keep_an_engine_from_being_idle(serve, journal):
    stack = serve(journal.entry("a", idle_stop=1))
    for _ in range(7):
        assert stack.chat(model="a", max_tokens=1).ok
        time.sleep(0.25)  # the client's pace
    assert journal.events("start", "exit") == ["a start"]


def test_a_new_config_restarts_an_engine_only_if_it_runs_differently(serve, journal):
    entry = journal.entry("a")
    stack = serve(entry)
    assert stack.chat(model="a").ok
    serve(entry | {"concurrent_gens": 3})
    wait_until(lambda: shown(stack, "a")["slots"] == 3)
    assert stack.chat(model="a").ok
    serve(entry | {"start": [*entry["start"], "--exit", "0"]})
    journal.wait_for("a exit")
    assert stack.chat(model="a").ok
    assert journal.events("start", "exit") == ["a start", "a exit", "a start"]


def test_an_engine_with_sleep_mode_sleeps_and_wakes_whoever_started_it(serve, journal, tmp_path):
    by_hand = journal.entry("b", "--sleep-mode")
    process = Process(["env", *by_hand.pop("start")], tmp_path / "log")
    try:
        stack = serve(journal.entry("a", "--sleep-mode"), by_hand)
        for model in "abab":
            assert content_of(stack.chat(model=model)) == counting(3)
        assert shown(stack, "a")["state"] == "asleep"
        assert stack.post("/api/extra/tokencount", {"model": "a", "prompt": "hi"}).ok
        turns = ["a request", "a sleep", "b wake", "b request"]
        assert journal.events() == ["b start", "b sleep", "a start", *turns, "b sleep", "a wake", *turns]
        order(stack, "a", "unload")
        journal.wait_for("a exit")
    finally:
        process.kill()


def test_an_engine_that_no_daemon_controls_keeps_its_device(serve, journal, module_rig):
    stray = module_rig.backend(["stray"])
    entries = [journal.entry("a"), journal.entry("stray", port=stray.port), journal.entry("b", devices="gpu1")]
    fixed = {"name": "fixed", "backend_url": module_rig.backend().url, "models": ["m"], "devices": "gpu1"}
    stack = serve(*entries, fixed)
    assert "cannot be stopped" in stack.chat(model="b").json()["error"]["message"]
    assert "another program holds" in stack.chat(model="a").json()["error"]["message"]
    assert journal.events() == []


def test_a_second_backend_starts_only_for_a_long_line(serve, journal, background):
    stack = serve(*(journal.entry(name, model="m", devices=name, concurrent_gens=1) for name in "ab"))
    assert all(reply.result(60).ok for reply in [background(stack.chat, "0.05", model="m") for _ in range(4)])
    assert journal.events("start") == ["a start"]
    line = [background(stack.chat, "0.4", model="m") for _ in range(40)]
    journal.wait_for("b request")
    for request in stack.get("/admin/api/overview", key=ADMIN_KEY).json()["queue"]["requests"]:
        stack.post(f"/admin/api/requests/{request['id']}/cancel", {}, key=ADMIN_KEY)
    assert sum(reply.result(60).ok for reply in line) >= 2


def test_a_cold_model_overflows_while_its_engine_loads_and_then_comes_home(serve, journal, module_rig):
    cloud = module_rig.backend(["m"])
    cloud.script = lambda call: call.count(0.3)
    hosted = {"backend_url": cloud.url, "models": ["m"], "overflow_after": 0}
    stack = serve(journal.entry("a", "--load", 1.5, model="m"), hosted)
    assert content_of(stack.chat(model="m")) == counting(3)
    assert len(cloud.calls) == 1
    wait_for_state(stack, "a", "up")
    assert stack.chat(model="m").ok
    assert journal.events() == ["a start", "a request"]


def test_llama_swap_is_told_what_to_load_and_gives_up_its_device_by_unloading(serve, journal, module_rig):
    engine, running, asked = module_rig.backend(["x", "y", "foreign"], owner="llama-swap"), {"foreign"}, []

    def route(name, change):
        return lambda call: (asked.append(f"{change.__name__} {name}"), change(name), call.json(b"OK"))

    engine.routes["/running"] = lambda call: call.json({"running": [{"model": name} for name in running]})
    for name in ("x", "y", "foreign"):
        engine.routes[f"/upstream/{name}/health"] = route(name, running.add)
        engine.routes[f"/api/models/unload/{name}"] = route(name, running.remove)
    swapper = {"backend_url": engine.url, "models": ["x", "y"], "max_loaded_models": 1, "devices": "gpu0"}
    stack = serve(swapper, journal.entry("a"))
    for model in "xyax":
        assert content_of(stack.chat(model=model)) == counting(3)
    assert asked == ["remove foreign", "add x", "remove x", "add y", "remove y", "add x"]
    assert journal.events() == ["a start", "a request", "a exit"]


def test_a_swapped_models_load_is_stopped_and_its_engine_is_told(serve, module_rig, background):
    engine, asked = module_rig.backend(["x"], owner="llama-swap"), []
    engine.routes["/running"] = lambda call: call.json({"running": [{"model": "x"}] * (asked == ["load"])})
    engine.routes["/upstream/x/health"] = lambda call: (asked.append("load"), call.wait())
    engine.routes["/api/models/unload/x"] = lambda call: (asked.append("unload"), call.json(b"OK"))
    stack = serve({"name": "swapper", "backend_url": engine.url, "models": ["x"], "max_loaded_models": 1})
    reply = background(stack.chat, model="x")
    wait_until(lambda: asked)
    order(stack, "swapper", "unload", model="x")
    assert "the admin stopped it" in reply.result().json()["error"]["message"]
    assert asked == ["load", "unload"]


def launched(entry, folder):
    """As with `docker start`: the command returns at once, and only `stop` ends the engine."""
    launch = (
        "import subprocess, sys; print(subprocess.Popen(sys.argv[2:], start_new_session=True, stdout=-3, stderr=-3)"
    )
    launch += ".pid, file=open(sys.argv[1], 'w'))"
    start = [sys.executable, "-c", launch, str(folder / "pid"), "env", *entry["start"]]
    return entry | {"start": start, "stop": ["sh", "-c", f"kill $(cat {folder}/pid)"]}


def test_daemons_that_die_or_leave_neither_orphan_an_engine_nor_start_it_twice(rig, journal, tmp_path):
    entries = journal.entry("a", "--exit", 1.5), launched(journal.entry("b", devices="gpu1"), tmp_path)
    stack = rig.stack(*entries, admin_key=ADMIN_KEY, keys=[{"name": "k", "key": "client-key"}])
    assert order(stack, "b", "load").status_code == 202
    wait_for_state(stack, "b", "up")
    stream = events(stack.chat("0.05", model="a", key="client-key", stream=True, max_tokens=30))
    first = [next(stream) for _ in range(3)]
    stack.daemons[0].kill()
    successor = stack.add_daemon()
    assert text_of([*first, *stream]) == counting(30)
    assert [event for event in journal.events("start", "exit") if event[0] == "a"] == ["a start", "a exit", "a start"]
    assert journal.times("b exit")
    assert successor.terminate() == 0
    assert not journal.alive()


@pytest.mark.parametrize("command", ["start", "stop"])
def test_a_helper_that_a_command_detaches_does_not_keep_the_device(rig, journal, tmp_path, command):
    entry, pids = journal.entry("a"), tmp_path / "helpers"
    detach = (
        "import subprocess, sys; print(subprocess.Popen(['sleep', '100'], close_fds=False, start_new_session=True).pid)"
    )
    script = f'"$0" -c "{detach}" >> {pids}; exec env "$@"'
    entry[command] = ["sh", "-c", script, sys.executable, *(entry["start"] if command == "start" else ["true"])]
    stack = rig.stack(entry, timeouts={"load": 15})
    try:
        assert stack.chat(model="a").ok
        stack.daemons[0].kill()
        journal.wait_for("a exit")
        stack.add_daemon()
        wait_until(lambda: stack.chat(model="a").ok, "the engine to be started again", 30)
    finally:
        stack.daemons[-1].terminate()
        subprocess.run(["kill", *pids.read_text().split()], check=True)


def test_daemons_on_two_machines_share_a_device_and_run_only_their_own_commands(rig, journal, tmp_path):
    entries = [journal.entry(name, "--exit", 0.3, runs_on=f"host-{name}") for name in "ab"]
    stack = rig.stack(*entries, daemons=0, ready=False)
    for name in "ab":  # with a data_dir each, they share no lock file
        config = tmp_path / f"{name}.yml"
        config.write_text(stack.path.read_text().replace(stack.settings["data_dir"], str(tmp_path / name)))
        command = [*LLM_SERVER, "daemon", "--config", config, "--name", f"host-{name}"]
        stack.daemons.append(Process(command, tmp_path / f"{name}.log"))
    stack.wait_ready()
    assert stack.chat(model="a").ok
    stack.redis.kill()
    stack.redis.start()
    stack.wait_ready()
    for model in "ab":
        assert content_of(stack.chat(model=model)) == counting(3)
    assert journal.events("start", "exit") == ["a start", "a exit", "b start"]
    assert ["Loading backend a" in daemon.log for daemon in stack.daemons] == [True, False]
    stack.close()


def test_a_stream_has_its_engine_started_again_when_redis_and_the_daemon_have_both_forgotten_it(rig, journal):
    stack = rig.stack(journal.entry("a"), timeouts={"lease": 3, "queue": 20})
    stream = events(stack.chat("0.05", model="a", stream=True, max_tokens=30))
    first = [next(stream) for _ in range(4)]
    stack.redis.kill()
    stack.daemons[0].kill()
    stack.redis.start()
    stack.daemons[0].start()
    assert text_of([*first, *stream]) == counting(30)
    stack.daemons[0].terminate()
