"""A group's own admin manages its keys and sees its usage, within its terms, and nothing else."""

import json
import re
import subprocess
import sys

import pytest
import requests

from llm_server.accounts.records import keys_and_bans, redis_keys
from tests.front.sign_on.people import Person
from tests.front.test_guards import LIST_ROUTES
from tests.front.test_owners import EVERYTHING, reached, store
from tests.records.helpers import ADMIN_KEY, admin, day, new_key, run, verdict

CLASS = {
    "name": "cs*",  # a glob, if anything took it for one
    "admins": ["email:lea@uni.example", "key:tutor"],
    "models": ["m", "small-*"],
    "expires": day(30),
    "priority": 2,
    "limits": {"requests_per_minute": 60},
    "each_user": {"tokens_per_day": 1000, "budget_per_month": 5},
}
BACKEND = {"models": ("m",)}
SETTINGS = {
    "admin_key": ADMIN_KEY,
    "trusted_proxies": ["127.0.0.1"],
    "sign_on": {"headers": {"user": "Remote-User", "email": "Remote-Email", "groups": "Remote-Groups"}, "allow": "*"},
    "groups": [CLASS, {"name": "cs-other"}],
    "keys": [{"name": "tutor", "key": "tutors-key"}, {"name": "in-file", "key": "other-key", "group": "cs-other"}],
}
THEIRS = {
    *("GET /me", "GET /groups", "GET /usage", "GET /keys", "POST /keys", "PATCH /keys", "DELETE /keys"),
    *("PATCH /keys/<path:name>", "DELETE /keys/<path:name>", "POST /keys/<path:name>/rotate", "POST /keys/lookup"),
}
FORBIDDEN, NOT_FOUND = (403, "forbidden"), (404, "not_found")


def signed_in(stack, user, groups=""):
    person = Person(stack)
    headers = {"Remote-User": user, "Remote-Email": f"{user}@uni.example", "Remote-Groups": groups}
    person.call("GET", "account/sign-in", headers=headers)
    return person


def calling_with(stack, key):
    def call(method, path, body=None, **query):
        url, headers = f"{stack.url}/admin/api/{path}", {"Authorization": f"Bearer {key}"}
        return requests.request(method, url, json=body, params=query, headers=headers, timeout=30)

    return call


@pytest.fixture
def tutor(stack):
    return calling_with(stack, "tutors-key")


def test_every_other_admin_route_refuses_them(stack, pytestconfig, monkeypatch):
    monkeypatch.setenv("LLM_SERVER_CONFIG", str(stack.path))
    listed = subprocess.run([sys.executable, "-c", LIST_ROUTES], cwd=pytestconfig.rootpath, capture_output=True)
    routes = [route for route in json.loads(listed.stdout) if route[1].startswith(("/admin/api/", "/metrics"))]
    assert len(routes) > 2 * len(THEIRS)
    by_key = {"headers": {"Authorization": "Bearer tutors-key"}}
    for person, options in ((signed_in(stack, "lea"), {}), (Person(stack), by_key)):
        answered = set()
        for method, rule in routes:
            path = re.sub(r"<[^>]*>", "x", re.sub(r"<any\((\w+)[^>]*>", r"\1", rule))
            if person.call(method, path[1:], {}, **options).status_code != 403:
                answered.add(f"{method} {rule.removeprefix('/admin/api')}")
        assert answered == THEIRS


def test_nobody_else_is_a_groups_admin(stack):
    assert signed_in(stack, "eve", groups="key:tutor").call("GET", "admin/api/keys").status_code == 401
    assert calling_with(stack, "other-key")("GET", "keys").status_code == 401
    run(stack.path, "groups", "add", "lab", "--admins", "key:head, key:chat, key:eve@uni.example/laptop")
    head = calling_with(stack, new_key(stack, "head"))
    assert head("GET", "me").json()["groups"] == ["lab"]
    for key in (new_key(stack, "chat", per_user=True), signed_in(stack, "eve").new_key()):
        assert calling_with(stack, key)("GET", "me").status_code == 401
    admin(stack, "POST", "bans", {"client": "key:head"})
    assert verdict(head("GET", "keys")) == (403, "banned")
    admin(stack, "DELETE", "bans", client="key:head")
    admin(stack, "POST", "keys/head/rotate")
    assert verdict(head("GET", "keys")) == (401, "revoked_key")


def test_they_make_change_rotate_and_revoke_their_groups_keys_in_their_own_name(stack):
    lea = signed_in(stack, "lea")
    terms = {"tokens_per_day": 500, "models": ["m", "small-1"], "expires": day(3), "limits": {"max_output_tokens": 9}}
    (made,) = lea.call("POST", "admin/api/keys", {"class_list": "email\ns1@uni.example", **terms}).json()["keys"]
    assert made["group"] == "cs*"
    assert lea.call("PATCH", "admin/api/keys/s1@uni.example", {"tokens_per_day": 1000, "priority": -1}).ok
    assert stack.chat(key=lea.call("POST", "admin/api/keys/s1@uni.example/rotate").json()["key"]).ok
    assert lea.call("DELETE", "admin/api/keys/s1@uni.example").ok
    entries = admin(stack, "GET", "audit", search="s1@").json()["entries"]
    assert [entry["by_name"] for entry in entries] == ["lea@uni.example"] * 4


def test_the_secret_that_they_get_by_rotating_opens_nothing_that_the_key_has_stored(stack, tutor):
    old = new_key(stack, "diarist", group="cs*")
    stored = store(stack.openai(old))
    new = tutor("POST", "keys/diarist/rotate", {"grace": 3600}).json()["key"]
    assert stack.get("/v1/usage", key=new).json()["day"]["tokens"] > 0
    assert reached(stack, stored, new) == set()
    assert reached(stack, stored, old) == EVERYTHING
    later, newest = store(stack.openai(new)), admin(stack, "POST", "keys/diarist/rotate").json()["key"]
    assert (reached(stack, stored, newest), reached(stack, later, newest)) == (set(), EVERYTHING)

    assert verdict(tutor("POST", "keys/diarist/rotate", {"reclaim": True})) == FORBIDDEN
    first = admin(stack, "POST", "keys/diarist/rotate", {"reclaim": True, "grace": 3600}).json()["key"]
    assert (reached(stack, stored, first), reached(stack, later, first)) == (EVERYTHING, set())
    assert reached(stack, stored, newest) == set()
    assert "reclaim" in admin(stack, "GET", "audit", search="diarist", limit=1).text
    second = run(stack.path, "keys", "rotate", "diarist", "--reclaim").stdout.strip()
    assert (reached(stack, stored, second), reached(stack, later, second)) == (set(), EVERYTHING)


def test_a_key_that_they_never_rotated_has_nothing_to_reclaim(stack):
    key = new_key(stack, "untouched", group="cs*")
    assert verdict(admin(stack, "POST", "keys/untouched/rotate", {"reclaim": True})) == (409, "nothing_to_reclaim")
    assert stack.get("/v1/models", key=key).ok


@pytest.mark.parametrize(
    "terms",
    [
        *({"tokens_per_day": 1001}, {"budget_per_month": 5.01}, {"priority": 3}, {"expires": day(31)}),
        *({"models": ["big"]}, {"models": ["*"]}, {"models": ["small-?*"]}, {"group": "cs-other"}),
        *({"limits": {"requests_per_minute": value}} for value in (61, None)),
        *({"limits": {"simultaneous_requests": 33}}, {"each_user": {"tokens_per_day": 10**6}}),
        *({"system": True}, {"per_user": True}, {"overflow": True}, {"weight": 2}),
    ],
    ids=str,
)
def test_no_key_gets_more_than_the_group_gives(tutor, terms):
    tutor("POST", "keys", {"name": "plain"})
    assert verdict(tutor("POST", "keys", {"name": "greedy", **terms})) == FORBIDDEN
    assert verdict(tutor("PATCH", "keys/plain", terms)) == FORBIDDEN


def test_nor_by_a_class_list_by_leaving_the_group_or_by_taking_over_a_better_key(stack, tutor):
    assert verdict(tutor("POST", "keys", {"class_list": "name,priority\ngreedy,50"})) == FORBIDDEN
    tutor("POST", "keys", {"name": "plain"})
    assert verdict(tutor("PATCH", "keys/plain", {"group": None})) == FORBIDDEN
    assert verdict(tutor("PATCH", "keys/plain", {"models": ["m"] * 500})) == FORBIDDEN
    new_key(stack, "monitor", group="cs*", system=True)
    assert verdict(tutor("POST", "keys/monitor/rotate")) == FORBIDDEN
    assert tutor("DELETE", "keys/monitor").ok


def test_they_cannot_take_a_name_that_carries_something_of_others(stack, tutor):
    run(stack.path, "groups", "add", "physics", "--admins", "key:future,key:inside")
    new_key(stack, "inside", group="cs*")
    new_key(stack, "gone", group="physics")
    admin(stack, "DELETE", "keys/gone")
    for name in ("future", "gone"):
        assert verdict(tutor("POST", "keys", {"name": name})) == FORBIDDEN
    assert verdict(tutor("POST", "keys/inside/rotate")) == FORBIDDEN


def test_other_groups_keys_and_usage_do_not_exist_for_them(stack, tutor):
    own, other = new_key(stack, "x-own", group="cs*"), new_key(stack, "x-other", group="cs-other")
    for key in (own, other, new_key(stack, "x-none")):
        assert stack.chat(key=key).ok
    assert {key["group"] for key in tutor("GET", "keys").json()["keys"]} == {"cs*"}
    assert [group["name"] for group in tutor("GET", "groups").json()["groups"]] == ["cs*"]
    assert [tutor("POST", "keys/lookup", {"key": key}).json()["name"] for key in (own, other)] == ["x-own", None]
    for query in ({}, {"group": "*"}, {"group": "cs?*"}, {"key": "x-*"}):
        assert {row["group"] for row in tutor("GET", "usage", by="group", **query).json()["usage"]} == {"cs*"}
    assert tutor("GET", "usage", group="cs-other").json()["usage"] == []
    assert "x-other" not in tutor("GET", "usage", format="csv").text
    for name in ("x-other", "x-none", "in-file"):
        assert verdict(tutor("PATCH", f"keys/{name}", {"group": "cs*"})) == NOT_FOUND
        assert verdict(tutor("POST", f"keys/{name}/rotate", {"adopt": True})) == NOT_FOUND
        assert verdict(tutor("DELETE", f"keys/{name}")) == NOT_FOUND
    assert verdict(tutor("DELETE", "keys", group="cs-other")) == NOT_FOUND
    assert [key["name"] for key in tutor("DELETE", "keys", name="x-*").json()["keys"]] == ["x-own"]


def test_they_cannot_wash_out_the_audit_trail(stack, tutor):
    count = f"{redis_keys.AUDITED}{day()}:key:tutor"
    stack.redis.client.set(count, keys_and_bans.MOST_EDITS_A_DAY - 2)
    assert tutor("POST", "keys", {"names": ["last-1", "last-2"]}).ok
    assert verdict(tutor("POST", "keys", {"name": "one-more"})) == (429, "too_many_changes")
    stack.redis.client.delete(count)
