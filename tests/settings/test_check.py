"""What `check` and `serve` say of a file that is valid YAML, or another proxy's, and would not do what was meant."""

import json
import re
import socket
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from llm_server.cli import main
from tests.support.waiting import wait_until

LITELLM = """\
# my proxy
model_list:
  - model_name: llama
    litellm_params: {model: hosted_vllm/llama, api_base: "http://gpu1:8000/v1", api_key: os.environ/KEY}
general_settings:
  master_key: sk-secret
"""
LLAMA_SWAP = """\
# my models
models:
  "qwen":
    cmd: |
      llama-server --port ${PORT} -m qwen.gguf
    ttl: 60
"""


def on_demand(**more):
    return yaml.safe_dump({"cluster": [{"backend_url": "127.0.0.1:9", "models": "m", "start": "true", **more}]})


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (LITELLM, "line 2: model_list is a setting of LiteLLM"),
        (LITELLM.replace("\n", "\r\n").encode("utf-16"), "line 2: model_list is a setting of LiteLLM"),
        (LITELLM + "general_settings: {}\n", "LiteLLM"),
        (json.dumps(yaml.safe_load(LITELLM)), "LiteLLM"),
        ("include: [models.yaml]\nrouter_settings: {num_retries: 2}\n", "LiteLLM"),
        ("replicaCount: 1\nproxy_config:\n  model_list: []\n", "LiteLLM"),
        (LLAMA_SWAP, "line 4: cmd is a setting of llama-swap"),
        ("healthCheckTimeout: 500\n" + LLAMA_SWAP, "line 1: healthCheckTimeout is a setting of llama-swap"),
        ("models:\n  qwen: {cmd: llama-server --port ${PORT}}\n", "llama-swap"),
        ("peers:\n  other: {proxy: 'http://gpu2', models: [a]}\n", "llama-swap"),
    ],
)
@pytest.mark.parametrize("command", ["check", "serve"])
def test_another_proxys_file_leads_to_the_page_that_translates_it(run_on, command, content, words):
    result = run_on(content, command)
    assert result.exit_code == 1
    assert words in result.output
    assert "sk-secret" not in result.output
    assert "llama-swap" in Path(result.output.rpartition(", see ")[2].strip()).read_text()


def test_a_file_that_is_half_translated_also_gets_its_own_mistakes(run_on):
    output = run_on("cluster:\n- {backend_url: a, concurent_gens: 1, cmd: run}\n", "check").output
    assert "did you mean concurrent_gens?" in output
    assert "cmd is a setting of llama-swap" in output


def test_a_file_of_ours_is_not_taken_for_another_proxys(run_on):
    assert run_on("aliases: {cmd: llama, model_list: llama}\n", "check").exit_code == 0
    assert "from-litellm" not in run_on("# model_list: was here\nmodels: [a]\n", "check").output


@pytest.mark.parametrize("content", [b"", b"\n", b"\xef\xbb\xbf", b"# only the first line is left\n"])
def test_an_empty_file_is_an_error(run_on, content):
    result = run_on(content, "check")
    assert result.exit_code == 1
    assert "is empty. Restore it, or write {} in it" in result.output


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("groups: [{name: staff}]\nkeys: [{name: a, key: b, group: staf}]", "line 2: keys[0].group: No group is named"),
        ("groups: [{name: staff}]\nkeys: [{name: a, key: b, group: staf}]", "Did you mean 'staff'?"),
        ("trusted_proxies: 10.0.0.5\nsign_on: {allow: a, headers: {user: U}, groups: {a: lab}}", "groups add lab"),
        ("cluster: [{backend_url: a, models: [m, n]}]\naliases: {m: n}", "this alias is never used"),
    ],
)
def test_a_name_that_cannot_do_what_was_meant_is_an_error(run_on, content, words):
    result = run_on(content, "check")
    assert result.exit_code == 1
    assert words in result.output


@pytest.mark.parametrize(
    "content", ["anonymous_models:", "keys:\n- name: a\n  key: b\n  models:", "groups:\n- name: a\n  models:"]
)
def test_a_list_of_models_that_has_lost_its_last_entry_does_not_allow_all(run_on, content):
    assert "write [] for no model, or null for all" in run_on(f"{content}\n  # - qwen\n", "check").output
    assert run_on(f"{content} null", "check").exit_code == 0
    assert run_on(f"{content} []", "check").exit_code == 0


def test_a_key_in_the_file_may_name_a_managed_group(run_on):
    content = "data_dir: data\nkeys: [{name: a, key: b, group: %s}]"
    assert run_on(content % "lab", "groups", "add", "lab").exit_code == 0
    assert run_on(content % "lab", "check").exit_code == 0
    assert "Did you mean 'lab'?" in run_on(content % "labs", "check").output


def test_a_file_can_ask_for_every_default(run_on, caplog):
    assert run_on("{}\n", "check").exit_code == 0
    assert caplog.text == ""


def test_check_warns_of_a_backend_that_no_daemon_here_would_serve(run_on, monkeypatch):
    result = run_on(on_demand(runs_on="gpu-l", start="./elsewhere"), "check", "--probe")
    assert result.exit_code == 0
    assert f"named 'gpu-l' runs, and one on this machine is named {socket.gethostname()!r}" in result.output
    assert "Warning" not in run_on(on_demand(runs_on=socket.gethostname().upper()), "check").output
    monkeypatch.setenv("LLM_SERVER_NAME", "gpu-l")
    assert "Warning" not in run_on(on_demand(runs_on="gpu-l"), "check").output


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"start": "./missing --port 9"}, "missing, does not exist"),
        ({"start": "GPU=1 ./missing", "runs_on": socket.gethostname()}, "missing, does not exist"),
        ({"start": "./config.yml"}, "is not executable"),
        ({"start": "no-such-program"}, "is not on PATH"),
        ({"stop": "./missing"}, "its stop command"),
    ],
)
def test_the_probe_finds_a_command_that_could_not_run(run_on, setting, words):
    result = run_on(on_demand(**setting), "check", "--probe")
    assert result.exit_code == 1
    assert words in result.output


def test_the_probe_looks_for_a_script_beside_the_config_file(run_on, tmp_path):
    (tmp_path / "engine.sh").touch(0o700)
    assert run_on(on_demand(start="./engine.sh"), "check", "--probe").exit_code == 0


def test_a_port_left_over_from_llama_swap_is_not_asked_of_the_environment(run_on, monkeypatch):
    monkeypatch.delenv("PORT", raising=False)
    assert "choose a port for each backend" in run_on(on_demand(start="engine --port ${PORT}"), "check").output


@pytest.mark.parametrize("more", [{}, {"overflow_after": 0}])
def test_the_probe_blames_the_scheme_when_an_engine_speaks_no_tls(run_on, rig, more):
    entry = {"backend_url": rig.backend().url.replace("http:", "https:"), **more}
    assert "write http:// in its backend_url" in run_on(json.dumps({"cluster": [entry]}), "check", "--probe").output


def test_a_name_that_the_file_holds_cannot_be_freed_by_revoking(run_on, tmp_path):
    content = json.dumps({"data_dir": str(tmp_path), "keys": [{"name": "bob", "key": "k"}]})
    assert "take it out of the config file" in run_on(content, "keys", "add", "bob").output


@pytest.mark.parametrize("name", ["config/config.yaml", "config.yml"])
def test_a_file_with_nearly_the_default_name_is_not_passed_over(tmp_path, monkeypatch, caplog, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LLM_SERVER_CONFIG", raising=False)
    assert f"{tmp_path}/config/config.yml does not exist. Name another" in CliRunner().invoke(main, ["check"]).output
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("keys: [{name: a, key: b}]")
    advice = f"If {name} is meant, rename it to config/config.yml"
    assert advice in CliRunner().invoke(main, ["check"]).output
    with socket.create_server(("127.0.0.1", 0)) as taken:  # so that `serve` ends once it has read its settings
        serve = ["serve", "--backend", "127.0.0.1:9", "--listen", str(taken.getsockname()[1])]
        assert advice in CliRunner().invoke(main, serve).output
        Path(name).write_text("another_program: true")
        assert "Cannot listen" in CliRunner().invoke(main, serve).output
    assert f"No config file is in use. {advice}" in caplog.text


def test_the_starter_file_is_valid_and_points_to_files_that_exist(run_on, tmp_path):
    path = tmp_path / "starter.yml"
    assert CliRunner().invoke(main, ["init", "--config", str(path)]).exit_code == 0
    named = re.findall(r"(?m)^# (?:Every setting|The manual): (.*)", path.read_text())
    assert [Path(each).is_file() for each in named] == [True, True]
    assert run_on(path.read_text(), "check").exit_code == 0


def test_a_daemon_says_which_backend_it_leaves_to_another(rig):
    stack = rig.stack({"backend_url": rig.backend().url, "runs_on": "gpu-l"}, ready=False)
    wait_until(lambda: "a daemon named 'gpu-l' runs" in stack.daemons[0].log, "the warning")
