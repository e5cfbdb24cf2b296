"""OpenAI Responses, through the official client."""

import threading

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.front.dialects.chat_scripts import (
    IMAGE_PART,
    OVERFLOWS,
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
from tests.support.waiting import wait_until

BACKEND = {"context": 20_000}
SETTINGS = {"slots": 1, "timeouts": {"keep_alive": 0.5}}
HELLO = {"model": "m", "input": "hello"}
WEATHER = {"type": "function", "name": "weather", "description": "Today's.", "parameters": SCHEMA, "strict": False}
IMAGE = {"type": "input_image", "image_url": IMAGE_PART["image_url"]["url"], "detail": "auto"}


@pytest.fixture
def client(stack):
    with stack.openai() as client:
        yield client


def streamed(client, **fields):
    with client.responses.stream(**HELLO | fields) as stream:
        return stream.get_final_response()


def post(stack, **fields):
    return stack.post("/v1/responses", HELLO | fields, stream=bool(fields.get("stream")))


def test_plain_and_streamed_replies_agree(client, backend):
    backend.script = answers({"content": "Hi there."})
    plain = client.responses.create(**HELLO, instructions="Be brief.")
    Response.model_validate(plain.to_dict())
    assert backend.calls[0].body["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "hello"},
    ]
    backend.script = streams("Hi", " ", "th", "ere", ".")
    for response in (plain, streamed(client)):
        assert (response.output_text, response.status, response.model) == ("Hi there.", "completed", "m")
        assert (response.usage.input_tokens, response.usage.output_tokens, response.usage.total_tokens) == (20, 5, 25)


def test_the_token_limit_makes_it_incomplete(client):
    *_, last = client.responses.create(**HELLO, max_output_tokens=4, stream=True)
    assert last.type == "response.incomplete"
    for response in (last.response, client.responses.create(**HELLO, max_output_tokens=4)):
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert (response.output_text, response.output[0].status) == (counting(4), "incomplete")


def test_interleaved_calls_make_a_round_trip(client, backend):
    backend.script = TWO_CALLS
    first = streamed(client, tools=[WEATHER])
    reasoning, _, *calls = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Two cities.", "Let me look.")
    assert [(call.call_id, call.arguments) for call in calls] == [
        ("call_a", '{"city":"Zürich"}'),
        ("call_b", '{"city":"\\ud55c"}'),
    ]
    assert first.usage.input_tokens_details.cached_tokens == 8

    backend.script = streams("Stay in.")
    history = [
        {"role": "user", "content": "hello"},
        *first.output,
        {
            "type": "function_call_output",
            "call_id": "call_a",
            "output": [{"type": "input_text", "text": "Rain"}, IMAGE],
        },
        {"role": "developer", "content": "Late."},
        {"type": "function_call_output", "call_id": "call_b", "output": "Sun"},
    ]
    assert streamed(client, tools=[WEATHER], input=history).output_text == "Stay in."
    _, assistant, *rest = backend.calls[-1].body["messages"]
    assert (assistant["content"], assistant["reasoning_content"]) == ("Let me look.", "Two cities.")
    assert assistant["tool_calls"][0] == chat_call("call_a", "weather", {"city": "Zürich"})
    assert assistant["tool_calls"][1]["id"] == "call_b"
    assert rest == [
        {"role": "tool", "tool_call_id": "call_a", "content": "Rain"},
        {"role": "tool", "tool_call_id": "call_b", "content": "Sun"},
        {"role": "user", "content": [IMAGE_PART, {"type": "text", "text": "Late."}]},
    ]


def test_every_event_fits_the_sdks_types(stack, backend):
    backend.script = TWO_CALLS
    seen = list(events(post(stack, stream=True, tools=[WEATHER])))
    assert [event["sequence_number"] for event in seen] == list(range(len(seen)))
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    for event in seen:
        if event["type"] != "keepalive":
            adapter.validate_python(event)
    done = [event["item"] for event in seen if event["type"] == "response.output_item.done"]
    assert done == seen[-1]["response"]["output"]
    for index, item in enumerate(done):
        deltas = [event["delta"] for event in seen if event.get("output_index") == index and "delta" in event]
        assert "".join(deltas) == (item.get("arguments") or item["content"][0]["text"])


def test_structured_output(client, backend):
    class Place(pydantic.BaseModel):
        city: str

    backend.script = answers({"content": '{"city": "Oslo"}'})
    assert client.responses.parse(**HELLO, text_format=Place).output_parsed == Place(city="Oslo")
    sent = backend.calls[0].body["response_format"]
    assert (sent["type"], sent["json_schema"]["schema"]["required"]) == ("json_schema", ["city"])


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ({"temperature": 0, "top_k": 4, "store": True}, {"temperature": 0, "top_k": 4, "store": None}),
        ({"reasoning": {"effort": "low"}}, {"reasoning_effort": "low", "reasoning": None}),
        ({"text": {"format": {"type": "json_object"}}}, {"response_format": {"type": "json_object"}}),
        ({"tools": [{"type": "web_search"}], "tool_choice": "auto"}, {"tools": None, "tool_choice": None}),
        (
            {"tools": [WEATHER], "tool_choice": {"type": "function", "name": "weather"}},
            {"tool_choice": {"type": "function", "function": {"name": "weather"}}},
        ),
        (
            {
                "tools": [WEATHER, WEATHER | {"name": "other"}],
                "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [WEATHER]},
            },
            {
                "tool_choice": "required",
                "tools": [
                    {
                        "type": "function",
                        "function": {"name": "weather", "description": "Today's.", "parameters": SCHEMA},
                    }
                ],
            },
        ),
    ],
)
def test_what_the_engine_is_sent(stack, backend, given, sent):
    assert post(stack, **given).status_code == 200
    assert {field: backend.calls[0].body.get(field) for field in sent} == sent


def test_the_output_limit_is_clamped_to_the_context(stack, backend):
    backend.script = answers({"content": "Hi."})
    assert post(stack, max_output_tokens=128_000).status_code == 200
    assert backend.calls[0].body["max_tokens"] == 20_000


def test_a_request_like_codexs(stack, backend):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    request = {
        "stream": True,
        "store": False,
        "instructions": "You write code.",
        "input": [message("developer", "Stay in the sandbox."), message("user", "<cwd/>"), message("user", "hello")],
        "tools": [
            {"type": "namespace", "name": "mcp__sky__", "description": "The sky.", "tools": [WEATHER]},
            {"type": "custom", "name": "apply_patch", "format": {"type": "grammar", "definition": "start: patch"}},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "abc",
        "client_metadata": {"id": "1"},
    }
    backend.script = streams(
        fragment(0, "{}", "call_a", "mcp__sky__weather"),
        fragment(1, '{"input":"+a\\', "call_b", "apply_patch"),
        fragment(1, 'n+b"}'),
    )
    call, patch = [event["item"] for event in events(post(stack, **request)) if event["type"].endswith("item.done")]
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "mcp__sky__", "weather")
    assert (patch["type"], patch["input"]) == ("custom_tool_call", "+a\n+b")
    body = backend.calls[0].body
    assert body["messages"] == [
        {"role": "system", "content": "You write code.\n\nStay in the sandbox."},
        {"role": "user", "content": "<cwd/>\n\nhello"},
    ]
    assert [tool["function"]["name"] for tool in body["tools"]] == ["mcp__sky__weather", "apply_patch"]
    assert not body.keys() & {"store", "include", "reasoning", "prompt_cache_key", "client_metadata", "max_tokens"}

    request["input"] += [call, patch, {"type": "custom_tool_call_output", "call_id": "call_b", "output": "Done"}]
    list(events(post(stack, **request)))
    assert backend.calls[1].body["messages"][2]["tool_calls"] == [
        chat_call("call_a", "mcp__sky__weather", {}),
        chat_call("call_b", "apply_patch", {"input": "+a\n+b"}),
    ]


def test_tools_among_the_items_and_in_the_default_namespace(client, backend):
    namespace = {"type": "namespace", "name": "functions", "tools": [WEATHER]}
    items = [{"type": "additional_tools", "role": "developer", "tools": [namespace]}, {"role": "user", "content": "hi"}]
    backend.script = answers({"tool_calls": [chat_call("call_a", "weather", {})]})
    (call,) = client.responses.create(model="m", input=items).output
    assert (call.namespace, call.name) == ("functions", "weather")
    assert backend.calls[0].body["tools"][0]["function"]["name"] == "weather"


def test_a_message_from_another_agent_is_a_users_turn(stack, backend):
    parts = [{"type": "input_text", "text": "Task:"}, {"type": "encrypted_content", "encrypted_content": "Count."}]
    items = [{"type": "configuration_update"}, {"type": "agent_message", "author": "/root", "content": parts}]
    assert post(stack, input=items).status_code == 200
    assert backend.calls[0].body["messages"] == [{"role": "user", "content": "Task:\n\nCount."}]


def test_keep_alives_are_events_that_the_stream_helper_accepts(stack, client, backend, background):
    in_line, midway = threading.Event(), threading.Event()

    def script(call):
        call.wait(in_line)
        if call.body.get("stream"):
            call.send("Hi", role="assistant")
            call.wait(midway)
        (streams(" there.") if call.body.get("stream") else answers({"content": "First."}))(call)

    backend.script = script
    ahead = background(post, stack)
    wait_until(lambda: backend.calls, "the only slot to be taken")
    with client.responses.stream(**HELLO) as stream:
        has_text = False
        for event in stream:
            has_text |= event.type == "response.output_text.delta"
            if event.type == "keepalive":
                (midway if has_text else in_line).set()
        assert stream.get_final_response().output_text == "Hi there."
    assert ahead.result().status_code == 200


def test_a_failure_in_the_stream_keeps_the_text_so_far(client, backend):
    backend.script = breaks_off
    *_, last = client.responses.create(**HELLO, stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "invalid_prompt")
    assert "bad sampler" in last.response.error.message
    assert (last.response.output_text, last.response.output[0].status) == ("Hel", "incomplete")


@pytest.mark.parametrize("overflow", OVERFLOWS)
def test_an_overflow_has_openais_code(client, backend, overflow):
    backend.script = lambda call: call.json({"error": overflow}, 400)
    with pytest.raises(openai.BadRequestError) as raised:
        client.responses.create(model="m", input="word")
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "input")


def _from_user(part):
    return {"input": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("given", "field"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": "yes"}, "background"),
        ({"conversation": {"id": "conv_1"}}, "conversation"),
        ({"input": [{"type": "item_reference"}]}, "input[0].id"),
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": [{"type": "function_call", "name": "weather", "arguments": {}}]}, "input[0].arguments"),
        ({"max_output_tokens": "many"}, "max_output_tokens"),
        ({"tools": [{"type": "function", "function": {"name": "weather"}}]}, "tools[0].name"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        (_from_user({"type": "input_file", "file_id": "f"}), "input[0].content[0].file_id"),
        (_from_user(IMAGE | {"image_url": "http://images.invalid/a.png"}), "input[0].content[0].image_url"),
    ],
)
def test_a_bad_field_is_named(stack, backend, given, field):
    response = post(stack, **given)
    assert (response.status_code, response.json()["error"]["param"], backend.calls) == (400, field, [])
