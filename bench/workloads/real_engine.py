"""How much of a real engine's throughput reaches the clients."""

import asyncio
import time

from bench.deployment import Cluster
from bench.load import user_message
from bench.workloads.base import OURS, Bound, Check, Workload

RATE = "Tokens per second"
TOKENS = 24


async def throughput(load):
    async def ask_twice(number):
        client, messages = load.client(), [user_message(f"Tell story number {number}.")]
        for _ in range(2):
            await client.ask(TOKENS, messages=messages, simulated=False, temperature=0, ignore_eos=True)
            client.hang_up()  # llama-server closes a connection after a stream without saying so

    started = time.monotonic()
    await asyncio.gather(*map(ask_twice, range(8)))
    if load.faults:
        raise RuntimeError("a rate with missing replies is no baseline")
    return {RATE: load.whole * TOKENS / (time.monotonic() - started)}


def checks(results):
    yield Check("Of the direct rate, %", lambda: 100 / results.times_less(RATE, "direct"), Bound(97), Bound(99))


WORKLOADS = (
    Workload(
        "llama-server",
        "A real llama-server",
        f"8 clients stream two replies of {TOKENS} tokens each from SmolLM2-135M on 4 slots and one thread. Batching "
        "changes greedy text, so these replies are checked for their form and ending only.",
        Cluster(engines=1, slots=4, kind="llama-server"),
        throughput,
        checks,
        ("direct", OURS),
        on_request=("haproxy", "litellm", "smg"),
    ),
)
