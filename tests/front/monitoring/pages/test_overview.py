"""The admin page's overview, in headless Chromium."""

import re

import pytest

from tests.front.monitoring.browser import MARKUP, PHONE, button, expect, sign_in
from tests.front.monitoring.figures import ADMIN_KEY, once
from tests.support.clients import events
from tests.support.waiting import wait_until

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


def test_a_key_is_made_shown_once_as_text_and_revoked(admin, stack, release):
    button(admin, "New key").click()
    admin.get_by_label("Name", exact=True).fill(LONG_NAME)
    admin.get_by_label("Tokens per day").fill("5000")
    button(admin, "Create key").click()
    expect(admin.locator("#new-key").get_by_role("alert")).to_contain_text(LONG_NAME)
    admin.get_by_label("Name", exact=True).fill(MARKUP)
    button(admin, "Create key").click()
    expect(admin.get_by_role("heading", name=f"The key for {MARKUP}")).to_be_visible()
    key = admin.locator("#new-key-secret").inner_text()
    button(admin, "Done").click()
    row = admin.locator("#keys tr", has_text=MARKUP)
    expect(row).to_contain_text("/ 5K")
    assert key not in admin.content()

    wait_until(lambda: "members-only" in stack.get("/v1/models", key=key).text, "the key to work")
    with stack.chat(key=key, model=MARKUP, stream=True):
        expect(admin.locator(".slot strong")).to_have_text(f"{MARKUP} key")
    expect(admin.locator("#clients")).to_contain_text(MARKUP)
    expect(admin.locator("main img, main b, dialog img, dialog b")).to_have_count(0)

    row.get_by_role("button").click()
    button(admin, "Revoke key").click()
    expect(row).to_contain_text("Revoked")
    wait_until(lambda: stack.get("/v1/models", key=key).status_code == 401, "the key to be refused")


def test_a_backend_is_drained_and_resumed_by_keyboard(admin, stack, backend):
    button(admin, f"Drain {backend.url}").focus()
    admin.keyboard.press("Enter")
    expect(admin.locator(".backend .pill")).to_have_text("Drained")
    assert stack.backends()[0]["drained"]
    expect(button(admin, f"Resume {backend.url}")).to_be_focused()  # through the refresh
    admin.keyboard.press("Enter")
    expect(admin.locator(".backend .pill")).to_have_text("Up")


def test_running_and_waiting_requests_are_cancelled(admin, stack, background, release):
    first, _second = (stack.chat(stream=True, headers={"X-Forwarded-For": f"192.0.2.{n}"}) for n in (1, 2))
    waiting = background(stack.chat, headers={"X-Forwarded-For": "192.0.2.3"})
    for address in ("192.0.2.3", "192.0.2.1"):
        button(admin, f"Cancel the request of {address}").click()
        button(admin, "Cancel request").click()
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


def test_a_client_is_banned_and_let_back_in(admin, stack):
    def status():
        return stack.chat(headers={"X-Forwarded-For": "192.0.2.50"}, max_tokens=500).status_code

    assert status() == 200
    button(admin, "Ban 192.0.2.50").click()
    admin.get_by_label("Reason").fill(MARKUP)
    button(admin, "Ban").click()
    expect(admin.locator("#bans")).to_contain_text(MARKUP)
    wait_until(lambda: status() == 403, "the ban to hold")
    button(admin, "Lift the ban on 192.0.2.50").click()
    expect(admin.locator("#bans")).to_have_text("Nobody is banned.")
    wait_until(lambda: status() == 200, "the ban to end")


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
    once(lambda: stack.get("/api/stats").json(), lambda figures: figures["waiting"] == 2)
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
