"""Engines that join by dialling out, beside one that a daemon calls."""

import asyncio
import random
import signal
import sys
import time
from contextlib import asynccontextmanager
from statistics import median

import redis
import yaml

from bench.deployment import Cluster
from bench.engine import MODEL
from bench.engines import simulated_engines
from bench.load import anonymous, until
from bench.processes import Processes
from bench.workloads.base import OURS, Bound, Workload
from bench.workloads.measures import FAILED, TOKEN_SECONDS
from llm_server.queue import cluster
from llm_server.queue.reader import ReadOnlyClient
from tests.support.installs import REPOSITORY
from tests.support.joining import TOKEN
from tests.support.stack import leftovers
from tests.support.waiting import free_port

SLOTS = 4
ROUND_TRIP_MS = 50
SAMPLES, RATE_TOKENS = 60, 300
WORKERS, CHURN_SECONDS, CLIENTS = 50, 300, 40
OUTAGE_SECONDS = 10
CLUSTER = Cluster(engines=1, slots=SLOTS, outside_redis=True)

DIRECT = "First token from the direct backend, ms"
NEAR, FAR = "Added when joined on loopback, ms", f"Added beyond one round trip, over a link of {ROUND_TRIP_MS} ms"
RATE = "A stream's rate over that link, % of the direct one's"
WHOLE, DEPARTURES, PEAK = "Replies whole", "Workers stopped or killed", "Most requests open at an engine"
LEFT = "Left behind: sockets, backends, Redis keys and open requests"
GROWTH = "The front's growth after the first third, MB"


class Site:
    """A deployment that workers may join, and the engines that they bring."""

    def __init__(self, load, engines, workers):
        self.load, self.engines, self.workers = load, engines, workers
        self.port, self.queue_url = load.deployment.ports[0], f"redis://127.0.0.1:{load.deployment.redis_port}"

    def start_worker(self, number, model, port=None):
        engine, proxy = f"127.0.0.1:{self.engines.ports[number]}", f"http://127.0.0.1:{port or self.port}"
        flags = ("--name", number, "--slots", SLOTS, "--model", f"{model}={MODEL}", "--drain", 0.5)
        command = (sys.executable, "-m", "llm_server", "join", proxy, "--backend", engine, *flags)
        return self.workers.start(*command, PYTHONPATH=str(REPOSITORY), LLM_SERVER_JOIN_TOKEN=TOKEN)

    def joined(self):
        return [each for each in cluster.snapshot(ReadOnlyClient(self.queue_url, 10)).backends if each.joined]

    async def wait_for(self, count):
        async def are_up():
            await asyncio.sleep(0.2)
            return sum(backend.up for backend in self.joined()) >= count

        await until(are_up, 60, f"{count} workers to join")


@asynccontextmanager
async def open_site(open_load, engines):
    async with open_load(CLUSTER) as load, simulated_engines(engines, SLOTS) as spare:
        proxy = load.deployment.processes
        (path,) = proxy.folder.glob("*.yml")
        config = yaml.safe_load(path.read_text())
        config["timeouts"]["outage"] = OUTAGE_SECONDS
        path.write_text(yaml.safe_dump(config | {"join_tokens": [{"name": "lab", "token": TOKEN, "models": "lab-*"}]}))

        async def has_reloaded():
            return proxy.log.read_text().count("Reloaded") >= 2

        await until(has_reloaded, 30, "the join token to be read")
        workers = Processes(proxy.folder, proxy.log)
        try:
            yield Site(load, spare, workers)
        finally:
            await workers.stop()


async def latency(open_load):
    async with open_site(open_load, engines=2) as site:
        link = free_port()
        site.workers.start(
            sys.executable, "-m", "bench.link", link, site.port, ROUND_TRIP_MS / 1000, PYTHONPATH=str(REPOSITORY)
        )
        site.start_worker(0, "lab-near")
        site.start_worker(1, "lab-far", link)
        await site.wait_for(2)
        for engines in (site.engines, site.load.deployment.engines):
            await engines.control(token_seconds=TOKEN_SECONDS)
        client, firsts, rates = site.load.client(), {MODEL: [], "lab-near": [], "lab-far": []}, {}
        for _ in range(SAMPLES):
            for model, samples in firsts.items():
                samples.append((await client.ask(2, model=model)).first_token_ms)
        for model in (MODEL, "lab-far"):
            reply = await client.ask(RATE_TOKENS, model=model)
            rates[model] = (RATE_TOKENS - 1) / (reply.last_token_at - reply.first_token_at)
    direct, near, far = map(median, firsts.values())
    rate = 100 * rates["lab-far"] / rates[MODEL]
    return {DIRECT: direct, NEAR: near - direct, FAR: far - direct - ROUND_TRIP_MS, RATE: rate}


def latency_checks(results):
    yield results.typically(NEAR, Bound(most=3))
    yield results.typically(FAR, Bound(most=3))
    yield results.typically(RATE, Bound(95, 105))


async def churn(open_load, seconds=CHURN_SECONDS):
    async with open_site(open_load, WORKERS) as site:
        load, chance, departures, deadline = site.load, random.Random(1), [], time.monotonic() + seconds
        await site.engines.control(token_seconds=2 * TOKEN_SECONDS)

        async def come_and_go(number):
            await asyncio.sleep(number * 0.4)
            while (left := deadline - time.monotonic()) > 0:
                worker = site.start_worker(number, "lab-pool")
                await asyncio.sleep(min(chance.uniform(5, 60), left))
                if time.monotonic() < deadline:
                    worker.send_signal(chance.choice([signal.SIGTERM, signal.SIGKILL]))
                    departures.append(number)
                    await asyncio.sleep(chance.uniform(1, 5))

        comings = [load.start(come_and_go(number)) for number in range(WORKERS)]
        await site.wait_for(1)
        (front,) = (each for each in load.deployment.processes.running("web") if not each.children())
        for number in range(CLIENTS):
            tokens, stream = (lambda: chance.randint(10, 200)), number % 4 > 0
            load.keep_asking(tokens, anonymous(number), stream=stream, model="lab-pool")
        await asyncio.sleep(seconds / 3)
        early = front.memory_info().rss
        await asyncio.gather(*comings)
        growth = (front.memory_info().rss - early) / 1e6
        await load.finish()
        await site.workers.stop()
        await asyncio.sleep(OUTAGE_SECONDS + 2)
        sockets = [each for each in front.net_connections() if each.laddr.port == site.port and each.raddr]
        counts, keys = await site.engines.control(), leftovers(redis.Redis.from_url(site.queue_url))
        # The clients keep their connections, and the model's last worker stays listed.
        left = max(0, len(sockets) - CLIENTS) + len(site.joined()[1:]) + len(keys) + sum(each.open for each in counts)
        return {
            WHOLE: load.whole,
            FAILED: load.faults.total(),
            DEPARTURES: len(departures),
            PEAK: max(each.peak_open for each in counts),
            LEFT: left,
            GROWTH: growth,
        }


def churn_checks(results):
    yield results.at_worst(FAILED, Bound(most=0))
    yield results.at_worst(PEAK, Bound(most=SLOTS))
    yield results.at_worst(LEFT, Bound(most=0))
    yield results.at_worst(GROWTH, Bound(most=5))


WORKLOADS = (
    Workload(
        "joined",
        "A joined engine beside a direct one",
        "One proxy has three engines: one that its daemon calls, one that has joined on loopback, and one that has "
        f"joined over a link with a round trip of {ROUND_TRIP_MS} ms. They take turns at {SAMPLES} short streams each, "
        f"and then the first and the last write {RATE_TOKENS} tokens.",
        None,
        latency,
        latency_checks,
        (OURS,),
        is_in_process=True,
    ),
    Workload(
        "churn",
        f"{WORKERS} workers that come and go",
        f"For {CHURN_SECONDS // 60} minutes, each worker joins, is stopped or killed 5 to 60 s later, and starts "
        f"again. {CLIENTS} clients keep asking, and each reply is compared token for token with an undisturbed one.",
        None,
        churn,
        churn_checks,
        (OURS,),
        repeats=1,
        is_in_process=True,
    ),
)
