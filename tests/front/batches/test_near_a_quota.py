import threading

from tests.support.batches import chat_line, ended, start
from tests.support.waiting import wait_until

KEY, OTHER = "sk-modest-0123456789abcdef", "sk-other-0123456789abcdef"


def test_a_queued_line_does_not_keep_the_end_of_a_quota_from_a_live_request(rig, background):
    busy, idle, go_on = rig.backend(("busy",)), rig.backend(("idle",)), threading.Event()
    busy.script = lambda call: (call.wait(go_on), call.count())
    keys = [{"name": "modest", "key": KEY, "tokens_per_day": 1000}, {"name": "other", "key": OTHER}]
    stack = rig.stack(busy, idle, slots=1, keys=keys)
    holder = background(stack.chat, key=OTHER, model="busy")
    wait_until(lambda: busy.calls)
    client = stack.openai(KEY)
    batch = start(client, [chat_line(1, model="busy", max_tokens=2000)])
    stack.wait_for_waiting(1)

    assert background(stack.chat, key=KEY, model="idle").result(timeout=30).status_code == 200

    go_on.set()
    assert holder.result().status_code == 200
    assert ended(client, batch).request_counts.completed == 1
