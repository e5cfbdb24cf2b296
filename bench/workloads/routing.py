"""Which engine gets a prompt that starts like an earlier one."""

import asyncio
import random
from functools import partial
from itertools import islice
from statistics import median

from bench.deployment import Cluster
from bench.engine import BLOCK_BYTES, Engine
from bench.load import anonymous, random_message, user_message
from bench.text import TOKEN_LENGTH, expected_text, prompt_of
from bench.traces import read_trace, replay, timed_from
from bench.workloads.base import OURS, PROXIES, Bound, Check, Workload, first_check, ratio
from bench.workloads.measures import TOKEN_SECONDS

SIXTEEN_SLOTS = Cluster(engines=4, slots=4)
TRACE_REQUESTS, TRACE_SPEED = 1500, 10
ALL_BLOCKS, FINITE_BLOCKS = 10**9, 870_000 * TOKEN_LENGTH // BLOCK_BYTES
HEALTH_CHECK_SECONDS = 2.5  # within which a target reads what an engine says of itself
HITS = "Prompt blocks found in the cache, %"
FIRST_TOKEN, POSSIBLE = "Median time to first token, ms", "Found by a single engine that forgets nothing, %"
BUSIEST = "The busiest engine's requests over the mean"
PEERS = ("haproxy", "haproxy-hash", "smg", OURS)


async def routing_figures(engines, replies):
    counts = await engines.control()
    return {
        HITS: 100 * sum(each.cached_blocks for each in counts) / sum(each.blocks for each in counts),
        FIRST_TOKEN: median(reply.first_token_ms for reply in replies if reply),
        BUSIEST: max(each.started for each in counts) / sum(each.started for each in counts) * len(counts),
    }


async def converse(load, turns_of):
    """24 people take 25 turns each. `turns_of()` yields one person's messages for each turn."""
    engines, replies = load.deployment.engines, []
    cache_blocks = 8 * 11_500 // BLOCK_BYTES
    await engines.control(token_seconds=TOKEN_SECONDS, prefill_token_seconds=0.0001, cache_blocks=cache_blocks)

    async def person(number):
        chance, client = random.Random(number), load.client(anonymous(number))
        await asyncio.sleep(chance.uniform(0, 1))
        for messages in islice(turns_of(), 25):
            replies.append(await client.ask(10, messages=messages))
            await asyncio.sleep(chance.uniform(0.1, 0.3))

    await asyncio.gather(*map(person, range(24)))
    return await routing_figures(engines, replies)


def new_document():
    """10 kB that no target remembers from an earlier repeat."""
    return random.randbytes(5000).hex()


def conversation():
    messages = [user_message(new_document())]
    while True:
        yield messages
        messages = [*messages, {"role": "assistant", "content": expected_text(messages, 10)}, random_message(15)]


def questions_about(document):
    while True:
        yield [user_message(document + random.randbytes(30).hex())]


async def prefix(load):
    return await converse(load, conversation)


async def documents(load):
    return await converse(load, lambda: questions_about(new_document()))


async def common_opening(load):
    document = new_document()
    return await converse(load, lambda: questions_about(document))


def prepare_trace(options):
    arrivals, ideal = read_trace(options["trace"], options["trace_start"], TRACE_REQUESTS), Engine(slots=1)
    ideal.control(cache_blocks=ALL_BLOCKS)
    for arrival in arrivals:
        ideal.cached_tokens(prompt_of(arrival.messages(salt=0)))
    possible = 100 * ideal.counts.cached_blocks / ideal.counts.blocks
    return {"arrivals": timed_from(arrivals[0].seconds, arrivals), "possible": possible}


async def trace(load, arrivals, possible, cache_blocks=ALL_BLOCKS):
    engines = load.deployment.engines
    await engines.control(token_seconds=0.02, prefill_token_seconds=0.0001 / TRACE_SPEED, cache_blocks=cache_blocks)
    if cache_blocks < ALL_BLOCKS:
        await engines.control(states_cache=True)
        await asyncio.sleep(HEALTH_CHECK_SECONDS)
    return await routing_figures(engines, await replay(load, arrivals, anonymous, TRACE_SPEED)) | {POSSIBLE: possible}


def prefix_checks(results):
    yield results.typically(HITS, Bound(90))
    yield first_check(results, HITS, best=max)


def hit_checks(results):
    def share_of_smgs():
        ours, smgs = results.median(HITS), results.median(HITS, "smg")
        return 100 if ours == smgs else 100 * ratio(ours, smgs)

    yield Check("Found in the cache, as % of SMG's", share_of_smgs, Bound(95), Bound(100))


WORKLOADS = (
    Workload(
        "prefix",
        "Conversations",
        "24 conversations of 25 turns, with 10 kB openings and pauses, on 4 engines of 4 slots. Each engine's cache "
        "holds about 8 of them, and an uncached token takes 0.1 ms. First turns count, so about 96% is the ceiling.",
        SIXTEEN_SLOTS,
        prefix,
        prefix_checks,
        (*PROXIES, "haproxy-hash"),
        repeats=1,
    ),
    Workload(
        "documents",
        "Documents",
        "24 people ask 25 questions each about their own 10 kB document, which is pasted into every question's one "
        "message. The engines are the same.",
        SIXTEEN_SLOTS,
        documents,
        hit_checks,
        PEERS,
        repeats=1,
    ),
    Workload(
        "common-opening",
        "A common opening",
        "The same, but everyone pastes the same document. It should end up on every engine.",
        SIXTEEN_SLOTS,
        common_opening,
        lambda results: [results.typically(BUSIEST, Bound(most=1.25))],
        PEERS,
        repeats=1,
    ),
    Workload(
        "trace",
        "A public trace",
        f"{TRACE_REQUESTS:,} requests of a trace are replayed at {TRACE_SPEED} times their pace with replies as many "
        "times shorter, on 8 engines of 6 slots that forget nothing. Each prompt is one message of its true length.",
        Cluster(engines=8, slots=6),
        trace,
        hit_checks,
        PEERS,
        on_request=("litellm",),
        at_once=True,
        needs="trace",
        prepare=prepare_trace,
    ),
    Workload(
        "trace-finite",
        "The same trace, on finite caches",
        "Each engine now keeps 870,000 tokens, and says so.",
        Cluster(engines=8, slots=6),
        partial(trace, cache_blocks=FINITE_BLOCKS),
        lambda results: [
            *hit_checks(results),
            Check("First token, times sooner than SMG's", lambda: results.times_less(FIRST_TOKEN, "smg"), Bound(1)),
        ],
        ("smg", OURS),
        at_once=True,
        needs="trace",
        prepare=prepare_trace,
    ),
)
