"""Options that the proxy translates, on the real engines that would refuse or ignore them as the client spells them."""

import json

import pytest
import requests

from tests.support import real_engines
from tests.support.clients import content_of
from tests.support.real_engines import MODEL, OLLAMA_TEMPLATE

pytestmark = [pytest.mark.slow, pytest.mark.large, pytest.mark.timeout(600)]

QUESTION = "What is the capital of France?"
GREEDY = {"model": MODEL, "temperature": 0, "max_tokens": 50}
PLAIN_CHAT = GREEDY | {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 7}
# Ollama gives tools only to a model whose template mentions them, and learns the form of a call from it.
TEMPLATE_WITH_TOOLS = (
    "{{ if .Tools }}<|im_start|>system\nTools:{{ range .Tools }} {{ .Function.Name }}{{ end }}<|im_end|>\n{{ end }}"
    + OLLAMA_TEMPLATE.replace(
        "{{ .Content }}",
        "{{ .Content }}{{ if .ToolCalls }}<tool_call>{{ range .ToolCalls }}"
        '{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}{{ end }}</tool_call>{{ end }}',
    )
)
JINJA_WITH_TOOLS = """\
{%- for tool in tools or [] %}{{- '<|im_start|>system\\nTool: ' + tool.function.name + '<|im_end|>\\n' }}{%- endfor %}
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\\n' + (message.content or '') }}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>{"name": "' + call.function.name + '", "arguments": ' + (call.function.arguments | tojson) }}
{{- '}</tool_call>' }}
{%- endfor %}
{{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{- '<|im_start|>assistant\\n' }}{%- endif %}"""


def tool(name, field, value):
    """Its schema allows one call only."""
    schema = {"properties": {field: {"enum": [value]}}, "required": [field], "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", **schema}}}


TOOLS = [tool("clock", "zone", "CET"), tool("weather", "unit", "C")]
CALLS = [("clock", {"zone": "CET"}), ("weather", {"unit": "C"})]
NAMED = {"type": "function", "function": {"name": "weather"}}
# llama.cpp lets a model talk before a required call. This one would never stop, so it gets a call to imitate.
EARLIER = {"id": "call_first", "type": "function", "function": {"name": "clock", "arguments": '{"zone": "CET"}'}}
AGAIN = {"role": "user", "content": "Call the tool."}
CALLED_BEFORE = [*(AGAIN, {"role": "assistant", "content": "", "tool_calls": [EARLIER]}) * 2, AGAIN]


@pytest.fixture(scope="module")
def ollama(module_rig):
    with real_engines.ollama() as server:
        recipe = {"model": MODEL, "from": MODEL, "template": TEMPLATE_WITH_TOOLS, "stream": False}
        requests.post(f"{server.url}/api/create", json=recipe, timeout=60).raise_for_status()
        yield server, module_rig.stack(server)


@pytest.fixture(scope="module")
def llama_cpp(module_rig):
    with real_engines.llama_server(extra_args=("--jinja", "--chat-template", JINJA_WITH_TOOLS)) as server:
        yield server, module_rig.stack(server)


@pytest.fixture(params=["ollama", "llama_cpp"])
def stack(request):
    return request.getfixturevalue(request.param)[1]


def call_for(server, choice):
    body = GREEDY | {"messages": CALLED_BEFORE, "tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
    reply = requests.post(f"{server.url}/v1/chat/completions", json=body, timeout=300).json()
    assert reply["choices"][0]["finish_reason"] == "tool_calls", reply
    [call] = reply["choices"][0]["message"]["tool_calls"]
    return call["function"]["name"], json.loads(call["function"]["arguments"])


def test_a_named_tool_is_called(stack):
    assert call_for(stack, NAMED) == CALLS[1]


def test_a_required_tool_is_called(stack):
    assert call_for(stack, "required") in CALLS


def test_llama_cpp_itself_ignores_a_named_tool(llama_cpp):
    assert call_for(llama_cpp[0], NAMED) == CALLS[0]


def test_ollama_itself_refuses_to_think(ollama):
    reply = requests.post(f"{ollama[0].url}/api/chat", json=PLAIN_CHAT | {"think": True}, timeout=120)
    assert reply.status_code == 400


@pytest.mark.parametrize("effort", ["none", "low", "max"])
def test_a_model_that_cannot_think_answers_whatever_the_effort(stack, effort):
    reply = stack.post("/v1/chat/completions", PLAIN_CHAT | {"reasoning_effort": effort})
    assert content_of(reply) == "The capital of France is Paris."


def test_a_model_that_cannot_think_answers_anthropics_thinking(stack):
    reply = stack.post("/v1/messages", PLAIN_CHAT | {"thinking": {"type": "adaptive"}})
    assert reply.json()["content"][-1]["text"] == "The capital of France is Paris."
