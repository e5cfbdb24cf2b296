"""A prompt that crashes an engine before its reply begins, and a kept-alive connection that only looks like that."""

import socket

import pytest

from tests.support.request_log import logged
from tests.support.waiting import wait_until

POISON = "poison"


@pytest.mark.parametrize("status", [502, 504])
def test_a_prompt_that_crashes_engines_behind_gateways_takes_down_two(rig, status):
    def die(call):
        call.backend.routes["/v1/models"] = lambda check: check.json(b"Bad Gateway", 502)
        call.json(b"No answer", status)

    engines = [rig.backend() for _ in range(3)]
    for engine in engines:
        engine.script = lambda call: die(call) if call.text == POISON else call.count()
    stack = rig.stack(*engines, slots=1, timeouts={"outage": 2})
    response = stack.chat(POISON)
    assert sum(call.text == POISON for engine in engines for call in engine.calls) == 2
    assert response.json()["error"]["code"] == "backend_failed"
    assert stack.chat().ok


def test_a_request_that_may_have_arrived_is_sent_again_only_as_an_attempt(stack, backend):
    assert stack.chat().ok
    backend.script = lambda call: call.reset() if len(backend.calls) == 2 else call.count()
    line = logged(stack, stack.chat().headers["X-Request-Id"])
    assert line["outcome"] == "ok"
    assert line["attempts"] == "2"


def test_a_connection_that_the_engine_closed_while_idle_costs_no_attempt(stack, backend):
    assert stack.chat().ok
    idle = backend.calls[0].socket
    idle.shutdown(socket.SHUT_RDWR)
    wait_until(lambda: idle not in backend.connections)
    assert logged(stack, stack.chat().headers["X-Request-Id"])["attempts"] == "1"
