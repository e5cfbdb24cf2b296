"""Records that are away, lost or too new never open the proxy."""

import signal

import pytest

from llm_server.accounts.records import ledger
from llm_server.accounts.records import redis_keys as names
from llm_server.accounts.records.store import Store
from tests.records.helpers import ADMIN_KEY, admin, day, new_key, run, run_json, verdict, wait_for_verdict
from tests.support.processes import RedisServer
from tests.support.waiting import wait_until

OK, NEEDS_KEY, UNAVAILABLE = (200, None), (401, "invalid_api_key"), (503, "records_unavailable")


@pytest.fixture
def records(tmp_path):
    server = RedisServer(tmp_path)
    yield server
    server.kill()


def restart(front, stack):
    front.kill()
    front.start()
    wait_until(lambda: stack.get("/health").ok, "the front to start", 60)


def requests_of(stack, name):
    return sum(row["requests"] for row in run_json(stack.path, "usage", "--key", name)["usage"])


def test_a_front_that_has_never_read_the_records_lets_in_only_whom_the_yaml_does(rig, records):
    records.kill()
    stack = rig.stack(rig.backend(), records_url=records.url, ready=False)
    wait_until(lambda: stack.get("/health").ok, "the front to start", 60)
    assert [verdict(stack.chat(key=key)) for key in (None, "sk-llm-anything")] == [UNAVAILABLE] * 2
    assert str(records.port) not in stack.chat().text
    assert "is unavailable" in run(stack.path, "keys", "add", "ann", succeeds=False).stderr

    stack.save(keys=[{"name": "in-yaml", "key": "yaml-secret"}])
    wait_until(lambda: stack.chat(key="yaml-secret").ok, "the YAML's key to work")
    assert verdict(stack.chat(key="other")) == UNAVAILABLE
    stack.save(auth_required=False)
    wait_until(lambda: stack.chat().ok, "the proxy to open")

    records.start()
    wait_until(lambda: requests_of(stack, "in-yaml") == 1, "the held usage to arrive")
    assert stack.logs.count(f"records' Redis at {records.url} is unavailable") == 1


def test_losing_the_records_never_opens_the_proxy(rig, records):
    stack = rig.stack(rig.backend(), records_url=records.url, admin_key=ADMIN_KEY)
    assert stack.chat().ok
    revoked = new_key(stack, "only")
    assert admin(stack, "DELETE", "keys/only").ok
    assert verdict(stack.chat()) == NEEDS_KEY
    key = new_key(stack, "ann", tokens_per_day=20)
    admin(stack, "POST", "bans", {"client": "10.0.0.0/8"})

    def verdicts():
        return [verdict(stack.get("/v1/models", key=offered)) for offered in (key, revoked, None)]

    records.kill()
    assert verdicts() == [OK, (401, "revoked_key"), NEEDS_KEY]
    assert [stack.chat(key=key).status_code for _ in range(3)] == [200, 200, 429]
    assert verdict(admin(stack, "POST", "keys", {"name": "bob"})) == UNAVAILABLE

    records.start()  # empty
    wait_until(lambda: "put them back" in stack.logs, "the front to repair the records")
    assert verdicts() == [OK, (401, "revoked_key"), NEEDS_KEY]
    wait_until(lambda: requests_of(stack, "ann") == 2, "the held usage to arrive")
    assert [entry["status"] for entry in run_json(stack.path, "keys", "list")["keys"]] == ["over_quota", "revoked"]
    assert len(admin(stack, "GET", "bans").json()["bans"]) == 1

    records.client.save()
    admin(stack, "DELETE", "keys/ann")
    records.kill()
    records.start()  # from before the revocation
    wait_until(lambda: stack.logs.count("put them back") == 2, "the front to repair the records")
    assert run_json(stack.path, "keys", "list")["keys"][0]["status"] == "revoked"

    stack.fronts[0].kill()
    records.client.flushall()
    restart(stack.fronts[0], stack)
    assert verdicts() == [NEEDS_KEY] * 3
    wait_until(lambda: "There are no keys, and clients need one" in stack.logs, "a warning")


def test_a_frozen_redis_holds_up_no_request_and_usage_counts_once(rig, records):
    stack = rig.stack(rig.backend(), records_url=records.url, admin_key=ADMIN_KEY)
    key = new_key(stack, "ann")
    assert stack.chat(key=key).ok
    wait_until(lambda: requests_of(stack, "ann") == 1, "the usage to arrive")
    records.signal_group(signal.SIGSTOP)
    assert all(stack.chat(key=key).ok for _ in range(4))
    wait_until(lambda: "Timeout" in stack.logs, "the front to give up on Redis")
    records.signal_group(signal.SIGCONT)
    assert stack.chat(key=key).ok
    assert stack.fronts[0].terminate() == 0
    assert requests_of(stack, "ann") == 6


def test_a_batch_that_is_sent_again_counts_once(records):
    store, row = Store(records.url, 5), (day(), ledger.Source("ann", "m"))
    batch = ledger.UsageBatch({row: ledger.Counts(1, 2**40, 3)}, {(day(), "key:ann"): ledger.Spending(5)})
    for writer, number in [("a", 1), ("a", 1), ("b", 1), ("a", 2), ("a", 1)]:
        ledger.add_batch(store, writer, number, batch)
    assert dict(ledger.read_usage(store)) == {row: ledger.Counts(3, 3 * 2**40, 9)}
    assert ledger.read_spent(store, [day()], ["key:ann"]) == {(day(), "key:ann"): (15, 0)}


def test_yesterdays_addresses_leave_the_disk(rig, tmp_path):
    redis = RedisServer(tmp_path, "--appendonly", "yes", "--appendfsync", "always", "--rdbcompression", "no")

    def is_on_disk():
        return any(b"198.51.100.7" in path.read_bytes() for path in tmp_path.glob("redis-*/appendonlydir/*"))

    redis.client.hset(names.SPENT + day(-1), "ip:198.51.100.7", 5)
    redis.client.hset(names.META, names.ADDRESSES_FIELD + day(-1), 1)
    was_on_disk = is_on_disk()
    rig.stack(redis=redis, daemons=0)
    assert was_on_disk
    wait_until(lambda: not is_on_disk(), "the file to be rewritten")


def test_records_of_a_newer_format_are_refused_untouched(rig, records, tmp_path):
    records.client.hset(names.META, "format", 4)
    records.client.set(names.KEYS, "no longer a hash")
    changes = records.client.info("persistence")["rdb_changes_since_last_save"]
    stack = rig.stack(rig.backend(), records_url=records.url, keys=[{"name": "a", "key": "yaml-secret"}], ready=False)
    wait_until(lambda: stack.chat(key="yaml-secret").ok, "the YAML's key to work", 60)
    wait_for_verdict(stack, UNAVAILABLE, key="sk-llm-anything")
    (tmp_path / "empty").write_text('{"kind": "llm-server-backup", "format": 1, "keys": [], "bans": [], "usage": []}')
    for words in (["keys", "add", "b"], ["keys", "list"], ["usage"], ["backup", "-"], ["restore", tmp_path / "empty"]):
        assert "Upgrade llm-server" in run(stack.path, *words, succeeds=False).stderr
    stack.fronts[0].terminate()
    assert "newer format" in stack.logs
    assert records.client.info("persistence")["rdb_changes_since_last_save"] == changes


def test_warnings_name_each_risk(rig, tmp_path):
    evicting = ("--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lru")
    redis = RedisServer(tmp_path, "--save", "3600 1", *evicting)
    stack = rig.stack(redis=redis, daemons=0)
    risks = ("since its last snapshot", "may evict records", "write prompts", "may evict waiting")
    wait_until(lambda: all(risk in stack.logs for risk in risks), "every warning")
    assert "left behind" not in stack.logs
    assert "since its last snapshot" in run(stack.path, "keys", "add", "ann").stderr
