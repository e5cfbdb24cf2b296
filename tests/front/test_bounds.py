"""Limits count what a request becomes. Each is stated, lets through what agents send, and refuses by name."""

import json
import re
import signal
import threading

import pytest

from bench.inflation import DIALECTS, inflated, translate
from llm_server.protocol import bounds
from llm_server.protocol.errors import ApiError
from llm_server.protocol.fields import parse_object
from llm_server.queue import redis_keys
from tests.support.installs import REPOSITORY
from tests.support.waiting import wait_until

SETTINGS = {"queue": {"max_mb_per_client": 6}, "timeouts": {"lease": 20}, "limits": {"requests_per_minute": None}}
HI = {"role": "user", "content": "hi"}
SIDES = [HI, {"role": "assistant", "content": "ho"}]


def namespace(name, count):
    tools = [{"type": "function", "name": f"f{number}"} for number in range(count)]
    return {"input": "hi", "tools": [{"type": "namespace", "name": name, "tools": tools}]}


def calling(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


def through(dialect, body):
    return translate(dialect, parse_object(json.dumps(body).encode()))


REFUSED = {
    "100,000 objects and lists": ("chat", lambda: {"messages": [HI], "tools": [{}] * 490_000}),
    "300,000 strings": ("chat", lambda: {"messages": [HI], "extra": [""] * 300_001}),
    "1,100,000 values": ("completion", lambda: {"prompt": [1] * 1_100_002}),
    "3,000,000 backslashes": ("completion", lambda: {"prompt": "\n" * 3_000_001}),
    "300,000 escaped surrogates": ("completion", lambda: {"prompt": "\ud800" * 300_001}),
    "1,000 fields": ("chat", lambda: dict.fromkeys(range(1001))),
    "'messages' may have at most 10,000 messages": ("chat", lambda: {"messages": [HI] * 10_001}),
    "'messages' may have at most 10,000 entries": ("anthropic", lambda: {"messages": SIDES * 5001}),
    "'input' may have at most 10,000": ("responses", lambda: {"input": SIDES * 5001}),
    "'prompt' may have at most 10,000": ("fastchat", lambda: {"prompt": "<|llm-server:user|>:" * 10_001}),
    "10,000 tool calls": (
        "ollama",
        lambda: {"messages": [calling({}) | {"tool_calls": calling("")["tool_calls"] * 5001}] * 2},
    ),
    "50,000 parts": ("chat", lambda: {"messages": [HI | {"content": [""] * 25_001}] * 2}),
    "'images' may have at most 50,000": ("ollama-generate", lambda: {"images": [""] * 50_001}),
    "4,000 tools": ("responses", lambda: namespace("n", 4000)),
    "'tools' may have at most 4,000": ("chat", lambda: {"messages": [HI], "tools": [{}] * 4001}),
    "'tools[0].name' may have at most 256 characters": ("responses", lambda: namespace("n" * 300_000, 5000)),
    "arguments holds too many": ("chat", lambda: {"messages": [calling(json.dumps([[]] * 60_000))] * 2}),
    "'stop' may have at most 1,000": ("chat", lambda: {"messages": [HI], "stop": ["s"] * 1001}),
    "'custom_token_bans' may": ("textgen", lambda: {"prompt": "p", "custom_token_bans": "1," * 50_000}),
    "'logit_bias' may": ("textgen", lambda: {"prompt": "p", "logit_bias": dict.fromkeys(range(50_001), 1)}),
    "'dry_sequence_breakers' may": ("textgen", lambda: {"prompt": "p", "dry_sequence_breakers": "a," * 1001}),
    "counted for each document": ("rerank", lambda: {"query": "q" * 16_000, "documents": ["d"] * 2048}),
}


@pytest.mark.parametrize("words", REFUSED)
def test_past_a_limit_the_refusal_names_it(words):
    dialect, body = REFUSED[words]
    with pytest.raises(ApiError, match=re.escape(words)):
        through(dialect, body())


def test_the_manual_states_every_limit():
    table = (REPOSITORY / "docs/reference/request-limits.md").read_text("utf-8")
    limits = {name: most for name, most in vars(bounds).items() if name.startswith("MAX_")}
    stated = {name: f"{most >> 20} MB" if name.endswith("BYTES") else f"{most:,}" for name, most in limits.items()}
    assert [name for name, most in stated.items() if f"| {most} |" not in table] == []


def test_a_long_session_of_an_agent_with_many_tools_passes():
    schema = {"type": "object", "properties": {f"p{n}": {"type": "string", "description": "d"} for n in range(20)}}
    code = 'rows = [{"a": [1, 2]}, {"b": "\\\\"}]\n' * 12
    turns = [
        [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": f"c{n}", "name": "f", "input": {"text": code}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": f"c{n}", "content": code}]},
        ]
        for n in range(3000)
    ]
    tools = [{"name": f"f{number}", "input_schema": schema} for number in range(1000)]
    messages = [HI, *(message for turn in turns for message in turn)]
    assert through("anthropic", {"max_tokens": 1, "messages": messages, "tools": tools}) > 6000 * len(code)


def test_korean_is_not_taken_for_surrogates():
    assert through("embedding", {"input": ["한" * 1000] * 1000})


def test_punctuation_counts_outside_strings_only():
    assert through("chat", {"messages": [HI | {"content": '\\"[{,' * 400_000}]})
    with pytest.raises(ApiError, match="objects and lists"):  # in UTF-16, one byte of this letter is a quote's
        parse_object(json.dumps({"a": "Ģ", "b": [[]] * 100_001}, ensure_ascii=False).encode("utf-16"))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_fuzz_starts_from_valid_requests(dialect):
    assert through(dialect, DIALECTS[dialect][1])


def test_no_inflated_request_breaks_a_translator_or_grows_out_of_proportion():
    sizes = {}
    for seed in range(200):
        dialect, _, data = inflated(seed, room=30_000)
        try:
            sizes[seed] = translate(dialect, parse_object(data)) / len(data)
        except ApiError as error:
            assert error.status in (400, 413)
    assert len(sizes) > 100
    assert max(sizes.values()) < 40  # a tool that is only named gets its description, and a namespace of 256


def test_logprobs_of_a_prompt_are_counted_as_the_reply_will_have_them(stack):
    asked = {"prompt": [7] * 50_000, "echo": True, "max_tokens": 1}
    assert stack.post("/v1/completions", asked | {"logprobs": 1}).ok
    assert "at most 1,000,000 entries" in stack.post("/v1/completions", asked | {"logprobs": 20}).text


def test_a_text_whose_tokens_would_fill_megabytes_gets_an_estimate(stack, backend):
    backend.routes["/tokenize"] = lambda call: call.json({"tokens": [1, 2]})
    assert stack.post("/tokenize", {"prompt": "a" * 4 * 2**20}).json()["count"] == 2
    assert stack.post("/tokenize", {"prompt": "a" * 5 * 2**20}).json()["estimated"]


def test_a_request_holds_the_room_of_what_it_becomes(stack, backend, background):
    gate, small = threading.Event(), namespace("n" * 256, 3900)  # 0.15 MB, and then 1.5 MB
    backend.script = lambda call: (call.wait(gate), call.count())
    first = background(stack.post, "/v1/responses", small | {"store": False, "instructions": "a" * 3_500_000})
    wait_until(lambda: backend.calls)
    backend.script = lambda call: call.count()
    second = stack.post("/v1/responses", small | {"store": False})
    gate.set()
    assert "queue.max_mb_per_client" in second.text
    assert first.result().ok
    wait_until(lambda: stack.post("/v1/responses", small | {"store": False}).ok, "the room to be given back")


def test_a_request_that_waits_as_objects_holds_their_room(stack, backend, background):
    gate, asked = threading.Event(), []
    backend.routes["/tokenize"] = lambda call: (asked.append(1), call.wait(gate), call.json({"tokens": [1]}))
    first = background(stack.post, "/tokenize", {"prompt": "p", "extra": [[]] * 50_000})  # 0.2 MB, and 9 MB parsed
    wait_until(lambda: asked)
    second = stack.chat()
    gate.set()
    assert "queue.max_mb_per_client" in second.text
    assert first.result().ok


def test_a_body_that_fills_redis_does_not_stay_there(stack, background):
    """The front is held between storing the body and queueing its job, so that only the job is refused."""
    redis, front = stack.redis.client, stack.fronts[0]
    redis.client_pause(20_000, all=False)
    reply = background(stack.chat, "a" * 3 * 2**20)
    try:
        blocked = {"cmd": "setex", "flags": "b"}.items()
        wait_until(lambda: any(blocked <= each.items() for each in redis.client_list()), "the body to reach Redis")
        front.signal_group(signal.SIGSTOP)
        redis.client_unpause()
        wait_until(lambda: redis.keys(redis_keys.BLOB + "*"), "the body to be stored")
        redis.config_set("maxmemory", 1)
        front.signal_group(signal.SIGCONT)
        assert "out of memory" in reply.result().text
        wait_until(lambda: not redis.keys(redis_keys.BLOB + "*"), "the body to be dropped", 5)
    finally:
        front.signal_group(signal.SIGCONT)
        redis.config_set("maxmemory", 0)
