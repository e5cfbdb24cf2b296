import json
import socket
from urllib.parse import urlsplit

import openai
import pytest
import requests

from tests.engine.helpers import ENDLESS, endless_stream, queue_length
from tests.engine.tiny_model import END, START
from tests.support.real_engines import bundled_engine
from tests.support.waiting import wait_until

HELLO = [{"role": "user", "content": "Hi"}]
REPLY = "Hé🙂,w✓rld"
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


@pytest.fixture
def client(scripted_server):
    with openai.OpenAI(base_url=f"{scripted_server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def post(scripted_server):
    return lambda path, **body: requests.post(scripted_server.url + path, json=body)


def test_models(client):
    assert [model.id for model in client.models.list()] == ["tiny", "org/other"]
    model = client.models.retrieve("org/other")
    assert (model.owned_by, model.max_model_len, model.slots) == ("llm-server", 256, 8)
    with pytest.raises(openai.NotFoundError, match="serves tiny, org/other"):
        client.chat.completions.create(model="absent", messages=HELLO)


def test_chat(client):
    reply = client.chat.completions.create(model="org/other", messages=HELLO)
    assert (reply.model, reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        "org/other",
        REPLY,
        "stop",
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (22, 16, 38)


def test_streamed_chat_reports_usage_only_when_asked(client):
    with client.chat.completions.stream(model="tiny", messages=HELLO, stream_options={"include_usage": True}) as stream:
        reply = stream.get_final_completion()
    assert (reply.choices[0].message.role, reply.choices[0].message.content) == ("assistant", REPLY)
    assert reply.usage.total_tokens == 38
    chunks = list(client.chat.completions.create(model="tiny", messages=HELLO, stream=True, max_completion_tokens=2))
    assert [(chunk.choices[0].finish_reason, chunk.usage) for chunk in chunks] == [(None, None), ("length", None)]


@pytest.mark.parametrize("prompt", ["Say ", ["Say "], list(b"Say "), [list(b"Say ")]])
def test_completions(client, prompt):
    assert client.completions.create(model="tiny", prompt=prompt, stop=",w").choices[0].text == "Hé🙂"
    chunks = client.completions.create(model="tiny", prompt=prompt, echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Say " + REPLY


def test_a_stream_ends_with_done(post):
    assert post("/v1/completions", prompt=" ", stream=True).content.endswith(b"}\n\ndata: [DONE]\n\n")


def test_a_partial_assistant_message_is_continued_without_being_repeated(client):
    messages = [*HELLO, {"role": "assistant", "content": "Hé🙂,"}]
    reply = client.chat.completions.create(model="tiny", messages=messages, extra_body=CONTINUE)
    assert reply.choices[0].message.content == "w✓rld"


def test_tokenize_applies_the_models_template(post):
    assert post("/tokenize", prompt="é").json() == {"count": 2, "tokens": [195, 169], "max_model_len": 256}
    turn = [START, *b"user: Hi", END, START]
    assert post("/tokenize", messages=HELLO).json()["tokens"] == [*turn, *b"assistant: "]
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    assert post("/tokenize", messages=parts, chat_template_kwargs={"speaker": "x"}).json()["tokens"] == [*turn, *b"x: "]
    unfinished = [*HELLO, {"role": "assistant", "content": "Hi "}]
    assert post("/tokenize", messages=unfinished, **CONTINUE).json()["tokens"] == [*turn, *b"assistant: Hi "]


def test_embeddings_agree_as_base64_and_floats(client):
    texts = [f"text {number}" for number in range(11)]
    batch = client.embeddings.create(model="tiny", input=texts)
    single = client.embeddings.create(model="tiny", input=texts[10], encoding_format="float")
    assert batch.data[10].embedding == pytest.approx(single.data[0].embedding, abs=1e-6)
    assert batch.data[9].embedding != pytest.approx(single.data[0].embedding, abs=1e-6)
    assert batch.usage.prompt_tokens == 67


def test_a_front_ends_neutral_options_are_ignored(post):
    neutral = """{"n": 1, "best_of": 1, "typical_p": 1.0, "tfs": 1, "top_a": 0.0, "top_k": -1, "seed": -1, "rep_pen": 1,
        "mirostat_mode": 0, "mirostat_tau": 5, "dry_multiplier": 0, "dry_base": 1.75, "dry_sequence_breakers": "[]",
        "xtc_probability": 0, "xtc_threshold": 0.1, "dynamic_temperature": false, "grammar_string": "", "tools": [],
        "banned_strings": [], "custom_token_bans": "", "json_schema": {}, "logit_bias": [], "logprobs": null,
        "response_format": {"type": "text"}, "truncation_length": 4096, "api_type": "ooba", "user": "x", "stop": []}"""
    reply = post("/v1/completions", prompt="Say ", max_new_tokens=3, **json.loads(neutral))
    assert reply.json()["choices"][0]["text"] == "Hé"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"n": 2}, "does not support `n`"),
        ({"logprobs": True}, "does not support `logprobs`"),
        ({"tools": [{"type": "function"}]}, "does not support `tools`"),
        ({"response_format": {"type": "json_object"}}, "does not support `response_format`"),
        ({"mirostat_mode": 2}, "does not support `mirostat_mode`"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "tool calls"),
        ({"messages": [{"role": [], "content": "4"}]}, "`role` must be"),
        ({"messages": [{"role": "user"}]}, "`content` must be"),
        ({"messages": [{"role": "user", "content": "x" * 300}]}, "maximum context length is 256"),
        ({"messages": [{"role": "user", "content": "\ud83d"}]}, "surrogate"),
        ({"messages": [{"role": "user", "content": "refuse me"}]}, "Roles must alternate"),
        ({"messages": []}, "at least one message"),
        ({"messages": ["Hi"]}, "must be an object"),
        ({"temperature": "hot"}, "`temperature` must be"),
        ({"logit_bias": {"999": 1}}, "from 0 to 257"),
        ({"logit_bias": {"x": 1}}, "`logit_bias` must be"),
        ({"stop_token_ids": [[1]]}, "from 0 to 257"),
        ({"stream": "yes"}, "`stream` must be"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "`add_generation_prompt` false"),
    ],
)
def test_a_bad_chat_request_gets_a_clear_400(post, changes, words, stream):
    reply = post("/v1/chat/completions", **{"messages": HELLO, "stream": stream, **changes})
    assert reply.status_code == 400
    assert words in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1/completions", b"{", 400, "not valid JSON"),
        ("/v1/completions", b"[]", 400, "JSON object"),
        ("/v1/completions", b"{}", 400, "`prompt` must be"),
        ("/v1/completions", b'{"prompt": ""}', 400, "is empty"),
        ("/v1/completions", b'{"prompt": [-1]}', 400, "from 0 to 257"),
        ("/v1/completions", b'{"prompt": ["a", "b"]}', 400, "one prompt"),
        ("/v1/embeddings", b'{"input": []}', 400, "is empty"),
        ("/v1/embeddings", b'{"input": "a", "dimensions": 3}', 400, "320 dimensions"),
        ("/v1/embeddings", b'{"input": "a", "encoding_format": "hex"}', 400, "`encoding_format` must be"),
        ("/tokenize", b'{"prompt": 1}', 400, "`prompt` must be"),
        ("/v1/images", b"{}", 404, "Not Found"),
        pytest.param("/v1/completions", b"[" * 100_000, 400, "not valid JSON", id="deep"),
        pytest.param("/v1/completions", b" " * (8 * 2**20 + 1), 413, "8 MiB", id="large"),
    ],
)
def test_other_bad_requests(scripted_server, path, body, status, words):
    reply = requests.post(scripted_server.url + path, data=body)
    assert reply.status_code == status
    assert words in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "stream"),
    [
        ("/v1/completions", True),
        ("/v1/completions", False),
        ("/worker_generate_stream", True),
        ("/worker_generate", False),
    ],
)
def test_hanging_up_aborts_running_and_waiting_requests(endless_server, path, stream):
    body = json.dumps({"prompt": "A secret", "stream": stream, **ENDLESS})
    address = urlsplit(endless_server.url)
    callers = [socket.create_connection((address.hostname, address.port)) for _ in range(3)]
    for caller in callers:
        caller.sendall(f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    wait_until(lambda: queue_length(endless_server) == 3)
    for caller in callers:
        caller.close()
    wait_until(lambda: queue_length(endless_server) == 0)
    with endless_stream(endless_server) as stream:
        assert next(stream.iter_lines()).startswith(b"data: ")
    assert len(endless_server.log().splitlines()) == 1


@pytest.mark.slow
def test_a_real_model_answers_and_goes_on_from_half_an_answer():
    with bundled_engine() as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = client.chat.completions.create(model="smol", messages=messages, temperature=0)
        assert reply.choices[0].message.content == "The capital of France is Paris."
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (37, 8)
        messages.append({"role": "assistant", "content": "The capital of"})
        reply = client.chat.completions.create(model="smol", messages=messages, temperature=0, extra_body=CONTINUE)
        assert reply.choices[0].message.content == " France is Paris."
