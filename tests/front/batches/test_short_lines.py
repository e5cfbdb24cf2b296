"""A batch's short lines, each of which is sent to the daemon before its slot is free."""

import json
import threading

import pytest

from llm_server.queue import redis_keys
from tests.support.batches import chat_line, ended, lines_of, start, text_in
from tests.support.clients import content_of
from tests.support.scripted import counting
from tests.support.waiting import wait_until

ADMIN = "admin-key-for-tests"
SETTINGS = {"keys": [{"name": name, "key": name} for name in ("ann", "bob")], "admin_key": ADMIN, "slots": 2}
LINES = 60


class Trap:
    """Stalls the first line that has another waiting behind it. Every other is answered at once."""

    def __init__(self, stack, backend):
        self.stack, self.gate, self.caught, self.behind = stack, threading.Event(), None, None
        self.then = lambda call: call.count()
        self._catching = threading.Lock()
        backend.script = self._answer

    def jobs(self):
        return [json.loads(job) for job in self.stack.redis.client.hvals(redis_keys.JOBS)]

    def _answer(self, call):
        call.wait(seconds=0.01)  # the line's own length, in which the next is chosen
        with self._catching:
            if self.caught is None and (behind := self._job_behind(call)):
                self.caught, self.behind = call, behind
        if call is self.caught:
            call.wait(self.gate)
            return self.then(call)
        return call.count()

    def _job_behind(self, call):
        """The scheduler knows a line only by its cost, so each line's text has a length of its own."""
        cost = len(call.text or "") // 400
        return next((job["next"] for job in self.jobs() if "next" in job and job["prompt_cost"] // 100 == cost), None)

    def spring(self):
        self.client = self.stack.openai("ann")
        self.batch = start(self.client, [chat_line(number, "x" * (400 * number + 40)) for number in range(LINES)])
        wait_until(lambda: self.caught, "a line to be prefetched")

    def check_every_line_is_answered(self):
        results = lines_of(self.client, ended(self.client, self.batch).output_file_id)
        assert [text_in(result) for result in results] == [counting(3)] * LINES


@pytest.fixture
def trap(stack, backend):
    trap = Trap(stack, backend)
    yield trap
    trap.gate.set()
    assert backend.most_open <= 2


def test_a_line_that_proves_long_holds_up_no_other(trap, backend):
    trap.spring()
    wait_until(lambda: len(backend.calls) == LINES, "the other slot to take every other line")
    trap.gate.set()
    trap.check_every_line_is_answered()
    assert len(backend.calls) == LINES


def test_a_line_that_is_handed_back_does_not_count_as_paused(trap, stack, backend):
    trap.spring()
    wait_until(lambda: len(backend.calls) == LINES, "the line behind to be handed back")
    trap.gate.set()
    trap.check_every_line_is_answered()
    request = f"request id={trap.behind.partition('.')[0]} "
    (logged,) = wait_until(lambda: [line for line in stack.logs.splitlines() if request in line], "its log line")
    assert " attempts=1 pauses=0 outcome=ok status=200 code=-" in logged


def test_the_line_behind_one_that_fails_is_queued_again(trap, backend):
    trap.then = lambda call: call.json({"error": {"message": "busy"}}, status=503)
    trap.gate.set()
    trap.spring()
    trap.check_every_line_is_answered()
    assert len([call for call in backend.calls if call.text.startswith("x")]) == LINES + 1


def test_the_overview_lists_only_the_lines_that_have_a_slot(trap, stack):
    trap.spring()
    (shown,) = stack.get("/admin/api/overview", key=ADMIN).json()["backends"]
    assert 1 <= len(shown["requests"]) <= 2
    trap.gate.set()
    trap.check_every_line_is_answered()


def test_a_cancel_leaves_no_line_behind(trap, stack):
    trap.spring()
    trap.client.batches.cancel(trap.batch.id)
    ended(trap.client, trap.batch)
    stack.wait_idle()


def test_a_live_request_takes_a_slot_that_two_lines_share(rig):
    backend = rig.backend()
    trap = Trap(rig.stack(backend, **SETTINGS | {"slots": 1}), backend)
    trap.spring()
    assert content_of(trap.stack.chat("live", key="bob")) == counting(3)
    assert backend.calls[backend.calls.index(trap.caught) + 1].text == "live"
    trap.check_every_line_is_answered()
    assert backend.most_open == 1
