"""How well `llm-server plan` foretells a site's request times, and how long it takes."""

import asyncio
import contextlib
import functools
import json
import random
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from statistics import mean

from bench import simulated_site
from bench.deployment import Cluster
from bench.load import anonymous, random_message, user_message
from bench.sessions import read_sessions, turns_of
from bench.workloads.agents import SPEED, TWO_H100S, Day
from bench.workloads.base import OURS, Bound, Workload
from llm_server.accounts.records import history
from llm_server.accounts.records.store import Store
from llm_server.protocol import jsonio
from llm_server.scheduler.backends import Cache
from llm_server.settings.model import History
from llm_server.simulator.batcher import H100
from llm_server.simulator.scenario import EngineModel
from llm_server.telemetry.outcome import Traits
from tests.support import real_engines
from tests.support.installs import REPOSITORY
from tests.support.processes import RedisServer

AGENTS, AGENT_SECONDS = 36, 70
CONVERSATIONS_PER_SECOND, CHAT_SECONDS = 14, 30  # a little more than two engines can serve
CHAT_ENGINES = replace(TWO_H100S, slots=4, batching=replace(TWO_H100S.batching, has_slots=True))
REAL_PEOPLE, REAL_SECONDS, REAL_SLOTS = 6, 90, 2
TOPICS = "rivers", "bread", "the moon", "old maps", "bees", "railways", "winter", "chess"
SECONDS_TO_RECORD = 2
WEEK_REQUESTS, WORKING_SECONDS, RUSH_SECONDS = 100_000, 8 * 3600, 2 * 3600
WEEK_ENGINE = EngineModel("", slots=32, costs=H100, cache_tokens=200_000, stated_cache=Cache(200_000))
PLANNED, SLOWEST = "The plan's time, s", 60


async def plan(config, *options):
    command = sys.executable, "-m", "llm_server", "plan", "--json", "--config", config, *options
    process = await asyncio.create_subprocess_exec(*command, cwd=REPOSITORY, stdout=asyncio.subprocess.PIPE)
    made = json.loads((await process.communicate())[0])
    if not made["scenarios"]:
        raise RuntimeError(made["answer"][0])
    return made


async def timed(times, asking):
    """As the client sees it. The load counts any reply that is not whole."""
    began = time.monotonic()
    await asking
    times.append(time.monotonic() - began)


class TimedDay(Day):
    def __init__(self, load, times):
        super().__init__(load)
        self.times = times

    async def ask(self, client, tokens, messages):
        await timed(self.times, super().ask(client, tokens, messages))


async def agents(load, times, sessions, seed):
    day, until = TimedDay(load, times), time.monotonic() + AGENT_SECONDS

    def turns(number):
        return takewhile(lambda turn: time.monotonic() + turn.gap / SPEED < until, turns_of(number, sessions, seed))

    await asyncio.gather(*(day.agent(number, anonymous(number), turns(number)) for number in range(AGENTS)))


async def chats(load, times, sessions, seed):
    """Conversations of one to three turns, each somebody else's, which begin at random."""

    async def converse(number, begins):
        own, client, messages = random.Random(f"{seed} {number}"), load.client(anonymous(number)), []
        await asyncio.sleep(begins)
        for turn in range(own.randint(1, 3)):
            await asyncio.sleep(own.uniform(0.5, 3) if turn else 0)
            messages.append(random_message(own.randint(100, 1500)))
            await timed(times, client.ask(2 * own.randint(100, 600), messages=messages))
            messages.append(random_message(100) | {"role": "assistant"})
        client.hang_up()

    chance = random.Random(seed)
    starts = [chance.uniform(0, CHAT_SECONDS) for _ in range(CONVERSATIONS_PER_SECOND * CHAT_SECONDS)]
    await asyncio.gather(*(converse(*each) for each in enumerate(starts)))


async def people(load, times, sessions, seed):
    """Each asks a real model a question, reads for a moment, and asks the next."""
    until = time.monotonic() + REAL_SECONDS

    async def person(number):
        own, client = random.Random(f"{seed} {number}"), load.client(anonymous(number))
        while time.monotonic() < until:
            question = f"{own.random()}: " + " ".join(
                f"Tell me about {own.choice(TOPICS)}." for _ in range(own.randint(2, 12))
            )
            asking = client.ask(
                own.randint(10, 50), messages=[user_message(question)], simulated=False, ignore_eos=True
            )
            await timed(times, asking)
            await asyncio.sleep(own.expovariate(0.5))

    await asyncio.gather(*map(person, range(REAL_PEOPLE)))


@contextlib.contextmanager
def llama_servers(count):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(real_engines.llama_server(REAL_SLOTS)) for _ in range(count)]
        yield [int(server.url.rpartition(":")[2]) for server in servers], real_engines.MODEL, {}, None


async def compare(open_load, title, traffic, clusters, **inputs):
    """Plans from a run on the first cluster for both, and then runs on the second."""
    real, planned = {}, {}
    for cluster in clusters:
        async with open_load(cluster) as load:
            await traffic(load, times := [], **inputs)
            real[cluster.engines] = mean(times)
            if not planned:
                await asyncio.sleep(SECONDS_TO_RECORD)
                (config,) = load.deployment.processes.folder.glob("llm-server-*.yml")
                made = await plan(config, "--engines", ",".join(str(each.engines) for each in clusters))
                planned = {each["engines"]: each["mean_seconds"] for each in made["scenarios"]}
    figures = {}
    for count, seconds in real.items():
        figures[f"{title} on {count}: mean request, s"] = seconds
        figures[f"{title} on {count}: as planned, s"] = planned[count]
        figures[error_of(title, count)] = 100 * abs(planned[count] / seconds - 1)
    return figures


def error_of(title, count):
    return f"{title} on {count}: error, %"


async def simulated(open_load, sessions, seeds):
    seeds["runs"] += 1
    inputs = {"sessions": sessions, "seed": seeds["runs"]}
    figures = await compare(open_load, "Agents", agents, [replace(TWO_H100S, engines=n) for n in (2, 4)], **inputs)
    return figures | await compare(
        open_load, "Chats", chats, [replace(CHAT_ENGINES, engines=n) for n in (2, 4)], **inputs
    )


async def real(open_load):
    clusters = [Cluster(count, REAL_SLOTS, swapping=functools.partial(llama_servers, count)) for count in (1, 2)]
    return await compare(open_load, "Chats", people, clusters, sessions=None, seed=1)


def store_a_week(store):
    """A simulated day of chats on two engines, with a rush of agents, repeated until there are enough requests."""
    clients = [*simulated_site.agents(20, RUSH_SECONDS), *simulated_site.chats(0.05, WORKING_SECONDS)]
    day, entries = simulated_site.Site(WEEK_ENGINE, 2, clients).history[::-1], []
    for number in range(WEEK_REQUESTS):
        days, request = number // len(day), day[number % len(day)]
        traits = Traits(*request.traits)
        traits = traits._replace(shares_with=traits.shares_with and f"{days}{traits.shares_with}")
        arrival = time.time() // 3600 * 3600 - (6.9 - days) * 86400 + request.time - simulated_site.NOON
        entries.append(("ok", jsonio.dumps(request._replace(id=f"{days}{request.id}", time=arrival, traits=traits))))
    for start in range(0, len(entries), 100):
        history.add(store, "bench", start + 1, entries[start : start + 100], History())


async def week(_open_load):
    with tempfile.TemporaryDirectory() as folder:
        redis, config = RedisServer(Path(folder)), Path(folder, "config.yml")
        try:
            # With no stated cache, the replay would skip the line for room in it, which is its dearest part.
            sizes = {"concurrent_gens": WEEK_ENGINE.slots, "cache_tokens": WEEK_ENGINE.cache_tokens}
            cluster = [{"name": f"gpu{n}", "backend_url": f"http://127.0.0.1:{n + 1}", **sizes} for n in range(2)]
            config.write_text(json.dumps({"records_url": redis.url, "data_dir": "data", "cluster": cluster}))
            store_a_week(Store(redis.url, 10))
            began = time.monotonic()
            made = await plan(config)
            figures = {PLANNED: time.monotonic() - began, "Requests": made["requests"], "Replayed": made["replayed"]}
            return figures | {"Error of the replay, %": 100 * abs(made["error"])}
        finally:
            redis.kill()


def simulated_checks(results):
    for title in ("Agents", "Chats"):
        yield results.at_worst(error_of(title, 2), Bound(most=25))
        yield results.at_worst(error_of(title, 4), Bound(most=40))


ALONE = {"targets": (OURS,), "repeats": 1, "is_in_process": True, "most_seconds": 900}
WORKLOADS = (
    Workload(
        "plan",
        "A plan against real runs",
        "`llm-server plan` sees a run on two simulated engines, and foretells the mean request time on two and four. "
        f"There are {AGENTS} coding agents, or else chats on engines with {CHAT_ENGINES.slots} slots.",
        None,
        simulated,
        simulated_checks,
        needs="sessions",
        prepare=lambda options: {"sessions": read_sessions(options["sessions"])[1::2], "seeds": Counter()},
        **ALONE,
    ),
    Workload(
        "plan-real",
        "A plan on real engines",
        f"The same from a run of {REAL_PEOPLE} people on one llama-server, for one and for two. Each has one thread.",
        None,
        real,
        lambda results: [],
        **ALONE,
    ),
    Workload(
        "plan-week",
        "A plan for a week",
        f"`llm-server plan` on a history of {WEEK_REQUESTS:,} requests from agents and chats. No proxy runs.",
        None,
        week,
        lambda results: [results.at_worst(PLANNED, Bound(most=SLOWEST))],
        **ALONE,
    ),
)
