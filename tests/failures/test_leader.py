"""The scheduler's daemon dies, stalls or fails, and clients hardly notice."""

import signal
import threading

import pytest

from llm_server.queue import redis_keys
from tests.failures.losing_the_leader import lose_the_leader, two_daemons
from tests.support.clients import content_of, events, text_of
from tests.support.scripted import counting
from tests.support.waiting import wait_until

LONG_LEASE = {"timeouts": {"lease": 100}}  # so that nothing here can be the work of the sweep


def start(rig, leaders, others):
    return two_daemons(lambda cluster, **more: rig.stack(*cluster, ready=False, **more), leaders, others, **LONG_LEASE)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_another_daemon_takes_over_long_before_the_lease_ends(rig, signal_number):
    others = rig.backend()
    stack = start(rig, rig.backend(), others)
    first_leader, calls_before = stack.leader(), len(others.calls)
    lose_the_leader(stack, others, signal_number)
    assert stack.leader() != first_leader
    assert len(others.calls) == calls_before + 1


def test_a_leader_that_stalls_keeps_its_replies_and_their_slots(rig, background):
    engine, gate = rig.backend(), threading.Event()
    engine.script = lambda call: call.count(before_token=lambda number: number == 1 and call.wait(gate))
    stack = rig.stack(engine, slots=1, scheduler={"pause": False}, **LONG_LEASE)
    first_leader, running = stack.leader(), stack.chat(stream=True)
    stack.add_daemon()
    waiting = background(stack.chat)
    stack.wait_for_waiting(1)
    stack.daemons[0].signal_group(signal.SIGSTOP)
    wait_until(lambda: (each := stack.backends()[0])["up"] and each["owner"] != first_leader, "the takeover")
    stack.wait_for_waiting(1)
    stack.daemons[0].signal_group(signal.SIGCONT)
    gate.set()
    assert text_of(events(running)) == counting(3)
    assert content_of(waiting.result()) == counting(3)
    assert engine.most_open == 1
    assert len(engine.calls) == 2


def test_a_new_leader_knows_which_backend_has_a_conversation(rig):
    engines = [rig.backend(), rig.backend()]
    stack, opening = rig.stack(*engines), "A long opening. " * 200
    assert stack.chat(opening).ok
    (home,) = [engine for engine in engines if engine.calls]
    stack.add_daemon()
    assert stack.daemons[0].terminate() == 0
    assert stack.wait_ready().chat(opening).ok
    assert len(home.calls) == 2


def test_a_scheduler_that_fails_starts_again_and_loses_no_request(rig, background):
    engine, gate = rig.backend(), threading.Event()
    engine.script = lambda call: (call.wait(gate), call.count())
    stack = rig.stack(engine, slots=1)
    replies = [background(stack.chat) for _ in range(3)]
    stack.wait_for_waiting(2)
    stack.redis.client.xadd(redis_keys.INBOX + stack.leader(), {"ended - 0": "not a cost"})
    wait_until(lambda: "The scheduler failed" in stack.logs)
    gate.set()
    assert [content_of(reply.result()) for reply in replies] == [counting(3)] * 3
    assert len(engine.calls) == 3
    stack.daemons[0].log_path.write_text("")  # its traceback was expected
