"""However a request spells its length, the engine gets the one that was set aside from the quota."""

import collections

import pytest

from llm_server.protocol.request import LENGTH_FIELDS, check_request

SETTINGS = {"keys": [{"name": "ada", "key": "ada", "tokens_per_day": 5000}, {"name": "bob", "key": "bob"}]}
HI = [{"role": "user", "content": "hi"}]


def test_a_second_length_does_not_get_past_a_quota(stack, backend, background):
    def prefer_n_predict(call):
        call.body["max_tokens"] = call.body["n_predict"]  # as llama.cpp does
        call.count()

    backend.script = prefer_n_predict
    replies = [background(stack.chat, key="ada", max_tokens=1, n_predict=4000) for _ in range(16)]
    lengths = [reply.result().json().get("usage", {}).get("completion_tokens") for reply in replies]
    assert collections.Counter(lengths) == {1: 16}


def test_under_a_quota_the_length_holds_on_an_engine_that_knows_only_max_tokens(stack):
    assert stack.chat(key="ada", max_completion_tokens=1).json()["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "hi", "max_tokens": 2}),
        ("/completion", {"prompt": "hi", "max_new_tokens": 2}),
        ("/v1/messages", {"messages": HI, "max_tokens": 2}),
        ("/v1/responses", {"input": "hi", "max_output_tokens": 2}),
    ],
)
def test_every_dialect_that_passes_fields_on_sends_one_length(stack, backend, path, body):
    assert stack.post(path, {"model": "m", "n_predict": 40, "max_completion_tokens": 50, **body}, key="bob").ok
    assert {value for field, value in backend.calls[0].body.items() if field in LENGTH_FIELDS} == {2}


@pytest.mark.parametrize(
    ("given", "most", "sent"),
    [
        ({"max_tokens": 40, "num_predict": 2}, None, {"max_tokens": 2, "num_predict": 2}),
        ({"max_tokens": 2, "n_predict": -1}, None, {"max_tokens": 2}),
        ({"max_tokens": 2, "n_predict": 0}, None, {"max_tokens": 2, "n_predict": 2}),
        ({"max_tokens": 0}, None, {"max_tokens": 0}),
        ({"max_length": 9, "max_new_tokens": 7}, 5, {"max_tokens": 5, "max_length": 5, "max_new_tokens": 5}),
        ({"max_tokens": 2, "auto_max_new_tokens": True}, None, {"max_tokens": 2}),
        ({"max_tokens": 2, "MAX_TOKENS": 40, "Options": {"num_predict": 40}}, None, {"max_tokens": 2}),
        ({"max_tokens": 0, "n_predict": 40}, None, {"max_tokens": 40, "n_predict": 40}),
        ({"max_tokens": 0}, 5, {"max_tokens": 1}),
        ({"max_completion_tokens": 9, "n_predict": 3}, 5, {"max_completion_tokens": 3, "n_predict": 3}),
        ({"n_predict": None}, 5, {"max_tokens": 5}),
    ],
    ids=str,
)
def test_the_fields_that_limit_a_length_agree(given, most, sent):
    assert check_request("chat", {"messages": HI, **given}, most, False).body == {"messages": HI, **sent}


@pytest.mark.parametrize("field", ["Model", "N", "Best_Of", "Messages", "PROMPT", "Stream", "User", "Top_Logprobs"])
def test_a_checked_field_does_not_reach_the_engine_in_another_case(stack, backend, field):
    stack.chat(key="bob", **{field: 50, "camelCase": 1}).raise_for_status()
    assert field not in backend.calls[-1].body
    assert backend.calls[-1].body["camelCase"] == 1
