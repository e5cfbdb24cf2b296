"""The audit trail, and the log that keeps a change to the records cheap."""

import getpass
import json

import pytest

from llm_server.accounts.records import audit, keys_and_bans, redis_keys
from llm_server.accounts.records.bans import Bans
from llm_server.accounts.records.groups import Groups
from llm_server.accounts.records.keyring import Keyring
from llm_server.accounts.records.keys_and_bans import Edit, Member, change_keys_and_bans, read_keys_and_bans
from llm_server.accounts.records.members import add_own_key, note_sign_in
from llm_server.accounts.records.store import Store
from llm_server.settings.model import Settings, key_digest
from tests.front.sign_on.people import Person
from tests.records.helpers import ADMIN_KEY, admin, day, new_key, run, run_json
from tests.support.waiting import wait_until

SETTINGS = {
    "fronts": 2,
    "admin_key": ADMIN_KEY,
    "trusted_proxies": ["127.0.0.1"],
    "sign_on": {"headers": {"user": "Remote-User", "groups": "Remote-Groups"}, "allow": "*", "admins": "it"},
    "keys": [{"name": "in-file", "key": "first-secret"}],
}
BY = audit.Actor("admin_key")


def trail(stack, search="", **query):
    """Oldest first."""
    return admin(stack, "GET", "audit", search=search, **query).json()["entries"][::-1]


def test_every_change_is_there_with_who_made_it_and_no_secret(stack, monkeypatch):
    monkeypatch.delenv("SUDO_USER", raising=False)
    boss = Person(stack)
    boss.call("GET", "account/sign-in", headers={"Remote-User": "boss", "Remote-Groups": "it"})
    me, shell, earlier = boss.me().json()["id"], f"shell:{getpass.getuser()}", len(trail(stack))
    backend = stack.backends()[0]["id"]
    run(stack.path, "groups", "add", "lab")
    secrets = [new_key(stack, "ann", tokens_per_day=5), new_key(stack, "ann2"), boss.new_key()]
    boss.call("PATCH", "admin/api/keys/ann", {"tokens_per_day": 9, "limits": {"queued_requests": None}})
    assert not admin(stack, "PATCH", "keys/ann", {"group": "none such"}).ok
    secrets.append(run(stack.path, "keys", "rotate", "ann", "--grace", 60).stdout.strip())
    person = admin(stack, "POST", "links", {"clients": ["key:ann", "key:ann2"]}).json()["id"]
    run(stack.path, "users", "unlink", "key:ann")
    admin(stack, "POST", "bans", {"client": "10.0.0.0/8", "reason": "noise"})
    admin(stack, "DELETE", "bans", client="10.0.0.0/8", front=1)
    for action in ("drain", "resume"):
        admin(stack, "POST", f"backends/{backend}/{action}")
    for _ in range(2):  # the second changes nothing
        admin(stack, "DELETE", "keys/ann")
    admin(stack, "PATCH", "groups/lab", {"priority": 1})
    admin(stack, "DELETE", "groups/lab")

    entries = trail(stack)[earlier:]
    assert [(entry["by"], entry["action"], entry["target"]) for entry in entries] == [
        (shell, "group.add", "group:lab"),
        ("admin_key", "key.add", "key:ann"),
        ("admin_key", "key.add", "key:ann2"),
        (me, "key.add", "key:boss/laptop"),
        (me, "key.update", "key:ann"),
        (shell, "key.rotate", "key:ann"),
        ("admin_key", "person.link", person),
        (shell, "person.unlink", person),
        ("admin_key", "ban.add", "ip:10.0.0.0/8"),
        ("admin_key", "ban.lift", "ip:10.0.0.0/8"),
        ("admin_key", "backend.drain", f"backend:{backend}"),
        ("admin_key", "backend.resume", f"backend:{backend}"),
        ("admin_key", "key.revoke", "key:ann"),
        ("admin_key", "group.update", "group:lab"),
        ("admin_key", "group.remove", "group:lab"),
    ]
    assert entries[4]["changes"] == {"tokens_per_day": {"old": 5, "new": 9}, "limits.queued_requests": {"new": None}}
    assert entries[4]["from"] == "127.0.0.1"
    for secret in secrets:
        assert secret not in json.dumps(entries)
        assert key_digest(secret) not in json.dumps(entries)
    assert "tokens_per_day: 5 -> 9" in run(stack.path, "audit", "BOSS").stdout


def test_a_reload_is_noted_once_with_what_it_changed(stack):
    changed = [{"name": "in-file", "key": "second-secret", "priority": 2}]
    stack.save(keys=changed, banned=["192.0.2.0/24"], metrics_key="a-metrics-secret")
    wait_until(lambda: all("Reloaded" in front.log for front in stack.fronts), "both fronts to reload")
    for front in range(2):
        admin(stack, "GET", "usage", front=front)  # it answers once that front has saved all that it holds
    load, reload, key, ban = (entry for entry in trail(stack) if entry["by"] == "config")
    assert load["action"] == "config.load"
    assert set(reload["changes"]["settings"]["new"]) == {"keys", "banned", "metrics_key"}
    assert key["changes"] == {"priority": {"new": 2}, "key": {"new": "(not shown)"}}
    assert ban["target"] == "ip:192.0.2.0/24"
    assert "-secret" not in json.dumps(trail(stack))


def test_the_trail_is_searched_a_page_at_a_time_and_a_backup_keeps_it(stack, site, tmp_path):
    admin(stack, "POST", "keys", {"names": [f"Zoë-{number}" for number in range(5)]})
    first = run_json(stack.path, "audit", "ZOË", "--limit", 3)
    rest = run_json(stack.path, "audit", "ZOË", "--before", first["next"])
    assert [entry["target"][-1] for entry in first["entries"] + rest["entries"]] == list("43210")
    assert rest["next"] is None
    assert len(trail(stack, "zoë", since=day(), until=day())) == 5
    assert trail(stack, until=day(-1)) == trail(stack, since=day(1)) == []
    run(stack.path, "backup", tmp_path / "backup")
    config = site().config
    for _ in range(2):
        run(config, "restore", tmp_path / "backup")
    restored = run_json(config, "audit", "zoë")["entries"][::-1]
    assert restored[:5] == trail(stack, "zoë")
    assert [entry["action"] for entry in restored[5:]] == ["restore"] * 5


@pytest.mark.parametrize("query", [{"limit": 0}, {"limit": "x"}, {"before": "-1"}, {"since": "May"}, {"who": "me"}])
def test_a_bad_query_is_refused(stack, query):
    assert admin(stack, "GET", "audit", **query).status_code == 400


def test_the_oldest_entries_make_room(redis, monkeypatch):
    monkeypatch.setattr(audit, "MOST_ENTRIES", 3)
    store = Store(redis.url, 5)
    for number in range(5):
        audit.note(store, BY, "backend.load", str(number))
    assert [entry["target"] for entry in audit.read_all(store)] == ["4", "3", "2"]


def test_a_change_that_another_overtakes_is_tried_again_and_audited_once(redis, tmp_path):
    store, settings, tries = Store(redis.url, 5), Settings(data_dir=tmp_path), []

    def plan(stored):
        tries.append(set(stored.bans))
        if len(tries) == 1:
            Bans(Store(redis.url, 5), settings, BY).add("10.0.0.1", "")
        return keys_and_bans.drain_edits(stored, "gpu", True, "gpu")

    change_keys_and_bans(store, BY, plan)
    assert tries == [set(), {"ip:10.0.0.1"}]
    assert [entry["action"] for entry in audit.read_all(store)] == ["backend.drain", "ban.add"]


def member(number):
    return Member(f"user:{number:032x}", f"Person {number}", "", [], day(), 1)


def test_a_change_moves_no_more_bytes_when_there_are_more_records(redis, tmp_path):
    settings, writer, follower = Settings(data_dir=tmp_path), Store(redis.url, 5), Store(redis.url, 5)
    keyring = Keyring(writer, settings, BY)

    def bytes_of_changes(number):
        read_keys_and_bans(follower)
        before = redis.client.info("stats")["total_net_output_bytes"]
        note_sign_in(writer, member(number))
        add_own_key(writer, settings, BY, member(number), "laptop", 3)
        Groups(writer, settings, BY).add(name := f"n{number}", {})
        keyring.add([(name, {})], {"group": name})
        keyring.rotate(name, 0)
        Bans(writer, settings, BY).add(f"key:{name}", "")
        keyring.revoke([], name)
        assert read_keys_and_bans(follower).by_name[name].revoked
        return redis.client.info("stats")["total_net_output_bytes"] - before

    small = [bytes_of_changes(number) for number in (1, 2)][-1]
    keyring.add([(f"key-{number}", {}) for number in range(1000)], {})
    change_keys_and_bans(writer, BY, lambda _: [Edit("", member(number)) for number in range(10, 1000)])
    redis.client.hset(redis_keys.SPENT + day(), mapping={member(number).id: 1 for number in range(10, 1000)})
    assert bytes_of_changes(3) < 1.1 * small


@pytest.mark.parametrize("mishap", ["falls behind the log", "a table is lost"])
def test_a_copy_that_the_log_cannot_mend_is_read_again(redis, monkeypatch, mishap):
    writer, follower = Store(redis.url, 5), Store(redis.url, 5)
    note_sign_in(writer, member(0))
    read_keys_and_bans(follower)
    if mishap == "a table is lost":
        redis.client.delete(redis_keys.MEMBERS)
    else:
        monkeypatch.setattr(keys_and_bans, "MOST_LOGGED", 2)
    for number in range(1, 4):
        note_sign_in(writer, member(number))
    assert set(read_keys_and_bans(follower).members) == set(map(bytes.decode, redis.client.hkeys(redis_keys.MEMBERS)))
