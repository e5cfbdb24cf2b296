"""Ways of measuring that several workloads share."""

import asyncio
import time

from bench.deployment import Cluster
from bench.workloads.base import ratio

TOKEN_SECONDS = 0.01
EIGHT_SLOTS = Cluster(engines=2, slots=4)
BUSY, FAILED = "Slots busy, %", "Replies that failed"
IMBALANCE = "Larger share of tokens over the smaller"


async def busy_percent(engines, slots, work):
    """The share of the slots' time in use while `work` runs."""
    before, started = await engines.total("busy_seconds"), time.monotonic()
    await work
    return (await engines.total("busy_seconds") - before) / (time.monotonic() - started) / slots * 100


async def drain(load):
    """Let what is under way end at full speed, and check it."""
    await load.deployment.engines.control(token_seconds=0, crowding_seconds=0)
    await load.finish()


async def tokens_over(load, seconds):
    """The tokens that each caller receives in the next seconds, after which the load ends."""
    before = load.tokens_received()
    await asyncio.sleep(seconds)
    received = load.tokens_received() - before
    await drain(load)
    return received


def imbalance(received, callers):
    tokens = [received[caller] for caller in callers]
    return ratio(max(tokens), min(tokens))
