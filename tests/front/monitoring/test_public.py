"""What `/` and `/api/stats` tell anyone, and what they keep back."""

import re
import threading
import time
from importlib.resources import files

import pytest

from tests.front.monitoring.figures import ADMIN_KEY, once, overview

BACKEND = {"models": ("open", "staff-only", "behind-alias"), "context": 4096}
SETTINGS = {
    "admin_key": ADMIN_KEY,
    "auth_required": False,
    "scheduler": {"pause": False},
    "anonymous_models": ["open", "quick"],
    "aliases": {"quick": "behind-alias"},
    "default_model": "quick",
    "keys": [
        {"name": "named-member", "key": "member-key-0123456789"},
        {"name": "named-monitor", "key": "system-key-0123456789", "system": True},
    ],
}
MEMBER, SYSTEM = (key["key"] for key in SETTINGS["keys"])


def stats(stack, key=None):
    return stack.get("/api/stats", key=key).json()


def names(figures):
    return [model["name"] for model in figures["models"]]


def test_a_reader_sees_only_the_models_that_they_may_use(stack):
    assert names(stats(stack)) == ["quick", "open"]
    assert names(stats(stack, MEMBER)) == ["behind-alias", "open", "staff-only"]
    assert stats(stack)["models"][0]["context_length"] == 4096


def test_a_system_key_s_traffic_is_left_out(stack, background, release):
    replies = [background(stack.chat, key=SYSTEM, model="open", max_tokens=600) for _ in range(4)]
    stack.wait_for_waiting(2)
    replies.append(background(stack.chat, model="open", max_tokens=6))
    stack.wait_for_waiting(3)
    figures = once(lambda: stats(stack), lambda figures: figures["waiting"] and figures["estimated_wait"])
    assert (figures["waiting"], figures["running"]) == (1, 0)

    release.set()
    assert [reply.result().status_code for reply in replies] == [200] * 5
    once(lambda: overview(stack), lambda state: state["tokens_per_second"] >= 2406 / 60 - 0.05)
    figures = once(lambda: stats(stack), lambda figures: figures["tokens_per_second"] and not figures["waiting"])
    assert figures["tokens_per_second"] == 0.1  # 6 tokens in 50 to 60 seconds


def test_the_figures_name_no_client_backend_or_barred_model(stack, backend, background, release):
    background(stack.chat, key=MEMBER, model="staff-only")
    background(stack.chat, key=MEMBER, model="behind-alias")
    once(lambda: stats(stack, MEMBER), lambda figures: figures["running"] == 2)
    background(stack.chat, model="open")
    figures = once(lambda: stats(stack), lambda figures: figures["waiting"] == 1)
    assert figures["running"] == 1
    shown = repr(figures) + stack.get("/").text + stack.get("/admin").text
    secrets = ("127.0.0.1", str(backend.port), "named-", "staff-only", "behind-alias", stack.backends()[0]["id"])
    assert [secret for secret in secrets if secret in shown] == []


def test_a_reader_is_told_whether_their_key_is_one(stack):
    assert [stats(stack, key)["has_key"] for key in (None, "mistyped", MEMBER)] == [False, False, True]


def test_the_estimate_grows_while_long_replies_hold_every_slot(stack, backend, background):
    assert stack.chat(model="open").ok
    gate = threading.Event()
    backend.script = lambda call: (call.wait(gate), call.count())
    replies = [background(stack.chat, model="open") for _ in range(2)]
    try:
        figures = once(lambda: stats(stack), lambda figures: (figures["estimated_wait"] or 0) > 1)
    finally:
        gate.set()
    assert figures["state"] == "busy"
    assert all(reply.result().ok for reply in replies)


def test_a_crowd_of_readers_costs_one_reading_a_second(stack):
    def readings():  # nothing else runs this command on an idle stack
        return stack.redis.client.info("commandstats").get("cmdstat_eval", {"calls": 0})["calls"]

    before, began = readings(), time.monotonic()
    for _ in range(100):
        assert stack.get("/api/stats").status_code == 200
    last_flushes = 2
    assert readings() - before <= time.monotonic() - began + 1 + last_flushes


@pytest.mark.parametrize("route", ["/", "/admin", "/admin/"])
def test_a_page_is_confined_to_its_own_files(stack, route):
    page = stack.get(route)
    assert page.headers["Content-Type"] == "text/html; charset=utf-8"
    policy = page.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
    links = re.findall(r'(?:src|href)="([^"]+)"', page.text)
    assert links and [link for link in links if not stack.get(f"/{link}").ok] == []


def test_no_script_turns_text_into_markup():
    scripts = list(files("llm_server").rglob("*.js"))
    sinks = re.compile(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write")
    assert scripts and [path.name for path in scripts if sinks.search(path.read_text("utf-8"))] == []


def test_where_a_key_is_required_so_is_one_to_see_models(stack):
    stack.save(auth_required=True)
    try:
        figures = once(lambda: stats(stack), lambda figures: figures["auth_required"])
        assert (figures["models"], figures["available"]) == ([], True)
        assert len(stats(stack, MEMBER)["models"]) == 3
        assert stack.get("/api/stats", key="wrong").status_code == 401
        assert stack.get("/").ok
    finally:
        stack.save(auth_required=False)
        once(lambda: stats(stack), lambda figures: not figures["auth_required"])
