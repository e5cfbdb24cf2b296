"""One contract for real vLLM and SGLang, with a real llama-server as the spare.

Two of the deaths end the engine, so two of each are started, side by side: one with a reasoning model and one without.
"""

import contextlib
import itertools
import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import psutil
import pytest
import requests

from llm_server.backends.reading import dig
from llm_server.backends.recognise import adapter_for
from llm_server.backends.transport import Transport
from llm_server.settings.model import Backend
from tests.conftest import Rig
from tests.support import gpu_engines
from tests.support.clients import events
from tests.support.real_engines import MODEL
from tests.support.reasoning_model import QUESTION, reasoning_folder, reasoning_llama_server
from tests.support.request_log import history, logged
from tests.support.thoughts import hear
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.opt_in, pytest.mark.slow, pytest.mark.timeout(1200)]

KEYS = [{"name": "ada", "key": "ada-key"}, {"name": "bob", "key": "bob-key"}]
SETTINGS = {
    "admin_key": "admin-key",
    "timeouts": {"lease": 10},
    "scheduler": {"pause": False},
    "keys": KEYS,
    "auth_required": False,
    "separate_caches": True,
}
UNIT = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]}
# Both engines hold a call's arguments to the schema only if the tool is strict.
WEATHER = {"name": "weather", "parameters": UNIT | {"additionalProperties": False}, "strict": True}
CALL_TOKENS = 100  # this tokenizer spells `<tool_call>` out, so that the shortest call takes over 40
TERSE = '{"backend": "xgrammar", "disable_any_whitespace": true}'  # so small a model would write spaces for ever
REASONING_PARSER = ("--reasoning-parser", "qwen3")
LONG = 32
LONGEST_SILENCE_SECONDS = 15


@dataclass(frozen=True)
class Vllm:
    name: str = "vllm"
    core: str = "EngineCore"

    def start(self, reasons):
        if reasons:
            return gpu_engines.vllm(reasoning_folder(), REASONING_PARSER)
        return gpu_engines.vllm(extra_args=("--structured-outputs-config", TERSE))

    def abort(self, url):
        requests.post(f"{url}/pause?mode=abort", timeout=60).raise_for_status()
        requests.post(f"{url}/resume", timeout=60).raise_for_status()

    def running(self, url):
        lines = requests.get(f"{url}/metrics", timeout=60).text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith("vllm:num_requests_running"))


@dataclass(frozen=True)
class Sglang:
    name: str = "sglang"
    core: str = "scheduler"

    def start(self, reasons):
        if reasons:
            return gpu_engines.sglang(reasoning_folder(), REASONING_PARSER)
        return gpu_engines.sglang(extra_args=("--constrained-json-disable-any-whitespace",))

    def abort(self, url):
        requests.post(f"{url}/abort_request", json={"abort_all": True}, timeout=60).raise_for_status()

    def running(self, url):
        return sum(rank["num_running_reqs"] for rank in requests.get(f"{url}/v1/loads", timeout=60).json()["loads"])


class Cluster:
    """The engine and a spare behind one proxy. The spare is drained until a test needs it."""

    def __init__(self, engine, server, spare, stack):
        self.engine, self.server, self.spare, self.stack = engine, server, spare, stack

    def set_spare(self, action):
        path = f"/admin/api/backends/{Backend(backend_url=self.spare.url).id}/{action}"
        self.stack.post(path, {}, key="admin-key").raise_for_status()
        wait_until(lambda: any(b.get("drained") for b in self.stack.backends()) == (action == "drain"))

    def ready(self):
        self.stack.wait_ready().wait_idle(60)
        self.set_spare("drain")
        return self


@pytest.fixture(scope="module", params=[Vllm(), Sglang()], ids=lambda engine: engine.name)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def servers(engine):
    """By whether their model reasons."""
    with contextlib.ExitStack() as running:
        with ThreadPoolExecutor() as pool:
            plain, reasoning = pool.map(running.enter_context, (engine.start(False), engine.start(True)))
        yield {False: plain, True: reasoning}


@pytest.fixture(scope="module")
def spare():
    with reasoning_llama_server(4) as server:
        yield server


@pytest.fixture(scope="class")
def _cluster(engine, servers, spare, request, tmp_path_factory):
    server = servers[request.cls.reasons]
    with Rig(tmp_path_factory) as rig:
        yield Cluster(engine, server, spare, rig.stack(server, spare, slots=4, **SETTINGS))


@pytest.fixture
def cluster(_cluster):
    return _cluster.ready()


def direct(cluster, **fields):
    body = {"model": MODEL, "messages": [{"role": "user", "content": QUESTION}], "temperature": 0, **fields}
    return requests.post(f"{cluster.server.url}/v1/chat/completions", json=body, timeout=120).json()


def long_plain_reply(stack):
    body = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": LONG, "ignore_eos": True}
    return requests.post(f"{stack.url}/v1/chat/completions", json=body | {"temperature": 0}, timeout=600)


def survives(cluster, background, death, question=QUESTION, ignore_eos=True):
    """Two streams and a plain request run when `death` comes, and all three must end whole."""
    stack, under_way, times = cluster.stack, threading.Semaphore(0), ([], [])

    def stream(moments):
        def note(thought):
            moments.append(time.monotonic())
            if len(moments) == 5:
                under_way.release()

        return hear(stack, "openai", question, LONG, note, ignore_eos=ignore_eos)

    plain = background(long_plain_reply, stack)
    streams = [background(stream, moments) for moments in times]
    assert all(under_way.acquire(timeout=120) for _ in streams)
    cluster.set_spare("resume")
    death()
    for thought in (future.result() for future in streams):
        assert (thought.error, thought.ending) == (None, "length")
        assert thought.tokens[1] == LONG
        assert logged(stack, thought.id)["attempts"] != "1"
    reply = plain.result()
    assert reply.json()["usage"]["completion_tokens"] == LONG
    assert logged(stack, reply.headers["X-Request-Id"])["attempts"] != "1"
    silence = max(later - sooner for moments in times for sooner, later in itertools.pairwise(moments))
    print(f"{cluster.engine.name}: the longest silence was {silence:.1f} s")
    assert silence <= LONGEST_SILENCE_SECONDS


class TestWithAReasoningModel:
    reasons = True

    def test_it_is_recognised(self, cluster):
        assert cluster.engine.name in cluster.stack.get("/admin/api/overview", key="admin-key").text

    def test_a_plain_chat_equals_the_engines_own(self, cluster):
        reply = cluster.stack.chat(QUESTION, max_tokens=8, temperature=0).json()
        assert reply["choices"][0]["message"] == direct(cluster, max_tokens=8)["choices"][0]["message"]

    def test_a_stream_holds_no_usage_that_was_not_asked_for(self, cluster):
        chunks = list(events(cluster.stack.chat(QUESTION, max_tokens=6, stream=True)))
        assert chunks[-1] == "[DONE]"
        assert not any(chunk.get("usage") for chunk in chunks[:-1])

    def test_reasoning_tokens_are_counted(self, cluster):
        body = {"input": QUESTION, "max_output_tokens": 16, "temperature": 0}
        assert (
            cluster.stack.post("/v1/responses", body).json()["usage"]["output_tokens_details"]["reasoning_tokens"] == 16
        )

    def test_a_count_equals_the_prompt_that_is_charged(self, cluster):
        counted = cluster.stack.post("/tokenize", {"messages": [{"role": "user", "content": QUESTION}]}).json()
        assert counted["count"] == direct(cluster, max_tokens=1)["usage"]["prompt_tokens"]

    def test_a_partial_reply_is_counted_too(self, cluster):
        messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "January"}]
        flags = {"continue_final_message": True, "add_generation_prompt": False}
        assert "estimated" not in cluster.stack.post("/tokenize", {"messages": messages, **flags}).json()

    def test_a_hang_up_stops_the_engine_and_is_charged_in_full(self, cluster):
        response = cluster.stack.chat(QUESTION, max_tokens=1500, ignore_eos=True, stream=True, stream_interval=50)
        for number, _ in enumerate(events(response)):
            if number == 20:
                break
        response.close()
        assert 20 <= int(logged(cluster.stack, response.headers["X-Request-Id"])["tokens"]) < 50
        wait_until(lambda: cluster.engine.running(cluster.server.url) == 0, "the engine to stop", 30)

    def test_its_load_can_be_read(self, cluster):
        config = Backend(backend_url=cluster.server.url)
        adapter = adapter_for(config, Transport(config))
        adapter.describe()
        with cluster.stack.chat(QUESTION, max_tokens=1500, ignore_eos=True, stream=True):
            wait_until(lambda: adapter.load().running == 1, "the request to show in its load", 90)

    def test_a_limit_that_does_not_fit_is_lowered(self, cluster):
        body = {"messages": [{"role": "user", "content": "1234567890" * 30}], "max_tokens": 32000}
        assert cluster.stack.post("/v1/messages", body | {"stop_sequences": [" ", ",", "e", "1"]}).status_code == 200

    def test_a_prompt_that_does_not_fit_has_openais_code(self, cluster):
        assert cluster.stack.chat("Hi " * 3000).json()["error"]["code"] == "context_length_exceeded"

    def test_no_limit_on_llama_cpps_route_is_not_16_tokens(self, cluster):
        body = {"prompt": "1, 2, 3, 4,", "n_predict": -1, "temperature": 0, "stop": ["12"]}
        assert "11" in cluster.stack.post("/completion", body).json()["content"]

    def test_keys_do_not_share_a_cache(self, cluster):
        def cached(key):
            usage = cluster.stack.chat("A secret. " * 30, key=key, max_tokens=1).json()["usage"]
            return (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)

        assert [cached(key) > 0 for key in ("ada-key", "bob-key", "ada-key")] == [False, False, True]

    @pytest.mark.parametrize("prompt", [[1000000], [[5], [1000000]], [-1]])
    def test_a_token_that_does_not_exist_is_refused(self, cluster, prompt):
        assert cluster.stack.post("/v1/completions", {"prompt": prompt, "max_tokens": 1}).status_code == 400
        assert cluster.stack.post("/v1/completions", {"prompt": [504, 3575], "max_tokens": 1}).status_code == 200

    @pytest.mark.parametrize(
        "fields",
        [
            {"kv_transfer_params": {"a": 1}, "ec_transfer_params": {"a": 1}},
            {"routed_dp_rank": 7, "session_id": "theirs", "return_hidden_states": True},
        ],
        ids=["transfers", "routing"],
    )
    def test_a_harmful_field_has_no_effect(self, cluster, fields):
        reply = cluster.stack.chat(QUESTION, max_tokens=2, temperature=0, **fields).json()
        assert reply["choices"] == direct(cluster, max_tokens=2)["choices"]

    def test_alternatives_are_bounded(self, cluster):
        if cluster.engine.name == "vllm":
            pytest.skip("the stand-in worker computes no logprobs")
        reply = cluster.stack.chat(max_tokens=1, logprobs=True, top_logprobs=49000).json()
        assert len(reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) == 20

    @pytest.mark.parametrize(("dialect", "stage"), [("anthropic", "reasoning"), ("openai", "answer")])
    def test_an_aborted_reply_goes_on_as_if_undisturbed(self, cluster, dialect, stage):
        aborts = [cluster.engine.abort]

        def abort_once(thought):
            if len(getattr(thought, stage)) > 10 and aborts:
                aborts.pop()(cluster.server.url)

        thought = hear(cluster.stack, dialect, QUESTION, 40, abort_once)
        assert logged(cluster.stack, thought.id)["attempts"] != "1"
        assert "reasoning_not_resumed" not in history(cluster.stack, thought.id)
        assert thought == hear(cluster.stack, dialect, QUESTION, 40)

    def test_a_frozen_engine_gives_up_its_requests(self, cluster, background):
        try:
            survives(cluster, background, lambda: os.killpg(cluster.server.process.pid, signal.SIGSTOP))
        finally:
            os.killpg(cluster.server.process.pid, signal.SIGCONT)

    def test_the_death_of_its_core(self, cluster, background):
        children = psutil.Process(cluster.server.process.pid).children(recursive=True)
        core = next(child for child in children if cluster.engine.core in " ".join(child.cmdline()))
        survives(cluster, background, core.kill)


class TestWithAPlainModel:
    reasons = False

    def test_a_forced_tool_becomes_anthropics_tool_use(self, cluster):
        tool = {"name": "weather", "input_schema": WEATHER["parameters"], "strict": True}
        body = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": CALL_TOKENS, "temperature": 0}
        choice = {"type": "tool", "name": "weather", "disable_parallel_tool_use": True}
        reply = cluster.stack.post("/v1/messages", body | {"tools": [tool], "tool_choice": choice})
        assert dig(reply.json(), "content", -1, "input") in ({"unit": "C"}, {"unit": "F"}), reply.text
        assert reply.json()["stop_reason"] == "tool_use"

    def test_a_streamed_call_equals_the_engines_own(self, cluster, background):
        tools = {"tools": [{"type": "function", "function": WEATHER}], "tool_choice": "required"}
        fields = tools | {"parallel_tool_calls": False, "max_tokens": CALL_TOKENS, "temperature": 0}
        theirs = background(direct, cluster, **fields)
        with cluster.stack.openai().chat.completions.stream(
            model=MODEL, messages=[{"role": "user", "content": QUESTION}], **fields
        ) as stream:
            [ours] = stream.get_final_completion().choices[0].message.tool_calls
        [call] = theirs.result()["choices"][0]["message"]["tool_calls"]
        assert (ours.function.name, json.loads(ours.function.arguments)) == (
            "weather",
            json.loads(call["function"]["arguments"]),
        )

    def test_sigterm(self, cluster, background):
        """vLLM leaves its requests hanging. SGLang tries to finish them."""
        if cluster.engine.name == "sglang":
            streams = [background(hear, cluster.stack, "openai", QUESTION, LONG, ignore_eos=True)]
            plain = background(long_plain_reply, cluster.stack)
            wait_until(lambda: cluster.engine.running(cluster.server.url) == 2, "both requests to run", 60)
            cluster.set_spare("resume")
            cluster.server.process.terminate()
            assert streams[0].result().tokens[1] == plain.result().json()["usage"]["completion_tokens"] == LONG
        else:  # with ignore_eos the spare would have to write the same answer again, and its template differs
            survives(cluster, background, cluster.server.process.terminate, "Tell a long story.", ignore_eos=False)
