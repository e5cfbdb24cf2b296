"""Two models under steady load, and room for one."""

import asyncio
import random
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from bench.deployment import Cluster
from bench.engine import MODEL
from bench.load import anonymous, user_message
from bench.workloads.base import OURS, Bound, Workload
from tests.support import real_engines
from tests.support.installs import REPOSITORY
from tests.support.waiting import free_port

MODELS = ("a", "b")
SECONDS, CLIENTS, SLOTS, SWAP_WAIT = 60, 6, 4, 10
LOAD_SECONDS, TOKEN_SECONDS = 2, 0.02
REAL_TOKENS = 8
FEWEST_REPLIES = 40  # below this, one turn more or less decides the share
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

        yield Swapping([], "a", _settings(*(entry(model, free_port()) for model in MODELS)), count_loads)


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


async def steady_load(load, is_simulated):
    lengths = random.Random(1)
    replies, began, longest_wait = dict.fromkeys(MODELS, 0), time.monotonic(), 0
    failed_before = load.faults.total()
    waiting = {}  # client -> the tokens that it had, and since when

    async def keep_asking(client, model):
        while not load.stopping:
            waiting[client] = client.tokens_received, time.monotonic()
            if is_simulated:
                reply = await client.ask_or_back_off(lengths.randint(50, 250), model=model)
            else:
                messages = [user_message("Tell a long story about a lighthouse.")]
                reply = await client.ask_or_back_off(
                    REAL_TOKENS, messages=messages, simulated=False, model=model, temperature=0
                )
            del waiting[client]
            replies[model] += reply is not None and not load.stopping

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
        BROKEN: load.faults.total() - failed_before,
        SHARE: 100 * min(replies.values()) / max(1, whole),
        WAIT: longest_wait,
        LOADS: load.deployment.count_loads(),
    }


def simulated_checks(results):
    yield results.at_worst(SHARE, Bound(30))
    yield results.at_worst(WAIT, Bound(most=20))
    yield results.at_worst(LOADS, Bound(most=8))


def real_checks(results):
    yield results.at_worst(SHARE, Bound(30))
    yield results.at_worst(WHOLE, Bound(FEWEST_REPLIES))


def _real(name, title, swapping, how):
    def install(_options):
        with swapping():
            return {}

    return Workload(
        name,
        title,
        f"The clients of [Two models on one device](#two-models-on-one-device) ask for {REAL_TOKENS} tokens at a time "
        f"from two copies of SmolLM2-135M, on a real engine with {SLOTS} slots and one thread. {how} These replies are "
        "checked for their form and ending only.",
        Cluster(engines=1, slots=SLOTS, swapping=swapping),
        partial(steady_load, is_simulated=False),
        real_checks,
        ("direct", OURS),
        repeats=1,
        at_once=True,
        redeploys=True,
        prepare=install,
    )


WORKLOADS = (
    Workload(
        "turns",
        "Two models on one device",
        f"Two simulated engines of {SLOTS} slots take {LOAD_SECONDS} s to load, and share a device with `swap_wait: "
        f"{SWAP_WAIT}`. For {SECONDS} s, {CLIENTS} clients of each ask for one reply of 1 to 5 s after another. A wait "
        "is any silence, before a reply or inside a paused one. Loads include the first, before the minute. No peer "
        "can start and stop engines.",
        Cluster(engines=2, slots=SLOTS, swapping=started_on_demand),
        partial(steady_load, is_simulated=True),
        simulated_checks,
        (OURS,),
        redeploys=True,
    ),
    _real("turns-router", "Two models on llama.cpp's router", router, "The router has `--models-max 1`."),
    _real("turns-ollama", "Two models on Ollama", ollama, "Ollama has `OLLAMA_MAX_LOADED_MODELS=1`."),
)
