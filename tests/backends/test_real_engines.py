"""Real engines behind the proxy, and FastChat's own programs on either side of it."""

import math

import openai
import psutil
import pytest

from tests.support import real_engines
from tests.support.real_engines import MODEL
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

JOINING, ALICE = "joining-secret", "alice-secret"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER = "The capital of France is Paris."
GREEDY = {"model": MODEL, "temperature": 0, "max_tokens": 7}


def with_key(url, key):
    return url.replace("//", f"//fastchat:{key}@")


def wait_for_model(client):
    wait_until(lambda: [model.id for model in client.models.list()] == [MODEL], "the worker to be listed", 60)


def check_chat(client):
    reply = client.chat.completions.create(messages=QUESTION, **GREEDY)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (ANSWER, "length")
    assert reply.usage.completion_tokens == 7
    chunks = client.chat.completions.create(messages=QUESTION, stream=True, **GREEDY)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER


def check_raw_completion(client):
    reply = client.completions.create(prompt="The capital of France is", **GREEDY)
    assert reply.choices[0].text.startswith(" Paris")
    assert reply.usage.prompt_tokens == 5  # so no template was added


def check_embeddings(client):
    first, second = (item.embedding for item in client.embeddings.create(model=MODEL, input=["one", "two"]).data)
    assert (len(first), len(second)) == (576, 576)
    assert math.hypot(*first) == pytest.approx(1, abs=0.01)
    assert first != second


def check_continuation(client):
    """What failover sends."""
    messages = [*QUESTION, {"role": "assistant", "content": "The capital of"}]
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    reply = client.chat.completions.create(messages=messages, extra_body=flags, **GREEDY | {"max_tokens": 4})
    assert "The capital of" + reply.choices[0].message.content == ANSWER


def check_overflow(client, tokens):
    """Digits are a token each, which the front's own estimate cannot know."""
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(prompt="1" * tokens, **GREEDY)
    assert refusal.value.code == "context_length_exceeded"


def test_the_bundled_engine_joins_with_one_flag(rig):
    stack = rig.stack(registration_key=JOINING)
    joining = ("--controller", with_key(stack.url, JOINING), "--heartbeat", 0.5, "--key", "engine-secret")
    with real_engines.bundled_engine(*joining):
        wait_for_model(stack.openai())
        check_chat(stack.openai())
    wait_until(lambda: not stack.backends(), "the engine to leave", 30)
    assert "secret" not in stack.logs


@pytest.mark.large
def test_a_stock_fastchat_worker_registers_and_serves_an_openai_client(rig):
    stack = rig.stack(registration_key=JOINING)
    client, beats = stack.openai(), {"FASTCHAT_WORKER_HEART_BEAT_INTERVAL": "2"}
    with real_engines.fastchat_worker(with_key(stack.url, JOINING), environment=beats) as worker:
        wait_for_model(client)
        assert client.models.retrieve(MODEL).max_model_len == 8192
        assert sorted(stack.backends()[0]["continues"]) == ["chat", "completion"]
        for check in (check_chat, check_raw_completion, check_embeddings, check_continuation):
            check(client)
        check_overflow(client, 9000)
        stopped = client.chat.completions.create(messages=QUESTION, stop="France is", **GREEDY).choices[0]
        assert (stopped.message.content, stopped.finish_reason) == ("The capital of ", "stop")
        wait_until(lambda: worker.log().count("Send heart beat") > 1, "a heartbeat")
        assert "heart beat error" not in worker.log()
    wait_until(lambda: not stack.backends(), "the worker to leave", 60)
    assert "secret" not in stack.logs


@pytest.mark.large
def test_fastchats_api_server_uses_the_proxy_as_its_controller(rig):
    with real_engines.bundled_engine() as engine:
        stack = rig.stack({"backend_url": engine.url}, keys=[{"name": "alice", "key": ALICE}])
        with real_engines.fastchat_api_server(with_key(stack.url, ALICE)) as api:
            client = openai.OpenAI(base_url=f"{api.url}/v1", api_key="none", max_retries=0)
            wait_for_model(client)
            for check in (check_chat, check_raw_completion, check_embeddings):
                check(client)
            in_parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
            theirs = client.chat.completions.create(messages=in_parts, **GREEDY)
            ours = stack.openai(ALICE).chat.completions.create(messages=QUESTION, **GREEDY)
            assert theirs.usage.prompt_tokens == ours.usage.prompt_tokens  # so the model's own template was used


@pytest.mark.large
def test_ollama_serves_through_the_proxy(rig):
    with real_engines.ollama(context=256) as server:
        stack = rig.stack({"backend_url": server.url})
        client = stack.openai()
        assert list(stack.backends()[0]["unloaded"]) == [f"{MODEL}:latest"]
        for check in (check_chat, check_raw_completion, check_embeddings, check_continuation):
            check(client)
        check_overflow(client, 300)
        wait_until(lambda: client.models.retrieve(MODEL).max_model_len == 256, "the context in force to be known")
        assert not stack.backends()[0]["unloaded"]
        shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"enum": ["Lyon"]}}}
        shaped = client.chat.completions.create(messages=QUESTION, response_format=shape, logprobs=True, **GREEDY)
        assert shaped.choices[0].message.content.strip() == '"Lyon"'
        assert "Lyon" in "".join(entry.token for entry in shaped.choices[0].logprobs.content)


@pytest.mark.large
def test_a_completion_outlasts_the_death_of_ollamas_model_runner(rig):
    with real_engines.ollama() as server:
        stack = rig.stack({"backend_url": server.url})
        client = stack.openai()
        options = {**GREEDY, "prompt": "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12,", "max_tokens": 120}
        undisturbed = client.completions.create(**options).choices[0].text
        pieces = []
        for chunk in client.completions.create(stream=True, **options):
            pieces.append(chunk.choices[0].text)
            if len(pieces) == 5:
                [runner] = psutil.Process(server.process.pid).children()
                runner.kill()
        assert "".join(pieces) == undisturbed
        assert server.log().count('"/api/generate"') > 2


@pytest.mark.large
def test_llama_server_is_recognised_and_serves(rig):
    with real_engines.llama_server(slots=2, context=1024) as server:
        stack = rig.stack({"backend_url": server.url})
        assert [(backend["slots"], backend["contexts"]) for backend in stack.backends()] == [(2, {MODEL: 512})]
        check_chat(stack.openai())
        check_raw_completion(stack.openai())
