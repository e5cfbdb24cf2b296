"""The real coding agents, with the settings of docs/clients.md, work through the proxy."""

import base64
import json
import re
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.front.dialects.chat_scripts import OVERFLOWS, PNG, answers, fragment, streams
from tests.front.dialects.manual import documented, exported, loopback_only
from tests.front.dialects.pdfs import page, pdf
from tests.records.helpers import ADMIN_KEY, admin
from tests.support.installs import node_modules, path_with_node, python_env
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.opt_in, pytest.mark.slow, pytest.mark.timeout(900)]

KEY = "agent-secret-key"
BACKEND = {"models": ("my-model",), "context": 40_000}
SETTINGS = {"keys": [{"name": "agent", "key": KEY}], "aliases": {"gpt-*": "my-model"}, "timeouts": {"keep_alive": 0.5}}
ANSWER = "The note says 한é🙂."
CLAUDE_CODE_OFFLINE = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_TELEMETRY": "1",
    "DISABLE_AUTOUPDATER": "1",
}
CODEX_OFFLINE = """
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features = { apps = false, plugins = false, remote_plugin = false, daemon_auto_start = false, daemon_updates = false }
"""


@pytest.fixture
def work(tmp_path):
    folder = tmp_path / "work"
    folder.mkdir()
    (folder / "note.txt").write_text("marmalade\n")
    (folder / "dot.png").write_bytes(base64.b64decode(PNG))
    return folder


def run(command, work, **settings):
    """In a home of its own."""
    environment = {"PATH": path_with_node(), "HOME": str(work.parent), **loopback_only(), **settings}
    result = subprocess.run(
        command, cwd=work, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=500
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def calls_then_answers(*calls):
    """Waits through a keep-alive, reasons, makes interleaved calls, and answers once it has their results."""
    texts = [json.dumps(arguments) for _, arguments in calls]
    heads = [fragment(index, texts[index][:5], f"call_{index}", name) for index, (name, _) in enumerate(calls)]
    tails = [fragment(index, text[5:]) for index, text in enumerate(texts)]

    def script(call):
        call.wait(seconds=1)
        if results(call):
            streams(*ANSWER)(call)
        else:
            streams({"reasoning_content": "Look first."}, "Looking.", *heads, *tails, finish="tool_calls")(call)

    return script


def results(call):
    return {
        message["tool_call_id"]: message["content"] for message in call.body["messages"] if message["role"] == "tool"
    }


def check_history(first, second):
    """The roles are ones that a strict template takes, and the second turn can reuse the first one's cache."""
    before, after = first.body["messages"], second.body["messages"]
    assert [message["role"] for message in after] == ["system", "user", "assistant", "tool", "tool", "user"]
    assert (after[: len(before)], second.body["tools"]) == (before, first.body["tools"])
    assert (after[2]["content"], after[2]["reasoning_content"]) == ("Looking.", "Look first.")
    assert any(part["type"] == "image_url" for part in after[-1]["content"])


def claude_code(stack, work):
    launcher = node_modules("claude-code", "@anthropic-ai/claude-code") / "@anthropic-ai/claude-code/cli-wrapper.cjs"
    settings = exported(documented("Claude Code", stack, KEY))
    return run(["node", launcher, "-p", "Read the note."], work, **settings | CLAUDE_CODE_OFFLINE)


def codex(stack, work, *options):
    launcher = node_modules("codex", "@openai/codex") / "@openai/codex/bin/codex.js"
    home = work.parent / ".codex"
    home.mkdir(exist_ok=True)
    (home / "config.toml").write_text(CODEX_OFFLINE + documented("Codex", stack, KEY))
    return run(["node", launcher, "exec", "--skip-git-repo-check", *options, "Look."], work, LLM_SERVER_KEY=KEY)


def opencode(stack, work):
    (program,) = node_modules("opencode", "opencode-ai").glob("opencode-*-*64/bin/opencode")
    (work / "opencode.json").write_text(documented("opencode", stack, KEY))
    offline = (f"OPENCODE_DISABLE_{name}" for name in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "SHARE"))
    return run([program, "run", "--title", "Looking", "Look."], work, PWD=str(work), **dict.fromkeys(offline, "1"))


def cline(stack, work):
    (program,) = node_modules("cline", "cline").glob("@cline/cli-*/bin/cline")
    offline = {"CLINE_TELEMETRY_DISABLED": "1", "CLINE_NO_AUTO_UPDATE": "1", "CLINE_SESSION_BACKEND_MODE": "local"}
    run([program, *shlex.split(documented("Cline", stack, KEY))[1:]], work, **offline)
    return run([program, "--auto-approve", "false", "Have a look."], work, **offline)


def continue_cli(stack, work):
    launcher = node_modules("continue", "@continuedev/cli") / "@continuedev/cli/dist/cn.js"
    (config := work.parent / "config.yaml").write_text(documented("Continue", stack, KEY))
    offline = {"CONTINUE_CLI_ENABLE_TELEMETRY": "0", "CONTINUE_METRICS_ENABLED": "0"}
    return run(["node", launcher, "--config", config, "-p", "Look."], work, **offline)


def aider(stack, work):
    offline = ("--no-analytics", "--no-check-update", "--no-show-release-notes", "--no-show-model-warnings")
    command = [python_env("aider", "aider-chat") / "bin/aider", *offline, "--no-git", "--no-pretty", "-m", "Look."]
    return run(command, work, LITELLM_LOCAL_MODEL_COST_MAP="True", **exported(documented("aider", stack, KEY)))


@pytest.mark.parametrize("agent", [opencode, cline, continue_cli, aider])
def test_an_editors_agent_shows_the_reply(stack, backend, work, agent):
    streamed, plain = streams("It is ", "marmalade."), answers({"content": "It is marmalade."})
    backend.script = lambda call: (streamed if call.body.get("stream") else plain)(call)
    assert "It is marmalade." in re.sub(r"\x1b\[[\d;]*m", "", agent(stack, work))


def test_codex_shows_the_models_reasoning(stack, backend, work):
    backend.script = streams({"reasoning_content": "Perhaps marmalade."}, "Yes.")
    assert "Perhaps marmalade." in codex(stack, work, "--json")


def test_agents_that_wait_five_minutes_for_room_neither_leave_nor_ask_again(rig, tmp_path, background):
    backend, has_room = rig.backend(**BACKEND), threading.Event()

    def script(call):
        while str(call.text).startswith("another") and not has_room.is_set():
            call.send(".")
            call.wait(has_room, 1)
        streams(*ANSWER)(call)

    backend.script = script
    entry = {"backend_url": backend.url, "concurrent_gens": 8, "cache_tokens": 40_000}
    stack = rig.stack(entry, keys=[*SETTINGS["keys"], {"name": "other", "key": "other"}], timeouts={"lease": 10})
    other = background(lambda: stack.chat("another " * 18_000, key="other", stream=True, seed=1).text)
    wait_until(lambda: backend.calls, "the other session")
    replies = []
    for agent in (claude_code, codex, opencode):
        (folder := tmp_path / agent.__name__ / "work").mkdir(parents=True)
        replies.append(background(agent, stack, folder))

    def waiting():
        return {each["id"]: each for each in stack.get("/v1/queue", key=KEY).json()["data"] if each["state"] == "cache"}

    first = wait_until(lambda: len(found := waiting()) == 3 and found, "all three to be in line", 200)
    while min(each["waited"] for each in waiting().values()) < 310:
        assert waiting().keys() == first.keys()
        assert not has_room.wait(5)
    has_room.set()
    assert [reply.result() for reply in replies] == [ANSWER] * 3
    assert other.result()


def test_claude_code_uses_tools(stack, backend, work):
    backend.script = calls_then_answers(
        *(("Read", {"file_path": str(work / name)}) for name in ("note.txt", "dot.png"))
    )
    assert claude_code(stack, work) == ANSWER
    first, second = backend.calls
    check_history(first, second)
    assert "marmalade" in results(second)["call_0"]
    assert "billing-header" not in first.body["messages"][0]["content"]


@pytest.mark.parametrize("overflow", OVERFLOWS, ids=["llama.cpp", "vLLM"])
def test_claude_code_compacts_its_history_after_an_overflow(stack, backend, work, overflow):
    arguments = json.dumps({"file_path": str(work / "note.txt")})
    scripts = [
        *(streams(fragment(0, arguments, f"call_{turn}", "Read")) for turn in range(3)),
        lambda call: call.json({"error": overflow}, 400),
        streams("<summary>It is about quinces.</summary>"),
        streams(ANSWER),
    ]
    backend.script = lambda call: scripts.pop(0)(call)
    assert claude_code(stack, work) == ANSWER
    assert "It is about quinces." in backend.calls[-1].text


def test_two_sessions_of_claude_code_are_one_person(rig, backend, work):
    backend.script = streams(*ANSWER)
    stack = rig.stack(backend, slots=2, keys=[{"name": "lab", "key": KEY, "per_user": True}], admin_key=ADMIN_KEY)
    for _ in range(2):
        assert claude_code(stack, work) == ANSWER
    (row,) = admin(stack, "GET", "usage", by="user").json()["usage"]
    assert row["user"].startswith("Claude Code ")
    assert row["requests"] >= 2


def test_claude_code_reads_a_pdf(stack, backend, work):
    (work / "fruit.pdf").write_bytes(base64.b64decode(pdf(page("Seven quinces."))))
    backend.script = calls_then_answers(("Read", {"file_path": str(work / "fruit.pdf")}))
    assert claude_code(stack, work) == ANSWER
    assert "Seven quinces." in json.dumps(backend.calls[1].body["messages"])


def test_claude_code_runs_each_call_of_an_engine_that_repeats_its_ids(stack, backend, work):
    names = ["first.txt", "second.txt"]
    for name in names:
        (work / name).write_text(f"jam in {name}")
    reads = (fragment(0, json.dumps({"file_path": str(work / name)}), "read:0", "Read") for name in names)
    scripts = [*map(streams, reads), streams(ANSWER)]
    backend.script = lambda call: scripts.pop(0)(call)
    assert claude_code(stack, work) == ANSWER
    first, second = results(backend.calls[-1]).values()
    assert "jam in first.txt" in first
    assert "jam in second.txt" in second


@pytest.mark.parametrize("agent", [claude_code, codex])
def test_an_agent_asks_again_after_a_stream_breaks_inside_a_call(stack, backend, work, agent):
    def breaks(call):
        call.send(**fragment(0, '{"file_path": "no', "call_a", "Read"))
        call.wait(seconds=0.5)
        call.reset()

    def recovers(call):
        (streams(ANSWER) if call.body.get("stream") else answers({"content": ANSWER}))(call)

    backend.script = lambda call: (breaks if call is backend.calls[0] else recovers)(call)
    assert agent(stack, work) == ANSWER


def test_codex_finds_and_calls_an_mcp_tool(stack, backend, work):
    def script(call):
        offered = [tool["function"]["name"] for tool in call.body["tools"]]
        if "Seven quinces." in str(results(call)):
            streams(ANSWER)(call)
        elif results(call):
            streams(fragment(0, "{}", "call_b", next(name for name in offered if "count_quinces" in name)))(call)
        else:
            streams(fragment(0, '{"query": "count quinces"}', "call_a", "tool_search"))(call)

    backend.script = script
    command = json.dumps([str(Path(__file__).with_name("orchard_mcp.py"))])
    server = f'mcp_servers.orchard={{command="{sys.executable}", args={command}, required=true}}'
    assert codex(stack, work, "--model", "gpt-5.5", "--config", server) == ANSWER
    assert "count_quinces" not in json.dumps(backend.calls[0].body["tools"])


def test_codex_compacts_its_history_after_an_overflow(stack, backend, work):
    scripts = [
        lambda call: call.json({"error": OVERFLOWS[0]}, 400),
        streams("It is about quinces."),
        streams(ANSWER),
    ]
    backend.script = lambda call: scripts.pop(0)(call)
    with pytest.raises(AssertionError, match="context window"):
        codex(stack, work)
    assert codex(stack, work, "resume", "--last") == ANSWER
    assert "It is about quinces." in json.dumps(backend.calls[-1].body["messages"])


def test_codex_uses_tools(stack, backend, work):
    in_namespace = ("multi_agent_v1__close_agent", {"target": "nobody"})
    backend.script = calls_then_answers(in_namespace, ("view_image", {"path": str(work / "dot.png")}))
    assert codex(stack, work) == ANSWER
    first, second = backend.calls
    check_history(first, second)
    assert "nobody" in results(second)["call_0"]


def test_codex_under_an_openai_model_name_uses_a_custom_tool(stack, backend, work):
    backend.script = calls_then_answers(("exec", {"input": "text(6 * 7007)"}))
    assert codex(stack, work, "--model", "gpt-6-astra") == ANSWER
    assert "42042" in results(backend.calls[1])["call_0"]


def test_codex_hears_back_from_a_subagent(stack, backend, work):
    def script(call):
        task = {"task_name": "counter", "message": "Count the quinces.", "fork_turns": "none"}
        said = "".join(message["content"] for message in call.body["messages"] if message["role"] == "user")
        if "Seven quinces." in said:
            streams(ANSWER)(call)
        elif task["message"] in said:
            streams("Seven quinces.")(call)
        else:
            name, arguments = ("wait_agent", {"timeout_ms": 10_000}) if results(call) else ("spawn_agent", task)
            streams(fragment(0, json.dumps(arguments), f"call_{len(backend.calls)}", f"collaboration__{name}"))(call)

    backend.script = script
    assert codex(stack, work, "--model", "gpt-6-astra") == ANSWER
