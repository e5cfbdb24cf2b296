"""Many requests at once, and ten times more of each kind of work."""

import asyncio
from typing import NamedTuple

import redis

from bench.deployment import Cluster
from bench.load import anonymous, until, user_message
from bench.workloads.base import OURS, Bound, Check, Workload, ratio

CALLERS = 1000
DISPATCH = "Script time per dispatch with {:,} waiting, µs"
WHOLE = "Replies whole, of 12,000"
MEMORY_RESOLUTION_MB = 1


async def gradually(load, count, start_one):
    """Call `start_one(number)` without overflowing the listen queue, then wait until the target has taken it all in."""
    for number in range(count):
        start_one(number)
        if number % 50 == 49:
            await asyncio.sleep(0.025)
    await load.deployment.processes.settle()


def script_microseconds(port):
    with redis.Redis(port=port, host="127.0.0.1") as connection:
        statistics = connection.info("commandstats")
    return sum(statistics.get(f"cmdstat_{name}", {}).get("usec", 0) for name in ("evalsha", "eval", "fcall"))


async def dispatch_cost(load, waiting, slots):
    engines, port = load.deployment.engines, load.deployment.redis_port
    await engines.control(held=True, token_seconds=0.005)
    await gradually(load, waiting + slots, lambda n: load.keep_asking(2, anonymous(n % CALLERS), stream=False))
    if load.whole or load.faults:
        raise RuntimeError(f"fewer than {waiting} requests are waiting")
    before = script_microseconds(port)
    await engines.control(held=False)

    async def enough():
        return load.whole >= 1000

    await until(enough, 60, "1,000 dispatches")
    return (script_microseconds(port) - before) / load.whole


async def depth(open_load):
    figures, cluster = {}, Cluster(engines=1, slots=4, outside_redis=True)
    for waiting in (100, 10_000):
        async with open_load(cluster) as load:
            figures[DISPATCH.format(waiting)] = await dispatch_cost(load, waiting, cluster.slots)
    return figures


def depth_checks(results):
    def growth():
        return results.median(DISPATCH.format(10_000)) / results.median(DISPATCH.format(100))

    yield Check("Cost with 10,000 waiting over the cost with 100", growth, Bound(most=2))


async def crowd(open_load):
    streams, waiting = 2000, 10_000
    async with open_load(Cluster(engines=1, slots=streams)) as load:
        engines, processes = load.deployment.engines, load.deployment.processes
        await engines.control(held=True)

        def ask(number):
            load.start(load.client(anonymous(number % CALLERS)).ask(10))

        async def all_streaming():
            return load.tokens_received().total() >= streams

        idle = processes.megabytes().total
        await gradually(load, streams, ask)
        await until(all_streaming, 30, f"{streams} streams to open")
        streaming = processes.megabytes().total
        await gradually(load, waiting, ask)
        full = processes.megabytes()
        await engines.control(held=False)
        await load.finish()
        return {
            WHOLE: load.whole,
            "Memory per open stream, kB": (streaming - idle) / streams * 1000,
            "Memory per waiting request, kB": (full.total - streaming) / waiting * 1000,
            "Memory in all, MB": full.total,
            "Redis's part of the memory, MB": full.redis,
        }


def crowd_checks(results):
    yield results.at_worst(WHOLE, Bound(12_000))


class Work(NamedTuple):
    requests: int = 16
    prompt_bytes: int = 16
    tokens: int = 10
    engines: int = 1
    slots: int = 16


GROWTH = {
    "Prompts of 100 kB to 1 MB": (Work(prompt_bytes=100_000), Work(prompt_bytes=1_000_000)),
    "Replies of 500 to 5,000 tokens": (Work(tokens=500), Work(tokens=5000)),
    "Queue of 400 to 4,000": (Work(requests=400), Work(requests=4000)),
    "4 to 40 backends, all full": (Work(requests=64, engines=4), Work(requests=640, engines=40)),
}


async def cost_of(open_load, work):
    """CPU seconds, and the most megabytes above idle, on a new deployment."""
    async with open_load(Cluster(work.engines, work.slots)) as load:
        engines, processes = load.deployment.engines, load.deployment.processes
        await engines.control(held=True, token_seconds=0.0005)

        def ask(number):
            prompt = f"{number:08}" * (work.prompt_bytes // 8)
            load.start(load.client(anonymous(number % CALLERS)).ask(work.tokens, messages=[user_message(prompt)]))

        await processes.settle()
        idle, before = processes.megabytes().total, processes.cpu_seconds()
        await gradually(load, work.requests, ask)
        peak = processes.megabytes().total
        await engines.control(held=False)
        finishing = asyncio.ensure_future(load.finish())
        while not finishing.done():
            await asyncio.wait([finishing], timeout=0.2)
            peak = max(peak, processes.megabytes().total)
        await finishing
        return processes.cpu_seconds().since(before).total, max(peak - idle, MEMORY_RESOLUTION_MB)


async def growth(open_load):
    figures = {}
    for name, sizes in GROWTH.items():
        (small_cpu, small_memory), (large_cpu, large_memory) = [await cost_of(open_load, work) for work in sizes]
        figures[f"{name}: CPU, times"] = ratio(large_cpu, small_cpu)
        figures[f"{name}: memory, times"] = large_memory / small_memory
    return figures


def growth_checks(results):
    for cost in ("CPU", "memory"):
        figures = [f"{name}: {cost}, times" for name in GROWTH]
        yield Check(f"Steepest growth of {cost}", lambda of=figures: max(map(results.median, of)), Bound(most=10))


WORKLOADS = (
    Workload(
        "depth",
        "Depth",
        "100 requests from as many clients wait for 4 slots, then 10,000 from 1,000 clients; each that ends is "
        "replaced. The figure is the script time in Redis's command statistics, averaged over 1,000 requests.",
        None,
        depth,
        depth_checks,
        (OURS,),
        repeats=1,
    ),
    Workload(
        "crowd",
        "2,000 open streams and 10,000 waiting",
        "The engine pauses 2,000 streams after their first token until 10,000 more are waiting, then finishes all.",
        None,
        crowd,
        crowd_checks,
        (OURS,),
        repeats=1,
    ),
    Workload(
        "growth",
        "Ten times the work",
        "Each size runs on a new deployment. Memory is the peak above that deployment's idle size, and counts as "
        f"{MEMORY_RESOLUTION_MB} MB where it is less.",
        None,
        growth,
        growth_checks,
        (OURS,),
        repeats=1,
    ),
)
