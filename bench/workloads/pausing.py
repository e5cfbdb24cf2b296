"""Newcomers, while one client's long replies fill every slot."""

import asyncio
import random
from functools import partial
from statistics import median

from bench.load import anonymous, random_message
from bench.workloads.base import OURS, Bound, Check, Workload, first_check
from bench.workloads.measures import BUSY, EIGHT_SLOTS, FAILED, busy_percent, drain

TOKEN_SECONDS = 0.02
FIRST_TOKEN, LONGEST = "Newcomers' median time to first token, ms", "Newcomers' longest time to first token, ms"
REREADING = "Slots' time spent on reading a prompt again, %"
SECOND = "Longest time to a second request's first token, ms"
PEERS = ("haproxy", "haproxy-fair", "smg-preempting", OURS)


async def newcomers_meet_flood(load, newcomers, seconds_apart, prompt_tokens=2, **fields):
    """Returns the figures, once the flood has been let go."""
    lengths, first_token_ms, failed_before = random.Random(1), [], load.faults.total()

    async def flood():
        client = load.client()
        while not load.stopping:
            await client.ask_or_back_off(lengths.randint(750, 1500), messages=[random_message(prompt_tokens)], **fields)

    async def visit(number):
        await asyncio.sleep(number * seconds_apart)
        if reply := await load.client(anonymous(number)).ask(5):
            first_token_ms.append(reply.first_token_ms)

    await load.client(anonymous(0)).ask(5)
    for _ in range(8):
        load.start(flood())
    await asyncio.sleep(1)
    visits = asyncio.gather(*(load.start(visit(number)) for number in range(1, newcomers + 1)))
    busy = await busy_percent(load.deployment.engines, 8, visits)
    counts = await load.deployment.engines.control()
    await drain(load)
    return {
        FIRST_TOKEN: median(first_token_ms),
        LONGEST: max(first_token_ms),
        BUSY: busy,
        FAILED: load.faults.total() - failed_before,
        REREADING: 100 * sum(each.reread_seconds for each in counts) / sum(each.busy_seconds for each in counts),
    }


async def long_replies(load, **fields):
    await load.deployment.engines.control(token_seconds=TOKEN_SECONDS)
    figures = await newcomers_meet_flood(load, newcomers=15, seconds_apart=1, **fields)
    del figures[REREADING]
    return figures


def long_reply_checks(results, least_busy=95):
    label = "Times shorter than behind HAProxy"
    yield Check(label, lambda: results.times_less(FIRST_TOKEN, "haproxy"), Bound(30), Bound(75))
    yield results.typically(BUSY, Bound(least_busy))
    yield first_check(results, FIRST_TOKEN)


async def second_request(load):
    await load.deployment.engines.control(token_seconds=TOKEN_SECONDS)
    modest, first_token_ms = anonymous(1), []
    load.start(load.client(modest).ask(1500))
    await asyncio.sleep(0.2)
    for number in range(10):
        load.keep_asking(400 + 30 * number)
    for _ in range(3):
        await asyncio.sleep(1)
        if reply := await load.client(modest).ask(5):
            first_token_ms.append(reply.first_token_ms)
    await drain(load)
    return {SECOND: max(first_token_ms)}


async def rereading(load):
    await load.deployment.engines.control(token_seconds=TOKEN_SECONDS, prefill_token_seconds=0.0001)
    return await newcomers_meet_flood(load, newcomers=120, seconds_apart=0.5, prompt_tokens=10_000)


WORKLOADS = (
    Workload(
        "long-replies",
        "Long replies",
        "One client fills 8 slots with streams of 15 to 30 s, and replaces each that ends. For 15 s, "
        "a newcomer asks for 5 tokens every second. Only SMG is told that the newcomers matter more.",
        EIGHT_SLOTS,
        long_replies,
        long_reply_checks,
        (*PEERS, "litellm"),
        at_once=True,
        charted=FIRST_TOKEN,
    ),
    Workload(
        "long-plain",
        "Long replies, not streamed",
        "As in [Long replies](#long-replies), but plain. SMG pre-empts such a request by failing it.",
        EIGHT_SLOTS,
        partial(long_replies, stream=False),
        long_reply_checks,
        PEERS,
        repeats=1,
        at_once=True,
    ),
    Workload(
        "long-seeded",
        "Long replies that cannot be paused",
        "The long replies are streams with a `seed`. Another client has called before the flood. "
        "Without that no slot is kept, and the first newcomer waits for a reply to end.",
        EIGHT_SLOTS,
        partial(long_replies, seed=1),
        partial(long_reply_checks, least_busy=85),
        PEERS,
        repeats=1,
        at_once=True,
    ),
    Workload(
        "second-request",
        "A second request",
        "One client holds one slot of eight, and another fills the rest with streams of 8 to 14 s. "
        "The first then asks for 5 more tokens, three times.",
        EIGHT_SLOTS,
        second_request,
        lambda results: [results.at_worst(SECOND, Bound(most=500))],
        ("haproxy-fair", OURS),
        at_once=True,
    ),
    Workload(
        "rereading",
        "The cost of pausing",
        "The same streams with prompts of 10,000 tokens, which take 1 s to read, on engines that cache nothing. "
        "Two newcomers a second arrive for 60 s.",
        EIGHT_SLOTS,
        rereading,
        lambda results: [results.typically(REREADING, Bound(most=15))],
        (OURS,),
        repeats=1,
    ),
)
