"""Ordinary set-ups of engines, and ordinary habits of clients."""

import ollama
import openai
import pytest

from llm_server.settings.values import command
from tests.front.dialects.chat_scripts import streams
from tests.support import small_models
from tests.support.real_engines import llama_router, whisper_server


def tei(call):
    if not call.body:
        return call.json({}, 422)
    if len(texts := call.body["texts"]) > 32:
        return call.json({"error": f"batch size {len(texts)} > maximum allowed batch size 32"}, 413)
    return call.json([{"index": index, "score": float(text)} for index, text in enumerate(texts)][::-1])


def routed(*arguments):
    return {"owned_by": "llamacpp", "status": {"value": "unloaded", "args": ["llama-server", *arguments]}}


@pytest.fixture(scope="module")
def site(module_rig):
    chat, ranker, whisper, router, swap = (module_rig.backend((name,), "llamacpp") for name in "mrwxy")
    ranker.script = lambda call: call.json({}, 404)
    ranker.routes = {
        "/info": lambda call: call.json({"model_id": "tei", "max_client_batch_size": 32}),
        "/v1/chat/completions": lambda call: call.json({}, 404),
        "/rerank": tei,
    }
    whisper.script = lambda call: call.json(b"File Not Found", 404)
    whisper.routes = {
        "/": lambda call: call.json(b"<title>Whisper.cpp Server</title>"),
        "/health": lambda call: call.json({}),
        "/v1/audio/transcriptions": lambda call: call.json(
            {"text": "Hello"} if call.body else {}, 200 if call.body else 400
        ),
    }
    router.listing = [
        {"id": "split", **routed("--ctx-size", "8192", "--parallel", "4")},
        {"id": "shared", **routed("-c", "8192", "-np", "4", "--kv-unified")},
        {"id": "default", **routed("--ctx-size", "4096")},
        {"id": "unstated", **routed("--ctx-size", "0")},
    ]
    swap.listing = [{"id": "swapped", "owned_by": "llama-swap"}]
    swap.routes["/detokenize"] = swap.routes["/upstream/swapped/detokenize"] = lambda call: call.json({}, 404)
    return module_rig.stack(chat, ranker, whisper, router, swap, aliases={"other": "m"}), chat


def test_tei_ranks_more_documents_than_it_takes_at_once(site):
    documents = [str(number * 37 % 100) for number in range(100)]
    reply = site[0].post("/v1/rerank", {"model": "tei", "query": "q", "documents": documents}).json()
    assert [int(documents[result["index"]]) for result in reply["results"]] == list(range(99, -1, -1))


def test_whisper_cpp_is_found_at_its_inference_path(site):
    assert site[0].openai().audio.transcriptions.create(model="whisper-1", file=("a.wav", b"RIFF")).text == "Hello"


@pytest.mark.opt_in
@pytest.mark.timeout(900)
@pytest.mark.parametrize("path", ["/v1/audio/transcriptions", "/own"])
def test_so_is_the_real_whisper_cpp(rig, path):
    with whisper_server(small_models.whisper_model(), "--inference-path", path) as server:
        entry = {"backend_url": server.url + path, "mode": "whisper.cpp"} if path == "/own" else server
        with pytest.raises(openai.BadRequestError, match="is not audio"):
            rig.stack(entry).openai().audio.transcriptions.create(model="whisper-1", file=("a.wav", b"no audio"))


def test_an_unloaded_router_model_has_the_context_that_its_arguments_state(site):
    contexts = {entry["id"]: entry["max_model_len"] for entry in site[0].get("/v1/models").json()["data"]}
    assert [contexts[name] for name in ("split", "shared", "default", "unstated")] == [2048, 8192, 4096, None]


@pytest.mark.slow
def test_that_context_is_the_one_that_the_real_router_then_has(rig):
    with llama_router(["a"], slots=2, context=1024) as router:
        stack = rig.stack(router)
        before = stack.get("/v1/models/a").json()["max_model_len"]
        assert f"{before} maximum" in stack.chat("word " * 600, model="a").text


def test_an_engine_that_llama_swap_does_not_name_gets_no_unchecked_token_id(site):
    assert "token id" in site[0].post("/v1/completions", {"model": "swapped", "prompt": [1_000_000]}).text


def test_pulling_a_model_that_is_served_succeeds(site):
    client = ollama.Client(site[0].url)
    assert client.pull("m:latest").status == "success"
    assert [step.status for step in client.pull("other", stream=True)] == ["success"]
    with pytest.raises(ollama.ResponseError, match="does not exist"):
        client.pull("absent")


def test_reasoning_comes_as_a_summary_to_one_who_asks_for_that(site):
    stack, chat = site
    chat.script = streams({"reasoning_content": "Let me "}, {"reasoning_content": "see."}, "Yes")
    with stack.openai().responses.stream(model="m", input="hi", reasoning={"summary": "auto"}) as stream:
        deltas = [event.delta for event in stream if event.type == "response.reasoning_summary_text.delta"]
        thought = stream.get_final_response().output[0]
    assert "".join(deltas) == thought.summary[0].text == "Let me see."
    assert stack.openai().responses.create(model="m", input="hi").output[0].summary == []


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("run -m a.gguf # the small one", ["run", "-m", "a.gguf"]),
        ("run # it's quick\n  --port 1 \\  # not $PORT; or so\n  -v", ["run", "--port", "1", "-v"]),
        ("""run a#b '#c' "d # e" \\#f""", ["run", "a#b", "#c", "d # e", "#f"]),
    ],
)
def test_a_comment_in_a_command_is_read_as_a_shell_reads_it(text, words):
    assert command(text) == words


def test_a_base_url_may_end_in_a_slash(site):
    site[1].script = streams("Yes")
    assert site[0].post("/v1//chat/completions", {"model": "m", "messages": [{"role": "user", "content": "hi"}]}).ok


def test_a_route_may_end_in_a_slash(site):
    stack, site[1].script = site[0], streams("Yes")
    assert stack.post("/v1/chat/completions/", {"model": "m", "messages": [{"role": "user", "content": "hi"}]}).ok
    assert stack.get("/v1/models/").json() == stack.get("/models/").json() == stack.get("/v1/models").json()
    assert stack.post("/worker_generate_stream/", {}).content == stack.post("/worker_generate_stream", {}).content
    assert stack.get("/admin/api/keys/").status_code == 401
    assert stack.get("/admin/").url == f"{stack.url}/admin"


def test_an_empty_stop_and_an_empty_last_turn_do_not_reach_the_engine(site):
    stack, chat = site
    chat.script, asked = streams("Yes"), [{"role": "user", "content": "hi"}]
    messages = [*asked, {"role": "assistant", "content": ""}]
    body = {"model": "m", "max_tokens": 9, "messages": messages, "stop_sequences": ["", "\n"]}
    assert stack.post("/v1/messages", body).ok
    assert (chat.calls[-1].body["stop"], chat.calls[-1].body["messages"]) == (["\n"], asked)
