"""Real SDKs that rely on stored responses each finish a two-step tool loop."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.front.dialects.chat_scripts import fragment, streams
from tests.support.installs import node_modules, path_with_node, python_env

pytestmark = [pytest.mark.opt_in, pytest.mark.slow, pytest.mark.timeout(900)]

BACKEND = {"owner": "llamacpp"}
AGENT = """
from agents import Agent, Runner, function_tool

@function_tool
def weather(city: str) -> str:
    return f"Snow in {city}"

agent = Agent(name="guide", instructions="Be brief.", model="m", tools=[weather])
first = Runner.run_sync(agent, "What is the weather in Oslo?", auto_previous_response_id=True)
print(first.final_output)
Runner.run_sync(agent, "Thanks.", previous_response_id=first.last_response_id)
"""


@pytest.fixture(autouse=True)
def _calls_then_answers(backend):
    call = fragment(0, '{"city":"Oslo"}', "call_0", "weather")
    first_step = streams({"reasoning_content": "Look it up."}, "Looking.", call, finish="tool_calls")
    backend.script = lambda call: (first_step if len(backend.calls) == 1 else streams("It snows."))(call)


@pytest.fixture
def has_run(stack):
    """Whether the script with this heading has run in Redis, which shows that the client relied on the store."""
    with stack.redis.client.monitor() as monitor:

        def has_run(heading):
            stack.redis.client.echo("done")
            return any(heading in command for command in iter(lambda: monitor.next_command()["command"], "ECHO done"))

        yield has_run


def run(command, **environment):
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def turns(call):
    return [(message["role"], message["content"]) for message in call.body["messages"] if message["role"] != "system"]


LOOP = [("user", "What is the weather in Oslo?"), ("assistant", "Looking."), ("tool", "Snow in Oslo")]


@pytest.mark.parametrize("way", ["generate", "stream"])
def test_the_vercel_ai_sdk_with_its_default_settings(stack, backend, has_run, way):
    modules = node_modules("vercel-ai", "ai", "@ai-sdk/openai", "zod")
    command = ["node", Path(__file__).with_name("tool_loop.cjs"), f"{stack.url}/v1", way]
    assert run(command, PATH=path_with_node(), NODE_PATH=str(modules)) == "It snows."
    assert turns(backend.calls[1]) == LOOP
    assert has_run("Reads stored items")


def test_the_agents_sdk_with_previous_response_id(stack, backend, has_run):
    settings = {"OPENAI_BASE_URL": f"{stack.url}/v1", "OPENAI_API_KEY": "none", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    assert run([python_env("openai-agents", "openai-agents") / "bin/python", "-c", AGENT], **settings) == "It snows."
    assert turns(backend.calls[1]) == LOOP
    assert turns(backend.calls[2]) == [*LOOP, ("assistant", "It snows."), ("user", "Thanks.")]
    assert has_run("Reads a stored response")
