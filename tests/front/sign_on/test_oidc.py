"""Signing in through a real OIDC provider, on two fronts, and the page in a real browser."""

import contextlib
import dataclasses
import re
from http.cookies import SimpleCookie
from urllib.parse import parse_qs, urlsplit

import pytest

from llm_server.accounts.identity import GroupsWithheld, identity_in_claims
from llm_server.accounts.records.audit import local_actor
from llm_server.accounts.records.keys_and_bans import Edit, change_keys_and_bans
from llm_server.accounts.records.store import Store
from llm_server.settings.model import SignOn
from tests.front.sign_on.people import OWN_PAGE, Person, Provider
from tests.records.helpers import ADMIN_KEY, admin, day, new_key, run, verdict, wait_for_verdict
from tests.support.browser import DESKTOP, PHONE, button, expect, page_width
from tests.support.waiting import wait_until

SETTINGS = {
    "fronts": 2,
    "admin_key": ADMIN_KEY,
    "cors_origins": ["*"],
    "groups": [{"name": "cs101", "tokens_per_month": 5000, "each_user": {"tokens_per_day": 20}}],
}
OK, SIGNED_OUT, LAPSED = (200, None), (401, "not_signed_in"), (401, "lapsed_key")


@pytest.fixture(scope="module")
def provider(_shared, tmp_path_factory):
    stack, provider = _shared[1], Provider(tmp_path_factory.mktemp("provider"))
    oidc = {"issuer": provider.url, "client_id": "llm", "client_secret": "s3cret", "public_url": stack.url}
    stack.save(
        sign_on={
            "oidc": oidc | {"groups_claim": "realm.roles", "scopes": ["email", "profile"]},
            "allow": ["students", "email:*@staff.example"],
            "admins": ["llm-admins"],
            "groups": {"cs101-*": "cs101"},
            "each_user": {"tokens_per_day": 1000},
            "max_keys": 2,
            "lapse_days": 30,
        }
    )
    wait_until(lambda: all(stack.get("/account", front=front).ok for front in (0, 1)), "sign-on to be on")
    yield provider
    provider.process.kill()


@pytest.fixture
def signed_in(stack, provider):
    def sign_in(subject, *groups, **claims):
        provider.enrol(subject, groups or ["students"], **claims)
        person = Person(stack)
        assert person.sign_in(subject) is None
        return person

    return sign_in


def user_named(stack, name):
    return next(user for user in admin(stack, "GET", "users").json()["users"] if user["name"] == name)


def test_sign_on_closes_the_proxy_before_any_key_exists(stack, provider):
    assert verdict(stack.chat()) == (401, "invalid_api_key")


def test_the_flow_uses_pkce_a_nonce_and_a_cookie_that_scripts_cannot_read(stack, provider):
    begun = Person(stack).call("GET", "account/sign-in", allow_redirects=False)
    query = parse_qs(urlsplit(begun.headers["Location"]).query)
    assert query["code_challenge_method"] == ["S256"]
    assert query["scope"] == ["openid email profile"]
    assert "HttpOnly" in begun.headers["Set-Cookie"]
    assert "SameSite=Lax" in begun.headers["Set-Cookie"]


def test_a_persons_keys_share_one_quota_inside_their_groups(stack, signed_in):
    ada = signed_in("ada", "students", "cs101-autumn")
    first, second = ada.new_key("laptop"), ada.new_key("phone")
    assert verdict(ada.ask_for_key("third")) == (409, "too_many_keys")
    assert [stack.chat(key=key, max_tokens=3).status_code for key in (first, second, first)] == [200, 200, 429]
    assert ada.call("DELETE", "account/api/keys?label=laptop").ok
    assert verdict(stack.chat(key=first)) == (401, "revoked_key")
    assert verdict(stack.chat(key=ada.new_key("fresh"))) == (429, "insufficient_quota")
    me = ada.me().json()
    assert me["group"] == "cs101"
    assert me["day"]["remaining"] == 0
    assert me["month"]["remaining"] == 4980
    assert [row["requests"] for row in me["usage"]] == [2]
    assert sorted(key["label"] for key in me["keys"]) == ["fresh", "phone"]


def test_nobody_sees_or_changes_anothers_keys_even_under_the_same_name(stack, signed_in):
    one, other = (signed_in(subject, name="Twin", email="twin@uni.example") for subject in ("twin-1", "twin-2"))
    key, admins = one.new_key(), new_key(stack, "twin@uni.example/desk")
    assert stack.chat(key=key).ok
    wait_until(lambda: one.me().json()["usage"], "the usage to be stored")
    assert other.me().json()["keys"] == []
    for label in ("laptop", "desk", "twin@uni.example/laptop", "*"):
        assert other.call("DELETE", "account/api/keys", params={"label": label}).status_code == 404
    assert stack.get("/v1/usage", key=other.new_key()).json()["day"]["tokens"] == 0
    assert other.me().json()["usage"] == []
    assert other.me().json()["keys"][0]["tokens_this_month"] == 0
    assert other.call("DELETE", "account/api/keys?label=laptop").ok
    assert all(stack.chat(key=spared).ok for spared in (key, admins))


def test_a_person_cannot_choose_their_terms_and_a_key_is_no_cookie(stack, signed_in):
    bo = signed_in("bo")
    assert bo.call("POST", "account/api/keys", {"label": "x", "priority": 100}).status_code == 400
    assert [bo.ask_for_key(label).status_code for label in ("", "a/b", "x" * 41, "a\nb")] == [400] * 4
    assert verdict(stack.get("/account/api/me", key=bo.new_key())) == SIGNED_OUT
    assert bo.call("GET", "v1/models").status_code == 401
    assert verdict(bo.call("GET", "admin/api/keys")) == (401, "invalid_admin_key")


@pytest.mark.parametrize(
    ("claims", "problem"),
    [
        ({"email": "x@uni.example"}, "not_allowed"),
        ({"email": "x@staff.example", "email_verified": False}, "not_allowed"),
        ({"groups": ["email:x@staff.example"]}, "not_allowed"),
        ({"email": "X@Staff.example"}, None),
    ],
)
def test_the_rules_say_who_may_sign_in(stack, provider, claims, problem):
    provider.enrol("guest", **{"groups": ["alumni"], **claims})
    guest = Person(stack)
    assert guest.sign_in("guest") == problem
    assert guest.me().ok == (problem is None)


def test_keys_lapse_until_their_owner_signs_in_again(stack, provider, signed_in):
    cy = signed_in("cy")
    key, member_id = cy.new_key(), user_named(stack, "Cy")["id"]

    def last_signed_in(days_ago):
        def move(stored):
            member = stored.members[member_id]
            return [Edit("", dataclasses.replace(member, signed_in=day(-days_ago), version=member.version + 1))]

        change_keys_and_bans(Store(stack.redis.url, 5), local_actor(), move)

    last_signed_in(30)
    assert user_named(stack, "Cy")["status"] == "active"
    last_signed_in(31)
    wait_for_verdict(stack, LAPSED, key=key)
    assert user_named(stack, "Cy")["status"] == "lapsed"
    assert cy.sign_in("cy") is None
    wait_for_verdict(stack, OK, key=key)
    provider.enrol("cy", ["alumni"])
    assert cy.sign_in("cy") == "not_allowed"
    wait_for_verdict(stack, LAPSED, key=key)
    assert verdict(cy.me()) == SIGNED_OUT


OVERAGES = {
    "distributed": {"_claim_names": {"realm": "src1"}, "_claim_sources": {"src1": {"endpoint": "http://127.0.0.1/"}}},
    "whole-name": {"_claim_names": {"realm.roles": "src1"}},
}


@pytest.mark.parametrize("subject", OVERAGES)
def test_a_sign_in_whose_groups_are_left_out_is_refused_and_changes_nothing(stack, provider, signed_in, subject):
    email = f"{subject}@staff.example"
    key = signed_in(subject, "cs101-autumn", email=email).new_key()
    provider.enrol(subject, email=email, realm=None, **OVERAGES[subject])
    person = Person(stack)
    problem = person.sign_in(subject)
    assert stack.get("/v1/usage", key=key).json()["day"]["limit"] == 20
    assert problem == "groups_withheld"
    assert verdict(person.me()) == SIGNED_OUT


@pytest.mark.parametrize(
    ("claims", "given", "is_refused"),
    [
        ({"_claim_names": {"groups": "src1"}}, {}, True),
        ({"hasgroups": True}, {}, True),
        ({"hasgroups": "true", "groups": []}, {}, True),
        ({"groups:src1": "elsewhere"}, {}, True),
        ({"hasgroups": True, "groups": ["from-userinfo"]}, {}, False),
        ({"_claim_names": {"address": "src1"}}, {}, False),
        ({"hasgroups": True}, {"allow": "email:*@uni.example"}, False),
    ],
)
def test_each_way_of_leaving_groups_out_is_known(claims, given, is_refused):
    oidc = {"issuer": "https://login.example", "client_id": "llm", "public_url": "https://llm.example"}
    sign_on = SignOn(**{"oidc": oidc, "allow": "students"} | given)
    with pytest.raises(GroupsWithheld) if is_refused else contextlib.nullcontext():
        identity_in_claims({"sub": "ada", **claims}, sign_on.oidc, sign_on)


def test_a_ban_covers_a_persons_keys_and_their_page(stack, signed_in):
    di = signed_in("di")
    key = di.new_key()
    assert admin(stack, "POST", "bans", {"client": user_named(stack, "Di")["id"]}).json()["name"] == "Di"
    assert verdict(stack.chat(key=key)) == (403, "banned")
    assert verdict(di.ask_for_key("another")) == (403, "banned")
    assert di.sign_in("di") == "banned"


def test_a_session_holds_on_every_front_until_its_owner_signs_out(stack, signed_in):
    eve, copy = signed_in("eve"), Person(stack)
    copy.cookies = eve.cookies.copy()
    assert verdict(copy.me(front=1)) == OK
    assert eve.cookies["llm_server_session"] not in stack.logs + run(stack.path, "backup", "-").stdout
    assert eve.call("POST", "account/api/sign-out").ok
    assert verdict(copy.me(front=1)) == SIGNED_OUT


def test_a_cookie_with_another_persons_id_opens_nothing(stack, signed_in):
    (_, _, token), fay = signed_in("gus").cookies["llm_server_session"].partition("."), signed_in("fay")
    cookie = f"llm_server_session={user_named(stack, 'Fay')['id']}.{token}"
    assert fay.me().ok
    assert verdict(stack.get("/account/api/me", headers={"Cookie": cookie})) == SIGNED_OUT


def test_an_answer_counts_only_once_and_only_in_the_browser_that_asked(stack, provider):
    provider.enrol("hal")
    hal, other = Person(stack), Person(stack)
    answer = hal.ask_provider(sub="hal")
    other.ask_provider(sub="hal")
    assert other.come_back(answer) == "stale"
    assert hal.come_back(answer) is None
    assert hal.come_back(answer) == "stale"
    assert other.come_back(other.ask_provider(action="deny")) == "declined"


def test_a_token_with_another_nonce_is_refused(stack, provider):
    provider.enrol("ivy")
    ivy = Person(stack)
    at_provider = ivy.call("GET", "account/sign-in", allow_redirects=False).headers["Location"]
    answer = ivy.post(at_provider.replace("nonce=", "nonce=x"), {"sub": "ivy"}, allow_redirects=False)
    assert ivy.come_back(answer.headers["Location"]) == "provider"
    assert "nonce" in stack.logs


@pytest.mark.parametrize(
    "headers", [{}, OWN_PAGE | {"Origin": "https://other.example"}, OWN_PAGE | {"Sec-Fetch-Site": "same-site"}]
)
def test_another_site_can_change_nothing_with_the_cookie(stack, signed_in, headers):
    root = signed_in("root", "llm-admins")
    changes = [
        ("POST", "account/api/keys", {"label": "x"}),
        ("DELETE", "account/api/keys?label=x", None),
        ("POST", "account/api/sign-out", None),
        ("POST", "admin/api/keys", {"name": "x"}),
        ("POST", "admin/api/backends/x/drain", None),
    ]
    assert [root.call(*change, headers=headers).status_code for change in changes] == [403] * len(changes)
    read = root.me(headers={"Origin": "https://other.example"})
    assert "Access-Control-Allow-Origin" not in read.headers


def test_an_admin_by_claim_uses_the_admin_api_until_the_claim_goes(stack, signed_in):
    jo = signed_in("jo", "llm-admins")
    assert jo.call("POST", "admin/api/keys", {"name": "made-by-jo"}).status_code == 201
    signed_in("jo", "students")
    assert jo.call("GET", "admin/api/keys").status_code == 401
    assert admin(stack, "GET", "keys").ok


@pytest.mark.parametrize(
    ("public_url", "name", "path"),
    [
        ("https://llm.example/llm", "__Secure-llm_server_sign_in", "/llm"),
        ("https://llm.example", "__Host-llm_server_sign_in", "/"),
    ],
)
def test_a_cookie_is_confined_to_public_url(stack, provider, public_url, name, path):
    def cookie():
        return SimpleCookie(Person(stack).call("GET", "account/sign-in", allow_redirects=False).headers["Set-Cookie"])

    usual = stack.settings["sign_on"]
    stack.save(sign_on=usual | {"oidc": usual["oidc"] | {"public_url": public_url}})
    try:
        wait_until(lambda: "llm_server_sign_in" not in cookie(), "the reload")
        assert {found: morsel["path"] for found, morsel in cookie().items()} == {name: path}
    finally:
        stack.save(sign_on=usual)
        wait_until(lambda: "llm_server_sign_in" in cookie(), "the reload")


@pytest.fixture
def page(stack, provider, browser):
    page, problems = browser.new_page(viewport=DESKTOP), []
    # The provider's form links to a style sheet on the internet.
    page.route(lambda url: urlsplit(url).hostname != "127.0.0.1", lambda route: route.abort())
    page.on("pageerror", lambda error: problems.append(error))
    yield page
    assert problems == []


def sign_in_with(page, subject):
    page.get_by_role("link", name="Sign in").click()
    page.get_by_placeholder("sub").fill(subject)
    page.keyboard.press("Enter")


def test_in_a_browser_a_person_signs_in_makes_a_key_uses_it_and_revokes_it(stack, provider, page):
    name, label = "<img src=x onerror=alert(1)> Zoë", "<b>=1+1 & laptop"
    provider.enrol("zoe", name=name)
    page.goto(f"{stack.url}/account")
    sign_in_with(page, "zoe")
    expect(page.get_by_role("heading", name=name)).to_be_visible()
    page.get_by_label("Name a new key").fill(label)
    button(page, "Make key").dblclick()
    expect(page.get_by_role("cell", name=label, exact=True)).to_be_visible()
    key = page.locator("#secret").inner_text()
    page.set_viewport_size(PHONE)
    assert page_width(page) <= PHONE["width"]
    assert stack.chat(key=key, max_tokens=3).ok
    assert admin(stack, "GET", "usage", user="zoe@*").json()["usage"]
    page.reload()
    expect(page.locator("#figures")).to_contain_text("Left today990")
    expect(page.locator("#usage").get_by_role("row").last).to_have_text(re.compile(r"^m1100\d+ ms$"))
    assert key not in page.content()
    button(page, f"Revoke {label}").click()
    button(page, "Revoke key").click()
    expect(page.get_by_text("You have no keys yet.")).to_be_visible()
    assert verdict(stack.chat(key=key)) == (401, "revoked_key")
    button(page, "Sign out").click()
    expect(page.get_by_role("link", name="Sign in")).to_be_visible()

    provider.enrol("outsider", ["alumni"])
    sign_in_with(page, "outsider")
    expect(page.get_by_role("alert")).to_contain_text("may not use this server")
