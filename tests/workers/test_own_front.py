"""A backend that is another llm-server is used, but one that feeds this very queue is not."""

import pytest

from tests.records.helpers import run
from tests.support.waiting import wait_until

OWN = "it is this proxy itself"


@pytest.mark.parametrize("entry", [{}, {"mode": "ollama"}], ids=["recognised", "with a mode"])
def test_the_proxy_is_never_its_own_backend_whatever_its_address(rig, entry):
    engine = rig.backend()
    stack = rig.stack(engine, fronts=2, keys=[{"name": "ann", "key": "ann"}])
    own = {"name": "own", "backend_url": stack.fronts[1].url, "api_key": "ann", **entry}  # no `listen` names it
    stack.save(cluster=[*stack.settings["cluster"], own])
    wait_until(lambda: f"Backend own is down: {OWN}" in stack.logs or stack.backends_up() == 2, "it to be checked")
    assert stack.backends_up() == 1
    assert stack.chat(key="ann").ok
    assert f"FAILED own: {OWN}" in run(stack.path, "check", "--probe", succeeds=False).output

    engine.stop()
    wait_until(lambda: stack.get("/ready").status_code == 503, "the proxy not to be ready")


def test_another_proxy_may_be_a_backend(rig):
    inner = rig.stack(rig.backend())
    outer = rig.stack(inner)
    assert outer.chat().ok
    assert "FAILED" not in run(outer.path, "check", "--probe").output
