"""A seeded fuzz of the dialects' translators. It blows up parts of a valid request, and measures what that costs.

`python -m bench.inflation FIRST_SEED COUNT` prints a line of JSON for each seed. It runs under a cap on its memory.
"""

import itertools
import json
import random
import re
import resource
import sys
import time
from pathlib import Path

from llm_server.api.anthropic import request as anthropic
from llm_server.api.fastchat import request as fastchat
from llm_server.api.ollama import request as ollama
from llm_server.api.responses import request as responses
from llm_server.api.responses.reply import ResponseWriter
from llm_server.api.textgen import request as textgen
from llm_server.gateway.prompt_size import prefix_hashes, read_prompt
from llm_server.protocol.errors import ApiError
from llm_server.protocol.fields import parse_object
from llm_server.protocol.request import check_request
from llm_server.runtime.memory import keep_memory_flat
from llm_server.runtime.pacing import HUGE_BYTES

CAP_BYTES = 1500 * 2**20
LARGEST_BODY = 32 * 2**20
COUNTS = (900, 1900, 3900, 9900, 45_000, 95_000, 290_000, 1_000_000)  # each is just under one limit or another
LENGTHS = (250, 300_000, 4_000_000, 30_000_000)
UNITS = ("a", "a ", "1,", "[", "[],", "{}", '"', "\\\\", "\\ud800", "\ud800", "🙂", "<|llm-server:user|>:")

SCHEMA = {"type": "object", "properties": {"path": {"type": "string", "enum": ["a"]}}}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA}
IMAGE = "data:image/png;base64,AAAA"
SAMPLERS = {"stop": ["s"], "logit_bias": {"1": 0.5}, "temperature": 0.5}


def _of_responses(body):
    chat, plan = responses.to_chat(body, False)
    ResponseWriter("0", "m", 0, body, plan)
    return "chat", chat


# Each dialect's translator, and a request that has every list and text that the translator reads.
DIALECTS = {
    "chat": (
        lambda body: ("chat", body),
        {
            "messages": [
                {"role": "user", "content": ["t", {"type": "image_url", "image_url": {"url": IMAGE}}]},
                {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": '{"a":[1]}'}}]},
                {"role": "tool", "content": "r"},
            ],
            "tools": [{"type": "function", "function": FUNCTION}],
            **SAMPLERS,
        },
    ),
    "completion": (lambda body: ("completion", body), {"prompt": [[1], "p"], "n": 8, **SAMPLERS}),
    "embedding": (lambda body: ("embedding", body), {"input": [[1], "t"]}),
    "rerank": (lambda body: ("rerank", body), {"query": "q", "documents": ["d", {"text": "d"}]}),
    "image": (lambda body: ("image", body), {"prompt": "p", "extra": {"list": ["t"]}}),
    "anthropic": (
        lambda body: ("chat", anthropic.to_chat(body, False)),
        {
            "max_tokens": 1,
            "system": [{"type": "text", "text": "s"}],
            "messages": [
                {"role": "user", "content": [{"type": "search_result", "title": "t", "source": "s", "content": "c"}]},
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "t"},
                        {"type": "tool_use", "id": "c", "name": "f", "input": {"a": ["t"]}},
                    ],
                },
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "r"}]},
            ],
            "tools": [
                {"name": "f", "input_schema": SCHEMA, "input_examples": [{}]},
                {"type": "memory_20250818", "name": "m"},
            ],
            "stop_sequences": ["s"],
        },
    ),
    "responses": (
        _of_responses,
        {
            "instructions": "i",
            "input": [
                {"role": "user", "content": [{"type": "input_image", "image_url": IMAGE}]},
                {"type": "reasoning", "summary": [{"text": "t"}]},
                {"type": "function_call", "call_id": "c", "name": "f", "namespace": "n", "arguments": '{"a":[1]}'},
                {"type": "function_call_output", "call_id": "c", "output": "r"},
                {
                    "type": "tool_search_output",
                    "tools": [{"type": "namespace", "name": "s", "tools": [{"type": "shell"}]}],
                },
            ],
            "tools": [
                {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]},
                {"type": "custom", "name": "g", "format": {"definition": "d"}},
            ],
            "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
            "metadata": {"k": "v"},
        },
    ),
    "ollama": (
        lambda body: ("chat", ollama.read_chat(body)),
        {
            "messages": [
                {"role": "user", "content": "t", "images": ["AAAA"]},
                {"role": "assistant", "thinking": "t", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]},
                {"role": "tool", "tool_name": "other", "content": "r"},
            ],
            "tools": [{"function": FUNCTION}],
            "options": SAMPLERS,
        },
    ),
    "ollama-generate": (ollama.read_generate, {"prompt": "p", "system": "s", "images": ["AAAA"], "format": SCHEMA}),
    "textgen": (
        textgen.read_generation,
        {"prompt": "p", "memory": "m", "custom_token_bans": "1", "dry_sequence_breakers": '["a"]', **SAMPLERS},
    ),
    "fastchat": (lambda body: fastchat.read_generation(body)[:2], {"prompt": "<|llm-server:user|>: t", "stop": ["s"]}),
}


def _places(parent, path=()):
    for key, value in parent.items() if isinstance(parent, dict) else enumerate(parent):
        if key not in ("type", "role") and isinstance(value, str | list | dict):
            yield (*path, key)
            if not isinstance(value, str):
                yield from _places(value, (*path, key))


def _blow_up(value, draw, room):
    """A larger form of the value, of about `room` bytes at most."""
    if isinstance(value, str):
        unit = draw.choice(UNITS)
        middle = unit * (min(draw.choice(LENGTHS), room) // (len(json.dumps(unit)) - 2))
        return draw.choice([middle, value + middle, f'{{"a":[{middle}0]}}'])
    if isinstance(value, dict):
        return value | {str(number): 0.5 for number in range(min(draw.choice(COUNTS), room // 14))}
    entries = draw.choice([value, [draw.choice(value)]])
    count = max(1, min(draw.choice(COUNTS) // len(entries), room // len(json.dumps(entries))))
    text = json.dumps(entries)[1:-1]
    if count > 50_000 or draw.random() < 0.3:
        return value + entries * count
    distinct = re.sub(r'("(?:name|id|call_id|tool_use_id)": "\w)', r"\1#", text)
    return value + json.loads(f"[{','.join(distinct.replace('#', str(number), 9) for number in range(count))}]")


def inflated(seed, room=LARGEST_BODY):
    """The dialect's name, the places that were blown up, and the body."""
    draw = random.Random(seed)
    name = draw.choice([*DIALECTS, *["chat", "anthropic", "responses", "ollama"] * 3])
    body = json.loads(json.dumps(DIALECTS[name][1]))
    paths = sorted(draw.sample(list(_places(body)), draw.choice([1, 2])), key=len, reverse=True)
    for *steps, last in paths:
        parent = body
        for step in steps:
            parent = parent[step]
        parent[last] = _blow_up(parent[last], draw, int(room * 0.9) // len(paths))
    return name, [".".join(map(str, path)) for path in paths], json.dumps(body, separators=(",", ":")).encode()


def translate(name, body):
    """All that a front does with a parsed body. Returns the bytes that would wait in the queue."""
    request = check_request(*DIALECTS[name][0](body), None, False)
    prompt = read_prompt(request)
    prompt.fewest_tokens(), prompt.likely_tokens(), prefix_hashes(request, prompt, "m")
    return request.packed().size


def _megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measure(seed):
    name, places, data = inflated(seed)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, moments, size, refusal = _megabytes("VmRSS"), [time.process_time()], 0, None
    try:
        body = parse_object(data)
        moments += [time.process_time()] if len(data) > HUGE_BYTES else []  # others are served in between
        size = translate(name, body)
    except ApiError as error:
        refusal = error.message[:100]
    moments.append(time.process_time())
    seconds = max(later - earlier for earlier, later in itertools.pairwise(moments))
    costs = {"seconds": round(seconds, 3), "megabytes": round(_megabytes("VmHWM") - before), "becomes": size}
    return {"seed": seed, "dialect": name, "places": places, "sent": len(data), **costs, "refusal": refusal}


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))
    keep_memory_flat()
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        print(json.dumps(measure(seed)), flush=True)
