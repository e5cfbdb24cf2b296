"""What is particular to each protocol, seen through the front door."""

import json
import random

import pytest

from llm_server.backends.translating.native import SPARE_FRAMES
from llm_server.backends.transport import MAX_REPLY_BYTES
from tests.backends.engines import CHATML, CONTEXT, FastChat, Ollama, VllmDemo, encoded
from tests.support.clients import content_of, events, text_of
from tests.support.scripted import counting
from tests.support.waiting import wait_until

NATIVE = ("ollama", "fastchat", "vllm-demo")
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
PICTURE = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": "data:image/png;base64,aGk="}}]


def complete(proxy, model, prompt="Count", **fields):
    return proxy.post("/v1/completions", {"model": model, "prompt": prompt, "max_tokens": 20, **fields})


def sending(*frames, end=b"\0"):
    def script(call):
        for frame in frames:
            call.write(encoded(frame, end))
        call.end(marker=False)

    return script


def test_each_engine_is_recognised_and_described(proxy):
    listed = {model["id"]: model["max_model_len"] for model in proxy.get("/v1/models").json()["data"]}
    assert listed == {"openai": None, "ollama:latest": CONTEXT, "fastchat": CONTEXT, "vllm-demo": None}
    slots = {next(iter(backend["contexts"])): backend["slots"] for backend in proxy.backends()}
    assert slots == {"openai": 4, "ollama:latest": 1, "fastchat": 4, "vllm-demo": 32}


def test_what_an_engine_lacks_is_refused_by_name(proxy, engines):
    everywhere = [{"n": 2}, {"logit_bias": {"1": 5}}, {"tool_choice": "required"}, {"grammar": "x"}, {"top_p": 7}]
    text_only = [{"tools": TOOLS}, {"logprobs": True}, {"response_format": {"type": "json_object"}}]
    for name in NATIVE:
        for fields in everywhere + (text_only if name != "ollama" else []):
            response = proxy.chat(model=name, **fields)
            assert (response.status_code, *fields) == (400, response.json()["error"]["message"].split("'")[-2]), name
        for prompt in ([1, 2], ["a", "b"], ""):
            assert "prompt" in complete(proxy, name, prompt).json()["error"]["message"]
        if name != "ollama":
            assert "'image_url'" in proxy.chat(PICTURE, model=name).json()["error"]["message"]
        assert engines[name].calls == []


@pytest.mark.parametrize("name", NATIVE)
def test_options_that_are_switched_off_are_no_obstacle(proxy, engines, name):
    off = {"n": 1, "tools": TOOLS, "tool_choice": "none", "logprobs": False, "logit_bias": {}, "seed": None, "mine": 1}
    assert content_of(proxy.chat(model=name, max_completion_tokens=2, **off)) == counting(2)
    assert "tools" not in engines[name].calls[0].body
    assert complete(proxy, name, echo=True, max_tokens=2).json()["choices"][0]["text"] == "Count" + counting(2)
    nothing = complete(proxy, name, max_tokens=0).json()["choices"][0]
    assert (nothing["text"], nothing["finish_reason"], len(engines[name].calls)) == ("", "length", 2)


@pytest.mark.parametrize("name", NATIVE)
def test_no_value_in_any_field_is_a_server_error(proxy, engines, name):
    engine, draw = engines[name], random.Random(name).choice
    engine.script = lambda call: (engine.say(call, "ok"), engine.finish(call, "stop"))
    odd = [None, True, -1, 1.5, 10**30, "", "x", [], [None], [[]], ["x"], [{}], {}, {"type": []}, [{"function": 1}]]
    odd += [[{"type": "image_url"}], [{"function": {"arguments": "["}}], {"type": "json_schema", "json_schema": 1}]
    fields = ["top_k", "min_p", "seed", "stop", "stop_token_ids", "echo", "logprobs", "top_logprobs", "suffix"]
    fields += ["response_format", "tools", "reasoning_effort", "continue_final_message", "ignore_eos", "prompt"]
    for _ in range(60):
        message = {"role": draw(["user", "assistant", "tool", "x"]), "content": "Hi"}
        message[draw(["content", "tool_calls", "tool_call_id", "reasoning"])] = draw(odd)
        path, body = draw([("chat/completions", {"messages": [message]}), ("completions", {"prompt": "Hi"})])
        body |= {"model": name, draw(fields): draw(odd)}
        assert proxy.post(f"/v1/{path}", body).status_code in (200, 400), body


def test_vllm_demo_gets_only_sampling_options_and_the_configured_template(proxy, engines):
    proxy.chat("Hi", model="vllm-demo", max_tokens=1, top_k=0, stop="x", user="u", min_p=0, temperature=0)
    wanted = {"prompt": "<user>Hi<assistant>", "stream": True, "max_tokens": 1, "top_k": -1, "temperature": 0}
    assert engines["vllm-demo"].calls[0].body == {**wanted, "stop": ["x"]}


@pytest.mark.parametrize("end", [b"\0", b"\n"])
def test_vllm_demo_repeating_the_prompt_halving_a_character_and_taking_back_a_stop(proxy, engines, end):
    replies = ["Go", "GoGo\ufffd", "GoGo🙂", "GoGo🙂EN", "GoGo🙂"]
    engines["vllm-demo"].script = sending(*({"text": ["Go" + reply]} for reply in replies), end=end)
    chunks = list(events(complete(proxy, "vllm-demo", "Go", stop="END", stream=True)))
    assert [text_of([chunk]) for chunk in chunks[:-1]] == ["Go", "Go", "🙂", ""]


@pytest.mark.slow
def test_a_long_cumulative_reply_is_not_cut_for_its_total_size(proxy, engines):
    prompt, tokens = "p" * 100_000, MAX_REPLY_BYTES // 100_000 + 1
    assert complete(proxy, "vllm-demo", prompt, max_tokens=tokens).json()["choices"][0]["text"] == counting(tokens)


def test_endless_frames_are_cut_off(proxy, engines):
    def script(call):
        while True:
            call.write(encoded({"text": ["Count and on"]}) * 100)

    engines["vllm-demo"].script = script
    last = list(events(complete(proxy, "vllm-demo", stream=True, echo=True)))[-1]  # echo: no failover
    assert f"still sending after {20 + SPARE_FRAMES} frames" in last["error"]["message"]


def test_fastchat_chats_through_the_workers_template_and_never_lets_it_cut_the_prompt(proxy, engines):
    worker = engines["fastchat"]
    worker.script = lambda call: (worker.say(call, "ok"), worker.finish(call, "stop"))
    messages = [{"role": "developer", "content": "Obey {x}"}, {"role": "user", "content": [{"text": "Hi"}]}]
    proxy.post("/v1/chat/completions", {"model": "fastchat", "messages": messages, "stop": "x", "top_p": None})
    prompt = "<|im_start|>system\nObey {x}<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert worker.calls[0].body == {
        "model": "fastchat",
        "prompt": prompt,
        "echo": False,
        "max_new_tokens": CONTEXT - 11 - 1,
        "stop": ["x", CHATML["stop_str"]],
        "stop_token_ids": [2],
    }
    worker.routes["/count_token"] = lambda call: call.json({"count": CONTEXT - 1})
    response = complete(proxy, "fastchat")
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert len(worker.calls) == 1


@pytest.mark.parametrize(("number", "status"), [(40303, 400), (40301, 404), (50002, 500)])
def test_fastchats_error_codes(proxy, engines, number, status):
    engines["fastchat"].script = sending({"text": "It failed.", "error_code": number})
    response = complete(proxy, "fastchat")
    assert (response.status_code, response.json()["error"]["message"]) == (status, "It failed.")


def test_a_reply_that_fastchat_abandons_is_not_a_normal_finish(proxy, engines):
    engines["fastchat"].script = sending({"text": "a"}, {"text": "a", "finish_reason": "abort"})
    assert "abandoned" in list(events(complete(proxy, "fastchat", stream=True, echo=True)))[-1]["error"]["message"]


def test_ollama_gets_raw_prompts_and_its_own_names_for_options(proxy, engines):
    complete(proxy, "ollama", repetition_penalty=1.2, top_k=5, keep_alive=-1, options={"num_ctx": 9}, stop="x")
    call = engines["ollama"].calls[0]
    assert (call.path, call.body.pop("options")) == (
        "/api/generate",
        {"repeat_penalty": 1.2, "top_k": 5, "num_predict": 20, "stop": ["x"]},
    )
    flags = {"raw": True, "stream": True, "truncate": False, "shift": False}
    assert call.body == {"model": "ollama:latest", "prompt": "Count", **flags}


def test_ollama_carries_tools_images_reasoning_and_formats(proxy, engines):
    made = {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    engines["ollama"].script = sending(
        {"message": {"content": "", "thinking": "Hm"}},
        {"message": {"content": "", "tool_calls": [made, made]}},
        {"done": True, "done_reason": "stop"},
        end=b"\n",
    )
    earlier = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Rome"}'}}
    messages = [
        {"role": "user", "content": PICTURE},
        {"role": "assistant", "content": None, "tool_calls": [earlier]},
        {"role": "tool", "tool_call_id": "c1", "content": "Warm"},
    ]
    shape = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "object"}}}
    create = proxy.openai().chat.completions.create
    [choice] = create(model="ollama", messages=messages, tools=TOOLS, response_format=shape).choices
    assert (choice.finish_reason, choice.message.reasoning) == ("tool_calls", "Hm")
    assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [{"city": "Oslo"}] * 2
    assert len({call.id for call in choice.message.tool_calls}) == 2
    sent = engines["ollama"].calls[0].body
    assert (sent["tools"], sent["format"]) == (TOOLS, {"type": "object"})
    called = {"id": "c1", "function": {"name": "weather", "arguments": {"city": "Rome"}}}
    assert sent["messages"] == [
        {"role": "user", "content": "See", "images": ["aGk="]},
        {"role": "assistant", "content": "", "tool_calls": [called]},
        {"role": "tool", "content": "Warm", "tool_call_id": "c1", "tool_name": "weather"},
    ]


def test_an_error_inside_ollamas_stream(proxy, engines):
    engines["ollama"].script = sending({"response": "a"}, {"error": "it failed"}, end=b"\n")
    assert list(events(complete(proxy, "ollama", stream=True)))[-1]["error"]["message"] == "it failed"


def test_what_is_discovered_where_engines_differ(rig, request):
    warm, cold, sentencepiece, bare, misconfigured = Ollama(), Ollama(), FastChat(), VllmDemo(), VllmDemo("other")
    cold.routes["/api/ps"] = lambda call: call.json({"models": []})
    cold.routes["/api/show"] = lambda call: call.json({"parameters": "num_thread  1\nnum_ctx    4096"})
    sentencepiece.routes["/count_token"] = lambda call: call.json({"count": 3 if call.body["prompt"] else 1})
    del bare.routes["/health"]
    everyone = (warm, cold, sentencepiece, bare, misconfigured)
    for engine in everyone:
        request.addfinalizer(engine.start().stop)
    entries = [{"backend_url": engine.url} for engine in everyone]
    entries[-1] |= {"mode": "vllm-demo", "chat_template": "{% for %}"}
    stack = rig.stack(*entries, ready=False).wait_ready(4)

    def found():
        return sorted((*b["contexts"].items(), sorted(b["continues"])) for b in stack.backends() if b.get("up"))

    assert found() == [
        (("default", 0), ["completion"]),
        (("fastchat", CONTEXT), []),
        (("ollama:latest", 4096), ["completion"]),
        (("ollama:latest", CONTEXT), ["completion"]),
    ]
    wait_until(lambda: len(stack.get("/v1/models").json()["data"]) == 3)
    for _ in range(4):
        assert content_of(stack.chat(model="ollama", max_tokens=1)) == counting(1)
    assert (len(warm.calls), len(cold.calls)) == (4, 0)
    assert "set a chat_template" in stack.chat(model="default").json()["error"]["message"]
    wait_until(lambda: "its chat_template is unusable: line 1" in stack.logs)


def test_ollama_is_asked_again_without_a_think_that_it_refuses(proxy, engines):
    ollama = engines["ollama"]
    refusal = '"ollama" does not support thinking'
    ollama.script = lambda call: ollama.refuse(call, refusal) if call.body.get("think") else ollama.count(call)
    assert content_of(proxy.chat(model="ollama", max_tokens=2, reasoning_effort="low")) == counting(2)
    assert [call.body.get("think") for call in ollama.calls] == ["low", True, None]


@pytest.mark.parametrize(
    ("choice", "written"),
    [
        ({"type": "function", "function": {"name": "g"}}, '{"a": 1}'),
        ("required", '{"name": "g", "arguments": {"a": 1}}'),
    ],
)
def test_ollama_is_held_to_a_forced_tool(proxy, engines, choice, written):
    ollama, tools = engines["ollama"], [{"type": "function", "function": {"name": name}} for name in "fg"]
    ollama.script = lambda call: (*(ollama.say(call, letter) for letter in written), ollama.finish(call, "stop"))
    message = proxy.chat(model="ollama", tools=tools, tool_choice=choice).json()["choices"][0]["message"]
    assert [call["function"] for call in message["tool_calls"]] == [{"name": "g", "arguments": '{"a":1}'}]
    assert "format" in ollama.calls[0].body


def test_a_forced_tool_whose_parameters_are_no_schema_is_refused(proxy):
    tools = [{"type": "function", "function": {"name": "f", "parameters": "none"}}]
    assert proxy.chat(model="ollama", tools=tools, tool_choice="required").status_code == 400
