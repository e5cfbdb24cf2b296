"""Starts simulated engines and steers them from the benchmark's process."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager
from dataclasses import dataclass

from bench.client import fetch
from bench.engine import Counts
from tests.support.installs import REPOSITORY


@dataclass(frozen=True)
class Engines:
    """The engines that one process serves."""

    process: asyncio.subprocess.Process
    ports: list[int]

    async def control(self, **changes):
        """Change every engine's `Behaviour`, after clearing it and the counts if `reset`; return each one's counts."""
        replies = [await fetch(port, "/control", changes) for port in self.ports]
        return [Counts(**json.loads(reply.body)) for reply in replies]

    async def total(self, count):
        return sum(getattr(counts, count) for counts in await self.control())


@asynccontextmanager
async def simulated_engines(count, slots, batching=None):
    pipe = asyncio.subprocess.PIPE
    arguments = (
        ("bench.batching_engine", count, batching.speed, batching.cache_tokens, batching.offloaded_tokens)
        if batching
        else ("bench.engine", slots, count)
    )
    command = [sys.executable, "-m", *map(str, arguments)]
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, cwd=REPOSITORY)
    try:
        yield Engines(process, [int(port) for port in (await process.stdout.readline()).split()])
    finally:
        process.stdin.close()
        await process.wait()
