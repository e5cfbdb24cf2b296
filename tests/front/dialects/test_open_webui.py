"""The real Open WebUI, with the settings of docs/clients.md, on three real llama-servers and in headless Chromium."""

import random
import re
from contextlib import ExitStack

import pytest
import requests

from tests.front.dialects.manual import documented, exported, loopback_only
from tests.records.helpers import run_json
from tests.support import small_models
from tests.support.browser import expect
from tests.support.installs import python_env
from tests.support.processes import Process
from tests.support.real_engines import MODEL, llama_server
from tests.support.waiting import free_port, wait_until

pytestmark = [pytest.mark.opt_in, pytest.mark.slow, pytest.mark.timeout(1500)]

KEY, PASSWORD = "webui-secret-key", "A-long-passw0rd"
OFFLINE = {
    **dict.fromkeys(("OFFLINE_MODE", "HF_HUB_OFFLINE", "DO_NOT_TRACK", "SCARF_NO_ANALYTICS"), "true"),
    **dict.fromkeys(("ENABLE_VERSION_UPDATE_CHECK", "ANONYMIZED_TELEMETRY"), "false"),
}
FACT = "The lighthouse keeper's parrot is called Barnaby."
QUESTION = "What is the lighthouse keeper's parrot called?"
PATIENCE = 600_000  # ms


@pytest.fixture(scope="module")
def proxy(module_rig):
    with ExitStack() as running:
        engines = {
            "my-model": llama_server(1, 4096, ["--temp", 0]),
            "my-embedder": llama_server(1, 512, ["--embeddings"], small_models.bert_model(small_models.EMBEDDER)),
            "my-reranker": llama_server(1, 512, ["--reranking"], small_models.bert_model(small_models.RERANKER)),
        }
        cluster = [{"backend_url": running.enter_context(e).url, "models": {n: MODEL}} for n, e in engines.items()]
        keys = [{"name": "webui", "key": KEY, "per_user": True}]
        yield module_rig.stack(*cluster, keys=keys, limits={"max_output_tokens": 24}, timeouts={"lease": 20})


@pytest.fixture(scope="module")
def webui(proxy, tmp_path_factory):
    """Its address. Ada, who came first, is its admin, and has added Bo."""
    program = python_env("open-webui", "torch==2.13.0", "open-webui==0.12.4") / "bin/open-webui"
    folder, port = tmp_path_factory.mktemp("webui"), free_port()
    places = {"HOME": str(folder), "DATA_DIR": str(folder / "data"), "STATIC_DIR": str(folder / "static")}
    for name in ("data", "static"):
        (folder / name).mkdir()
    settings = exported(documented("Open WebUI", proxy, KEY)) | OFFLINE | places | loopback_only()
    server = Process([program, "serve", "--host", "127.0.0.1", "--port", port], folder / "server.log", settings, folder)
    url = f"http://127.0.0.1:{port}"
    try:
        wait_until(lambda: requests.get(f"{url}/health", timeout=60).ok, "Open WebUI to start", 600)
        token = requests.post(f"{url}/api/v1/auths/signup", json=person("Ada"), timeout=120).json()["token"]
        login, bo = {"Authorization": f"Bearer {token}"}, person("Bo") | {"role": "user"}
        requests.post(f"{url}/api/v1/auths/add", json=bo, headers=login, timeout=120).raise_for_status()
        yield url
    finally:
        server.kill()


@pytest.fixture
def signed_in(webui, browser):
    def sign_in(name):
        page = browser.new_page(viewport={"width": 1200, "height": 900}, reduced_motion="reduce")
        page.set_default_timeout(120_000)
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: route.abort())
        page.add_locator_handler(page.get_by_role("button", name="Okay, Let's Go!"), lambda news: news.click())
        page.goto(f"{webui}/auth")
        page.fill("input[type=email]", person(name)["email"])
        page.fill("input[type=password]", PASSWORD)
        page.keyboard.press("Enter")
        page.wait_for_selector("#chat-input")
        return page

    yield sign_in
    for context in browser.contexts:
        context.close()


def person(name):
    return {"name": name, "email": f"{name.lower()}@example.com", "password": PASSWORD}


def ask(page, question):
    page.click("#chat-input")
    page.keyboard.type(question)
    page.click("#send-message-button")
    page.wait_for_selector(".regenerate-response-button, [aria-label=Regenerate]", state="attached", timeout=PATIENCE)
    return page.locator("#response-content-container").last


def passages_cited(page):
    """Each with the score that Open WebUI ranked it by, in its order."""
    login = {"Authorization": f"Bearer {page.evaluate('localStorage.token')}"}
    chat = requests.get(page.url.replace("/c/", "/api/v1/chats/"), headers=login, timeout=60).json()["chat"]
    sources = [source for message in chat["history"]["messages"].values() for source in message.get("sources", ())]
    return dict(pair for source in sources for pair in zip(source["document"], source["distances"], strict=True))


def chronicle():
    """300 KB of sentences, with one fact in the middle."""
    choose = random.Random(1).choice
    words = (
        ("The miller", "A travelling merchant", "The schoolteacher", "An old shepherd", "The village council"),
        ("repaired", "counted", "painted", "sold", "measured"),
        ("the wooden bridge", "seven sacks of barley", "the northern fence", "a copper kettle", "the orchard wall"),
        ("before the harvest.", "during the winter.", "on market day.", "after the flood.", "in the early morning."),
    )
    paragraphs = [" ".join(choose(part) for _ in range(10) for part in words) for _ in range(490)]
    return "\n\n".join([*paragraphs[:245], FACT, *paragraphs[245:]]).encode()


def models_used_by(proxy, name):
    rows = run_json(proxy.path, "usage", "--user", name, "--by", "model")["usage"]
    return {row["model"] for row in rows if not row["errors"]}


def test_a_first_chat(proxy, signed_in):
    expect(ask(signed_in("Ada"), "What is the capital of France?")).to_contain_text("Paris")
    wait_until(lambda: models_used_by(proxy, "Ada") == {"my-model"}, "Ada's usage")


def test_another_person_asks_about_a_large_document(proxy, signed_in):
    page, text = signed_in("Bo"), chronicle()
    assert len(text) > 300_000
    file = {"name": "chronicle.txt", "mimeType": "text/plain", "buffer": text}
    with page.expect_response(re.compile("/process/status"), timeout=PATIENCE) as indexing:
        page.locator("input[type=file][multiple]").first.set_input_files(file)
    assert '"completed"' in indexing.value.text()
    answer = ask(page, QUESTION)
    expect(answer).to_contain_text("1 Source")
    cited = wait_until(lambda: passages_cited(page), "the chat to be saved")
    assert FACT in "".join(cited)  # so small a reranker does not put it first, but its scores show that it was used
    asked = {"model": "my-reranker", "query": QUESTION, "documents": list(cited)}
    ranked = proxy.post("/v1/rerank", asked, key=KEY).json()["results"]
    assert [result["index"] for result in ranked] == list(range(len(cited)))
    # Scores move by some 0.05 from one call to another. The passages' scores lie over 1 apart.
    assert list(cited.values()) == pytest.approx([result["relevance_score"] for result in ranked], abs=0.1)
    wait_until(lambda: models_used_by(proxy, "Bo") == {"my-model", "my-embedder", "my-reranker"}, "Bo's usage")
    assert "my-embedder" not in models_used_by(proxy, "Ada")
    assert " status=429" not in proxy.logs
