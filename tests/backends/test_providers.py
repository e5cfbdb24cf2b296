"""Hosted APIs get what they accept, and we understand them. Each stand-in copies its API's documented ways."""

import json
import re

import pydantic
import pytest

from llm_server.settings.model import Backend
from tests.front.dialects.chat_scripts import PNG, SCHEMA, streams
from tests.support.clients import content_of, events, text_of
from tests.support.scripted import Call, counting

HI = [{"role": "user", "content": "hi"}]
TOOL = {"name": "weather", "input_schema": SCHEMA}
FUNCTION = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
# As Claude Code sends it after a turn on another model: thinking, a long id, and an image in a result.
AGENTS_REQUEST = {
    "max_tokens": 3,
    "thinking": {"type": "enabled", "budget_tokens": 1024},
    "tools": [TOOL],
    "messages": [
        *HI,
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": ""},
                {"type": "tool_use", "id": "toolu_01" + "x" * 40, "name": "weather", "input": {}},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "toolu_01" + "x" * 40, "content": [IMAGE]}],
        },
    ],
}
STANDARD = {"model", "messages", "stream", "max_tokens", "tools", "tool_choice", "temperature"}
IN_A_MESSAGE = {"role", "content", "tool_calls", "tool_call_id"}


def unknown_in(call, fields, in_a_message=IN_A_MESSAGE):
    inner = (
        ["messages", n, name] for n, each in enumerate(call.body["messages"]) for name in each.keys() - in_a_message
    )
    return [*([name] for name in sorted(call.body.keys() - fields)), *inner]


def calls_in(call):
    return [each for message in call.body["messages"] for each in message.get("tool_calls", ())]


def mistral(call):
    roles, last = " ".join(each["role"] for each in call.body["messages"]), call.body["messages"][-1]
    if unknown := unknown_in(call, {*STANDARD, "random_seed"}, {*IN_A_MESSAGE, "prefix"}):
        detail = [
            {"type": "extra_forbidden", "loc": ["body", *at], "msg": "Extra inputs are not permitted"} for at in unknown
        ]
        return call.json({"object": "error", "message": {"detail": detail}}, 422)
    for is_wrong, message in (
        (
            any(not re.fullmatch(r"[^\W_]{9}", each["id"]) for each in calls_in(call)),
            "must be a-z, A-Z, 0-9, with a length of 9.",
        ),
        ("tool user" in roles, "Unexpected role 'user' after role 'tool'"),
        (
            last["role"] == "assistant" and not last.get("prefix"),
            "Expected last role User or Tool (or Assistant with prefix True)",
        ),
    ):
        if is_wrong:
            return call.json({"object": "error", "message": message}, 400)
    call.send("", role="assistant")
    call.send([{"type": "thinking", "thinking": [{"type": "text", "text": "Let me "}]}])
    call.send([{"type": "thinking", "thinking": [{"type": "text", "text": "see."}]}, {"type": "text", "text": "Bon"}])
    call.send("jour", finish="model_length")
    return call.end()


def gemini(call):
    def refuse(message):
        call.json([{"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}], 400)

    if unknown := unknown_in(call, {*STANDARD, "stream_options"}):
        return refuse(f'Invalid JSON payload received. Unknown name "{unknown[0][-1]}": Cannot find field.')
    if calls := calls_in(call):
        return (
            Call.count(call) if "extra_content" in calls[0] else refuse("Function call is missing a thought_signature")
        )
    function = {"type": "function", "function": {"name": "weather", "arguments": '{"city":"Bern"}'}}
    call.send(
        role="assistant", tool_calls=[{"id": "c1", **function, "extra_content": {"google": {"thought_signature": "S"}}}]
    )
    call.send(tool_calls=[{"id": "", **function}], finish="stop")
    call.send_usage(10, 4, total_tokens=30)
    return call.end()


def strict(call):
    """It does not say what it minds."""
    return call.json({"error": "Bad request"}, 400) if unknown_in(call, {*STANDARD, "stream_options"}) else call.count()


def openai(call):
    if call.path.endswith("generations"):
        is_known = "response_format" not in call.body
        return (
            call.json({"data": [{"b64_json": PNG}]})
            if is_known
            else call.json({"error": {"message": "Unknown parameter: 'response_format'."}}, 400)
        )
    if call.body.get("stream"):
        return call.json({"error": {"message": "Your organization must be verified to stream this model."}}, 400)
    return call.count()


def anthropics_list(call):
    if "x-api-key" not in call.headers:
        return call.json(
            {"type": "error", "error": {"type": "authentication_error", "message": "Invalid bearer token"}}, 401
        )
    assert (call.headers["x-api-key"], call.headers["anthropic-version"]) == ("sk-ant-1", "2023-06-01")
    return call.json({"data": [{"type": "model", "id": "claude", "max_input_tokens": 200_000}]})


def azure(call):
    if call.headers["api-key"] != "azure-1" or "Authorization" in call.headers:
        return call.json({"error": {"code": "401", "message": "Access denied"}}, 401)
    if not call.body:
        return call.json({"error": {"message": "Missing required parameter: 'messages'."}}, 400)
    call.write(b'data: {"id":"","object":"","created":0,"model":"","prompt_filter_results":[],"choices":[]}\n\n')
    call.send("Hi", role="assistant")
    call.write(
        b'data: {"id":"","object":"","created":0,"model":"","choices":[{"index":0,"content_filter_results":{}}]}\n\n'
    )
    call.send(finish="stop")
    return call.end()


@pytest.fixture(scope="module")
def _site(module_rig):
    scripts = {
        "mistral": mistral,
        "resold-mistral": mistral,
        "gemini": gemini,
        "vertex": gemini,
        "strict": strict,
        "gpt": openai,
    }
    owners = {"mistral": "mistralai", "gemini": "google"}
    apis = {
        name: module_rig.backend((name,), owners.get(name, "somebody"))
        for name in (*scripts, "claude", "azure", "scoped", "together", "own", "fussy")
    }
    for name, script in scripts.items():
        apis[name].script = script
    apis["claude"].routes["/v1/models"] = anthropics_list
    apis["scoped"].routes["/v1/models"] = lambda call: call.json({"error": "Missing scopes: api.model.read"}, 403)
    apis["together"].routes["/v1/models"] = lambda call: call.json([{"id": "together", "context_length": 99}])
    apis["azure"].script = lambda call: call.json({"error": {"code": "404", "message": "Resource not found"}}, 404)
    apis["azure"].routes = {"/openai/deployments/d/chat/completions": azure}
    more = {
        "claude": {"api_key": "sk-ant-1"},
        "azure": {
            "backend_url": apis["azure"].url + "/openai/deployments/d?api-version=1",
            "headers": {"api-key": "azure-1"},
            "models": ["azure"],
        },
        "scoped": {"models": ["scoped"]},
        "own": {"hosted": False, "api_key": "unused", "headers": {"authorization": "Token a b", "X-Team": "4"}},
    }
    return module_rig.stack(
        *({"backend_url": api.url, "hosted": True, **more.get(name, {})} for name, api in apis.items())
    ), apis


@pytest.fixture
def site(_site):
    for api in _site[1].values():
        api.calls = []
    return _site


@pytest.mark.parametrize("model", ["mistral", "resold-mistral", "gemini", "vertex", "strict"])
def test_nothing_that_we_add_fails_an_agents_request(site, model):
    stack, apis = site
    response = stack.post("/v1/messages", AGENTS_REQUEST | {"model": model})
    assert response.status_code == 200, response.text
    sent = apis[model].calls[-1].body["messages"]
    assert sent[2]["tool_call_id"] == sent[1]["tool_calls"][0]["id"]


@pytest.mark.parametrize(("prefill", "rest"), [("B", "onjour"), ("Bonj", "our"), ("Oh, j", "Bonjour")])
def test_mistral_continues_a_prefill_and_its_parts_become_reasoning_and_text(site, prefill, rest):
    body = {"model": "mistral", "max_tokens": 9, "messages": [*HI, {"role": "assistant", "content": prefill}]}
    reply = site[0].post("/v1/messages", body).json()
    assert [block.get("thinking") or block["text"] for block in reply["content"]] == ["Let me see.", rest]
    assert reply["stop_reason"] == "max_tokens"


def test_mistral_gets_its_own_names_at_the_first_try(site):
    stack, apis = site
    messages = [{"role": "developer", "content": "Be brief."}, *HI]
    assert (
        text_of(events(stack.chat(model="mistral", messages=messages, seed=7, max_completion_tokens=5, stream=True)))
        == "Bonjour"
    )
    (call,) = apis["mistral"].calls
    assert (call.body["random_seed"], call.body["max_tokens"], call.body["messages"][0]["role"]) == (7, 5, "system")


def test_a_clients_own_field_is_never_dropped_to_please_an_api(site):
    response = site[0].chat(model="gemini", top_k=3)
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith('Invalid JSON payload received. Unknown name "top_k"')


def turn_of_messages(stack, model):
    body = {"model": model, "max_tokens": 9, "tools": [TOOL], "messages": HI}
    blocks = stack.post("/v1/messages", body).json()["content"]
    results = [{"type": "tool_result", "tool_use_id": block["id"], "content": "Sun"} for block in blocks]
    return stack.post(
        "/v1/messages",
        body | {"messages": [*HI, {"role": "assistant", "content": blocks}, {"role": "user", "content": results}]},
    )


def turn_of_responses(stack, model):
    body = {"model": model, "store": False, "tools": [{"type": "function", "name": "weather"}], "input": HI}
    items = stack.post("/v1/responses", body).json()["output"]
    results = [{"type": "function_call_output", "call_id": item["call_id"], "output": "Sun"} for item in items]
    return stack.post("/v1/responses", body | {"input": [*HI, *items, *results]})


def turn_of_a_chat_that_keeps_only_what_it_knows(stack, model):
    calls = stack.chat(model=model, tools=[FUNCTION]).json()["choices"][0]["message"]["tool_calls"]
    kept = [{name: call[name] for name in ("id", "type", "function")} for call in calls]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Sun"} for call in calls]
    return stack.chat(
        model=model, tools=[FUNCTION], messages=[*HI, {"role": "assistant", "tool_calls": kept}, *results]
    )


@pytest.mark.parametrize("model", ["gemini", "vertex"])
@pytest.mark.parametrize("turn", [turn_of_messages, turn_of_responses, turn_of_a_chat_that_keeps_only_what_it_knows])
def test_gemini_gets_its_own_signature_back(site, model, turn):
    stack, apis = site
    assert turn(stack, model).ok
    first, second = calls_in(apis[model].calls[1])
    assert first["extra_content"] == {"google": {"thought_signature": "S"}}
    assert first["id"] == "c1"
    assert "extra_content" not in second


def test_a_signature_is_not_given_to_one_who_guesses_its_calls_id(site):
    stack, apis = site
    stack.chat(model="gemini", tools=[FUNCTION])
    guess = {
        "role": "assistant",
        "tool_calls": [{"id": "c1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}],
    }
    assert stack.chat(model="gemini", messages=[*HI, guess, {"role": "tool", "tool_call_id": "c1", "content": ""}]).ok
    assert '"S"' not in json.dumps(apis["gemini"].calls[-1].body)


def test_openais_sdk_can_put_geminis_stream_together(site):
    with (
        site[0]
        .openai()
        .chat.completions.stream(model="gemini", messages=HI, stream_options={"include_usage": True}) as stream
    ):
        reply = stream.get_final_completion()
    assert [call.function.arguments for call in reply.choices[0].message.tool_calls] == ['{"city":"Bern"}'] * 2
    assert reply.choices[0].finish_reason == "tool_calls"
    assert reply.usage.completion_tokens == 20  # its thoughts are paid for too


def test_a_plain_request_is_sent_plain_where_streams_are_refused(site):
    assert content_of(site[0].chat(model="gpt")) == counting(3)


def test_an_image_is_made_where_our_response_format_is_refused(site):
    assert site[0].post("/v1/images/generations", {"model": "gpt", "prompt": "A dot"}).json()["data"] == [
        {"b64_json": PNG}
    ]


@pytest.mark.parametrize(
    ("complaint", "is_mended"),
    [
        ("max_tokens: 32000 > 8, which is the maximum allowed number", lambda body: body["max_tokens"] == 8),
        ("Invalid max_tokens value, the valid range of max_tokens is [1, 8]", lambda body: body["max_tokens"] == 8),
        ("Unknown parameter: 'stream_options'.", lambda body: "stream_options" not in body),
        ("text content blocks must be non-empty", lambda body: "content" not in body["messages"][1]),
        (
            "'messages.1' : for 'role:assistant' property 'reasoning_content' is unsupported",
            lambda body: body["messages"][1].keys() & {"reasoning", "reasoning_content"} == {"reasoning"},
        ),
        (
            "Invalid 'messages[1].tool_calls[0].id': string too long. Expected a string with maximum length 40",
            lambda body: len(body["messages"][2]["tool_call_id"]) <= 40,
        ),
    ],
)
def test_other_apis_complaints_are_mended(site, complaint, is_mended):
    stack, apis = site
    apis["fussy"].script = lambda call: (
        streams("Hi")(call) if is_mended(call.body) else call.json({"error": {"message": complaint}}, 400)
    )
    assert stack.post("/v1/messages", AGENTS_REQUEST | {"model": "fussy", "max_tokens": 32000}).ok
    assert len(apis["fussy"].calls) == 2


def test_a_template_that_cannot_continue_a_message_does_not_get_to_begin_another(site):
    stack, apis = site
    complaint = "continue_final_message is set but the final message does not appear in the chat"
    apis["fussy"].script = lambda call: call.json({"error": {"message": complaint}}, 400)
    body = {"model": "fussy", "max_tokens": 9, "messages": [*HI, {"role": "assistant", "content": "B"}]}
    assert complaint in stack.post("/v1/messages", body).text
    assert all(call.body["continue_final_message"] for call in apis["fussy"].calls)


def test_an_api_that_refuses_to_continue_a_message_does_not_get_to_begin_another(site):
    stack, apis = site
    refusal = {"error": {"message": "Unrecognized request arguments: add_generation_prompt, continue_final_message"}}
    apis["fussy"].script = lambda call: (
        call.json(refusal, 400) if "continue_final_message" in call.body else call.count()
    )
    body = {"model": "fussy", "max_tokens": 9, "messages": [*HI, {"role": "assistant", "content": "B"}]}
    assert "cannot continue a final assistant message" in stack.post("/v1/messages", body).text


def test_each_kind_of_model_list_brings_its_backend_up(site):
    stack, apis = site
    contexts = {entry["id"]: entry["max_model_len"] for entry in stack.get("/v1/models").json()["data"]}
    assert (contexts["claude"], contexts["together"]) == (200_000, 99)
    assert all(stack.chat(model=model).ok for model in ("claude", "together", "scoped"))
    assert apis["claude"].calls[0].headers["Authorization"] == "Bearer sk-ant-1"


def test_azure_gets_its_header_and_its_notes_reach_no_client(site):
    *chunks, _ = events(site[0].chat(model="azure", stream=True))
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == "Hi"
    assert "azure-1" not in site[0].logs + str(site[0].backends())


def test_headers_reach_an_own_engine_and_replace_the_bearer_key(site):
    stack, apis = site
    assert stack.chat(model="own").ok
    assert apis["own"].calls[0].headers.get_all("Authorization") == ["Token a b"]
    assert apis["own"].gets[-1].headers["X-Team"] == "4"


@pytest.mark.parametrize(
    "headers",
    [
        {"a b": "c"},
        {"a": "b\r\nc: d"},
        {"a": ""},
        {"Content-Length": "1"},
        {"api-key": "$AZURE_KEY"},
        {"a": "Bearer $KEY"},
    ],
)
def test_a_header_that_could_not_be_meant_is_refused(headers):
    with pytest.raises(pydantic.ValidationError):
        Backend(backend_url="http://gpu1", headers=headers)
