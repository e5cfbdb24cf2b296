"""Runs workloads against targets, which take turns or are measured at once."""

import asyncio
import gc
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from itertools import groupby

import psutil

from bench.deployment import deploy
from bench.load import Load
from bench.targets.base import Target
from bench.workloads.base import Results, Workload

STAGGER_SECONDS = 0.37  # between targets that are measured at once, so that their bursts do not coincide


@dataclass(frozen=True)
class Run:
    workload: Workload
    targets: list[Target]
    repeats: int
    inputs: dict = field(default_factory=dict)  # what the workload's `prepare` returned
    results: Results = field(default_factory=Results)

    @property
    def working_targets(self):
        return [target for target in self.targets if target.name not in self.results.errors]


async def execute(runs):
    """Fill in each run's results, and yield it."""
    for _, neighbours in groupby(runs, lambda run: run.workload.cluster):
        async with AsyncExitStack() as lasting:
            shared = {}
            for run in neighbours:
                started = time.monotonic()
                for repeat in range(run.repeats):
                    async with AsyncExitStack() as brief:
                        stack, deployments = (brief, {}) if run.workload.redeploys else (lasting, shared)
                        await _deploy_missing(run, stack, deployments)
                        await _repeat(run, repeat, deployments)
                _progress(f"{run.workload.name} took {time.monotonic() - started:.0f} s")
                yield run


async def _deploy_missing(run, stack, deployments):
    async def add(target):
        async with _noting_errors(run, target):
            deployments[target] = await stack.enter_async_context(_warm_deployment(target, run.workload.cluster, run))

    if run.workload.cluster:
        await _all_of(add(target) for target in run.working_targets if target not in deployments)


async def _repeat(run, number, deployments):
    targets = run.working_targets
    turn = number % max(1, len(targets))
    targets = targets[turn:] + targets[:turn]
    psutil.cpu_percent()
    for together in [targets] if run.workload.at_once else [[target] for target in targets]:
        gc.collect()  # now, since it is off while measuring
        await _all_of(_measure(run, target, deployments.get(target), place) for place, target in enumerate(together))
    run.results.cores_busy.append(psutil.cpu_percent())


async def _all_of(coroutines):
    """Unlike `gather`, it lets each one stop its processes when the benchmark is interrupted."""
    async with asyncio.TaskGroup() as group:
        for coroutine in coroutines:
            group.create_task(coroutine)


async def _measure(run, target, deployment, place):
    faults = run.results.faults[target.name]

    @asynccontextmanager
    async def open_load(cluster, through=target):
        async with _warm_deployment(through, cluster, run) as new, Load(new, faults) as load:
            yield load

    await asyncio.sleep(place * STAGGER_SECONDS)
    _progress(f"{run.workload.name}: {target.title}")
    async with _noting_errors(run, target):
        if deployment:
            for engines in deployment.engine_groups:
                await engines.control(reset=True)
            async with Load(deployment, faults) as load:
                figures = await run.workload.measure(load, **run.inputs)
        else:
            figures = await run.workload.measure(open_load, **run.inputs)
        run.results.add(target.name, figures)


@asynccontextmanager
async def _warm_deployment(target, cluster, run):
    """First requests pay for imports and connections, so they are not measured."""
    async with deploy(target, cluster, f"{run.workload.name}-{target.name}.log") as deployment:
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
        async with asyncio.timeout(run.workload.most_seconds):
            yield
    except Exception as error:
        run.results.errors[target.name] = f"{type(error).__name__}: {error}"
        _progress(f"{run.workload.name}: {target.title} failed: {run.results.errors[target.name]}")


def _progress(text):
    print(text, file=sys.stderr, flush=True)
