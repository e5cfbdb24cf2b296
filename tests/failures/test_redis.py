"""Redis is restarted, emptied, frozen, full or failed over."""

import signal
import time

import pytest

from llm_server.queue import redis_keys
from tests.failures.audience import Audience
from tests.failures.listeners import listen
from tests.failures.sentinels import SentinelGroup
from tests.failures.stories import Gate, Story, break_once
from tests.support.clients import content_of
from tests.support.processes import RedisServer
from tests.support.waiting import wait_until

LEASE = {"lease": 3}


def wait_for_accepted(stack, count):
    """Asks the front, not Redis: a request is accepted only once the front has read Redis's answer."""
    wait_until(lambda: len(stack.get("/v1/queue").json().get("data", ())) == count, f"{count} requests to wait")


class Scene:
    """Four replies are under way and two wait."""

    def __init__(self, rig, engine, background, redis):
        self.engine, self._background = engine(), background
        self.stack = rig.stack(self.engine, slots=4, redis=redis, timeouts=LEASE)
        self.begin()

    def begin(self):
        self.gate = Gate([self.engine])
        self.audience = Audience(self._background, self.stack.url).wait_for_words(clients=4)
        wait_for_accepted(self.stack, 2)

    def assert_refuses_quickly(self):
        wait_until(lambda: self.stack.get("/ready").status_code == 503, "/ready to fail")
        response = self.stack.chat()
        assert (response.status_code, response.json()["error"]["code"]) == (503, "queue_unavailable")
        assert (response.headers["Retry-After"], response.elapsed.total_seconds() < 3) == ("2", True)
        assert self.stack.get("/health").ok

    def assert_recovers(self):
        self.gate.open()
        self.audience.assert_whole()
        assert self.engine.most_open == 4
        self.stack.wait_ready().wait_idle()


@pytest.fixture
def scene(rig, engine, background):
    return lambda redis: Scene(rig, engine, background, redis)


def test_restarted_empty_then_flushed_then_frozen(scene, tmp_path, program):
    redis = RedisServer(tmp_path, program=program)
    now = scene(redis)
    redis.kill()
    now.assert_refuses_quickly()
    redis.start()
    now.assert_recovers()

    now.begin()
    redis.client.flushall()
    now.assert_recovers()

    now.begin()
    redis.signal_group(signal.SIGSTOP)
    now.assert_refuses_quickly()
    now.gate.wait_for(0)  # the daemon hangs up, since another may be given its slots
    redis.signal_group(signal.SIGCONT)
    now.assert_recovers()


def test_replies_that_end_while_their_daemon_is_cut_off_arrive_as_the_engine_gave_them(rig, engine, background):
    only = engine(pace=0.01)
    stack, gate = rig.stack(only, slots=7, fronts=0, timeouts={"lease": 8}), Gate([only])
    stack.add_front(timeouts={"lease": 60})  # so that only the daemon gives its connection up
    audience = Audience(background, stack.wait_ready().url).wait_for_words()
    plain = background(listen, stack.url, story := Story(), stream=False)
    gate.wait_for(7)
    stack.redis.signal_group(signal.SIGSTOP)
    gate.open()
    wait_until(lambda: "is unavailable" in stack.daemons[0].log, "the daemon to give its connection up")
    stack.redis.signal_group(signal.SIGCONT)
    audience.assert_whole()
    assert plain.result().flaws(story) == {}
    assert len(only.calls) == 7
    stack.wait_idle()


def test_out_of_memory_refuses_new_work_and_finishes_what_it_has(scene, tmp_path, program):
    redis = RedisServer(tmp_path, program=program)
    now = scene(redis)
    redis.client.config_set("maxmemory", 1)
    for text in ("small", "large" * 50_000):
        response = now.stack.chat(text)
        assert (response.status_code, response.headers["Retry-After"]) == (503, "2")
        assert "out of memory" in response.json()["error"]["message"]
    now.assert_recovers()
    assert len(now.engine.calls) == 6
    redis.client.config_set("maxmemory", 0)
    assert content_of(now.stack.chat(Story().prompt, max_tokens=1))


def test_a_continuation_waits_for_memory(rig, engine, background):
    only = engine()
    stack, gate = rig.stack(only, slots=1), Gate([only])
    audience = Audience(background, stack.url, 1).wait_for_words()
    gate.wait_for(1)
    stack.redis.client.config_set("maxmemory", 1)
    break_once([only], 6)
    gate.open()

    def refusals():
        return stack.redis.client.info("errorstats").get("errorstat_OOM", {}).get("count", 0)

    wait_until(lambda: refusals() > 15, "more refusals than a request has attempts")
    stack.redis.client.config_set("maxmemory", 0)
    audience.assert_whole()


def test_replies_end_in_an_error_once_redis_has_been_away_too_long(rig, engine, background):
    only = engine()
    stack = rig.stack(only, slots=6, timeouts={"outage": 3})
    Gate([only])
    audience = Audience(background, stack.url).wait_for_words()
    stack.redis.kill()
    for heard in audience.results():
        assert (heard.endings, heard.lost, "Redis is unavailable" in str(heard.error)) == (["error"], "", True)
    assert [process.terminate(15) for process in (*stack.fronts, *stack.daemons)] == [0, 0]


def test_a_snapshot_from_before_an_engine_was_up_does_not_make_its_model_unknown(rig, background):
    early, late = rig.backend(["other"]), rig.backend(started=False)
    stack = rig.stack(early, late, slots=1, ready=False, timeouts={"outage": 4}).wait_ready(backends=1)
    assert stack.chat(model="m").status_code == 404  # once it has been down for timeouts.outage
    stack.redis.client.save()
    late.start()
    stack.wait_ready().daemons[0].signal_group(signal.SIGSTOP)
    stack.redis.kill()
    stack.redis.start()
    wait_until(lambda: [entry["id"] for entry in stack.get("/v1/models").json().get("data", ())] == ["other"])
    reply = background(stack.chat, model="m")
    with pytest.raises(TimeoutError):
        reply.result(0.5)
    stack.daemons[0].signal_group(signal.SIGCONT)
    assert reply.result().status_code == 200


def test_a_large_request_survives_a_restart(rig, engine, background):
    only = engine()
    stack, gate = rig.stack(only, slots=1), Gate([only])
    stories = Story(), Story()
    replies = [background(listen, stack.url, story, padding="x" * 300_000) for story in stories]
    gate.wait_for(1)
    wait_for_accepted(stack, 1)
    stack.redis.kill()
    gate.open()
    stack.redis.start()
    assert [reply.result().flaws(story) for reply, story in zip(replies, stories, strict=True)] == [{}, {}]
    assert {len(call.body["padding"]) for call in only.calls} == {300_000}
    stack.wait_idle()


@pytest.mark.slow
def test_sentinel_replaces_a_dead_master(scene, tmp_path, program):
    group = SentinelGroup(tmp_path, program, down_after_ms=2000)
    now = scene(group)
    group.wait_for_replica()
    group.master.kill()
    now.assert_refuses_quickly()
    group.wait_for_promotion()
    now.assert_recovers()


@pytest.mark.slow
def test_every_process_leaves_a_replaced_master_that_still_answers(scene, tmp_path, program):
    group = SentinelGroup(tmp_path, program)
    now = scene(group)
    old, names = group.master, set(group.client.zrange(redis_keys.LEASES, 0, -1))
    old.client.execute_command("ACL", "SETUSER", "default", "-replicaof", "-slaveof")  # as if cut off from Sentinel
    group.fail_over()
    wait_until(lambda: len(set(group.client.zrange(redis_keys.LEASES, 0, -1)) - names) == 2, "both processes to move")
    assert old.client.info("replication")["role"] == "master"
    now.assert_recovers()

    group.sentinel.kill()
    until = time.monotonic() + 1
    while time.monotonic() < until:  # over three of the checks with Sentinel
        assert listen(now.stack.url, story := Story()).flaws(story) == {}
