"""Sessions that outgrow an engine's cache, as their clients and the admin see them."""

import threading

import anthropic
import pytest

from tests.front.monitoring.figures import ADMIN_KEY, once, overview, samples
from tests.support.clients import read_until, send_raw
from tests.support.waiting import wait_until

KEYS = [{"name": name, "key": f"{name}-key"} for name in ("ann", "bob", "cy")]
TOOL_CALL = [{"index": 0, "id": "c", "type": "function", "function": {"name": "run", "arguments": "{}"}}]
VLLM_METRICS = b"""\
vllm:cache_config_info{block_size="16",enable_prefix_caching="%b",engine="0",%b,num_gpu_blocks="1000"} 1.0
vllm:cache_config_info{block_size="16",enable_prefix_caching="%b",engine="1",%b,num_gpu_blocks="1000"} 1.0
"""


def document(name):
    return f"{name:4}" * 40_000  # tokens, so that two fit


def messages(name, *later):
    turns = [[{"role": "assistant", "content": "Done."}, {"role": "user", "content": text}] for text in later]
    return [{"role": "user", "content": document(name)}, *(message for turn in turns for message in turn)]


@pytest.fixture
def cluster(rig, background):
    """Bob's turn runs until the test ends. Any other calls a tool."""
    backend, gate = rig.backend(), threading.Event()

    def script(call):
        if call.text.startswith("bob"):
            call.wait(gate)
        call.send("", role="assistant")
        call.wait(seconds=1.5 if len(call.body["messages"]) == 1 and len(call.text) > 1000 else 0)  # it reads
        call.send(tool_calls=TOOL_CALL)
        call.send(finish="tool_calls")
        call.send_usage(len(call.text) // 4, 10)
        call.end()

    backend.script = script
    entry = {"backend_url": backend.url, "name": "gpu", "concurrent_gens": 8, "cache_tokens": 100_000}
    stack = rig.stack(entry, keys=KEYS, admin_key=ADMIN_KEY, timeouts={"keep_alive": 0.2}, fronts=2)
    bob = background(lambda: stack.chat(messages=messages("bob"), key="bob-key", stream=True).text)
    wait_until(lambda: backend.open_calls, "Bob's turn")
    yield stack
    gate.set()
    bob.result()


def cy_in_line(stack):
    body = {"messages": messages("cy"), "stream": True}
    connection = send_raw(stack.url, "/v1/chat/completions", body, {"Authorization": "Bearer cy-key"})
    assert b": queue position=1 " in read_until(connection, b"state=cache")
    return connection


def chat_turns(stack):
    for front, later in enumerate([(), ("The result",)]):
        yield stack.chat(messages=messages("ann", *later), key="ann-key", stream=True, front=front).text


def anthropic_turns(stack):
    client = anthropic.Anthropic(base_url=stack.url, api_key="ann-key", max_retries=0, timeout=20)
    for later in [(), ("The result",)]:
        yield client.messages.create(model="m", max_tokens=99, messages=messages("ann", *later))


def stored_turns(stack):
    client = stack.openai("ann-key")
    yield (first := client.responses.create(model="m", input=document("ann")))
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "The result"}
    yield client.responses.create(model="m", input=[result], previous_response_id=first.id)


@pytest.mark.parametrize("turns", [chat_turns, anthropic_turns, stored_turns])
def test_a_session_goes_on_past_one_that_waits_for_room_and_so_does_a_chat(cluster, turns):
    next(ann := turns(cluster))
    with cy_in_line(cluster):
        next(ann)
        assert "tool_calls" in cluster.chat(key="cy-key", stream=True).text
        assert [each["state"] for each in cluster.get("/v1/queue", key="cy-key").json()["data"]] == ["cache"]


def test_the_admin_sees_who_holds_the_cache_and_who_waits_for_it(cluster):
    next(chat_turns(cluster))
    with cy_in_line(cluster) as cy:
        state, figures = overview(cluster), samples(cluster)
        held = [
            (each["client"], each["state"], round(each["tokens"], -3))
            for each in state["backends"][0]["cache"]["sessions"]
        ]
        assert held == [("key:bob", "running", 41_000), ("key:ann", "held", 40_000)]
        assert [(each["client"], each["reason"]) for each in state["queue"]["requests"]] == [("key:cy", "cache")]
        assert figures["backend_cache_size_tokens", "gpu"] == 100_000
        assert figures["backend_cache_session_tokens", "gpu", "held"] == 40_010
        read_until(cy, b"[DONE]")  # Ann does not come back
    (entry,) = once(lambda: cluster.get("/admin/api/requests?client=key:cy", key=ADMIN_KEY).json()["requests"], bool)
    assert entry["waits"]["cache"] > 3


@pytest.mark.parametrize(
    ("owner", "route", "answer", "tokens"),
    [
        ("vllm", "/metrics", VLLM_METRICS % ((b"True", b'kv_cache_size_tokens="7000"') * 2), 14_000),
        ("vllm", "/metrics", VLLM_METRICS % ((b"True", b'kv_cache_size_tokens="None"') * 2), 16_000),
        ("vllm", "/metrics", VLLM_METRICS % ((b"False", b'kv_cache_size_tokens="7000"') * 2), None),
        ("vllm", "/metrics", b"vllm:cache_config_info{broken", None),
        ("sglang", "/v1/loads", {"loads": [{"max_total_num_tokens": 5000}] * 2}, 10_000),
        ("llamacpp", "/props", {"default_generation_settings": {"n_ctx": 4096}, "total_slots": 4}, 4096),
        ("llamacpp", "/props", {"default_generation_settings": {"n_ctx": 4096}, "total_slots": 2}, 8192),
    ],
    ids=["vLLM's ranks", "an older vLLM", "no prefix cache", "a broken answer", "SGLang", "one pool", "a pool each"],
)
def test_the_size_of_a_cache_is_read_from_its_engine(rig, owner, route, answer, tokens):
    backend = rig.backend(owner=owner)
    backend.routes[route] = lambda call: call.json(answer)
    cache = overview(rig.stack(backend, slots=2, admin_key=ADMIN_KEY))["backends"][0]["cache"]
    assert (cache and cache["tokens"]) == tokens


def test_a_wait_that_cannot_end_in_time_is_refused_early(rig, background):
    backend = rig.backend()
    backend.script = lambda call: (call.wait(seconds=0.15), call.count())
    entry = {"backend_url": backend.url, "concurrent_gens": 8, "cache_tokens": 3000}
    stack = rig.stack(entry, timeouts={"queue": 3}, limits={"requests_per_minute": None})
    replies = [background(stack.chat, f"{number:4}" * 2000) for number in range(70)]
    early = [reply.result() for reply in replies if "caches are full" in reply.result().text]
    assert len(early) > 10
    assert {reply.status_code for reply in early} == {503}
    assert all(reply.elapsed.total_seconds() < 3.5 and 1 < int(reply.headers["Retry-After"]) < 15 for reply in early)


def test_questions_on_one_document_run_together_though_it_fills_half_the_cache(rig, background):
    backend, gate = rig.backend(), threading.Event()
    backend.script = lambda call: (call.wait(gate), call.count())
    stack = rig.stack({"backend_url": backend.url, "concurrent_gens": 32, "cache_tokens": 100_000})
    replies = [background(stack.chat, f"{'word ' * 35_000} Question {number}?") for number in range(24)]
    wait_until(lambda: len(backend.open_calls) == 24, "all the questions")
    gate.set()
    assert all(reply.result().ok for reply in replies)


def test_a_prompt_that_fits_no_context_is_not_kept_in_line_for_its_error(rig, background):
    backend, gate = rig.backend(context=50_000), threading.Event()
    stack = rig.stack({"backend_url": backend.url, "concurrent_gens": 8, "cache_tokens": 60_000})
    backend.script = lambda call: (call.wait(gate), call.count())
    first = background(stack.chat, document("bob"), seed=1)
    wait_until(lambda: backend.open_calls, "the first request")
    backend.script = lambda call: call.json({"error": {"message": "Too long."}}, 400)
    assert stack.chat("word " * 100_000).status_code == 400
    gate.set()
    assert first.result().ok


def test_a_slow_engine_is_measured_by_short_plain_replies_too(rig):
    def script(call):
        call.wait(seconds=1)
        choice = {"index": 0, "message": {"role": "assistant", "tool_calls": TOOL_CALL}, "finish_reason": "tool_calls"}
        call.json({"choices": [choice], "usage": {"prompt_tokens": 200, "completion_tokens": 9}})

    backend = rig.backend()
    backend.script = script
    stack = rig.stack({"backend_url": backend.url, "concurrent_gens": 8, "cache_tokens": 300})
    assert stack.chat("ann " * 200, max_tokens=9).ok
    assert int(stack.chat("bob " * 200, max_tokens=9).headers["X-Queue-Wait-Ms"]) > 500
