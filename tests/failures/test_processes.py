"""A daemon or a front is killed or frozen."""

import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest

from tests.failures.audience import Audience
from tests.failures.listeners import listen
from tests.failures.stories import Gate, Story, crash
from tests.support.clients import content_of
from tests.support.scripted import counting
from tests.support.waiting import wait_until

LEASE = {"lease": 3}


@pytest.mark.slow
def test_a_killed_daemons_slots_are_back_within_15_seconds_at_the_default_lease(rig, engine, background):
    only = engine()
    stack, gate = rig.stack(only, slots=7, timeouts={"lease": 10}), Gate([only])
    stack.add_daemon()
    audience = Audience(background, stack.url).wait_for_words()
    plain = background(listen, stack.url, story := Story(), stream=False)
    gate.wait_for(7)
    stack.daemons[0].kill()
    killed = time.monotonic()
    gate.open()
    audience.assert_whole()
    assert plain.result().flaws(story) == {}
    assert time.monotonic() - killed < 15
    assert only.most_open == 7
    stack.wait_idle()


def test_a_frozen_daemon_that_wakes_late_delivers_nothing_twice(rig, engine, background):
    only = engine()
    stack, first = rig.stack(only, slots=6, timeouts=LEASE), Gate([only])
    sleeper, _ = stack.daemons[0], stack.add_daemon()
    audience = Audience(background, stack.url).wait_for_words()
    first.wait_for(6)
    sleeper.signal_group(signal.SIGSTOP)
    second = Gate([only], token=8)
    first.open()  # three more words pile up in the frozen daemon's sockets
    audience.wait_for_words(8)
    second.wait_for(12)
    sleeper.signal_group(signal.SIGCONT)
    second.wait_for(6)
    second.open()
    audience.assert_whole()
    stack.wait_idle()

    stack.daemons[1].terminate()
    assert listen(stack.url, story := Story()).flaws(story) == {}, "the one that woke works again"


def freezes_while_busy(pid):
    """A process that is frozen in epoll_wait will not do, since it wakes to its timeouts before its sockets."""
    for seconds in (0, 1e-5, 1e-4) * 30:
        os.kill(pid, signal.SIGSTOP)
        while psutil.Process(pid).status() != psutil.STATUS_STOPPED:
            os.sched_yield()
        if Path(f"/proc/{pid}/syscall").read_text().startswith("-1"):
            return True
        os.kill(pid, signal.SIGCONT)
        time.sleep(seconds)
    return False


@pytest.mark.skipif(not Path("/proc/self/syscall").exists(), reason="it needs to see where a process has stopped")
def test_a_daemon_that_froze_while_it_connected_sends_nothing_in_the_slots_that_it_has_lost(rig, background):
    backend, may_answer = rig.backend(), threading.Event()
    stack = rig.stack(backend, slots=6, timeouts={"lease": 2})
    sleeper, _ = stack.daemons[0], stack.add_daemon()
    backend.script = lambda call: (call.wait(may_answer), call.count())

    def connecting():
        return [each for each in psutil.Process(sleeper.popen.pid).net_connections() if each.status == "SYN_SENT"]

    with backend.overloaded():
        replies = [background(stack.chat) for _ in range(6)]
        wait_until(lambda: len(connecting()) + len(backend.calls) >= 6, "every job to have begun")
        wait_until(lambda: freezes_while_busy(sleeper.popen.pid), "the daemon to freeze between system calls")
    calls = len(backend.calls) + 6
    wait_until(lambda: len(backend.calls) == calls and not connecting(), "the other daemon to take over")
    sleeper.signal_group(signal.SIGCONT)
    wait_until(lambda: "is unavailable" in sleeper.log, "the daemon to find out")
    may_answer.set()
    assert [content_of(reply.result()) for reply in replies] == [counting(3)] * 6
    assert len(backend.calls) == calls


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_fronts_slots_and_counts_come_back(rig, engine, background, fate):
    only = engine()
    stack = rig.stack(only, slots=4, fronts=2, timeouts=LEASE, limits={"simultaneous_requests_per_ip": 4})
    gate = Gate([only])
    audience = Audience(background, stack.url).wait_for_words(clients=4)
    stack.wait_for_waiting(2)
    stack.fronts[0].signal_group(fate)
    assert listen(stack.fronts[1].url, story := Story(3)).flaws(story) == {}
    gate.wait_for(0)
    stack.wait_idle()
    if fate == signal.SIGKILL:
        assert [(heard.lost, heard.endings) for heard in audience.results()] == [("cut", [])] * 6
    else:
        gate.open()
        stack.fronts[0].signal_group(signal.SIGCONT)
        audience.assert_whole()
        stack.wait_idle()


def test_a_daemon_that_loses_redis_hangs_up_on_its_trial_request_too(rig, engine):
    only = engine()
    stack = rig.stack(only, slots=2, timeouts=LEASE)
    only.script = lambda call: call.wait() if call.text == "Hi" else crash(call)
    assert listen(stack.url, Story(), stream=False).status == 502
    wait_until(lambda: only.open_calls, "the trial")
    stack.redis.kill()
    wait_until(lambda: not only.open_calls, "the daemon to hang up", 10)


@pytest.mark.parametrize("rejoins", [False, True])
def test_a_daemon_begins_no_trial_request_once_it_has_lost_redis(rig, engine, background, rejoins):
    only, may_pass, failed = engine(), threading.Event(), []
    stack, route = rig.stack(only, slots=3, timeouts={"lease": 10}), only.route

    def hold_checks(path):
        if failed and not path.endswith("completions"):
            may_pass.wait(30)
        return route(path)

    def fail_together(call):
        wait_until(lambda: len(only.calls) >= 3, "three requests")
        failed.append(call)
        call.json({"error": {"message": "broken"}}, 500)

    only.route, only.script = hold_checks, fail_together
    for _ in range(3):
        background(listen, stack.url, Story(), stream=False)
    wait_until(lambda: len(failed) == 3 and not only.open_calls, "the daemon to ask whether the engine lives")
    stack.redis.kill()
    wait_until(lambda: "is unavailable" in stack.daemons[0].log, "the daemon to notice")
    if rejoins:
        only.script = lambda call: call.count()
        stack.redis.start()
        wait_until(lambda: "Connected to Redis" in stack.daemons[0].log, "the daemon to join again")
    may_pass.set()
    stack.daemons[0].terminate()
    assert [call for call in only.calls if call.text == "Hi"] == []
