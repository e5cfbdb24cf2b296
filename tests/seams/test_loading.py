"""Requests that arrive before their engine has ever been loaded."""

from tests.support.clients import read_until, send_raw
from tests.support.on_demand import Journal


def test_a_private_key_hears_that_its_own_engine_is_loading_while_a_hosted_api_idles(rig, tmp_path):
    hosted, own = rig.backend(), Journal(tmp_path).entry("m", "--load", 60)
    keys = [{"name": "clinic", "key": "clinic", "overflow": False}]
    stack = rig.stack(own, {"backend_url": hosted.url, "hosted": True}, keys=keys, timeouts={"keep_alive": 1.5})
    body = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "stream": True}
    with send_raw(stack.url, "/v1/chat/completions", body, {"Authorization": "Bearer clinic"}) as waiting:
        assert b"state=loading" in read_until(waiting, b"position=")
    assert hosted.calls == []


def test_prompts_that_waited_for_a_load_do_not_overflow_a_shared_pool(rig, tmp_path, background):
    journal = Journal(tmp_path)
    stack = rig.stack(journal.entry("m", "--owner", "llamacpp", "--pool", 4096, "--load", 1, concurrent_gens=4))

    def ask(digit):  # each digit is a token, and the reply takes 0.3 s
        return stack.chat(messages=[{"role": "system", "content": digit * 3000}, {"role": "user", "content": "0.1"}])

    assert all(reply.result().ok for reply in [background(ask, digit) for digit in "12"])
    first, second = journal.times("m request")
    assert second - first >= 0.3
