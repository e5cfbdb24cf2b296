"""The helper that runs every background loop."""

import gevent.queue
from gevent.event import Event

from llm_server.runtime.loops import start_loop


def test_failed_passes_are_logged_once_each_and_do_not_end_the_loop(caplog):
    outcomes, done = [ValueError("odd"), ValueError("odd"), KeyError("usual"), None, ValueError("odd")], Event()

    def one_pass():
        if not outcomes:
            done.set()
        elif error := outcomes.pop(0):
            raise error

    loop = start_loop("Trying", one_pass, 0, expected=(KeyError,))
    assert done.wait(20)
    loop.kill()
    assert [record.getMessage() for record in caplog.records] == ["Trying failed, and will be tried again"] * 2


def test_a_wake_during_a_pass_is_not_lost():
    wake, passes = Event(), gevent.queue.Queue()
    loop = start_loop("Waking", lambda: passes.put(passes.empty() and wake.set()), 3600, wake=wake)
    for _ in range(2):
        passes.get(timeout=20)
    loop.kill()
    assert loop.dead
