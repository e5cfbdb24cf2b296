"""The commands and the admin API, as an admin uses them."""

import functools
import json
from datetime import UTC, datetime, timedelta

import requests
from click.testing import CliRunner

from llm_server.cli import main
from tests.support.waiting import wait_until

ADMIN_KEY = "the-admin-key-that-is-too-long-to-guess"
PROMPT_TOKENS = 7  # what the scripted backend reports


def day(offset=0):
    return (datetime.now(UTC).date() + timedelta(offset)).isoformat()


def run(config, *words, succeeds=True, stdin=None):
    result = CliRunner().invoke(main, [*map(str, words), "--config", str(config)], stdin, catch_exceptions=False)
    assert (result.exit_code == 0) == succeeds, result.output
    return result


def run_json(config, *words):
    return json.loads(run(config, *words, "--json").stdout)


def admin(stack, method, path, body=None, front=0, **query):
    url, headers = f"{stack.fronts[front].url}/admin/api/{path}", {"Authorization": f"Bearer {ADMIN_KEY}"}
    return requests.request(method, url, json=body, params=query, headers=headers, timeout=30)


def new_key(stack, name, **terms):
    response = admin(stack, "POST", "keys", {"name": name, **terms})
    assert response.status_code == 201, response.text
    return response.json()["keys"][0]["key"]


def verdict(response):
    return response.status_code, None if response.ok else response.json()["error"]["code"]


def wait_for_verdict(stack, expected, **who):
    """On every front, within the 2 s that are promised."""

    def all_agree():
        return all(verdict(stack.get("/v1/models", front=n, **who)) == expected for n in range(len(stack.fronts)))

    wait_until(all_agree, f"every front to answer {expected}", 2)


def in_format_3(file):
    """All that an earlier release's backup holds, with nothing in the fields that have come since."""
    old = {"groups": [], "members": [], "users": []} | json.loads(file.read_bytes())
    new_counts = {"cached_tokens": 0, "estimated_cached_tokens": 0, "engine_ms": 0, "cost": "0"}
    usage = [{"user": None, "group": None, "backend": None} | row | new_counts for row in old["usage"]]
    keys = [
        {"owner": None, "first_sha256": None, "holder_sha256": None, "grace_ends": None} | key for key in old["keys"]
    ]
    return comparable(old | {"format": 3, "keys": keys, "usage": usage})


def comparable(backup):
    """Without its time, its empty lists, their order, or what a restore or a start adds to the audit trail."""
    backup = backup | {
        "created": None,
        "audit": [each for each in backup.get("audit", []) if each["action"] not in ("restore", "config.load")],
    }
    order = functools.partial(json.dumps, sort_keys=True)
    return {name: sorted(each, key=order) if isinstance(each, list) else each for name, each in backup.items() if each}


def coming_from(address):
    return {"X-Forwarded-For": address}
