"""Real engines, loaded on demand."""

import psutil
import pytest
import requests

from llm_server.scheduler.loading import SECONDS_TO_FINISH
from tests.support.clients import content_of, events, text_of
from tests.support.installs import gguf_model
from tests.support.on_demand import ADMIN_KEY, order, shown
from tests.support.real_engines import llama_command, llama_router, ollama
from tests.support.request_log import logged
from tests.support.waiting import free_port, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

STORY = "Tell a long story about a lighthouse."


def test_two_llama_servers_are_started_swapped_and_stopped(rig):
    def entry(name, port):
        start = llama_command(port, 1, 256, "-m", gguf_model())
        return {"backend_url": f"127.0.0.1:{port}", "models": name, "start": start, "devices": "cpu", "idle_stop": 2}

    def running():
        children = psutil.Process(stack.daemons[0].popen.pid).children()
        return [child.pid for child in children if child.name() == "llama-server"]

    stack = rig.stack(*(entry(name, free_port()) for name in "ab"))
    assert running() == []
    first = content_of(stack.chat(STORY, model="a", temperature=0, max_tokens=4))
    [of_a] = running()
    assert content_of(stack.chat(STORY, model="b", temperature=0, max_tokens=4)) == first != ""
    [of_b] = running()
    assert of_a != of_b
    wait_until(lambda: not psutil.pid_exists(of_b), "the idle engine to stop")


def states(stack):
    return {turn["model"]: turn["state"] for turn in shown(stack, "engine")["on_demand"]}


def swaps_without_harm(stack, loaded, background):
    """With a `seed` the first reply cannot be paused, so the other model has to wait for its end."""
    assert states(stack) == {"ours": "stopped", "b": "stopped"}
    stream = events(stack.chat(STORY, model="ours", stream=True, temperature=0, max_tokens=24, seed=1))
    chunks = [next(stream)]
    other = background(stack.chat, STORY, model="b", temperature=0, max_tokens=2)
    assert stack.post("/api/extra/tokencount", {"model": "b", "prompt": "hi"}).ok
    chunks += stream
    assert chunks[-2]["choices"][0]["finish_reason"] == "length"
    assert text_of(chunks).startswith(content_of(other.result(120)))
    assert loaded() == ["b"]
    assert order(stack, "engine", "load").json()["error"]["code"] == "model_required"
    order(stack, "engine", "unload", model="b")
    wait_until(lambda: states(stack)["b"] == "stopped")
    assert loaded() == []
    assert "attempts=2" not in stack.logs


def behind_us(rig, server, **entry):
    entry |= {"name": "engine", "backend_url": server.url, "models": {"ours": "a", "b": "b"}}
    return rig.stack(entry, admin_key=ADMIN_KEY, scheduler={"swap_wait": 0}, timeouts={"lease": 10})


def test_models_on_a_one_model_router_take_turns(rig, background):
    def loaded():
        listed = requests.get(f"{server.url}/models", timeout=10).json()["data"]
        return [model["id"] for model in listed if model["status"]["value"] != "unloaded"]

    with llama_router("ab") as server:
        stack = behind_us(rig, server)
        swaps_without_harm(stack, loaded, background)
        assert shown(stack, "engine")["slots"] == 2


@pytest.mark.large
def test_models_on_ollama_take_turns(rig, background):
    def loaded():
        listed = requests.get(f"{server.url}/api/ps", timeout=10).json()["models"]
        return [model["name"].removesuffix(":latest") for model in listed]

    with ollama(context=256, names="ab") as server:
        swaps_without_harm(behind_us(rig, server, max_loaded_models=1), loaded, background)


@pytest.mark.parametrize("is_drained", [False, True], ids=["unload", "drain, then unload"])
def test_a_reply_finishes_undisturbed_before_an_unload(rig, is_drained):
    port = free_port()
    start = llama_command(port, 1, 2048, "-m", gguf_model())
    entry = {"name": "a", "backend_url": f"127.0.0.1:{port}", "models": "a", "start": start}
    stack = rig.stack(entry, admin_key=ADMIN_KEY, timeouts={"lease": 60})
    stream = events(stack.chat(STORY, stream=True, temperature=0, max_tokens=200, logit_bias={"2": -100}))
    chunks = [next(stream), next(stream)]
    (engine,) = (each for each in psutil.Process(stack.daemons[0].popen.pid).children() if "llama" in each.name())
    engine.suspend()  # so that the reply outlasts the time that a swap would give it
    try:
        assert not is_drained or order(stack, "a", "drain").ok
        assert order(stack, "a", "unload").ok
        wait_until(lambda: shown(stack, "a")["on_demand"][0]["state"] == "stopping")
        (running,) = shown(stack, "a")["requests"]
        late = running["seconds"] + SECONDS_TO_FINISH + 0.5
        wait_until(lambda: all(each["seconds"] > late for each in shown(stack, "a")["requests"]))
    finally:
        engine.resume()
    chunks += stream
    assert chunks[-2]["choices"][0]["finish_reason"] == "length"
    assert logged(stack, running["id"])["pauses"] == "0"
    wait_until(lambda: shown(stack, "a")["on_demand"][0]["state"] == "stopped")
    assert stack.logs.count("Loading backend a") == 1
