"""Fair shares with few requests open and across engines, and the search for an engine's slots."""

import asyncio
import random
from statistics import mean

from bench.client import fetch
from bench.deployment import Cluster
from bench.load import ANN, BOB, anonymous
from bench.targets.llm_server import LlmServer
from bench.workloads.base import OURS, Bound, Workload
from bench.workloads.measures import IMBALANCE, TOKEN_SECONDS, drain, imbalance, tokens_over

ROOMS = (6, 96)


class WithAnEmbedder(LlmServer):
    def _config(self, plan, port, folder):
        config = super()._config(plan, port, folder)
        config["cluster"][-1]["models"] = ["embedder"]
        return config


class WithoutSlots(LlmServer):
    def _config(self, plan, port, folder):
        return super()._config(plan, port, folder) | {"cluster": [{"backend_url": url} for url in plan.backend_urls]}


async def other_pool(open_load):
    callers = (ANN, BOB, anonymous(1))
    async with open_load(Cluster(engines=2, slots=4), WithAnEmbedder()) as load:
        await load.deployment.engines.control(token_seconds=TOKEN_SECONDS)
        for caller in callers * 4:
            load.keep_asking(20, caller)
        await asyncio.sleep(1)
        body = {"model": "embedder", "input": [random.randbytes(2000).hex() for _ in range(100)]}
        reply = await fetch(load.deployment.ports[0], "/v1/embeddings", body, load.deployment.target.headers(ANN))
        if reply.status != 200:
            raise RuntimeError(f"the embedding got {reply.status}")
        received = await tokens_over(load, 10)
    return {"Tokens of the client that embedded": received[ANN], IMBALANCE: imbalance(received, callers)}


async def few_open(load):
    await load.deployment.engines.control(token_seconds=TOKEN_SECONDS)
    lengths = random.Random(1)
    for _ in range(4):
        load.keep_asking(lambda: lengths.randint(150, 250), ANN)
        load.keep_asking(lambda: lengths.randint(15, 25), BOB)
    await asyncio.sleep(2)
    return {IMBALANCE: imbalance(await tokens_over(load, 30), (ANN, BOB))}


def full(room):
    return f"Room for {room}: in use, %"


def queued(room):
    return f"Room for {room}: most waiting in the engine"


async def slot_search(open_load):
    figures, lengths = {}, random.Random(1)
    for room in ROOMS:
        async with open_load(Cluster(engines=1, slots=room), WithoutSlots()) as load:
            engines, samples = load.deployment.engines, []
            await engines.control(token_seconds=0.05)
            for _ in range(200):
                load.keep_asking(lambda: lengths.randint(60, 140))
            await asyncio.sleep(15)
            for _ in range(45):
                await asyncio.sleep(0.1)
                samples.append(await engines.total("open"))
            await drain(load)
        figures[full(room)] = 100 * mean(min(count, room) for count in samples) / room
        figures[queued(room)] = max(0, max(samples) - room)
    return figures


def slot_checks(results):
    for room in ROOMS:
        yield results.typically(full(room), Bound(90))
        yield results.typically(queued(room), Bound(most=max(2, room // 10)))


WORKLOADS = (
    Workload(
        "few-open",
        "Shares, with few requests open",
        "Two clients keep 4 requests open each on 4 slots for 30 s. One asks for about 200 tokens, the other for 20.",
        Cluster(engines=1, slots=4),
        few_open,
        lambda results: [results.typically(IMBALANCE, Bound(most=1.5), Bound(most=1.1))],
        ("haproxy", "haproxy-fair", "smg", OURS),
        repeats=1,
        at_once=True,
    ),
    Workload(
        "other-pool",
        "Shares, after work on another engine",
        "Three clients keep 4 chats open each on 4 slots. One embeds 400 kB on another engine. The next 10 s count.",
        None,
        other_pool,
        lambda results: [results.typically(IMBALANCE, Bound(most=1.25))],
        (OURS,),
        repeats=1,
    ),
    Workload(
        "slot-search",
        "Finding the slots",
        "200 requests of 3 to 7 s are kept open on an engine that reports its load as vLLM does, with no "
        "`concurrent_gens`. The figures are from the 15th to the 20th second.",
        None,
        slot_search,
        slot_checks,
        (OURS,),
        repeats=1,
    ),
)
