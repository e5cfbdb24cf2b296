"""The admin page's keys, people, groups and bans, in headless Chromium."""

import csv
import re

import pytest

from tests.front.monitoring.figures import ADMIN_KEY
from tests.support.browser import MARKUP, PHONE, button, clipboard, expect, page_width, slow_double_click
from tests.support.waiting import wait_until

pytestmark = pytest.mark.large

SETTINGS = {
    "admin_key": ADMIN_KEY,
    "auth_required": False,
    "trusted_proxies": ["127.0.0.1"],
    "keys": [{"name": "webui", "key": "key-of-webui", "per_user": True}],
}


def api(stack, path, body=None):
    path = f"/admin/api/{path}"
    response = stack.get(path, key=ADMIN_KEY) if body is None else stack.post(path, body, key=ADMIN_KEY)
    assert response.ok, response.text
    return response.json()


def make_key(stack, name, **terms):
    return api(stack, "keys", {"name": name, **terms})["keys"][0]["key"]


def own_terms(stack, name):
    return next(key["own_terms"] for key in api(stack, "keys")["keys"] if key["name"] == name)


def rows(page):
    return page.locator(".listing:visible tbody tr")


def field(page, label):
    return page.get_by_role("dialog").get_by_label(re.compile(f"^{label}"))


@pytest.fixture(scope="module", autouse=True)
def _a_class_of_200(_shared):
    api(_shared[1], "keys", {"names": [f"student-{number}" for number in range(200)]})


def test_each_section_has_an_address_that_outlasts_a_reload(admin):
    for link, heading in (
        ("Requests",) * 2,
        ("Usage",) * 2,
        ("Batches",) * 2,
        ("People and keys", "Keys"),
        ("Bans",) * 2,
    ):
        admin.get_by_role("navigation").get_by_role("link", name=link, exact=True).click()
        admin.reload()
        expect(admin.get_by_role("heading", name=heading, exact=True)).to_be_visible()
    admin.go_back()
    admin.get_by_role("searchbox").fill("student-199")
    expect(rows(admin)).to_have_count(1)
    admin.reload()
    expect(rows(admin)).to_contain_text(["student-199"])
    assert admin.url.endswith("/llm/admin#keys?search=student-199")


def test_keys_are_sorted_and_shown_a_page_at_a_time(admin, stack):
    admin.goto("admin#keys?search=student")
    expect(rows(admin)).to_have_count(50)
    expect(rows(admin).nth(10)).to_contain_text("student-10")
    button(admin, "Name").click()
    expect(rows(admin).first).to_contain_text("student-199")
    admin.get_by_role("link", name="Show more").click()
    expect(rows(admin)).to_have_count(200)


def test_any_key_is_a_few_keystrokes_away(admin):
    def press_until_focused(key, target):
        for presses in range(1, 30):
            admin.keyboard.press(key)
            if target.evaluate("node => node === document.activeElement"):
                return presses
        raise AssertionError(f"{target} was never reached")

    admin.reload()
    expect(admin.get_by_role("heading", name="Backends")).to_be_visible()
    tabs = press_until_focused("Tab", admin.get_by_role("link", name="People and keys"))
    admin.keyboard.press("Enter")
    expect(rows(admin).first).to_be_visible()
    tabs += press_until_focused("Tab", admin.get_by_role("searchbox"))
    admin.keyboard.type("student-173")
    expect(rows(admin)).to_have_count(1)
    admin.keyboard.press("ArrowDown")
    expect(button(admin, "Edit student-173")).to_be_focused()
    assert tabs <= 6


def test_a_key_is_made_shown_once_as_text_and_revoked(admin, stack):
    admin.goto("admin#keys?search=onerror")
    button(admin, "New key").click()
    field(admin, "Name").fill("webui")
    field(admin, "Tokens per day").fill("5,000")
    button(admin, "Create key").click()
    expect(admin.get_by_role("dialog").get_by_role("alert")).to_contain_text("webui")
    field(admin, "Name").fill(MARKUP)
    button(admin, "Create key").click()
    expect(admin.get_by_role("heading", name=f"The key for {MARKUP}")).to_be_visible()
    for _ in range(3):
        admin.keyboard.press("Escape")
    button(admin, "Copy").click()
    key = clipboard(admin)
    button(admin, "Done").click()
    expect(rows(admin)).to_contain_text(["0 / 5,000"])
    assert key not in admin.content()
    assert stack.get("/v1/usage", key=key).json()["key"] == MARKUP

    button(admin, f"Revoke {MARKUP}").click()
    expect(admin.locator("main img, main b, dialog img, dialog b")).to_have_count(0)
    button(admin, "Revoke key").click()
    expect(rows(admin)).to_contain_text(["Revoked"])
    assert stack.get("/v1/models", key=key).status_code == 401


def test_a_key_is_edited_and_only_what_was_changed_is_changed(admin, stack):
    api(stack, "groups", {"name": "staff", "priority": 3})
    key = make_key(
        stack, "editable", tokens_per_month=900, weight=2, limits={"queued_requests": 4, "max_output_tokens": 9}
    )
    admin.goto("admin#keys?search=editable")
    button(admin, "Edit editable").click()
    expect(field(admin, "Tokens per month")).to_have_value("900")
    field(admin, "Tokens per month").fill("")
    field(admin, "Models").fill("other, large-*")
    field(admin, "Group").select_option("staff")
    field(admin, "Last day").fill("2099-12-31")
    admin.get_by_text("Limits and share").click()
    admin.get_by_label("Requests waiting", exact=True).fill("")
    admin.get_by_label("Requests at once", exact=True).fill("none")
    button(admin, "Save").click()
    expect(rows(admin)).to_contain_text(
        ["other, large-* · priority 3 · weight 2 · 9 tokens a reply · until 2099-12-31"]
    )
    assert own_terms(stack, "editable") == {
        "weight": 2,
        "models": ["other", "large-*"],
        "group": "staff",
        "expires": "2099-12-31",
        "limits": {"max_output_tokens": 9, "simultaneous_requests": None},
    }
    assert stack.chat(key=key, model="m").status_code == 403
    button(admin, "Edit editable").click()
    expect(field(admin, "Priority")).to_have_attribute("placeholder", "3")


def test_forms_answer_in_their_own_words(admin):
    admin.goto("admin#keys?search=student-150")
    button(admin, "Edit student-150").click()
    for typed, told in (("1.5", "a whole number, such as 50000"), ("0", "greater than or equal to 1")):
        field(admin, "Tokens per day").fill(typed)
        button(admin, "Save").click()
        expect(admin.get_by_role("dialog").get_by_role("alert")).to_have_text(f"Tokens per day must be {told}.")
        expect(field(admin, "Tokens per day")).to_be_focused()
    button(admin, "Go back").click()
    admin.goto("admin#bans")
    button(admin, "Ban a client").click()
    field(admin, "Client").fill("nobody")
    button(admin, "Ban").click()
    expect(admin.get_by_role("dialog").get_by_role("alert")).to_contain_text("Write an address such as 192.0.2.7")


def test_a_dialog_shows_that_it_is_busy_and_sends_once(admin):
    held = []
    admin.goto("admin#keys")
    admin.route(
        "**/api/keys", lambda route: held.append(route) if route.request.method == "POST" else route.continue_()
    )
    button(admin, "New key").click()
    field(admin, "Name").fill("patient")
    for key in ("Enter", "Enter", "Escape", "Escape"):
        admin.keyboard.press(key)
    expect(button(admin, "Working…")).to_be_disabled()
    (request,) = held
    request.continue_()
    expect(admin.get_by_role("heading", name="The key for patient")).to_be_visible()


def test_a_class_list_becomes_keys_in_a_group(admin, stack, tmp_path):
    admin.goto("admin#groups")
    button(admin, "New group").click()
    field(admin, "Name").fill("cs101")
    field(admin, "Tokens per month").fill("70000")
    field(admin, "One prompt cache for all").select_option("Yes")
    button(admin, "Create group").click()
    expect(rows(admin).filter(has_text="cs101")).to_contain_text("shared cache")
    expect(rows(admin).filter(has_text="cs101")).to_contain_text("0 / 70,000")

    admin.goto("admin#keys")
    expect(rows(admin).first).to_be_visible()
    button(admin, "Add a class list").click()
    field(admin, "Group").select_option("cs101")
    (tmp_path / "class.csv").write_text("pupil;first\r\nzoë;Zoë\r\n=1+1;Max\r\n", "cp1252")
    field(admin, "The list").set_input_files(tmp_path / "class.csv")
    button(admin, "Create keys").click()
    expect(admin.get_by_role("dialog").get_by_role("alert")).to_contain_text("which column names the keys")
    field(admin, "Name the keys by").fill("Pupil")
    button(admin, "Create keys").click()
    with admin.expect_download() as download:
        button(admin, "Download CSV").click()
    made = dict(list(csv.reader(download.value.path().read_text("utf-8-sig").splitlines()))[1:])
    assert list(made) == ["zoë", "'=1+1"]
    assert stack.get("/v1/usage", key=made["zoë"]).json()["key"] == "zoë"
    button(admin, "Done").click()

    admin.goto("admin#groups")
    admin.get_by_role("link", name="The 2 keys of cs101").click()
    expect(rows(admin)).to_contain_text(["=1+1", "zoë"])


def test_a_banned_or_spent_key_says_so_in_whole_figures(admin, stack):
    for name, quota in (("state-over", 1001), ("state-under", 1003)):
        assert stack.chat(key=make_key(stack, name, tokens_per_day=quota), max_tokens=995).ok
    make_key(stack, "state-banned")
    api(stack, "bans", {"client": "key:state-banned"})
    wait_until(lambda: sum(key["tokens_today"] == 1002 for key in api(stack, "keys")["keys"]) == 2, "the usage")
    admin.goto("admin#keys?search=state-")
    expect(rows(admin).locator(".pill")).to_have_text(["Banned", "Over quota", "Active"])
    expect(rows(admin)).to_contain_text(["", "1,002 / 1,001", "1,002 / 1,003"])
    admin.get_by_role("combobox", name="Status").select_option("Over quota")
    expect(rows(admin)).to_contain_text(["state-over"])
    expect(rows(admin)).to_have_count(1)


def test_a_person_whose_name_is_markup_is_banned_and_let_back_in(admin, stack):
    def status():
        person = {"X-OpenWebUI-User-Id": "1", "X-OpenWebUI-User-Name": MARKUP}
        return stack.chat(key="key-of-webui", headers=person).status_code

    assert status() == 200
    expect(admin.locator("#clients")).to_contain_text(f"{MARKUP}1")
    admin.goto("admin#people")
    button(admin, f"Ban {MARKUP}").click()
    field(admin, "Reason").fill(MARKUP)
    button(admin, "Ban").click()
    expect(rows(admin).locator(".pill")).to_have_text("Banned")
    assert status() == 403
    admin.goto("admin#bans?search=onerror")
    person = api(stack, "bans")["bans"][-1]["client"]
    expect(rows(admin)).to_contain_text([MARKUP + person + MARKUP])
    expect(admin.locator("main img, main b")).to_have_count(0)
    button(admin, f"Lift the ban on {MARKUP} ({person})").click()
    expect(rows(admin)).to_have_count(0)
    assert status() == 200


def test_a_double_click_on_lift_lifts_one_ban(admin, stack):
    for number in (1, 2):
        api(stack, "bans", {"client": f"198.51.100.{number}"})
    admin.goto("admin#bans?search=198.51.100")
    expect(rows(admin)).to_have_count(2)
    slow_double_click(admin, rows(admin).first.get_by_role("button"), expect(rows(admin)).to_have_count, 1)
    admin.reload()
    expect(rows(admin)).to_have_count(1)


def test_banning_an_address_that_keys_come_from_needs_a_second_look(admin, stack):
    def status():
        return stack.chat(key="key-of-webui", headers={"X-Forwarded-For": "203.0.113.9"}).status_code

    assert status() == 200
    wait_until(lambda: api(stack, "requests?address=203.0.113.9")["requests"], "the request to be in the history")
    admin.goto("admin#bans")
    button(admin, "Ban a client").click()
    field(admin, "Client").fill("203.0.113.0/24")
    button(admin, "Ban").click()
    expect(admin.get_by_role("dialog").get_by_role("alert")).to_contain_text("lately used from there: webui.")
    assert status() == 200
    button(admin, "Ban anyway").click()
    expect(admin.locator("#toast")).to_have_text("203.0.113.0/24 is banned.")
    assert status() == 403


def test_on_a_phone_a_keys_terms_show_and_no_section_overflows(admin, stack):
    key = make_key(
        stack, "long" * 15, models=["m", "wide" * 20], priority=7, expires="2099-01-02", tokens_per_month=10**12
    )
    assert stack.chat(key=key).ok
    admin.set_viewport_size(PHONE)
    admin.goto("admin#keys?search=longlong")
    for term in ("widewide", "priority 7", "until 2099-01-02", "1,000,000,000,000"):
        expect(rows(admin).get_by_text(term)).to_be_in_viewport()
    for section in ("keys", "people", "groups", "bans", "audit", "requests", "usage", "batches"):
        admin.goto(f"admin#{section}")
        expect(admin.locator(f"[data-section={section}] .listing > *").first).to_be_visible()
        assert page_width(admin) == PHONE["width"], section
