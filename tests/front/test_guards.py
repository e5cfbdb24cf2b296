"""Every route needs a caller, but for the few that are meant to be public."""

import json
import re
import subprocess
import sys

import pytest
import requests

KEY, JOINING = "key-of-ann", "pw"
BACKEND = {"models": ("private", "tiny-small")}
SETTINGS = {
    "registration_key": JOINING,
    "trusted_proxies": ["127.0.0.1"],
    "aliases": {"gpt-4o": "private", "claude-*": "private", "*": "private"},
    "keys": [
        {"name": "ann", "key": KEY},
        *({"name": entry, "key": f"key-for-{entry}", "models": [entry]} for entry in ("*small", "tiny-*", "claude-*")),
        *(
            {"name": entry, "key": f"key-for-{entry}", "models": [entry]}
            for entry in ("claude-3*", "claude-x", "gpt-*")
        ),
    ],
}
PUBLIC = {
    "GET /api/version",
    *("GET /", "GET /admin", "GET /admin/", "GET /static/<path:filename>", "GET /health", "GET /ready"),
    *("GET /api/stats", "GET /test_connection", "GET /api/extra/version"),
    *("GET /api/v1/info/version", "GET /api/latest/info/version", "GET /api/v1/model", "GET /api/latest/model"),
    *("GET /account", "GET /account/", "GET /account/static/<path:filename>", "GET /account/api/sign-on"),
    *("GET /account/sign-in", "POST /account/api/sign-out", "GET /account/callback"),
    "GET /api/v1/stream",  # a websocket, whose key may come in its frames
    "GET /join",  # a websocket too, which answers 400 to anything else
}
LIST_ROUTES = """
from gevent import monkey; monkey.patch_all()
import json, llm_server.server.gunicorn_worker, server
rules = server.app.url_map.iter_rules()
print(json.dumps([[method, rule.rule] for rule in rules for method in rule.methods - {"HEAD", "OPTIONS"}]))
"""


def test_without_a_key_only_the_public_routes_answer(stack, backend, pytestconfig, monkeypatch):
    monkeypatch.setenv("LLM_SERVER_CONFIG", str(stack.path))
    listed = subprocess.run([sys.executable, "-c", LIST_ROUTES], cwd=pytestconfig.rootpath, capture_output=True)
    routes = json.loads(listed.stdout)
    assert len(routes) > 60
    answered = set()
    for method, rule in routes:
        path = re.sub(r"<any\((\w+)[^>]*>", r"\1", rule)
        response = requests.request(method, stack.url + re.sub(r"<[^>]*>", "x", path), data="{}", timeout=30)
        if response.status_code != 401:
            answered.add(f"{method} {rule}")
    assert answered == PUBLIC
    assert backend.calls == []


@pytest.mark.parametrize(
    ("entry", "name", "status"),
    [
        ("*small", "claude-small", 403),
        ("*small", "anything-small", 403),
        ("*small", "tiny-small", 200),
        ("tiny-*", "tiny-made-up", 403),
        ("claude-*", "claude-small", 200),
        ("claude-3*", "claude-3-opus", 403),
        ("claude-x", "claude-x", 403),
        ("gpt-*", "gpt-4o", 200),
        ("gpt-*", "gpt-made-up", 403),
    ],
)
def test_a_name_made_up_under_a_glob_alias_reaches_no_forbidden_model(stack, entry, name, status):
    assert stack.chat(model=name, key=f"key-for-{entry}").status_code == status


@pytest.mark.parametrize(
    ("route", "address"),
    [("/register_worker", "10.0.0.1"), ("/receive_heart_beat", "10.0.0.2"), ("/list_models", "10.0.0.3")],
)
def test_guesses_at_the_registration_key_are_slowed(stack, background, route, address):
    def guess(password, sender=address):
        headers = {"X-Forwarded-For": sender}
        return requests.post(stack.url + route, json={}, auth=("worker", password), headers=headers, timeout=30)

    guesses = [background(guess, f"guess-{number}") for number in range(40)]
    statuses = [finished.result().status_code for finished in guesses]
    assert set(statuses) == {401, 429}
    assert statuses.count(429) >= 20
    assert guess(JOINING, sender="10.0.1.1").status_code not in (401, 429)


def test_the_log_warns_of_a_short_key_and_does_not_show_it(stack):
    (warning,) = [line for line in stack.logs.splitlines() if "Short enough to be guessed" in line]
    assert "registration_key" in warning
    assert "the key of 'ann'" in warning
    assert KEY not in warning
