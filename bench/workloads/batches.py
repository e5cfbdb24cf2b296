"""A batch beside a person who chats. The batch is made and followed with the official `openai` package."""

import asyncio
import functools
import json
import random
import time
from collections import Counter
from contextlib import suppress
from statistics import median

import openai

from bench.deployment import Cluster
from bench.load import ANN, BOB, user_message
from bench.targets.base import key_of
from bench.text import expected_text
from bench.workloads.base import OURS, Bound, Check, Workload

SLOTS = 8
CLUSTER = Cluster(engines=1, slots=SLOTS)
LINES = 50_000
CHAT_SECONDS = 12
BUSY = f"Slots busy, of {SLOTS}"
FIRST_TOKEN, WORST_FIRST_TOKEN = "A chat's first token, median, s", "A chat's first token, worst, s"
WRONG = "Lines missing, repeated or wrong after the kill"
MEMORY, IDLE_MEMORY = "Peak memory of the front, MB", "Memory of the front before the batch, MB"
SILENCE = "Longest silence in a stream beside it, s"


def messages_of(number, size=0):
    return [user_message(f"Question {number}".ljust(size, "."))]


class Batch:
    """`lengths` has each line's `max_tokens`. Its calls block, so they run in a thread."""

    def __init__(self, load, lengths, prompt_size=0):
        self.lengths, self.prompt_size, self.state = lengths, prompt_size, None
        self.path = load.deployment.processes.folder / "requests.jsonl"
        url = f"http://127.0.0.1:{load.deployment.ports[0]}/v1"
        self.client = openai.OpenAI(base_url=url, api_key=key_of(ANN), max_retries=0)
        with self.path.open("w") as file:
            for number, tokens in enumerate(lengths):
                body = {"messages": messages_of(number, prompt_size), "max_tokens": tokens}
                print(json.dumps({"custom_id": str(number), "url": "/v1/chat/completions", "body": body}), file=file)

    async def start(self):
        def create():
            with self.path.open("rb") as data:
                file = self.client.files.create(file=data, purpose="batch")
            return self.client.batches.create(
                input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
            )

        self.state = await asyncio.to_thread(create)
        await self.until(lambda state: state.status != "validating")

    async def until(self, condition):
        while not condition(self.state):
            if self.state.status in ("failed", "expired"):
                raise RuntimeError(f"the batch {self.state.status}: {self.state.errors}")
            await asyncio.sleep(0.25)
            with suppress(openai.APIConnectionError, openai.InternalServerError):
                self.state = await asyncio.to_thread(self.client.batches.retrieve, self.state.id)

    async def count_wrong_lines(self):
        content = await asyncio.to_thread(self.client.files.content, self.state.output_file_id)
        found = Counter(
            (result["custom_id"], result["response"]["body"]["choices"][0]["message"]["content"])
            for result in map(json.loads, content.content.splitlines())
        )
        wanted = Counter(
            (str(number), expected_text(messages_of(number, self.prompt_size), tokens))
            for number, tokens in enumerate(self.lengths)
        )
        return (found - wanted).total() + (wanted - found).total()


async def chat_beside(load):
    """Somebody else asks a short question each second. Their time on a slot is not counted as the batch's."""
    engines, client, waits, own_seconds = load.deployment.engines, load.client(BOB), [], 0
    before, began = await engines.total("busy_seconds"), time.monotonic()
    while time.monotonic() < began + CHAT_SECONDS:
        await asyncio.sleep(1)
        if reply := await client.ask(10):
            waits.append(reply.first_token_at - reply.sent_at)
            own_seconds += reply.ended_at - reply.first_token_at
    busy = (await engines.total("busy_seconds") - before - own_seconds) / (time.monotonic() - began)
    return {BUSY: busy, FIRST_TOKEN: median(waits), WORST_FIRST_TOKEN: max(waits)}


async def run_and_kill(open_load, lengths, token_seconds):
    async with open_load(CLUSTER) as load:
        processes, engines = load.deployment.processes, load.deployment.engines
        await engines.control(token_seconds=token_seconds)
        if load.deployment.target.name != OURS:
            for _ in range(2 * SLOTS):
                load.keep_asking(functools.partial(random.choice, lengths), stream=False)
            return await chat_beside(load)
        idle, batch = processes.peak_megabytes("web"), Batch(load, lengths)
        await batch.start()
        figures = await chat_beside(load)
        await batch.until(lambda state: state.request_counts.completed >= len(lengths) / 2)
        peak = processes.peak_megabytes("web")
        processes.kill_and_restart()
        await batch.until(lambda state: state.status == "completed")
        wrong = await batch.count_wrong_lines()
        return figures | {WRONG: wrong, IDLE_MEMORY: idle, MEMORY: max(peak, processes.peak_megabytes("web"))}


async def long_replies(open_load):
    draw = random.Random(1)
    return await run_and_kill(open_load, [draw.randint(500, 1000) for _ in range(3 * SLOTS)], 0.02)


async def short_lines(open_load):
    return await run_and_kill(open_load, [3] * LINES, 0.004)


async def large_file(open_load):
    async with open_load(CLUSTER) as load:
        processes, silences = load.deployment.processes, []
        await load.deployment.engines.control(token_seconds=0.02)
        idle, batch = processes.peak_megabytes("web"), Batch(load, [100] * LINES, prompt_size=4000)

        async def listen(client):
            while not load.stopping:
                if reply := await client.ask(200):
                    silences.append(reply.longest_silence)

        for _ in range(2):
            load.start(listen(load.client(BOB)))
        began = time.monotonic()
        await batch.start()
        seconds = time.monotonic() - began
        await asyncio.to_thread(batch.client.batches.cancel, batch.state.id)
        await batch.until(lambda state: state.status == "cancelled")
        await load.finish()
        return {
            "The file, MB": batch.path.stat().st_size / 1e6,
            "From the upload's start until it runs, s": seconds,
            SILENCE: max(silences),
            IDLE_MEMORY: idle,
            MEMORY: processes.peak_megabytes("web"),
        }


def checks(results):
    yield Check(BUSY, lambda: results.median(BUSY), Bound(least=SLOTS - 1))
    yield Check(WORST_FIRST_TOKEN, lambda: max(results.values(WORST_FIRST_TOKEN)), Bound(most=0.5))
    yield Check(WRONG, lambda: max(results.values(WRONG)), Bound(most=0))


def long_checks(results):
    yield from checks(results)
    yield Check("Times sooner than behind HAProxy: first token", lambda: results.times_less(FIRST_TOKEN, "haproxy"))


def file_checks(results):
    yield Check(SILENCE, lambda: max(results.values(SILENCE)), Bound(most=0.5))
    yield Check("Growth of the front, MB", lambda: results.median(MEMORY) - results.median(IDLE_MEMORY), Bound(most=50))


_CHAT_AND_KILL = (
    f"For {CHAT_SECONDS} s another client asks a short question each second; its time does not count as busy. "
    "Half way, every process gets SIGKILL, both Redis servers included, and `serve` is started again."
)

WORKLOADS = (
    Workload(
        "batch",
        "A batch of long replies",
        f"24 lines of 10 to 20 s run on {SLOTS} slots. {_CHAT_AND_KILL} "
        "HAProxy has no batches, so it gets such requests 16 at a time.",
        None,
        long_replies,
        long_checks,
        ("haproxy", OURS),
        repeats=1,
    ),
    Workload(
        "batch-lines",
        f"A batch of {LINES:,} short lines",
        f"Each line takes 12 ms on one of {SLOTS} slots. {_CHAT_AND_KILL}",
        None,
        short_lines,
        checks,
        (OURS,),
        repeats=1,
    ),
    Workload(
        "batch-file",
        "A batch of the largest size",
        f"{LINES:,} lines of 4 kB are uploaded, checked, started and cancelled, beside two streams of another client.",
        None,
        large_file,
        file_checks,
        (OURS,),
        repeats=1,
    ),
)
