"""A batch outlives its front, its engine and the whole server, and each line is reported once."""

import json
import resource
import signal
import subprocess
import threading

import openai
import psutil
import pytest

from llm_server.tasks.records import ENTRIES
from tests.front.dialects.chat_scripts import streams
from tests.support.batches import chat_line, ended, jsonl, lines_of, start, text_in, wait_for
from tests.support.processes import LLM_SERVER
from tests.support.scripted import Call, counting
from tests.support.serve import Serve
from tests.support.waiting import wait_until

LINES = [chat_line(number, max_tokens=1 + number % 7) for number in range(40)]
EXPECTED = [(line["custom_id"], counting(line["body"]["max_tokens"])) for line in LINES]
BACKEND = {"owner": "llamacpp"}
SETTINGS = {"slots": 4, "timeouts": {"outage": 1.5}, "admin_key": "the-admin-key-of-this-test"}


def stop_half_way(backend):
    go_on = threading.Event()
    backend.script = lambda call: (call in backend.calls[:20] or call.wait(go_on), call.count())
    return go_on


def half_done(client):
    return wait_for(client, start(client, LINES), lambda batch: batch.request_counts.completed == 20)


def assert_every_line_once(client, batch):
    batch = ended(client, batch)
    assert batch.request_counts.to_dict() == {"total": 40, "completed": 40, "failed": 0}
    assert [(result["custom_id"], text_in(result)) for result in lines_of(client, batch.output_file_id)] == EXPECTED


def test_another_front_takes_over_from_a_frozen_one_which_then_adds_nothing(stack, backend):
    go_on = stop_half_way(backend)
    batch, other = half_done(stack.openai()), stack.add_front()
    try:
        stack.wait_ready()
        stack.fronts[0].signal_group(signal.SIGSTOP)
        wait_until(lambda: len(backend.calls) > 24, "the other front to take over")
    finally:
        stack.fronts[0].signal_group(signal.SIGCONT)
    go_on.set()
    assert_every_line_once(stack.openai(front=1), batch)
    assert other.terminate() == 0
    stack.fronts.remove(other)


def test_a_batch_whose_start_redis_has_lost_begins_again_and_does_not_expire(stack, backend):
    go_on, client = stop_half_way(backend), stack.openai()
    batch = half_done(client)
    record = json.loads(stack.redis.client.hget(ENTRIES, batch.id))
    record |= {"status": "validating", "reached": {}, "total": 0, "completed": 0, "journals": {}}
    stack.redis.client.hset(ENTRIES, batch.id, json.dumps(record))
    wait_until(
        lambda: json.loads(stack.redis.client.hget(ENTRIES, batch.id))["status"] != "validating", "its holder to notice"
    )
    go_on.set()
    assert_every_line_once(client, batch)


def test_a_line_that_an_earlier_release_accepted_costs_no_results(stack, backend):
    go_on = stop_half_way(backend)
    batch = half_done(stack.openai())
    assert stack.fronts.pop().terminate() == 0
    over_todays_limits = LINES[-1] | {"notes": [{}] * 150_000}
    data = jsonl([*LINES[:-1], over_todays_limits]).replace(b'"notes"', b'"loose": [01, 1.], "notes"')
    (stack.folder / "data/batches/v1" / batch.input_file_id).write_bytes(data)
    go_on.set()
    stack.add_front()
    assert_every_line_once(stack.wait_ready().openai(), batch)


def test_a_line_with_a_raw_tab_is_run_and_reported_like_any_other(stack, backend):
    client, data = stack.openai(), jsonl([chat_line("a", "x\ty"), chat_line("b", "z")]).replace(b"\\t", b"\t")
    assert ended(client, start(client, data), 10).request_counts.completed == 2
    assert {call.text for call in backend.calls} == {"x\ty", "z"}
    backend.script = Call.wait
    batch = wait_for(client, start(client, data), lambda batch: batch.status == "in_progress")
    client.batches.cancel(batch.id)
    assert [result["custom_id"] for result in lines_of(client, ended(client, batch).error_file_id)] == ["a", "b"]


def test_a_batch_waits_for_an_engine_that_is_down(stack, backend):
    client, go_on = stack.openai(), stop_half_way(backend)
    batch = half_done(client)
    backend.stop()
    wait_for(client, batch, lambda latest: "no working backend" in getattr(latest, "hold_reason", ""))
    go_on.set()
    backend.start()
    assert_every_line_once(client, batch)


def test_results_that_cannot_be_written_are_kept_until_they_can(stack, backend):
    client, go_on = stack.openai(), threading.Event()
    backend.script = lambda call: (call.wait(go_on), call.count(pace=0.02))
    batch = start(client, LINES)
    wait_until(lambda: backend.calls)
    (obstacle := stack.folder / "data/batches/v1" / batch.id).touch()
    go_on.set()
    wait_for(client, batch, lambda latest: "cannot use batches.folder" in getattr(latest, "hold_reason", ""))
    obstacle.unlink()
    assert_every_line_once(client, batch)
    assert len(backend.calls) == 40


@pytest.mark.parametrize(("ending", "stuck"), [("completed", "finalizing"), ("cancelled", "cancelling")])
def test_on_a_full_disk_a_batch_says_why_it_cannot_end_and_leaves_no_part_of_its_results(stack, backend, ending, stuck):
    """Each of two holders' journals fits under the limit on a file's size, and the results of both do not."""
    client, gates = stack.openai(), [threading.Event(), threading.Event()]

    def reply(call):
        call.wait(gates[0]) if int(call.text) >= 20 else None
        call.wait(gates[1]) if int(call.text) == 39 else None
        streams("x" * 50_000)(call)

    backend.script = reply
    batch = half_done(client)
    assert stack.fronts[0].terminate() == 0
    stack.fronts[0].start()
    stack.wait_ready()
    (worker,) = psutil.Process(stack.fronts[0].popen.pid).children()
    worker.rlimit(resource.RLIMIT_FSIZE, (1_500_000, resource.RLIM_INFINITY))
    gates[0].set()
    wait_for(client, batch, lambda latest: latest.request_counts.completed == 39)
    gates[1].set() if ending == "completed" else client.batches.cancel(batch.id)
    held = wait_for(client, batch, lambda latest: "File too large" in getattr(latest, "hold_reason", ""))
    assert held.status == stuck
    folder = stack.folder / "data/batches/v1" / batch.id
    wait_until(lambda: {path.suffix for path in folder.iterdir()} == {".journal"}, "only the journals to be left")
    worker.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    batch = ended(client, batch)
    assert batch.status == ending
    assert len(lines_of(client, batch.output_file_id) + lines_of(client, batch.error_file_id)) == 40


@pytest.mark.parametrize("status", [429, 529])
def test_a_batch_outlasts_an_engine_that_turns_every_line_away(stack, backend, status):
    client = stack.openai()
    backend.script = lambda call: call.json({"error": {"message": f"No room for {call.text}", "code": "busy"}}, status)
    batch = start(client, LINES)
    held = wait_for(client, batch, lambda latest: getattr(latest, "hold_reason", None) or latest.request_counts.failed)
    assert held.hold_reason == f"The model's engine answers with the status {status}."
    backend.script = Call.count
    assert_every_line_once(client, batch)


def test_an_error_500_fails_a_line_only_if_it_is_not_the_engines_passing_fault(stack, backend):
    client = stack.openai()

    def reply(call):
        is_failing = call.text == "7" or call in backend.calls[:8]
        call.json({"error": {"message": "Out of memory"}}, 500) if is_failing else call.count()

    backend.script = reply
    (failed,) = lines_of(client, ended(client, start(client, LINES)).error_file_id)
    assert (failed["custom_id"], failed["response"]["status_code"]) == ("7", 500)


@pytest.mark.parametrize("end", ["terminate", "kill"])
def test_lines_that_a_restart_interrupts_are_charged_once(stack, backend, end):
    client, go_on = stack.openai(), threading.Event()

    def charged():
        rows = stack.get("/admin/api/usage?by=model", key=SETTINGS["admin_key"]).json()["usage"]
        return sum(row["prompt_tokens"] + row["generated_tokens"] for row in rows)

    backend.script = lambda call: call.count(0, lambda number: number < 5 or int(call.text) < 20 or call.wait(go_on))
    before, lines = charged(), [chat_line(number, max_tokens=10) for number in range(40)]
    batch = wait_for(client, start(client, lines), lambda latest: latest.request_counts.completed == 20)
    getattr(stack.fronts[0], end)()
    go_on.set()
    stack.fronts[0].start()
    stack.wait_ready()
    used = ended(client, batch).usage.total_tokens
    assert charged() - before == used


def test_a_batch_and_the_command_that_follows_it_outlive_a_kill_of_everything(rig, tmp_path):
    go_on, output = stop_half_way(backend := rig.backend()), tmp_path / "out.jsonl"
    (tmp_path / "in.jsonl").write_bytes(jsonl(LINES))
    serve = Serve(tmp_path, backend)
    command = subprocess.Popen(
        [*LLM_SERVER, "batch", "run", tmp_path / "in.jsonl", "-o", output, "--url", serve.url, "--key", "none"]
    )
    try:
        client = openai.OpenAI(base_url=f"{serve.url}/v1", api_key="none")
        (batch,) = wait_until(lambda: client.batches.list().data, "the command to start its batch", 60)
        wait_for(client, batch, lambda latest: latest.request_counts.completed == 20)
        finished, everything = {call.text for call in backend.calls[:20]}, serve.descendants()
        serve.popen.kill()
        for process in everything:
            process.kill()
        psutil.wait_procs(everything, timeout=1)
        (journal,) = serve.data_dir.glob("batches/v1/*/*.journal")
        with journal.open("ab") as file:
            file.write(b'0badc0de 39 1 0 0 0 {"custom_id":"39","respo')  # as a loss of power leaves it
        go_on.set()
        serve.start()
        assert command.wait(60) == 0
        results = map(json.loads, output.read_text().splitlines())
        assert [(result["custom_id"], text_in(result)) for result in results] == EXPECTED
        assert finished.isdisjoint(call.text for call in backend.calls[20:])
    finally:
        command.kill()
        serve.terminate()
