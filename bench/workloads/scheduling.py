"""Who goes next when there are more requests than slots."""

import asyncio
import random
import time
from functools import partial
from statistics import median

from bench.deployment import Cluster
from bench.load import ANN, BOB, URGENT, WEIGHTY
from bench.workloads.base import OURS, PROXIES, Bound, Check, Workload, first_check, ratio
from bench.workloads.measures import (
    BUSY,
    EIGHT_SLOTS,
    IMBALANCE,
    TOKEN_SECONDS,
    busy_percent,
    drain,
    imbalance,
    tokens_over,
)

WAIT, WEIGHTED = "Second client's median wait, ms", "Tokens at weight 3 over tokens at weight 1"


async def flood(load, second=BOB):
    engines, lengths, waits = load.deployment.engines, random.Random(1), []
    await engines.control(token_seconds=TOKEN_SECONDS)
    for _ in range(64):
        load.keep_asking(lambda: lengths.randint(25, 75))
    await asyncio.sleep(1)

    async def ask_now_and_then():
        client, pauses, deadline = load.client(second), random.Random(2), time.monotonic() + 3.4
        while time.monotonic() < deadline:
            if reply := await client.ask(5):
                waits.append(reply.first_token_ms - TOKEN_SECONDS * 1000)
            await asyncio.sleep(pauses.uniform(0.01, 0.05))

    busy = await busy_percent(engines, 8, ask_now_and_then())
    await drain(load)
    return {WAIT: median(waits), BUSY: busy}


def flood_checks(results):
    yield Check("Times shorter than behind HAProxy", lambda: results.times_less(WAIT, "haproxy"), Bound(25))
    yield results.typically(BUSY, Bound(95))
    yield first_check(results, WAIT)


async def long_against_short(load, long_asker, seconds, second_replica=0):
    """Tokens received by a client that asks for 100 at a time, and by Bob, who asks for 20."""
    await load.deployment.engines.control(token_seconds=TOKEN_SECONDS)
    for _ in range(16):
        load.keep_asking(100, long_asker)
        load.keep_asking(20, BOB, second_replica)
    await asyncio.sleep(1.5)
    return await tokens_over(load, seconds)


async def shares(load):
    return {IMBALANCE: imbalance(await long_against_short(load, ANN, seconds=6), (ANN, BOB))}


def share_checks(results):
    yield results.typically(IMBALANCE, Bound(most=1.25))
    yield first_check(results, IMBALANCE)


async def weights(load):
    # Slots change hands a whole reply at a time, which moves a 10 s window's ratio by up to 15%.
    received = await long_against_short(load, WEIGHTY, seconds=30, second_replica=-1)
    return {WEIGHTED: ratio(received[WEIGHTY], received[BOB])}


def weight_checks(results):
    yield results.typically(WEIGHTED, Bound(3 * 0.85, 3 * 1.15))


WORKLOADS = (
    Workload(
        "flood",
        "Flood",
        "One client keeps 64 requests of 25 to 75 tokens open on 2 engines of 4 slots. A second sends requests of "
        "5 tokens, one at a time. Nobody has a priority. A wait is the time to the first token, less its making.",
        EIGHT_SLOTS,
        flood,
        flood_checks,
        (*PROXIES, "haproxy-fair"),
        repeats=2,
    ),
    Workload(
        "priority",
        "Flood, with priorities",
        "The same, but the second client has a higher priority, given in each target's own way.",
        EIGHT_SLOTS,
        partial(flood, second=URGENT),
        lambda results: [first_check(results, WAIT)],
        PROXIES,
        repeats=1,
    ),
    Workload(
        "shares",
        "Shares",
        "Two clients keep 16 requests open each on 8 slots for 6 s. One asks for 100 tokens, the other for 20.",
        EIGHT_SLOTS,
        shares,
        share_checks,
        (*PROXIES, "haproxy-fair"),
        at_once=True,
    ),
    Workload(
        "weights",
        "Weights",
        "The same for 30 s, with weight 3 for the client that asks for 100.",
        EIGHT_SLOTS,
        weights,
        weight_checks,
        (OURS,),
        repeats=1,
    ),
    Workload(
        "weights-replicas",
        "Weights across replicas",
        "The same, with each client calling a different front.",
        Cluster(engines=2, slots=4, replicas=2),
        weights,
        weight_checks,
        (OURS,),
        repeats=1,
    ),
)
