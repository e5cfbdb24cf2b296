"""The people behind a per_user key, and groups, on two fronts."""

import csv
import io
import threading
from urllib.parse import quote

import pytest

from tests.records.helpers import ADMIN_KEY, admin, day, new_key, run, run_json, verdict, wait_for_verdict
from tests.support.waiting import wait_until

BACKEND = {"models": ("m", "other")}
SETTINGS = {
    "fronts": 2,
    "slots": 1,
    "admin_key": ADMIN_KEY,
    "groups": [{"name": "in-yaml", "models": ["m"], "priority": 3, "limits": {"max_output_tokens": 2}}],
    "keys": [
        {"name": "member", "key": "member-secret", "group": "in-yaml", "limits": {"requests_per_minute": 77}},
        {"name": "stray", "key": "stray-secret", "group": "later"},
    ],
}
OK, OVER_QUOTA, BANNED = (200, None), (429, "insufficient_quota"), (403, "banned")


def person(user_id, name=None):
    """As Open WebUI names one."""
    return {
        "X-OpenWebUI-User-Id": user_id,
        "X-OpenWebUI-User-Name": quote(name or user_id.title(), safe=" "),
        "X-OpenWebUI-User-Email": f"{user_id}@uni.example",
    }


def spend_ten(stack, key, **options):
    return stack.chat(key=key, model="m", max_tokens=3, **options)


def listed(stack, what, name):
    return next(entry for entry in admin(stack, "GET", what).json()[what] if entry["name"] == name)


def usage(stack, **query):
    return admin(stack, "GET", "usage", **query).json()["usage"]


def new_group(stack, name, **terms):
    assert admin(stack, "POST", "groups", {"name": name, **terms}).status_code == 201


def test_each_person_has_usage_under_the_name_that_the_front_end_sends(stack):
    key = new_key(stack, "webui", per_user=True)
    for headers in (person("z1", "Zoë Smith"), person("z2", "Zoë Smith"), person("z2", "Zoë Smith"), None):
        assert spend_ten(stack, key, headers=headers).ok
    assert spend_ten(stack, key, user="from the body").ok
    rows = usage(stack, key="webui", by="user")
    assert sorted((row["user"] or "", row["requests"]) for row in rows) == [
        ("", 1),
        ("Zoë Smith", 1),
        ("Zoë Smith", 2),
        ("from the body", 1),
    ]
    assert [row["requests"] for row in usage(stack, user="z2@uni.example", by="")] == [2]
    assert listed(stack, "keys", "webui")["tokens_today"] == 50
    assert "z1@uni.example" in run(stack.path, "users").stdout


def test_a_person_has_a_place_in_top_clients(stack):
    assert stack.chat(key=new_key(stack, "busy", per_user=True), max_tokens=900, headers=person("top", "Top Dog")).ok
    wait_until(
        lambda: (admin(stack, "GET", "overview").json()["top_clients"] or [{}])[0].get("name") == "Top Dog", "it"
    )
    assert "Top Dog" in run(stack.path, "status").stdout


def test_a_key_without_per_user_names_nobody(stack):
    assert spend_ten(stack, new_key(stack, "plain"), headers=person("ann"), user="ann").ok
    assert [row["user_id"] for row in usage(stack, key="plain", by="user")] == [None]


def test_a_spent_quota_refuses_only_that_person_until_the_keys_own_is_spent(stack):
    words = ["--per-user", "--each-user", "tokens_per_day=10", "--tokens-per-day", "30"]
    key = run(stack.path, "keys", "add", "quotas", *words).stdout.strip()
    assert spend_ten(stack, key, headers=person("ann")).ok
    assert "each_user.tokens_per_day" in spend_ten(stack, key, headers=person("ann")).json()["error"]["message"]
    assert verdict(spend_ten(stack, key, headers=person("ann", "A New Name"))) == OVER_QUOTA
    assert verdict(spend_ten(stack, key, user="ann")) == OVER_QUOTA
    wait_until(lambda: stack.get("/v1/usage", key=key, front=1, headers=person("ann")).json()["day"]["tokens"], "usage")
    assert verdict(spend_ten(stack, key, front=1, headers=person("ann"))) == OVER_QUOTA
    assert listed(stack, "users", "Ann")["status"] == "over_quota"
    assert [verdict(spend_ten(stack, key, headers=person(who))) for who in ("bo", "cy", "di")] == [OK, OK, OVER_QUOTA]
    assert stack.get("/v1/usage", key=key, headers=person("di")).json()["day"]["remaining"] == 0


def test_a_persons_reply_is_clamped_inside_the_keys_limit(stack, backend):
    key = new_key(stack, "clamped", per_user=True, each_user={"limits": {"max_output_tokens": 2}})
    assert stack.chat(key=key, max_tokens=50, user="ann").ok
    assert backend.calls[-1].body["max_tokens"] == 2


def test_a_ban_on_a_person_ends_their_request_and_spares_the_others(stack, backend, background):
    key = new_key(stack, "bans/ui", per_user=True)
    backend.script = lambda call: call.wait()
    victim = background(stack.chat, key=key, headers=person("eve"))
    wait_until(lambda: backend.open_calls, "the request to start")
    (running,) = admin(stack, "GET", "overview").json()["backends"][0]["requests"]
    assert running["name"] == "Eve"
    assert admin(stack, "POST", "bans", {"client": running["user_id"]}, front=1).ok
    assert verdict(victim.result(5)) == (409, "cancelled")
    wait_for_verdict(stack, BANNED, key=key, headers=person("eve"))
    assert verdict(stack.chat(key=key, user="eve")) == BANNED
    wait_for_verdict(stack, OK, key=key, headers=person("fay"))
    assert admin(stack, "DELETE", "bans", client=running["user_id"]).ok
    wait_for_verdict(stack, OK, key=key, headers=person("eve"))


def test_a_key_cannot_invent_more_people_than_max_users_on_any_front(stack):
    key = new_key(stack, "inventor", per_user=True, max_users=2, each_user={"tokens_per_day": 20})
    assert all(spend_ten(stack, key, user=who).ok for who in ("one", "two"))
    wait_until(lambda: stack.get("/v1/usage", key=key, front=1).json()["day"]["tokens"] == 20, "the other front")
    assert [verdict(spend_ten(stack, key, user=f"made-up-{n}", front=1)) for n in range(3)] == [OK, OK, OVER_QUOTA]
    assert spend_ten(stack, key, user="one", front=1).ok
    assert [row["user"] for row in usage(stack, key="inventor", by="user", front=1)] == [
        "(further users)",
        "one",
        "two",
    ]


@pytest.mark.parametrize(
    ("sent", "shown"), [("=1+1", "'=1+1"), ("<b>a</b>\r\nb\x1b", "<b>a</b> b"), ("x" * 999, "x" * 100)]
)
def test_a_persons_name_stays_text(stack, sent, shown):
    name = f"names-{len(sent)}"
    assert spend_ten(stack, new_key(stack, name, per_user=True), headers=person("odd", sent)).ok
    saved = admin(stack, "GET", "usage", key=name, by="user", format="csv").content
    (row,) = csv.DictReader(io.StringIO(saved.decode("utf-8-sig")))
    assert row["user"] == shown


def test_a_key_inherits_what_it_does_not_set(stack, backend):
    reply = stack.chat(key="member-secret", model="m", max_tokens=50)
    assert backend.calls[-1].body["max_tokens"] == 2
    assert reply.headers["x-ratelimit-limit-requests"] == "77"
    assert verdict(stack.chat(key="member-secret", model="other")) == (403, "model_not_allowed")
    assert stack.chat(key=new_key(stack, "own-models", group="in-yaml", models=["other"]), model="other").ok
    entry = listed(stack, "keys", "own-models")
    assert entry["priority"] == 3
    assert entry["own_terms"] == {"group": "in-yaml", "models": ["other"]}


def test_a_group_shares_one_quota_and_can_give_each_member_their_own(stack):
    run(stack.path, "groups", "add", "cs101", "--tokens-per-month", "30", "--each-user", "tokens-per-day=20")
    first, second = (new_key(stack, name, group="cs101") for name in ("s01", "s02"))
    assert [verdict(spend_ten(stack, first)) for _ in range(3)] == [OK, OK, OVER_QUOTA]
    assert stack.get("/v1/usage", key=second).json()["month"]["remaining"] == 10
    assert spend_ten(stack, second).ok
    assert "Your group 'cs101'" in spend_ten(stack, second).json()["error"]["message"]
    assert [(row["group"], row["requests"]) for row in usage(stack, by="group", group="cs1*")] == [("cs101", 3)]
    assert listed(stack, "keys", "s02")["over_quota"] == "group:cs101"
    assert listed(stack, "groups", "cs101")["status"] == "over_quota"
    assert admin(stack, "PATCH", "groups/cs101", {"tokens_per_month": None}).json()["keys"] == 2
    assert spend_ten(stack, second).ok


def test_a_groups_expiry_and_ban_reach_its_keys(stack):
    new_group(stack, "term")
    key = new_key(stack, "in-term", group="term")
    assert admin(stack, "POST", "bans", {"client": "group:term"}).ok
    wait_for_verdict(stack, BANNED, key=key)
    assert listed(stack, "keys", "in-term")["status"] == "banned"
    admin(stack, "DELETE", "bans", client="group:term")
    assert "in the past" in run(stack.path, "groups", "update", "term", "--expires", day(-1)).stderr
    wait_for_verdict(stack, (401, "expired_key"), key=key)


def test_a_key_whose_group_is_missing_is_refused(stack):
    assert verdict(stack.chat(key="stray-secret")) == (403, "no_group")
    assert listed(stack, "keys", "stray")["status"] == "no_group"
    new_group(stack, "later")
    assert stack.chat(key="stray-secret").ok


def test_several_keys_change_at_once_by_name_glob_or_group(stack):
    new_group(stack, "lab")
    run(stack.path, "keys", "add", "lab-1", "lab-2", "lab-*x", "lab-ax")

    def names(*words):
        return [entry["name"] for entry in run_json(stack.path, "keys", *words)["keys"]]

    assert names("update", "lab-1", "lab-2", "--priority", "4") == ["lab-1", "lab-2"]
    assert names("update", "lab-*x", "--priority", "5") == ["lab-*x"]
    assert sorted(names("update", "lab-?", "--group", "lab")) == ["lab-1", "lab-2"]
    changed = admin(stack, "PATCH", "keys", {"weight": 2}, group="lab").json()["keys"]
    assert [entry["weight"] for entry in changed] == [2, 2]
    assert "nobody" in run(stack.path, "keys", "revoke", "lab-1", "nobody", succeeds=False).stderr
    assert "still has keys" in run(stack.path, "groups", "remove", "lab", succeeds=False).stderr
    assert names("revoke", "*-2", "--group", "lab") == ["lab-2"]
    assert names("revoke", "--group", "lab") == ["lab-1"]
    assert len(admin(stack, "DELETE", "keys", name="lab-*").json()["keys"]) == 2
    run(stack.path, "groups", "remove", "lab")
    assert "lab" not in [entry["name"] for entry in run_json(stack.path, "groups", "list")["groups"]]


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "says"),
    [
        ("POST", "keys", {"name": "x", "group": "nope"}, 404, "No group is named"),
        ("POST", "keys", {"name": "x", "each_user": {"tokens": 1}}, 400, "tokens_per_day"),
        ("POST", "keys", {"name": "x", "each_user": {"tokens_per_day": 0}}, 400, "each_user.tokens_per_day"),
        ("POST", "groups", {"name": "in-yaml"}, 409, "already"),
        ("POST", "groups", {"name": "x", "group": "in-yaml"}, 400, "not one of"),
        ("POST", "groups", {}, 400, "name"),
        ("PATCH", "groups/in-yaml", {"priority": 1}, 409, "config file"),
        ("DELETE", "keys", None, 400, "required"),
        ("DELETE", "keys?group=", None, 404, "No group is named"),
        ("DELETE", "keys/*", None, 404, "No key is named"),
        ("POST", "bans", {"client": "user:" + "0" * 32}, 404, "Nobody"),
        ("POST", "bans", {"client": "group:nope"}, 404, "No group is named"),
        ("GET", "usage?sort=size", None, 400, "tokens"),
        ("GET", "usage?limit=-1", None, 400, "limit"),
    ],
)
def test_a_mistake_is_named(stack, method, path, body, status, says):
    response = admin(stack, method, path, body)
    assert response.status_code == status
    assert says in response.json()["error"]["message"]


def test_doubtful_terms_get_a_warning_and_sound_ones_none(stack):
    assert "Warning: No" not in run(stack.path, "keys", "add", "sound", "--models", "oth*").stderr
    assert "matches 'lama'" in run(stack.path, "keys", "add", "typo", "--models", "m,lama").stderr
    assert "not per_user" in run(stack.path, "keys", "add", "alone", "--each-user", "tokens_per_day=5").stderr
    assert "own weight" in run(stack.path, "keys", "add", "heavy", "--group", "in-yaml", "--weight", "2").stderr
    (warning,) = admin(stack, "POST", "keys", {"name": "late", "expires": "31.12.2020"}).json()["warnings"]
    assert "2020-12-31 is in the past" in warning


def test_a_class_list_makes_keys_through_the_api(stack):
    body = {"class_list": "Email;Group;Priority\nk1@uni.example;in-yaml;\nk2@uni.example;;2\n", "priority": 1}
    made = admin(stack, "POST", "keys", body).json()["keys"]
    assert [(entry["group"], entry["priority"]) for entry in made] == [("in-yaml", 1), (None, 2)]
    assert stack.get("/v1/usage", key=made[1]["key"]).json()["key"] == "k2@uni.example"


def test_a_class_has_one_fair_share_beside_one_researcher(stack, backend, background):
    new_group(stack, "class")
    students = [new_key(stack, f"student-{number}", group="class") for number in range(8)]
    researcher, go = new_key(stack, "researcher"), threading.Event()
    backend.script = lambda call: (call.wait(go), call.count())
    stack.save(scheduler={"pause": False})
    wait_until(lambda: "Reloaded" in stack.fronts[0].log, "the reload")
    calls = [background(stack.chat, "student", key=key, model="m") for key in students]
    stack.wait_for_waiting(7)
    calls += [background(stack.chat, "scholar", key=researcher, model="m") for _ in range(4)]
    stack.wait_for_waiting(11)
    go.set()
    assert all(call.result().ok for call in calls)
    assert [call.body["messages"][0]["content"] for call in backend.calls[:9]].count("scholar") == 4


def test_a_persons_rate_refuses_only_them(stack):
    key = new_key(stack, "rates", per_user=True, each_user={"limits": {"requests_per_minute": 2}})
    assert [stack.chat(key=key, headers=person("rash")).status_code for _ in range(3)] == [200, 200, 429]
    assert [stack.chat(key=key, user="hasty").status_code for _ in range(3)] == [200, 200, 429]
    assert stack.chat(key=key, headers=person("calm")).ok
