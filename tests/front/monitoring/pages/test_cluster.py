"""How the pages show engines on demand, kinds of model, batches and sign-on, in headless Chromium."""

import json
import threading

import pytest

from tests.front.monitoring.figures import ADMIN_KEY
from tests.support.browser import MARKUP, button, expect
from tests.support.on_demand import Journal
from tests.support.scripted import counting
from tests.support.waiting import wait_until

pytestmark = pytest.mark.large

SETTINGS = {"admin_key": ADMIN_KEY, "auth_required": False, "keys": [{"name": MARKUP, "key": "a-key"}]}


@pytest.fixture
def journal(tmp_path):
    journal = Journal(tmp_path)
    yield journal
    wait_until(lambda: not journal.alive(), "every engine to be gone")


@pytest.fixture
def add_backends(stack, journal, change_settings):
    def add(*entries):
        change_settings(cluster=[*stack.settings["cluster"], *entries])
        stack.wait_ready()

    return add


def test_an_engine_is_loaded_and_unloaded_and_a_failed_start_shows_its_output(admin, journal, add_backends):
    crash = ["sh", "-c", 'echo "$0"; exit 3', MARKUP]
    add_backends(journal.entry("coder", "--load", 3), journal.entry("broken", start=crash, devices=["gpu1"]))
    state = admin.locator(".backend", has_text="coder").locator(".pill")
    expect(state).to_have_text("Stopped")
    expect(admin.locator("#figures")).to_contain_text("up to about 15 s for a new request")
    button(admin, "Load coder").click()
    expect(state).to_have_text("Loading")
    button(admin, "Unload coder").click()
    expect(state).to_have_text("Stopped")
    assert journal.events("start", "exit") == ["coder start", "coder exit"]
    button(admin, "Load broken").click()
    admin.get_by_text("Its last lines").click()
    expect(admin.locator(".on-demand pre")).to_have_text(MARKUP)


def test_the_picker_offers_chat_models_and_the_chat_says_that_one_is_loading(page, rig, journal, add_backends):
    add_backends(journal.entry("coder", "--load", 3), {"backend_url": rig.backend(["bge"]).url, "kind": "embedding"})
    page.goto("")
    expect(page.locator("#models")).to_contain_text("bge embedding")
    assert sorted(page.locator("#model option").all_inner_texts()) == ["coder", "m"]
    page.get_by_label("Model", exact=True).select_option("coder")
    page.get_by_label("Message", exact=True).fill("hi")
    button(page, "Send").click()
    expect(page.locator("#progress")).to_contain_text("The model is loading.")
    expect(page.locator(".assistant")).to_have_text(counting(3))


def test_a_batch_shows_its_progress_and_its_requests_and_is_cancelled(admin, stack, backend):
    never = threading.Event()
    backend.script = lambda call: call.count() if int(call.text) < 3 else call.wait(never)
    lines = [
        {"custom_id": str(n), "method": "POST", "url": "/v1/completions", "body": {"model": "m", "prompt": f"0{n}"}}
        for n in range(5)
    ]
    client = stack.openai("a-key")
    file = client.files.create(file=("in.jsonl", "\n".join(map(json.dumps, lines)).encode()), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")
    expect(admin.locator(".slot small").last).to_contain_text("batch")
    expect(admin.locator(".slot strong").first).to_have_text(f"{MARKUP} key")
    admin.goto("admin#batches")
    row = admin.locator("#batch-list tbody tr")
    expect(row.get_by_role("cell")).to_contain_text([MARKUP, "In progress", "3 / 5"])
    row.get_by_role("link").click()
    expect(admin.locator("#request-list .pill")).to_have_text(["Served"] * 3)
    assert stack.get("/admin/api/requests?key=*", key=ADMIN_KEY).json()["requests"] == []
    admin.goto("admin#overview")
    calls = len(backend.calls)
    admin.locator(".slot button").first.click()
    button(admin, "Cancel request").click()
    expect(admin.locator("#toast")).to_have_text("The request is cancelled.")
    admin.goto("admin#batches")
    expect(row).to_contain_text("4 / 51 failed")
    assert len(backend.calls) == calls
    button(admin, f"Cancel batch {batch.id}").click()
    button(admin, "Cancel batch").click()
    expect(row.locator(".pill")).to_have_text("Cancelled")
    expect(row).to_contain_text("4 / 51 failed1 not run")
    expect(row.locator(".bar.halted")).to_have_count(1)
    assert client.batches.retrieve(batch.id).status == "cancelled"


def test_an_admin_who_has_signed_in_needs_no_key(page, change_settings):
    change_settings(trusted_proxies=["127.0.0.1"], sign_on={"headers": {"user": "U"}, "allow": "*", "admins": "*"})
    page.goto("")
    expect(page.get_by_role("link", name="Your keys")).to_be_visible()
    page.goto("admin")
    way_in = page.get_by_role("link", name="Sign in with your account")
    expect(way_in).to_be_visible()
    page.set_extra_http_headers({"U": "ada"})
    way_in.click()
    page.get_by_role("link", name="People and keys").click()
    button(page, "New key").click()
    page.get_by_role("dialog").get_by_label("Name").fill("made by ada")
    button(page, "Create key").click()
    expect(page.get_by_role("heading", name="The key for made by ada")).to_be_visible()


def test_a_cache_is_shown_by_person_and_session(admin, stack, rig, add_backends, background):
    engine, gate = rig.backend(models=("coder",)), threading.Event()
    engine.script = lambda call: (call.wait(gate), call.count())
    add_backends({"backend_url": engine.url, "name": "gpu", "concurrent_gens": 4, "cache_tokens": 100_000})
    replies = [background(stack.chat, letter * 80_000, key="a-key", model="coder", max_tokens=1) for letter in "ab"]
    cache = admin.locator(".backend", has_text="gpu").locator(".cache")
    expect(cache.locator("summary")).to_have_text("Cache: 2 sessions in 40K of 100K tokens")
    cache.locator("summary").click()
    expect(cache.locator("tbody td")).to_have_text([f"{MARKUP} key", "40K", "20K running, 20K running"])
    gate.set()
    assert all(reply.result().ok for reply in replies)
    expect(cache.locator("summary")).to_contain_text("0 sessions")
    expect(cache.locator("table")).to_be_visible()
