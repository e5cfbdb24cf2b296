"""Properties of the pure translators: any request, and any way in which an engine cuts up its reply."""

import contextlib
import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_server.api.anthropic import request as anthropic
from llm_server.api.anthropic.reply import MessageWriter, Prompt
from llm_server.api.content_blocks.blocks import PartReader
from llm_server.api.content_blocks.call_ids import CallIds
from llm_server.api.ollama import generate_context
from llm_server.api.ollama import request as ollama
from llm_server.api.responses import request as responses
from llm_server.api.responses.reply import ReplyPlan, ResponseWriter
from llm_server.api.responses.tools import Toolbox
from llm_server.protocol import jsonio, sse
from llm_server.protocol.errors import ApiError, MalformedOutput
from llm_server.protocol.request import check_request
from llm_server.protocol.usage import Usage
from tests.front.dialects.chat_scripts import chat_call, fragment

TEXT = {"type": "text", "text": "a"}
BASH = {"type": "bash_20250124", "name": "bash", "input_examples": [{}]}
COMMON = {"model": "m", "stream": True, "temperature": 1, "chat_template_kwargs": {"a": 1}}
MESSAGES = COMMON | {
    "max_tokens": 5,
    "system": [TEXT],
    "messages": [
        {
            "role": "user",
            "content": [
                {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}},
                {"type": "document", "title": "t", "source": {"type": "content", "content": [TEXT]}},
                {"type": "document", "source": {"type": "base64", "data": "AA"}},
                {"type": "search_result", "title": "t", "source": "s", "content": [TEXT]},
            ],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "a"},
                {"type": "tool_use", "id": "c", "name": "f", "input": {}},
            ],
        },
        {"role": "system", "content": [TEXT, {"type": "tool_addition", "tool": {"definition": BASH}}]},
        {"role": "assistant", "content": [{"type": "compaction", "content": "", "tool_changes": []}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [TEXT], "is_error": True}]},
    ],
    "tools": [{"type": "custom", "name": "f", "description": "d", "input_schema": {}, "strict": True}],
    "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 5},
    "stop_sequences": ["a"],
    "metadata": {"user_id": "u"},
    "output_config": {"effort": "low", "format": {"schema": {}}},
}
RESPONSES = COMMON | {
    "max_output_tokens": 5,
    "instructions": "a",
    "input": [
        {"role": "user", "content": [TEXT, {"type": "input_image", "image_url": "data:,", "detail": "low"}]},
        {"type": "agent_message", "content": [TEXT, {"type": "encrypted_content", "encrypted_content": "a"}]},
        {"type": "reasoning", "summary": [TEXT], "content": [TEXT]},
        {"type": "function_call", "call_id": "c", "namespace": "n", "name": "f", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "d", "name": "g", "input": "a"},
        {"type": "function_call_output", "call_id": "c", "output": [TEXT, {"type": "input_file", "file_data": "AA"}]},
        {"type": "tool_search_call", "call_id": "e", "execution": "client", "arguments": {"query": "a"}},
        {"type": "tool_search_output", "call_id": "e", "tools": [{"type": "function", "name": "h"}]},
        {"type": "compaction", "encrypted_content": "a"},
        {"type": "configuration_update", "reasoning": {"effort": "low"}},
    ],
    "tools": [
        {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f", "parameters": {}}]},
        {"type": "custom", "name": "g", "description": "d", "format": {"definition": "a"}},
        {"type": "tool_search", "execution": "client", "parameters": {}},
        {"type": "shell", "environment": {"type": "local"}},
    ],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "g"}]},
    "parallel_tool_calls": True,
    "reasoning": {"effort": "low"},
    "text": {"format": {"type": "json_schema", "name": "n", "schema": {}, "strict": True}},
}
OLLAMA = {
    "model": "m",
    "options": {"num_predict": 5, "stop": ["a"]},
    "format": {"type": "object"},
    "think": "low",
    "logprobs": True,
    "top_logprobs": 2,
}
OLLAMA_CHAT = OLLAMA | {
    "messages": [
        {"role": "user", "content": "a", "images": ["AA"]},
        {"role": "assistant", "thinking": "a", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": {}}}]},
        {"role": "tool", "content": "a", "tool_name": "f", "tool_call_id": "c"},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "description": "d", "parameters": {}}}],
}
CONTEXT = generate_context.pack([{"role": "user", "content": "a"}], "b")
OLLAMA_GENERATE = OLLAMA | {"prompt": "a", "system": "a", "images": ["AA"], "context": CONTEXT}
TRANSLATORS = {
    "ollama-chat": (OLLAMA_CHAT, ollama.read_chat),
    "ollama-generate": (OLLAMA_GENERATE, lambda body: ollama.read_generate(body)[1]),
    "anthropic": (MESSAGES, lambda body: anthropic.to_chat(body, False)),
    "responses": (RESPONSES, lambda body: responses.to_chat(body, False)[0]),
}
WRONG = (None, True, -1, 1.5, 10**30, float("inf"), "", "\ud800", "text", [], [None], ["a"], [{}], {}, {"type": []})
ANY_JSON = st.recursive(
    st.sampled_from(WRONG) | st.sampled_from(["user", "assistant", "tool_result", "function", "message"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "text", "content"]), inner),
    max_leaves=4,
)


def paths(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from paths(child, (*path, key))


def replaced(body, path, value):
    if not path:
        return value
    changed = copy.copy(body)
    changed[path[0]] = replaced(body[path[0]], path[1:], value)
    return changed


def refusal(translate, body):
    try:
        jsonio.dumps(check_request("chat", translate(body), None, False).body)
    except ApiError as error:
        assert error.status == 400
        return error
    return None


@pytest.mark.parametrize("dialect", TRANSLATORS)
def test_one_wrong_value_is_served_or_refused_by_name(dialect):
    body, translate = TRANSLATORS[dialect]
    assert refusal(translate, body) is None
    for path in paths(body):
        for value in WRONG:
            if error := refusal(translate, replaced(body, path, value)):
                assert error.param.startswith((path[0], "tool_choice", *OLLAMA["options"])), (
                    path,
                    value,
                    error.message,
                )


@pytest.mark.parametrize("dialect", TRANSLATORS)
@given(data=st.data())
def test_many_wrong_values_never_crash_a_translator(dialect, data):
    body, translate = TRANSLATORS[dialect]
    for _ in range(3):
        body = replaced(body, data.draw(st.sampled_from(list(paths(body)))), data.draw(ANY_JSON))
    error = refusal(translate, body)
    assert error is None or error.param in error.message


def test_a_mistyped_reply_is_the_backends_fault():
    delta = {"content": "a", "reasoning": "b", **fragment(0, "{}", "c", "f")}
    chunk = {"choices": [{"delta": delta, "message": delta, "finish_reason": "stop", "stop_reason": "a"}]}
    for path in paths(chunk):
        for value in WRONG:
            broken = replaced(chunk, path, value)
            for writer in (
                MessageWriter("1", "m", {}, Prompt()),
                ResponseWriter("1", "m", 0, {}, ReplyPlan(Toolbox())),
            ):
                with contextlib.suppress(MalformedOutput):
                    assert writer.events(sse.event(broken)) + writer.end(Usage())
                with contextlib.suppress(MalformedOutput):
                    assert writer.whole(broken, Usage())
                assert b"failed" in writer.error(ApiError(502, "failed"))


def read(deltas):
    """Each part as (name, id, text), checking that no two are ever open together."""
    reader, parts, current = PartReader(CallIds("1")), [], None
    steps = [step for delta in deltas for step in reader.feed({"choices": [{"delta": delta}]})]
    for step, part, text in (*steps, *reader.finish()):
        assert current is (None if step == "open" else part)
        current = None if step == "close" else part
        if step == "open":
            parts.append([part.name, part.engine_id, ""])
        parts[part.index][2] += text
    assert current is None
    return parts


@given(st.lists(st.dictionaries(st.text("a}"), st.text('}"\\é')), min_size=1, max_size=4), st.randoms())
def test_calls_come_out_whole_however_they_interleave(inputs, random):
    texts = [json.dumps(value) for value in inputs]
    left, deltas = dict(enumerate(texts)), []
    while left:
        index, size = random.choice(list(left)), random.randint(1, 6)
        is_first = len(left[index]) == len(texts[index])
        deltas.append(fragment(index, left[index][:size], *((f"c{index}", "f") if is_first else ())))
        deltas += [{"content": "x"}] * random.randint(0, 1)
        left[index] = left[index][size:]
        left = {index: text for index, text in left.items() if text}
    parts = read(deltas)
    assert sorted(part for part in parts if part[0]) == [["f", f"c{index}", text] for index, text in enumerate(texts)]
    assert "".join(text for name, _, text in parts if not name) == "x" * deltas.count({"content": "x"})


@pytest.mark.parametrize(
    ("deltas", "parts"),
    [
        ([{"tool_calls": [chat_call(name, "f", {})]} for name in "ab"], [["f", "a", "{}"], ["f", "b", "{}"]]),
        ([fragment(0, "", "a", "we"), fragment(0, "{}", None, "ather")], [["weather", "a", "{}"]]),
        ([fragment(0, "{", "a", "f"), fragment(0, "}", "a", "f")], [["f", "a", "{}"]]),
        ([fragment(0, "", None, "f"), fragment(1, "", None, "f")], [["f", "", "{}"], ["f", "", "{}"]]),
        ([fragment(0, {"a": 1}, "a", "f")], [["f", "a", '{"a":1}']]),
    ],
    ids=["no index", "split name", "repeated name", "no id or arguments", "arguments as an object"],
)
def test_other_ways_of_streaming_calls(deltas, parts):
    assert read(deltas) == parts
