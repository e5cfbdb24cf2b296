"""An engine or the scheduler's daemon that dies, and a proxy that runs twice."""

import asyncio
import signal
import tempfile
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from bench.deployment import Cluster
from bench.load import anonymous, until
from bench.workloads.base import OURS, PROXIES, Bound, Workload, first_check
from bench.workloads.measures import TOKEN_SECONDS, busy_percent, drain
from tests.failures.losing_the_leader import lose_the_leader, two_daemons
from tests.support.scripted import ScriptedBackend
from tests.support.stack import Stack

STREAMS = 6
PATIENCE_SECONDS = 20
SILENCE = "Longest silence where all were whole, s"
FINISHED = f"Streams whole, of {STREAMS}"
LOSSES = {"Killed": signal.SIGKILL, "Frozen": signal.SIGSTOP}
NEW_REQUEST, OTHER_STREAM = "{}: a new request's reply, s", "{}: the other stream's longest silence, ms"
PEAK, BUSY = "Most requests open at the engine", "Slots busy with load on one replica, %"


async def failover(load, death):
    groups = load.deployment.engine_groups
    for group in groups:
        await group.control(token_seconds=TOKEN_SECONDS)
    clients, streams = [load.client(anonymous(number)) for number in range(STREAMS)], []
    for client in clients:
        streams.append(load.start(client.ask(100)))
        await asyncio.sleep(TOKEN_SECONDS)

    async def under_way():
        return sum(client.tokens_received for client in clients) >= 20 * STREAMS

    await until(under_way, 30, "the streams to start")
    running = [await group.total("open") for group in groups]
    if not any(running):
        raise RuntimeError("the streams had left the engines before either could die")
    groups[running.index(max(running))].process.send_signal(death)
    ended, hanging = await asyncio.wait(streams, timeout=PATIENCE_SECONDS)
    if hanging:
        load.faults[f"still silent after {PATIENCE_SECONDS} s"] += len(hanging)
    figures = {FINISHED: load.whole, "Streams on the engine that died": max(running)}
    silences = [reply.longest_silence for stream in ended if (reply := stream.result())]
    return figures | ({SILENCE: max(silences)} if load.whole == STREAMS else {})


def failover_checks(results):
    yield results.at_worst(FINISHED, Bound(STREAMS))
    yield results.at_worst(SILENCE, Bound(most=15))
    yield first_check(results, FINISHED, best=max)


def _death(name, title, death, description, **more):
    cluster, measure = Cluster(engines=2, slots=4, separate=True), partial(failover, death=death)
    return Workload(
        name, title, description, cluster, measure, failover_checks, PROXIES, at_once=True, redeploys=True, **more
    )


async def lost_leader(_open_load):
    figures = {}
    for how, signal_number in LOSSES.items():
        with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
            engines = [ScriptedBackend().start() for _ in range(2)]
            for engine in engines:
                cleanup.callback(engine.stop)
            stack = two_daemons(partial(Stack, Path(folder)), *engines, timeouts={"lease": 10})
            seen = lose_the_leader(cleanup.enter_context(closing(stack)), engines[1], signal_number)
        figures |= {
            NEW_REQUEST.format(how): seen.seconds_to_answer,
            OTHER_STREAM.format(how): seen.longest_silence * 1000,
        }
    return figures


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
    yield results.at_worst(PEAK, Bound(most=4))
    yield first_check(results, PEAK)


WORKLOADS = (
    _death(
        "crash",
        "A crash like vLLM's",
        signal.SIGUSR1,
        "Six streams of 100 tokens run on 2 engines of 4 slots, and the core of the busier one dies. As with vLLM, "
        "its streams fall silent for 1.5 s and end with an error 500, its health check answers 503, and then its port "
        "closes. A stream is whole if it matches the undisturbed reply token for token.",
        charted=FINISHED,
    ),
    _death(
        "sigterm",
        "An engine that is stopped",
        signal.SIGTERM,
        "The same, but the engine gets SIGTERM. As vLLM does, it closes its port and leaves its streams open and "
        f"silent. The clients wait {PATIENCE_SECONDS} s.",
    ),
    _death(
        "failover",
        "An engine that is killed",
        signal.SIGKILL,
        "As in [the crash](#a-crash-like-vllms), but the whole engine gets SIGKILL.",
        repeats=1,
    ),
    Workload(
        "lost-leader",
        "A leader that is killed or frozen",
        "Two daemons serve an engine each, and the one that runs the scheduler is lost. At that moment a request "
        "comes for its engine, while the other engine streams a token every 20 ms.",
        None,
        lost_leader,
        lambda results: [results.at_worst(NEW_REQUEST.format(how), Bound(most=2)) for how in LOSSES],
        (OURS,),
        is_in_process=True,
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
    ),
)
