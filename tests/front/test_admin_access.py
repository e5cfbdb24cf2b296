"""The admin key."""

import stat
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import requests

from llm_server.accounts.records.admin_key import admin_key
from llm_server.settings.model import Settings
from tests.records.helpers import coming_from, verdict
from tests.support.waiting import wait_until

SETTINGS = {"metrics_key": "only-metrics", "trusted_proxies": ["127.0.0.1"], "keys": [{"name": "a", "key": "client"}]}
ROUTES = ["GET keys", "POST keys", "PATCH keys/a", "DELETE keys/a", "GET bans", "POST bans", "DELETE bans", "GET usage"]
REFUSED = (401, "invalid_admin_key")


@pytest.fixture
def made_key(stack):
    return (stack.folder / "data" / "admin_key").read_text().strip()


def ask(stack, key, address):
    return stack.get("/admin/api/bans", key=key, headers=coming_from(address))


def test_the_first_start_makes_a_key_that_only_its_owner_can_read(stack, made_key):
    assert stat.S_IMODE((stack.folder / "data" / "admin_key").stat().st_mode) == 0o600
    assert stack.get("/admin/api/keys", key=made_key).headers["Cache-Control"] == "no-store"
    assert made_key not in stack.logs
    assert verdict(stack.chat(key=made_key)) == (401, "invalid_api_key")


def test_processes_that_start_together_agree_on_the_key(tmp_path):
    with ProcessPoolExecutor(3, get_context("spawn")) as pool:
        folders = [tmp_path / str(number) for number in range(100) for _ in range(3)]
        found = list(pool.map(admin_key, [Settings(data_dir=folder) for folder in folders]))
    assert found == [(folder / "admin_key").read_text().strip() for folder in folders]
    assert len(set(found)) == 100


@pytest.mark.parametrize("route", ROUTES)
def test_loopback_is_not_enough(stack, route):
    method, path = route.split()
    assert verdict(requests.request(method, f"{stack.url}/admin/api/{path}", timeout=30)) == REFUSED


def test_only_the_admin_key_counts_and_only_as_a_bearer_token(stack, made_key):
    assert [verdict(ask(stack, key, "10.0.0.1")) for key in ("client", "only-metrics", "é")] == [REFUSED] * 3
    url = f"{stack.url}/admin/api/keys"
    for way in ({"cookies": {"key": made_key}}, {"params": {"key": made_key}}, {"auth": ("admin", made_key)}):
        assert verdict(requests.get(url, timeout=30, **way)) == REFUSED
    foreign = stack.post("/admin/api/keys", {"name": "x"}, key=made_key, headers={"Origin": "https://other.example"})
    assert verdict(foreign) == (403, "origin_not_allowed")


def test_guessing_is_slowed_and_the_admin_still_gets_in(stack, made_key, background):
    began = time.monotonic()
    guesses = [background(ask, stack, f"guess-{number}", "10.0.0.2") for number in range(40)]
    wait_until(lambda: any(guess.done() and guess.result().status_code == 429 for guess in guesses), "a 429")
    assert ask(stack, made_key, "10.0.0.2").ok
    stack.save(admin_key="short")
    wait_until(lambda: not ask(stack, made_key, "10.0.0.3").ok, "the new admin key")
    assert all(ask(stack, "short", "10.0.0.4").ok for _ in range(20))
    answered = [guess.result().status_code for guess in guesses].count(401)
    assert answered <= 5 + 2 * (time.monotonic() - began)
    assert ask(stack, "short", "10.0.0.2").ok
    stack.save(admin_key=None)
    wait_until(lambda: ask(stack, made_key, "10.0.0.5").ok, "the file's key to count again")
