"""A Redis that evicts whatever has an expiry, as most managed ones do, forgets no spending."""

import threading

from llm_server.accounts.records import redis_keys as names
from llm_server.queue import redis_keys as queue_names
from tests.records.helpers import day, verdict
from tests.support.waiting import wait_until

KEYS = [
    *({"name": name, "key": name, "tokens_per_day": 10} for name in ("spent", "open", "old")),
    *({"name": name, "key": name, "limits": {"requests_per_minute": 1}} for name in ("rated", "rested")),
]
SETTINGS = {"keys": KEYS, "timeouts": {"queue": 1}}
OVER_QUOTA = (429, "insufficient_quota")
DAY_AND_MORE_MS = 25 * 3600 * 1000


def run_out_of_memory(redis):
    """Leaves only what the policy may not evict."""
    redis.config_set("maxmemory-policy", "volatile-lru")
    redis.config_set("maxmemory", 1)
    try:
        wait_until(lambda: not any(redis.ttl(name) > 0 for name in redis.scan_iter()), "the evictions")
    finally:
        redis.config_set("maxmemory", 0)


def test_a_used_up_quota_stays_used_up(stack):
    assert stack.chat(key="spent", max_tokens=3).ok
    wait_until(lambda: stack.redis.client.hexists(names.SPENT + day(), "key:spent"), "the usage to be stored")
    run_out_of_memory(stack.redis.client)
    stack.add_front()
    assert verdict(stack.wait_ready().chat(key="spent", front=1)) == OVER_QUOTA


def test_what_an_open_request_has_set_aside_stays_so(stack, backend):
    may_finish = threading.Event()
    backend.script = lambda call: call.count(before_token=lambda number: number == 1 and call.wait(may_finish))
    with stack.chat(key="open", max_tokens=20, stream=True):
        run_out_of_memory(stack.redis.client)
        stack.chat(key="open", max_tokens=1)
        assert len(backend.calls) == 1


def test_a_rate_limit_holds(stack):
    assert stack.chat(key="rated").ok
    stack.wait_idle()
    run_out_of_memory(stack.redis.client)
    assert stack.chat(key="rated").status_code == 429


def test_totals_that_were_stored_with_an_expiry_lose_it(stack):
    totals = [prefix + period for prefix in (names.SPENT, names.TOUCHED) for period in (day(), day()[:7])]
    assert stack.chat(key="rested").ok
    wait_until(lambda: stack.redis.client.exists(*totals) == 4, "the usage to be stored")
    for name in totals:
        stack.redis.client.expire(name, 3600)
    assert stack.chat(key="old").ok
    wait_until(lambda: {stack.redis.client.ttl(name) for name in totals} == {-1}, "the expiries to go")


def test_past_periods_totals_are_removed_and_no_others(stack):
    redis, past, ahead = stack.redis.client, (day(-1), day(-40)[:7]), day(1)
    for period in (ahead, *past):
        redis.hset(names.SPENT + period, "key:old", 5)
        redis.zadd(names.TOUCHED + period, {"key:old": 1})
        redis.hset(names.META, names.SPENT_FIELD + period, 1)
    wait_until(lambda: not any(redis.hmget(names.META, [names.SPENT_FIELD + p for p in past])), "the clearing up")
    assert not redis.exists(*(prefix + period for prefix in (names.SPENT, names.TOUCHED) for period in past))
    assert redis.exists(names.SPENT + ahead)


def test_the_queue_lets_go_of_rates_and_quotas_that_have_ended(rig):
    stack = rig.stack(rig.backend(), keys=KEYS)
    assert stack.chat(key="open").ok
    stack.wait_idle()
    redis = stack.redis.client
    assert redis.hlen(queue_names.USED) == 2
    with redis.pipeline() as a_day_passes:  # the queue's clock is Redis's plus an offset, and the leases go along
        a_day_passes.set(queue_names.CLOCK, f"0 {DAY_AND_MORE_MS}")
        for process in redis.zrange(queue_names.LEASES, 0, -1):
            a_day_passes.zincrby(queue_names.LEASES, DAY_AND_MORE_MS, process)
        a_day_passes.execute()
    wait_until(lambda: not redis.exists(queue_names.USED, queue_names.WINDOW_ENDS), "the sweep")
