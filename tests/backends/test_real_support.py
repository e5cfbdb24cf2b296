"""The table of fields, held against what real engines say of themselves."""

import json
import os
import shutil

import pytest
import requests

from llm_server.protocol import support
from tests.support import gpu_engines, small_models
from tests.support.installs import model_folder
from tests.support.real_engines import MODEL, llama_server, ollama

pytestmark = pytest.mark.slow

# Special tokens of the test model, and the names that they get to make it a code model.
MARKERS = {"<issue_start>": "<|fim_prefix|>", "<issue_comment>": "<|fim_suffix|>", "<issue_closed>": "<|fim_middle|>"}


def names_that_are(fate, engine, kind):
    rows = (row for row in (*support.ROWS, *support.ADMINS_ROWS) if kind in row.kinds)
    names = {name for row in rows for name in row.names.split() if ":" not in name}
    # The front ends that send these send `logit_bias` and `dynatemp_range` with them.
    return {name for name in names if support.fate(engine, kind, name) == fate} - {
        "custom_token_bans",
        "dynamic_temperature",
    }


def test_llama_cpp_has_the_samplers_that_the_table_says_and_no_others(rig):
    with llama_server(1, 512) as server:
        stack = rig.stack(server)
        used = requests.post(server.url + "/completion", json={"prompt": "a", "n_predict": 1}, timeout=60).json()
        settings = used["generation_settings"].keys()
        assert names_that_are(support.REFUSED, "llama.cpp", "completion").isdisjoint(settings)
        unreported = {"n", "n_cmpl", "json_schema"}
        assert names_that_are(support.HONOURED, "llama.cpp", "completion") - settings == unreported
        body = {"prompt": "Hi", "max_tokens": 4, "temperature": 0}
        as_json = stack.post("/v1/completions", body | {"response_format": {"type": "json_object"}}).json()
        assert as_json["choices"][0]["text"].startswith("{")
        assert (
            stack.post("/v1/completions", body | {"guided_grammar": 'root ::= "zz"'}).json()["choices"][0]["text"]
            == "zz"
        )
        assert "cannot fill in the middle" in stack.post("/v1/completions", body | {"suffix": "!"}).text
        assert stack.post("/api/show", {"model": MODEL}).json()["capabilities"] == ["completion"]


def test_llama_cpps_vectors_have_the_dimensions_that_were_asked_for(rig):
    with llama_server(1, 512, ["--embeddings"], small_models.bert_model(small_models.EMBEDDER)) as server:
        embeddings = rig.stack(server).openai().embeddings
        whole, cut = (
            embeddings.create(model=MODEL, input="Hi", **more).data[0].embedding for more in ({}, {"dimensions": 8})
        )
    assert cut == pytest.approx([number / sum(each**2 for each in whole[:8]) ** 0.5 for number in whole[:8]], abs=1e-4)


def test_ollama_refuses_a_suffix_by_name_for_a_model_that_cannot_insert(rig):
    with ollama() as server:
        stack = rig.stack(server)
        refusal = stack.post("/v1/completions", {"model": MODEL, "prompt": "a", "suffix": "b"}).json()["error"]
        assert refusal["param"] == "suffix"
        assert stack.post("/api/show", {"model": MODEL}).json()["capabilities"] == ["completion"]


@pytest.fixture
def code_model(tmp_path):
    folder = shutil.copytree(model_folder(), tmp_path / "model", copy_function=os.symlink)
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        text = (folder / name).read_text()
        for old, new in MARKERS.items():
            text = text.replace(json.dumps(old), json.dumps(new))
        (folder / name).unlink()
        (folder / name).write_text(text)
    return folder


@pytest.mark.opt_in
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_engine_takes_the_fields_that_the_table_says_and_fills_in_the_middle(rig, code_model, engine):
    with getattr(gpu_engines, engine)(code_model) as server:
        stack = rig.stack(server)
        body = {"model": MODEL, "max_tokens": 4, "temperature": 0}
        direct = requests.post(
            server.url + "/v1/completions",
            json=body | {"prompt": "{}a = {}\nb{}".format(*MARKERS.values())},
            timeout=120,
        ).json()
        proxied = stack.post("/v1/completions", body | {"prompt": "a = ", "suffix": "\nb"}).json()
        shown = stack.post("/api/show", {"model": MODEL}).json()["capabilities"]
        chosen = stack.chat(guided_regex="(yes|no)", max_tokens=4).json()
        schemas = requests.get(server.url + "/openapi.json", timeout=120).json()["components"]["schemas"]
    assert proxied["choices"][0]["text"] == direct["choices"][0]["text"]
    assert proxied["usage"]["prompt_tokens"] == direct["usage"]["prompt_tokens"]
    assert {"tools", "insert"} <= set(shown)
    assert "vision" not in shown
    assert chosen["choices"][0]["message"]["content"] in ("yes", "no")
    taken = schemas["ChatCompletionRequest"]["properties"].keys() | schemas["CompletionRequest"]["properties"].keys()
    assert names_that_are(support.HONOURED, engine, "chat") - taken <= {"embed_overrides"}  # which is for embeddings
    assert (
        names_that_are(support.REFUSED, engine, "chat") & schemas["ChatCompletionRequest"]["properties"].keys() == set()
    )
