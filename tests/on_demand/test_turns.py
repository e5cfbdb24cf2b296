"""Engines that a daemon starts, taking turns on a device."""

import re
import threading

import pytest

from tests.support.clients import content_of, events, send_raw, text_of
from tests.support.on_demand import ADMIN_KEY, Journal, order, shown, wait_for_state
from tests.support.scripted import counting
from tests.support.waiting import wait_until

KEYS = [{"name": "usual", "key": "usual-key"}, {"name": "urgent", "key": "urgent-key", "priority": 5}]
NAMES = ("a", "b", "c")


@pytest.fixture(scope="module")
def _gpu(module_rig, tmp_path_factory):
    journal = Journal(tmp_path_factory.mktemp("journal"))
    entries = [journal.entry(name, "--load", 0.3, "--exit", 0.2, idle_stop=None) for name in NAMES]
    # With no time allowed for an outage, every test shows that loading is none.
    timeouts = {"outage": 0, "keep_alive": 0.2}
    settings = {"keys": KEYS, "auth_required": False, "scheduler": {"swap_wait": 1}, "timeouts": timeouts}
    return module_rig.stack(*entries, admin_key=ADMIN_KEY, **settings), journal


@pytest.fixture
def journal(_gpu):
    return _gpu[1]


@pytest.fixture
def stack(_gpu):
    """Every test begins with all stopped, and ends with no two having run together."""
    stack, journal = _gpu
    for name in NAMES:
        order(stack, name, "unload")
        wait_for_state(stack, name, "stopped")
    journal.path.write_text("")
    yield stack
    stack.wait_idle()
    assert journal.most_at_once() <= 1, journal.events()


@pytest.fixture
def steady(stack, background):
    """`steady(model)` keeps three overlapping requests open until the test ends, or until what it returns is set."""
    ends, clients = [], []

    def client(model, key, end):
        while not end.is_set():
            assert content_of(stack.chat("0.02", model=model, key=key, max_tokens=5)) == counting(5)

    def start(model, key=None):
        ends.append(threading.Event())
        clients.extend(background(client, model, key, ends[-1]) for _ in range(3))
        return ends[-1]

    yield start
    for end in ends:
        end.set()
    for each in clients:
        each.result(60)


def test_stopped_models_are_listed_and_counting_tokens_starts_nothing(stack, journal):
    assert {model["id"] for model in stack.get("/v1/models").json()["data"]} == set(NAMES)
    assert stack.post("/api/extra/tokencount", {"model": "a", "prompt": "hello there"}).ok
    assert stack.get("/ready").ok
    assert journal.events() == []


def test_a_request_starts_its_engine_and_is_told_that_it_loads(stack, journal):
    text = stack.chat(model="a", stream=True).text
    assert re.search(r"^: queue position=1 estimated_wait=[1-9][0-9.]*s state=loading$", text, re.MULTILINE)
    assert text.endswith("data: [DONE]\n\n")
    assert journal.events() == ["a start", "a request"]


def test_the_next_engine_starts_only_once_the_last_has_exited(stack, journal):
    for model in "ab":
        assert content_of(stack.chat(model=model)) == counting(3)
    assert journal.events() == ["a start", "a request", "a exit", "b start", "b request"]


def test_cold_models_that_are_wanted_at_once_each_load_once_and_serve_before_they_go(stack, journal, background):
    replies = [background(stack.chat, model=model) for model in NAMES]
    assert [content_of(reply.result(60)) for reply in replies] == [counting(3)] * 3
    assert [event.split()[1] for event in journal.events()] == (["start", "request", "exit"] * 3)[:-1]


def test_overlapping_requests_keep_the_device_for_swap_wait_and_no_longer(stack, journal, steady):
    steady("a")
    journal.wait_for("a request")
    reply = stack.chat(model="b")
    assert content_of(reply) == counting(3)
    assert int(reply.headers["X-Queue-Wait-Ms"]) >= 1000
    journal.wait_for("a start", 2)


def test_a_long_reply_is_paused_for_the_other_model_and_ends_whole(stack, journal):
    long = events(stack.chat("0.05", model="a", stream=True, max_tokens=90))
    first = next(long)
    assert content_of(stack.chat(model="b")) == counting(3)
    assert text_of([first, *long]) == counting(90)
    assert journal.events("request") == ["a request", "b request", "a request"]


def test_a_reply_that_cannot_be_paused_finishes_and_new_requests_do_not_prolong_the_turn(stack, journal, background):
    long = background(stack.chat, "0.05", model="a", max_tokens=60, seed=1)
    journal.wait_for("a request")
    other = background(stack.chat, model="b")
    wait_for_state(stack, "a", "stopping")
    assert content_of(stack.chat(model="a")) == counting(3)
    assert content_of(long.result(60)) == counting(60)
    assert other.result(60).ok
    assert journal.events("request") == ["a request", "b request", "a request"]


def test_nothing_loads_for_a_caller_who_has_left(stack, journal, background):
    long = background(stack.chat, "0.05", model="a", max_tokens=60, seed=1)
    journal.wait_for("a request")
    with send_raw(stack.url, "/v1/completions", {"model": "b", "prompt": "hi"}):
        wait_for_state(stack, "a", "stopping")
    assert long.result(60).ok
    assert stack.chat(model="a").ok
    assert journal.events("start") == ["a start"]


def test_a_higher_priority_keeps_its_device_beyond_swap_wait(stack, journal, background):
    long = background(stack.chat, "0.05", model="a", key="urgent-key", max_tokens=60)
    journal.wait_for("a request")
    assert stack.chat(model="b", key="usual-key").ok
    assert content_of(long.result(60)) == counting(60)
    assert journal.events("request") == ["a request", "b request"]


def test_the_admin_loads_and_unloads(stack, journal):
    assert order(stack, "a", "load").status_code == 202
    wait_for_state(stack, "a", "up")
    [turn] = shown(stack, "a")["on_demand"]
    assert turn["state"] == "ready"
    assert turn["load_seconds"] >= 0.3
    order(stack, "b", "load")
    wait_for_state(stack, "b", "up")
    order(stack, "b", "unload")
    wait_until(lambda: not journal.alive(), "the engines to be gone")
    assert journal.events() == ["a start", "a exit", "b start", "b exit"]


def test_an_order_needs_the_admin_key_and_real_names(stack):
    path = f"/admin/api/backends/{shown(stack, 'a')['id']}/load"
    assert stack.post(path, {}, key="usual-key").status_code in (401, 403)
    assert order(stack, "a", "load", model="b").json()["error"]["code"] == "model_not_found"
    assert stack.post("/admin/api/backends/nope/load", {}, key=ADMIN_KEY).status_code == 404


def test_a_started_router_serves_before_it_gives_way(rig, tmp_path, background):
    journal = Journal(tmp_path)
    stack = rig.stack(journal.entry("router", "--router", 3), journal.entry("a"), scheduler={"swap_wait": 1})
    routed = background(stack.chat, model="router")
    journal.wait_for("router start")
    assert stack.chat(model="a").ok
    assert routed.result(60).ok
    assert journal.events("start", "request") == ["router start", "router request", "a start", "a request"]
