"""A batch beside a person who chats."""

import asyncio
import itertools
import random
import time
from statistics import median

from bench.batch import Batch
from bench.deployment import Cluster
from bench.load import BOB, URGENT
from bench.workloads.base import OURS, Bound, Check, Workload
from bench.workloads.measures import FAILED

SLOTS = 8
CLUSTER = Cluster(engines=1, slots=SLOTS)
LINES = 50_000
CHAT_SECONDS = 12
BUSY = f"Slots busy, of {SLOTS}"
FIRST_TOKEN, WORST_FIRST_TOKEN = "A chat's first token, median, s", "A chat's first token, worst, s"
WRONG = "Lines missing, repeated or wrong after the kill"
MEMORY, IDLE_MEMORY = "Peak memory of the front, MB", "Memory of the front before the batch, MB"
SILENCE = "Longest silence in a stream beside it, s"


async def chat_beside(load, caller):
    """Somebody else asks a short question each second. Their time on a slot is not counted as the batch's."""
    engines, client, waits, own_seconds = load.deployment.engines, load.client(caller), [], 0
    before, began = await engines.total("busy_seconds"), time.monotonic()
    while time.monotonic() < began + CHAT_SECONDS:
        await asyncio.sleep(1)
        if reply := await client.ask(10):
            waits.append(reply.first_token_ms / 1000)
            own_seconds += reply.ended_at - reply.first_token_at
    busy = (await engines.total("busy_seconds") - before - own_seconds) / (time.monotonic() - began)
    return {BUSY: busy, FIRST_TOKEN: median(waits), WORST_FIRST_TOKEN: max(waits)}


async def run_and_kill(load, lengths, token_seconds):
    processes = load.deployment.processes
    await load.deployment.engines.control(token_seconds=token_seconds)
    if load.deployment.target.name != OURS:
        lines = itertools.cycle(lengths)
        for _ in range(SLOTS):  # no backlog for the chat to wait behind
            load.keep_asking(lambda: next(lines), stream=False)
        return await chat_beside(load, URGENT)
    idle, batch = processes.peak_megabytes("web"), Batch(load, lengths)
    await batch.start()
    figures = await chat_beside(load, BOB)
    await batch.until(lambda state: state.request_counts.completed >= len(lengths) / 2)
    peak = processes.peak_megabytes("web")
    processes.kill_and_restart()
    await batch.until(lambda state: state.status == "completed")
    wrong = await batch.count_wrong_lines()
    return figures | {WRONG: wrong, IDLE_MEMORY: idle, MEMORY: max(peak, processes.peak_megabytes("web"))}


async def long_replies(load):
    draw, failed_before = random.Random(1), load.faults.total()
    figures = await run_and_kill(load, [draw.randint(500, 1000) for _ in range(3 * SLOTS)], 0.02)
    figures = {figure: value for figure, value in figures.items() if figure not in (IDLE_MEMORY, MEMORY)}
    return figures | {FAILED: load.faults.total() - failed_before}


async def short_lines(open_load):
    async with open_load(CLUSTER) as load:
        return await run_and_kill(load, [3] * LINES, 0.004)


async def large_file(open_load):
    async with open_load(CLUSTER) as load:
        processes, silences = load.deployment.processes, []
        await load.deployment.engines.control(token_seconds=0.02)
        idle, batch = processes.peak_megabytes("web"), Batch(load, [100] * LINES, prompt_bytes=4000)

        async def listen(client):
            while not load.stopping:
                if reply := await client.ask(200):
                    silences.append(reply.longest_silence)

        for _ in range(2):
            load.start(listen(load.client(BOB)))
        began = time.monotonic()
        await batch.start()
        seconds = time.monotonic() - began
        await batch.cancel()
        await load.finish()
        return {
            "The file, MB": batch.path.stat().st_size / 1e6,
            "From the upload's start until it runs, s": seconds,
            SILENCE: max(silences),
            IDLE_MEMORY: idle,
            MEMORY: processes.peak_megabytes("web"),
        }


def checks(results):
    yield results.typically(BUSY, Bound(least=SLOTS - 1))
    yield results.at_worst(WORST_FIRST_TOKEN, Bound(most=0.5))
    yield results.at_worst(WRONG, Bound(most=0))


def long_checks(results):
    yield from checks(results)
    yield Check("Times sooner than behind HAProxy: first token", lambda: results.times_less(FIRST_TOKEN, "haproxy"))


def file_checks(results):
    yield results.at_worst(SILENCE, Bound(most=0.5))
    yield Check("Growth of the front, MB", lambda: results.median(MEMORY) - results.median(IDLE_MEMORY), Bound(most=50))


_CHAT_AND_KILL = (
    f"For {CHAT_SECONDS} s another client asks a short question each second; its time does not count as busy. "
    "Half way, every process of llm-server gets SIGKILL, Redis included, and it is started again."
)

WORKLOADS = (
    Workload(
        "batch",
        "Chat beside a batch",
        f"24 lines of 10 to 20 s run on {SLOTS} slots. {_CHAT_AND_KILL} "
        "The peers have no batches and are not killed. They get the lines 8 at a time as plain requests, and are "
        "told that the chat matters more.",
        CLUSTER,
        long_replies,
        long_checks,
        ("haproxy", "litellm", "smg", "smg-preempting", OURS),
        at_once=True,
    ),
    Workload(
        "batch-lines",
        f"A batch of {LINES:,} short lines",
        f"Each line takes 12 ms on one of {SLOTS} slots. {_CHAT_AND_KILL}",
        None,
        short_lines,
        checks,
        (OURS,),
        repeats=1,
    ),
    Workload(
        "batch-file",
        "A batch of the largest size",
        f"{LINES:,} lines of 4 kB are uploaded, checked, started and cancelled, beside two streams of another client.",
        None,
        large_file,
        file_checks,
        (OURS,),
        repeats=1,
    ),
)
