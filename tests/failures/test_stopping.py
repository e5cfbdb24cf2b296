"""SIGTERM, and a rolling restart."""

import signal
import socket
import threading
from urllib.parse import urlsplit

import pytest

from llm_server.queue import redis_keys
from tests.failures.audience import Audience
from tests.failures.listeners import DIALECTS, listen
from tests.failures.stories import Gate, Story
from tests.support.waiting import wait_until


def address_of(front):
    return urlsplit(front.url).hostname, urlsplit(front.url).port


def is_listening(front):
    with socket.socket() as probe:
        return probe.connect_ex(address_of(front)) == 0


def test_a_front_finishes_what_runs_and_what_waits_then_exits(rig, engine, background):
    only = engine()
    stack, gate = rig.stack(only, slots=4), Gate([only])
    front, audience = stack.fronts[0], Audience(background, stack.url).wait_for_words(clients=4)
    stack.wait_for_waiting(2)
    with socket.create_connection(address_of(front), timeout=20) as idle:
        front.popen.terminate()
        wait_until(lambda: not is_listening(front), "the port to close")
        assert idle.recv(1) == b""
    gate.open()
    audience.assert_whole()
    assert front.popen.wait(15) == 0
    stack.wait_idle()


def test_a_reply_that_outlasts_the_drain_gets_an_error_from_a_front_and_moves_on_from_a_daemon(rig, engine, background):
    only = engine()
    stack, gate = rig.stack(only, slots=6, timeouts={"drain": 1}), Gate([only])
    audience = Audience(background, stack.url).wait_for_words()
    stack.add_daemon()
    assert stack.daemons[0].terminate(15) == 0
    wait_until(lambda: len(only.calls) == 12, "the other daemon to continue them")
    gate.open()
    audience.assert_whole()
    assert only.most_open == 6

    Gate([only])
    audience = Audience(background, stack.url).wait_for_words()
    assert stack.fronts[0].terminate(15) == 0
    for heard in audience.results():
        assert (heard.endings, heard.lost, "shutting down" in str(heard.error)) == (["error"], "", True)
    stack.wait_idle()


def test_a_draining_daemon_hands_its_backend_over_at_once_and_keeps_its_replies(rig, engine, background):
    only = engine()
    stack, gate = rig.stack(only, slots=7), Gate([only])
    audience = Audience(background, stack.url).wait_for_words()
    leaver, owner = stack.daemons[0], stack.backends()[0]["owner"]
    stack.add_daemon()
    leaver.signal_group(signal.SIGTERM)
    wait_until(lambda: stack.backends()[0].get("owner") not in ("", owner), "the handover")
    assert listen(stack.url, story := Story(3)).flaws(story) == {}
    assert leaver.popen.poll() is None
    gate.open()
    audience.assert_whole()
    assert (leaver.popen.wait(15), len(only.calls)) == (0, 7)


@pytest.mark.slow
def test_a_rolling_restart_under_load_fails_no_accepted_request(rig, engine, background):
    engines, done, results = [engine(pace=0.02) for _ in range(2)], threading.Event(), []
    stack = rig.stack(*engines, slots=3, fronts=2, daemons=2, limits={"requests_per_minute": None})

    def client(number):
        front = number
        while not done.is_set():
            heard = listen(stack.fronts[front % 2].url, story := Story(), DIALECTS[number % 6], stream=number < 8)
            if heard.lost == "cut" and heard.status is None and not any(e.calls_for(story) for e in engines):
                front += 1  # it was never accepted: a load balancer tries the other front
            else:
                results.append(heard.flaws(story))

    def wait_for_more_replies():
        enough = len(results) + 12
        wait_until(lambda: len(results) > enough, "replies to flow")

    wait_until(lambda: stack.redis.client.zcard(redis_keys.LEASES) == 4, "every process to join")
    clients = [background(client, number) for number in range(12)]
    try:
        for process in (*stack.daemons, *stack.fronts):
            wait_for_more_replies()
            assert process.terminate() == 0
            process.start()
            stack.wait_ready()
    finally:
        done.set()
    for future in clients:
        future.result()
    assert [flaws for flaws in results if flaws] == []
    assert [each.most_open for each in engines] == [3, 3]
    stack.wait_idle()
