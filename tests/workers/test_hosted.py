"""What may go to a third party's API, what it is told, and how a reply shows that it went there."""

import pytest

from llm_server.settings.model import Backend
from tests.support import batches
from tests.support.clients import content_of, events
from tests.support.scripted import Call, counting
from tests.support.waiting import wait_until

CLOUD = "cloud %E2%98%81"
IDENTITY = {"user": "ann@example.org", "store": True, "metadata": {"ward": "4"}, "safety_identifier": "ann"}


def embed(call):
    call.json({"data": [{"index": 0, "embedding": [1.0]}], "usage": {"prompt_tokens": 1, "total_tokens": 1}})


@pytest.fixture(scope="module")
def _site(module_rig):
    local = module_rig.backend(models=("own", "shared", "vectors"))
    failing = module_rig.backend(models=("down", "lost-vectors", "same-vectors", "spared"))
    hosted = module_rig.backend(models=("far", "shared", "their-vectors", "same-vectors"), owner="somebody")
    spare = module_rig.backend(models=("spared",))
    names = {"far": "far", "shared": "shared", "lost-vectors": "their-vectors", "same-vectors": "same-vectors"}
    stack = module_rig.stack(
        {"backend_url": hosted.url, "name": "cloud ☁", "hosted": True, "models": names, "continues_replies": True},
        local,
        failing,
        {"backend_url": spare.url, "overflow_after": 0, "hosted": False},
        slots=1,
        fallbacks={"down": ["far", "own"], "unlisted": ["far", "own"]},
        aliases={"smart": "far", "gpt-*": "far", "embed-*": "vectors", "embedder": "vectors", "own": "vectors"},
        timeouts={"outage": 1},
        auth_required=False,
        keys=[{"name": "private", "key": "private", "overflow": False}],
    )
    failing.stop()
    wait_until(lambda: stack.backends_up() == 3)
    return stack, local, hosted


@pytest.fixture
def site(_site):
    for backend in _site[1:]:
        backend.forget()
        backend.script = lambda call: embed(call) if "input" in call.body else Call.count(call)
    return _site


@pytest.mark.parametrize(
    ("entry", "is_hosted"),
    [
        ({"backend_url": "https://api.example.com/v1"}, True),
        ({"backend_url": "https://user:secret@api.example.com./v1"}, True),
        ({"backend_url": "https://api.example.com/v1", "hosted": False}, False),
        ({"backend_url": "http://gpu1.example.com"}, False),
        ({"backend_url": "http://gpu1", "hosted": True}, True),
        ({"backend_url": "http://gpu1", "overflow_after": 0}, True),
        ({"backend_url": "http://gpu1", "overflow_after": 0, "hosted": False}, False),
        *(({"backend_url": f"https://{host}"}, False) for host in ("localhost", "10.1.2.3", "[::1]", "gpu.internal")),
    ],
)
def test_which_backends_are_hosted(entry, is_hosted):
    assert Backend(**entry).is_hosted is is_hosted


@pytest.mark.parametrize("model", ["down", "unlisted"])
def test_a_private_key_falls_back_past_a_hosted_model(site, model):
    stack, _, hosted = site
    assert stack.chat("public", model=model).json()["model"] == "far"
    assert stack.chat("secret", model=model, key="private").json()["model"] == "own"
    assert [call.text for call in hosted.calls] == ["public"]


@pytest.mark.parametrize("model", ["far", "smart", "gpt-9"])
def test_a_private_key_cannot_name_a_hosted_model(site, model):
    stack, _, hosted = site
    assert "overflow: false" in stack.chat(model=model, key="private").text
    assert hosted.calls == []


def test_the_default_model_is_one_that_the_site_serves(site):
    assert site[0].chat().json()["model"] in ("own", "shared", "vectors", "spared")


def test_a_private_key_waits_for_its_own_engine_beside_an_idle_hosted_one(site, background):
    stack, local, hosted = site
    local.script = lambda call: (call.send("a"), call.wait())
    with stack.chat(model="own", stream=True, n=2):
        waiting = background(stack.chat, "secret", model="shared", key="private")
        wait_until(lambda: stack.waiting() or waiting.done())
        assert stack.chat("public", model="shared").ok
        local.script = Call.count
    assert content_of(waiting.result()) == counting(3)
    assert [call.text for call in hosted.calls] == ["public"]


def test_a_private_keys_broken_reply_is_not_continued_by_a_hosted_api(site):
    stack, local, hosted = site

    def break_off(call):
        local.script = Call.count
        call.send(" 0"), call.send(" 1"), call.reset()

    local.script = break_off
    list(events(stack.chat(model="shared", key="private", stream=True, max_tokens=4)))
    assert hosted.calls == []
    assert len(local.calls) >= 2


def test_a_private_keys_batch_stays_home(site):
    stack, _, hosted = site
    client = stack.openai("private")
    batch = batches.start(client, [batches.chat_line(number, model="shared") for number in range(12)])
    assert batches.ended(client, batch).request_counts.completed == 12
    assert hosted.calls == []


def test_a_private_key_may_overflow_to_an_engine_that_is_not_hosted(site):
    response = site[0].chat(model="spared", key="private")
    assert content_of(response) == counting(3)
    assert "X-Hosted-By" not in response.headers


def test_only_the_sites_own_engines_learn_who_asks(site):
    stack, local, hosted = site
    for model in ("far", "own"):
        assert stack.chat(model=model, seed=7, **IDENTITY).ok
    assert hosted.calls[0].body.keys() & {*IDENTITY, "seed"} == {"seed"}
    assert local.calls[0].body["user"] == IDENTITY["user"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses", "/api/chat"])
def test_a_reply_says_that_a_hosted_api_wrote_it(site, path, stream):
    asked = {"max_tokens": 3, "messages": [{"role": "user", "content": "hi"}], "stream": stream}
    asked |= {"input": "hi"} if path == "/v1/responses" else {}
    shown = [site[0].post(path, asked | {"model": model}).headers.get("X-Hosted-By") for model in ("far", "own")]
    assert shown == [CLOUD, None]


def test_embeddings_do_not_move_to_a_hosted_model_of_another_name(site):
    stack, _, hosted = site
    assert "vectors may differ" in stack.post("/v1/embeddings", {"model": "lost-vectors", "input": "hi"}).text
    assert hosted.calls == []


def test_embeddings_move_to_the_same_model_at_a_hosted_api(site):
    assert site[0].post("/v1/embeddings", {"model": "same-vectors", "input": "hi"}).headers["X-Hosted-By"] == CLOUD


@pytest.mark.parametrize(("model", "status"), [("embedder", 200), ("embed-large", 404)])
def test_embeddings_follow_an_exact_alias_but_no_glob(site, model, status):
    assert site[0].post("/v1/embeddings", {"model": model, "input": "hi"}).status_code == status


def test_embeddings_refuse_a_name_that_is_both_a_model_and_an_alias(site):
    assert "both a model and an alias" in site[0].post("/v1/embeddings", {"model": "own", "input": "hi"}).text
