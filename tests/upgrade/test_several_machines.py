"""Processes of 0.1.0 and of this release on one Redis, as during an upgrade one machine at a time."""

import threading

import pytest

from tests.support.clients import content_of
from tests.support.processes import LLM_SERVER, Process
from tests.support.scripted import counting
from tests.support.waiting import free_port, wait_until

SLOTS, OLD, NEW = 2, 0, 1
WAITS = "Waiting for the daemons of 0.1.0"


@pytest.mark.slow
def test_the_new_daemons_take_over_when_the_last_old_one_has_drained(released, rig, background):
    backend, may_finish = rig.backend(), threading.Event()
    backend.script = lambda call: call.count(before_token=lambda number: call.wait(may_finish))
    stack = rig.stack(backend, slots=SLOTS, fronts=0, daemons=0, ready=False)

    def start_old(role, *flags):
        return Process([*LLM_SERVER, role, "--config", stack.path, *flags], stack.folder / role, None, released)

    url = f"http://127.0.0.1:{free_port()}"
    stack.daemons.append(start_old("daemon"))
    stack.fronts.append(start_old("web", "--listen", url))
    stack.fronts[OLD].url = url
    wait_until(lambda: stack.get("/ready", front=OLD).ok, "0.1.0 to be ready", 60)
    replies = [background(stack.chat, front=OLD) for _ in range(SLOTS)]
    wait_until(lambda: len(backend.calls) == SLOTS, "0.1.0 to fill the slots")

    stack.add_daemon()
    stack.add_front()
    wait_until(lambda: WAITS in stack.daemons[NEW].log, "the new daemon to say why it waits", 60)
    wait_until(lambda: stack.get("/health", front=NEW).ok, "the new front to start", 60)
    assert stack.get("/ready", front=NEW).status_code == 503  # so a load balancer keeps to the old fronts
    assert stack.get("/ready", front=OLD).ok

    stack.daemons[OLD].popen.terminate()
    wait_until(lambda: not stack.get("/ready", front=OLD).ok, "the old daemon to give up its backend")
    with pytest.raises(AssertionError, match="gave up"):
        wait_until(stack.backends, "a claim while the old requests still run", 2)
    may_finish.set()
    assert [content_of(reply.result()) for reply in replies] == [counting(3)] * SLOTS
    wait_until(lambda: stack.get("/ready", front=NEW).ok, "the new daemon to take over")
    assert content_of(stack.chat(front=NEW)) == counting(3)
    assert backend.most_open == SLOTS
