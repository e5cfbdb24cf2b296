"""Ollama's API, through the official client."""

import json

import ollama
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
from tests.front.dialects.sdk_types import missing_fields
from tests.support.scripted import Call, counting

KEY, NARROW_KEY = "ann-secret-key", "bob-secret-key"
BACKEND = {"models": ("m", "big-a:latest", "minilm-embed"), "context": 1000}
SETTINGS = {
    "aliases": {"smart": "m"},
    "keys": [{"name": "ann", "key": KEY}, {"name": "bob", "key": NARROW_KEY, "models": ["big-a"]}],
}
HELLO = [{"role": "user", "content": "hello"}]
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Today's.", "parameters": SCHEMA}}


def client_of(stack, key):
    return ollama.Client(stack.url, headers={"Authorization": f"Bearer {key}"}, timeout=60)


@pytest.fixture
def client(stack):
    return client_of(stack, KEY)


def embeds(call):
    data = [{"index": index, "embedding": [len(text), 0.5]} for index, text in enumerate(call.body["input"])]
    call.json({"data": data[::-1], "usage": {"prompt_tokens": 9}})


def refuses_over(characters, otherwise):
    def script(call):
        is_long = len(json.dumps(call.body.get("messages") or call.body["input"])) > characters
        call.json({"error": OVERFLOWS[0]}, 400) if is_long else otherwise(call)

    return script


def test_plain_and_streamed_chats_agree(client):
    plain = client.chat("m", HELLO, options={"num_predict": 4})
    *pieces, last = client.chat("m", HELLO, options={"num_predict": 4}, stream=True)
    assert plain.message.content == "".join(piece.message.content for piece in pieces) == counting(4)
    assert not any(piece.done for piece in pieces)
    for reply in (plain, last):
        assert (reply.done, reply.done_reason, reply.prompt_eval_count, reply.eval_count) == (True, "length", 7, 4)
        assert reply.total_duration >= reply.eval_duration > 0
        assert reply.created_at.endswith("Z")


def test_a_reply_is_streamed_unless_it_says_otherwise(stack):
    response = stack.post("/api/chat", {"model": "m", "messages": HELLO}, key=KEY)
    assert response.headers["Content-Type"] == "application/x-ndjson"
    assert json.loads(response.text.splitlines()[-1])["done"] is True


def test_interleaved_calls_and_thinking_make_a_round_trip(client, backend):
    backend.script = TWO_CALLS
    pieces = [piece.message for piece in client.chat("m", HELLO, tools=[WEATHER], think=True, stream=True)]
    calls = [call for piece in pieces for call in piece.tool_calls or ()]
    assert "".join(piece.thinking or "" for piece in pieces) == "Two cities."
    assert [call.function.arguments for call in calls] == [{"city": "Zürich"}, {"city": "한"}]
    assert backend.calls[0].body["tools"] == [WEATHER]

    backend.script = answers({"content": "Stay in."})
    results = [{"role": "tool", "tool_name": "weather", "content": text} for text in ("Rain", "Sun")]
    said = {"role": "assistant", "content": "Let me look.", "thinking": "Two cities.", "tool_calls": calls}
    assert client.chat("m", [*HELLO, said, *results]).message.content == "Stay in."
    _, assistant, *rest = backend.calls[1].body["messages"]
    assert assistant["reasoning_content"] == "Two cities."
    assert assistant["tool_calls"][1] == chat_call("call00002", "weather", {"city": "한"})
    assert [(result["tool_call_id"], result["content"]) for result in rest] == [
        ("call00001", "Rain"),
        ("call00002", "Sun"),
    ]


def test_results_find_their_calls_by_name(client, backend):
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("weather", "stars")]
    results = [{"role": "tool", "tool_name": name, "content": name} for name in ("stars", "weather")]
    client.chat("m", [*HELLO, {"role": "assistant", "tool_calls": calls}, *results])
    assert [message["content"] for message in backend.calls[0].body["messages"][2:]] == ["weather", "stars"]


def test_a_plain_reply_with_a_call(client, backend):
    backend.script = answers({"reasoning_content": "Hm.", "tool_calls": [chat_call("a", "weather", {"city": "Oslo"})]})
    message = client.chat("m", HELLO, tools=[WEATHER]).message
    assert (message.content, message.thinking) == ("", "Hm.")
    assert message.tool_calls[0].function.arguments == {"city": "Oslo"}


def test_a_call_that_the_limit_cut_is_left_out(client, backend):
    backend.script = streams(fragment(0, '{"ci', "a", "weather"), finish="length")
    pieces = list(client.chat("m", HELLO, stream=True))
    assert not any(piece.message.tool_calls for piece in pieces)
    assert pieces[-1].done_reason == "length"


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        (
            {"options": {"temperature": 0, "stop": ["a"], "repeat_penalty": 1.1, "num_ctx": 9}, "keep_alive": 0},
            {"temperature": 0, "stop": ["a"], "repetition_penalty": 1.1, "num_ctx": None, "keep_alive": None},
        ),
        ({"options": {"num_predict": -1}}, {"max_tokens": None}),
        ({"format": "json"}, {"response_format": {"type": "json_object"}}),
        (
            {"format": SCHEMA},
            {"response_format": {"type": "json_schema", "json_schema": {"name": "output", "schema": SCHEMA}}},
        ),
        ({"think": "high"}, {"reasoning_effort": "high"}),
        (
            {"messages": [{"role": "user", "content": "What?", "images": [PNG]}]},
            {"messages": [{"role": "user", "content": [IMAGE_PART, {"type": "text", "text": "What?"}]}]},
        ),
        ({"messages": [*HELLO, {"role": "assistant", "content": "Well,"}]}, {"continue_final_message": True}),
    ],
)
def test_what_the_engine_is_sent(client, backend, given, sent):
    client.chat(**{"model": "m", "messages": HELLO, **given})
    assert {field: backend.calls[0].body.get(field) for field in sent} == sent


def test_thinking_can_be_switched_off(client, backend):
    client.chat("m", HELLO, think=False)
    assert backend.calls[0].body["chat_template_kwargs"]["enable_thinking"] is False


def test_logprobs(client, backend):
    entry = {"token": "Hi", "logprob": -0.5, "top_logprobs": [{"token": "Ho", "logprob": -2.0}]}
    backend.script = answers({"content": "Hi"}, logprobs={"content": [entry]})
    assert client.chat("m", HELLO, logprobs=True, top_logprobs=1).model_dump()["logprobs"] == [entry]
    columns = {"tokens": ["Hi"], "token_logprobs": [-0.5], "top_logprobs": [{"Ho": -2.0}]}
    backend.script = lambda call: call.json({"choices": [{"text": "Hi", "finish_reason": "stop", "logprobs": columns}]})
    assert client.generate("m", "a", raw=True, logprobs=True, top_logprobs=1).model_dump()["logprobs"] == [entry]


def test_generate_applies_the_template_and_remembers(client, backend):
    backend.script = streams({"reasoning_content": "Hm."}, "한é🙂")
    pieces = list(client.generate("m", "What?", system="Be brief.", images=[PNG], stream=True))
    assert ["".join(piece.get(field) or "" for piece in pieces) for field in ("thinking", "response")] == [
        "Hm.",
        "한é🙂",
    ]
    assert backend.calls[0].body["messages"][1]["content"] == [IMAGE_PART, {"type": "text", "text": "What?"}]
    list(client.generate("m", "Why?", context=pieces[-1].context, stream=True))
    assert [message["content"] for message in backend.calls[1].body["messages"]] == ["What?", "한é🙂", "Why?"]


def test_a_context_keeps_only_the_newest_turns_that_fit(client, backend):
    backend.script = answers({"content": "Yes."})
    context = None
    for letter in "abcd":
        context = client.generate("m", letter * 120_000, context=context).context
    assert [message["content"][0] for message in backend.calls[-1].body["messages"]] == list("bYcYd")


def test_a_raw_prompt_is_a_completion(client, backend):
    assert client.generate("m", "hi", options={"num_predict": 2}, raw=True).response == counting(2)
    assert backend.calls[0].body["prompt"] == "hi"


def test_loading_and_unloading_only_check_the_name(client, backend):
    assert client.chat("m").done_reason == "load"
    assert client.generate("m", keep_alive=0).done_reason == "unload"
    with pytest.raises(ollama.ResponseError, match="does not exist"):
        client.generate("nothing")
    assert backend.calls == []


def test_embeddings(client, backend):
    backend.script = embeds
    reply = client.embed("minilm-embed", ["a", "bb"], dimensions=2)
    assert (reply.embeddings, reply.prompt_eval_count) == ([[1, 0.5], [2, 0.5]], 9)
    assert backend.calls[0].body["dimensions"] == 2
    assert client.embeddings("minilm-embed", "ccc").embedding == [3, 0.5]
    assert client.embed("minilm-embed", []).embeddings == []


def test_an_input_that_is_too_long_is_cut_unless_it_says_otherwise(client, backend):
    backend.script = refuses_over(500, embeds)
    (short, _), (cut, _) = client.embed("minilm-embed", ["a", "b" * 900]).embeddings
    assert short == 1
    assert 300 < cut < 500
    with pytest.raises(ollama.ResponseError):
        client.embed("minilm-embed", "b" * 900, truncate=False)


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_that_is_too_long_loses_its_oldest_turns(stack, backend, stream):
    backend.script = refuses_over(1500, Call.count)
    turns = [{"role": role, "content": f"{n} " * 100} for n in range(9) for role in ("user", "assistant")]
    body = {"model": "m", "stream": stream, "messages": [{"role": "system", "content": "Be brief."}, *turns, *HELLO]}
    assert stack.post("/api/chat", body, key=KEY).status_code == 200
    assert backend.calls[-1].body["messages"] == [body["messages"][0], *turns[-4:], *HELLO]
    assert stack.post("/api/chat", body | {"truncate": False}, key=KEY).status_code == 400


def test_a_long_run_of_calls_loses_the_oldest(stack, backend):
    backend.script = refuses_over(1500, Call.count)
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "read"}}]}
    turns = [turn for n in range(9) for turn in (call, {"role": "tool", "content": f"{n} " * 100})]
    assert stack.post("/api/chat", {"model": "m", "messages": HELLO + turns}, key=KEY).status_code == 200
    first, second, *_, last = backend.calls[-1].body["messages"]
    assert (first, second["role"], last["content"]) == (HELLO[0], "assistant", turns[-1]["content"])


def test_one_message_that_is_too_long_is_refused(client, backend):
    backend.script = refuses_over(0, None)
    with pytest.raises(ollama.ResponseError) as raised:
        client.chat("m", HELLO)
    assert raised.value.status_code == 400


def test_the_lists_are_whole(stack, client):
    assert {model.model for model in client.list().models} == {"m", "big-a:latest", "minilm-embed", "smart"}
    assert client.ps().models[0].context_length == 1000
    for path, kind in (("/api/tags", ollama.ListResponse), ("/api/ps", ollama.ProcessResponse)):
        assert missing_fields(kind, stack.get(path, key=KEY).json()) == []


def test_show_has_what_editors_read(client):
    shown = client.show("smart")
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 1000
    assert {"completion", "tools"} <= set(shown.capabilities)


def test_only_the_version_needs_no_key(stack):
    assert stack.get("/api/version").json() == {"version": "0.24.0"}
    for path in ("/api/tags", "/api/ps"):
        assert "key" in stack.get(path).json()["error"]
    assert stack.post("/api/show", {"model": "m"}).status_code == 401


def test_a_key_limited_to_a_name_has_its_latest_tag(stack):
    client = client_of(stack, NARROW_KEY)
    assert [model.model for model in client.list().models] == ["big-a:latest"]
    assert [model["id"] for model in stack.get("/v1/models", key=NARROW_KEY).json()["data"]] == ["big-a:latest"]
    assert client.chat("big-a:latest", HELLO).done
    with pytest.raises(ollama.ResponseError, match="may not use"):
        client.show("m:latest")


@pytest.mark.parametrize("name", ["m:latest", "smart:latest"])
def test_a_client_may_add_the_latest_tag(client, backend, name):
    assert client.chat(name, HELLO).model == name
    assert backend.calls[0].body["model"] == "m"


@pytest.mark.parametrize("action", ["push", "create"])
def test_models_cannot_be_managed(client, action):
    with pytest.raises(ollama.ResponseError, match="only its admin") as raised:
        getattr(client, action)("m")
    assert raised.value.status_code == 403


def test_nor_deleted(client):
    with pytest.raises(ollama.ResponseError, match="only its admin"):
        client.delete("m")


def test_a_failure_in_the_stream_is_raised(client, backend):
    backend.script = breaks_off
    with pytest.raises(ollama.ResponseError, match="bad sampler"):
        list(client.chat("m", HELLO, stream=True))


@pytest.mark.parametrize(
    ("given", "field"),
    [
        ({"format": "yaml"}, "format"),
        ({"template": "{{ .Prompt }}"}, "template"),
        ({"context": [1, 2, 3]}, "context"),
        ({"images": ["http://images.invalid/a.png"]}, "images[0]"),
    ],
)
def test_a_bad_field_is_named(stack, given, field):
    response = stack.post("/api/generate", {"model": "m", "prompt": "hi", **given}, key=KEY)
    assert response.status_code == 400
    assert response.json()["error"].startswith(f"'{field}' ")
