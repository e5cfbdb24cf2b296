"""Two models under steady load, and room for one."""

import asyncio
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from bench.deployment import Cluster
from bench.engine import MODEL
from bench.load import anonymous, user_message
from bench.targets.direct import Direct
from bench.workloads.base import OURS, Bound, Check, Workload
from tests.support import real_engines
from tests.support.installs import REPOSITORY

MODELS = ("a", "b")
SECONDS, CLIENTS, SLOTS, SWAP_WAIT = 60, 6, 4, 10
LOAD_SECONDS, TOKEN_SECONDS = 2, 0.02
REAL_TOKENS = 8
WHOLE, BROKEN = "Whole replies in the minute", "Replies refused or cut"
SHARE, WAIT, LOADS = "The lesser model's share of them, %", "Longest wait for a token, s", "Loads"


class Swapping(NamedTuple):
    ports: list[int]  # for a client that calls the engine directly
    first_model: str
    settings: dict
    count_loads: Callable[[], int]


def _settings(*cluster):
    return {"cluster": list(cluster), "scheduler": {"swap_wait": SWAP_WAIT}}


@contextmanager
def started_on_demand():
    with tempfile.NamedTemporaryFile() as journal:

        def entry(model, port):
            program = [f"PYTHONPATH={REPOSITORY}", sys.executable, "-m", "bench.loading_engine"]
            start = [*program, *map(str, (port, SLOTS, LOAD_SECONDS, TOKEN_SECONDS, journal.name))]
            address = {"backend_url": f"http://127.0.0.1:{port}", "concurrent_gens": SLOTS}
            return {**address, "models": {model: MODEL}, "start": start, "devices": ["gpu0"]}

        def count_loads():
            journal.seek(0)
            return len(journal.readlines())

        yield Swapping([], "a", _settings(*(entry(model, real_engines.free_port()) for model in MODELS)), count_loads)


@contextmanager
def _swapping_itself(engine, sign_of_a_load, signs_per_load=1, **entry):
    with engine() as server:
        settings = _settings({"backend_url": server.url, "concurrent_gens": SLOTS, **entry})
        yield Swapping(
            [int(server.url.rpartition(":")[2])],
            "a",
            settings,
            lambda: server.log().count(sign_of_a_load) // signs_per_load,
        )


router = partial(
    _swapping_itself,
    partial(real_engines.llama_router, MODELS, SLOTS, 256 * SLOTS),
    "spawning server instance with name",
)
ollama = partial(
    _swapping_itself,
    partial(real_engines.ollama, SLOTS, 256, MODELS),
    "runner started in",
    signs_per_load=2,
    max_loaded_models=1,
)


async def _steady_load(load, is_simulated):
    lengths = random.Random(1)
    replies, began, longest_wait = dict.fromkeys(MODELS, 0), time.monotonic(), 0
    waiting = {}  # client -> the tokens that it had, and since when

    async def keep_asking(client, model):
        while not load.stopping:
            waiting[client] = client.tokens_received, time.monotonic()
            if is_simulated:
                reply = await client.ask(lengths.randint(50, 250), model=model)
            else:
                messages = [user_message("Tell a long story about a lighthouse.")]
                reply = await client.ask(REAL_TOKENS, True, messages, False, model=model, temperature=0)
                client.hang_up()  # llama-server closes a connection after a stream without saying so
            del waiting[client]
            replies[model] += reply is not None and not load.stopping
            if reply is None:
                await asyncio.sleep(0.5)  # as a client's own retry would

    async def watch():
        nonlocal longest_wait
        while True:
            await asyncio.sleep(0.05)
            for client, (tokens, since) in waiting.items():
                longest_wait = max(longest_wait, time.monotonic() - since)
                if client.tokens_received != tokens:
                    waiting[client] = client.tokens_received, time.monotonic()

    for number, model in enumerate(model for model in MODELS for _ in range(CLIENTS)):
        load.start(keep_asking(load.client(anonymous(number)), model))
    watcher = asyncio.create_task(watch())
    try:
        await asyncio.sleep(began + SECONDS - time.monotonic())
        await load.finish()
    finally:
        watcher.cancel()
    whole = sum(replies.values())
    return {
        WHOLE: whole,
        BROKEN: load.faults.total(),
        SHARE: 100 * min(replies.values()) / max(1, whole),
        WAIT: longest_wait,
        LOADS: load.deployment.count_loads(),
    }


async def simulated(open_load):
    async with open_load(Cluster(engines=2, slots=SLOTS, swapping=started_on_demand)) as load:
        return await _steady_load(load, is_simulated=True)


async def real(swapping, open_load):
    """Both at once, each with an engine of its own, so that the host's drift slows both alike."""
    cluster = Cluster(engines=1, slots=SLOTS, swapping=swapping)
    async with open_load(cluster) as proxied, open_load(cluster, Direct()) as direct:
        direct.faults = Counter()  # they are a figure of its own, and not held against llm-server
        ours, theirs = await asyncio.gather(_steady_load(proxied, False), _steady_load(direct, False))
    return {name: value for key in ours for name, value in ((key, ours[key]), (f"{key}, direct", theirs[key]))}


def simulated_checks(results):
    yield Check(SHARE, lambda: min(results.values(SHARE)), Bound(30))
    yield Check(WAIT, lambda: max(results.values(WAIT)), Bound(most=20))
    yield Check(LOADS, lambda: max(results.values(LOADS)), Bound(most=8))


def real_checks(results):
    yield Check(SHARE, lambda: min(results.values(SHARE)), Bound(30))


def _real(name, title, swapping, how):
    description = (
        f"The same clients ask for {REAL_TOKENS} tokens at a time from two copies of SmolLM2-135M, on {SLOTS} slots "
        f"and one thread. {how} At the same time, twelve more call a second such engine directly. These replies are "
        "checked for their form and ending only."
    )
    return Workload(name, title, description, None, partial(real, swapping), real_checks, (OURS,), 1)


WORKLOADS = (
    Workload(
        "turns",
        "Two models on one device",
        f"Two simulated engines of {SLOTS} slots take {LOAD_SECONDS} s to load, and share a device with `swap_wait: "
        f"{SWAP_WAIT}`. For {SECONDS} s, {CLIENTS} clients of each ask for one reply of 1 to 5 s after another. A wait "
        "is any silence, before a reply or inside a paused one. Waits and loads are counted from the first model's "
        "load, before the minute, until the last reply has ended.",
        None,
        simulated,
        simulated_checks,
        (OURS,),
        repeats=1,
    ),
    _real("turns-router", "Two models on llama.cpp's router", router, "The router has `--models-max 1`."),
    _real("turns-ollama", "Two models on Ollama", ollama, "Ollama has `OLLAMA_MAX_LOADED_MODELS=1`."),
)
