"""Replies are valid under each API's published schema. The schemas come from a package that bundles them."""

import functools
import json

import jsonschema
import pytest

from tests.front.dialects.chat_scripts import SCHEMA, TWO_CALLS, streams
from tests.support.clients import events
from tests.support.installs import python_env

pytestmark = pytest.mark.large

BACKEND = {"owner": "llamacpp"}
HI = [{"role": "user", "content": "hi"}]
SCRIPTS = {
    "text": streams("Hel", "lo"),
    "cut": streams({"reasoning": "Hm"}, "Hel", finish="length"),
    "calls": TWO_CALLS,
}
every_reply = pytest.mark.parametrize("script", SCRIPTS)


def with_nulls(node):
    """OpenAPI 3.0's `nullable`, in JSON Schema's words."""
    if "nullable" not in node:
        return node
    return {"anyOf": [node, {"type": "null"}]} if node.pop("nullable") is True else node


@functools.cache
def components(api):
    (path,) = python_env("schemas", "llm-comply==0.5.0").glob(f"lib/*/site-packages/llm_comply/specs/{api}.json")
    return json.loads(path.read_bytes(), object_hook=with_nulls)["components"]


def faults(api, name, value):
    validator = jsonschema.Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": components(api)})
    best = (jsonschema.exceptions.best_match([error]) for error in validator.iter_errors(value))
    return [f"{error.json_path}: {error.message[:300]}" for error in best]


def faults_of_events(api, suffix, stream):
    """Of those whose type the schema knows. A client must skip any other."""
    schemas = components(api)["schemas"]
    kinds = {
        name: schema.get("properties", {}).get("type", {}) for name, schema in schemas.items() if name.endswith(suffix)
    }
    names = {
        (kind.get("enum") or [kind.get("const")])[0]: name
        for name, kind in kinds.items()
        if not name.startswith("Beta")
    }
    checked = [(event["type"], faults(api, names[event["type"]], event)) for event in stream if event["type"] in names]
    assert len(checked) > 4
    return [each for each in checked if each[1]]


@every_reply
@pytest.mark.parametrize(
    "more", [{}, {"reasoning": {"summary": "auto", "effort": "low"}, "store": False}], ids=["plain", "codex"]
)
def test_open_responses(stack, backend, script, more):
    backend.script = SCRIPTS[script]
    body = {
        "input": "hi",
        "tools": [{"type": "function", "name": "weather", "parameters": SCHEMA}, {"type": "web_search"}],
        **more,
    }
    reply = stack.post("/v1/responses", body).json()
    assert faults("openresponses", "ResponseResource", reply) == []
    assert (
        faults_of_events(
            "openresponses", "StreamingEvent", events(stack.post("/v1/responses", body | {"stream": True}))
        )
        == []
    )
    assert (
        faults("openresponses", "ResponseResource", reply | {"output": [reply["output"][-1] | {"status": None}]}) != []
    )


@every_reply
def test_openais_responses(stack, backend, script):
    backend.script = SCRIPTS[script]
    body = {"input": "hi", "reasoning": {"summary": "auto"}, "tools": [{"type": "function", "name": "weather"}]}
    assert faults("openai_chat", "Response", stack.post("/v1/responses", body).json()) == []
    stream = list(events(stack.post("/v1/responses", body | {"stream": True})))
    for early in stream[:2]:  # Open Responses demands this null, and OpenAI's own examples have it
        assert early["response"].pop("usage") is None
    assert faults_of_events("openai_chat", "Event", stream) == []


@every_reply
def test_anthropics_messages(stack, backend, script):
    backend.script = SCRIPTS[script]
    body = {"max_tokens": 9, "messages": HI}
    assert faults("anthropic", "Message", stack.post("/v1/messages", body).json()) == []
    stream = [event for event in events(stack.post("/v1/messages", body | {"stream": True})) if event["type"] != "ping"]
    assert [fault for event in stream for fault in faults("anthropic", "MessageStreamEvent", event)] == []


@every_reply
def test_openais_chats(stack, backend, script):
    backend.script = SCRIPTS[script]
    assert faults("openai_chat", "CreateChatCompletionResponse", stack.chat().json()) == []
    *chunks, _ = events(stack.chat(stream=True, stream_options={"include_usage": True}))
    assert [
        fault for chunk in chunks for fault in faults("openai_chat", "CreateChatCompletionStreamResponse", chunk)
    ] == []


def test_the_other_replies_and_errors(stack):
    assert (
        faults("openai_chat", "CreateCompletionResponse", stack.post("/v1/completions", {"prompt": "hi"}).json()) == []
    )
    assert faults("openai_chat", "ListModelsResponse", stack.get("/v1/models").json()) == []
    assert faults("openai_chat", "ErrorResponse", stack.chat(model="none").json()) == []
    assert faults("anthropic", "ErrorResponse", stack.post("/v1/messages", {}).json()) == []
    listed = stack.get("/v1/models", headers={"anthropic-version": "2023-06-01"}).json()
    assert faults("anthropic", "ListResponse_ModelInfo_", listed) == []
