"""The table of fields against engines: each cell holds through the front door, and the manual is made from it."""

import typing

import anthropic.types.beta.message_create_params as beta_messages
import anthropic.types.message_create_params as messages
import ollama._types
import openai.types.chat.completion_create_params as chat
import openai.types.completion_create_params as completion
import openai.types.responses.response_create_params as responses
import pytest

from llm_server.api import support as apis
from llm_server.protocol import support
from tests.backends.test_profiles import OWNERS as ALL_OWNERS
from tests.front.dialects.chat_scripts import SCHEMA
from tests.support.installs import REPOSITORY
from tests.support.scripted import Call

HI = [{"role": "user", "content": "hi"}]
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in "fg"]
OWNERS = {name: owner for name, owner in ALL_OWNERS.items() if name in support.ENGINES} | {"llm-server": "llm-server"}
PATHS = {
    "chat": "/v1/chat/completions",
    "completion": "/v1/completions",
    "embedding": "/v1/embeddings",
    "rerank": "/v1/rerank",
}
INPUTS = {
    "chat": {"messages": HI},
    "completion": {"prompt": "hi"},
    "embedding": {"input": "hi"},
    "rerank": {"query": "q", "documents": ["a long text"]},
}
# A use of each row that is not simply the number 2.
USES = {
    **{
        f"role:{role}": {"messages": [{"role": role, "content": "x"}, *HI]}
        for role in ("system", "user", "assistant", "developer", "tool", "function")
    },
    "tool:custom": {"tools": [{"type": "custom", "custom": {"name": "c"}}]},
    "tools": {"tools": TOOLS},
    "tool_choice": {"tool_choice": "required"},
    "stop": {"stop": ["x"]},
    "suffix": {"suffix": "x"},
    "top_p": {"top_p": 0.5},
    "parallel_tool_calls": {"parallel_tool_calls": False},
    "reasoning_effort": {"reasoning_effort": "low"},
    "response_format": {"response_format": {"type": "json_object"}},
    **{name: {name: SCHEMA} for name in ("json_schema", "chat_template_kwargs", "logit_bias")},
}
# Where a translated field must arrive.
ARRIVES_AS = {
    "max_completion_tokens": ["max_tokens"],
    "repetition_penalty": ["repeat_penalty"],
    "mirostat": ["mirostat_mode"],
    "response_format": ["json_schema", "response_format"],
    "json_schema": ["structured_outputs", "response_format", "json_schema"],
    "grammar": ["structured_outputs", "ebnf"],
    "regex": ["structured_outputs"],
    "guided_choice": ["structured_outputs"],
    "reasoning_effort": ["chat_template_kwargs"],
    "thinking_budget_tokens": ["thinking_token_budget"],
    "thinking_token_budget": ["thinking_budget_tokens"],
    "instruction": ["instruct"],
}


def answer(call):
    if "input" in call.body:
        return call.json({"data": [{"index": 0, "embedding": [3.0, 4.0, 12.0]}], "usage": {"prompt_tokens": 1}})
    if "query" in call.body:
        return call.json(
            {
                "results": [
                    {"index": n, "relevance_score": text.count("Paris")}
                    for n, text in enumerate(call.body["documents"])
                ]
            }
        )
    if call.body.get("stream") and (call.body.get("n") or call.body.get("n_cmpl")):
        call.write(call.encode("a", "stop") + call.encode("b", "stop", index=1))
        return call.end()
    return Call.count(call)


@pytest.fixture(scope="module")
def _site(module_rig):
    engines = {name: module_rig.backend((name,), owner) for name, owner in (OWNERS | {"unknown": "someone"}).items()}
    engines["tgi"].routes["/info"] = lambda call: call.json({"router": "text-generation-router"})
    engines["llama-cpp-python"].routes["/openapi.json"] = lambda call: call.json({})
    engines["llama.cpp"].routes["/props"] = lambda call: call.json({"chat_template_caps": {"supports_tools": False}})
    aliases = {"poet": {"model": "llama.cpp", "defaults": {"lora": [{"id": 0, "scale": 1}]}}}
    return module_rig.stack(*engines.values(), aliases=aliases, scheduler={"pause": False}), engines


@pytest.fixture
def site(_site):
    for engine in _site[1].values():
        engine.script, engine.calls = answer, []
    return _site


def cells(rows, engine):
    for row in rows:
        for kind in row.kinds:
            for name in row.names.split():
                yield name, kind, support.fate(engine, kind, name), INPUTS[kind] | USES.get(name, {name: 2})


@pytest.mark.parametrize("engine", OWNERS)
def test_each_cell_holds(site, engine):
    stack, engines = site
    for name, kind, fate, body in cells(support.ROWS, engine):
        if name == "suffix" and fate == support.TRANSLATED:  # which test_infill.py follows
            continue
        engines[engine].calls = []
        response, where = stack.post(PATHS[kind], body | {"model": engine}), f"{name} in a {kind}"
        if fate == support.REFUSED:
            assert response.json()["error"]["code"] == "unsupported_parameter", where
            assert name.rpartition(":")[2] in response.json()["error"]["message"] or name == "tool:custom", where
            assert engines[engine].calls == [], where
            continue
        assert response.ok, f"{where}: {response.text}"
        sent, is_named = engines[engine].calls[0].body, response.headers.get("X-Left-Out") == name
        assert is_named == (fate == support.LEFT_OUT or (engine, name) == ("llama.cpp", "tools")), where
        if fate == support.HONOURED:
            assert all(sent[field] == value for field, value in body.items()), where
        elif fate == support.TRANSLATED and name == "role:developer":
            assert sent["messages"][0]["role"] == "system"
        elif fate == support.TRANSLATED:
            assert any(map(sent.get, ARRIVES_AS.get(name, [name]))), where


@pytest.mark.parametrize("engine", ["ollama", "fastchat", "vllm-demo"])
def test_each_refusal_holds_where_the_protocol_is_translated(proxy, engines, engine):
    for name, kind, fate, body in cells(support.ROWS, engine):
        if fate == support.REFUSED and kind in ("chat", "completion"):
            error = proxy.post(PATHS[kind], body | {"model": engines[engine].model}).json().get("error") or {}
            assert error.get("code") == "unsupported_parameter", f"{name} in a {kind}"


def test_a_value_without_effect_is_accepted_and_an_unknown_server_decides_for_itself(site):
    off = {name: row.off[0] for row in (*support.ROWS, *support.ADMINS_ROWS) if row.off for name in row.names.split()}
    off |= dict.fromkeys(("tools", "suffix", "chat_template_kwargs"))
    assert all(site[0].chat(model=engine, **off).ok for engine in OWNERS)
    assert site[0].chat(model="unknown", top_a=0.2).ok
    assert site[1]["unknown"].calls[0].body["top_a"] == 0.2


def test_a_synonym_fares_as_its_field_does(site):
    stack, engines = site
    assert stack.chat(model="vllm", guided_json=SCHEMA).ok
    assert engines["vllm"].calls[0].body["structured_outputs"] == {"json": SCHEMA}
    assert stack.chat(model="llama.cpp", guided_regex="a+").json()["error"]["param"] == "guided_regex"
    assert stack.post("/api/v1/generate", {"model": "vllm", "prompt": "hi", "tfs": "1.0"}).ok
    assert "'tfs'" in stack.post("/api/v1/generate", {"model": "vllm", "prompt": "hi", "tfs": "0.9"}).text


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_the_admins_fields_are_refused_from_clients_and_honoured_from_an_alias(site, path):
    stack, engines = site
    body = {"input": "hi"} if path == "/v1/responses" else {"messages": HI, "max_tokens": 1}
    for name in support.ADMINS_FIELDS:
        assert f"'{name}' is not allowed" in stack.post(path, body | {"model": "unknown", name: "x"}).text
    assert stack.post(path, body | {"model": "poet", "lora": [{"id": 1, "scale": 1}]}).status_code == 400
    assert stack.post(path, body | {"model": "poet"}).ok
    assert [call.body["lora"] for call in engines["llama.cpp"].calls] == [[{"id": 0, "scale": 1}]]


def test_only_the_allowed_tools_are_offered(site):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    assert site[0].chat(model="llama.cpp", tools=TOOLS, tool_choice=choice).ok
    assert [site[1]["llama.cpp"].calls[0].body[name] for name in ("tools", "tool_choice")] == [TOOLS[1:], "required"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_vectors_are_cut_to_their_dimensions_and_keep_unit_length(site, options):
    reply = site[0].openai().embeddings.create(model="llama.cpp", input="hi", dimensions=2, **options)
    assert reply.data[0].embedding == pytest.approx([0.6, 0.8])
    assert "at most 3" in site[0].post("/v1/embeddings", {"model": "llama.cpp", "input": "hi", "dimensions": 4}).text


def test_documents_are_ranked_by_their_rank_fields(site):
    documents = [{"title": "Bern", "text": "Paris Paris"}, {"title": "Paris", "year": 1}]
    body = {"model": "llama.cpp", "query": "q", "documents": documents, "rank_fields": ["title", "year"]}
    reply = site[0].post("/v1/rerank", body | {"return_documents": True, "top_k": 1, "max_tokens_per_doc": 4000}).json()
    assert [result["document"] for result in reply["results"]] == documents[1:]
    assert site[1]["llama.cpp"].calls[0].body["documents"] == ["title: Bern", "title: Paris\nyear: 1"]


@pytest.mark.parametrize("stream", [False, True])
def test_hosted_tools_are_named_in_a_header_and_not_listed(site, stream):
    hosted = [
        {"type": "web_search"},
        {"type": "file_search", "vector_store_ids": ["v"]},
        {"type": "mcp", "server_label": "m"},
    ]
    body = {"model": "vllm", "input": "hi", "stream": stream, "tools": [*hosted, {"type": "function", "name": "own"}]}
    response = site[0].post("/v1/responses", body)
    assert response.headers["X-Left-Out"] == "web_search, file_search, mcp"
    assert '"own"' in response.text
    assert "_search" not in response.text
    for forced in ({"tool_choice": {"type": "web_search"}}, {"tool_choice": "required", "tools": hosted}):
        assert site[0].post("/v1/responses", body | forced).json()["error"]["param"].startswith("tool_choice")


def test_anthropics_and_openais_other_extras_are_named_too(site):
    tools = [{"type": "web_search_20250305", "name": "web_search"}, {"type": "x\r\nSet-Cookie: a", "name": "x"}]
    body = {"model": "vllm", "max_tokens": 1, "messages": HI, "tools": tools, "mcp_servers": [{"name": "m"}]}
    assert (
        site[0].post("/v1/messages", body).headers["X-Left-Out"] == "web_search_20250305, x__Set-Cookie__a, mcp_servers"
    )
    assert (
        site[0].post("/v1/messages", body | {"tool_choice": {"type": "tool", "name": "web_search"}}).status_code == 400
    )
    assert site[0].chat(model="unknown", web_search_options={}).headers["X-Left-Out"] == "web_search_options"


def fields_of(*kinds):
    return {name for kind in kinds for name in getattr(kind, "model_fields", None) or typing.get_type_hints(kind)}


@pytest.mark.parametrize(
    ("api", "kinds"),
    [
        (apis.RESPONSES, [responses.ResponseCreateParamsStreaming]),
        (apis.ANTHROPIC, [messages.MessageCreateParamsStreaming, beta_messages.MessageCreateParamsStreaming]),
        (apis.OLLAMA, [ollama._types.ChatRequest, ollama._types.GenerateRequest, ollama._types.EmbedRequest]),
    ],
    ids=lambda value: getattr(value, "title", ""),
)
def test_every_field_of_an_sdk_has_its_place(api, kinds):
    assert fields_of(*kinds) - api.own_fields - set(api.passed.split()) == set()


def test_every_field_of_openais_chats_and_completions_has_its_place():
    placed = {name for row in support.ROWS for name in row.names.split()} | {
        *support.PAID_EXTRAS,
        *apis.NO_EFFECT_IN_A_CHAT,
    }
    given = fields_of(chat.CompletionCreateParamsStreaming, completion.CompletionCreateParamsStreaming)
    assert given - placed == {"model", "messages", "prompt", "stream"}


def test_the_reference_page_is_up_to_date():
    assert (REPOSITORY / "docs/reference/fields.md").read_text("utf-8") == apis.page()


# SillyTavern's default preset. Other front ends send these numbers as text.
PRESET = {"temperature": 1, "top_p": 0.95, "top_k": 0, "min_p": 0.01, "rep_pen": 1.1, "typical_p": 1, "nsigma": 0}
PRESET |= {"tfs": 1, "top_a": 0, "num_beams": 1, "guidance_scale": 1, "smoothing_factor": 0, "mirostat_mode": 0}


@pytest.mark.parametrize("write", [float, str])
@pytest.mark.parametrize("path", ["/v1/completions", "/completion", "/api/v1/generate"])
def test_a_front_ends_default_preset_works_on_every_engine(site, path, write):
    body = {name: write(value) for name, value in PRESET.items()} | {"prompt": "hi", "api_type": "ooba"}
    assert [name for name in OWNERS if not site[0].post(path, body | {"model": name, "max_tokens": 2}).ok] == []


def test_what_other_gateways_lose_of_a_message_request_arrives(site):
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    body = {"model": "vllm", "max_tokens": 1, "messages": HI, "temperature": 0.5, "top_p": 0.9}
    assert (
        site[0]
        .post("/v1/messages", body | {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": choice})
        .ok
    )
    sent = site[1]["vllm"].calls[0].body
    assert [sent[name] for name in ("temperature", "top_p", "parallel_tool_calls")] == [0.5, 0.9, False]
    assert None not in sent["tools"][0]["function"].values()
