"""Each fault takes the cluster and a random generator, does its damage, and undoes it.

Faults with different targets overlap.
"""

import contextlib
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random
from urllib.parse import urlsplit

import psutil
import requests

from tests.failures.chaos import other_endpoints
from tests.support.scripted import HungUp
from tests.support.waiting import wait_until


def kill_engine(cluster, random):
    engine = random.choice(cluster.engines)
    engine.stop()
    time.sleep(random.uniform(0.1, 1.5))
    engine.start()


def kill_only_engine(cluster, random):
    """For long enough that requests fall back."""
    cluster.fragile.stop()
    time.sleep(random.uniform(1, 3))
    cluster.fragile.start()


def kill_started_engine(cluster, random):
    cluster.on_demand.kill_engine()


def hang_engine(cluster, random):
    _trouble(cluster, random, lambda call: call.wait(), random.uniform(0.5, 1.5))


def fail_requests(cluster, random):
    """It passes its health checks, but refuses, garbles or cuts short every reply."""

    def refuse(call):
        call.reset() if call.body.get("stream") else call.json({"error": {"message": "overloaded"}}, 503)

    spoil = random.choice([refuse, lambda call: call.write(b"data: <html>\n\n"), _end_early])

    def trouble(call):
        (refuse if call.path in other_endpoints.PATHS else spoil)(call)  # opaque bytes would rightly be passed on
        raise HungUp

    _trouble(cluster, random, trouble, random.uniform(0.3, 1))


def _end_early(call):
    call.write(b": nothing more\n\n")
    call.end(marker=False)


def _trouble(cluster, random, trouble, seconds):
    engine = random.choice(cluster.engines)
    engine.trouble = trouble
    time.sleep(seconds)
    engine.trouble = None


def kill_worker(cluster, random):
    """It comes back through either front."""
    cluster.worker.kill()
    cluster.link.target = urlsplit(random.choice(cluster.stack.fronts).url).port
    cluster.worker.start()


def restart_worker(cluster, random):
    _restart(cluster, cluster.worker)


def silence_worker(cluster, random):
    cluster.link.is_silent = True
    time.sleep(random.uniform(0.3, 1))
    cluster.link.is_silent = False


def kill_daemon(cluster, random):
    daemon = cluster.stack.daemons[1]
    daemon.kill()
    daemon.start()


def restart_daemon(cluster, random):
    _restart(cluster, cluster.stack.daemons[1])


def freeze_daemon(cluster, random):
    daemon = max(cluster.stack.daemons, key=cluster.is_working)
    with _frozen_daemon(cluster, daemon):
        time.sleep(random.uniform(0.2, 1.6) * cluster.lease)


def give_the_second_daemon_work(cluster):
    """The first daemon lives through the run, so that its memory can be watched. A freeze moves its work."""
    first, second = cluster.stack.daemons
    if not cluster.is_working(second):
        with _frozen_daemon(cluster, first):
            wait_until(lambda: cluster.is_working(second), "the second daemon to take over", 60)
        cluster.check_every_slot_fills()


@contextlib.contextmanager
def _losing_data(cluster):
    cluster.data_losses += 1
    yield
    cluster.data_losses += 1


@contextlib.contextmanager
def _frozen_daemon(cluster, daemon):
    process = psutil.Process(daemon.popen.pid)
    with _frozen(daemon):
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED, "it to stop, and so open no more connections")
        cluster.excuse_connections(daemon)
        yield
        frozen_calls = cluster.excused_calls()
    wait_until(lambda: not any(call.is_open and not call.proxy_has_left for call in frozen_calls), "it to hang up", 60)
    cluster.frozen_ports = set()


def kill_front(cluster, random):
    front = cluster.stack.fronts[1]
    cluster.front_kills += 1
    front.kill()
    front.start()
    wait_until(lambda: requests.get(front.url + "/health", timeout=5).ok, "the front to start", 60)
    cluster.front_kills += 1


def restart_front(cluster, random):
    _restart(cluster, cluster.stack.fronts[1])


def freeze_front(cluster, random):
    with _frozen(random.choice(cluster.stack.fronts)):
        time.sleep(random.uniform(0.2, 1.6) * cluster.lease)


def _restart(cluster, process):
    if status := process.terminate(60):
        cluster.violations.append(f"a process ended with status {status} after SIGTERM")
    process.start()


def restart_redis(cluster, random):
    with _losing_data(cluster):
        cluster.redis.master.kill()
        time.sleep(random.uniform(0, 1))
        cluster.redis.master.start()


def freeze_redis(cluster, random):
    with _frozen(cluster.redis.master):
        time.sleep(random.uniform(0.2, 1.3) * cluster.lease)


def fill_redis(cluster, random):
    cluster.redis.client.config_set("maxmemory", 1)
    time.sleep(random.uniform(0.3, 1))
    cluster.redis.client.config_set("maxmemory", 0)


def fail_over_redis(cluster, random):
    with _losing_data(cluster):  # what the old master accepted last
        cluster.redis.fail_over()
        time.sleep(random.uniform(0, 1))
        cluster.redis.replica.client.replicaof("127.0.0.1", cluster.redis.master.port)  # sooner than Sentinel would


def dawdle(cluster, random):
    """Idle sockets, and requests that never arrive whole."""
    parts, head = urlsplit(random.choice(cluster.stack.fronts).url), b"POST /v1/completions HTTP/1.1\r\n"
    with contextlib.ExitStack() as sockets:
        for opening in (b"", head, head + b"Host: localhost\r\nContent-Length: 9\r\n\r\n{") * 20:
            sockets.enter_context(socket.create_connection((parts.hostname, parts.port), 30)).sendall(opening)
        time.sleep(0.5)


@contextlib.contextmanager
def _frozen(process):
    process.signal_group(signal.SIGSTOP)
    try:
        yield
    finally:
        process.signal_group(signal.SIGCONT)


TARGETS = (
    (kill_engine, hang_engine, fail_requests),
    (kill_only_engine, kill_started_engine),
    (kill_worker, restart_worker, silence_worker),
    (kill_daemon, restart_daemon, freeze_daemon),
    (kill_front, restart_front, freeze_front, dawdle),
    (restart_redis, freeze_redis, fill_redis, fail_over_redis),
)
FAULTS = tuple(fault for faults in TARGETS for fault in faults)
MOST_AT_ONCE = 3


def rounds(random):
    """Yields sets of faults with different targets, for ever. Each fault comes once before any comes again."""
    while True:
        decks = [random.sample(faults, len(faults)) for faults in TARGETS]
        while decks := [deck for deck in decks if deck]:
            yield [deck.pop() for deck in random.sample(decks, min(len(decks), random.randint(2, MOST_AT_ONCE)))]


def strike(cluster, faults, random):
    """Runs the faults together, each beginning within half a second."""
    if {kill_daemon, restart_daemon} & {*faults}:
        give_the_second_daemon_work(cluster)

    def run(fault, own_random):
        time.sleep(own_random.uniform(0, 0.5))
        fault(cluster, own_random)

    with ThreadPoolExecutor(MOST_AT_ONCE) as pool:
        list(pool.map(run, faults, [Random(random.random()) for _ in faults]))
