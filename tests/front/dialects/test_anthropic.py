"""Anthropic Messages, through the official client."""

import threading

import anthropic
import pytest

from tests.front.dialects.chat_scripts import (
    IMAGE_PART,
    OVERFLOWS,
    PNG,
    SCHEMA,
    TWO_CALLS,
    answers,
    breaks_off,
    chat_call,
    fragment,
    streams,
)
from tests.support.clients import events
from tests.support.scripted import counting

BACKEND = {"context": 20_000}
SETTINGS = {
    "aliases": {"claude-*": "m"},
    "keys": [{"name": "ann", "key": "ann-secret-key"}],
    "timeouts": {"keep_alive": 0.5},
}
KEY = "ann-secret-key"
HELLO = {"model": "m", "max_tokens": 5, "messages": [{"role": "user", "content": "hello"}]}
TOOLS = [{"name": "weather", "description": "Today's.", "input_schema": SCHEMA}]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}


@pytest.fixture
def client(stack):
    with anthropic.Anthropic(base_url=stack.url, api_key=KEY, max_retries=0, timeout=60) as client:
        yield client


def streamed(client, **fields):
    with client.messages.stream(**HELLO | fields) as stream:
        return stream.get_final_message()


def post(stack, path="/v1/messages", **fields):
    return stack.post(path, HELLO | fields, key=KEY, stream=bool(fields.get("stream")))


def test_plain_and_streamed_replies_agree(client):
    plain = client.messages.create(**HELLO)
    assert plain.id == f"msg_{plain._request_id}"
    for message in (plain, streamed(client)):
        assert [block.text for block in message.content] == [counting(5)]
        assert (message.model, message.stop_reason) == ("m", "max_tokens")
        assert (message.usage.input_tokens, message.usage.output_tokens) == (7, 5)


def test_interleaved_calls_make_a_round_trip(client, backend):
    backend.script = TWO_CALLS
    first = streamed(client, tools=TOOLS)
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("Two cities.", "Let me look.", "tool_use")
    assert [(call.id, call.input) for call in calls] == [("call_a", {"city": "Zürich"}), ("call_b", {"city": "한"})]
    assert (first.usage.input_tokens, first.usage.cache_read_input_tokens) == (12, 8)
    function = {"name": "weather", "description": "Today's.", "parameters": SCHEMA}
    assert backend.calls[0].body["tools"] == [{"type": "function", "function": function}]

    results = [
        {"type": "tool_result", "tool_use_id": "call_a", "content": [{"type": "text", "text": "Rain"}, IMAGE]},
        {"type": "tool_result", "tool_use_id": "call_b", "content": "No such city", "is_error": True},
        {"type": "text", "text": "So?"},
    ]
    history = [*HELLO["messages"], {"role": "assistant", "content": first.content}]
    backend.script = streams("Stay in.")
    second = streamed(client, tools=TOOLS, messages=[*history, {"role": "user", "content": results}])
    assert (second.content[0].text, second.stop_reason) == ("Stay in.", "end_turn")
    assert backend.calls[1].body["messages"][1:] == [
        {
            "role": "assistant",
            "content": "Let me look.",
            "reasoning": "Two cities.",
            "reasoning_content": "Two cities.",
            "tool_calls": [
                chat_call("call_a", "weather", {"city": "Zürich"}),
                chat_call("call_b", "weather", {"city": "한"}),
            ],
        },
        {"role": "tool", "tool_call_id": "call_a", "content": "Rain"},
        {"role": "tool", "tool_call_id": "call_b", "content": "The tool failed.\n\nNo such city"},
        {"role": "user", "content": [IMAGE_PART, {"type": "text", "text": "So?"}]},
    ]


def test_results_follow_in_the_order_of_their_calls(stack, backend):
    calls = [{"type": "tool_use", "id": name, "name": "weather", "input": {}} for name in "ab"]
    contents = {"b": [IMAGE], "a": "Rain", "trimmed": "Snow"}
    results = [{"type": "tool_result", "tool_use_id": name, "content": value} for name, value in contents.items()]
    turns = [{"role": "assistant", "content": calls}, {"role": "user", "content": results}]
    assert post(stack, messages=HELLO["messages"] + turns).status_code == 200
    assert backend.calls[0].body["messages"][2:] == [
        {"role": "tool", "tool_call_id": "a", "content": "Rain"},
        {"role": "tool", "tool_call_id": "b", "content": "The result is the image that follows."},
        {"role": "user", "content": [IMAGE_PART, {"type": "text", "text": "Snow"}]},
    ]


def test_blocks_never_overlap_on_the_wire(stack, backend):
    backend.script = TWO_CALLS
    seen = [event for event in events(post(stack, stream=True, tools=TOOLS)) if event["type"] != "ping"]
    assert [seen[0]["type"], seen[-2]["type"], seen[-1]["type"]] == ["message_start", "message_delta", "message_stop"]
    indexes = [event["index"] for event in seen[1:-2]]
    assert indexes == sorted(indexes)
    edges = [event["type"] for event in seen[1:-2] if "delta" not in event]
    assert edges == ["content_block_start", "content_block_stop"] * 4


def test_arguments_arrive_as_they_are_made(client, backend):
    seen = threading.Event()

    def script(call):
        call.send(**fragment(0, "{}", "call_a", "weather"))
        call.send(**fragment(1, '{"city":', "call_b", "weather"))
        call.wait(seen)
        streams(fragment(1, '"Oslo"}'))(call)

    backend.script = script
    with client.messages.stream(**HELLO, tools=TOOLS) as stream:
        next(event for event in stream if event.type == "input_json" and event.partial_json == '{"city":')
        seen.set()
        assert [block.input for block in stream.get_final_message().content] == [{}, {"city": "Oslo"}]


def test_a_plain_reply_with_calls(client, backend):
    calls = [chat_call("call_a", "weather", {"city": "Oslo"}), chat_call("call_b", "weather", {})]
    backend.script = answers({"content": None, "reasoning_content": "Hm.", "tool_calls": calls})
    message = client.messages.create(**HELLO, tools=TOOLS)
    anthropic.types.Message.model_validate(message.to_dict())
    assert (message.content[0].thinking, message.stop_reason) == ("Hm.", "tool_use")
    assert [block.input for block in message.content[1:]] == [{"city": "Oslo"}, {}]


def test_broken_arguments_are_an_error_unless_the_limit_cut_them(client, backend):
    message = {"tool_calls": [{"id": "call_a", "function": {"name": "weather", "arguments": '{"ci'}}]}
    backend.script = answers(message, "length")
    assert client.messages.create(**HELLO).stop_reason == "max_tokens"
    backend.script = answers(message, "tool_calls")
    with pytest.raises(anthropic.InternalServerError, match="arguments are not a JSON object") as raised:
        client.messages.create(**HELLO)
    assert raised.value.status_code == 502


def test_the_stop_sequence_is_named_where_the_engine_names_it(client, backend):
    backend.script = answers({"content": "a"}, stop_reason="END")
    message = client.messages.create(**HELLO, stop_sequences=["END"])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "END")
    assert backend.calls[0].body["stop"] == ["END"]


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ({"temperature": 0, "top_k": 4, "min_p": 0.1}, {"temperature": 0, "top_k": 4, "min_p": 0.1}),
        (
            {"n": 3, "id_slot": 1, "tools": [], "tool_choice": {"type": "auto"}},
            dict.fromkeys(["n", "id_slot", "tools"]),
        ),
        ({"tools": TOOLS, "tool_choice": {"type": "any"}}, {"tool_choice": "required"}),
        (
            {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "weather", "disable_parallel_tool_use": True}},
            {"tool_choice": {"type": "function", "function": {"name": "weather"}}, "parallel_tool_calls": False},
        ),
        ({"thinking": {"type": "disabled"}}, {"chat_template_kwargs": {"enable_thinking": False}, "thinking": None}),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
            {"response_format": {"type": "json_schema", "json_schema": {"name": "output", "schema": SCHEMA}}},
        ),
        (
            {"messages": [*HELLO["messages"], {"role": "assistant", "content": "Well,"}]},
            {"continue_final_message": True, "add_generation_prompt": False},
        ),
    ],
)
def test_what_the_engine_is_sent(stack, backend, given, sent):
    assert post(stack, **given).status_code == 200
    assert {field: backend.calls[0].body.get(field) for field in sent} == sent


def test_a_request_like_claude_codes(stack, backend):
    backend.script = streams("Hi.")
    cached = {"type": "text", "cache_control": {"type": "ephemeral"}}
    rules = "Be careful. " * 4000
    response = post(
        stack,
        "/v1/messages?beta=true",
        model="claude-opus-5",
        stream=True,
        max_tokens=32000,
        system=[
            {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1; cch=4f1c;"},
            {**cached, "text": "You write code."},
            {**cached, "text": rules},
        ],
        messages=[{"role": "user", "content": [{**cached, "text": "hello"}]}, {"role": "system", "content": "Late."}],
        tools=[*TOOLS, {"type": "web_search_20250305", "name": "web_search"}],
        thinking={"type": "adaptive"},
        context_management={"edits": []},
        output_config={"effort": "high"},
        metadata={"user_id": "u1"},
    )
    seen = list(events(response))
    assert (seen[0]["message"]["model"], seen[-1]["type"]) == ("claude-opus-5", "message_stop")
    body = backend.calls[0].body
    assert body["messages"] == [
        {"role": "system", "content": f"You write code.\n\n{rules}"},
        {"role": "user", "content": "hello\n\nLate."},
    ]
    assert body["max_tokens"] == 20_000
    assert len(body["tools"]) == 1
    assert body.keys() == {
        "model",
        "messages",
        "max_tokens",
        "tools",
        "user",
        "stream",
        "stream_options",
        "reasoning_effort",
        "cache_salt",
    }


def test_pings_come_before_the_first_token_and_between_tokens(stack, backend):
    pinged = [threading.Event(), threading.Event()]
    backend.script = lambda call: call.count(before_token=lambda number: call.wait(pinged[number]))
    text = []
    for event in events(post(stack, stream=True, max_tokens=2)):
        if event["type"] == "ping" and len(text) < 2:
            pinged[len(text)].set()
        elif event["type"] == "content_block_delta":
            text.append(event["delta"]["text"])
    assert text == [" 0", " 1"]


def test_a_count_without_a_tokenizer_says_that_it_is_an_estimate(client, backend):
    backend.script = lambda call: call.json({"error": {"message": "no such route"}}, 404)
    short = client.messages.count_tokens(model="m", messages=HELLO["messages"])
    long = client.messages.count_tokens(model="m", messages=HELLO["messages"], system="word " * 100, tools=TOOLS)
    assert short.estimated is True
    assert 100 < long.input_tokens - short.input_tokens < 250


def test_errors_have_anthropics_shape(stack, client, backend):
    with pytest.raises(anthropic.AuthenticationError) as raised:
        client.with_options(api_key="wrong").messages.create(**HELLO)
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "authentication_error")
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.messages.count_tokens(model="nothing", messages=HELLO["messages"])
    backend.script = breaks_off
    with pytest.raises(anthropic.APIStatusError, match="bad sampler"):
        streamed(client)


@pytest.mark.parametrize("overflow", OVERFLOWS)
def test_an_overflow_is_worded_as_claude_code_expects(stack, backend, overflow):
    backend.script = lambda call: call.json({"error": overflow}, 400)
    response = post(stack)
    assert response.status_code == 400
    assert "prompt is too long: " in response.json()["error"]["message"]


def _from_user(block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("given", "field"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"model": ["m"]}, "model"),
        ({"system": 5}, "system"),
        ({"stop_sequences": [1]}, "stop_sequences"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
        ({"tools": [{"name": "weather"}]}, "tools[0].input_schema"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        (_from_user({"type": "tool_result"}), "messages[0].content[0].tool_use_id"),
        (_from_user({"type": "document", "source": {"type": "base64"}}), "messages[0].content[0].source.data"),
        (
            _from_user({"type": "image", "source": {"type": "url", "url": "http://images.invalid/a.png"}}),
            "messages[0].content[0].source.url",
        ),
    ],
)
def test_a_bad_field_is_named(stack, backend, given, field):
    response = post(stack, **given)
    error = response.json()["error"]
    assert (response.status_code, error["type"], backend.calls) == (400, "invalid_request_error", [])
    assert error["message"].startswith(f"'{field}' ")
