"""An engine that dies, and a proxy that runs twice."""

import asyncio

from bench.deployment import Cluster
from bench.load import anonymous, until
from bench.workloads.base import PROXIES, Bound, Check, Workload, first_check
from bench.workloads.scheduling import TOKEN_SECONDS, busy_percent, drain

STREAMS = 6
FINISHED = f"Streams whole, of {STREAMS}"
PEAK, BUSY = "Most requests open at the engine", "Slots busy with load on one replica, %"


async def failover(open_load):
    async with open_load(Cluster(engines=2, slots=4, kind="separate")) as load:
        groups = load.deployment.engine_groups
        for group in groups:
            await group.control(token_seconds=TOKEN_SECONDS)
        clients = [load.client(anonymous(number)) for number in range(STREAMS)]
        for client in clients:
            load.start(client.ask(100))
            await asyncio.sleep(TOKEN_SECONDS)

        async def under_way():
            return sum(client.tokens_received for client in clients) >= 20 * STREAMS

        await until(under_way, 30, "the streams to start")
        streams = [await group.total("open") for group in groups]
        groups[streams.index(max(streams))].process.kill()
        await load.finish()
        return {FINISHED: load.whole, "Streams on the killed engine": max(streams)}


def failover_checks(results):
    yield Check(f"{FINISHED}, in the worst repeat", lambda: min(results.values(FINISHED)), Bound(STREAMS))
    yield first_check(results, FINISHED, best=max)


async def replicas(load):
    engines = load.deployment.engines
    await engines.control(token_seconds=TOKEN_SECONDS)

    async def add_clients(replica):
        for _ in range(12):
            load.keep_asking(40, replica=replica)
            await asyncio.sleep(TOKEN_SECONDS)

    await add_clients(replica=0)
    busy = await busy_percent(engines, 4, asyncio.sleep(1.5))
    await add_clients(replica=1)
    await asyncio.sleep(1.5)
    await drain(load)
    return {PEAK: await engines.total("peak_open"), BUSY: busy}


def replica_checks(results):
    yield Check(f"{PEAK}, in the worst repeat", lambda: max(results.values(PEAK)), Bound(most=4))
    yield first_check(results, PEAK)


WORKLOADS = (
    Workload(
        "failover",
        "Failover",
        "Six streams of 100 tokens run on 2 engines of 4 slots, and the engine with more of them gets SIGKILL. "
        "A stream is whole if it matches the undisturbed reply token for token.",
        None,
        failover,
        failover_checks,
        PROXIES,
        repeats=1,
        charted=FINISHED,
    ),
    Workload(
        "replicas",
        "Two replicas on 4 slots",
        "Two replicas, each told that the one engine has 4 slots. 12 clients call the first, then 12 more the second. "
        "A peer can keep the limit if each replica is given half, but then one replica alone fills half the slots.",
        Cluster(engines=1, slots=4, replicas=2),
        replicas,
        replica_checks,
        PROXIES,
        repeats=1,
    ),
)
