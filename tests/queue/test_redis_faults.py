"""A script that fails, a clock that is set back, and a Redis of the wrong kind."""

import threading

import pytest

from llm_server.queue import redis_keys
from tests.records.helpers import run
from tests.support.clients import events, text_of
from tests.support.processes import RedisServer
from tests.support.scripted import counting
from tests.support.waiting import free_port, wait_until

HOUR_MS = 3_600_000


def test_a_script_that_fails_for_one_client_disturbs_no_other(rig):
    backend, may_finish = rig.backend(), threading.Event()
    backend.script = lambda call: call.count(before_token=lambda number: number == 1 and call.wait(may_finish))
    stack = rig.stack(backend, failover=False, keys=[{"name": name, "key": name} for name in ("ann", "bob")])
    bystander = stack.chat(stream=True, key="ann")
    stack.redis.client.set(redis_keys.WAITING_OF + "key:bob", "not a sorted set")
    assert [stack.chat(key="bob").status_code for _ in range(3)] == [503] * 3
    may_finish.set()
    assert text_of(events(bystander)) == counting(3)
    assert stack.logs.count("The script submit failed") == 1
    assert "Connected to Redis" not in stack.logs


def set_the_clock_back_an_hour(client):
    """Redis's own clock cannot be set, so every time that it has stored is moved an hour ahead instead."""
    client.eval(
        """
        local latest, set_back = string.match(redis.call('GET', KEYS[1]), '(%d+) (%d+)')
        redis.call('SET', KEYS[1], string.format('%.0f %d', latest + ARGV[1], set_back))
        for _, process in ipairs(redis.call('ZRANGE', KEYS[2], 0, -1)) do
          redis.call('ZINCRBY', KEYS[2], ARGV[1], process)
        end
        for _, key in ipairs({KEYS[3], KEYS[4]}) do
          for _, member in ipairs(redis.call('ZRANGE', key, 0, -1)) do redis.call('ZINCRBY', key, ARGV[1], member) end
        end
        """,
        *(4, redis_keys.CLOCK, redis_keys.LEASES, redis_keys.WINDOW_ENDS, redis_keys.HEARTBEATS, HOUR_MS),
    )


def test_a_clock_that_is_set_back_lengthens_no_rate_window_and_no_lease(rig):
    stack = rig.stack(rig.backend(), limits={"requests_per_minute": 1})
    assert stack.chat().ok
    set_the_clock_back_an_hour(stack.redis.client)
    assert 1 <= int(stack.chat().headers["Retry-After"]) <= 60
    stack.daemons[0].kill()
    wait_until(lambda: stack.backends_up() == 0, "the dead daemon's lease to end")


@pytest.fixture
def redis_cluster(tmp_path):
    """Two nodes. The first, which is the one to name, holds none of the proxy's keys."""
    ports = [free_port(), free_port()]
    nodes = [RedisServer(tmp_path, "--cluster-enabled", "yes", "--cluster-port", port) for port in ports]
    nodes[0].client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 9)
    nodes[1].client.execute_command("CLUSTER", "ADDSLOTSRANGE", 10, 16383)
    nodes[0].client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[1].port, ports[1])
    wait_until(lambda: "cluster_state:ok" in str(nodes[0].client.execute_command("CLUSTER", "INFO")), "the cluster", 60)
    yield nodes[0]
    for node in nodes:
        node.kill()


def test_a_redis_cluster_is_named_as_unsupported(rig, redis_cluster):
    stack = rig.stack(rig.backend(), redis=redis_cluster, ready=False)
    words = "This is a Redis Cluster, which is not supported"
    for process in (*stack.fronts, *stack.daemons):
        wait_until(lambda process=process: words in process.log, "the log to say why", 60)
    assert words in run(stack.path, "check", "--probe", succeeds=False).output
    assert words in run(stack.path, "keys", "list", succeeds=False).output
