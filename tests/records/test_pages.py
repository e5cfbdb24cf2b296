"""The pages, with keys and class lists that are out of the ordinary."""

import pytest

from tests.records.helpers import ADMIN_KEY, admin, new_key
from tests.support.browser import PHONE, button, expect, sign_in
from tests.support.waiting import wait_until

SETTINGS = {"admin_key": ADMIN_KEY, "groups": [{"name": "class"}]}


@pytest.fixture(scope="module")
def page(browser):
    return browser.new_page(viewport=PHONE)


def test_a_class_list_in_utf_16_makes_keys_whose_names_run_no_formula(stack, page):
    page.goto(f"{stack.url}/admin#keys")
    sign_in(page, ADMIN_KEY)
    button(page, "Add a class list").click()
    content = "name\tpriority\r\nZoë\t1\r\na;=1+1\t2\r\n".encode("utf-16")
    page.locator("input[type=file]").set_input_files({"name": "a.txt", "mimeType": "text/plain", "buffer": content})
    button(page, "Create keys").click()
    expect(page.locator("#new-key-secret")).to_contain_text('"Zoë",sk-llm-')
    expect(page.locator("#new-key-secret")).to_contain_text("a;'=1+1")


def test_a_key_whose_group_has_gone_is_told_so(stack, page):
    key = new_key(stack, "ann", group="class")
    stack.save(groups=[])
    wait_until(lambda: admin(stack, "GET", "groups").json()["groups"] == [], "the group to go")
    page.goto(stack.url)
    page.locator("#key").fill(key)
    page.keyboard.press("Enter")
    expect(page.locator("#key-error")).to_contain_text("group that no longer exists")


def test_after_a_reload_the_end_of_the_conversation_is_in_view(stack, backend, page):
    backend.script = lambda call: (call.send("A line.\n\n" * 40), call.send(finish="stop"), call.end())
    page.goto(stack.url)
    page.locator("#key").fill(new_key(stack, "bob"))
    page.keyboard.press("Enter")
    expect(page.locator("#picker")).to_be_visible()
    page.locator("#prompt").fill("Hello")
    button(page, "Send").click()
    expect(button(page, "Copy reply")).to_be_visible()
    page.reload()
    expect(page.locator("#picker")).to_be_visible()
    expect(page.locator(".assistant p")).to_have_count(40)
    expect(button(page, "Copy reply")).to_be_in_viewport(ratio=0.9)
