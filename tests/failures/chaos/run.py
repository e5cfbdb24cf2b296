"""One chaos run: overlapping faults in a seeded order, and the checks after each round and at the end."""

import collections
import contextlib
import re
import time
from dataclasses import dataclass
from random import Random

from llm_server.queue import redis_keys
from tests.failures.chaos import on_demand, other_endpoints
from tests.failures.chaos.cluster import FRAGILE, KEYS, Cluster
from tests.failures.chaos.crowd import Crowd
from tests.failures.chaos.faults import rounds, strike
from tests.failures.chaos.lasting import KINDS, LastingWork
from tests.failures.listeners import DIALECTS
from tests.failures.stories import SECRET
from tests.support.waiting import wait_until

LEAST_WHOLE = 0.999
MOST_ESTIMATED = 0.005  # far fewer than are continued, so that a wrong count at the seam shows
MOST_GROWTH_MB = 5  # from a quarter of the way to the end
FEATURES = (*DIALECTS, *other_endpoints.PATHS, *on_demand.MODELS, FRAGILE, *KEYS, "reasoning")


@dataclass
class Report:
    seconds: float
    faults: dict
    replies: dict
    errors: dict
    lasting: dict  # how batches and stored and background responses ended
    megabytes: list  # after each round
    keys_left: int
    violations: list
    paused: int  # requests that gave up their slot at least once
    overflowed: int  # attempts at the hosted API
    whole_by_feature: dict  # since the faults began

    @property
    def share_whole(self):
        """Of the accepted, valid requests whose client and front stayed alive."""
        left_out = ("not accepted", "over quota", "client left", "front killed", "engine's 400")
        whole = self.replies["whole"] + self.replies["whole, prompt estimated"]
        return whole / sum(count for name, count in self.replies.items() if name not in left_out)

    @property
    def early_megabytes(self):
        """A quarter of the way, but not before the third round: the heap takes a few faults to reach its height."""
        return self.megabytes[: max(2, len(self.megabytes) // 4) + 1][-1]

    def shortfalls(self):
        early, last = self.early_megabytes, self.megabytes[-1]
        grown = [name for name in last if last[name] > early[name] + MOST_GROWTH_MB]
        found = self.violations + [f"the {name} grew from {early[name]} to {last[name]} MB" for name in grown]
        if self.replies["whole, prompt estimated"] > MOST_ESTIMATED * self.replies["whole"]:
            found.append(f"too many replies miscounted their prompt: {self.replies}")
        found += [f"no {kind} ended whole: {self.lasting}" for kind in KINDS if f"{kind} whole" not in self.lasting]
        found += [f"{name} was starved" for name in FEATURES if not self.whole_by_feature[name]]
        return found + [f"only {self.share_whole:.2%} ended whole: {self.errors}"] * (self.share_whole < LEAST_WHOLE)


def run(folder, seed, lease, faults, requests=0, say=lambda line: None):
    """Goes on until it has had that many faults and accepted requests."""
    random, done, megabytes = Random(seed), collections.Counter(), []
    with contextlib.closing(Cluster(folder, lease)) as cluster:
        cluster.stack.wait_ready()
        began, next_rounds = time.monotonic(), rounds(random)
        with LastingWork(cluster, seed) as lasting, Crowd(cluster, seed) as crowd:
            wait_until(lambda: all(crowd.whole[name] for name in FEATURES), "every feature to have served", 180)
            before_faults = crowd.whole.copy()
            while done.total() < faults or crowd.accepted < requests:
                time.sleep(random.uniform(1, 2))
                together, known = next(next_rounds), len(cluster.violations)
                strike(cluster, together, random)
                cluster.check_every_slot_fills()
                done.update(names := [fault.__name__ for fault in together])
                megabytes.append(cluster.megabytes())
                for index in range(known, len(cluster.violations)):
                    cluster.violations[index] = f"{names}: {cluster.violations[index]}"
                progress = f"{time.monotonic() - began:4.0f} s {crowd.accepted:6} requests"
                say("\n".join([f"{progress} {megabytes[-1]} {' + '.join(names)}", *cluster.violations[known:]]))
        took = time.monotonic() - began
        _check_what_remains(cluster)
        keys_left = cluster.redis.client.dbsize()
        paused = len(re.findall(r" pauses=[1-9]", cluster.stack.logs))
        return Report(
            took,
            dict(done),
            crowd.counts,
            dict(crowd.errors),
            dict(lasting.counts),
            megabytes,
            keys_left,
            cluster.violations,
            paused,
            cluster.hosted.answered,
            crowd.whole - before_faults,
        )


def _has_only_live_processes(client):
    """Two daemons and three web processes, each of which may have held the worker."""
    roles = collections.Counter(name.partition(b"-")[0] for name in client.zrange(redis_keys.LEASES, 0, -1))
    are_right = (roles[b"daemon"], roles[b"front"]) == (2, 3) and 1 <= roles[b"holder"] <= 3
    return are_right and len(client.keys(redis_keys.INBOX + "*")) == roles.total()


def _check_what_remains(cluster):
    client = cluster.redis.client
    try:
        cluster.stack.wait_idle()
        wait_until(lambda: _has_only_live_processes(client), "each live process to have one inbox and one lease")
    except AssertionError as error:
        cluster.violations.append(str(error))
    cluster.on_demand.check_what_remains()
    logs = cluster.stack.logs + cluster.worker.log + "".join(server.log for server in cluster.redis.servers)
    for word in (SECRET, "Traceback"):
        if word in logs:
            cluster.violations.append(f"a log holds {word!r}: {logs[max(0, logs.index(word) - 200) :][:3000]}")
