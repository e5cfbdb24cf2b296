"""Each kind of engine can join, and so can the Slurm job's."""

import os
import signal
import sys

import psutil
import pytest

from llm_server.join.backend import MOST_BRACKETS
from tests.backends.engines import ENGINES, TEMPLATE, VllmDemo
from tests.support.clients import content_of, events, text_of
from tests.support.installs import REPOSITORY
from tests.support.joining import TOKEN, state_of, wait_joined
from tests.support.processes import Process, is_alive
from tests.support.scripted import counting

SETTINGS = {"join_tokens": [{"name": "lab", "token": TOKEN, "models": "*", "chat_template": TEMPLATE}]}


@pytest.mark.parametrize("kind", ENGINES)
def test_it_is_recognised_and_serves(site, join, kind):
    engine = kind().start()
    try:
        join(site, engine, kind.name, "--model", engine.model)
        assert text_of(events(site.chat(model=engine.model, stream=True, max_tokens=6))) == counting(6)
        assert content_of(site.chat(model=engine.model, max_tokens=6)) == counting(6)
    finally:
        engine.stop()


def test_frames_that_repeat_the_text_do_not_add_up_to_the_limit_on_brackets(site, join):
    engine, prompt = VllmDemo("repeating").start(), "[" * 50_000
    try:
        join(site, engine, "repeating", "--model", engine.model)
        tokens = MOST_BRACKETS // len(prompt) + 10
        reply = site.post("/v1/completions", {"model": engine.model, "prompt": prompt, "max_tokens": tokens})
        assert reply.json()["choices"][0]["text"] == counting(tokens)
        assert len(engine.calls) == 1
    finally:
        engine.stop()


@pytest.mark.parametrize(("filling", "words"), [(b"[]", "objects and lists"), (b"0", "values and escapes")])
def test_a_reply_that_would_take_long_to_parse_is_refused(site, rig, join, filling, words):
    name = words.split()[0]
    engine = rig.backend(models=[name])
    reply = b'{"choices":[%b]}' % b",".join([filling] * (MOST_BRACKETS + 2))
    engine.script = lambda call: call.json(reply)
    join(site, engine, name)
    assert words in site.chat(model=name, max_tokens=1).json()["error"]["message"]


VLLM = f"""#!{sys.executable}
import argparse, os, time
from tests.support.scripted import ScriptedBackend
parser = argparse.ArgumentParser()
for name in ("command", "weights", "--served-model-name", "--host", "--port", "--max-model-len"):
    parser.add_argument(name)
given = parser.parse_args()
backend = ScriptedBackend([given.served_model_name], context=int(given.max_model_len))
backend.port = int(given.port)
backend.script = lambda call: call.headers["Authorization"] == "Bearer " + os.environ["VLLM_API_KEY"] and call.count()
backend.start()
time.sleep(100)
"""


def test_the_slurm_job_starts_its_engine_joins_and_leaves_on_slurms_signal(site, tmp_path):
    """bash runs it, as Slurm would. The engine is a stand-in."""
    for name, text in (("vllm", VLLM), ("llm-server", f'#!/bin/sh\nexec {sys.executable} -m llm_server "$@"\n')):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o700)
    (tmp_path / ".llm-server-join-token").write_text(TOKEN + "\n")
    env = {"HOME": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "17"}
    command = ["bash", REPOSITORY / "deploy/vllm.sbatch", site.url, "org/weights", "coder", "--max-model-len", "4096"]
    job = Process(command, tmp_path / "log", env | {"PYTHONPATH": str(REPOSITORY)})
    try:
        wait_joined(site, job, "lab/job-17")
        assert state_of(site, "lab/job-17")["contexts"] == {"coder": 4096}
        assert content_of(site.chat(model="coder")) == counting(3)
        children = psutil.Process(job.popen.pid).children()
        job.popen.send_signal(signal.SIGTERM)
        assert job.popen.wait(30) == 0
        assert not any(map(is_alive, children))
    finally:
        job.kill()
