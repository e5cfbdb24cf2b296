"""Warnings about a config file that is valid, but would not do what was meant."""

import json

import pytest

from tests.support.waiting import wait_until

CLUSTER = "cluster: [{backend_url: '127.0.0.1:9', models: [llama, 'qwen:latest']}]\n"
NO_LAMA = "No backend has a model that matches 'lama'. They have: 'llama', 'qwen:latest'."


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("cluster: [{backend_url: 'localhost:8400/v1'}]", "the proxy's own address"),
        ("listen: 0.0.0.0:8000\ncluster: [{backend_url: '127.0.0.1:8000'}]", "the proxy's own address"),
        (CLUSTER + "aliases: {gpt-4o: lama}", f"line 2: aliases.gpt-4o: {NO_LAMA}"),
        (CLUSTER + "aliases: {a: b, b: llama}", "aliases.a: 'b' is an alias. Name its model."),
        (CLUSTER + "default_model: lama", f"default_model: {NO_LAMA}"),
        (CLUSTER + "fallbacks: {lama: qwen}", f"fallbacks.lama: {NO_LAMA}"),
        (CLUSTER + "fallbacks: {qwen: lama}", f"fallbacks.qwen: {NO_LAMA}"),
        (CLUSTER + "anonymous_models: lama", f"anonymous_models: {NO_LAMA}"),
        (CLUSTER + "groups: [{name: g, models: lama}]", f"groups[0].models: {NO_LAMA}"),
        (CLUSTER + "keys: [{name: a, key: b, models: lama}]", f"keys[0].models: {NO_LAMA}"),
    ],
)
def test_check_accepts_the_file_and_names_the_slip(run_on, content, words):
    result = run_on(content, "check")
    assert result.exit_code == 0
    assert words in result.output
    assert result.output.count("Warning") == 1


@pytest.mark.parametrize(
    "content",
    [
        "admin_key: $ecret-7f3a9c",
        "cluster: [{backend_url: a, models: m, start: \"/bin/sh -c 'engine $HOME'\"}]",
        "cluster: [{backend_url: 'gpu1:8400'}]",
        "cluster: [{backend_url: a}, {backend_url: b, models: m}]\ndefault_model: one-that-a-may-list",
        CLUSTER + "registration_key: k\ndefault_model: one-that-a-worker-brings",
        CLUSTER + "aliases: {'gpt-*': qwen, b: 'llama:latest'}\ndefault_model: gpt-4o\nfallbacks: {qwen: b}",
        CLUSTER + "anonymous_models: 'll*'",
    ],
)
def test_a_file_that_may_be_right_gets_no_warning(run_on, content):
    result = run_on(content, "check")
    assert result.exit_code == 0
    assert "Warning" not in result.output


@pytest.mark.parametrize(("models", "refused"), [(["lama"], "lama"), ({"meta/llama": "llama"}, "llama")])
def test_the_probe_and_the_log_name_a_model_that_the_engine_does_not_list(run_on, rig, models, refused):
    entry = {"backend_url": rig.backend(models=["meta/llama"]).url, "models": models}
    warning = f"may refuse the model {refused!r}, since it lists only 'meta/llama'"
    assert warning in run_on(json.dumps({"cluster": [entry]}), "check", "--probe").output
    stack = rig.stack(entry, fronts=0, ready=False)
    wait_until(lambda: warning in stack.logs, "the warning")


def test_the_probe_compares_names_with_what_the_engines_list(run_on, rig):
    renamed = {"backend_url": rig.backend(models=["meta/llama"]).url, "models": {"llama": "meta/llama"}}
    cluster = [renamed, {"backend_url": rig.backend(models=["qwen:latest"]).url}]
    output = run_on(json.dumps({"cluster": cluster, "aliases": {"a": "lama", "b": "qwen"}}), "check", "--probe").output
    assert f"aliases.a: {NO_LAMA}" in output
    assert output.count("Warning") == 1


def test_a_running_server_names_the_slip_in_its_log_and_in_its_answers(rig):
    keys = [{"name": "any", "key": "any"}, {"name": "narrow", "key": "narrow", "models": "m"}]
    stack = rig.stack(rig.backend(), aliases={"gpt-4o": "lama"}, default_model="qwn", keys=keys)
    stack.save(cluster=[stack.settings["cluster"][0] | {"models": "m"}])
    wait_until(lambda: "aliases.gpt-4o: No backend has a model that matches 'lama'" in stack.logs, "the warning")

    def refusal(key, **model):
        body = {"messages": [{"role": "user", "content": "hi"}], **model}
        response = stack.post("/v1/chat/completions", body, key=key)
        assert response.status_code == 404
        return response.json()["error"]["message"]

    assert refusal("any", model="gpt-4o").startswith("'gpt-4o' stands for the model 'lama', which does not exist.")
    assert refusal("any").startswith("The default stands for the model 'qwn'")
    assert refusal("narrow", model="gpt-4o").startswith("The model 'gpt-4o' does not exist.")
