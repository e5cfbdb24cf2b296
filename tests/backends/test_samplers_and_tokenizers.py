"""Sampler names on the way in and out, and each engine's tokenizer routes."""

import pytest
import requests

from llm_server.api.textgen.request import read_samplers
from llm_server.backends.openai.adapter import OpenAIAdapter
from llm_server.backends.openai.profiles import PROFILES, UNKNOWN
from llm_server.backends.transport import Transport
from llm_server.protocol.errors import ApiError
from llm_server.settings.model import Backend
from tests.support.real_engines import MODEL, bundled_engine, llama_server

CHAT = {"model": MODEL, "messages": [{"role": "user", "content": "What is 한é🙂?"}]}
PROMPT = {"model": MODEL, "prompt": "One two 한é🙂"}


@pytest.mark.parametrize(
    ("given", "inside"),
    [
        ({"temperature": "0.7", "max_new_tokens": 5.0}, {"temperature": 0.7, "max_tokens": 5}),
        ({"temperature": 0.7, "do_sample": False}, {"temperature": 0}),
        ({"seed": -1, "n_predict": -1, "min_length": 0, "grammar": "", "stopping_strings": []}, {}),
        ({"seed": 2**62 + 1}, {"seed": 2**62 + 1}),
        ({"typical": 0.9, "mirostat_mode": 2, "top_k": -1}, {"typical_p": 0.9, "mirostat": 2, "top_k": 0}),
        ({"rep_pen_range": 0}, {"repeat_last_n": -1}),
        ({"repeat_last_n": 0}, {"repeat_last_n": 0}),
        ({"add_bos_token": "false", "ban_eos_token": 1}, {"add_special_tokens": False, "ignore_eos": True}),
        ({"dry_sequence_breakers": '"a", "b"'}, {"dry_sequence_breakers": ["a", "b"]}),
        ({"dry_sequence_breakers": "[]"}, {}),
    ],
)
def test_classic_names_become_inside_ones(given, inside):
    assert read_samplers(given) == inside


@pytest.mark.parametrize("given", [{"rep_pen": "much"}, {"max_length": 1.5}, {"typical": "nan"}, {"stop_sequence": 1}])
def test_a_bad_sampler_is_named_as_the_client_named_it(given):
    with pytest.raises(ApiError) as refusal:
        read_samplers(given)
    assert (refusal.value.status, refusal.value.param) == (400, *given)


@pytest.mark.parametrize(
    ("engine", "inside", "added"),
    [
        ("llama.cpp", {"repetition_penalty": 1.1, "top_k": 0, "grammar": "g"}, {"repeat_penalty": 1.1}),
        ("vllm", {"repeat_penalty": 1.1, "top_k": 0}, {"repetition_penalty": 1.1, "top_k": -1}),
        ("vllm", {"json_schema": {"type": "object"}}, {"structured_outputs": {"json": {"type": "object"}}}),
        ("vllm", {"grammar": "g", "structured_outputs": {"regex": "a"}}, {}),
        ("sglang", {"grammar": "g", "top_k": 0}, {"ebnf": "g", "top_k": -1}),
        ("sglang", {"json_schema": {"type": "object"}}, {"json_schema": '{"type":"object"}'}),
        ("openai", {"repeat_penalty": 1.1, "top_k": 0, "grammar": "g"}, {}),
    ],
)
def test_inside_names_become_the_engines(engine, inside, added):
    body = dict(inside)
    next((profile for profile in PROFILES if profile.name == engine), UNKNOWN).translate("completion", body)
    assert body == inside | added


def adapter_for(url):
    config = Backend(backend_url=url)
    adapter = OpenAIAdapter(config, Transport(config))
    adapter.describe()
    return adapter


def test_tgis_tokenizer(rig):
    backend, pieces = rig.backend(owner="someone"), [{"id": 4, "text": "a"}, {"id": 5, "text": "b"}]
    backend.routes |= {
        "/info": lambda call: call.json({"router": "text-generation-router"}),
        "/tokenize": lambda call: call.json(pieces if call.body == {"inputs": PROMPT["prompt"]} else []),
        "/chat_tokenize": lambda call: call.json({"tokenize_response": pieces * 2 if call.body == CHAT else []}),
    }
    adapter = adapter_for(backend.url)
    assert adapter.count_tokens("completion", PROMPT) == {"count": 2, "tokens": [4, 5]}
    assert adapter.count_tokens("chat", CHAT)["count"] == 4
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    assert adapter.count_tokens("chat", {"messages": [picture]}) is None


def test_tgi_gets_no_link_to_an_image_by_any_way(rig):
    """With a vision model it fetches whatever `![](...)` its prompt holds, even if only to count."""
    backend, link, received = rig.backend(owner="someone"), "![](http://127.0.0.1/a.png)", []

    def tokenize(call):
        received.append(call.body)
        pieces = [{"id": 4}]
        call.json({"tokenize_response": pieces} if "messages" in call.body else pieces)

    backend.routes |= {"/tokenize": tokenize, "/chat_tokenize": tokenize}
    backend.routes["/info"] = lambda call: call.json({"router": "text-generation-router"})
    adapter, tools = adapter_for(backend.url), [{"type": "function", "function": {"name": "f", "description": link}}]
    adapter.count_tokens("completion", PROMPT | {"prompt": link})
    adapter.count_tokens("chat", CHAT | {"messages": [{"role": "user", "content": link}]})
    list(adapter.stream("chat", CHAT | {"tools": tools}))
    list(adapter.stream("completion", PROMPT | {"suffix": link}))
    bodies = map(str, [*received, *(call.body for call in backend.calls)])
    assert [link in body for body in bodies if "a.png" in body] == [False] * 4


def test_behind_llama_swap_the_models_own_engine_decides_what_can_be_streamed(rig):
    backend = rig.backend(models=(MODEL,), owner="llama-swap")
    backend.routes[f"/upstream/{MODEL}/v1/models"] = lambda call: call.json({"data": [{"owned_by": "llamacpp"}]})
    adapter, tools = adapter_for(backend.url), [{"type": "function", "function": {"name": "f"}}]
    assert adapter.can_stream(CHAT | {"tools": tools})
    assert not adapter.can_stream(CHAT | {"tools": tools, "logprobs": True})


@pytest.mark.parametrize(("owner", "expected"), [("sglang", {"count": 1, "tokens": [4]}), ("someone", None)])
def test_only_a_known_engine_is_asked(rig, owner, expected):
    backend = rig.backend(owner=owner)
    backend.routes["/tokenize"] = lambda call: call.json({"tokens": [4] if call.body == CHAT else []})
    assert adapter_for(backend.url).count_tokens("chat", CHAT | {"temperature": 1}) == expected


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("start", [llama_server, bundled_engine])
def test_a_real_engine_counts_what_it_then_charges(rig, start):
    with start() as engine:
        stack = rig.stack(engine)
        for path, body in (("/v1/chat/completions", CHAT), ("/v1/completions", PROMPT)):
            usage = requests.post(engine.url + path, json=body | {"max_tokens": 1}, timeout=120).json()["usage"]
            counted = stack.post("/tokenize", body).json()
            assert "estimated" not in counted
            assert counted["count"] == len(counted["tokens"]) == usage["prompt_tokens"]
        kobold = {"max_length": 4, "temperature": 0, "rep_pen": 1.1, "rep_pen_range": 0, "top_k": 0, "typical": 1}
        kobold |= {"prompt": "The capital of France is", "mirostat": 0, "grammar": "", "sampler_seed": -1}
        assert "Paris" in stack.post("/api/v1/generate", kobold).json()["results"][0]["text"]
        paris = stack.post("/tokenize", {"content": " Paris"}).json()["tokens"][0]
        banned = stack.post("/api/v1/generate", kobold | {"custom_token_bans": str(paris)})
        assert "Paris" not in banned.json()["results"][0]["text"]
