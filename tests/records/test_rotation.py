"""A key gets a new secret, and keeps all else."""

import json
import threading

import pytest

from llm_server.accounts.records.owners import NameHolders, holder_id
from llm_server.accounts.records.store import Store
from llm_server.settings.model import Settings, key_digest
from tests.front.sign_on.people import Person
from tests.front.test_owners import EVERYTHING, reached, store
from tests.records.helpers import ADMIN_KEY, admin, day, new_key, run, run_json, verdict, wait_for_verdict
from tests.support.batches import chat_line, ended, start
from tests.support.waiting import wait_until

SETTINGS = {
    "fronts": 2,
    "admin_key": ADMIN_KEY,
    "trusted_proxies": ["127.0.0.1"],
    "sign_on": {"headers": {"user": "Remote-User"}, "allow": "*"},
    "groups": [{"name": "staff"}],
    "keys": [{"name": "in-file", "key": "secret-in-the-file", "group": "staff", "tokens_per_day": 9000}],
}
OK, REVOKED = (200, None), (401, "revoked_key")


def rotate(stack, name, **body):
    return admin(stack, "POST", f"keys/{name}/rotate", body or None)


def listed(stack, name):
    return [key for key in admin(stack, "GET", "keys").json()["keys"] if key["name"] == name]


def test_a_rotated_key_keeps_its_terms_its_usage_and_what_it_stored(stack):
    terms = {"group": "staff", "tokens_per_day": 5000, "models": ["*"], "expires": day(9), "priority": 3}
    old = new_key(stack, "ann", **terms)
    stored = store(stack.openai(old))
    used = stack.get("/v1/usage", key=old).json()["day"]["tokens"]
    new = run(stack.path, "keys", "rotate", "ann").stdout.strip()
    wait_for_verdict(stack, REVOKED, key=old)
    (key,) = listed(stack, "ann")
    assert key["own_terms"] == terms
    assert key["hint"] == new[-4:]
    assert stack.get("/v1/usage", key=new).json()["day"]["tokens"] >= used > 0
    assert reached(stack, stored, new) == EVERYTHING
    assert reached(stack, stored, rotate(stack, "ann").json()["key"]) == EVERYTHING


def test_the_old_secret_is_the_same_key_until_its_grace_ends(stack):
    old = new_key(stack, "bob")
    new = run(stack.path, "keys", "rotate", "bob", "--grace", 3).stdout.strip()
    admin(stack, "PATCH", "keys/bob", {"tokens_per_day": 77})
    assert [stack.get("/v1/usage", key=key).json()["day"]["limit"] for key in (old, new)] == [77, 77]
    assert listed(stack, "bob")[0]["grace_ends"]
    wait_until(lambda: verdict(stack.chat(key=old)) == REVOKED, "the grace to end")
    wait_for_verdict(stack, OK, key=new)
    assert listed(stack, "bob")[0]["grace_ends"] is None


def test_a_shorter_grace_or_a_revocation_ends_every_earlier_secret(stack):
    first = new_key(stack, "cy")
    second, third = (rotate(stack, "cy", grace=3600).json()["key"] for _ in range(2))
    wait_for_verdict(stack, OK, key=first)
    fourth = rotate(stack, "cy").json()["key"]
    for secret in (first, second, third):
        wait_for_verdict(stack, REVOKED, key=secret)
    rotate(stack, "cy", grace=3600)
    admin(stack, "DELETE", "keys/cy")
    namesake = new_key(stack, "cy")
    wait_for_verdict(stack, REVOKED, key=fourth)
    wait_for_verdict(stack, OK, key=namesake)


def test_open_requests_and_batches_outlast_the_secret_that_began_them(stack, backend, background):
    old, may_answer, usual = new_key(stack, "webui"), threading.Event(), backend.script
    backend.script = lambda call: (call.wait(may_answer), usual(call))
    reply = background(stack.chat, key=old)
    wait_until(lambda: backend.calls, "the request to start")
    batch = start(stack.openai(old), [chat_line(number) for number in range(100)])
    new = rotate(stack, "webui").json()["key"]
    wait_for_verdict(stack, REVOKED, key=old)
    may_answer.set()
    assert verdict(reply.result()) == OK
    assert ended(stack.openai(new), batch).request_counts.completed == 100


def test_a_key_in_the_config_file_is_rotated_by_adopting_it(stack):
    stored = store(stack.openai("secret-in-the-file"))
    assert "--adopt" in run(stack.path, "keys", "rotate", "in-file", succeeds=False).stderr
    rotated = run(stack.path, "keys", "rotate", "in-file", "--adopt", "--grace", 3600)
    assert "Delete its entry" in rotated.stderr
    (key,) = listed(stack, "in-file")
    assert key["own_terms"] == {"group": "staff", "tokens_per_day": 9000}
    stack.save(keys=[])
    wait_until(lambda: "Reloaded" in stack.fronts[0].log, "the reload")
    wait_for_verdict(stack, OK, key="secret-in-the-file")
    assert reached(stack, stored, rotated.stdout.strip()) == EVERYTHING


def test_only_its_owner_rotates_a_signed_in_persons_key(stack):
    ada = Person(stack)
    ada.call("GET", "account/sign-in", headers={"Remote-User": "ada"})
    old = ada.new_key()
    assert verdict(rotate(stack, "ada/laptop")) == (409, "owned_key")
    new = ada.call("POST", "account/api/keys/rotate?label=laptop").json()["key"]
    wait_for_verdict(stack, REVOKED, key=old)
    wait_for_verdict(stack, OK, key=new)
    assert [key["hint"] for key in ada.me().json()["keys"]] == [new[-4:]]


@pytest.mark.parametrize("body", [{"grace": -1}, {"grace": 31 * 86400}, {"grace": "soon"}, {"garce": 1}])
def test_a_bad_grace_rotates_nothing(stack, body):
    key = new_key(stack, name := f"bad {next(iter(body.values()))}")
    assert rotate(stack, name, **body).status_code == 400
    assert verdict(stack.get("/v1/models", key=key)) == OK


def test_no_backup_brings_back_an_old_secret_or_a_revoked_key(stack, site, tmp_path):
    new_key(stack, "dee")
    run(stack.path, "backup", before := tmp_path / "before")
    new = rotate(stack, "dee").json()["key"]
    run(stack.path, "backup", after := tmp_path / "after")

    def dee_after(*steps):
        config = site().config
        for step in steps:
            run(config, *step)
        return next(key for key in run_json(config, "keys", "list")["keys"] if key["name"] == "dee")

    for first, second in ((before, after), (after, before)):
        key = dee_after(("restore", first), ("restore", second))
        assert key["hint"] == new[-4:]
        assert key["status"] == "active"
    assert dee_after(("restore", before), ("keys", "revoke", "dee"), ("restore", after))["status"] == "revoked"


def test_a_glob_shows_its_keys_and_revokes_them_only_when_told_to(stack):
    admin(stack, "POST", "keys", {"names": ["lab-1", "lab-2", "other-1"]})
    for answer in ("n\n", ""):
        refused = run(stack.path, "keys", "revoke", "lab-*", stdin=answer, succeeds=False)
        assert "lab-1\nlab-2\n" in refused.stderr
        assert "--yes" in refused.stderr
    assert listed(stack, "lab-1")[0]["status"] == "active"
    run(stack.path, "keys", "revoke", "lab-*", stdin="y\n")
    assert listed(stack, "lab-2")[0]["status"] == "revoked"
    assert json.loads(run(stack.path, "keys", "revoke", "oth*", "--json").stdout)["keys"][0]["status"] == "revoked"


def test_a_key_adopted_before_the_first_start_keeps_what_it_stored_under_0_2_0(site, redis):
    config = site(redis_url=redis.url, records_url=redis.url, keys=[{"name": "old", "key": "old-secret"}]).config
    run(config, "keys", "rotate", "old", "--adopt")
    holders = NameHolders(Store(redis.url, 5), Settings)
    assert holders.since("key:old", holder_id(key_digest("old-secret"), None)) == 0
