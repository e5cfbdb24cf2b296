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
def forgetful(rig, backend):
    """A client that fails here has relied on the store."""
    return rig.stack(backend, responses={"enabled": False})


def run(command, **environment):
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=240)


def vercel(stack, way):
    modules = node_modules("vercel-ai", "ai", "@ai-sdk/openai", "zod")
    command = ["node", Path(__file__).with_name("tool_loop.cjs"), f"{stack.url}/v1", way]
    return run(command, PATH=path_with_node(), NODE_PATH=str(modules))


def agents_sdk(stack):
    settings = {"OPENAI_BASE_URL": f"{stack.url}/v1", "OPENAI_API_KEY": "none", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    return run([python_env("openai-agents", "openai-agents") / "bin/python", "-c", AGENT], **settings)


def turns(call):
    return [(message["role"], message["content"]) for message in call.body["messages"] if message["role"] != "system"]


LOOP = [("user", "What is the weather in Oslo?"), ("assistant", "Looking."), ("tool", "Snow in Oslo")]


@pytest.mark.parametrize("way", ["generate", "stream"])
def test_the_vercel_ai_sdk_with_its_default_settings(stack, forgetful, backend, way):
    result = vercel(stack, way)
    assert (result.returncode, result.stdout.strip()) == (0, "It snows."), result.stderr
    assert turns(backend.calls[1]) == LOOP
    backend.calls.clear()
    assert "responses.enabled" in vercel(forgetful, way).stderr


def test_the_agents_sdk_with_previous_response_id(stack, forgetful, backend):
    result = agents_sdk(stack)
    assert (result.returncode, result.stdout.strip()) == (0, "It snows."), result.stderr
    assert turns(backend.calls[1]) == LOOP
    assert turns(backend.calls[2]) == [*LOOP, ("assistant", "It snows."), ("user", "Thanks.")]
    backend.calls.clear()
    assert "responses.enabled" in agents_sdk(forgetful).stderr
