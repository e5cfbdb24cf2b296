"""Keys, quotas, bans and usage on two fronts that also let in clients without a key."""

import csv
import io
import json
import threading
from unittest.mock import ANY
from urllib.parse import quote

import pytest

from llm_server.accounts.records import redis_keys as names
from llm_server.accounts.records.validation import KEY_TERMS
from llm_server.settings.model import Key
from tests.records.helpers import (
    ADMIN_KEY,
    PROMPT_TOKENS,
    admin,
    coming_from,
    day,
    new_key,
    run,
    run_json,
    verdict,
    wait_for_verdict,
)
from tests.support.clients import events, read_until, send_raw
from tests.support.waiting import wait_until

BACKEND = {"models": ("m", "other")}
SETTINGS = {
    "fronts": 2,
    "admin_key": ADMIN_KEY,
    "auth_required": False,
    "trusted_proxies": ["127.0.0.1"],
    "banned": ["192.0.2.0/24"],
    "limits": {"tokens_per_day_per_ip": 25},
    "keys": [{"name": "in-yaml", "key": "yaml-secret", "tokens_per_month": 10}],
}
OK, OVER_QUOTA, BANNED = (200, None), (429, "insufficient_quota"), (403, "banned")


def everything_in(redis):
    hashes = [name for name in redis.scan_iter(names.PREFIX + "*") if redis.type(name) == b"hash"]
    return {name.decode(): redis.hgetall(name) for name in hashes}


def wait_for_tokens(stack, tokens, front=1, **who):
    wait_until(lambda: stack.get("/v1/usage", front=front, **who).json()["day"]["tokens"] == tokens, "the usage", 5)


def test_a_managed_key_has_every_term_of_a_yaml_key():
    assert set(KEY_TERMS) == set(Key.model_fields) - {"name", "key", "key_sha256"}


def test_a_key_works_at_once_on_every_front_and_is_never_seen_again(stack):
    key = run(stack.path, "keys", "add", "ann").stdout.strip()
    assert [stack.get("/v1/usage", key=key, front=front).json()["key"] for front in (0, 1)] == ["ann", "ann"]
    seen = [repr(everything_in(stack.redis.client)), admin(stack, "GET", "keys").text]
    seen += [
        run(stack.path, *words).output for words in (["keys", "list"], ["keys", "list", "--json"], ["backup", "-"])
    ]
    assert all("ann" in text and key not in text for text in seen)
    assert key not in stack.logs
    assert key not in run(stack.path, "keys", "revoke", key, succeeds=False).output


def test_terms_apply_and_change(stack, backend):
    words = ["--models", "m", "--max-output-tokens", "2", "--requests-per-minute", "none", "--priority", "-5"]
    key = run(stack.path, "keys", "add", "bob", *words).stdout.strip()
    reply = stack.chat(key=key, model="m", max_tokens=50)
    assert backend.calls[-1].body["max_tokens"] == 2
    assert "x-ratelimit-limit-requests" not in reply.headers
    assert verdict(stack.chat(key=key, model="other")) == (403, "model_not_allowed")

    words = ["--models", "default", "--requests-per-minute", "default"]
    (changed,) = run_json(stack.path, "keys", "update", "bob", *words)["keys"]
    assert (changed["priority"], changed["models"], changed["limits"]) == (-5, None, {"max_output_tokens": 2})
    wait_until(lambda: stack.chat(key=key, model="other").ok, "the change to apply", 2)
    assert stack.chat(key=key, model="m").headers["x-ratelimit-limit-requests"] == "3000"


def test_revoked_and_expired_keys_get_401_even_where_none_is_needed(stack):
    revoked, expiring = new_key(stack, "cat"), new_key(stack, "dan", expires=day())
    for key in (revoked, expiring):
        wait_for_verdict(stack, OK, key=key)
    run(stack.path, "keys", "revoke", "cat")
    wait_for_verdict(stack, (401, "revoked_key"), key=revoked)
    assert admin(stack, "PATCH", "keys/dan", {"expires": day(-1)}).json()["status"] == "expired"
    wait_for_verdict(stack, (401, "expired_key"), key=expiring)

    assert verdict(admin(stack, "PATCH", "keys/cat", {"priority": 1})) == (409, "revoked_key")
    wait_for_verdict(stack, OK, key=new_key(stack, "cat"))
    wait_for_verdict(stack, (401, "revoked_key"), key=revoked)
    wait_for_verdict(stack, OK, key="a-placeholder-that-some-client-needs")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_many_keys_from_a_file(stack, tmp_path, encoding):
    wanted = [f"Zoë {encoding}", f"李 {encoding}"]
    (tmp_path / "names").write_text(f"{wanted[0]}\r\n\r\n  {wanted[1]} \r\n", encoding)
    lines = run(stack.path, "keys", "add", "--from", tmp_path / "names").stdout.splitlines()
    assert [line.split("\t")[0] for line in lines] == wanted
    assert stack.get("/v1/usage", key=lines[1].split("\t")[1]).json()["key"] == wanted[1]


def test_keys_made_at_the_same_time_all_last_and_one_name_goes_to_one(stack, background):
    asked = [f"crowd-{number // 2}" for number in range(20)]
    calls = [background(admin, stack, "POST", "keys", {"name": name}, n % 2) for n, name in enumerate(asked)]
    assert sorted(call.result().status_code for call in calls) == [201] * 10 + [409] * 10
    assert set(asked) <= {entry["name"] for entry in admin(stack, "GET", "keys").json()["keys"]}


@pytest.mark.parametrize("name", ["<b>a</b>", "team/a//b/", "100% sure?#", "key:{x}"])
def test_any_name_is_only_a_name(stack, name):
    key = new_key(stack, name)
    assert stack.chat(key=key).ok
    assert admin(stack, "DELETE", f"keys/{quote(name, safe='')}").json()["name"] == name
    assert verdict(stack.chat(key=key)) == (401, "revoked_key")


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "says"),
    [
        ("POST", "keys", {}, 400, "'name' or 'names'"),
        ("POST", "keys", {"names": ["x", "in-yaml"]}, 409, "'in-yaml'"),
        ("POST", "keys", {"names": ["x", "x"]}, 400, "more than once"),
        ("POST", "keys", {"names": ["x", 5]}, 400, "must be a string"),
        ("POST", "keys", {"name": "a\nb"}, 400, "printable"),
        ("POST", "keys", {"name": ".."}, 400, "URL"),
        ("POST", "keys", {"name": "x", "prio": 1}, 400, "priority"),
        ("POST", "keys", {"name": "x", "priority": True}, 400, "integer"),
        ("POST", "keys", {"name": "x", "priority": 101}, 400, "100"),
        ("POST", "keys", {"name": "x", "expires": 0}, 400, "string"),
        ("POST", "keys", {"name": "x", "expires": "01/02/2027"}, 400, "2027-01-31"),
        ("POST", "keys", {"name": "x", "tokens_per_day": 0}, 400, "tokens_per_day"),
        ("POST", "keys", {"name": "x", "limits": {"rpm": 1}}, 400, "requests_per_minute"),
        ("PATCH", "keys/nobody", {"priority": 1}, 404, "No key is named"),
        ("DELETE", "keys/in-yaml", None, 409, "config file"),
        ("POST", "bans", {"client": "example.com"}, 400, "CIDR"),
        ("POST", "bans", {"client": "key:nobody"}, 404, "No key is named"),
        ("DELETE", "bans?client=192.0.2.0/24", None, 409, "config file"),
        ("DELETE", "bans?client=10.9.9.9", None, 404, "no ban"),
        ("GET", "usage?since=yesterday", None, 400, "2027-01-31"),
        ("GET", "usage?by=week", None, 400, "day,key,model"),
        ("GET", "usage?from=2026-01-01", None, 400, "since"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(stack, method, path, body, status, says):
    before = stack.redis.client.hget(names.META, "revision")
    response = admin(stack, method, path, body)
    assert (response.status_code, says in response.json()["error"]["message"]) == (status, True), response.text
    assert stack.redis.client.hget(names.META, "revision") == before


def test_a_daily_quota_holds_across_fronts_and_can_be_raised(stack):
    key = new_key(stack, "eve", tokens_per_day=20, tokens_per_month=1000)
    assert [verdict(stack.chat(key=key, max_tokens=3)) for _ in range(3)] == [OK, OK, OVER_QUOTA]
    wait_for_tokens(stack, 20, key=key)
    refused = stack.chat(key=key, front=1)
    assert verdict(refused) == OVER_QUOTA
    assert 0 < int(refused.headers["Retry-After"]) <= 86400
    own = stack.get("/v1/usage", key=key, front=1).json()
    no_money = {"cost": 0, "budget": None, "budget_remaining": None}
    assert own["day"] == {"tokens": 20, "limit": 20, "remaining": 0, "resets": f"{day(1)}T00:00:00Z", **no_money}
    assert own["month"]["remaining"] == 980
    admin(stack, "PATCH", "keys/eve", {"tokens_per_day": None})
    assert stack.chat(key=key).ok


def test_a_yaml_key_has_its_monthly_quota(stack):
    assert stack.chat(key="yaml-secret", max_tokens=3).ok
    assert "tokens_per_month" in stack.chat(key="yaml-secret").json()["error"]["message"]


def test_a_quota_cannot_be_dodged_by_queueing_ahead(stack, backend, background):
    key, go = new_key(stack, "fay", tokens_per_day=5, limits={"simultaneous_requests": 1}), threading.Event()

    def script(call):
        call.wait(go)
        call.count()

    backend.script = script
    calls = [background(stack.chat, key=key) for _ in range(5)]
    wait_until(lambda: backend.calls, "the first request to run")
    go.set()
    assert sorted(verdict(call.result()) for call in calls) == [OK] + [OVER_QUOTA] * 4


def test_an_address_has_a_daily_quota_and_is_kept_only_for_that_day(stack):
    who = {"headers": coming_from("198.51.100.7")}
    assert [verdict(stack.chat(max_tokens=18, **who)) for _ in range(2)] == [OK, OVER_QUOTA]
    wait_for_tokens(stack, 25, **who)
    assert verdict(stack.chat(front=1, **who)) == OVER_QUOTA
    assert stack.chat(headers=coming_from("198.51.100.8")).ok
    holders = [name for name, fields in everything_in(stack.redis.client).items() if "198.51.100.7" in repr(fields)]
    assert holders == [names.SPENT + day()]
    assert stack.redis.client.hexists(names.META, names.ADDRESSES_FIELD + day())  # by which a front removes it
    assert "198.51.100.7" not in run(stack.path, "backup", "-").stdout


def test_the_yaml_bans_addresses_whatever_their_key(stack):
    wait_for_verdict(stack, BANNED, headers=coming_from("192.0.2.200"), key="yaml-secret")
    wait_for_verdict(stack, BANNED, headers=coming_from("::ffff:192.0.2.1"))
    wait_for_verdict(stack, OK, headers=coming_from("192.0.3.1"))


@pytest.mark.parametrize(
    ("client", "address"),
    [("ip:203.0.113.5", "203.0.113.5"), ("203.0.113.9/28", "203.0.113.14"), ("2001:DB8::/32", "2001:db8:1::1")],
)
def test_a_ban_ends_open_requests_on_every_front_until_it_is_lifted(stack, backend, background, client, address):
    backend.script = lambda call: call.wait()
    victim = background(stack.chat, front=1, headers=coming_from(address))
    wait_until(lambda: backend.open_calls, "the request to start")
    ban = admin(stack, "POST", "bans", {"client": client, "reason": "spam"}).json()
    assert admin(stack, "POST", "bans", {"client": client}).json() == ban
    assert verdict(victim.result(5)) == (409, "cancelled")
    wait_for_verdict(stack, BANNED, headers=coming_from(address))
    wait_for_verdict(stack, OK, headers=coming_from("203.0.113.16"))
    assert [entry["source"] for entry in admin(stack, "GET", "bans", front=1).json()["bans"]] == ["config", "managed"]
    assert admin(stack, "DELETE", "bans", client=client).json() == ban
    wait_for_verdict(stack, OK, headers=coming_from(address))


def test_a_key_can_be_banned_for_a_while_and_revoking_ends_its_requests(stack, backend, background):
    key = new_key(stack, "gus")
    admin(stack, "POST", "bans", {"client": "key:gus"})
    wait_for_verdict(stack, BANNED, key=key)
    admin(stack, "DELETE", "bans", client="key:gus")
    backend.script = lambda call: call.wait()
    victim = background(stack.chat, key=key)
    wait_until(lambda: backend.open_calls, "the request to start")
    run(stack.path, "keys", "revoke", "gus")
    assert "revoked" in victim.result(5).json()["error"]["message"]


def test_usage_equals_the_backends_figures(stack, backend):
    name = '=HYPERLINK("x");@y'
    key = new_key(stack, name)
    assert stack.chat(key=key, model="m", max_tokens=4).ok
    chunks = list(events(stack.chat(key=key, model="m", max_tokens=30, stream=True, front=1)))
    assert not any("usage" in chunk or not chunk["choices"] for chunk in chunks[:-1])
    backend.script = lambda call: call.json({"error": {"message": "no"}}, 400)
    assert stack.chat(key=key, model="m").status_code == 400

    backend.script = lambda call: call.count(before_token=lambda number: number == 5 and call.wait())
    body = {"model": "other", "prompt": "hello there", "max_tokens": 9, "stream": True}
    with send_raw(stack.url, "/v1/completions", body, {"Authorization": f"Bearer {key}"}) as connection:
        read_until(connection, b" 4")

    def rows():
        found = admin(stack, "GET", "usage", key=name).json()["usage"]
        return found if sum(row["requests"] for row in found) == 4 else None

    whole, aborted = wait_until(rows, "all four requests to be counted", 5)
    counts = {"requests": 3, "prompt_tokens": 2 * PROMPT_TOKENS, "generated_tokens": 34, "errors": 1, "estimated": 0}
    counts |= {"cached_tokens": 0, "estimated_cached_tokens": 0, "cost": 0}
    assert whole == {"day": day(), "key": name, "model": "m", "engine_seconds": ANY, **counts}
    assert [aborted[field] for field in ("generated_tokens", "errors", "estimated")] == [5, 0, 1]
    assert aborted["prompt_tokens"] > 0

    assert run_json(stack.path, "usage", "--key", name)["usage"] == [whole, aborted]
    assert run_json(stack.path, "usage", "--until", day(-1))["usage"] == []
    table = run(stack.path, "usage", "--key", name, "--model", "m", "--by", "model").stdout
    assert table.splitlines()[1].split()[:8] == ["m", "3", "14", "34", "1", "0", "0", "0"]
    (row,) = csv.DictReader(io.StringIO(run(stack.path, "usage", "--key", name, "--by", "key", "--csv").stdout[1:]))
    assert (row["key"], row["generated_tokens"]) == ("'=HYPERLINK(\"x\");'@y", "39")
    assert name in [entry["key"] for entry in json.loads(run(stack.path, "backup", "-").stdout)["usage"]]
