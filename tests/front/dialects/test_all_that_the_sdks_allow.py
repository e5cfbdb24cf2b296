"""Whatever the official SDKs' types allow in a request is served. Nothing in a history is refused."""

import json

import anthropic
import pytest
from anthropic.types.beta import BetaMessage, BetaMessageParam, BetaRawMessageStreamEvent, BetaToolUnionParam
from anthropic.types.beta.beta_system_message_param import BetaSystemMessageParam
from openai.types.responses import ResponseInputItemParam, ResponseStreamEvent, ToolParam

from llm_server.api.anthropic import request as messages
from llm_server.api.responses import request as responses
from llm_server.protocol.errors import ApiError
from llm_server.protocol.request import check_request
from tests.front.dialects.chat_scripts import SCHEMA, streams
from tests.front.dialects.sdk_types import examples, missing_fields
from tests.front.dialects.test_any_history import HELLO, sent
from tests.support.clients import events

BACKEND = {"owner": "llamacpp"}
OLD = [{"role": "user", "content": "Old."}, {"role": "assistant", "content": "So."}]
SUMMARY = "A summary of the conversation so far:\n\nIt was old."


def refusals(to_chat, bodies):
    found = {}
    assert len(bodies) > 300
    for body in bodies:
        try:
            check_request("chat", to_chat(body), None, allow_media_urls=False)
        except ApiError as error:
            found.setdefault(error.message, body)
    return found


def test_every_block_and_tool_of_a_message():
    turns = [
        turn | {"role": role}
        for turn in examples(BetaMessageParam)
        for role in ("user", "assistant")
        if turn["role"] == "user"
    ]
    bodies = [{"messages": [HELLO, turn, HELLO]} for turn in (*turns, *examples(BetaSystemMessageParam))]
    bodies += [{"messages": [HELLO], "tools": [tool]} for tool in examples(BetaToolUnionParam)]
    assert refusals(lambda body: messages.to_chat(body | {"max_tokens": 1}, False), bodies) == {}


def test_every_item_and_tool_of_a_response():
    items = [item for item in examples(ResponseInputItemParam) if item["type"] not in ("item_reference", None)]
    bodies = [{"input": [HELLO, item, HELLO]} for item in items]
    bodies += [{"input": [HELLO], "tools": [tool]} for tool in examples(ToolParam)]
    assert refusals(lambda body: responses.to_chat(body, False)[0], bodies) == {}


def test_system_messages_set_the_effort_and_are_cleared(stack, backend):
    effort = {"role": "system", "output_config": {"effort": "low"}}
    old, new = ({"role": "system", "content": text, "clear_at": "next_user_message"} for text in ("Gone.", "Now."))
    body = sent(stack, backend, "/v1/messages", messages=[OLD[0], old, effort, OLD[1], HELLO, new])
    assert [message["content"] for message in body["messages"]] == ["Old.", "So.", "hello\n\nNow."]
    assert body["reasoning_effort"] == "low"


def test_half_a_character_in_a_call_or_a_description_does_not_reach_the_engine(stack, backend):
    arguments = json.dumps({"cut": "a\ud83d", "whole": "🙂", "text": "\\ud83d"})
    call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": arguments}
    tool = {"type": "function", "name": "f", "description": "b\ud83d"}
    body = sent(stack, backend, "/v1/responses", input=[HELLO, call, HELLO], tools=[tool])
    mended = json.loads(body["messages"][1]["tool_calls"][0]["function"]["arguments"])
    assert mended == {"cut": "a\ufffd", "whole": "🙂", "text": "\\ud83d"}
    assert body["tools"][0]["function"]["description"] == "b\ufffd"


def test_a_recording_in_a_data_url(stack, backend):
    message = {"role": "user", "content": [{"type": "input_audio", "audio_url": "data:audio/mpeg;base64,AAAA"}]}
    (part,) = sent(stack, backend, "/v1/responses", input=[message])["messages"][0]["content"]
    assert part == {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "mp3"}}


def test_an_earlier_message_under_a_templates_own_role(stack, backend):
    body = sent(stack, backend, "/api/chat", messages=[{"role": "document", "content": "Facts."}, HELLO])
    assert body["messages"] == [{"role": "user", "content": "Facts.\n\nhello"}]


@pytest.mark.parametrize("stream", [False, True])
def test_a_message_that_asks_for_compaction(stack, backend, stream):
    backend.script = streams({"reasoning_content": "Hm."}, "It was ", "old.")
    client = anthropic.Anthropic(base_url=stack.url, api_key="none").beta.messages
    asked = {"model": "m", "max_tokens": 9, "messages": OLD, "tools": [{"name": "f", "input_schema": SCHEMA}]}
    asked["compaction"] = {"type": "summarize", "instructions": "Sum up."}
    if stream:
        seen = events(stack.post("/v1/messages", asked | {"stream": True}, stream=True))
        assert missing_fields(list[BetaRawMessageStreamEvent], [each for each in seen if each["type"] != "ping"]) == []
        with client.stream(**asked) as reading:
            reply = reading.get_final_message()
    else:
        reply = client.create(**asked)
        assert missing_fields(BetaMessage, reply.to_dict()) == []
    assert reply.stop_reason == "compaction"
    assert backend.calls[-1].body["messages"][-1]["content"] == "Sum up."
    assert "tools" not in backend.calls[-1].body
    client.create(model="m", max_tokens=9, messages=[{"role": "assistant", "content": reply.content}, HELLO])
    assert backend.calls[-1].body["messages"] == [{"role": "user", "content": f"{SUMMARY}\n\nhello"}]


def test_a_response_that_ends_in_a_compaction_trigger(stack, backend):
    backend.script = streams({"reasoning_content": "Hm."}, "It was ", "old.")
    asked = {"model": "m", "input": [*OLD, {"type": "compaction_trigger"}], "stream": True}
    seen = [each for each in events(stack.post("/v1/responses", asked, stream=True)) if each["type"] != "keepalive"]
    assert missing_fields(list[ResponseStreamEvent], seen) == []
    assert [each["item"]["type"] for each in seen if "item" in each] == ["compaction", "compaction"]
    body = sent(stack, backend, "/v1/responses", input=[HELLO], previous_response_id=seen[-1]["response"]["id"])
    assert body["messages"] == [{"role": "user", "content": f"{SUMMARY}\n\nhello"}]
