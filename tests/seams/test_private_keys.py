"""A key that keeps off hosted APIs is told of the engines that it may use."""

from tests.support.clients import read_until, send_raw
from tests.support.on_demand import Journal


def test_it_hears_that_its_own_engine_is_loading_while_a_hosted_api_idles(rig, tmp_path):
    hosted, own = rig.backend(), Journal(tmp_path).entry("m", "--load", 60)
    keys = [{"name": "clinic", "key": "clinic", "overflow": False}]
    stack = rig.stack(own, {"backend_url": hosted.url, "hosted": True}, keys=keys, timeouts={"keep_alive": 1.5})
    body = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "stream": True}
    with send_raw(stack.url, "/v1/chat/completions", body, {"Authorization": "Bearer clinic"}) as waiting:
        assert b"state=loading" in read_until(waiting, b"position=")
    assert hosted.calls == []
