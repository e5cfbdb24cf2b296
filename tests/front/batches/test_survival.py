"""A batch outlives its front, its engine and the whole server, and each line is reported once."""

import json
import signal
import subprocess
import threading

import openai
import psutil

from tests.support.batches import chat_line, ended, jsonl, lines_of, start, text_in, wait_for
from tests.support.processes import LLM_SERVER
from tests.support.scripted import counting
from tests.support.serve import Serve
from tests.support.waiting import wait_until

LINES = [chat_line(number, max_tokens=1 + number % 7) for number in range(40)]
EXPECTED = [(line["custom_id"], counting(line["body"]["max_tokens"])) for line in LINES]
SETTINGS = {"slots": 4, "timeouts": {"outage": 0.5}}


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
    wait_for(client, batch, lambda latest: "cannot be written" in getattr(latest, "hold_reason", ""))
    obstacle.unlink()
    assert_every_line_once(client, batch)
    assert len(backend.calls) == 40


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
