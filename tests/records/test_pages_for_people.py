"""The pages, as people sign in and out, rotate and link, and run a group."""

import pytest

from tests.records.helpers import ADMIN_KEY, admin, new_key
from tests.support.browser import DESKTOP, MARKUP, button, expect, page_width, sign_in
from tests.support.waiting import wait_until

SETTINGS = {
    "admin_key": ADMIN_KEY,
    "trusted_proxies": ["127.0.0.1"],
    "sign_on": {
        "headers": {"user": "Remote-User", "email": "Remote-Email", "name": "Remote-Name"},
        "allow": "*",
        "admins": "email:boss*",
    },
    "groups": [{"name": "cs101", "admins": "email:lea@uni.example"}],
    "keys": [{"name": "webui", "key": "a+key+of+any+form", "per_user": True}],
}


@pytest.fixture
def tabs(browser, stack, request):
    """Opens a tab, in which somebody may first sign in. They all share their cookies."""
    device = getattr(request, "param", {"viewport": DESKTOP})
    context, faults = browser.new_context(base_url=stack.url, **device), []

    def open_tab(path, user=None, name=None):
        if user:
            headers = {"Remote-User": user, "Remote-Email": f"{user}@uni.example", "Remote-Name": name or user}
            context.request.get("/account/sign-in", headers=headers)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.goto(path)
        return page

    yield open_tab
    context.close()
    assert faults == []


def make_own_key(page, label="laptop"):
    page.get_by_label("Name a new key").fill(label)
    button(page, "Make key").click()
    expect(page.locator("#secret")).to_contain_text("sk-llm-")
    return page.locator("#secret").inner_text()


def admins_tab(tabs, section):
    page = tabs(f"/admin#{section}")
    sign_in(page, ADMIN_KEY)
    expect(page.locator(f"[data-section={section}]")).to_be_focused()
    return page


def test_adas_secret_leaves_the_screen_when_bob_signs_in_elsewhere(tabs):
    page = tabs("/account", "ada")
    secret = make_own_key(page)
    tabs("/account", "bob")
    expect(page.locator("#who")).to_contain_text("bob")
    assert secret not in page.content()


def test_nor_does_an_admins_new_key_stay_for_the_next_admin(tabs):
    page = tabs("/admin#keys", "boss-1")
    button(page, "New key").click()
    page.get_by_role("dialog").get_by_label("Name", exact=True).fill("theirs")
    button(page, "Create key").click()
    expect(page.locator("#new-key-secret")).to_be_visible()
    tabs("/account", "boss-2")
    expect(page.locator("#new-key-secret")).to_have_count(0)


def test_a_banner_clears_and_a_banned_person_signs_out(tabs, stack):
    page = tabs("/account", "cy")
    expect(page.locator("#who")).to_contain_text("cy")
    look_again = "document.dispatchEvent(new Event('visibilitychange'))"
    page.route("**/api/me", lambda route: route.abort(), times=1)
    page.evaluate(look_again)
    expect(page.locator("#problem")).to_contain_text("not answering")
    page.evaluate(look_again)
    expect(page.locator("#problem")).to_be_hidden()
    admin(stack, "POST", "bans", {"client": page.request.get("/account/api/me").json()["id"]})
    page.reload()
    expect(page.locator("#problem")).to_contain_text("banned")
    button(page, "Sign out").click()
    expect(page.get_by_role("link", name="Sign in")).to_be_focused()
    expect(page.locator("#problem")).to_be_hidden()


@pytest.mark.parametrize("tabs", [{"viewport": {"width": 320, "height": 700}, "is_mobile": True}], indirect=True)
def test_a_person_makes_rotates_and_revokes_a_key_on_a_narrow_phone(tabs, stack):
    page = tabs("/account", "dee")
    old = make_own_key(page, "workstation-in-the-lab")
    button(page, "I have copied it").click()
    make = button(page, "Make key")
    assert make.evaluate("node => node.scrollWidth <= node.clientWidth && node.getBoundingClientRect().right <= 320")
    assert page_width(page) == 320
    button(page, "Rotate workstation-in-the-lab").click()
    button(page, "Rotate key").click()
    expect(page.locator("#secret")).to_contain_text("sk-llm-")
    assert [stack.chat(key=key).ok for key in (old, page.locator("#secret").inner_text())] == [False, True]
    button(page, "I have copied it").click()
    button(page, "Revoke workstation-in-the-lab").click()
    button(page, "Revoke key").click()
    expect(page.get_by_role("heading", name="Keys", exact=True)).to_be_focused()


def test_the_admin_finds_a_pasted_key_then_edits_and_revokes_it(tabs, stack):
    secret = make_own_key(tabs("/account", "eve"))
    page, addresses = admins_tab(tabs, "keys"), []
    page.on("framenavigated", lambda frame: addresses.append(frame.url))
    search = page.get_by_role("searchbox")
    search.fill("sk-llm-" + "0" * 48)
    expect(search).to_have_value("")
    for pasted, name in ((SETTINGS["keys"][0]["key"], "webui"), (f"Bearer {secret} ", "eve@uni.example/laptop")):
        search.fill(pasted)
        expect(search).to_have_value(name)
        expect(page.locator("#key-list tbody tr")).to_contain_text([name])
    assert not [address for address in addresses if "sk-llm" in address or "form" in address]
    button(page, f"Edit {name}").click()
    page.get_by_role("dialog").get_by_label("Tokens per day").fill("123")
    button(page, "Save").click()
    expect(page.locator("#key-list")).to_contain_text("123")
    button(page, f"Revoke {name}").click()
    button(page, "Revoke key").click()
    expect(page.locator("#key-list")).to_be_focused()


def test_the_admin_rotates_with_a_grace_and_reads_of_it_in_the_audit_trail(tabs, stack):
    old = new_key(stack, MARKUP)
    page = admins_tab(tabs, "keys")
    button(page, f"Rotate {MARKUP}").click()
    page.get_by_label("The old secret works").select_option(label="For an hour")
    button(page, "Rotate key").click()
    new = page.locator("#new-key-secret").inner_text()
    assert stack.chat(key=new).ok
    assert stack.chat(key=old).ok
    button(page, "Done").click()
    expect(page.locator("#key-list")).to_contain_text("old secret works until")
    page.get_by_role("link", name="Audit").click()
    page.get_by_role("searchbox").fill("rotate")
    expect(page.locator("#audit-list tbody tr").first).to_contain_text(f"key.rotatekey:{MARKUP}grace_seconds: 3600")


def test_the_admin_links_a_person_and_bans_one_of_two_namesakes(tabs, stack):
    for user in ("wei1", "wei2"):
        tabs("/account", user, "Wei Wang").close()
    new_key(stack, "wei1@uni.example")
    page = admins_tab(tabs, "people")
    row = page.get_by_role("row").filter(has_text="wei1@")
    button(row, "Link Wei Wang").click()
    button(page, "Link").click()
    expect(row).to_contain_text("Sign-on, key wei1@uni.example")
    button(row, "Ban Wei Wang").click()
    expect(page.get_by_role("dialog")).to_contain_text("Ban Wei Wang (wei1@uni.example)?")
    button(page, "Ban").click()
    button(row, "Unlink Wei Wang").click()
    button(page, "Unlink").click()
    expect(row).not_to_contain_text("key wei1")
    page.goto("/admin#bans")
    expect(button(page, "Lift the ban on Wei Wang (wei1@uni.example)")).to_be_visible()


def test_a_lecturer_is_shown_only_what_they_can_use(tabs, stack):
    page, refused = tabs("/account", "lea"), []
    page.on("response", lambda response: response.status >= 400 and refused.append(response.url))
    page.get_by_role("link", name="Admin").click()
    button(page, "New key").click()
    page.get_by_role("dialog").get_by_label("Name", exact=True).fill("student")
    button(page, "Create key").click()
    assert stack.chat(key=page.locator("#new-key-secret").inner_text()).ok
    button(page, "Done").click()
    expect(page.locator("#key-list tbody tr")).to_contain_text(["student"])
    expect(page.locator("nav a:visible")).to_have_text(["People and keys", "Usage", "Keys", "Groups"])
    wait_until(lambda: admin(stack, "GET", "usage", group="cs101").json()["usage"], "the usage")
    page.get_by_role("link", name="Usage", exact=True).click()
    expect(page.locator("#usage-list tbody tr")).to_contain_text(["student"])
    assert refused == []


def test_the_admin_gives_a_group_its_lecturers(tabs, stack):
    page = admins_tab(tabs, "groups")
    button(page, "New group").click()
    page.get_by_role("dialog").get_by_label("Name", exact=True).fill("cs102")
    page.get_by_label("Its own admins").fill("email:a@uni.example, key:b")
    button(page, "Create group").click()
    expect(page.locator("#group-list")).to_contain_text("run by email:a@uni.example, key:b")
    assert admin(stack, "GET", "groups").json()["groups"][1]["admins"] == ["email:a@uni.example", "key:b"]
