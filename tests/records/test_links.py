"""A key, a sign-in and a front end's user as one person, and how a request names its person."""

import base64
import itertools
import json
import threading

import pytest

from llm_server.accounts.caller import user_digest
from llm_server.accounts.roster import claim_in_body
from tests.front.sign_on.people import Person
from tests.front.test_owners import EVERYTHING, reached, store
from tests.records.helpers import ADMIN_KEY, admin, day, new_key, run, run_json, verdict
from tests.records.test_group_admins import FORBIDDEN, NOT_FOUND, calling_with
from tests.support.batches import chat_line, ended, start
from tests.support.waiting import wait_until

BACKEND = {"models": ("m", "big")}
SETTINGS = {
    "admin_key": ADMIN_KEY,
    "default_model": "m",
    "trusted_proxies": ["127.0.0.1"],
    "sign_on": {"headers": {"user": "Remote-User", "email": "Remote-Email", "name": "Remote-Name"}, "allow": "*"},
    "keys": [{"name": "webui", "key": "site-key", "per_user": True, "each_user": {"tokens_per_day": 1000}}],
}
OK, SPENT, BANNED = (200, None), (429, "insufficient_quota"), (403, "banned")
_numbers = itertools.count()


class Somebody:
    """One address as three clients."""

    def __init__(self, stack, name="Ada", **terms):
        self.stack, self.user = stack, f"u{next(_numbers)}"
        self.email = f"{self.user}@uni.example"
        self.browser = Person(stack)
        signing = {"Remote-User": self.user, "Remote-Email": self.email, "Remote-Name": name}
        self.browser.call("GET", "account/sign-in", headers=signing)
        self.key, self.own_key = new_key(stack, self.email, **terms), self.browser.new_key()
        claim = {"X-OpenWebUI-User-Id": self.user, "X-OpenWebUI-User-Email": self.email.upper()}
        self.ways = [{"key": self.key}, {"key": self.own_key}, {"key": "site-key", "headers": claim}]
        assert stack.chat(**self.ways[2], max_tokens=3).ok
        wait_until(lambda: len(self.rows()) == 2, "the front end's user to be known")

    def rows(self):
        users = admin(self.stack, "GET", "users").json()["users"]
        return [user for user in users if user["email"].lower() == self.email]

    def link(self):
        return run_json(self.stack.path, "users", "link", self.email)["users"][0]

    def verdicts(self, **fields):
        return [verdict(self.stack.chat(**way, max_tokens=3, **fields)) for way in self.ways]


def test_one_quota_and_one_group_cover_all_three_until_they_are_unlinked(stack):
    admin(stack, "POST", "groups", {"name": "cs101", "models": ["m"], "each_user": {"tokens_per_day": 30}})
    ada = Somebody(stack, group="cs101")
    person = ada.link()
    assert len(person["linked"]) == 3
    assert [row["id"] for row in ada.rows()] == [person["id"]]
    assert {code for _, code in ada.verdicts(model="big")} == {"model_not_allowed"}
    assert ada.verdicts() == [OK] * 3  # ten tokens each
    assert ada.verdicts() == [SPENT] * 3
    (row,) = admin(stack, "GET", "usage", by="user,group", group="cs101").json()["usage"]
    assert row["user_id"] == person["id"]
    assert row["requests"] == 3
    assert ada.browser.me().json()["group"] == "cs101"

    run(stack.path, "users", "unlink", person["linked"][2])
    assert ada.verdicts() == [SPENT, SPENT, OK]
    assert admin(stack, "DELETE", "links", client=person["linked"][0]).ok
    assert ada.verdicts()[:2] == [OK, OK]


def test_a_link_lifts_no_quota_that_only_one_of_them_had(stack):
    assert Somebody(stack).link()["tokens_per_day"] == 1000


def test_a_group_that_has_ended_ends_for_the_front_ends_user_too(stack):
    admin(stack, "POST", "groups", {"name": "past", "expires": day(-1)})
    ada = Somebody(stack, group="past")
    ada.link()
    assert [code for _, code in ada.verdicts()] == ["expired_key", "expired_key", "expired_group"]


def test_a_batch_waits_while_its_persons_group_has_ended(stack, backend):
    run(stack.path, "groups", "add", "autumn")
    ada, go_on = Somebody(stack, group="autumn"), threading.Event()
    ada.link()
    client = stack.openai("site-key").with_options(default_headers=ada.ways[2]["headers"])
    backend.script = lambda call: (call.wait(go_on), call.count())
    batch = start(client, [chat_line(number, max_tokens=1) for number in range(12)])
    wait_until(lambda: backend.open_calls)
    admin(stack, "PATCH", "groups/autumn", {"expires": day(-1)})
    go_on.set()

    def as_the_admin_sees_it():
        (seen,) = (each for each in admin(stack, "GET", "batches").json()["batches"] if each["id"] == batch.id)
        return seen if seen.get("hold_reason") or seen["request_counts"]["failed"] else None

    assert "ended on" in wait_until(as_the_admin_sees_it).get("hold_reason", "")
    admin(stack, "PATCH", "groups/autumn", {"expires": None})
    assert ended(client, batch).request_counts.completed == 12


def test_a_ban_holds_for_the_user_whom_a_token_count_names_in_its_body(stack):
    def count(user):
        return verdict(stack.post("/v1/responses/input_tokens", {"input": "hi", "user": user}, key="site-key"))

    admin(stack, "POST", "bans", {"client": f"user:webui/{user_digest('counter')}"})
    assert (count("counter"), count("another")) == (BANNED, OK)


def test_a_group_that_keeps_prompts_from_hosted_backends_does_so_whatever_is_linked(rig, backend):
    hosted = {"backend_url": backend.url, "hosted": True, "models": ["m"], "concurrent_gens": 2}
    stack = rig.stack(hosted, groups=[{"name": "clinic", "overflow": False}], timeouts={"outage": 0}, **SETTINGS)
    ada = Somebody(stack, group="clinic")
    ada.link()
    backend.forget()
    assert OK not in ada.verdicts()
    assert backend.calls == []
    run(stack.path, "groups", "add", "open")
    bob, first = Somebody(stack, group="clinic"), new_key(stack, "first", group="open")
    run(stack.path, "users", "link", "key:first", bob.email)
    assert stack.chat(key=first).ok
    backend.forget()
    assert not stack.chat(key=bob.key).ok
    assert backend.calls == []


def test_a_ban_on_any_of_them_holds_for_all(stack):
    ada = Somebody(stack)
    for client in ada.link()["linked"]:
        admin(stack, "POST", "bans", {"client": client})
        assert ada.verdicts() == [BANNED] * 3
        assert verdict(ada.browser.me()) == BANNED
        assert stack.chat(key="site-key", user="somebody else").ok
        admin(stack, "DELETE", "bans", client=client)
    assert ada.verdicts() == [OK] * 3


def test_a_link_opens_nothing_that_is_stored_and_loses_nothing(stack):
    ada = Somebody(stack)
    before = store(stack.openai(ada.key))
    ada.link()
    after = store(stack.openai(ada.own_key))
    assert reached(stack, before, ada.key) == EVERYTHING
    assert reached(stack, before, ada.own_key) == set()
    for claim in (ada.user, ada.email, ada.rows()[0]["id"]):
        assert reached(stack, before, "site-key", claim) == set()
        assert reached(stack, after, "site-key", claim) == set()


def test_a_link_gives_a_group_and_its_admin_no_hold_on_a_persons_other_keys(stack, backend):
    admin(stack, "POST", "groups", {"name": "seminar", "admins": ["key:lea"], "share_cache": True})
    admin(stack, "POST", "groups", {"name": "rich", "admins": ["key:max"]})
    lea, max_ = (calling_with(stack, new_key(stack, name)) for name in ("lea", "max"))
    ada, private = Somebody(stack, group="seminar"), new_key(stack, "private")
    new_key(stack, "grant", group="rich")
    run(stack.path, "users", "link", ada.email, "key:private", "key:grant")
    assert [key["name"] for key in lea("GET", "keys").json()["keys"]] == [ada.email]
    for name in ("private", "grant"):
        assert verdict(lea("POST", f"keys/{name}/rotate")) == verdict(lea("DELETE", f"keys/{name}")) == NOT_FOUND
    assert verdict(max_("POST", "keys/grant/rotate")) == FORBIDDEN  # it now spends the seminar's budget
    assert all(
        stack.chat(key=key).ok for key in (new_key(stack, "peer", group="seminar"), ada.key, private, ada.own_key)
    )
    peers, *salts = (call.body["cache_salt"] for call in backend.calls[-4:])
    assert [salt == peers for salt in salts] == [True, False, False]
    for group, name in (("rich", "grant"), ("seminar", ada.email)):
        listed = run_json(stack.path, "keys", "list", "--in-group", group)["keys"]
        revoked = run_json(stack.path, "keys", "revoke", "--in-group", group)["keys"]
        assert {key["name"] for key in listed} - {"peer"} == {key["name"] for key in revoked} - {"peer"} == {name}
        run(stack.path, "groups", "remove", group)
    wait_until(lambda: stack.chat(key=private).ok and stack.chat(key=ada.own_key).ok, "her own keys to go on")


def test_a_front_end_cannot_join_a_person_by_giving_their_email(stack):
    ada = Somebody(stack, tokens_per_day=1)
    ada.link()
    assert ada.verdicts() == [OK, SPENT, SPENT]
    assert stack.chat(key="site-key", headers={"X-OpenWebUI-User-Id": "eve", "X-OpenWebUI-User-Email": ada.email}).ok


def test_everyone_is_linked_by_email_at_once_and_a_backup_keeps_it(stack, site, tmp_path):
    people = [Somebody(stack), Somebody(stack)]
    run(stack.path, "users", "link", "--by-email")
    assert [len(person.rows()) for person in people] == [1, 1]
    assert run_json(stack.path, "users", "link", "--by-email")["users"] == []
    run(stack.path, "backup", tmp_path / "backup")
    run(config := site().config, "restore", tmp_path / "backup")
    assert people[0].rows()[0]["linked"] in [user["linked"] for user in run_json(config, "users")["users"]]


@pytest.mark.parametrize(
    ("clients", "code"),
    [
        (["key:webui", "user:webui/" + "0" * 16], "not_one_person"),
        (["user:webui/others", "user:webui/" + "0" * 16], "invalid_value"),
        (["key:nobody", "user:webui/" + "0" * 16], "not_found"),
        (["nobody@uni.example"], "not_found"),
        (["user:webui/" + "0" * 16], "invalid_value"),
        (["group:cs101", "ip:10.0.0.1"], "invalid_value"),
        ([1, 2], "invalid_value"),
    ],
)
def test_what_is_not_a_person_cannot_be_linked(stack, clients, code):
    assert verdict(admin(stack, "POST", "links", {"clients": clients}))[1] == code


def test_bans_tell_two_people_of_one_name_apart_and_a_banned_person_can_sign_out(stack):
    twins = [Somebody(stack, "Wei Wang"), Somebody(stack, "Wei Wang")]
    for twin in twins:
        admin(stack, "POST", "bans", {"client": twin.browser.me().json()["id"]})
    bans = [ban for ban in admin(stack, "GET", "bans").json()["bans"] if ban["name"] == "Wei Wang"]
    assert {ban["email"] for ban in bans} == {twin.email for twin in twins}
    assert admin(stack, "GET", "audit", search=twins[1].email).json()["entries"][0]["action"] == "ban.add"
    cookie = twins[0].browser.cookies.get_dict()
    assert twins[0].browser.call("POST", "account/api/sign-out").ok
    assert verdict(twins[0].browser.me(cookies=cookie)) == (401, "not_signed_in")


def claude_code(device, session, account=""):
    """As version 2.1 writes it."""
    parts = {"device_id": device, "account_uuid": account, "session_id": session, "cc_entrypoint": "cli"}
    return json.dumps(parts, separators=(",", ":"))


def open_webuis_token(**claims):
    return f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.signature"


@pytest.mark.parametrize(
    ("body", "user"),
    [
        ({"user": "ada", "safety_identifier": "other"}, "ada"),
        ({"safety_identifier": "ada"}, "ada"),
        ({"prompt_cache_key": "a-session", "metadata": {"user_id": "a tag"}, "user": None}, ""),
        ({"user": claude_code("d1", "s1")}, "claude-code:d1"),
        ({"user": claude_code("d1", "s1", "a-1")}, "claude-code:a-1"),
        ({"user": "user_d1_account__session_0b7d-11"}, "claude-code:d1"),
        ({"user": "user_d1_account_a-1_session_0b7d-11"}, "claude-code:a-1"),
        ({"user": "the session's chair"}, "the session's chair"),
        ({"user": "[" * 1900 + "session"}, "[" * 1900 + "session"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_whom_a_body_names(body, user):
    assert claim_in_body(body).user == user


@pytest.mark.parametrize("token", ["x", "a.!.c", "a.W10.c", "a.e30.c", "é.é.é"])
def test_a_token_that_names_nobody_is_no_error(stack, token):
    assert stack.get("/v1/usage", key="site-key", headers={"X-OpenWebUI-User-Jwt": token}).json().get("user") is None


def test_each_clients_way_of_naming_a_person_reaches_one_quota(stack):
    key = new_key(stack, "gateway", per_user=True, each_user={"tokens_per_day": 1})

    def message(headers=None, **fields):
        body = {"model": "m", "max_tokens": 3, "messages": [{"role": "user", "content": "hi"}], **fields}
        return stack.post("/v1/messages", body, key=key, headers=headers)

    assert stack.chat(key=key, user="zoe").ok
    refused = [
        stack.chat(key=key, safety_identifier="zoe"),
        stack.post("/v1/responses", {"input": "hi", "safety_identifier": "zoe"}, key=key),
        stack.chat(key=key, headers={"X-OpenWebUI-User-Jwt": open_webuis_token(sub="zoe", name="Zoë")}),
        message(metadata={"user_id": "zoe"}),
        message({"anthropic-user-profile-id": "zoe"}),
    ]
    assert [answer.status_code for answer in refused] == [429] * 5
    sessions = [("laptop", "s1"), ("laptop", "s2"), ("desktop", "s3")]
    assert [message(metadata={"user_id": claude_code(*each)}).status_code for each in sessions] == [200, 429, 200]


def test_a_response_belongs_to_its_safety_identifier(stack):
    made = stack.post("/v1/responses", {"input": "hi", "safety_identifier": "yan"}, key="site-key").json()
    going_on = {"input": "And?", "previous_response_id": made["id"]}
    assert stack.post("/v1/responses", going_on | {"safety_identifier": "yan"}, key="site-key").ok
    assert not stack.post("/v1/responses", going_on | {"safety_identifier": "eve"}, key="site-key").ok
