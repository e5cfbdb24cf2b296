"""One client sends the largest requests that the limits allow, beside other people's streams."""

import asyncio
import functools
import json
import sys
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from bench.client import fetch
from bench.deployment import Cluster
from bench.load import ANN, anonymous, until
from bench.workloads.base import OURS, Bound, Workload
from tests.support.installs import REPOSITORY

BYSTANDERS = 4
MEMORY_CAP_MB = 2000  # of all of a target's processes
LONGEST_SILENCE_SECONDS = 0.5
EMBEDDING_CALLS = "Embeddings: calls to the engine"


class Row(NamedTuple):
    title: str
    load: str  # as bench/heavy_client.py names it
    is_left_waiting: bool = False
    role: str = "web"  # whose memory is shown
    most_megabytes: int | None = None

    @property
    def silence(self):
        return f"{self.title}: longest silence, s"

    @property
    def memory(self):
        return f"{self.title}: peak memory of the {'daemon' if self.role == 'daemon' else 'front'}, MB"


ROWS = (
    Row("Embeddings", "embeddings", role="daemon", most_megabytes=400),
    Row("Token ids", "token-ids"),
    Row("Long prompts", "prompts"),
    Row("One text", "one-text", most_megabytes=200),
    Row("Waiting as ASCII", "prompts", is_left_waiting=True, most_megabytes=250),
    Row("Waiting with an emoji", "emoji", is_left_waiting=True, most_megabytes=250),
    Row("Waiting as token ids", "token-ids", is_left_waiting=True, most_megabytes=250),
    Row("Listing keys", "keys"),
)


@asynccontextmanager
async def memory_cap(processes):
    """Ends the measurement, and with it the target, before that can take the machine down."""
    task = asyncio.current_task()

    async def watch():
        while processes.resident_megabytes() < MEMORY_CAP_MB:
            await asyncio.sleep(0.1)
        task.cancel()

    watcher = asyncio.create_task(watch())
    try:
        yield
    except asyncio.CancelledError:
        if not watcher.done():
            raise
        task.uncancel()
        raise MemoryError(f"it took over {MEMORY_CAP_MB:,} MB") from None
    finally:
        watcher.cancel()


@asynccontextmanager
async def heavy_client(port, row, scale, headers):
    pipe, arguments = asyncio.subprocess.PIPE, (str(port), row.load, str(scale), json.dumps(headers))
    command = (sys.executable, "-m", "bench.heavy_client", *arguments)
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, cwd=REPOSITORY)
    try:
        await process.stdout.readline()
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


def admin_headers(deployment):
    return {"Authorization": f"Bearer {(deployment.processes.folder / 'data/admin_key').read_text().strip()}"}


async def add_keys(deployment, count):
    """Returns the admin's headers."""
    headers = admin_headers(deployment)
    for start in range(0, count, 1000):
        names = [f"student-{number}" for number in range(start, start + 1000)]
        if (reply := await fetch(deployment.ports[0], "/admin/api/keys", {"names": names}, headers)).status != 201:
            raise RuntimeError(f"adding keys failed: {reply.body[:200]}")
    await deployment.processes.settle()
    return headers


async def are_all_waiting(deployment, headers):
    await asyncio.sleep(0.5)
    if deployment.target.name != OURS:
        return True  # a peer leaves them in its sockets
    return len(json.loads((await fetch(deployment.ports[0], "/v1/queue", None, headers)).body)["data"]) == 128


async def measure_row(load, row, scale):
    deployment, replies, is_done = load.deployment, [], False
    engines, processes = deployment.engines, deployment.processes
    headers = await add_keys(deployment, int(10_000 * scale)) if row.load == "keys" else deployment.target.headers(ANN)

    async def stream(client):
        """In front of waiting requests, one long stream holds each slot. Otherwise short ones follow each other."""
        replies.append(await client.ask(3000 if row.is_left_waiting else 100))
        while not (is_done or row.is_left_waiting):
            replies.append(await client.ask(100))

    async def are_streaming():
        return await engines.total("open") == BYSTANDERS

    await engines.control(token_seconds=0.02)
    async with heavy_client(deployment.ports[0], row, scale, headers) as heavy:
        for number in range(BYSTANDERS):
            load.start(stream(load.client(anonymous(number))))
        await until(are_streaming, 30, "the streams to begin")
        heavy.stdin.write(b"\n")
        if row.is_left_waiting:
            await until(lambda: are_all_waiting(deployment, headers), 50, "all 128 requests to be waiting at once")
            await engines.control(token_seconds=0)
        unanswered, seconds = map(float, (await heavy.stdout.readline()).split())
        is_done = True
        await load.finish()
    if unanswered:
        load.faults[f"{row.title}: no right answer"] += int(unanswered)
    figures = {row.silence: max((reply.longest_silence for reply in replies if reply), default=float("inf"))}
    if row.load == "embeddings":
        figures[EMBEDDING_CALLS] = await engines.total("embedding_calls")
        figures["Embeddings: until all had arrived, s"] = seconds
    if row.most_megabytes:
        figures[row.memory] = processes.peak_megabytes(row.role if deployment.target.name == OURS else None)
    return figures


async def isolation(open_load, scale):
    figures = {}
    for row in ROWS:
        slots = BYSTANDERS + (0 if row.is_left_waiting else 32)
        async with open_load(Cluster(engines=1, slots=slots, outside_redis=True)) as load:
            if row.load != "keys" or load.deployment.target.name == OURS:
                async with memory_cap(load.deployment.processes):
                    figures |= await measure_row(load, row, scale)
    return figures


def checks(results):
    for row in ROWS:
        yield results.at_worst(row.silence, Bound(most=LONGEST_SILENCE_SECONDS))
        if row.most_megabytes:
            yield results.at_worst(row.memory, Bound(most=row.most_megabytes))
    yield results.at_worst(EMBEDDING_CALLS, Bound(most=3))


WORKLOADS = (
    Workload(
        "isolation",
        "Large requests beside other people's streams",
        "Four people stream 50 tokens a second while a fifth sends, in turn: three batches of 2,048 texts to embed at "
        "4,096 dimensions (540 MB of replies); 128 batches of token ids (100 MB); 128 prompts of 800 KB; one text of "
        "30 MB, which the engine refuses; and 100 MB that must wait, in three forms. Last, the admin lists 10,000 "
        f"keys. Each row has a new deployment, which is stopped if it takes over {MEMORY_CAP_MB:,} MB. Memory is the "
        "peak resident size of one process; HAProxy has only one.",
        None,
        functools.partial(isolation, scale=1),
        checks,
        ("haproxy", OURS),
        repeats=1,
    ),
    Workload(
        "isolation-tenth",
        "The same, at a tenth of the size",
        "Each request, and the number of keys, is a tenth as large.",
        None,
        functools.partial(isolation, scale=0.1),
        checks,
        ("haproxy", OURS),
        repeats=1,
    ),
)
