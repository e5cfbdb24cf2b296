"""A running target with engines of its own behind it."""

import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from bench.client import fetch
from bench.engine import MODEL
from bench.engines import Engines, simulated_engines
from bench.load import until
from bench.processes import Processes
from bench.targets.base import Plan, Target
from tests.support.installs import cache_folder
from tests.support.waiting import free_port

START_SECONDS = 180


@dataclass(frozen=True)
class Batching:
    """Engines with a finite cache, on which reading a prompt slows the other replies."""

    speed: int  # times faster than life
    cache_tokens: int
    offloaded_tokens: int = 0
    has_slots: bool = False  # the proxy is held to the cluster's slots all the same


@dataclass(frozen=True)
class Cluster:
    engines: int
    slots: int  # of each engine
    replicas: int = 1
    outside_redis: bool = False  # a Redis that the benchmark can query; replicas always get one
    separate: bool = False  # a process for each engine
    batching: Batching | None = None
    swapping: Callable | None = None  # a context manager for engines that take turns, in place of the simulated ones
    settings: dict = field(default_factory=dict)  # for llm-server, in place of the benchmark's usual ones


@dataclass(frozen=True)
class Deployment:
    target: Target
    ports: list[int]
    model: str
    redis_port: int | None
    processes: Processes
    engine_groups: list[Engines]
    count_loads: Callable | None = None

    @property
    def engines(self):
        (group,) = self.engine_groups
        return group


@asynccontextmanager
async def deploy(target, cluster, log_name):
    async with AsyncExitStack() as stack:
        settings, count_loads = cluster.settings, None
        if cluster.swapping:
            groups, (backend_ports, model, settings, count_loads) = [], stack.enter_context(cluster.swapping())
        else:
            sizes = [1] * cluster.engines if cluster.separate else [cluster.engines]
            groups = [
                await stack.enter_async_context(simulated_engines(size, cluster.slots, cluster.batching))
                for size in sizes
            ]
            backend_ports, model = [port for group in groups for port in group.ports], MODEL
        spare, *ports = _free_ports(1 + cluster.replicas)
        redis_port = spare if cluster.outside_redis or cluster.replicas > 1 else None
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=f"bench-{target.name}-")))
        processes = Processes(folder, _empty_log(log_name))
        stack.push_async_callback(processes.stop)
        plan = Plan(backend_ports, cluster.slots, model, ports, redis_port, settings, cluster.batching)
        ports = await target.start(plan, processes)

        async def ready():
            processes.require_alive()
            with suppress(OSError):
                return {(await fetch(port, target.ready_path)).status for port in ports} == {200}

        await until(ready, START_SECONDS, f"{target.title} to be ready")
        processes.require_loopback()
        yield Deployment(target, ports, model, redis_port, processes, groups, count_loads)


def _free_ports(count):
    """The same port may be offered twice."""
    ports = set()
    while len(ports) < count:
        ports.add(free_port())
    return list(ports)


def _empty_log(name):
    log = cache_folder() / "bench" / name
    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_bytes(b"")
    return log
