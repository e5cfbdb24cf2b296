"""Signing in by a reverse proxy's headers, and what happens when sign-on changes or fails."""

import pytest

from llm_server.settings.document import ConfigError
from llm_server.settings.loading import Source
from tests.front.sign_on.people import OWN_PAGE, Person
from tests.records.helpers import ADMIN_KEY, verdict
from tests.support.nginx import start_nginx
from tests.support.waiting import free_port, wait_until

HEADERS = {"user": "Remote-User", "name": "Remote-Name", "email": "Remote-Email", "groups": "Remote-Groups"}
SIGN_ON = {"headers": HEADERS | {"separator": "|"}, "allow": "*", "admins": ["a, b"]}
SETTINGS = {"admin_key": ADMIN_KEY, "auth_required": True, "trusted_proxies": ["127.0.0.1"], "sign_on": SIGN_ON}
SIGNED_OUT = (401, "not_signed_in")


@pytest.fixture
def reload(stack):
    def save(**changes):
        before = stack.fronts[0].log.count("Reloaded")
        stack.save(**changes)
        wait_until(lambda: stack.fronts[0].log.count("Reloaded") > before, "the reload")

    yield save
    save(sign_on=SIGN_ON, trusted_proxies=["127.0.0.1"])


def through_proxy(stack, user, **others):
    person, headers = Person(stack), {"Remote-User": user} | {f"Remote-{name}": text for name, text in others.items()}
    return person, person.call("GET", "account/sign-in", headers=headers).url.partition("?problem=")[2] or None


def test_the_proxys_headers_name_a_person_and_their_groups(stack):
    zoe, _ = through_proxy(stack, "z1", Name="Zoë".encode(), Email="zoe@uni.example", Groups="x|a, b")
    assert zoe.me().json()["name"] == "Zoë"
    assert zoe.call("GET", "admin/api/overview").ok
    assert stack.get("/v1/usage", key=zoe.new_key()).json()["key"] == "zoe@uni.example/laptop"


def test_many_groups_that_match_one_rule_do_not_crowd_out_another_rules(stack, reload):
    reload(sign_on=SIGN_ON | {"allow": "team-*", "admins": "team-z"})
    busy, _ = through_proxy(stack, "busy", Groups="|".join(f"team-{name}" for name in (*range(150), "z")))
    assert busy.me().json()["admin"]


def test_under_a_sub_path_the_cookie_reaches_no_neighbour(stack, tmp_path):
    site = f"http://127.0.0.1:{(port := free_port())}"
    locations = f"location /llm/ {{ proxy_pass {stack.url}/; }} location / {{ return 200 $http_cookie; }}"
    nginx, root = start_nginx(tmp_path, f"server {{ listen 127.0.0.1:{port}; {locations} }}"), Person(stack)
    try:
        wait_until(lambda: root.get(site, timeout=5).ok, "nginx to start")
        headers = {"Remote-User": "root", "Remote-Groups": "a, b"}
        arrived = root.get(f"{site}/llm/account/sign-in?next=admin", headers=headers, timeout=30)
        assert arrived.url == f"{site}/llm/admin"
        assert root.get(f"{site}/llm/admin/api/keys", timeout=30).ok
        assert root.get(f"{site}/llm/account/api/me", timeout=30).ok
        assert root.get(f"{site}/wiki", timeout=30).text == ""
    finally:
        nginx.kill()


def test_the_headers_count_on_the_sign_in_route_alone(stack):
    through_proxy(stack, "root", Groups="a, b")
    headers = {"Remote-User": "root", "Remote-Groups": "a, b"}
    assert [stack.get(path, headers=headers).status_code for path in ("/admin/api/keys", "/account/api/me")] == [
        401
    ] * 2


def test_a_cookie_ends_when_the_proxy_names_someone_else(stack):
    ann, _ = through_proxy(stack, "ann")
    assert ann.me(headers=OWN_PAGE | {"Remote-User": "ann"}).ok
    assert verdict(ann.me(headers=OWN_PAGE | {"Remote-User": "bob"})) == SIGNED_OUT


def test_a_trailing_slash_signs_nobody_in_since_the_redirect_would_go_astray(stack):
    assert (
        stack.get("/account/sign-in/", headers={"Remote-User": "ann"})
        .json()["error"]["message"]
        .startswith("There is no route '/account/sign-in/'")
    )


def test_headers_from_anyone_but_the_proxy_are_not_believed(stack, reload):
    assert through_proxy(stack, "")[1] == "no_headers"
    reload(trusted_proxies=["192.0.2.1"])
    headers = {"Remote-User": "ann", "X-Forwarded-For": "192.0.2.1"}
    assert Person(stack).call("GET", "account/sign-in", headers=headers).url.endswith("no_headers")


def test_a_session_ends_after_session_hours(stack, reload):
    reload(sign_on=SIGN_ON | {"session_hours": 0.0003})
    begun = Person(stack).call("GET", "account/sign-in", headers={"Remote-User": "brief"}, allow_redirects=False)
    kept = {"Cookie": begun.headers["Set-Cookie"].partition(";")[0]}
    wait_until(lambda: stack.get("/account/api/me", headers=kept).status_code == 401, "the session to end", 10)


def test_changed_rules_hold_at_once_and_without_sign_on_its_keys_stop(stack, reload):
    cy, _ = through_proxy(stack, "cy", Groups="a, b|staff")
    key = cy.new_key()
    reload(sign_on=SIGN_ON | {"admins": [], "allow": ["staff"]})
    assert cy.call("GET", "admin/api/keys").status_code == 401
    assert stack.chat(key=key).ok
    reload(sign_on=None)
    assert verdict(stack.chat(key=key)) == (401, "lapsed_key")
    assert verdict(cy.me()) == SIGNED_OUT
    assert stack.get("/account").status_code == 404


def test_a_provider_that_is_away_is_logged(stack, reload):
    oidc = {"issuer": f"http://127.0.0.1:{free_port()}", "client_id": "llm", "public_url": stack.url}
    reload(sign_on={"oidc": oidc, "allow": "*"})
    assert through_proxy(stack, "ann")[1] == "provider"
    assert "sign_on.oidc failed: ConnectionError" in stack.logs


def test_making_and_revoking_keys_is_bounded(stack):
    di, _ = through_proxy(stack, "di")
    for _ in range(50):
        assert di.ask_for_key().ok
        di.call("DELETE", "account/api/keys?label=laptop")
    assert verdict(di.ask_for_key()) == (429, "too_many_keys")


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("sign_on: {allow: '*'}", "exactly one of oidc and headers"),
        ("sign_on: {allow: '*', headers: {user: Remote-User}}", "trusted_proxies"),
        ("trusted_proxies: 10.0.0.1\nsign_on: {headers: {user: Remote-User}}", "allow"),
        ("sign_on: {allow: '*', oidc: {issuer: login, client_id: a, public_url: 'https://b'}}", "https://"),
        ("groups: [name: a, name: a]", "two groups"),
        ("groups: [{name: a, expires: 31.12.2030}]", "2027-01-31"),
    ],
)
def test_a_mistake_in_the_settings_is_named(text, says):
    with pytest.raises(ConfigError, match=says):
        Source().parse(text.encode())
