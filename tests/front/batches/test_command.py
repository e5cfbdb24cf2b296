"""`llm-server batch`, against a running server."""

import codecs
import json
import re
import shlex
import signal
import subprocess
import threading
from functools import partial

import pytest
from click.testing import CliRunner

from llm_server.cli import main
from tests.support.batches import chat_line, jsonl, start
from tests.support.processes import LLM_SERVER
from tests.support.waiting import free_port, wait_until

SETTINGS = {"keys": [{"name": "ann", "key": "ann"}]}


@pytest.fixture
def batch(stack, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLM_SERVER_URL", stack.url)
    monkeypatch.setenv("LLM_SERVER_KEY", "ann")
    return lambda *words: CliRunner().invoke(main, ["batch", *words])


def names_in(path):
    return [json.loads(line)["custom_id"] for line in path.read_text().splitlines()]


def test_run_finds_the_endpoint_and_saves_answers_and_then_errors(stack, batch, tmp_path):
    bodies = {"bad": {}, "good": {"prompt": "a"}}
    lines = [{"custom_id": name, "url": "/v1/completions", "body": body} for name, body in bodies.items()]
    (tmp_path / "é in.jsonl").write_bytes(codecs.BOM_UTF8 + b"\r\n" + jsonl(lines).replace(b"{}", b'{"x": "\t"}'))
    result = batch("run", "é in.jsonl", "-o", "out.jsonl")
    assert "1 answered and 1 not" in result.output
    assert result.exit_code == 1
    assert names_in(tmp_path / "out.jsonl") == ["good", "bad"]
    assert stack.openai("ann").files.list(purpose="batch").data == []
    assert "--force" in batch("run", "é in.jsonl", "-o", "out.jsonl").output


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ((), "Line 2: It is not valid JSON"),
        (("--key", "wrong"), "--key"),
        (("--window", "soon"), "completion_window"),
        (("--url", f"127.0.0.1:{free_port()}"), "No llm-server answered"),
        (("-o", "missing/out.jsonl"), "Cannot write"),
    ],
    ids=["bad line", "bad key", "bad window", "no server", "bad output"],
)
def test_a_mistake_is_named_and_leaves_no_file(batch, tmp_path, options, cause):
    (tmp_path / "in.jsonl").write_bytes(jsonl([chat_line(0)]) + b"{oops\n")
    result = batch("run", "in.jsonl", "-o", "out.jsonl", *options)
    assert cause in result.output
    assert result.exit_code == 1
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


def test_ctrl_c_leaves_the_batch_running_and_says_how_to_attach(stack, batch, backend, tmp_path, monkeypatch):
    monkeypatch.delenv("LLM_SERVER_URL")
    go_on = threading.Event()
    backend.script = lambda call: (call.wait(go_on), call.count())
    (tmp_path / "in.jsonl").write_bytes(jsonl([chat_line(0), chat_line(1)]))
    words = [*LLM_SERVER, "batch", "run", "in.jsonl", "-o", "my out.jsonl", "--url", stack.url]
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job would ignore it
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c) as command:
        assert "Started" in command.stderr.readline()
        assert "Running" in command.stderr.readline()
        command.send_signal(signal.SIGINT)
        attach = shlex.split(re.search(r"llm-server batch (attach .*)", command.stderr.read())[1])
    go_on.set()
    assert batch(*attach).exit_code == 0
    assert names_in(tmp_path / "my out.jsonl") == ["0", "1"]


def test_cancel_and_list(stack, batch, backend):
    backend.script = lambda call: call.wait()
    started = start(stack.openai("ann"), [chat_line(0)])
    assert batch("cancel", started.id).output == f"{started.id} is cancelling.\n"
    wait_until(lambda: batch("list").output.splitlines()[1].split()[:2] == [started.id, "cancelled"])
    assert json.loads(batch("list", "--json").output)[0]["id"] == started.id
