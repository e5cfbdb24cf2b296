"""Real clients each hold the same conversation with a real llama-server, and get the text that it gives directly."""

import json
import os
import subprocess
from pathlib import Path

import anthropic
import ollama
import openai
import pytest

from tests.front.dialects.chat_scripts import IMAGE_PART, SCHEMA
from tests.front.dialects.sdk_types import missing_fields
from tests.front.dialects.sockets import ask, open_socket, text_in
from tests.support import small_models
from tests.support.clients import events
from tests.support.installs import conda_env, node_modules, path_with_node, python_env
from tests.support.real_engines import llama_server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

CONTEXT = 512
MAX_TOKENS = 12
SYSTEM = "Be brief."
QUESTIONS = ("What is the capital of France?", "Which river runs through it?")  # the second needs the first
GREEDY = {"model": "smol", "extra_body": {"temperature": 0}}
OPTIONS = {"temperature": 0, "num_predict": MAX_TOKENS}


@pytest.fixture(scope="module")
def engine():
    # Batching and cached prompts both change the arithmetic, and so now and then the text.
    with llama_server(slots=1, context=CONTEXT, extra_args=("--no-cache-prompt", "--cache-ram", 0)) as server:
        yield server


@pytest.fixture(scope="module")
def proxy(engine, module_rig):
    return module_rig.stack(engine, timeouts={"lease": 10})


@pytest.fixture(scope="module")
def direct_answers(engine):
    client = openai.OpenAI(base_url=f"{engine.url}/v1", api_key="none")
    answers = converse(lambda history: chat_text(client, history))
    assert "Paris" in answers[0]
    assert answers[1] not in ("", answers[0])
    return answers


def converse(answer):
    history = [{"role": "system", "content": SYSTEM}]
    for question in QUESTIONS:
        history.append({"role": "user", "content": question})
        history.append({"role": "assistant", "content": answer(history)})
    return [message["content"] for message in history[2::2]]


def claude(proxy):
    return anthropic.Anthropic(base_url=proxy.url, api_key="none", max_retries=0, timeout=120)


def chat_text(client, history):
    return client.chat.completions.create(messages=history, max_tokens=MAX_TOKENS, **GREEDY).choices[0].message.content


def chat_stream(proxy, history):
    with proxy.openai().chat.completions.stream(messages=history, max_tokens=MAX_TOKENS, **GREEDY) as stream:
        return "".join(event.delta for event in stream if event.type == "content.delta")


def responses_plain(proxy, history):
    return proxy.openai().responses.create(input=history, max_output_tokens=MAX_TOKENS, **GREEDY).output_text


def responses_stream(proxy, history):
    fields = {"instructions": SYSTEM, "input": history[1:], "max_output_tokens": MAX_TOKENS}
    with proxy.openai().responses.stream(**fields, **GREEDY) as stream:
        return [event.snapshot for event in stream if event.type == "response.output_text.delta"][-1]


def messages_plain(proxy, history):
    message = claude(proxy).messages.create(system=SYSTEM, messages=history[1:], max_tokens=MAX_TOKENS, **GREEDY)
    return message.content[0].text


def messages_stream(proxy, history):
    with claude(proxy).messages.stream(system=SYSTEM, messages=history[1:], max_tokens=MAX_TOKENS, **GREEDY) as stream:
        return stream.get_final_text()


def ollama_plain(proxy, history):
    return ollama.Client(proxy.url).chat("smol", history, options=OPTIONS).message.content


def ollama_stream(proxy, history):
    pieces = ollama.Client(proxy.url).chat("smol", history, options=OPTIONS, stream=True)
    return "".join(piece.message.content for piece in pieces)


def kobold(proxy, history):
    """Its clients apply the chat template themselves."""
    turns = "".join(f"<|im_start|>{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in history)
    body = {"prompt": f"{turns}<|im_start|>assistant\n", "max_length": MAX_TOKENS, "temperature": 0}
    return "".join(event["token"] for event in events(proxy.post("/api/extra/generate/stream", body, stream=True)))


@pytest.mark.parametrize(
    "way",
    [
        chat_stream,
        responses_plain,
        responses_stream,
        messages_plain,
        messages_stream,
        ollama_plain,
        ollama_stream,
        kobold,
    ],
)
def test_over_http(proxy, direct_answers, way):
    assert converse(lambda history: way(proxy, history)) == direct_answers


def test_websockets_on_one_socket(proxy, direct_answers):
    with open_socket(proxy) as socket:
        fields = {"max_new_tokens": MAX_TOKENS, "temperature": 0}
        assert converse(lambda history: text_in(ask(socket, messages=history, **fields))) == direct_answers


@pytest.mark.parametrize("way", ["chat", "responses"])
@pytest.mark.large
def test_the_node_client(proxy, direct_answers, way):
    plan = {"url": f"{proxy.url}/v1", "way": way, "system": SYSTEM, "questions": QUESTIONS, "maxTokens": MAX_TOKENS}
    environment = os.environ | {"PATH": path_with_node(), "NODE_PATH": str(node_modules("openai", "openai@6"))}
    command = ["node", Path(__file__).with_name("converse.cjs"), json.dumps(plan)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == direct_answers


def test_ollamas_generate_goes_on_from_its_context(proxy, direct_answers):
    client, answers, context = ollama.Client(proxy.url), [], None
    for question in QUESTIONS:
        reply = client.generate("smol", question, system=SYSTEM, context=context, options=OPTIONS)
        answers, context = [*answers, reply.response], reply.context
    assert answers == direct_answers


def test_ollamas_format_binds_the_engine(proxy):
    schema = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    reply = ollama.Client(proxy.url).generate("smol", QUESTIONS[0], format=schema | {"additionalProperties": False})
    assert json.loads(reply.response) == {"city": "Oslo"}


def test_an_ollama_chat_that_outgrows_the_context_loses_its_oldest_turns(proxy, direct_answers):
    old = [{"role": "user", "content": "1" * 2 * CONTEXT}, {"role": "assistant", "content": "Yes."}]
    history = [{"role": "system", "content": SYSTEM}, *old, {"role": "user", "content": QUESTIONS[0]}]
    assert ollama_stream(proxy, history) == direct_answers[0]


def test_ollama_embeds_with_a_real_embedder_and_cuts_what_it_cannot_hold(rig):
    with llama_server(1, 512, ["--embeddings"], small_models.bert_model(small_models.EMBEDDER)) as embedder:
        client = ollama.Client(rig.stack(embedder).url)
        direct = openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="none").embeddings.create(
            model="smol", input="Hi"
        )
        assert client.embed("smol", "Hi").embeddings[0] == pytest.approx(direct.data[0].embedding, abs=1e-6)
        assert len(client.embed("smol", ["Hi", "Seven quinces. " * 1000]).embeddings) == 2
        assert client.show("smol").capabilities == ["embedding"]


def test_ollamas_own_command_lists_shows_and_runs(proxy, tmp_path):
    program = conda_env("ollama", "ollama * cpu*") / "bin/ollama"

    def run(*words):
        settings = {"HOME": str(tmp_path), "OLLAMA_HOST": proxy.url, "OLLAMA_NO_CLOUD": "1"}
        result = subprocess.run([program, *words], env=settings, input="", capture_output=True, text=True, timeout=120)
        return result.stdout + result.stderr

    assert "smol" in run("list")
    assert "smol" in run("ps")
    assert f"num_ctx    {CONTEXT}" in run("show", "smol")
    assert "Paris" in run("run", "smol", QUESTIONS[0] + " Answer in one word.")
    assert "success" in run("pull", "smol")
    assert "does not exist" in run("pull", "another")


def test_a_responses_logprobs_are_the_engines(proxy):
    asked = {"input": QUESTIONS[0], "max_output_tokens": 3, "top_logprobs": 2, "temperature": 0, "stream": True}
    seen = list(events(proxy.post("/v1/responses", asked | {"include": ["message.output_text.logprobs"]}, stream=True)))
    text = seen[-1]["response"]["output"][0]["content"][0]
    assert "".join(entry["token"] for entry in text["logprobs"]) == text["text"]
    assert [len(entry["top_logprobs"]) for entry in text["logprobs"]] == [2, 2, 2]
    assert [entry for event in seen if "delta" in event for entry in event["logprobs"]] == text["logprobs"]
    assert missing_fields(openai.types.responses.Response, seen[-1]["response"]) == []


@pytest.mark.large
def test_langchains_chat_ollama(proxy, direct_answers):
    python = python_env("langchain-ollama", "langchain-ollama") / "bin/python"
    plan = {"url": proxy.url, "system": SYSTEM, "questions": QUESTIONS, "options": OPTIONS}
    command = [python, Path(__file__).with_name("converse_with_langchain.py"), json.dumps(plan)]
    environment = os.environ | {"LANGSMITH_TRACING": "false"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == direct_answers


def test_the_engine_accepts_an_earlier_call_that_was_cut_short(proxy):
    call = {"type": "function_call", "call_id": "call_a", "name": "weather", "arguments": '{"city": "Os'}
    items = [{"role": "user", "content": "Weather?"}, call, {"role": "user", "content": QUESTIONS[0]}]
    assert proxy.openai().responses.create(input=items, max_output_tokens=2, **GREEDY).output_text


def test_an_earlier_image_does_not_fail_a_model_that_reads_only_text(proxy):
    picture = {"role": "user", "content": [IMAGE_PART]}
    refused = proxy.post("/v1/chat/completions", {"messages": [picture]})
    assert "image input is not supported" in refused.json()["error"]["message"]
    history = [picture, {"role": "assistant", "content": "Nice."}, {"role": "user", "content": QUESTIONS[0]}]
    assert "Paris" in chat_text(proxy.openai(), history)


def test_a_count_is_what_the_engine_then_reads(proxy):
    request = {"model": "smol", "system": SYSTEM, "messages": [{"role": "user", "content": "한é🙂 1234"}]}
    counted = claude(proxy).messages.count_tokens(**request).to_dict()
    assert counted == {"input_tokens": claude(proxy).messages.create(**request, max_tokens=1).usage.input_tokens}


def test_a_final_assistant_message_is_continued(proxy):
    history = [{"role": "user", "content": QUESTIONS[0]}, {"role": "assistant", "content": "The capital of France is"}]
    assert claude(proxy).messages.create(messages=history, max_tokens=1, **GREEDY).content[0].text == " Paris"


def test_the_engine_accepts_an_agents_history(proxy):
    history = [
        {"role": "user", "content": "Weather?"},
        {"role": "system", "content": SYSTEM},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Look it up.", "signature": ""},
                {"type": "tool_use", "id": "call_a", "name": "weather", "input": {"city": "Oslo"}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_a", "content": "Rain"}]},
    ]
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    message = claude(proxy).messages.create(
        messages=history, tools=tools, max_tokens=32000, stop_sequences=[" "], **GREEDY
    )
    assert message.usage.output_tokens > 0
    assert message.stop_reason == "end_turn"


def test_structured_output_binds_the_engine(proxy):
    schema = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    wanted = {"type": "json_schema", "name": "place", "schema": schema | {"additionalProperties": False}}
    response = proxy.openai().responses.create(input=QUESTIONS[0], text={"format": wanted}, **GREEDY)
    assert json.loads(response.output_text) == {"city": "Oslo"}


def test_the_engines_own_overflow_reaches_claude_code_in_its_words(proxy):
    body = {"max_tokens": 32000, "messages": [{"role": "user", "content": "1" * 2 * CONTEXT}]}  # a token per digit
    error = proxy.post("/v1/messages", body).json()["error"]
    assert error["message"].startswith("prompt is too long: ")
    assert error["message"].endswith(f" tokens > {CONTEXT} maximum")
