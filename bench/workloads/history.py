"""What a busy week takes up in the request history, and what searching it costs. No proxy runs."""

import math
import random
import tempfile
import time
from pathlib import Path

from bench.workloads.base import OURS, Bound, Workload
from llm_server.accounts.records import history
from llm_server.accounts.records.store import Store
from llm_server.protocol import jsonio
from llm_server.settings.model import History
from llm_server.telemetry.history import Query, Request, read, search
from tests.support.processes import RedisServer

REQUESTS, PEOPLE = 100_000, 500
KEPT, MEGABYTES = "Requests kept", "Redis's memory, MB"


def entry(chance):
    """Of a person behind a front end, who has the most names."""
    person, waited, ran = chance.randrange(PEOPLE), round(chance.expovariate(1), 3), round(chance.uniform(1, 60), 3)
    name, prompt, waits = f"Student Number{person}", chance.randrange(100_000), {"slot": waited}
    user_id = f"user:webui/{random.Random(person).randbytes(8).hex()}"
    traits = ["key:webui", 1, [None, 32], "person", prompt, 4 * prompt, 9000, chance.randbytes(12).hex(), prompt, 1, 1]
    return Request(
        *(chance.randbytes(12).hex(), None, round(time.time() - waited - ran, 3), "key:webui", "10.20.30.40", "webui"),
        *(name, user_id, f"s{person}@uni.example", "physics", "qwen3-coder-30b", "gpu1", None, 0, "ok", 200, None),
        *(round(waited + ran, 3), waited, waits, round(waited + 0.3, 3), prompt, prompt // 2, chance.randrange(2000)),
        *(False, 1, 0, [["gpu1", waited, ran, "ok", 200, waits]], traits),
    )


def seconds_of(work):
    began = time.monotonic()
    work()
    return time.monotonic() - began


async def busy_week(_open_load, requests=REQUESTS):
    with tempfile.TemporaryDirectory() as folder:
        redis, chance = RedisServer(Path(folder)), random.Random(1)
        try:
            store, before = Store(redis.url, 10), redis.client.info("memory")["used_memory"]
            for number in range(1, requests + 1):
                history.add(store, "front", number, [("ok", jsonio.dumps(entry(chance)))], History())
            nobody = Query(["ok"], {}, ["nobody"], None, 0, 0, math.inf, None, 50)
            return {
                KEPT: sum(1 for _ in read(store, 0)),
                MEGABYTES: (redis.client.info("memory")["used_memory"] - before) / 2**20,
                "Finding a person, s": seconds_of(lambda: search(store, nobody._replace(words=["student", "number1"]))),
                "Searching in vain, s": seconds_of(lambda: search(store, nobody)),
            }
        finally:
            redis.kill()


WORKLOADS = (
    Workload(
        "history",
        "A week of history",
        f"{REQUESTS:,} requests of {PEOPLE} people are stored under the default settings. Each is written alone, "
        "which compresses worst.",
        None,
        busy_week,
        lambda results: [
            results.at_worst(KEPT, Bound(least=REQUESTS)),
            results.at_worst(MEGABYTES, Bound(most=History().max_mb)),
        ],
        (OURS,),
        repeats=1,
        is_in_process=True,
    ),
)
