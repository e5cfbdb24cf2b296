"""The pages say "Ready" when the estimated wait is 0."""

from tests.support.clients import send_raw
from tests.support.waiting import wait_until

SETTINGS = {"slots": 1, "scheduler": {"pause": False}}


def test_a_full_model_has_a_wait_however_quick_its_last_replies_were(stack, backend):
    for _ in range(10):
        assert stack.chat().ok
    backend.script = lambda call: call.wait()
    with send_raw(stack.url, "/v1/completions", {"prompt": "x"}, {}):
        wait_until(lambda: stack.get("/api/stats").json()["running"] == 1, "the slot to be taken")
        wait_until(lambda: stack.get("/api/stats").json()["estimated_wait"] > 0, "a wait to be shown", 10)
