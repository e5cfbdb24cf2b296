"""The real Claude Code and Codex, with the settings of docs/clients.md, each use tools through the proxy."""

import base64
import json
import re
import subprocess

import pytest

from tests.front.dialects.chat_scripts import OVERFLOWS, PNG, fragment, streams
from tests.support.installs import REPOSITORY, node_modules, path_with_node
from tests.support.waiting import free_port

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


def documented(heading, stack):
    """The first block of settings under a heading, pointed at this stack."""
    section = (REPOSITORY / "docs/clients.md").read_text("utf-8").partition(f"\n## {heading}\n")[2]
    block = re.search(r"```\w+\n(.*?)```", section, re.DOTALL)[1]
    return block.replace("http://127.0.0.1:8400", stack.url).replace("YOUR_KEY", KEY)


def run(command, work, **settings):
    """In a home of its own. Whatever it might send past loopback goes to a closed port instead."""
    nowhere = f"http://127.0.0.1:{free_port()}"
    environment = {"PATH": path_with_node(), "HOME": str(work.parent), "NO_PROXY": "127.0.0.1", **settings}
    environment |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), nowhere)
    result = subprocess.run(
        command, cwd=work, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120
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
    settings = dict(re.findall(r"export (\w+)=(\S+)", documented("Claude Code", stack)))
    return run(["node", launcher, "-p", "Read the note."], work, **settings | CLAUDE_CODE_OFFLINE)


def codex(stack, work, *options):
    launcher = node_modules("codex", "@openai/codex") / "@openai/codex/bin/codex.js"
    home = work.parent / ".codex"
    home.mkdir()
    (home / "config.toml").write_text(CODEX_OFFLINE + documented("Codex", stack))
    return run(["node", launcher, "exec", "--skip-git-repo-check", *options, "Look."], work, LLM_SERVER_KEY=KEY)


def test_claude_code_uses_tools(stack, backend, work):
    backend.script = calls_then_answers(
        *(("Read", {"file_path": str(work / name)}) for name in ("note.txt", "dot.png"))
    )
    assert claude_code(stack, work) == ANSWER
    first, second = backend.calls
    check_history(first, second)
    assert "marmalade" in results(second)["call_0"]
    assert first.body["max_tokens"] < 32000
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
