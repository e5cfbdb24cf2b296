"""What /account says that a person has left, and until when."""

import pytest

from tests.front.sign_on.test_headers import HEADERS, through_proxy
from tests.records.helpers import ADMIN_KEY, admin, day, verdict
from tests.support.browser import expect

GROUPS = {
    "monthly": {"each_user": {"tokens_per_day": 380, "tokens_per_month": 10}},
    "daily": {"each_user": {"tokens_per_day": 380, "budget_per_month": 5, "per_model": {"m": {"tokens_per_day": 50}}}},
    "ending": {"expires": day(3)},
    "ended": {"expires": day(-1)},
}
SETTINGS = {
    "admin_key": ADMIN_KEY,
    "trusted_proxies": ["127.0.0.1"],
    "prices": {"m": {"output": 100_000}},
    "groups": [{"name": name, **terms} for name, terms in GROUPS.items()],
    "sign_on": {"headers": HEADERS, "allow": "*", "groups": {name: name for name in GROUPS}},
}


def test_a_spent_month_leaves_nothing_today(stack):
    person, _ = through_proxy(stack, "mona", Groups="monthly")
    assert stack.chat(key=person.new_key()).ok
    assert person.me().json()["day"]["remaining"] == 0


def test_no_more_is_left_than_the_best_key_allows(stack):
    person, _ = through_proxy(stack, "dana", Groups="daily")
    key = person.new_key()
    assert admin(stack, "PATCH", "keys/dana/laptop", {"tokens_per_day": 10}).ok
    assert stack.chat(key=key).ok
    assert person.me().json()["day"]["remaining"] == 0
    person.new_key("desk")
    me = person.me().json()
    assert me["day"]["remaining"] == 370
    assert {key["label"]: key["day"]["remaining"] for key in me["keys"]} == {"laptop": 0, "desk": 370}


def test_the_last_day_is_the_groups_if_that_comes_first(stack):
    person, _ = through_proxy(stack, "enid", Groups="ending")
    person.new_key()
    me = person.me().json()
    assert me["last_day"] == me["keys"][0]["last_day"] == day(3)


def test_no_key_is_handed_out_that_has_already_expired(stack):
    person, _ = through_proxy(stack, "late", Groups="ended")
    assert verdict(person.ask_for_key()) == (403, "expired_group")
    assert person.me().json()["keys"] == []


@pytest.mark.parametrize(
    ("group", "words"),
    [
        ("monthly", ["Left today0The month's rest"]),
        ("daily", ["Cost this month0.30of 5.00", "Budget left today4.70", "m40 tokens"]),
        ("ending", ["your group's last day"]),
    ],
)
def test_the_page_says_so(stack, browser, group, words):
    person, _ = through_proxy(stack, f"page-{group}", Groups=group)
    assert stack.chat(key=person.new_key()).ok
    with browser.new_context(extra_http_headers={"Remote-User": f"page-{group}", "Remote-Groups": group}) as context:
        (page := context.new_page()).goto(f"{stack.url}/account/sign-in")
        for text in words:
            expect(page.locator("main")).to_contain_text(text)
