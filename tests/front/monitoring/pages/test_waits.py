"""Each reason for waiting is caused, and then found on the admin page, in headless Chromium."""

import datetime
import re
import threading

import pytest

from tests.front.monitoring.figures import ADMIN_KEY
from tests.support.browser import PHONE, button, expect
from tests.support.on_demand import Journal
from tests.support.waiting import wait_until

pytestmark = pytest.mark.large

SETTINGS = {
    "admin_key": ADMIN_KEY,
    "default_model": "m",
    "keys": [
        *({"name": name, "key": name} for name in ("ann", "bob", "eve")),
        {"name": "boss", "key": "boss", "priority": 9},
        {"name": "cy", "key": "cy", "limits": {"simultaneous_requests": 1}},
        {"name": "di", "key": "di", "tokens_per_day": 1000},
    ],
}
WAITED = "#queue td:nth-last-child(2)"
UNPAUSABLE = {"seed": 1}


class Scene:
    """Each method makes one request wait. It returns that request's future and what ends the wait."""

    def __init__(self, stack, backend, background, rig, add_backend, folder):
        self.stack, self.backend, self.background = stack, backend, background
        self.rig, self.add_backend, self.folder = rig, add_backend, folder
        self.gate = threading.Event()
        backend.script = self.script

    def script(self, call):
        call.count(before_token=lambda number: number == 2 and call.wait(self.gate))

    def ask(self, key, text="hi", **fields):
        def read():
            response = self.stack.chat(text, key=key, **fields)
            assert response.text
            return response

        return self.background(read)

    def run(self, key, backend=None, **fields):
        calls = (backend or self.backend).calls
        before, reply = len(calls), self.ask(key, **fields)
        wait_until(lambda: len(calls) > before)
        return reply

    def slot(self):
        for key in ("ann", "bob"):
            self.run(key, **UNPAUSABLE)
        return self.ask("eve"), self.gate.set

    def own_limit(self):
        self.run("cy")
        return self.ask("cy"), self.gate.set

    def quota(self):
        self.run("di")
        return self.ask("di"), self.gate.set

    def paused(self):
        self.run("bob", **UNPAUSABLE)
        self.stack.forget_visits()
        paused = self.run("ann", stream=True, max_tokens=40)
        self.run("boss", **UNPAUSABLE)
        return paused, self.gate.set

    def cache(self):
        engine = self.rig.backend(["big"])
        engine.script = self.script
        self.add_backend({"backend_url": engine.url, "concurrent_gens": 8, "cache_tokens": 100_000})
        for key in ("ann", "bob"):
            self.run(key, engine, text=f"{key:4}" * 40_000, model="big")
        return self.ask("eve", "eve " * 40_000, model="big"), self.gate.set

    def loading(self):
        entry, flag = Journal(self.folder).entry("cold"), self.folder / "loaded"
        entry["start"] = ["sh", "-c", f'until [ -e {flag} ]; do sleep 0.1; done; exec env "$@"', "-", *entry["start"]]
        self.add_backend(entry)
        self.stack.wait_for_leader()
        return self.ask("eve", model="cold"), flag.touch

    def down(self):
        self.backend.stop()
        wait_until(lambda: not self.stack.backends_up())
        self.gate.set()
        return self.ask("eve"), self.backend.start


@pytest.fixture
def scene(stack, backend, background, rig, change_settings, tmp_path):
    def add_backend(entry):
        change_settings(cluster=[*stack.settings["cluster"], entry])
        stack.wait_ready()

    scene = Scene(stack, backend, background, rig, add_backend, tmp_path)
    yield scene
    scene.gate.set()


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        ("slot", "for a free slot"),
        ("own_limit", "for the client's own limit"),
        ("quota", "for the client's quota"),
        ("paused", "for a slot after a pause"),
        ("cache", "for room in a cache"),
        ("loading", "for the model to load"),
        ("down", "for a working backend"),
    ],
)
def test_a_reason_is_named_while_the_request_waits_and_afterwards(admin, scene, reason, words):
    reply, end_the_wait = getattr(scene, reason)()
    expect(admin.locator(WAITED)).to_have_text([re.compile(rf"^([3-9]|\d\d) s{words}")])
    end_the_wait()
    assert reply.result().ok
    expect(admin.locator("#waited")).to_contain_text(words)
    admin.get_by_role("link", name="Requests", exact=True).click()
    now = datetime.datetime.now(datetime.timezone(datetime.timedelta(hours=5.5)))  # the browser's zone
    admin.get_by_role("searchbox").fill(f"{reply.result().headers['X-Request-Id']} {reason} about {now:%H:%M}")
    expect(admin.locator("#request-list")).to_contain_text("Open at some time between")
    expect(admin.locator("#request-list tbody tr")).to_contain_text([words])
    admin.get_by_role("button", name="Details").click()
    expect(admin.get_by_role("dialog")).to_contain_text(re.compile(rf"it spent [\d.]+ s waiting {words}"))


def test_a_pause_does_not_count_against_the_engines_rate(admin, scene, backend):
    def script(call):
        call.count(0.02, before_token=lambda number: number == 2 and call.wait(scene.gate))

    backend.script = script
    reply, end_the_wait = scene.paused()
    expect(admin.locator(WAITED)).to_have_text([re.compile(r"^([5-9]|\d\d) s")])
    end_the_wait()
    request_id = reply.result().headers["X-Request-Id"]
    admin.goto(f"admin#requests?id={request_id}")
    admin.get_by_role("button", name="Details").click()
    (entry,) = scene.stack.get(f"/admin/api/requests?id={request_id}", key=ADMIN_KEY).json()["requests"]
    shown = re.search(r"([\d.]+) a second", admin.get_by_role("dialog").inner_text())[1]
    assert float(shown) >= 40 / sum(attempt["ran_seconds"] for attempt in entry["timeline"]) - 0.5


def test_the_spare_slot_is_named_places_differ_and_a_cancel_keeps_the_focus(admin, scene, stack):
    assert stack.chat(key="bob", max_tokens=1).ok
    scene.run("ann", **UNPAUSABLE)
    for count in (1, 2):
        scene.ask("ann", **UNPAUSABLE, max_tokens=2 + count)
        stack.wait_for_waiting(count)
    expect(admin.locator(".slot.idle")).to_have_text(["Spare, kept for a newcomer"])
    expect(admin.locator("#queue td:first-child")).to_have_text(["1", "2"])

    admin.set_viewport_size(PHONE)
    assert admin.locator("#backends").bounding_box()["y"] < PHONE["height"]
    assert admin.locator("#queue").bounding_box()["y"] < admin.locator("#charts").bounding_box()["y"]

    admin.locator("#queue button").first.click()
    button(admin, "Cancel request").click()
    expect(admin.locator("#queue tbody tr")).to_have_count(1)
    expect(admin.locator("#queue")).to_be_focused()
    admin.keyboard.press("Tab")
    expect(admin.locator("#queue button")).to_be_focused()


def test_a_start_that_hangs_shows_its_output_and_is_stopped(admin, scene, tmp_path):
    noise = r"seq 40; printf '10%%\r99%%\n\033[1;31mstuck\033[0m\n'; exec sleep 600"
    scene.add_backend(Journal(tmp_path).entry("hangs", start=["sh", "-c", noise]))
    reply, tile = scene.ask("eve", model="hangs"), admin.locator(".backend", has_text="hangs")
    expect(tile).to_contain_text(re.compile(r"loading for [1-9]"))
    tile.get_by_text("Its last lines").click()
    assert tile.locator("pre").text_content().endswith("\n40\n99%\nstuck")
    box, text = (tile.locator(part).bounding_box() for part in (".output", "pre"))
    assert text["y"] < box["y"] < text["y"] + text["height"] <= box["y"] + box["height"]
    button(admin, "Stop hangs").click()
    assert "the admin stopped it" in reply.result().json()["error"]["message"]
    expect(tile).to_contain_text("the next request starts it again")
    expect(tile.locator(".pill")).to_have_text("Stopped")
    assert scene.stack.logs.count("Loading backend hangs") == 1
