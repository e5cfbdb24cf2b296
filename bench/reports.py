"""CPU time and memory of `llm-server usage` over a year of 1,000 keys, before and after the records are migrated."""

import argparse
import json
import re
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import date, timedelta
from pathlib import Path

from llm_server.records import ledger, migration, redis_keys
from llm_server.records.store import Store
from tests.support.installs import REPOSITORY
from tests.support.processes import RedisServer

LAST_DAY, DAYS = date(2026, 6, 15), 365  # the middle of a month, so that the year starts in the middle of one too
MODELS = ("llama-3-70b", "qwen-coder")
COMMAND = """
import atexit, sys
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
from llm_server.cli import main
main()
"""


def write_format_1(client, keys):
    client.hset(redis_keys.META, "format", 1)
    for back in range(DAYS):
        day = (LAST_DAY - timedelta(back)).isoformat()
        rows = {
            json.dumps([f"student-{key:04}@uni.example", model]): f"{key % 40 + 1} {key * 97 + back} {key * 31} 0 0"
            for key in range(keys)
            for model in MODELS
        }
        client.hset(redis_keys.USAGE + day, mapping=rows)
        client.sadd(redis_keys.DAYS, day)


def cpu_seconds(redis):
    """Of Redis, and of the commands that have ended. Unlike time on the clock, it holds on a busy machine."""
    server, commands = redis.client.info("cpu"), resource.getrusage(resource.RUSAGE_CHILDREN)
    return server["used_cpu_user"] + server["used_cpu_sys"] + commands.ru_utime + commands.ru_stime


def measure(redis, checkout, config, by, days, repeats):
    """The command's output, and its median seconds and peak megabytes."""
    period = ["--since", str(LAST_DAY - timedelta(days - 1)), "--until", str(LAST_DAY)]
    command = [sys.executable, "-c", COMMAND, "usage", "--config", config, "--csv", "--by", by, *period]
    seconds, megabytes = [], []
    for _ in range(repeats):
        began = cpu_seconds(redis)
        finished = subprocess.run(command, cwd=checkout, capture_output=True, check=True)
        seconds.append(cpu_seconds(redis) - began)
        megabytes.append(int(re.search(rb"VmHWM:\s*(\d+)", finished.stderr)[1]) / 1024)
    return finished.stdout, statistics.median(seconds), statistics.median(megabytes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--earlier", type=Path, default=REPOSITORY, help="a checkout of 0.1.0 to read format 1 with")
    parser.add_argument("--keys", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that Redis is stopped too
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        redis, config = RedisServer(folder), folder / "config.yml"
        try:
            config.write_text(f"records_url: {redis.url}\ndata_dir: data\n")
            compare(redis, config, options)
        finally:
            redis.kill()


def compare(redis, config, options):
    idle = [measure(redis, checkout, config, "key", 1, options.repeats) for checkout in (options.earlier, REPOSITORY)]
    write_format_1(redis.client, options.keys)
    before = {by: measure(redis, options.earlier, config, by, DAYS, options.repeats) for by in ("key", "day")}
    store, began = Store(redis.url, 10), cpu_seconds(redis) + time.process_time()
    ledger.try_a_write(store)
    while migration.sum_a_day(store):
        pass
    seconds = cpu_seconds(redis) + time.process_time() - began
    print(f"{DAYS * options.keys * len(MODELS):,} rows, migrated with {seconds:.1f} s of CPU.\n")
    print("| Report | Format 1 | Format 2 |\n|---|---|---|")
    print(f"| No usage at all | {cell(idle[0])} | {cell(idle[1])} |")
    for by, old in before.items():
        new = measure(redis, REPOSITORY, config, by, DAYS, options.repeats)
        if new[0] != old[0]:
            sys.exit(f"The reports by {by} differ.")
        print(f"| `--by {by}` | {cell(old)} | {cell(new)} |")


def cell(result):
    return f"{result[1]:.2f} s, {result[2]:.0f} MB"


if __name__ == "__main__":
    main()
