"""The admin page's overview, in headless Chromium."""

import re

import pytest

from tests.front.monitoring.figures import ADMIN_KEY, once
from tests.support.browser import MARKUP, PHONE, button, expect, sign_in, slow_double_click
from tests.support.clients import events

pytestmark = pytest.mark.large

LONG_NAME, MEMBER_KEY = "long" * 15, "member-0123456789"
BACKEND = {"models": ("m", MARKUP, "members-only")}
SETTINGS = {
    "admin_key": ADMIN_KEY,
    "auth_required": False,
    "default_model": "m",
    "anonymous_models": ["m", MARKUP],
    "trusted_proxies": ["127.0.0.1"],
    "keys": [{"name": LONG_NAME, "key": MEMBER_KEY}],
}


def test_the_admin_key_is_asked_for_and_kept_only_in_the_tab(page):
    page.goto("admin")
    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_have_text("This is not the admin key.")
    sign_in(page, ADMIN_KEY)
    expect(page.locator(".slot")).to_have_text(["Idle", "Idle"])
    page.reload()
    expect(page.locator(".slot")).to_have_count(2)
    assert ADMIN_KEY not in page.url + str(page.context.storage_state())
    button(page, "Sign out").click()
    expect(page.locator(".slot")).to_have_count(0)
    page.reload()
    expect(page.get_by_label("Admin key")).to_be_focused()


def test_the_last_backend_is_drained_by_keyboard_only_after_a_warning(admin, stack, backend):
    button(admin, f"Drain {backend.url}").focus()
    admin.keyboard.press("Enter")
    expect(admin.get_by_role("dialog")).to_contain_text(f"It is the last backend for {MARKUP}, m, members-only.")
    assert not stack.backends()[0].get("drained")
    admin.keyboard.press("Tab")
    admin.keyboard.press("Enter")
    expect(admin.locator(".backend .pill")).to_have_text("Drained")
    expect(button(admin, f"Resume {backend.url}")).to_be_focused()  # through the refresh
    admin.keyboard.press("Enter")
    expect(admin.locator(".backend .pill")).to_have_text("Up")


@pytest.fixture
def second(rig, stack, change_settings):
    """Adds a backend of the given models."""

    def add(*models):
        added = rig.backend(models)
        change_settings(cluster=[*stack.settings["cluster"], {"backend_url": added.url, "name": MARKUP}])
        stack.wait_ready()
        return added

    return add


def test_a_double_click_on_drain_drains(admin, stack, second):
    second("m")
    tile = admin.locator(".backend", has=admin.get_by_role("heading", name=MARKUP))
    expect(tile.locator(".pill")).to_have_text("Up")
    slow_double_click(admin, button(admin, f"Drain {MARKUP}"), expect(tile.locator(".pill")).to_have_text, "Drained")
    admin.reload()
    expect(tile.locator(".pill")).to_have_text("Drained")
    button(admin, f"Resume {MARKUP}").click()
    expect(tile.locator(".pill")).to_have_text("Up")


def test_a_model_with_no_backend_is_named_and_an_old_error_has_its_time(admin, second):
    lone, line = second("lone"), admin.locator("#figures .card", has_text="In line")
    expect(line).to_contain_text("a new request starts at once")
    lone.stop()
    expect(line).to_contain_text("lone has no backend")
    expect(admin.locator(".backend .banner.bad")).to_be_visible()
    lone.start()
    expect(admin.locator(".old-error")).to_contain_text(re.compile(r"An earlier error, at \d\d:\d\d: "))
    expect(admin.locator(".backend .banner.bad")).to_have_count(0)


def test_tokens_per_second_rises_while_a_reply_still_streams(admin, stack, backend):
    backend.script = lambda call: call.count(before_token=lambda number: number == 6000 and call.wait())
    with stack.chat(stream=True, max_tokens=7000) as response:
        assert any(b'" 5999"' in line for line in response.iter_lines())
        expect(admin.locator("#figures .card", has_text="per second").locator(".value")).to_have_text(
            re.compile(r"^1\d\d$")
        )


def test_a_request_that_has_ended_is_not_said_to_be_cancelled(admin, stack, release):
    response = stack.chat(stream=True)
    button(admin, "Cancel the request of 127.0.0.1").click()
    release.set()
    assert "[DONE]" in response.text
    button(admin, "Cancel request").click()
    expect(admin.locator("#toast")).to_have_text("The request had already ended.")


def test_running_and_waiting_requests_are_cancelled(admin, stack, background, release):
    first, _other = (stack.chat(stream=True, headers={"X-Forwarded-For": f"192.0.2.{n}"}) for n in (1, 2))
    waiting = background(stack.chat, headers={"X-Forwarded-For": "192.0.2.3"})
    for address in ("192.0.2.3", "192.0.2.1"):
        button(admin, f"Cancel the request of {address}").click()
        button(admin, "Cancel request").click()
        expect(admin.get_by_role("dialog")).to_have_count(0)
        expect(admin.locator("#toast")).to_have_text("The request is cancelled.")
        expect(button(admin, f"Cancel the request of {address}")).to_have_count(0)
    assert waiting.result().status_code == 409
    assert any("The admin cancelled" in str(event) for event in events(first))
    expect(admin.locator(".slot")).to_contain_text(["Idle", "192.0.2.2"])  # which has kept its tile


def test_every_slot_of_a_large_backend_is_accounted_for(admin, stack, backend, background, release):
    cluster = stack.settings["cluster"]
    stack.save(cluster=[{"backend_url": backend.url, "concurrent_gens": 500}])
    try:
        expect(admin.locator(".slot")).to_have_text(["Idle"] * 11 + ["489 more idle"])
        for _ in range(14):
            background(stack.chat)
        expect(admin.locator(".slot")).to_contain_text(["127.0.0.1"] * 14 + ["Idle"] * 9 + ["477 more idle"])
    finally:
        release.set()
        stack.save(cluster=cluster)
    expect(admin.locator(".slot")).to_have_text(["Idle", "Idle"])


def test_a_chart_is_read_by_keyboard(admin, stack):
    assert stack.chat(stream=True).text
    chart = admin.locator(".chart", has_text="Time to first token")
    expect(chart.locator(".readout")).to_contain_text("mean")
    expect(chart.locator("rect.solid").last).to_be_visible()
    chart.get_by_role("group").focus()
    admin.keyboard.press("ArrowLeft")
    expect(chart.locator(".readout")).to_contain_text(re.compile(r"At \d\d.\d\d: "))


def test_the_admin_is_told_of_a_broken_config_and_a_lost_connection(admin, stack):
    stack.save(limitz={})
    try:
        expect(admin.locator("#problems")).to_contain_text("did you mean limits?")
    finally:
        del stack.settings["limitz"]
        stack.save()
    expect(admin.locator("#problems")).to_be_hidden()
    admin.context.set_offline(True)
    expect(admin.locator("#trouble")).to_contain_text("not answering")
    admin.context.set_offline(False)
    expect(admin.locator("#trouble")).to_be_hidden()


def test_both_pages_fit_a_phone_in_light_and_dark(admin, stack, background, release):
    for _ in range(4):
        background(stack.chat, key=MEMBER_KEY, model=MARKUP)
    once(lambda: stack.get("/api/stats").json(), lambda figures: figures["waiting"] >= 2)
    admin.set_viewport_size(PHONE)
    for route, loaded in (("admin", "#queue td"), ("", "#models td")):
        admin.goto(route)
        expect(admin.locator(loaded).first).to_be_visible()
        assert admin.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
        lightness = []
        for scheme in ("light", "dark"):
            admin.emulate_media(color_scheme=scheme)
            colour = admin.evaluate("getComputedStyle(document.body).backgroundColor")
            lightness.append(int(re.search(r"\d+", colour)[0]))
        assert lightness[0] > 200 and lightness[1] < 50
