"""What `llm-server usage`, `backup` and `restore` cost over a year of records. No proxy runs."""

import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from datetime import date, timedelta
from pathlib import Path

from bench import seed_records
from bench.workloads.base import OURS, Bound, Check, Workload
from llm_server.accounts.records import migration, periods, redis_keys
from llm_server.accounts.records.store import Store
from tests.support.installs import REPOSITORY
from tests.support.processes import RedisServer

LAST_DAY, DAYS = date(2026, 6, 15), 365  # the middle of a month, so that the year starts in the middle of one too
KEYS, MODELS = 1000, ("llama-3-70b", "qwen-coder")
SIZES = {"a tenth of the rows": 0.1, "all rows": 1}
LONGEST_CALL = "Longest call in Redis, s"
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


def cost_of_command(title, redis, config, *words):
    """Its figures, and the lines that it printed."""
    command = [sys.executable, "-c", COMMAND, *words, "--config", config]
    before, began = cpu_seconds(redis), time.monotonic()
    with tempfile.TemporaryFile() as printed:
        finished = subprocess.run(command, cwd=REPOSITORY, stdout=printed, stderr=subprocess.PIPE, check=True)
        figures = {f"{title}: time, s": time.monotonic() - began, f"{title}: CPU, s": cpu_seconds(redis) - before}
        figures[f"{title}: peak memory, MB"] = int(re.search(rb"VmHWM:\s*(\d+)", finished.stderr)[1]) * 1024 / 1e6
        printed.seek(0)
        return figures, sum(1 for _ in printed)


def cost_of_report(title, redis, config, by, rows, last_day=LAST_DAY):
    period = ["--since", str(last_day - timedelta(DAYS - 1)), "--until", str(last_day)]
    figures, lines = cost_of_command(title, redis, config, "usage", "--csv", "--by", by, *period)
    if lines - 1 != rows:
        raise RuntimeError(f"the report by {by} has {lines - 1} rows, not {rows}")
    return figures


async def large_records(_open_load, scale):
    figures, today = {}, date.fromisoformat(periods.current()[0])
    for size, share in SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            redis, config, file = RedisServer(Path(folder)), Path(folder, "config.yml"), Path(folder, "backup.json")
            try:
                config.write_text(f"records_url: {redis.url}\ndata_dir: data\n")
                rows = round(seed_records.ROWS * share * scale)
                seed_records.seed(redis.url, round(seed_records.KEYS * scale), round(seed_records.PEOPLE * scale), rows)
                redis.client.config_set("slowlog-log-slower-than", 1000)
                redis.client.config_set("slowlog-max-len", 10**5)
                redis.client.slowlog_reset()
                figures |= cost_of_report(f"Export, {size}", redis, config, "day,user", rows, today)
                figures |= cost_of_command(f"Backup, {size}", redis, config, "backup", file)[0]
                redis.client.flushall(asynchronous=True)
                figures |= cost_of_command(f"Restore, {size}", redis, config, "restore", file)[0]
                calls = redis.client.slowlog_get(10**5)
                figures[f"{LONGEST_CALL}, {size}"] = max((call["duration"] for call in calls), default=0) / 1e6
                cost_of_report("", redis, config, "day,user", rows, today)  # which fails unless every row is back
            finally:
                redis.kill()
    return figures


def large_records_checks(results):
    few, many = SIZES
    for command in ("Export", "Backup", "Restore"):

        def growth(command=command):
            before, after = (results.median(f"{command}, {size}: peak memory, MB") for size in (few, many))
            return after / before

        yield Check(f"{command}: memory with {many} over that with {few}", growth, Bound(most=1.2))
    yield results.at_worst(f"{LONGEST_CALL}, {many}", Bound(most=0.5))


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
    Workload(
        "large-records",
        "Export, backup and restore",
        f"The records have {seed_records.KEYS:,} keys and members, {seed_records.PEOPLE:,} people and "
        f"{seed_records.ROWS:,} rows of usage. The export is a year by day and person. Where the queue shares the "
        "records' Redis, the longest call there is how long streams are silent.",
        None,
        large_records,
        large_records_checks,
        (OURS,),
        repeats=1,
        is_in_process=True,
        prepare=lambda options: {"scale": options["scale"]},
        most_seconds=1200,
    ),
)
