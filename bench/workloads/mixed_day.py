"""Two tenants' real traffic with a batch underneath, on engines that slow down as they fill."""

import asyncio
import random
from statistics import median

from bench.batch import Batch
from bench.deployment import Cluster
from bench.engine import BLOCK_BYTES
from bench.load import CHAT, CODE, random_message, until
from bench.text import TOKEN_LENGTH
from bench.traces import common_stretch, read_trace, replay
from bench.workloads.base import OURS, Workload, first_check, percentile_99
from bench.workloads.measures import FAILED, drain

CLUSTER = Cluster(engines=2, slots=8)
START_SECONDS, SECONDS, ONE_IN = 540, 90, 4
HEAD_START_SECONDS = 3
LINES, LINE_PROMPT_TOKENS = 1000, 1000
OPEN_LINES = CLUSTER.engines * CLUSTER.slots  # enough to fill a peer's slots, and no backlog for others to wait behind
CACHE_TOKENS = 100_000
TENANTS = {"Chat": CHAT, "Code": CODE}
RATE = "Tokens per second, in all"


def typical_wait(tenant):
    return f"{tenant}: first token, median, ms"


def long_wait(tenant):
    return f"{tenant}: first token, 99th percentile, ms"


def prepare(options):
    stretches = common_stretch([read_trace(path) for path in options["azure"]], START_SECONDS, SECONDS)
    return {"traces": [arrivals[::ONE_IN] for arrivals in stretches]}


async def batch_underneath(load, lengths, seconds):
    """The tokens of the lines that were answered whole in that time."""
    batch = Batch(load, lengths, LINE_PROMPT_TOKENS * TOKEN_LENGTH)
    await asyncio.gather(batch.start(), asyncio.sleep(seconds))
    await batch.cancel()
    answers = await batch.answers()
    right = [number for number, text in answers if text == batch.right_answer(number)]
    if failed := len(answers) - len(right) + await batch.count_failed_lines():
        load.faults["a batch's line failed or was wrong"] += failed
    return sum(lengths[number] for number in right)


async def requests_underneath(load, lengths, seconds):
    """The same for a peer, which has no batches."""
    lines, answered = iter(lengths), []

    async def work(client):
        for length in lines:
            if await client.ask_or_back_off(length, stream=False, messages=[random_message(LINE_PROMPT_TOKENS)]):
                answered.append(length)

    workers = [(load.start(work(client)), client) for client in [load.client() for _ in range(OPEN_LINES)]]
    await asyncio.sleep(seconds)
    for worker, client in workers:
        load.abandon(worker, client)
    return sum(answered)


async def mixed_day(load, traces):
    draw, failed_before, seconds = random.Random(1), load.faults.total(), HEAD_START_SECONDS + SECONDS
    await load.deployment.engines.control(
        token_seconds=0.012,
        crowding_seconds=0.001,
        prefill_token_seconds=0.0001,
        cache_blocks=CACHE_TOKENS * TOKEN_LENGTH // BLOCK_BYTES,
    )
    underneath = batch_underneath if load.deployment.target.name == OURS else requests_underneath
    batch = load.start(underneath(load, [draw.randint(100, 500) for _ in range(LINES)], seconds))
    await asyncio.sleep(HEAD_START_SECONDS)
    tenants = {
        name: load.start(replay(load, arrivals, lambda _, caller=caller: caller))
        for (name, caller), arrivals in zip(TENANTS.items(), traces, strict=True)
    }
    await asyncio.sleep(SECONDS)
    live_tokens = load.tokens_received().total()
    batch_tokens = await batch
    await until(load.have_all_begun, 120, "the last requests to begin")
    await drain(load)
    figures = {}
    for name, replies in tenants.items():
        waits = [reply.first_token_ms for reply in replies.result() if reply]
        figures |= {typical_wait(name): median(waits), long_wait(name): percentile_99(waits)}
    return figures | {
        RATE: (live_tokens + batch_tokens) / seconds,
        "The batch's part of them": batch_tokens / seconds,
        FAILED: load.faults.total() - failed_before,
    }


def checks(results):
    for tenant in TENANTS:
        yield first_check(results, typical_wait(tenant))
        yield first_check(results, long_wait(tenant))
    yield first_check(results, RATE, best=max)


WORKLOADS = (
    Workload(
        "mixed-day",
        "A mixed day",
        f"Two tenants replay every fourth request of Azure's chat and code traces for {SECONDS} s, at the true times "
        "and lengths, while a batch fills what is left of 2 engines of 8 slots. A token takes 12 ms, plus 1 ms for "
        f"each request on its engine. The peers have no batches, so they get its lines {OPEN_LINES} at a time as plain "
        "requests, and are told that the tenants matter more.",
        CLUSTER,
        mixed_day,
        checks,
        ("haproxy", "litellm", "smg", "smg-preempting", OURS),
        at_once=True,
        needs="azure",
        prepare=prepare,
    ),
)
