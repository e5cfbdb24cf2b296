"""The admin page's plan, and the overview's charts of a month, in headless Chromium."""

import re

import pytest

from tests.front.monitoring.figures import ADMIN_KEY, once
from tests.support.browser import MARKUP, PHONE, button, expect

pytestmark = pytest.mark.large

KEY = "ann-0123456789-0123456789"
BACKEND = {"models": ("m", MARKUP)}
SETTINGS = {"admin_key": ADMIN_KEY, "groups": [{"name": "lab"}], "keys": [{"name": "ann", "key": KEY, "group": "lab"}]}


def test_a_plan_is_made_and_shown_with_its_chart(admin, stack, backend, background):
    admin.get_by_role("link", name="Plan").click()
    admin.get_by_label("Engines").fill("none")
    button(admin, "Make a plan").click()
    expect(admin.locator("#toast")).to_contain_text("such as 2,4")
    admin.get_by_label("Engines").fill("1,3")
    button(admin, "Make a plan").click()
    expect(admin.locator("#plan-answer")).to_contain_text("too little to go on", timeout=60_000)

    backend.script = lambda call: call.count(before_token=lambda _: call.wait(seconds=0.01))
    replies = [background(stack.chat, key=KEY, model=MARKUP, max_tokens=5 + number % 4) for number in range(24)]
    assert all(reply.result().ok for reply in replies)
    once(lambda: stack.get("/admin/api/requests", key=ADMIN_KEY).json(), lambda found: len(found["requests"]) == 24)
    button(admin, "Make a plan").click()
    expect(admin.locator("#plan-answer strong")).to_contain_text("The site is limited by compute", timeout=60_000)
    expect(admin.locator("#plan-state")).to_contain_text(MARKUP)
    expect(admin.locator("#plan-cases td:first-child")).to_have_text(["What happened", "1 engine, as now", "3 engines"])
    expect(admin.locator("#plan-hours rect.solid").first).to_be_visible()
    expect(admin.locator("#plan-hours .readout")).to_contain_text("compute")
    admin.set_viewport_size(PHONE)
    assert admin.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_charts_are_narrowed_to_a_month_a_model_and_a_group(admin, stack):
    assert stack.chat(key=KEY, model="m", stream=True).text
    once(lambda: stack.get("/admin/api/charts", key=ADMIN_KEY).json(), lambda shown: "m" in shown["models"])
    chart = admin.locator(".chart", has_text="Time to first token")
    expect(admin.locator("#charts-model")).to_be_hidden()
    admin.get_by_label("Charts of").select_option("Last 30 days")
    admin.locator("#charts-group").select_option("lab")
    admin.locator("#charts-model").select_option("m")
    expect(admin).to_have_url(re.compile("days=30&group=lab&model=m"))
    admin.reload()
    expect(admin.locator("#charts-model")).to_have_value("m")
    expect(chart.locator("rect.solid")).to_have_count(1)
    expect(admin.locator(".chart", has_text="Throughput")).to_contain_text("in the busiest 6 hours")
    admin.goto("admin#overview?days=30&model=other")
    expect(chart.locator(".readout")).to_have_text("Nothing measured")
