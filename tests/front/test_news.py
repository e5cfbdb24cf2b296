"""Cancels and changes to keys reach every front: over pub/sub, or by the poll where Redis allows no more."""

import pytest

from llm_server.accounts.records import redis_keys as records_keys
from llm_server.queue import redis_keys as queue_keys
from tests.records.helpers import ADMIN_KEY, admin, new_key, run, wait_for_verdict
from tests.support.clients import events
from tests.support.processes import RedisServer
from tests.support.waiting import wait_until

RELEASED_ACL = (
    "~{llm-server}:* ~{llm-server-records}:* +@read +@write -@dangerous +eval +evalsha +script|load +multi +exec "
    "+time +info"
)
CHANNELS = (queue_keys.NEWS, records_keys.CHANGES)


def hang_after_a_token(call):
    call.send("Hello")
    call.wait()


def cancel_and_revoke_through_another_front(stack, backend):
    key = new_key(stack, "ann")
    wait_for_verdict(stack, (200, None), key=key)
    backend.script = hang_after_a_token
    response = stack.chat(stream=True, key=key, front=1)
    assert admin(stack, "POST", f"requests/{response.headers['X-Request-Id']}/cancel").status_code == 202
    assert list(events(response))[-1]["error"]["code"] == "cancelled"
    run(stack.path, "keys", "revoke", "ann")
    wait_for_verdict(stack, (401, "revoked_key"), key=key)


def test_news_is_announced_and_every_front_listens(rig):
    stack = rig.stack(backend := rig.backend(), fronts=2, admin_key=ADMIN_KEY)
    wait_until(lambda: [count for _, count in stack.redis.client.pubsub_numsub(*CHANNELS)] == [2, 2], "subscriptions")
    with stack.redis.client.pubsub(ignore_subscribe_messages=True) as listener:
        listener.subscribe(*CHANNELS)
        cancel_and_revoke_through_another_front(stack, backend)
        heard = [wait_until(listener.get_message)["channel"].decode() for _ in range(3)]
    assert heard == [records_keys.CHANGES, queue_keys.NEWS, records_keys.CHANGES]


def test_a_redis_user_with_the_acl_of_the_first_release_gets_it_by_the_poll(rig, tmp_path):
    redis = RedisServer(tmp_path)
    redis.client.execute_command("ACL", "SETUSER", "llm", "on", ">secret", *RELEASED_ACL.split())
    url = f"redis://llm:secret@127.0.0.1:{redis.port}"
    stack = rig.stack(backend := rig.backend(), fronts=2, redis=redis, redis_url=url, admin_key=ADMIN_KEY)
    cancel_and_revoke_through_another_front(stack, backend)
    assert [count for _, count in redis.client.pubsub_numsub(*CHANNELS)] == [0, 0]
    assert "polling" in stack.logs
    assert "ERROR" not in stack.logs


@pytest.mark.parametrize("stop", ["/api/extra/abort", "/api/v1/stop-stream"])
def test_late_news_of_a_stop_spares_the_clients_next_request(rig, tmp_path, stop):
    redis = RedisServer(tmp_path)
    redis.client.execute_command("ACL", "SETUSER", "llm", "on", ">secret", *RELEASED_ACL.split())
    backend, url = rig.backend(), f"redis://llm:secret@127.0.0.1:{redis.port}"
    backend.script = lambda call: call.count(pace=0.1)
    stack = rig.stack(backend, fronts=2, redis=redis, redis_url=url, keys=[{"name": "ann", "key": "k"}])
    assert stack.post(stop, {}, key="k").ok
    assert stack.chat(key="k", front=1, max_tokens=15).status_code == 200  # it spans that front's next poll
