"""What each engine is sent, and how its refusals are read."""

import json

import pytest

from tests.support.clients import content_of, events, text_of
from tests.support.scripted import Call, counting
from tests.support.waiting import wait_until

CONTEXT = 2048
OWNERS = {
    "vllm": "vllm",
    "sglang": "sglang",
    "llama.cpp": "llamacpp",
    "llama-cpp-python": "me",
    "tgi": "an-org",
    "llama-swap": "llama-swap",
    "unknown": "someone",
}
KEYS = [
    {"name": "capped", "key": "capped-key", "limits": {"max_output_tokens": 5}},
]
TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]
NAMED = {"type": "function", "function": {"name": "g"}}
SCHEMA = {"type": "object"}
GONE = object()


def detokenize(call):
    return call.json({"text": "a"}) if call.body["tokens"][0] < 49152 else call.json({"message": "no such id"}, 400)


@pytest.fixture(scope="module")
def _cluster(module_rig):
    engines = {name: module_rig.backend((name,), owner, CONTEXT) for name, owner in OWNERS.items()}
    info = {"router": "text-generation-router", "max_total_tokens": CONTEXT}
    engines["tgi"].routes["/info"] = lambda call: call.json(info)
    engines["sglang"].routes["/detokenize"] = detokenize
    engines["llama-cpp-python"].routes["/openapi.json"] = lambda call: call.json({})
    settings = {"keys": KEYS, "auth_required": False, "scheduler": {"pause": False}}
    return module_rig.stack(*engines.values(), **settings), engines


@pytest.fixture
def engines(_cluster):
    for engine in _cluster[1].values():
        engine.script, engine.calls = Call.count, []
    return _cluster[1]


@pytest.fixture
def proxy(_cluster, engines):
    return _cluster[0].wait_ready()


def dropped(*names):
    return dict.fromkeys(names, 1), dict.fromkeys(names, GONE)


@pytest.mark.parametrize(
    ("model", "given", "sent"),
    [
        ("unknown", *dropped("stream_interval", "draft_model", "models", "plugins", "service_tier")),
        ("vllm", *dropped("ec_transfer_params", "session_id")),
        ("sglang", *dropped("routed_dp_rank", "disagg_prefill_dp_rank", "extra_key")),
        ("llama-swap", *dropped("ec_transfer_params", "routed_dp_rank", "draft_model")),
        ("unknown", {"session_id": "s", "brand_new": 1}, {"session_id": "s", "brand_new": 1}),
        ("sglang", {"top_logprobs": 49000, "logprobs": True}, {"top_logprobs": 20, "logprobs": True}),
        ("llama.cpp", {"n_probs": 49000.0}, {"n_probs": 20}),
        ("vllm", {"prompt_logprobs": -1}, {"prompt_logprobs": 20}),
        ("llama.cpp", {"repeat_last_n": 250_000_000}, {"repeat_last_n": CONTEXT}),
        (
            "llama.cpp",
            {"dry_penalty_last_n": -1, "repeat_last_n": 64},
            {"dry_penalty_last_n": CONTEXT, "repeat_last_n": 64},
        ),
        ("llama.cpp", {"tools": TOOLS, "tool_choice": NAMED}, {"tools": TOOLS[1:], "tool_choice": "required"}),
        ("llama-swap", {"tools": TOOLS, "tool_choice": NAMED}, {"tools": TOOLS[1:], "tool_choice": "required"}),
        ("llama.cpp", {"reasoning_effort": "max"}, {"chat_template_kwargs": {"reasoning_effort": "high"}}),
        ("llama.cpp", {"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}),
        ("llama.cpp", {"tools": TOOLS, "logprobs": True}, {"stream": GONE}),
        ("vllm", {"thinking_budget_tokens": 9}, {"thinking_token_budget": 9, "thinking_budget_tokens": GONE}),
        (
            "sglang",
            {"json_schema": SCHEMA},
            {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}}},
        ),
        ("tgi", {"max_completion_tokens": 2}, {"max_tokens": 2, "max_completion_tokens": GONE}),
        (
            "unknown",
            {"key": "capped-key", "max_completion_tokens": 2},
            {"max_tokens": 2, "max_completion_tokens": GONE},
        ),
        ("unknown", {"max_completion_tokens": 2}, {"max_completion_tokens": 2, "max_tokens": GONE}),
        ("tgi", {"stop": "x", "presence_penalty": 0}, {"stop": ["x"], "presence_penalty": GONE}),
        ("tgi", {"response_format": {"type": "json_object"}}, {"response_format": {"type": "json", "value": SCHEMA}}),
    ],
)
def test_what_an_engine_is_sent(proxy, engines, model, given, sent):
    assert proxy.chat(model=model, **given).status_code == 200
    assert {field: engines[model].calls[0].body.get(field, GONE) for field in sent} == sent


@pytest.mark.parametrize(
    ("model", "given", "sent"),
    [
        (
            "vllm",
            {"content": [{"type": "text", "text": "a", "uuid": "theirs"}]},
            {"content": [{"type": "text", "text": "a"}]},
        ),
        ("tgi", {"content": "See ![](http://127.0.0.1/a.png)"}, {"content": "See ![ ](http://127.0.0.1/a.png)"}),
        ("tgi", {"content": "", "tool_calls": [{"id": "1"}]}, {"tool_calls": [{"id": "1"}]}),
    ],
)
def test_what_becomes_of_a_message(proxy, engines, model, given, sent):
    proxy.chat(model=model, messages=[{"role": "user", **given}])
    assert engines[model].calls[0].body["messages"] == [{"role": "user", **sent}]


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ("sglang", {"prompt": [1000000]}),
        ("sglang", {"prompt": [[1], [-1]]}),
        ("sglang", {"stop_regex": "(a+)+$"}),
        ("sglang", {"stop_token_ids": list(range(65)), "min_tokens": 1}),
        ("llama-swap", {"stop_regex": "(a+)+$"}),
        ("llama.cpp", {"samplers": ["penalties"] * 65}),
        ("llama.cpp", {"n_probs": "49000"}),
    ],
)
def test_what_would_harm_an_engine_is_refused_by_name(proxy, engines, model, fields):
    response = proxy.post("/v1/completions", {"model": model, "prompt": "a", **fields})
    assert (response.status_code, engines[model].calls) == (400, [])
    assert next(iter(fields)) in response.json()["error"]["message"]


def test_token_ids_that_sglang_has_pass(proxy):
    assert proxy.post("/v1/completions", {"model": "sglang", "prompt": [1, 49151]}).status_code == 200


def test_token_ids_are_not_blamed_when_sglang_is_too_busy_to_check_them(proxy, engines, monkeypatch):
    answers = [detokenize, lambda call: call.json({"message": "busy"}, 503)]
    monkeypatch.setitem(engines["sglang"].routes, "/detokenize", lambda call: answers.pop()(call))
    assert proxy.post("/v1/completions", {"model": "sglang", "prompt": [1]}).status_code == 200


TOO_LONG = {
    "vllm": "This model's maximum context length is 2048 tokens. However, your prompt contains at least 2049",
    "sglang": "Input length (3011 tokens) exceeds the maximum allowed length (2042 tokens).",
    "llama.cpp": "request (3011 tokens) exceeds the available context size (2048 tokens), try increasing it",
    "llama-cpp-python": "Requested tokens (3011) exceed context window of 2048",
    "tgi": "Input validation error: `inputs` must have less than 2048 tokens. Given: 3011",
}


@pytest.mark.parametrize("model", TOO_LONG)
def test_only_the_engine_calls_a_prompt_too_long(proxy, engines, model):
    assert proxy.chat("word " * 3000, model=model).status_code == 200
    engines[model].script = lambda call: call.json(
        {"error": {"message": TOO_LONG[model]}}, 422 if model == "tgi" else 400
    )
    response = proxy.chat(model=model)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")


def test_a_server_that_might_cut_a_prompt_is_not_sent_one_that_cannot_fit(proxy, engines):
    assert proxy.chat("word " * 3000, model="unknown").json()["error"]["code"] == "context_length_exceeded"
    assert engines["unknown"].calls == []


def test_tools_do_not_count_since_a_template_may_ignore_them(proxy):
    tools = [{"type": "function", "function": {"name": "f", "description": "word " * 3000}}]
    assert proxy.chat(model="unknown", tools=tools).status_code == 200


def refuses(wrong, message):
    """An engine that answers 400 while `wrong(body)` holds."""

    def script(call):
        if wrong(call.body):
            return call.json({"error": {"message": message}}, 400)
        call.body |= {"sent": dict(call.body), "max_tokens": 2}
        return call.count()

    return script


def messages(proxy, model, **fields):
    body = {"model": model, "max_tokens": 32000, "messages": [{"role": "user", "content": "1" * 510}]}
    return proxy.post("/v1/messages", body | fields)


@pytest.mark.parametrize(
    ("message", "limit"),
    [
        (
            "This model's maximum context length is 2048 tokens on this server. You requested a total of "
            "2568 tokens: 520 tokens from the input messages and 2048 tokens for the completion.",
            1528,
        ),
        ("Requested token count exceeds the model's maximum context length.", 1518),
        ("max_tokens is too large: 2048. This model supports at most 1024 completion tokens.", 1024),
    ],
    ids=["by its message", "by its tokenizer", "by its longest reply"],
)
def test_a_limit_of_ours_that_is_refused_is_lowered(proxy, engines, message, limit):
    engine = engines["sglang"]
    engine.script = refuses(lambda body: body["max_tokens"] > limit, message)
    engine.routes["/tokenize"] = lambda call: call.json({"tokens": [1] * 530})
    assert messages(proxy, "sglang").status_code == 200
    assert [call.body.get("sent", call.body)["max_tokens"] for call in engine.calls] == [CONTEXT, limit]


def test_a_limit_of_the_clients_own_is_not(proxy, engines):
    engines["sglang"].script = refuses(lambda body: body["max_tokens"] > 9, "exceeds the model's context length")
    assert proxy.chat(model="sglang", max_tokens=2000).status_code == 400
    assert len(engines["sglang"].calls) == 1


def test_no_limit_on_llama_cpps_route_means_the_context(proxy, engines):
    engines["vllm"].script = refuses(lambda body: False, "")
    proxy.post("/completion", {"model": "vllm", "prompt": "a", "n_predict": -1})
    assert engines["vllm"].calls[0].body["sent"]["max_tokens"] == CONTEXT


@pytest.mark.parametrize(
    "field", ["chat_template_kwargs", "reasoning_content", "thinking_budget_tokens", "stream_options"]
)
def test_a_strict_server_gets_a_translated_request_without_what_it_refuses(proxy, engines, field):
    engines["unknown"].script = refuses(lambda body: field in json.dumps(body), f"property '{field}' is unsupported")
    earlier = [{"type": "thinking", "thinking": "Hm.", "signature": ""}, {"type": "text", "text": "Hello."}]
    turns = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": earlier},
        {"role": "user", "content": "So?"},
    ]
    response = messages(proxy, "unknown", messages=turns, thinking={"type": "enabled", "budget_tokens": 1024})
    assert (response.status_code, len(engines["unknown"].calls)) == (200, 2)


def test_a_limit_of_ours_takes_the_name_that_openais_reasoning_models_want(proxy, engines):
    refusal = "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens'."
    engines["unknown"].script = refuses(lambda body: "max_tokens" in body, refusal)
    assert messages(proxy, "unknown", max_tokens=9).status_code == 200
    assert engines["unknown"].calls[1].body["max_completion_tokens"] == 9


def test_a_field_of_the_clients_own_is_not_taken_out(proxy, engines):
    engines["unknown"].script = refuses(lambda body: "reasoning_effort" in body, "'reasoning_effort' is unsupported")
    assert proxy.chat(model="unknown", reasoning_effort="low").status_code == 400


def tgi_event(message):
    def script(call):
        call.backend.script = Call.count
        call.write(b"data: %b\n\n" % json.dumps({"error": {"message": message, "http_status_code": 422}}).encode())
        call.end()

    return script


def test_tgis_overload_in_a_stream_is_tried_again(proxy, engines):
    engines["tgi"].script = tgi_event("Model is overloaded")
    assert text_of(events(proxy.chat(model="tgi", stream=True))) == counting(3)


def test_tgis_overflow_in_a_stream_is_the_clients_fault(proxy, engines):
    engines["tgi"].script = tgi_event(TOO_LONG["tgi"])
    assert proxy.chat(model="tgi", stream=True).status_code == 400


def test_tgis_failed_shard_is_not_the_clients_fault(proxy, engines):
    engines["tgi"].script = lambda call: call.json({"error": "Request failed during generation: Server error"}, 424)
    assert proxy.chat(model="tgi").status_code == 500


def test_tgis_finish_reasons_become_openais(proxy, engines):
    engines["tgi"].script = lambda call: (call.send("a", "eos_token"), call.end())
    assert next(events(proxy.chat(model="tgi", stream=True)))["choices"][0]["finish_reason"] == "stop"


def test_llama_cpp_pythons_model_list_is_left_alone(proxy, engines):
    engine = engines["llama-cpp-python"]
    engine.gets = []
    wait_until(lambda: len(engine.gets) >= 2, "two checks")
    assert {call.path for call in engine.gets} == {"/openapi.json"}


def test_sglangs_checks_do_not_wait_for_its_scheduler(proxy, engines):
    engine = engines["sglang"]
    engine.gets = []
    wait_until(lambda: sum(call.path == "/ready" for call in engine.gets) >= 2, "two checks")
    assert not any("server_info" in call.path for call in engine.gets)


def test_only_text_is_joined_in_a_plain_reply(proxy, engines):
    def script(call):
        for text in "ab":
            choice = {"index": 0, "delta": {"content": text}, "native_finish_reason": "stop"}
            call.write(call._event(choices=[choice]))
        call.end()

    engines["unknown"].script = script
    response = proxy.chat(model="unknown")
    assert (content_of(response), response.json()["choices"][0]["native_finish_reason"]) == ("ab", "stop")


def test_a_prompt_that_fits_nowhere_does_not_wait_for_the_largest_backend(rig):
    small, large = rig.backend(context=100), rig.backend(context=200)
    stack = rig.stack(small, large)
    large.stop()
    wait_until(lambda: stack.backends_up() == 1, "the larger one to be down")
    assert stack.chat("word " * 300).status_code == 200
