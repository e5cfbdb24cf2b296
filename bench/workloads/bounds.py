"""Small requests that become large, and floods of large ones: each by itself, and all of them for an hour."""

import asyncio
import functools
import itertools
import json
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager
from statistics import median
from typing import NamedTuple

import openai
import redis

from bench.batch import Batch
from bench.client import fetch
from bench.deployment import Cluster
from bench.heavy_client import text
from bench.load import ANN, BOB, Caller, anonymous, until
from bench.targets.base import key_of
from bench.workloads.base import OURS, Bound, Check, Workload
from bench.workloads.isolation import LONGEST_SILENCE_SECONDS, admin_headers, heavy_client, memory_cap
from llm_server.queue import redis_keys
from llm_server.settings.model import Queue
from tests.support.installs import REPOSITORY

BUDGET_MB = Queue().max_mb * 1.048576
FLOODS, WAITS, IS_REFUSED = Caller("floods"), Caller("waits"), Caller("is-refused")
LIMITS = {
    ANN: {},
    BOB: {},
    FLOODS: {},
    WAITS: {"simultaneous_requests": 1},
    IS_REFUSED: {"simultaneous_requests": 1, "queued_requests": 0},
}
# The limits are the defaults. Two of the keys may run only one request, so that they can be kept waiting.
SETTINGS = {
    "limits": {},
    "queue": {},
    "keys": [{"name": caller.name, "key": key_of(caller), "limits": limits} for caller, limits in LIMITS.items()],
}
WAITING_SECONDS = 5
BACKGROUND_CPU = "2,000 waiting in the background: CPU, % of a core"
LEFT_IN_REDIS = "A full Redis: bodies left in it"
EVICTED = "Refused in the background: others' conversations lost"


class Row(NamedTuple):
    title: str
    load: str  # as bench/heavy_client.py names it
    caller: Caller | None = FLOODS  # None for the admin


ROWS = (
    Row("600 that continue 2 MB", "continuations"),
    Row("400 of those, waiting", "waiting-continuations", WAITS),
    Row("A long namespace", "namespace"),
    Row("490,000 tools", "tools"),
    Row("400,000 messages", "messages"),
    Row("The most that the limits allow", "most-allowed"),
    Row("600 bodies of 2 MB", "bodies"),
    Row("A full Redis", "full-redis"),
    Row("2,000 waiting in the background", "background", WAITS),
    Row("Refused in the background", "refused-background", IS_REFUSED),
    Row("A year's export", "export", None),
)


def sdk(deployment, caller):
    url = f"http://127.0.0.1:{deployment.ports[0]}/v1"
    return openai.AsyncOpenAI(base_url=url, api_key=key_of(caller), max_retries=0)


async def seed_records(deployment, scale):
    sizes = (
        f"--{name}={round(count * scale)}" for name, count in (("keys", 5000), ("people", 50_000), ("rows", 1.1e6))
    )
    command = (sys.executable, "-m", "bench.seed_records", f"redis://127.0.0.1:{deployment.redis_port}", *sizes)
    if await (await asyncio.create_subprocess_exec(*command, cwd=REPOSITORY, stdout=sys.stderr)).wait():
        raise RuntimeError("storing a year of usage failed")


@asynccontextmanager
async def at_their_limit(load, caller):
    """The caller's one running request is a long stream, so that their others wait."""
    client = load.client(caller)
    task = load.start(client.ask(100_000))

    async def has_begun():
        return client.tokens_received

    await until(has_begun, 30, "a long stream to begin")
    yield
    load.abandon(task, client)


@asynccontextmanager
async def nearly_full(server):
    server.config_set("maxmemory", server.info("memory")["used_memory"] + 20 * 2**20)
    yield
    server.config_set("maxmemory", 0)


async def play(load, server, row, scale):
    """Sends a row's requests, and returns any figure that is its own."""
    deployment, figures = load.deployment, {}
    headers = deployment.target.headers(row.caller) if row.caller else admin_headers(deployment)
    async with heavy_client(deployment.ports[0], row, scale, headers) as heavy, AsyncExitStack() as conditions:
        if row.caller in (WAITS, IS_REFUSED):
            await conditions.enter_async_context(at_their_limit(load, row.caller))
        if row.load == "full-redis":
            await conditions.enter_async_context(nearly_full(server))
        heavy.stdin.write(b"\n")
        if row.load == "waiting-continuations":
            await asyncio.sleep(WAITING_SECONDS)
            await conditions.aclose()
        if unanswered := int((await heavy.stdout.readline()).split()[0]):
            load.faults[f"{row.title}: no right answer"] += unanswered
        if row.load == "background":
            before = deployment.processes.cpu_seconds()
            await asyncio.sleep(WAITING_SECONDS)
            figures[BACKGROUND_CPU] = 100 * deployment.processes.cpu_seconds().since(before).total / WAITING_SECONDS
        if row.load == "full-redis":
            await asyncio.sleep(1)
            figures[LEFT_IN_REDIS] = len(server.keys(redis_keys.BLOB + "*"))
    return figures


async def measure_row(load, server, row, scale):
    deployment, silences = load.deployment, []
    # While Redis is full it refuses new requests, so there each bystander has one long stream.
    tokens = 3000 if row.load == "full-redis" else 100

    async def stream(client):
        while not load.stopping:
            reply = await client.ask_or_back_off(tokens)
            silences.append(reply.longest_silence if reply else float("inf"))

    if row.load == "export":
        await seed_records(deployment, scale)
    async with sdk(deployment, BOB) as bob:
        stored = [(await bob.responses.create(input=text(1e6 * scale, str(number)))).id for number in range(8)]
        await deployment.engines.control(token_seconds=0.02)
        for number in range(4):
            load.start(stream(load.client(anonymous(number))))
        await asyncio.sleep(1)
        idle, idle_redis = deployment.processes.peak_megabytes("web"), server.info("memory")["used_memory_peak"]
        figures = await play(load, server, row, scale)
        await deployment.engines.control(token_seconds=0)
        await load.finish()
        if row.load == "refused-background":
            found = await asyncio.gather(*map(bob.responses.retrieve, stored), return_exceptions=True)
            figures[EVICTED] = sum(isinstance(each, Exception) for each in found)
    return figures | {
        f"{row.title}: longest silence, s": max(silences),
        f"{row.title}: growth of the front, MB": deployment.processes.peak_megabytes("web") - idle,
        f"{row.title}: growth of Redis, MB": (server.info("memory")["used_memory_peak"] - idle_redis) / 1e6,
    }


async def each_row(open_load, scale):
    figures = {}
    for row in ROWS:
        room = {"responses": {"max_mb": 12 * scale}} if row.load == "refused-background" else {}
        async with open_load(Cluster(engines=1, slots=40, outside_redis=True, settings=SETTINGS | room)) as load:
            with redis.Redis(port=load.deployment.redis_port) as server:
                async with memory_cap(load.deployment.processes):
                    figures |= await measure_row(load, server, row, scale)
    return figures


def row_checks(results):
    for row in ROWS:
        yield results.at_worst(f"{row.title}: longest silence, s", Bound(most=LONGEST_SILENCE_SECONDS))
        yield results.at_worst(f"{row.title}: growth of the front, MB", Bound(most=BUDGET_MB))
        yield results.at_worst(f"{row.title}: growth of Redis, MB", Bound(most=BUDGET_MB))
    yield results.at_worst(BACKGROUND_CPU, Bound(most=25))
    yield results.at_worst(LEFT_IN_REDIS, Bound(most=0))
    yield results.at_worst(EVICTED, Bound(most=0))


# The soak

ROUNDS = 4  # of all the rows. In the first, caches and allocators reach their size
SOAK_CPU = "CPU, % of a core"
SOAK_SILENCE = "Longest silence in a stream, s"
MOST_GROWTH_MB = {"front": 15, "daemon": 15, "Redis": 5}


class Everyday:
    """What goes on all the while. Each habit is one step, which is repeated after a rest."""

    def __init__(self, load):
        self.load, self.silences, self.steps = load, [], 0
        self.locks = []  # each is held during a step
        self._ann, self._chat = sdk(load.deployment, ANN), load.client(anonymous(0))
        self._previous = None

    def start(self):
        habits = ((self.chat, 0.5), (self.converse, 2), (self.in_background, 5), (self.batch, 30), (self.records, 10))
        for habit, seconds in habits:
            self.locks.append(asyncio.Lock())
            self.load.start(self._repeat(habit, seconds, self.locks[-1]))

    async def _repeat(self, habit, seconds, lock):
        for number in itertools.takewhile(lambda _: not self.load.stopping, itertools.count()):
            try:
                async with lock:
                    await habit(number)
                self.steps += 1
            except (openai.APIError, RuntimeError) as error:
                self.load.faults[f"{habit.__name__}: {error}"] += 1
            await asyncio.sleep(seconds)

    async def chat(self, _):
        if reply := await self._chat.ask(100):
            self.silences.append(reply.longest_silence)

    async def converse(self, number):
        previous, self._previous = self._previous if number % 10 else None, None
        reply = await self._ann.responses.create(input=text(5000, str(number)), previous_response_id=previous)
        self._previous = reply.id

    async def in_background(self, number):
        events = [each async for each in await self._ann.responses.create(input="Hi", background=True, stream=True)]
        if not events[-1].response.output_text:
            raise RuntimeError(f"it ended as {events[-1].response.status}")
        if number % 2:
            await self._ann.responses.delete(events[-1].response.id)

    async def batch(self, _):
        batch = Batch(self.load, [3] * 40)
        await batch.start()
        await batch.until(lambda state: state.status == "completed")
        if wrong := await batch.count_wrong_lines():
            raise RuntimeError(f"{wrong} lines are wrong")

    async def records(self, number):
        deployment, key = self.load.deployment, f"/keys/visitor-{number}"
        for method, path, body in (
            ("POST", "/keys", {"name": f"visitor-{number}"}),
            ("PATCH", key, {"tokens_per_day": 1000}),
            ("POST", "/bans", {"client": "192.0.2.1"}),
            ("DELETE", "/bans?client=192.0.2.1", None),
            ("DELETE", key, None),
        ):
            reply = await fetch(deployment.ports[0], f"/admin/api{path}", body, admin_headers(deployment), method)
            if reply.status >= 300:
                raise RuntimeError(f"{method} answered {reply.status}")


async def soak(open_load, minutes):
    rest = minutes * 60 / (ROUNDS * len(ROWS))
    # What is stored must expire within a round, or memory could not be level.
    hours = max(minutes / 60 / ROUNDS / 4, 0.01)
    kept = {"responses": {"keep_hours": hours}, "batches": {"keep_days": hours / 24}, "history": {"max_mb": 1}}
    async with open_load(Cluster(engines=1, slots=40, outside_redis=True, settings=SETTINGS | kept)) as load:
        deployment, processes = load.deployment, load.deployment.processes
        scale, everyday, samples = min(1, minutes / 60), Everyday(load), []
        await seed_records(deployment, scale / 10)
        await deployment.engines.control(token_seconds=0.02)
        began, cpu = time.monotonic(), processes.cpu_seconds()
        everyday.start()
        with redis.Redis(port=deployment.redis_port) as server:
            for number, row in enumerate(ROWS * ROUNDS, 1):
                async with AsyncExitStack() as stack:
                    for lock in everyday.locks if row.load == "full-redis" else ():  # it refuses everybody then
                        await stack.enter_async_context(lock)
                    await play(load, server, row, scale / 10 if row.load == "export" else scale)
                await asyncio.sleep(max(1, began + number * rest - time.monotonic()))
                front, daemon = (processes.largest_megabytes(role) for role in ("web", "daemon"))
                samples.append({"front": front, "daemon": daemon, "Redis": server.info("memory")["used_memory"] / 1e6})
                print(f"{(time.monotonic() - began) / 60:.1f} min, {row.title}: {samples[-1]}", file=sys.stderr)
        figures = {SOAK_CPU: 100 * processes.cpu_seconds().since(cpu).total / (time.monotonic() - began)}
        await load.finish()
    figures |= {"Minutes": minutes, "Everyday steps": everyday.steps, SOAK_SILENCE: max(everyday.silences)}
    for role in MOST_GROWTH_MB:
        for name, part in (("second", samples[len(ROWS) : 2 * len(ROWS)]), ("last", samples[-len(ROWS) :])):
            figures[f"Memory of {role} in the {name} round, MB"] = median(sample[role] for sample in part)
    return figures


def soak_checks(results):
    def growth(role):
        first, last = (results.median(f"Memory of {role} in the {name} round, MB") for name in ("second", "last"))
        return last - first

    for role, most in MOST_GROWTH_MB.items():
        yield Check(f"Growth of {role}, MB", functools.partial(growth, role), Bound(most=most))
    yield Check(SOAK_SILENCE, lambda: results.median(SOAK_SILENCE), aim=Bound(most=LONGEST_SILENCE_SECONDS))


# The fuzz

SEEDS = 400
FUZZ_SECONDS, FUZZ_MEMORY = "The longest step, CPU, s", "The most memory, MB"


async def fuzz(_open_load):
    command = (sys.executable, "-m", "bench.inflation", "0", str(SEEDS))
    process = await asyncio.create_subprocess_exec(*command, cwd=REPOSITORY, stdout=asyncio.subprocess.PIPE)
    cases = [json.loads(line) async for line in process.stdout]
    if await process.wait():
        raise RuntimeError(f"seed {len(cases)} broke a translator, or the cap on memory")
    slowest = max(cases, key=lambda case: case["seconds"])
    print(f"The slowest: {slowest}", file=sys.stderr)
    return {
        "Refused by name": sum(bool(case["refusal"]) for case in cases),
        FUZZ_SECONDS: slowest["seconds"],
        FUZZ_MEMORY: max(case["megabytes"] for case in cases),
    }


def fuzz_checks(results):
    yield results.at_worst(FUZZ_SECONDS, Bound(most=LONGEST_SILENCE_SECONDS))
    yield results.at_worst(FUZZ_MEMORY, Bound(most=BUDGET_MB))


WORKLOADS = (
    Workload(
        "bounds",
        "Requests that become large",
        "Four people stream 50 tokens a second while one client, under the default limits, sends each row's requests. "
        "The admin's export is by day and person, over 1.1 million rows. Each row has a new deployment, and growth is "
        "that of the peak.",
        None,
        each_row,
        row_checks,
        (OURS,),
        repeats=1,
        prepare=lambda options: {"scale": options["scale"]},
        most_seconds=1800,
    ),
    Workload(
        "translators",
        "A fuzz of the translators",
        f"In {SEEDS} seeded cases, one or two parts of a valid request are blown up, to as much as 30 MB. Each is "
        "parsed, translated from its dialect, checked and measured, as a front does it.",
        None,
        fuzz,
        fuzz_checks,
        (OURS,),
        repeats=1,
        is_in_process=True,
        most_seconds=600,
    ),
    Workload(
        "soak",
        "An hour of everything",
        "Chats, stored and background responses, batches, and changes to keys and bans go on all the time. Each row of "
        f"`bounds` comes {ROUNDS} times, with a tenth of its records, and memory is read after each. What is stored "
        "expires within minutes. A shorter run makes the rows smaller in proportion.",
        None,
        soak,
        soak_checks,
        (OURS,),
        repeats=1,
        needs="minutes",
        prepare=lambda options: {"minutes": options["minutes"]},
        most_seconds=None,
    ),
)
