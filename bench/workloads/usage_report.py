"""What `llm-server usage` costs over a year of records. No proxy runs."""

import json
import re
import resource
import subprocess
import sys
import tempfile
from datetime import date, timedelta
from pathlib import Path

from bench.workloads.base import OURS, Workload
from llm_server.accounts.records import migration, redis_keys
from llm_server.accounts.records.store import Store
from tests.support.installs import REPOSITORY
from tests.support.processes import RedisServer

LAST_DAY, DAYS = date(2026, 6, 15), 365  # the middle of a month, so that the year starts in the middle of one too
KEYS, MODELS = 1000, ("llama-3-70b", "qwen-coder")
COMMAND = """
import atexit, sys
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
from llm_server.cli import main
main()
"""


def store_a_year(redis):
    """As rows of format 1, which the migration then sums: far quicker than recording each request."""
    redis.client.hset(redis_keys.META, "format", 1)
    for back in range(DAYS):
        day = (LAST_DAY - timedelta(back)).isoformat()
        rows = {
            json.dumps([f"student-{key:04}@uni.example", model]): f"{key % 40 + 1} {key * 97 + back} {key * 31} 0 0"
            for key in range(KEYS)
            for model in MODELS
        }
        redis.client.hset(redis_keys.USAGE + day, mapping=rows)
        redis.client.sadd(redis_keys.DAYS, day)
    migration.migrate(Store(redis.url, 10))


def cpu_seconds(redis):
    """Of Redis, and of the commands that have ended."""
    server, commands = redis.client.info("cpu"), resource.getrusage(resource.RUSAGE_CHILDREN)
    return server["used_cpu_user"] + server["used_cpu_sys"] + commands.ru_utime + commands.ru_stime


def cost_of_report(title, redis, config, by, rows):
    period = ["--since", str(LAST_DAY - timedelta(DAYS - 1)), "--until", str(LAST_DAY)]
    command = [sys.executable, "-c", COMMAND, "usage", "--config", config, "--csv", "--by", by, *period]
    before = cpu_seconds(redis)
    finished = subprocess.run(command, cwd=REPOSITORY, capture_output=True, check=True)
    if (printed := len(finished.stdout.splitlines()[1:])) != rows:
        raise RuntimeError(f"the report by {by} has {printed} rows, not {rows}")
    megabytes = int(re.search(rb"VmHWM:\s*(\d+)", finished.stderr)[1]) * 1024 / 1e6
    return {f"{title}: CPU, s": cpu_seconds(redis) - before, f"{title}: peak memory, MB": megabytes}


async def usage_report(_open_load):
    with tempfile.TemporaryDirectory() as folder:
        redis, config = RedisServer(Path(folder)), Path(folder, "config.yml")
        try:
            config.write_text(f"records_url: {redis.url}\ndata_dir: data\n")
            figures = cost_of_report("With nothing stored", redis, config, "key", rows=0)
            store_a_year(redis)
            figures |= cost_of_report("By key", redis, config, "key", rows=KEYS)
            return figures | cost_of_report("By day", redis, config, "day", rows=DAYS)
        finally:
            redis.kill()


WORKLOADS = (
    Workload(
        "usage-report",
        "Usage reports",
        f"`llm-server usage` sums a year of {KEYS:,} keys, each of which used two models every day. The CPU time is "
        "that of the command and Redis together.",
        None,
        usage_report,
        lambda results: [],
        (OURS,),
        repeats=1,
        is_in_process=True,
    ),
)
