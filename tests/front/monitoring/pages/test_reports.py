"""The admin page's requests and usage, in headless Chromium."""

import csv
import re
import threading

import pytest

from llm_server.accounts.records import ledger, redis_keys
from llm_server.accounts.records.store import Store
from tests.front.monitoring.figures import ADMIN_KEY
from tests.records.helpers import day
from tests.support.browser import MARKUP, button, expect
from tests.support.waiting import wait_until

pytestmark = pytest.mark.large

TOP = f"={MARKUP}"
FIGURES_OF_TOP = ["", "1,000", "7", "0", "993", re.compile("s$"), "9.93", "1", "0"]
SETTINGS = {
    "prices": {"m": {"output": 10_000}},
    "admin_key": ADMIN_KEY,
    "slots": 8,
    "keys": [
        {"name": "webui", "key": "key-of-webui", "per_user": True, "system": True},
        {"name": "ann", "key": "key-of-ann", "limits": {"simultaneous_requests": 8}},
        {"name": "boss", "key": "key-of-boss", "priority": 9},
    ],
}


def rows(page):
    return page.locator(".listing:visible tbody tr")


@pytest.fixture(scope="module", autouse=True)
def _500_people(_shared):
    """Three have used the front end today, and the rest earlier in the week. One more used most, ten days ago."""
    stack, usage, users = _shared[1], {}, {}
    for number, (name, tokens) in enumerate([(TOP, 993), ("Person 499", 5), *[("Person 498", 1)] * 50]):
        person = {"X-OpenWebUI-User-Id": str(min(number, 2)), "X-OpenWebUI-User-Name": name}
        assert stack.chat(key="key-of-webui", headers=person, max_tokens=tokens).ok
    for number in range(498):
        name, when, counts = f"Person {number}", day(-1 - number % 6), [1, 500, number, 0, 0]
        if number == 497:
            name, when, counts = "Earlier", day(-10), [1, 4000, 1000, 0, 0]
        users[user := f"user:webui/{number:016x}"] = ledger.User(name, "", when)
        usage[when, ledger.Source("webui", "m", user)] = ledger.Counts(*counts)
    ledger.raise_to(Store(stack.redis.url, 10), usage.items(), users)


def test_the_weeks_top_user_is_found_among_500(admin):
    admin.get_by_role("link", name="Usage", exact=True).click()
    admin.get_by_label("List by").select_option("Person")
    expect(rows(admin).first.get_by_role("cell")).to_have_text([f"{TOP} webui", *FIGURES_OF_TOP])
    expect(admin.locator("#usage-figures .card", has_text="Active people").locator(".value")).to_have_text("500")
    expect(admin.locator("main img, main b")).to_have_count(0)
    with admin.expect_download() as download:
        button(admin, "Download CSV").click()
    saved = list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))
    assert len(saved) == 500
    assert saved[0]["user"] == f"'{TOP}"
    rows(admin).first.get_by_role("link").click()
    expect(rows(admin).get_by_role("cell")).to_have_text(["m", *FIGURES_OF_TOP])


def test_a_part_of_a_name_is_enough_and_namesakes_can_be_told_apart(admin, stack):
    when, people = (
        day(-20),
        {f"user:webui/{letter * 16}": email for letter, email in zip("abc", ("a@x", "", ""), strict=True)},
    )
    usage = [((when, ledger.Source("webui", "m", user)), ledger.Counts(1, 10)) for user in (*people, None)]
    users = {user: ledger.User("Ada Öberg", email, when) for user, email in people.items()}
    ledger.raise_to(Store(stack.redis.url, 10), usage, users)
    admin.goto(f"admin#usage?by=user&period=chosen&since={when}&until={when}")
    expect(rows(admin)).to_have_count(4)
    expect(admin.locator("#usage-figures .card", has_text="Requests").locator(".value")).to_have_text("4")
    admin.locator("[data-section=usage] [name=user]").fill("öBER")
    names = ["Ada Öberg webui · a@x", "Ada Öberg webui · …bbbbbb", "Ada Öberg webui · …cccccc"]
    expect(rows(admin).locator(".name")).to_have_text(names)
    with admin.expect_download() as download:
        button(admin, "Month's statement").click()
    assert download.value.path().read_text("utf-8-sig").splitlines()[-1].startswith('"Total","",3,30,')
    stack.redis.client.delete(redis_keys.USAGE + when, redis_keys.TOTALS + when)


def test_budgets_and_limits_for_a_model_are_set_in_a_keys_form(admin, stack):
    made = {"name": "payer", "per_model": {"old": {"tokens_per_day": 1}}}
    assert stack.post("/admin/api/keys", made, key=ADMIN_KEY).ok
    admin.goto("admin#keys?search=payer")
    button(admin, "Edit payer").click()
    admin.get_by_label("Budget per month").fill("12.5")
    admin.get_by_text("Limits and share").click()
    admin.locator("[name=per_model]").fill("m: budget_per_day=0.5\nm: tokens_per_minute=900")
    button(admin, "Save").click()
    expect(rows(admin)).to_contain_text(["budget 12.50 a month · limits on m"])
    (key,) = (key for key in stack.get("/admin/api/keys", key=ADMIN_KEY).json()["keys"] if key["name"] == "payer")
    assert key["per_model"] == {"m": {"budget_per_day": 0.5, "tokens_per_minute": 900}}


def test_any_period_is_charted(admin):
    admin.goto("admin#usage?by=user")
    admin.get_by_label("Period").select_option("Last 30 days")
    expect(rows(admin).first).to_contain_text("Earlier")
    chart = admin.locator("#usage-charts .chart").first
    expect(chart.locator("rect.solid")).to_have_count(8)
    admin.get_by_label("Period").select_option("chosen")
    admin.get_by_role("textbox", name="From").fill(day(-400))
    admin.get_by_role("textbox", name="To", exact=True).fill(day(-10))
    expect(rows(admin)).to_have_count(1)
    chart.get_by_role("group").focus()
    admin.keyboard.press("ArrowLeft")
    expect(chart.locator(".readout")).to_have_text(re.compile(r"^\w+ \d{4}: 1,000 generated 4,000 in prompts$"))
    admin.get_by_role("textbox", name="From").fill(day(-5))
    expect(admin.get_by_role("alert")).to_have_text("The first day comes after the last.")


def test_a_persons_requests_are_found_from_the_list_of_people(admin):
    admin.goto("admin#people")
    admin.get_by_role("searchbox").fill("person 499")
    admin.get_by_role("link", name="Requests of Person 499").click()
    expect(rows(admin)).to_have_text([re.compile("^Person 499.*Served")])
    admin.get_by_role("link", name="Remove the filter: User Person 499").click()
    expect(rows(admin)).to_have_count(50)
    admin.get_by_role("link", name="Older").click()
    expect(admin.get_by_role("link", name="Newest")).to_be_visible()
    admin.get_by_role("searchbox").fill("onerror")
    expect(rows(admin)).to_contain_text([TOP])
    expect(admin.locator("main img, main b")).to_have_count(0)


def test_a_failed_request_shows_each_attempt_but_not_the_engines_message(admin, stack, backend):
    def script(call):
        call.json({"error": {"message": "Out of <b>memory</b>"}}, 503 if len(backend.calls) == 1 else 500)

    backend.script = script
    request_id = stack.chat(key="key-of-ann").headers["X-Request-Id"]
    backend.forget()
    admin.goto("admin#requests")
    admin.get_by_label("Outcome").select_option("Failed")
    admin.get_by_role("searchbox").fill(request_id)
    button(admin, f"Details of request {request_id}").click()
    steps = admin.get_by_role("dialog").get_by_role("listitem")
    expect(steps).to_contain_text(["(503)", "(500)"])
    expect(admin.get_by_role("dialog")).not_to_contain_text("Out of")
    expect(steps.first).to_contain_text(backend.url)


def test_a_paused_request_says_so(admin, stack, backend, background):
    go_on = threading.Event()
    backend.script = lambda call: call.count(before_token=lambda n: n == 2 and call.text == "long" and call.wait(go_on))
    replies = [background(lambda: stack.chat("long", key="key-of-ann", stream=True).text) for _ in range(8)]
    wait_until(lambda: len(backend.open_calls) == 8, "every slot to be taken")
    assert stack.chat(key="key-of-boss").ok
    go_on.set()
    assert all("[DONE]" in reply.result() for reply in replies)
    wait_until(lambda: len(stack.get("/admin/api/requests?key=ann&outcome=ok", key=ADMIN_KEY).json()["requests"]) == 8)
    admin.goto("admin#requests?key=ann")
    rows(admin).filter(has_text="1 pause").get_by_role("button").click()
    expect(admin.get_by_role("dialog")).to_contain_text("It had 1 pause.")
    expect(admin.get_by_role("dialog").get_by_role("listitem")).to_contain_text(["Paused for another", "Finished"])
