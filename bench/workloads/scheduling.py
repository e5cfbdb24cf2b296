"""Who goes next, and to which engine, when there are more requests than slots."""

import asyncio
import random
import time
from functools import partial
from statistics import median

from bench.deployment import Cluster
from bench.engine import BLOCK_BYTES
from bench.load import ANN, BOB, URGENT, WEIGHTY, anonymous, user_message
from bench.text import expected_text
from bench.workloads.base import OURS, PROXIES, Bound, Check, Workload, first_check, ratio

TOKEN_SECONDS = 0.01
EIGHT_SLOTS = Cluster(engines=2, slots=4)
WAIT, BUSY = "Second client's median wait, ms", "Slots busy, %"
IMBALANCE, WEIGHTED = "Larger share of tokens over the smaller", "Tokens at weight 3 over tokens at weight 1"
HITS = "Prompt blocks found in the cache, %"


async def busy_percent(engines, slots, work):
    """The share of the slots' time in use while `work` runs."""
    before, started = await engines.total("busy_seconds"), time.monotonic()
    await work
    return (await engines.total("busy_seconds") - before) / (time.monotonic() - started) / slots * 100


async def drain(load):
    await load.deployment.engines.control(token_seconds=0)
    await load.finish()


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
                waits.append((reply.first_token_at - reply.sent_at - TOKEN_SECONDS) * 1000)
            await asyncio.sleep(pauses.uniform(0.01, 0.05))

    busy = await busy_percent(engines, 8, ask_now_and_then())
    await drain(load)
    return {WAIT: median(waits), BUSY: busy}


def flood_checks(results):
    yield Check("Times shorter than behind HAProxy", lambda: results.times_less(WAIT, "haproxy"), Bound(25))
    yield Check(BUSY, lambda: results.median(BUSY), Bound(95))
    yield first_check(results, WAIT)


async def token_ratio(load, long_asker, seconds, second_replica=0):
    """Tokens received by a client that asks for 100 at a time, over those of one that asks for 20."""
    await load.deployment.engines.control(token_seconds=TOKEN_SECONDS)
    for _ in range(16):
        load.keep_asking(100, long_asker)
        load.keep_asking(20, BOB, second_replica)
    await asyncio.sleep(1.5)
    before = load.tokens_received()
    await asyncio.sleep(seconds)
    received = load.tokens_received() - before
    await drain(load)
    return ratio(received[long_asker], received[BOB])


async def shares(load):
    share = await token_ratio(load, ANN, seconds=6)
    return {IMBALANCE: max(share, ratio(1, share))}


def share_checks(results):
    yield Check(IMBALANCE, lambda: results.median(IMBALANCE), Bound(most=1.25))
    yield first_check(results, IMBALANCE)


async def weights(load):
    # Slots change hands a whole reply at a time, which moves a 10 s window's ratio by up to 15%.
    return {WEIGHTED: await token_ratio(load, WEIGHTY, seconds=30, second_replica=-1)}


def weight_checks(results):
    yield Check(WEIGHTED, lambda: results.median(WEIGHTED), Bound(3 * 0.85, 3 * 1.15))


async def prefix(load):
    conversations, turns, opening_bytes, mean_bytes = 24, 25, 10_000, 11_500
    engines, first_token_times = load.deployment.engines, []
    cache_blocks = 8 * mean_bytes // BLOCK_BYTES
    await engines.control(token_seconds=TOKEN_SECONDS, prefill_token_seconds=0.0001, cache_blocks=cache_blocks)

    async def converse(number):
        chance, client = random.Random(number), load.client(anonymous(number))
        # New text for each repeat: a target must not remember these conversations from the last one.
        messages = [user_message(random.randbytes(opening_bytes // 2).hex())]
        await asyncio.sleep(chance.uniform(0, 1))
        for _ in range(turns):
            if reply := await client.ask(10, messages=messages):
                first_token_times.append((reply.first_token_at - reply.sent_at) * 1000)
            answer = {"role": "assistant", "content": expected_text(messages, 10)}
            messages += [answer, user_message(chance.randbytes(30).hex())]
            await asyncio.sleep(chance.uniform(0.1, 0.3))

    started = time.monotonic()
    await asyncio.gather(*map(converse, range(conversations)))
    return {
        HITS: await engines.total("cached_blocks") / await engines.total("blocks") * 100,
        "Median time to first token, ms": median(first_token_times),
        "Time for all conversations, s": time.monotonic() - started,
    }


def prefix_checks(results):
    yield Check(HITS, lambda: results.median(HITS), Bound(90))
    yield first_check(results, HITS, best=max)


WORKLOADS = (
    Workload(
        "flood",
        "Flood",
        "One client keeps 64 requests of 25 to 75 tokens open on 2 engines of 4 slots. A second sends requests of "
        "5 tokens, one at a time. Nobody has a priority.",
        EIGHT_SLOTS,
        flood,
        flood_checks,
        (*PROXIES, "haproxy-fair"),
        repeats=2,
        charted=WAIT,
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
        repeats=1,
        charted=IMBALANCE,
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
    Workload(
        "prefix",
        "Prefix",
        "24 conversations of 25 turns, with 10 kB openings and pauses, on 4 engines of 4 slots. Each engine's cache "
        "holds about 8 of them, and an uncached token takes 0.1 ms. First turns count, so about 96% is the ceiling.",
        Cluster(engines=4, slots=4),
        prefix,
        prefix_checks,
        (*PROXIES, "haproxy-hash"),
        repeats=1,
        charted=HITS,
    ),
)
