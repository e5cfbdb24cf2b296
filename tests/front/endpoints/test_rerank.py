"""One shape of ranking, whichever engine scores the documents, and the kind of model that each engine reports."""

from unittest.mock import ANY

import pytest

DOCUMENTS = ["a car", "a cat", "a kitten"]
SCORES = [-3.5, 2.25, 0.5]


def listed(key, **more):
    return [{"index": index, key: score, **more} for index, score in enumerate(SCORES)]


def answer(body, status=200):
    return lambda call: call.json(body, status)


# For each engine: its routes that take GET, its route and field for a ranking, and its answer.
ENGINES = {
    "vllm": (
        {"/v1/rerank": answer({"detail": "Method Not Allowed"}, 405)},
        ("/v1/rerank", "documents"),
        {"results": listed("relevance_score", document={"text": "?"}), "usage": {"total_tokens": 21}},
    ),
    "sglang": (
        {"/model_info": answer({"is_generation": False, "architectures": ["BertForSequenceClassification"]})},
        ("/v1/rerank", "documents"),
        listed("score", document="?", meta_info={"prompt_tokens": 7}),
    ),
    "tei": (
        {"/info": answer({"model_id": "tei", "max_client_batch_size": 32, "model_type": {"reranker": {}}})},
        ("/rerank", "texts"),
        listed("score"),
    ),
    "infinity": (
        {"/models": answer({"data": [{"id": "infinity", "owned_by": "infinity", "capabilities": ["rerank"]}]})},
        ("/rerank", "documents"),
        {"results": listed("relevance_score"), "usage": {"prompt_tokens": 21}},
    ),
}


@pytest.fixture(scope="module")
def cluster(module_rig):
    backends = {name: module_rig.backend([name], owner=name) for name in (*ENGINES, "chat")}
    for name, (routes, _, scores) in ENGINES.items():
        backend = backends[name]
        is_first = name == "vllm"
        if name in ("tei", "infinity"):
            backend.routes = {"/v1/chat/completions": answer({}, 404)}
        if is_first:  # the same path is asked with GET for the kind, and with POST for a ranking
            routes = {"/v1/rerank": lambda call, b=backend: b.script(call) if call.body else call.json({}, 405)}
        backend.routes |= routes
        backend.script = lambda call, b=backend, s=scores: (
            (setattr(b, "asked", call), call.json(s)) if call.body else call.json({}, 400)
        )
    backends["chat"].routes["/v1/rerank"] = answer({"detail": "Not Found"}, 404)
    return backends, module_rig.stack(*backends.values(), slots=2)


def rerank(stack, path="/v1/rerank", **fields):
    return stack.post(path, {"query": "cat", "documents": DOCUMENTS, **fields})


@pytest.mark.parametrize("engine", ENGINES)
def test_every_engine_gives_the_same_ranking(cluster, engine):
    backends, stack = cluster
    reply = rerank(stack, model=engine, top_n=2, return_documents=True).json()
    assert reply["results"] == [
        {"index": 1, "relevance_score": 2.25, "document": {"text": "a cat"}},
        {"index": 2, "relevance_score": 0.5, "document": {"text": "a kitten"}},
    ]
    assert reply["model"] == engine
    assert reply["usage"]["total_tokens"] == (4 if engine == "tei" else 21)  # TEI counts none
    path, field = ENGINES[engine][1]
    assert backends[engine].asked.path == path
    salt = {"cache_salt": ANY} if engine in ("vllm", "sglang") else {}
    assert backends[engine].asked.body == {"model": engine, "query": "cat", field: DOCUMENTS, **salt}


@pytest.mark.parametrize("path", ["/rerank", "/v2/rerank"])
def test_other_paths_and_documents_as_objects(cluster, path):
    reply = rerank(cluster[1], path, documents=[{"text": text} for text in DOCUMENTS]).json()
    assert [result["index"] for result in reply["results"]] == [1, 2, 0]


def test_each_engine_reports_its_kind(cluster):
    kinds = {entry["id"]: entry["kind"] for entry in cluster[1].get("/v1/models").json()["data"]}
    assert kinds == dict.fromkeys(ENGINES, "rerank") | {"chat": "chat"}


def test_a_chat_that_names_no_model_gets_one_that_chats(cluster):
    assert cluster[1].chat().json()["model"] == "chat"


def test_a_backend_without_the_route_says_so(cluster):
    response = rerank(cluster[1], model="chat")
    assert response.status_code == 400
    assert "No backend serves /v1/rerank for the model 'chat'" in response.text


@pytest.mark.parametrize("path", ["/v1/audio/speech", "/v1/moderations"])
def test_a_known_route_that_nothing_serves(cluster, path):
    response = cluster[1].post(path, {"model": "tts-1", "input": "Hello"})
    assert response.status_code == 404
    assert f"No backend serves {path}" in response.text


def test_a_ranking_with_a_score_missing_is_an_error(cluster):
    response = rerank(cluster[1], model="infinity", documents=[*DOCUMENTS, "a dog"])
    assert response.status_code == 502
    assert "a score for each document" in response.text


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("query", None), ("query", ["cat"]), ("top_n", -1), ("top_n", "2"), ("return_documents", 1)),
        *(("documents", []), ("documents", ["x"] * 2049), ("documents", [{"image_url": "x"}]), ("documents", "x")),
    ],
)
def test_a_bad_field_is_named(cluster, field, value):
    assert rerank(cluster[1], **{field: value}).json()["error"]["param"] == field
