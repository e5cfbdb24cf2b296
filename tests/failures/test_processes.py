"""A daemon or a front is killed or frozen."""

import signal
import threading
import time

import pytest

from tests.failures.audience import Audience
from tests.failures.listeners import listen
from tests.failures.stories import Gate, Story, crash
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


def test_a_daemon_begins_no_trial_request_once_it_has_lost_redis(rig, engine, background):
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
    may_pass.set()
    stack.daemons[0].terminate()
    assert [call for call in only.calls if call.text == "Hi"] == []
