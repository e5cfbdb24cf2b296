"""Runs workloads against targets, one measurement at a time, with the targets taking turns."""

import asyncio
import gc
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from itertools import groupby

from bench.deployment import deploy
from bench.load import Load
from bench.targets.base import Target
from bench.workloads.base import Results, Workload

MEASUREMENT_SECONDS = 240


@dataclass(frozen=True)
class Run:
    workload: Workload
    targets: list[Target]
    repeats: int
    results: Results = field(default_factory=Results)


async def execute(runs):
    """Fill in each run's results, and yield it."""
    for cluster, group in groupby(runs, lambda run: run.workload.cluster):
        async with AsyncExitStack() as stack:
            shared = {}
            for run in group:
                started = time.monotonic()
                for target in run.targets if cluster else ():
                    if target not in shared:
                        async with _noting_errors(run, target):
                            shared[target] = await stack.enter_async_context(_warm_deployment(target, cluster))
                for repeat in range(run.repeats):
                    turn = repeat % len(run.targets)
                    for target in run.targets[turn:] + run.targets[:turn]:
                        if target.name not in run.results.errors:
                            async with _noting_errors(run, target):
                                await _measure(run, target, shared.get(target))
                _progress(f"{run.workload.name} took {time.monotonic() - started:.0f} s")
                yield run


async def _measure(run, target, deployment):
    faults = run.results.faults[target.name]

    @asynccontextmanager
    async def open_load(cluster, through=target):
        async with _warm_deployment(through, cluster) as new, Load(new, faults) as load:
            yield load

    _progress(f"{run.workload.name}: {target.title}")
    gc.collect()  # now, since it is off while measuring
    if deployment:
        for engines in deployment.engine_groups:
            await engines.control(reset=True)
        async with Load(deployment, faults) as load:
            figures = await run.workload.measure(load)
    else:
        figures = await run.workload.measure(open_load)
    run.results.add(target.name, figures)


@asynccontextmanager
async def _warm_deployment(target, cluster):
    """First requests pay for imports and connections, so they are not measured."""
    async with deploy(target, cluster) as deployment:
        simulated = bool(deployment.engine_groups)
        async with Load(deployment, Counter()) as load:
            for replica in range(len(deployment.ports)):
                client = load.client(replica=replica)
                for stream in (False, True) * (10 if simulated else 1):
                    await client.ask(2, stream=stream, simulated=simulated)
        if load.faults:
            raise RuntimeError(f"warming up failed: {next(iter(load.faults))}")
        yield deployment


@asynccontextmanager
async def _noting_errors(run, target):
    """One target's failure is reported, and the others go on."""
    try:
        async with asyncio.timeout(MEASUREMENT_SECONDS):
            yield
    except Exception as error:
        run.results.errors[target.name] = f"{type(error).__name__}: {error}"
        _progress(f"{run.workload.name}: {target.title} failed: {run.results.errors[target.name]}")


def _progress(text):
    print(text, file=sys.stderr, flush=True)
