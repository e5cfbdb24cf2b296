"""The OpenAI routes, through the official client."""

import base64
import struct
from unittest.mock import ANY

import openai
import pytest

from tests.support.clients import content_of, events, text_of
from tests.support.scripted import counting
from tests.support.waiting import wait_until

BACKEND = {"models": ("m", "org/other"), "context": 100_000}
SETTINGS = {"aliases": {"gpt-4": "m", "claude-*": "org/other"}, "default_model": "org/other"}
HELLO = [{"role": "user", "content": "hello"}]


def test_chat_plain_and_streamed(stack):
    client = stack.openai()
    plain = client.chat.completions.create(model="m", messages=HELLO, max_tokens=4)
    assert (plain.choices[0].message.content, plain.model, plain.usage.total_tokens) == (counting(4), "m", 11)
    with client.chat.completions.stream(model="m", messages=HELLO, max_tokens=40) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == counting(40)
    assert len({(chunk.id, chunk.model) for chunk in chunks}) == 1
    assert chunks[0].model == "m"
    assert chunks[0].id.startswith("chatcmpl-")


def test_completions_plain_and_streamed(stack):
    client = stack.openai()
    assert client.completions.create(model="m", prompt="hi", max_tokens=2).choices[0].text == counting(2)
    stream = client.completions.create(model="m", prompt="hi", max_tokens=5, stream=True)
    assert "".join(chunk.choices[0].text for chunk in stream) == counting(5)


def test_embeddings_are_converted_when_the_engine_ignores_base64(stack, backend):
    reply = {"data": [{"index": 0, "embedding": [0.5, -2.0]}], "usage": {"prompt_tokens": 1, "total_tokens": 1}}
    backend.script = lambda call: call.json(reply)
    encoded = stack.post("/v1/embeddings", {"model": "m", "input": "a", "encoding_format": "base64"}).json()
    assert struct.unpack("<2f", base64.b64decode(encoded["data"][0]["embedding"])) == (0.5, -2.0)
    assert stack.openai().embeddings.create(model="m", input=["a"]).data[0].embedding == [0.5, -2.0]


def test_models_and_aliases(stack, backend):
    client = stack.openai()
    assert [model.id for model in client.models.list()] == ["m", "org/other", "gpt-4"]
    assert client.models.retrieve("org/other").max_model_len == 100_000
    for asked, served in [("gpt-4", "m"), ("claude-x-1", "org/other")]:
        assert stack.chat(model=asked).json()["model"] == asked
        assert backend.calls[-1].body["model"] == served
    assert stack.chat().json()["model"] == "org/other"
    with pytest.raises(openai.NotFoundError, match="Available: m, org/other"):
        client.models.retrieve("nope")


def test_unknown_fields_pass_and_engine_controls_do_not(stack, backend):
    kept = {
        "temperature": 0,
        "top_k": 5,
        "logprobs": True,
        "chat_template_kwargs": {"enable_thinking": False},
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {"z": [], "a": {}}}}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": {"type": "object"}}},
    }
    dropped = {"priority": -5, "id_slot": 0, "keep_alive": 0, "chat_template": ""}
    image = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
    assert stack.chat(image, key="client-secret", **kept, **dropped).ok
    call = backend.calls[0]
    assert call.body == {
        **kept,
        "cache_salt": ANY,
        "model": "org/other",
        "messages": [{"role": "user", "content": image}],
    }
    assert list(call.body["tools"][0]["function"]["parameters"]) == ["z", "a"]
    assert "client-secret" not in str(call.headers)


@pytest.mark.parametrize("wanted", [True, False])
def test_the_usage_chunk_comes_only_when_asked_for(stack, wanted):
    chunks = list(events(stack.chat(stream=True, stream_options={"include_usage": wanted})))
    assert chunks[-1] == "[DONE]"
    usages = [chunk["usage"] for chunk in chunks[:-1] if not chunk["choices"]]
    assert usages == [{"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}] * wanted


def test_large_bodies_travel_both_ways(stack, backend):
    large = "é" * 200_000

    def script(call):
        if not call.body.get("stream"):
            return call.json({"choices": [{"message": {"content": call.text}}]})
        call.send("a")
        call.send(call.text)
        call.send("z", finish="stop")
        return call.end()

    backend.script = script
    assert content_of(stack.chat(large)) == large
    assert text_of(events(stack.chat(large, stream=True))) == f"a{large}z"


def test_every_reply_has_a_request_id(stack):
    replies = [
        stack.chat(),
        stack.chat(stream=True),
        stack.chat(model="nope"),
        stack.get("/nope"),
        stack.get("/health"),
    ]
    assert len({reply.headers["X-Request-Id"] for reply in replies}) == 5
    assert replies[1].headers["X-Accel-Buffering"] == "no"
    assert int(replies[0].headers["X-Queue-Wait-Ms"]) >= 0


def test_one_log_line_tells_the_story_but_not_the_text(stack):
    response = stack.chat("a private thought", model="m", key="a-private-key", stream=True)
    list(events(response))
    request_id = response.headers["X-Request-Id"]
    (line,) = wait_until(lambda: [line for line in stack.logs.splitlines() if request_id in line])
    fields = dict(part.split("=") for part in line.split() if "=" in part)
    assert fields.items() >= {"client": "ip:127.0.0.1", "model": "m", "tokens": "3", "outcome": "ok"}.items()
    assert fields["backend"].startswith("http://127.0.0.1:")
    assert int(fields["wait_ms"]) <= int(fields["first_token_ms"])
    assert "private" not in stack.logs
