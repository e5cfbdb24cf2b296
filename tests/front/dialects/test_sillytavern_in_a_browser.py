"""The real SillyTavern through the proxy. Needs Playwright and Chromium; run it with `-m opt_in`."""

import pytest

from tests.front.dialects.sillytavern import KEY, sillytavern
from tests.support.real_engines import MODEL, bundled_engine, llama_server, ollama
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.opt_in, pytest.mark.timeout(900)]

COUNTING_KINDS = ["ooba", "vllm", "llamacpp", "koboldcpp", "tabby", "aphrodite"]
KINDS = [*COUNTING_KINDS, "generic", "huggingface", "ollama", "kobold", "chat"]
KEYS = [{"name": "alice", "key": KEY}]


@pytest.fixture(scope="module")
def real(module_rig):
    with llama_server(slots=1, context=2048) as engine:
        yield module_rig.stack(engine, keys=KEYS, auth_required=False)


@pytest.fixture(scope="module")
def scripted(module_rig):
    backend = module_rig.backend(models=(MODEL,))
    backend.routes["/tokenize"] = lambda call: call.json({"error": "no tokenizer"}, 404)
    return backend, module_rig.stack(backend, keys=KEYS, failover=False)


@pytest.fixture(scope="module")
def tavern(tmp_path_factory, scripted, browser):
    with sillytavern(browser, tmp_path_factory.mktemp("tavern"), [scripted[1].url.removeprefix("http://")]) as tavern:
        yield tavern


@pytest.mark.parametrize("kind", KINDS)
def test_a_chat_with_a_real_engine(tavern, real, kind):
    tavern.connect(kind, real.url, MODEL)
    for stream in (True, False):
        tavern.send("What is the capital of France?", stream)
        assert "Paris" in tavern.reply()
    if kind in (*COUNTING_KINDS, "kobold"):
        text = f"{kind} 12345678 한국어 antidisestablishmentarianism"
        truth = real.post("/tokenize", {"content": text}).json()
        assert "estimated" not in truth
        assert tavern.count_tokens(text) == truth["count"]


@pytest.mark.parametrize("start", [bundled_engine, ollama])
def test_default_samplers_suit_engines_that_refuse_what_they_lack(tavern, rig, start):
    with start() as engine:
        stack = rig.stack(engine)
        model = stack.get("/v1/models").json()["data"][0]["id"]
        for kind in ("ooba", "llamacpp", "aphrodite", "kobold", "chat"):
            tavern.connect(kind, stack.url, model)
            tavern.send("What is the capital of France?", stream=True)
            assert "Paris" in tavern.reply(), kind


@pytest.mark.parametrize("kind", KINDS)
def test_stop_and_errors_behind_a_key(tavern, scripted, kind):
    backend, stack = scripted
    tavern.connect(kind, stack.url, MODEL)

    def never_end(call):
        call.send("Once 한é🙂")
        while True:  # the page draws only when more text arrives
            call.wait(seconds=0.2)
            call.send(" more")

    backend.script = never_end
    tavern.send("Go on.", stream=True)
    tavern.wait_to_show("Once 한é🙂")
    tavern.stop()
    wait_until(lambda: not backend.open_calls, "the backend to be hung up on")
    assert tavern.reply().startswith("Once 한é🙂")

    backend.script = lambda call: (call.send("Twice"), call.write(b'data: {"error":{"message":"It melted"}}\n\n'))
    tavern.send("Go on.", stream=True)
    tavern.wait_to_show("It melted")
    tavern.reply()

    backend.script = lambda call: call.json({"error": {"message": "No such sampler"}}, 400)
    tavern.send("Go on.", stream=kind != "ollama")  # that type hides the status of a stream
    tavern.wait_to_show("No such sampler")
    tavern.reply()
    stack.wait_idle()
