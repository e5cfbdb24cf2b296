"""A task's result and its charge stand or fall together."""

import threading

from tests.records.helpers import ADMIN_KEY, admin
from tests.support.batches import chat_line, ended, start
from tests.support.waiting import wait_until

LINES = 4


def test_a_crash_before_the_usage_is_stored_leaves_no_result_uncharged(rig, redis):
    backend, go_on = rig.backend(), threading.Event()
    backend.script = lambda call: (call.wait(go_on), call.count())
    stack = rig.stack(backend, slots=8, records_url=redis.url, admin_key=ADMIN_KEY)
    client = stack.openai()
    response = client.responses.create(input="hi", background=True, max_output_tokens=5)
    batch = start(client, [chat_line(number, max_tokens=3) for number in range(LINES)])
    wait_until(lambda: len(backend.calls) == 1 + LINES, "all to be running")
    redis.client.execute_command("ACL", "SETUSER", "default", "-time")  # of a task's writes, only usage needs it
    go_on.set()

    def are_on_disk():
        folder = stack.folder / "data/batches/v1"
        results = b"".join(path.read_bytes() for path in folder.glob("batch_*/*"))
        return results.count(b"\n") >= LINES and list(folder.glob("*/*.response"))

    wait_until(lambda: are_on_disk() and redis.client.acl_log(), "the results to be saved, and their usage refused")
    stack.fronts[0].kill()
    redis.client.execute_command("ACL", "SETUSER", "default", "+time")
    stack.fronts[0].start()
    stack.wait_ready()
    used = ended(client, batch).usage.total_tokens
    used += wait_until(lambda: client.responses.retrieve(response.id).usage, "the response to end").total_tokens
    charged = admin(stack, "GET", "usage", by="model").json()["usage"]
    assert [(row["requests"], row["prompt_tokens"] + row["generated_tokens"]) for row in charged] == [(1 + LINES, used)]
