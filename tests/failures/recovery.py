"""Measures how long a stream stalls for each failure, at default settings: `python -m tests.failures.recovery`."""

import contextlib
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.failures.listeners import listen
from tests.failures.sentinels import SentinelGroup
from tests.failures.stories import Engine, Story
from tests.support.stack import Stack
from tests.support.waiting import wait_until

AWAY_SECONDS = 5


def engine_killed(stack, busy):
    busy.stop()


def only_engine_back_after_5_s(stack, busy):
    for engine in stack.engines:
        engine.stop()
    time.sleep(AWAY_SECONDS)
    busy.start()


def daemon_killed(stack, busy):
    stack.daemons[0].kill()


def daemon_frozen(stack, busy):
    stack.daemons[0].signal_group(signal.SIGSTOP)


def daemon_stopped(stack, busy):
    stack.daemons[0].popen.terminate()


def front_killed(stack, busy):
    """Its client is gone, so this one times the slot."""
    stack.fronts[0].kill()
    killed = time.monotonic()
    wait_until(lambda: not any(backend["busy"] for backend in stack.backends()))
    return time.monotonic() - killed


def redis_back_empty_after_5_s(stack, busy):
    stack.redis.master.kill()
    time.sleep(AWAY_SECONDS)
    stack.redis.master.start()


def redis_frozen_for_5_s(stack, busy):
    stack.redis.master.signal_group(signal.SIGSTOP)
    time.sleep(AWAY_SECONDS)
    stack.redis.master.signal_group(signal.SIGCONT)


def master_killed_with_down_after_5_s(stack, busy):
    stack.redis.master.kill()


def sentinel_told_to_fail_over(stack, busy):
    stack.redis.fail_over()


def measure(failure, folder):
    with contextlib.ExitStack() as cleanup, ThreadPoolExecutor(1) as pool:
        engines = [Engine(pace=0.05).start() for _ in range(2)]
        down_after_ms = AWAY_SECONDS * 1000 if failure is master_killed_with_down_after_5_s else 600_000
        redis = SentinelGroup(folder, down_after_ms=down_after_ms)
        stack = Stack(folder, engines, slots=1, redis=redis, timeouts={"lease": 10})
        for stop in (stack.close, *(engine.stop for engine in engines)):
            cleanup.callback(stop)
        stack.engines = engines
        stack.wait_ready().add_daemon()
        wait_until(lambda: len(redis.client.keys("*:inbox:*")) == 3, "the second daemon")
        redis.wait_for_replica()
        story = Story(400 if failure is front_killed else 160)
        reply = pool.submit(listen, stack.url, story)
        busy = wait_until(lambda: next((engine for engine in engines if engine.open_calls), None))
        time.sleep(0.5)
        if seconds := failure(stack, busy):
            return seconds
        assert reply.result().flaws(story) == {}
        return reply.result().longest_silence


if __name__ == "__main__":
    for each in (
        *(engine_killed, only_engine_back_after_5_s, daemon_killed, daemon_frozen, daemon_stopped, front_killed),
        *(redis_back_empty_after_5_s, redis_frozen_for_5_s),
        *(master_killed_with_down_after_5_s, sentinel_told_to_fail_over),
    ):
        with tempfile.TemporaryDirectory() as name:
            print(f"{each.__name__.replace('_', ' '):40}{measure(each, Path(name)):5.2f} s", flush=True)
