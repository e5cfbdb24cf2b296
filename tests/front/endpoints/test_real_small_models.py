"""Reranking and embedding on a real llama-server, and transcribing on a real whisper.cpp."""

import openai
import pytest
import requests

from tests.support import small_models
from tests.support.real_engines import MODEL, llama_server, whisper_server

pytestmark = pytest.mark.slow

RANKING = {
    "query": "What is the capital of France?",
    "documents": ["Bananas are yellow.", "Paris is the capital of France.", "Berlin lies in Germany."],
}


@pytest.fixture(scope="module")
def llamas(module_rig):
    with (
        llama_server(1, 512, ["--reranking"], small_models.bert_model(small_models.RERANKER)) as reranker,
        llama_server(1, 512, ["--embeddings"], small_models.bert_model(small_models.EMBEDDER)) as embedder,
    ):
        entries = [{"backend_url": s.url, "models": {n: MODEL}} for n, s in (("ranks", reranker), ("embeds", embedder))]
        yield reranker, module_rig.stack(*entries)


def test_the_scores_are_the_engines_own(llamas):
    reranker, stack = llamas
    direct = requests.post(reranker.url + "/v1/rerank", json=RANKING, timeout=60).json()
    proxied = stack.post("/v1/rerank", RANKING | {"model": "ranks"}).json()
    assert proxied["results"] == direct["results"]
    assert proxied["results"][0]["index"] == 1
    assert proxied["usage"] == direct["usage"]


def test_kinds_are_found(llamas):
    kinds = {model.id: model.kind for model in llamas[1].openai().models.list()}
    assert kinds == {"ranks": "rerank", "embeds": "embedding"}


def test_chatting_with_an_embedding_model_is_refused(llamas):
    with pytest.raises(openai.BadRequestError, match="'embeds' is an embedding model"):
        llamas[1].openai().chat.completions.create(model="embeds", messages=[{"role": "user", "content": "Hi"}])


def test_an_embedding_that_names_no_model_gets_one_that_embeds(llamas):
    reply = llamas[1].post("/v1/embeddings", {"input": "Hello"}).json()
    assert reply["model"] == "embeds"
    assert len(reply["data"][0]["embedding"]) == 384


def test_the_engines_reason_for_not_reranking_is_passed_on(llamas):
    response = llamas[1].post("/v1/rerank", RANKING | {"model": "embeds"})
    assert response.status_code == 400
    assert "Start it with `--reranking`" in response.text


@pytest.mark.opt_in
@pytest.mark.timeout(900)
def test_the_openai_package_transcribes_on_whisper_cpp(rig):
    speech = small_models.spoken("The garden is lovely today.")
    with whisper_server(small_models.whisper_model()) as server:
        audio = rig.stack(server).openai().with_options(timeout=400).audio
        asked = {"model": "whisper-1", "file": speech}
        assert "garden is lovely" in audio.transcriptions.create(**asked).text
        assert "00:00:00,000 -->" in audio.transcriptions.create(**asked, language="en", response_format="srt")
        events = list(audio.transcriptions.create(**asked, language="en", stream=True))
        assert "garden is lovely" in events[-1].text
        assert "garden is lovely" in audio.translations.create(
            **asked, response_format="text", extra_body={"language": "en"}
        )


@pytest.mark.opt_in
@pytest.mark.timeout(900)
def test_a_file_that_whisper_cpp_cannot_read_is_the_clients_fault(rig):
    with whisper_server(small_models.whisper_model()) as server:
        audio = rig.stack(server).openai().audio
        with pytest.raises(openai.BadRequestError, match="is not audio"):
            audio.transcriptions.create(model="whisper-1", file=("a.wav", b"no audio"))
