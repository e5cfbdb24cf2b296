"""A new kind of limit needs only a row in the table. No setting counts tokens in a fixed minute, as this one does."""

import sys

from tests.support.processes import Process
from tests.support.waiting import free_port

FRONT_WITH_A_NEW_ROW = """
from gevent import monkey; monkey.patch_all()
from llm_server.cli import main
from llm_server.accounts import limits

amounts = lambda caller, principal, settings: [(principal.account, 15)]
row = limits.Kind("tokens_in_a_minute", "tokens", "minute", amounts, "too_fast", "{amount} tokens a minute.")
limits.KINDS = {**limits.KINDS, row.setting: row}
main()
"""


def test_a_row_is_enforced_with_no_other_change(rig):
    stack, address = rig.stack(rig.backend(), fronts=0), f"127.0.0.1:{free_port()}"
    command = [sys.executable, "-c", FRONT_WITH_A_NEW_ROW, "web", "--config", stack.path, "--listen", address]
    stack.fronts.append(Process(command, stack.folder / "front.log"))
    stack.fronts[0].url = f"http://{address}"
    first, second, third = (stack.wait_ready().chat(max_tokens=3) for _ in range(3))  # of 10 tokens each
    assert first.ok
    assert second.ok
    assert third.json()["error"]["message"] == "15 tokens a minute."
    assert 1 <= int(third.headers["Retry-After"]) <= 60
