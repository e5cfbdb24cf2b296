"""What a change to the records costs on a small site and on a large one."""

import math
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import psutil

from bench.seed_records import KEYS, PEOPLE, ROWS, seed
from bench.workloads.base import OURS, Bound, Check, Workload, ratio
from tests.front.sign_on.people import Person
from tests.records.helpers import ADMIN_KEY, admin
from tests.support.processes import RedisServer
from tests.support.stack import Stack
from tests.support.waiting import wait_until

SIGN_INS, SECONDS, CHANGES = 200, 20, 50
SIZES = {"Small": 100, "Large": 1}  # what the large site's numbers are divided by
FAILED, SIGN_IN, PAGE = "sign-ins that failed", "a sign-in and a new key, ms", "a person's page, ms"
CHANGE, CPU = "an admin's change, ms", "CPU for a change, ms"
SETTINGS = {
    "admin_key": ADMIN_KEY,
    "trusted_proxies": ["127.0.0.1"],
    "sign_on": {"headers": {"user": "Remote-User"}, "allow": "*"},
}


def sign_in(stack, number, due):
    """A new person signs in, makes a key and opens their page. Returns the seconds of both, or None for a failure."""
    time.sleep(max(0, due - time.monotonic()))
    person, front = Person(stack), number % len(stack.fronts)
    person.call("GET", "account/sign-in", headers={"Remote-User": f"new-{number}"}, front=front)
    has_key, changed = person.ask_for_key(front=front).ok, time.monotonic()
    works = has_key and person.me(front=front).json().get("keys")
    return (changed - due, time.monotonic() - changed) if works else None


def changes_by_the_admin(stack, number):
    """The seconds of each."""
    name = f"key-{number}"
    for method, path, body in (
        ("POST", "keys", {"name": name, "group": "class-0"}),
        ("PATCH", f"keys/{name}", {"priority": 1}),
        ("POST", f"keys/{name}/rotate", {}),
        ("POST", "bans", {"client": f"key:{name}"}),
        ("DELETE", f"keys/{name}", None),
    ):
        began = time.monotonic()
        admin(stack, method, path, body).raise_for_status()
        yield time.monotonic() - began


def cpu_seconds(stack):
    roots = [psutil.Process(process.popen.pid) for process in (*stack.fronts, stack.redis)]
    return sum(sum(each.cpu_times()[:2]) for root in roots for each in (root, *root.children(recursive=True)))


def measure_site(folder, divisor, scale):
    redis = RedisServer(folder)
    seed(redis.url, *(int(count * scale / divisor) for count in (KEYS, PEOPLE, ROWS)))
    stack = Stack(folder, [], fronts=2, daemons=0, redis=redis, **SETTINGS)
    try:
        for front in range(2):
            wait_until(lambda front=front: admin(stack, "GET", "bans", front=front).ok, "the fronts", 60)
        cpu = cpu_seconds(stack)
        changes = [seconds for number in range(CHANGES) for seconds in changes_by_the_admin(stack, number)]
        cpu, start, count = cpu_seconds(stack) - cpu, time.monotonic(), int(SIGN_INS * scale)
        with ThreadPoolExecutor(count) as pool:
            took = list(pool.map(lambda n: sign_in(stack, n, start + n * SECONDS / SIGN_INS), range(count)))
    finally:
        stack.close()
    return {
        FAILED: took.count(None),
        SIGN_IN: 1000 * median(seconds[0] if seconds else math.inf for seconds in took),
        PAGE: 1000 * median(seconds[1] if seconds else math.inf for seconds in took),
        CHANGE: 1000 * median(changes),
        CPU: 1000 * cpu / len(changes),
    }


async def measure(_open_load, scale):
    figures = {}
    for size, divisor in SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            figures |= {f"{size}: {name}": value for name, value in measure_site(Path(folder), divisor, scale).items()}
    return figures


def checks(results):
    def growth(figure):
        return lambda: ratio(results.median(f"Large: {figure}"), results.median(f"Small: {figure}"))

    grown = [Check(f"Large over small: {figure}", growth(figure), Bound(most=1.5)) for figure in (CHANGE, CPU, SIGN_IN)]
    return [results.at_worst(f"Large: {FAILED}", Bound(most=0)), *grown]


WORKLOADS = (
    Workload(
        "changes",
        "Changes to the records",
        f"The large site has {KEYS:,} keys and members, {PEOPLE:,} people and {ROWS:,} rows of usage, and the small "
        f"one a hundredth of that. On two fronts, the admin makes, edits, rotates, bans and revokes {CHANGES} keys. "
        f"Then {SIGN_INS} people sign in within {SECONDS} s, and each makes a key and opens their page, which searches "
        "the last 30 days of usage. The CPU time is the fronts' and Redis's.",
        None,
        measure,
        checks,
        (OURS,),
        repeats=1,
        is_in_process=True,
        most_seconds=900,
        prepare=lambda options: {"scale": options["scale"]},
    ),
)
