"""Replies have every field that the official SDKs declare, and what a client needs for its next turn."""

import json
import re

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from anthropic.types.beta import BetaMessage, BetaRawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent

from tests.front.dialects.chat_scripts import SCHEMA, TWO_CALLS, answers, chat_call, fragment, streams
from tests.front.dialects.sdk_types import missing_fields
from tests.support.clients import events

BACKEND = {"models": ("m", "other"), "context": 20_000}
HELLO = {"role": "user", "content": "hello"}
MESSAGE = {"model": "m", "max_tokens": 5, "messages": [HELLO]}
RESPONSE = {"model": "m", "input": [HELLO]}
EVERY_PART = {"reasoning_content": "Hm.", "content": "Look.", "tool_calls": [chat_call("call_a", "weather", {})]}
TOOLS = [
    {"type": "function", "name": "weather"},
    {"type": "custom", "name": "note"},
    {"type": "namespace", "name": "sky", "tools": [{"type": "function", "name": "stars"}]},
    {"type": "tool_search", "execution": "client"},
    {"type": "apply_patch"},
    {"type": "shell"},
    {"type": "local_shell"},
]
CALLS = {
    "weather": ("function_call", {}),
    "note": ("custom_tool_call", {"input": "a"}),
    "sky__stars": ("function_call", {}),
    "tool_search": ("tool_search_call", {"query": "calendar"}),
    "apply_patch": ("apply_patch_call", {"type": "create_file", "path": "a", "diff": "+a"}),
    "shell": ("shell_call", {"commands": ["ls"]}),
    "local_shell": ("local_shell_call", {"command": ["ls"]}),
}


def plain(stack, path, body):
    response = stack.post(path, body)
    assert response.status_code == 200, response.text
    return response.json()


def streamed(stack, path, body):
    seen = events(stack.post(path, body | {"stream": True}, stream=True))
    return [event for event in seen if event["type"] not in ("ping", "keepalive")]


@pytest.mark.parametrize("kind", [Message, BetaMessage])
def test_a_message_is_whole(stack, backend, kind):
    backend.script = answers(EVERY_PART)
    assert missing_fields(kind, plain(stack, "/v1/messages", MESSAGE)) == []


@pytest.mark.parametrize("kind", [RawMessageStreamEvent, BetaRawMessageStreamEvent], ids=["released", "beta"])
def test_each_event_of_a_message_is_whole(stack, backend, kind):
    backend.script = TWO_CALLS
    assert missing_fields(list[kind], streamed(stack, "/v1/messages", MESSAGE)) == []


@pytest.mark.parametrize("finish", ["stop", "length"])
def test_a_response_is_whole(stack, backend, finish):
    backend.script = answers(EVERY_PART, finish)
    text = {"format": {"type": "json_schema", "name": "place", "schema": SCHEMA}}
    response = plain(stack, "/v1/responses", RESPONSE | {"tools": TOOLS, "text": text, "reasoning": {"effort": "low"}})
    assert missing_fields(Response, response) == []
    assert (response["completed_at"] is None) == (finish == "length")


def test_a_response_has_the_numbers_that_the_published_schema_requires(stack):
    response = plain(stack, "/v1/responses", RESPONSE | {"top_p": 0.5})
    wanted = {"temperature": 1, "top_p": 0.5, "presence_penalty": 0, "frequency_penalty": 0, "top_logprobs": 0}
    assert {name: response[name] for name in wanted} == wanted


def test_each_event_of_a_response_is_whole_for_every_kind_of_call(stack, backend):
    calls = [fragment(index, json.dumps(CALLS[name][1]), None, name) for index, name in enumerate(CALLS)]
    backend.script = streams({"reasoning_content": "Hm."}, "Look.", *calls)
    seen = streamed(stack, "/v1/responses", RESPONSE | {"tools": TOOLS})
    assert missing_fields(list[ResponseStreamEvent], seen) == []
    assert [item["type"] for item in seen[-1]["response"]["output"][2:]] == [kind for kind, _ in CALLS.values()]
    assert [tool["function"]["name"] for tool in backend.calls[0].body["tools"]] == list(CALLS)


def test_a_built_in_tools_call_that_does_not_fit_goes_out_as_a_functions(stack, backend):
    backend.script = answers({"tool_calls": [chat_call("call_a", "shell", {"commands": "ls"})]})
    (call,) = plain(stack, "/v1/responses", RESPONSE | {"tools": TOOLS})["output"]
    assert (call["type"], call["name"], call["arguments"]) == ("function_call", "shell", '{"commands":"ls"}')


def test_logprobs_are_left_out_for_an_engine_that_refuses_them(stack, backend):
    refusal = {"error": {"message": "logprobs is not supported"}}
    backend.script = lambda call: call.json(refusal, 400) if "logprobs" in call.body else call.count()
    response = plain(stack, "/v1/responses", RESPONSE | {"include": ["message.output_text.logprobs"]})
    assert response["output"][0]["content"][0]["logprobs"] == []
    assert backend.calls[0].body["logprobs"] is True


def test_a_servers_secret_is_not_echoed(stack):
    tool = {"type": "mcp", "server_label": "a", "authorization": "hush", "headers": {"X-Key": "hush"}}
    assert "hush" not in json.dumps(plain(stack, "/v1/responses", RESPONSE | {"tools": [tool]}))


def test_a_streamed_thinking_block_ends_with_a_signature(stack, backend):
    backend.script = TWO_CALLS
    *_, last = [e["delta"] for e in streamed(stack, "/v1/messages", MESSAGE) if e.get("index") == 0 and "delta" in e]
    assert last["type"] == "signature_delta"
    assert last["signature"]


def test_omitted_thinking_comes_back_in_its_signature(stack, backend):
    backend.script = streams({"reasoning_content": "Two cities."}, "Yes.")
    thinking = {"type": "adaptive", "display": "omitted"}
    with anthropic.Anthropic(base_url=stack.url, api_key="none") as client:
        with client.messages.stream(**MESSAGE, thinking=thinking) as stream:
            blocks = stream.get_final_message().content
        with client.messages.stream(
            **MESSAGE | {"messages": [HELLO, {"role": "assistant", "content": blocks}, HELLO]}
        ) as stream:
            stream.until_done()
    assert blocks[0].thinking == ""
    assert backend.calls[1].body["messages"][1]["reasoning_content"] == "Two cities."


def test_reasoning_comes_back_from_a_client_that_keeps_only_its_encrypted_content(stack, backend):
    backend.script = answers({"reasoning_content": "Two cities.", "content": "Yes."})
    reasoning, text = plain(stack, "/v1/responses", RESPONSE | {"store": False})["output"]
    kept = {"type": "reasoning", "summary": [], "encrypted_content": reasoning["encrypted_content"]}
    plain(stack, "/v1/responses", RESPONSE | {"input": [HELLO, kept, text, HELLO]})
    assert backend.calls[1].body["messages"][1]["reasoning_content"] == "Two cities."


def test_message_start_estimates_the_prompt(stack):
    start, *_ = streamed(stack, "/v1/messages", MESSAGE | {"system": "word " * 1000})
    assert 1000 <= start["message"]["usage"]["input_tokens"] < 1500


def test_reasoning_tokens_are_estimated_where_the_engine_gives_none(stack, backend):
    backend.script = answers({"reasoning_content": "a" * 60, "content": "b" * 40})
    assert plain(stack, "/v1/responses", RESPONSE)["usage"]["output_tokens_details"] == {"reasoning_tokens": 3}
    assert plain(stack, "/v1/messages", MESSAGE)["usage"]["output_tokens_details"] == {"thinking_tokens": 3}


def test_reasoning_tokens_are_the_engines_where_it_counts_them(stack, backend):
    backend.script = streams(
        {"reasoning_content": "a"}, "b" * 99, "c", completion_tokens_details={"reasoning_tokens": 2}
    )
    usage = streamed(stack, "/v1/responses", RESPONSE)[-1]["response"]["usage"]
    assert usage["output_tokens_details"] == {"reasoning_tokens": 2}
    assert streamed(stack, "/v1/messages", MESSAGE)[-2]["usage"]["output_tokens_details"] == {"thinking_tokens": 2}


def test_a_stream_that_breaks_inside_a_call_ends_with_the_error_that_clients_retry(stack, backend):
    backend.script = lambda call: (call.send(**fragment(0, '{"ci', "call_a", "weather")), call.end(marker=False))
    assert streamed(stack, "/v1/messages", MESSAGE)[-1]["error"]["type"] == "overloaded_error"
    last = streamed(stack, "/v1/responses", RESPONSE)[-1]
    assert last["response"]["error"]["code"] == "server_error"
    assert missing_fields(ResponseStreamEvent, last) == []


def test_a_limit_of_zero_only_warms_the_cache(stack, backend):
    message = plain(stack, "/v1/messages", MESSAGE | {"max_tokens": 0})
    assert (message["content"], message["stop_reason"]) == ([], "max_tokens")
    assert backend.calls[0].body["max_tokens"] == 1


def test_a_reply_that_fills_the_context_says_so(stack, backend):
    choices = [{"message": {"content": "a"}, "finish_reason": "length"}]
    usage = {"prompt_tokens": 19_000, "completion_tokens": 1000}
    backend.script = lambda call: call.json({"choices": choices, "usage": usage})
    assert (
        plain(stack, "/v1/messages", MESSAGE | {"max_tokens": 2000})["stop_reason"] == "model_context_window_exceeded"
    )


def test_the_anthropic_sdk_pages_through_whole_models(stack):
    with anthropic.Anthropic(base_url=stack.url, api_key="none") as client:
        listed = list(client.models.list(limit=1))
        assert client.models.list(limit=1).has_more is True
        assert client.models.retrieve("m") == listed[0]
        assert [model.id for model in client.models.list(before_id="other")] == ["m"]
    assert [model.display_name for model in listed] == ["m", "other"]
    assert listed[0].max_input_tokens == 20_000
    assert missing_fields(list[anthropic.types.ModelInfo], [model.to_dict() for model in listed]) == []


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, {"thinking_token_budget": 1024}),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, {"reasoning_effort": "low"}),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}}, {"reasoning_effort": None}),
    ],
)
def test_a_thinking_budget_and_effort_reach_the_engine(stack, backend, given, sent):
    plain(stack, "/v1/messages", MESSAGE | given)
    assert {field: backend.calls[0].body.get(field) for field in sent} == sent


def anthropic_turns(stack, turns):
    history, ids = [HELLO], []
    for _ in range(turns):
        calls = plain(stack, "/v1/messages", MESSAGE | {"messages": history})["content"]
        results = [{"type": "tool_result", "tool_use_id": call["id"], "content": "Rain"} for call in calls]
        history += [{"role": "assistant", "content": calls}, {"role": "user", "content": results}]
        ids += [call["id"] for call in calls]
    return ids


def responses_turns(stack, turns):
    history, ids = [HELLO], []
    for _ in range(turns):
        calls = plain(stack, "/v1/responses", RESPONSE | {"input": history})["output"]
        history += [
            *calls,
            *({"type": "function_call_output", "call_id": c["call_id"], "output": "Rain"} for c in calls),
        ]
        ids += [call["call_id"] for call in calls]
    return ids


@pytest.mark.parametrize("converse", [anthropic_turns, responses_turns])
@pytest.mark.parametrize("engine_id", ["read:0", "call_0", "AbCdEfGhI", "", "functions." + "é" * 60 + ":0"])
def test_call_ids_are_unique_and_plain_whatever_the_engine_says(stack, backend, converse, engine_id):
    backend.script = answers({"tool_calls": [chat_call(engine_id, "read", {})] * 2})
    ids = converse(stack, 3)
    assert len(set(ids)) == 6
    assert all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", each) for each in ids)
    history = backend.calls[-1].body["messages"]
    called = [call["id"] for message in history for call in message.get("tool_calls", ())]
    assert [message["tool_call_id"] for message in history if message["role"] == "tool"] == called
    assert len(set(called)) == 4


@pytest.mark.parametrize("converse", [anthropic_turns, responses_turns])
@pytest.mark.parametrize("engine_id", ["functions.read:0", "AbCdEfGh1"], ids=["Kimi", "Mistral"])
def test_the_engine_gets_its_own_id_back(stack, backend, converse, engine_id):
    backend.script = answers({"tool_calls": [chat_call(engine_id, "read", {})]})
    converse(stack, 2)
    assert backend.calls[-1].body["messages"][-1]["tool_call_id"] == engine_id
