"""What a request costs Redis in the scheduler's scripts, as priorities and models grow. No proxy runs."""

import itertools
import tempfile
from pathlib import Path
from statistics import median

from bench.workloads.base import OURS, Bound, Check, Workload
from llm_server.queue import redis_keys
from llm_server.queue.messages import BackendFacts, Job, Limits
from llm_server.queue.scripts import script
from tests.support.processes import RedisServer

SLOTS, WAITING, CLIENTS, ROUNDS, REQUESTS_PER_ROUND = 8, 400, 7, 15, 100
PLAIN = "One priority and one model, µs"
CASES = {PLAIN: (1, 1), "100 priorities, µs": (100, 1), "100 models, µs": (1, 100)}


class StandingQueue:
    """Each request that ends is followed by another, so that as many wait as before."""

    def __init__(self, redis, priorities, models):
        self._redis, self._priorities, self._models = redis, priorities, models
        self._numbers = itertools.count()
        self._scripts = {name: redis.script_load(script(name).source) for name in ("submit", "finish")}
        facts = BackendFacts(True, SLOTS, 0, {f"model-{n}": 4096 for n in range(models)}, {}, {"chat": True})
        for name, *arguments in (
            ("join", "front.1", 10**7, "epoch"),
            ("join", "daemon.1", 10**7, "epoch"),
            ("claim", "daemon.1", 10**7, "backend"),
            ("report_backend", "daemon.1", "backend", facts.encode(), "{}", 0),
        ):
            redis.eval(script(name).source, 0, *arguments)
        for number in range(SLOTS + WAITING):
            self._submit(-(number % priorities))

    def _submit(self, priority):
        number = next(self._numbers)
        client, model = f"client-{number % CLIENTS}", f"model-{number % self._models}"
        job = Job(f"{number}.1", client, "", model, priority, 0, "", "", 100, pausable="chat")
        arguments = job.encode("front.1", 100, False), Limits(weight=1, running=32).encode(), "x" * 100
        self._redis.evalsha(self._scripts["submit"], 0, *arguments)

    def microseconds_per_request(self):
        self._redis.config_resetstat()
        for _ in range(REQUESTS_PER_ROUND):
            job, priority = self._redis.zrange(redis_keys.RUNNING + "model-0", 0, 0, withscores=True)[0]
            self._redis.evalsha(self._scripts["finish"], 0, "daemon.1", job, 500)
            self._submit(int(priority))
        return self._redis.info("commandstats")["cmdstat_evalsha"]["usec"] / REQUESTS_PER_ROUND


async def script_time(_open_load):
    with tempfile.TemporaryDirectory() as folder:
        servers = [RedisServer(Path(folder)) for _ in CASES]
        try:
            queues = [StandingQueue(server.client, *case) for server, case in zip(servers, CASES.values(), strict=True)]
            rounds = [[queue.microseconds_per_request() for queue in queues] for _ in range(ROUNDS)]
        finally:
            for server in servers:
                server.kill()
    return dict(zip(CASES, map(median, zip(*rounds, strict=True)), strict=True))


def script_checks(results):
    for case in list(CASES)[1:]:
        label = f"{case.partition(',')[0]}, times the plain case"
        yield Check(label, lambda case=case: results.median(case) / results.median(PLAIN), Bound(most=2))


WORKLOADS = (
    Workload(
        "script-time",
        "Script time",
        f"Redis's time to admit and end a request, while {WAITING} from {CLIENTS} clients wait for {SLOTS} slots. "
        "They are spread evenly over the priorities, or over the models of the one backend.",
        None,
        script_time,
        script_checks,
        (OURS,),
        repeats=1,
    ),
)
