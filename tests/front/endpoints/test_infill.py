"""Autocomplete: every form of fill-in-the-middle reaches every engine that can do it, and is refused elsewhere."""

import json
import re
import threading

import pytest
import requests

from tests.support.clients import events, read_until, send_raw, text_of
from tests.support.real_engines import MODEL, llama_server
from tests.support.scripted import Call, counting
from tests.support.waiting import wait_until

PREFIX, SUFFIX = "def add(a, b):\n    return", "\n\nprint(add(1, 2))"
QWEN = "<|fim_prefix|>{}<|fim_suffix|>{}<|fim_middle|>"
STARCODER = "<fim_prefix>{}<fim_suffix>{}<fim_middle>"
GREEDY = {"temperature": 0}
# The test model has no tokens for this, so three of its other special tokens stand in for them.
AS_A_CODE_MODEL = [
    "--override-kv",
    ",".join(f"tokenizer.ggml.fim_{name}_token_id=int:{n}" for n, name in enumerate(("pre", "suf", "mid"), 8)),
]


def lines(response):
    return [json.loads(line) for line in response.text.splitlines()]


# Each form's route and body, and how to read its plain and its streamed reply.
FORMS = {
    "suffix": (
        "/v1/completions",
        {"prompt": PREFIX, "suffix": SUFFIX, "max_tokens": 4, **GREEDY},
        lambda reply: reply.json()["choices"][0]["text"],
        lambda reply: text_of(events(reply)),
    ),
    "infill": (
        "/infill",
        {"input_prefix": PREFIX, "input_suffix": SUFFIX, "n_predict": 4, **GREEDY},
        lambda reply: reply.json()["content"],
        lambda reply: "".join(event["content"] for event in events(reply)),
    ),
    "fim": (
        "/v1/fim/completions",
        {"prompt": PREFIX, "suffix": SUFFIX, "max_tokens": 4, **GREEDY},
        lambda reply: reply.json()["choices"][0]["message"]["content"],
        lambda reply: "".join(event["choices"][0]["delta"]["content"] for event in list(events(reply))[:-1]),
    ),
    "ollama": (
        "/api/generate",
        {"prompt": PREFIX, "suffix": SUFFIX, "options": {"num_predict": 4, **GREEDY}},
        lambda reply: reply.json()["response"],
        lambda reply: "".join(line["response"] for line in lines(reply)),
    ),
}
every_form = pytest.mark.parametrize("form", FORMS)


def ask(stack, form, model, stream=False, **more):
    return stack.post(FORMS[form][0], FORMS[form][1] | {"model": model, "stream": stream, **more})


def filled(stack, form, model, stream=False, **more):
    response = ask(stack, form, model, stream, **more)
    assert response.ok, response.text
    return FORMS[form][2 + stream](response)


def tokenizer(template):
    """Only this template's markers are single tokens."""
    pattern = "|".join([*map(re.escape, filter(None, template.split("{}"))), "<EOT>", r"\w+", r"\W"])
    return lambda call: (
        call.json({"tokens": [1] * len(re.findall(pattern, call.body["prompt"]))}) if call.body else call.json({}, 405)
    )


def codestral(call):
    call.is_chat = True
    call.send(" a + b", finish="stop", role="assistant")
    call.end()


@pytest.fixture(scope="module")
def _site(module_rig):
    owners = {
        "vllm": "vllm",
        "sglang": "sglang",
        "prose": "vllm",
        "python": "me",
        "codestral": "mistralai",
        "swapped": "llama-swap",
        "kobold": "koboldcpp",
    }
    engines = {
        name: module_rig.backend((name, *(["mixed"] if name in ("prose", "vllm") else [])), owner)
        for name, owner in owners.items()
    }
    for name, template in (("vllm", QWEN), ("sglang", STARCODER), ("prose", "")):
        engines[name].routes |= {
            "/tokenize": tokenizer(template),
            "/v1/chat/completions/render": lambda call: call.json({}),
        }
    engines["prose"].routes["/v1/chat/completions/render"] = lambda call: call.json(
        {"error": {"message": "needs --tool-call-parser; not a multimodal model"}}, 400
    )
    engines["python"].routes["/openapi.json"] = lambda call: call.json({})
    engines["codestral"].routes["/v1/fim/completions"] = codestral
    engines["swapped"].routes |= {
        "/upstream/swapped/v1/models": lambda call: call.json({"data": [{"id": "x", "owned_by": "sglang"}]}),
        "/upstream/swapped/tokenize": tokenizer(QWEN),
        "/upstream/swapped/detokenize": lambda call: call.json({"text": "a" * (call.body["tokens"][0] < 100)}),
    }
    settings = {"aliases": {"tab": "vllm"}, "priorities": {"tab": 10, "mixed": -5}, "scheduler": {"pause": False}}
    return module_rig.stack(*engines.values(), slots=1, **settings), engines


@pytest.fixture
def site(_site):
    for engine in _site[1].values():
        engine.script, engine.calls = Call.count, []
    return _site


@every_form
@pytest.mark.parametrize(("model", "template"), [("vllm", QWEN), ("sglang", STARCODER), ("swapped", QWEN)])
def test_an_engine_without_a_way_of_its_own_gets_the_models_markers(site, form, model, template):
    stack, engines = site
    assert filled(stack, form, model) == filled(stack, form, model, stream=True) == counting(4)
    assert [call.body["prompt"] for call in engines[model].calls] == [template.format(PREFIX, SUFFIX)] * 2
    assert "suffix" not in engines[model].calls[0].body
    assert engines[model].calls[0].body["stop_token_ids"] == [1]  # its <EOT>


@every_form
def test_an_engine_with_a_way_of_its_own_gets_the_suffix(site, form):
    stack, engines = site
    assert filled(stack, form, "python") == counting(4)
    assert engines["python"].calls[0].body["suffix"] == SUFFIX
    assert filled(stack, form, "codestral") == " a + b"


@every_form
@pytest.mark.parametrize("model", ["prose", "kobold"])
def test_a_model_that_cannot_is_refused_by_name(site, form, model):
    response = ask(site[0], form, model)
    assert response.status_code == 400
    assert "'suffix'" in response.text
    assert site[1][model].calls == []


def test_of_two_backends_the_one_that_can_answers(site):
    assert [filled(site[0], "suffix", "mixed") for _ in range(4)] == [counting(4)] * 4
    assert site[1]["prose"].calls == []


def test_other_files_the_typed_start_and_the_end_of_a_file_reach_the_model(site):
    filled(site[0], "infill", "vllm", input_extra=[{"filename": "a.py", "text": "A = 1"}], prompt=" a", input_suffix="")
    assert site[1]["vllm"].calls[0].body["prompt"] == QWEN.format(f"A = 1\n{PREFIX} a", "\n")


@pytest.mark.parametrize("path", ["/fim/completions", "/completions"])
def test_editors_may_leave_v1_out(site, path):
    assert site[0].post(path, FORMS["fim"][1] | {"model": "vllm"}).json()["choices"][0]["finish_reason"] == "length"


def test_a_prompt_that_the_editor_has_written_itself_passes_untouched(site):
    prompt = STARCODER.format(PREFIX, SUFFIX)
    filled(site[0], "suffix", "prose", prompt=prompt, suffix="")
    filled(site[0], "ollama", "prose", prompt=prompt, suffix=None, raw=True)
    assert [call.body["prompt"] for call in site[1]["prose"].calls] == [prompt] * 2


def test_show_says_what_each_model_can_do_as_continue_reads_it(site):
    def shown(model):
        reply = site[0].post("/api/show", {"name": model}).json()
        return reply["capabilities"], ".Suffix" in reply["template"]

    assert shown("tab") == (["completion", "tools", "vision", "thinking", "insert"], True)
    assert shown("prose") == (["completion", "thinking"], False)


def test_sglang_behind_llama_swap_gets_no_id_that_would_kill_it(site):
    stack, engines = site
    statuses = [
        stack.post("/v1/completions", {"model": "swapped", "prompt": [n]}).status_code for n in (5, 1_000_000, -1)
    ]
    assert statuses == [200, 400, 400]
    assert len(engines["swapped"].calls) == 1


def test_an_alias_and_a_model_carry_their_priorities(site, background):
    stack, engines = site
    may_finish = threading.Event()
    engines["vllm"].script = lambda call: call.count(before_token=lambda _: call.wait(may_finish))
    asked = [background(stack.chat, "first", model="vllm")]
    wait_until(lambda: engines["vllm"].open_calls)
    for model in ("mixed", "vllm", "tab"):
        asked.append(background(ask, stack, "suffix", model, prompt=model))
        wait_until(lambda: stack.waiting() == len(asked) - 1)
    wait_until(lambda: stack.waiting() == 3)
    may_finish.set()
    assert all(each.result().ok for each in asked)
    assert [call.text for call in engines["vllm"].calls[1:]] == [
        QWEN.format(name, SUFFIX) for name in ("tab", "vllm", "mixed")
    ]


@every_form
def test_a_keystrokes_cancelled_request_frees_its_slot(site, form):
    stack, engines = site
    engines["vllm"].script = Call.wait
    with send_raw(stack.url, FORMS[form][0], FORMS[form][1] | {"model": "vllm", "stream": False}):
        wait_until(lambda: engines["vllm"].open_calls)
    engines["vllm"].script = Call.count
    assert filled(stack, form, "vllm") == counting(4)


@pytest.fixture(scope="module")
def llama(module_rig):
    with llama_server(1, 1024, AS_A_CODE_MODEL) as server:
        yield server, module_rig.stack(server)


@pytest.mark.slow
@every_form
def test_llama_cpp_writes_what_its_own_infill_does(llama, form):
    server, stack = llama
    direct = requests.post(server.url + "/infill", json=FORMS["infill"][1], timeout=60).json()
    assert filled(stack, form, MODEL) == filled(stack, form, MODEL, stream=True) == direct["content"]
    assert ask(stack, "suffix", MODEL).json()["usage"]["prompt_tokens"] == direct["tokens_evaluated"]


@pytest.mark.slow
def test_llama_vims_request_is_answered_as_llama_cpp_answers_it(llama):
    server, stack = llama
    body = FORMS["infill"][1] | {"prompt": " a", "input_extra": [{"filename": "a.py", "text": "A = 1\n"}], "id_slot": 0}
    body |= {
        "n_indent": 4,
        "samplers": ["top_k", "top_p", "infill"],
        "top_k": 1,
        "t_max_predict_ms": 60_000,
        "stop": [],
    }
    direct, proxied = (requests.post(url + "/infill", json=body, timeout=60).json() for url in (server.url, stack.url))
    assert proxied["content"] == direct["content"]
    assert proxied["tokens_evaluated"] == direct["tokens_evaluated"]
    assert stack.post("/infill", body | {"n_predict": 0, "input_prefix": "", "input_suffix": "", "prompt": ""}).ok
    assert stack.post("/api/show", {"model": MODEL}).json()["capabilities"] == ["completion", "insert"]


@pytest.mark.slow
def test_llama_cpp_stops_once_an_editor_hangs_up(llama):
    server, stack = llama

    def slot():
        return requests.get(server.url + "/slots", timeout=60).json()[0]

    with send_raw(
        stack.url, "/infill", FORMS["infill"][1] | {"n_predict": 900, "ignore_eos": True, "stream": True}
    ) as editor:
        read_until(editor, b"content")
    wait_until(lambda: not slot()["is_processing"], "the slot to be free")
    assert int(re.search(r"'n_decoded': (\d+)", str(slot()))[1]) < 450
