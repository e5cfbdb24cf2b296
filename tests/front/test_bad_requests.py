"""Bad input gets a quick 4xx in OpenAI's shape, and never reaches a backend."""

import contextlib
import json
from unittest.mock import ANY

import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.clients import content_of, read_until, send_raw

BACKEND = {"context": 1000}
SETTINGS = {"limits": {"body_mb": 1, "max_output_tokens": 5}, "allowed_hosts": ["llm.example.com"]}
CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "hi"}]


def parts(*content):
    return {"messages": [{"role": "user", "content": list(content)}]}


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        (CHAT, {}, 400, "messages"),
        (CHAT, {"messages": "hi"}, 400, "messages"),
        (CHAT, {"messages": []}, 400, "messages"),
        (CHAT, {"messages": [{"content": "hi"}]}, 400, "messages[0]"),
        (CHAT, {"messages": [{"role": "user", "content": 5}]}, 400, "messages[0].content"),
        (CHAT, {"messages": HI, "model": 5}, 400, "model"),
        (CHAT, {"messages": HI, "model": "nope"}, 404, "model"),
        (CHAT, {"messages": HI, "stream": "yes"}, 400, "stream"),
        (CHAT, {"messages": HI, "max_tokens": True}, 400, "max_tokens"),
        (CHAT, {"messages": HI, "temperature": "0.7"}, 400, "temperature"),
        (CHAT, {"messages": HI, "stop": [1]}, 400, "stop"),
        (CHAT, {"messages": HI, "n": 17}, 400, "n"),
        (CHAT, {"messages": HI, "n_cmpl": 500}, 400, "n_cmpl"),
        (CHAT, parts({"type": "image_url", "image_url": {"url": "http://127.0.0.1/a"}}), 400, "messages[0].content"),
        (CHAT, parts({"type": "video_url", "video_url": "file:///a"}), 400, "messages[0].content"),
        ("/v1/completions", {"prompt": ["a"] * 17}, 400, "prompt"),
        ("/v1/completions", {"prompt": ["a"] * 9, "n": 2}, 400, "n"),
        ("/v1/completions", {"prompt": {"a": 1}}, 400, "prompt"),
        ("/v1/embeddings", {"input": ["a"] * 2049, "messages": HI}, 400, "input"),
        (CHAT, {"messages": HI, "model": "m" * 257}, 400, "model"),
        ("/v1/embeddings", {"input": []}, 400, "input"),
    ],
)
def test_a_wrong_field_is_named(stack, backend, path, body, status, param):
    response = stack.post(path, body)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)
    assert backend.calls == []


@pytest.mark.parametrize(
    ("data", "status", "words"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"messages": [,]}', 400, "line 1 column 15"),
        (b'{"prompt": "a", "temperature": 1.}', 400, "column 33"),
        (b"[]", 400, "must be a JSON object"),
        (b'{"a": "\xff"}', 400, "UTF-8"),
        (b'{"prompt": "a", "top_k": NaN}', 400, "NaN"),
        (b'{"a":' + b"[" * 200 + b"]" * 200 + b"}", 400, "deeper than 100"),
        (b'{"a":' + b"[" * 50_000, 400, "deeper than 100"),
        (b'{"a":[' + b"{[" * 300_000, 413, "too many JSON values"),
        (b" " * (2**20 + 1), 413, "limits.body_mb"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_body_that_cannot_be_read(stack, data, status, words):
    for body in (data, iter([data])):  # with a length, and chunked
        response = requests.post(stack.url + "/v1/completions", body, timeout=30)
        assert response.status_code == status
        assert words in response.json()["error"]["message"]


def test_a_huge_body_is_refused_before_it_is_sent(stack):
    with send_raw(stack.url, CHAT, {}, {"Content-Length": 2**30}) as connection:
        assert b" 413 " in read_until(connection, b"body_mb")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_windows_tools_send_it(stack, backend, encoding):
    data = json.dumps({"messages": [{"role": "user", "content": "é"}]}, ensure_ascii=False).encode(encoding)
    assert content_of(requests.post(stack.url + CHAT, data, timeout=30))
    assert backend.calls[0].text == "é"


@pytest.mark.parametrize("path", ["/v1/v1/messages", "/v1/api/chat"])
def test_a_base_url_with_a_v1_too_many_is_named_as_the_cause(stack, path):
    assert "Take /v1 off" in stack.post(path, {}).json()["error"]["message"]


def test_unknown_routes_and_methods_answer_in_json(stack):
    assert stack.get("/v1/nope").json()["error"]["code"] == "not_found"
    assert stack.get(CHAT).json()["error"]["code"] == "method_not_allowed"


@pytest.mark.parametrize(
    ("fields", "sent"),
    [
        ({}, {"max_tokens": 5}),
        ({"max_tokens": 2}, {"max_tokens": 2}),
        ({"max_tokens": -1}, {"max_tokens": 5}),
        ({"max_completion_tokens": 99}, {"max_tokens": 5}),  # under the name that every engine obeys
        ({"max_tokens": 0}, {"max_tokens": 1}),
        ({"max_length": 99}, {"max_tokens": 5, "max_length": 5}),
        ({"max_tokens": 1, "n_predict": 99}, {"max_tokens": 1, "n_predict": 1}),
    ],
)
def test_no_spelling_of_the_length_escapes_the_clamp(stack, backend, fields, sent):
    assert stack.chat(**fields).ok
    assert backend.calls[0].body == {"model": "m", "messages": HI, "cache_salt": ANY, **sent}


def test_a_web_page_cannot_use_a_keyless_proxy(stack):
    foreign = stack.chat(headers={"Origin": "https://elsewhere.example"})
    assert (foreign.status_code, "cors_origins" in foreign.text) == (403, True)
    assert stack.chat(headers={"Origin": "null"}).status_code == 403
    rebound = stack.chat(headers={"Host": "elsewhere.example:80", "Origin": "http://elsewhere.example:80"})
    assert (rebound.status_code, "allowed_hosts" in rebound.text) == (403, True)
    assert stack.chat(headers={"Origin": stack.url}).ok
    for host in ("localhost:8400", "[::1]:8400", "host.docker.internal:8400", "LLM.example.com"):
        assert stack.chat(headers={"Host": host}).ok


FIELDS = [
    "model",
    "messages",
    "prompt",
    "input",
    "stream",
    "stream_options",
    "n",
    "max_tokens",
    "stop",
    "tools",
    "user",
]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "m", "user", "\ud800", "a\nb|{c}"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "text", "url", "tool_calls"]), inner, max_size=3)
    ),
    max_leaves=6,
)


def test_no_body_causes_a_500(stack, backend):
    def answer(call):
        if not call.body.get("stream"):
            return call.json({"choices": [], "data": []})
        call.send("a", finish="stop")
        return call.end()

    backend.script = answer

    @settings(max_examples=300)
    @given(
        st.sampled_from([CHAT, "/v1/completions", "/v1/embeddings"]), st.dictionaries(st.sampled_from(FIELDS), VALUES)
    )
    def post(path, fields):
        body = {"messages": HI} if path == CHAT else {"prompt": "a", "input": "a"}
        with contextlib.closing(requests.post(stack.url + path, json.dumps(body | fields), timeout=30)) as response:
            assert response.status_code in (200, 400, 404)

    post()
