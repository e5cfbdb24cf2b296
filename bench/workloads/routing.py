"""Prompts that start alike without being tidy conversations."""

import asyncio
import random
import time
from statistics import median

from bench.deployment import Cluster
from bench.engine import BLOCK_BYTES, Engine
from bench.load import anonymous, user_message
from bench.text import prompt_of
from bench.workloads.base import OURS, Bound, Check, Workload, ratio
from bench.workloads.scheduling import HITS, TOKEN_SECONDS

TRACE_REQUESTS, TRACE_SPEED = 1500, 10
FIRST_TOKEN, POSSIBLE = "Median time to first token, ms", "Found by a single engine that forgets nothing, %"
BUSIEST = "The busiest engine's requests over the mean"
PEERS = ("haproxy", "haproxy-hash", "smg", OURS)


async def routing_figures(engines, replies):
    counts = await engines.control()
    return {
        HITS: 100 * sum(each.cached_blocks for each in counts) / sum(each.blocks for each in counts),
        FIRST_TOKEN: median((reply.first_token_at - reply.sent_at) * 1000 for reply in replies if reply),
        BUSIEST: max(each.started for each in counts) / sum(each.started for each in counts) * len(counts),
    }


async def ask_about(load, opening_of):
    """24 people ask 25 questions each. Every question is one message, which starts with `opening_of(person)`."""
    engines, replies = load.deployment.engines, []
    cache_blocks = 8 * 11_500 // BLOCK_BYTES
    await engines.control(token_seconds=TOKEN_SECONDS, prefill_token_seconds=0.0001, cache_blocks=cache_blocks)

    async def person(number):
        chance, client, opening = random.Random(number), load.client(anonymous(number)), opening_of(number)
        await asyncio.sleep(chance.uniform(0, 1))
        for _ in range(25):
            replies.append(await client.ask(10, messages=[user_message(opening + random.randbytes(30).hex())]))
            await asyncio.sleep(chance.uniform(0.1, 0.3))

    await asyncio.gather(*map(person, range(24)))
    return await routing_figures(engines, replies)


async def documents(load):
    return await ask_about(load, lambda _: random.randbytes(5000).hex())


async def common_opening(load):
    opening = random.randbytes(5000).hex()
    return await ask_about(load, lambda _: opening)


async def trace(load, arrivals):
    engines, salt, everything = load.deployment.engines, random.random(), 10**9
    await engines.control(token_seconds=0.02, prefill_token_seconds=0.0001 / TRACE_SPEED, cache_blocks=everything)
    conversations = [[user_message(arrival.prompt(salt))] for arrival in arrivals]
    ideal = Engine(slots=1)
    ideal.control(cache_blocks=everything)
    for messages in conversations:
        ideal.cached_tokens(prompt_of(messages))
    started = time.monotonic()

    async def replay(number, arrival):
        await asyncio.sleep(started + (arrival.seconds - arrivals[0].seconds) / TRACE_SPEED - time.monotonic())
        client = load.client(anonymous(number))
        reply = await client.ask(max(1, arrival.generated_tokens // TRACE_SPEED), messages=conversations[number])
        client.hang_up()
        return reply

    replies = await asyncio.gather(*(replay(*numbered) for numbered in enumerate(arrivals)))
    return await routing_figures(engines, replies) | {POSSIBLE: 100 * ideal.counts.cached_blocks / ideal.counts.blocks}


def hit_checks(results):
    def share_of_smgs():
        ours, smgs = results.median(HITS), results.median(HITS, "smg")
        return 100 if ours == smgs else 100 * ratio(ours, smgs)

    yield Check("Found in the cache, as % of SMG's", share_of_smgs, Bound(95), Bound(100))


WORKLOADS = (
    Workload(
        "documents",
        "Documents",
        "24 people ask 25 questions each about their own 10 kB document, which is pasted into every question's one "
        "message. The engines are those of Prefix.",
        Cluster(engines=4, slots=4),
        documents,
        hit_checks,
        PEERS,
        repeats=1,
    ),
    Workload(
        "common-opening",
        "A common opening",
        "The same, but everyone pastes the same document. It should end up on every engine.",
        Cluster(engines=4, slots=4),
        common_opening,
        lambda results: [Check(BUSIEST, lambda: results.median(BUSIEST), Bound(most=1.25))],
        PEERS,
        repeats=1,
    ),
    Workload(
        "trace",
        "A public trace",
        f"{TRACE_REQUESTS:,} requests of a trace (`--trace`), at {TRACE_SPEED} times their pace with replies as many "
        "times shorter, on 8 engines of 6 slots that forget nothing. Each prompt is one message of its true length.",
        Cluster(engines=8, slots=6),
        trace,
        hit_checks,
        PEERS,
        repeats=1,
        needs_trace=True,
    ),
)
