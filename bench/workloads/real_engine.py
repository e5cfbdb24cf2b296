"""How much of a real engine's throughput reaches the clients."""

import asyncio
import time

from bench.deployment import Cluster
from bench.load import user_message
from bench.targets.direct import Direct
from bench.workloads.base import OURS, Bound, Check, Workload

RATE, DIRECT_RATE, SHARE = "Tokens per second", "Tokens per second, direct", "Of the direct rate, %"
CLUSTER = Cluster(engines=1, slots=4, kind="llama-server")
TOKENS = 24


async def tokens_per_second(load):
    async def ask_twice(number):
        client, messages = load.client(), [user_message(f"Tell story number {number}.")]
        for _ in range(2):
            await client.ask(TOKENS, messages=messages, simulated=False, temperature=0, ignore_eos=True)
            client.hang_up()  # llama-server closes a connection after a stream without saying so

    started = time.monotonic()
    await asyncio.gather(*map(ask_twice, range(8)))
    if load.faults:
        raise RuntimeError("a rate with missing replies is no baseline")
    return load.whole * TOKENS / (time.monotonic() - started)


async def throughput(open_load):
    """Both at once: on a shared host an engine's speed drifts by a quarter between runs, which would hide 3%."""
    async with open_load(CLUSTER) as proxied, open_load(CLUSTER, Direct()) as direct:
        rate, direct_rate = await asyncio.gather(tokens_per_second(proxied), tokens_per_second(direct))
    return {RATE: rate, DIRECT_RATE: direct_rate, SHARE: 100 * rate / direct_rate}


def checks(results):
    yield Check(SHARE, lambda: results.median(SHARE), Bound(97), Bound(99))


WORKLOADS = (
    Workload(
        "llama-server",
        "A real llama-server",
        f"8 clients stream two replies of {TOKENS} tokens each from SmolLM2-135M on 4 slots and one thread, while 8 "
        "more call a second engine directly, so that the host's drift slows both alike. Batching changes greedy text, "
        "so these replies are checked for their form and ending only.",
        None,
        throughput,
        checks,
        (OURS,),
        repeats=7,
        on_request=("haproxy", "litellm", "smg"),
    ),
)
