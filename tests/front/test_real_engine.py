"""The official client and a real llama-server."""

import openai
import pytest

from tests.records.helpers import run_json
from tests.support.batches import chat_line, ended, lines_of, start, text_in
from tests.support.real_engines import llama_server
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

GREEDY = {"model": "smol", "temperature": 0, "max_tokens": 16, "extra_body": {"cache_prompt": False}}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def engine():
    with llama_server(slots=2) as server:
        yield server


@pytest.fixture(scope="module")
def proxy(engine, module_rig):
    return module_rig.stack(engine, timeouts={"lease": 10})


def ask(client, route, stream, **fields):
    if route == "chat":
        reply = client.chat.completions.create(messages=QUESTION, stream=stream, **GREEDY | fields)
        if not stream:
            return reply.choices[0].message.content, reply.choices[0].finish_reason
        choices = [chunk.choices[0] for chunk in reply]
        return "".join(choice.delta.content or "" for choice in choices), choices[-1].finish_reason
    reply = client.completions.create(prompt="The capital of France is", stream=stream, **GREEDY | fields)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    return "".join(choice.text for choice in choices), choices[-1].finish_reason


@pytest.mark.parametrize("route", ["chat", "completions"])
@pytest.mark.parametrize("stream", [False, True])
def test_the_same_greedy_text_as_a_direct_connection(engine, proxy, route, stream):
    direct = ask(openai.OpenAI(base_url=f"{engine.url}/v1", api_key="none"), route, stream)
    assert "Paris" in direct[0]
    assert ask(proxy.openai(), route, stream) == direct


@pytest.mark.parametrize("stream", [False, True])
def test_a_conversations_next_turn_is_counted_mostly_as_cached(proxy, stream):
    def used():
        found = run_json(proxy.path, "usage", "--by", "model")["usage"]
        return found[0] if found else dict.fromkeys(("requests", "prompt_tokens", "cached_tokens"), 0)

    messages, turns = [{"role": "user", "content": f"{stream}: " + "The river is long and wide. " * 60}], []
    for question in ("And then?", ""):
        before = used()
        assert proxy.chat(messages=messages, max_tokens=2, stream=stream).content
        turns.append(
            wait_until(lambda old=before: (new := used())["prompt_tokens"] > old["prompt_tokens"] + 400 and new, "it")
        )
        messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": question}]
    prompt, cached = (turns[1][name] - turns[0][name] for name in ("prompt_tokens", "cached_tokens"))
    assert 0.9 * prompt < cached < prompt


def test_slots_and_context_are_discovered(proxy):
    assert [(backend["slots"], backend["contexts"]) for backend in proxy.backends()] == [(2, {"smol": 2048})]


@pytest.mark.parametrize("most", [0, 2])
def test_a_completions_logprobs_have_openais_shape(proxy, most):
    body = {"prompt": "One, two,", "max_tokens": 3, "temperature": 0, "logprobs": most}
    choice = proxy.post("/v1/completions", body).json()["choices"][0]
    tokens, lists = choice["logprobs"]["tokens"], choice["logprobs"]
    assert "".join(tokens) == choice["text"]
    assert lists["text_offset"] == [len("".join(tokens[:count])) for count in range(3)]
    assert [top[token] for token, top in zip(tokens, lists["top_logprobs"], strict=True)] == lists["token_logprobs"]


def test_logprobs_choices_and_schemas_survive_the_assembled_reply(engine, proxy):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    extras = {
        "logprobs": True,
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
    }
    direct, proxied = (
        client.chat.completions.create(messages=QUESTION, **GREEDY, **extras)
        for client in (openai.OpenAI(base_url=f"{engine.url}/v1", api_key="none"), proxy.openai())
    )
    assert '"Paris"' in proxied.choices[0].message.content == direct.choices[0].message.content
    assert proxied.choices[0].logprobs.content[0].token == direct.choices[0].logprobs.content[0].token
    assert proxied.usage.total_tokens == direct.usage.total_tokens
    both = proxy.openai().chat.completions.create(messages=QUESTION, n=2, **GREEDY | {"max_tokens": 3})
    assert [(choice.index, bool(choice.message.content)) for choice in both.choices] == [(0, True), (1, True)]


@pytest.mark.large
def test_twenty_clients_on_two_slots_all_get_whole_replies(proxy, background):
    client = proxy.openai().with_options(timeout=600)
    replies = [background(ask, client, "chat", number % 2 == 0, max_tokens=7) for number in range(20)]
    assert [reply.result() for reply in replies] == [("The capital of France is Paris.", "length")] * 20
    proxy.wait_idle()


def test_a_small_batch(proxy):
    capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Germany": "Berlin", "Spain": "Madrid"}
    lines = [chat_line(land, f"What is the capital of {land}?", temperature=0, max_tokens=16) for land in capitals]
    batch = ended(client := proxy.openai(), start(client, lines), timeout=300)
    answers = {result["custom_id"]: text_in(result) for result in lines_of(client, batch.output_file_id)}
    assert [land for land, city in capitals.items() if city not in answers[land]] == []
    assert batch.usage.output_tokens >= 5 * len(capitals)
