"""What a request costs the scheduler and its scripts, as the queue grows in every direction. No proxy runs."""

import gc
import itertools
import tempfile
import time
from pathlib import Path
from statistics import median

from bench.workloads.base import OURS, Bound, Check, Workload
from llm_server.protocol.principal import Principal
from llm_server.protocol.usage import Usage
from llm_server.queue import leader, redis_keys, wire
from llm_server.queue.messages import BackendFacts, BackendNotes, BackendReport, Listing, MessageKind
from llm_server.queue.scripts import script
from llm_server.scheduler.cluster import Requirements
from llm_server.scheduler.core import Scheduler
from llm_server.scheduler.events import Configured, Ended
from llm_server.scheduler.jobs import Job
from llm_server.scheduler.limits import QUEUE, Limit
from llm_server.settings.model import Settings
from tests.support.processes import RedisServer

SLOTS, ROUNDS, REQUESTS_PER_ROUND = 8, 15, 100
REPLY_SECONDS, ENGINE_SLOTS = 6, 32  # of the engines that the last check counts in
PLAIN = {"waiting": 400, "clients": 7, "priorities": 1, "models": 1, "backends": 1}
CASES = {
    "400 waiting from 7 clients": {},
    "100,000 waiting": {"waiting": 100_000},
    "5,000 clients": {"waiting": 10_000, "clients": 5000},
    "100 priorities": {"priorities": 100},
    "100 models": {"models": 100},
    "100 backends": {"backends": 100, "clients": 200},
}
FIRST, LEADER, REDIS = next(iter(CASES)), "{}: the leader, µs", "{}: Redis, µs"


class StandingQueue:
    """Each request that ends is followed by another, so that as many wait as before."""

    def __init__(self, redis, waiting, clients, priorities, models, backends):
        self._redis, self._clients, self._models = redis, clients, models
        self._numbers, self._last_read, self._seconds = itertools.count(), "0-0", 0
        self._shas = {}
        self._scheduler = Scheduler(Configured(Settings()))
        for process in ("front.1", "daemon.1"):
            self._call(redis, "join", process, 10**7, "epoch")
        self._token = self._call(redis, "heartbeat", "daemon.1", 1000, "")
        listing = Listing({f"model-{n}": 4096 for n in range(models)}, 0, [], [], (), None)
        notes = BackendNotes("", "", "", False, False, {}, {}, (), None)
        for name in (f"backend-{n}" for n in range(backends)):
            self._call(redis, "claim", "daemon.1", 10**7, name, 1)
            report = BackendReport(BackendFacts(True, False, SLOTS, "chat"), listing, notes)
            self._call(redis, "report_backend", "daemon.1", name, *report.encode(), 0)
        with redis.pipeline(transaction=False) as filling:
            for number in range(SLOTS * backends + waiting):
                self._submit(filling, -(number % priorities))
            filling.execute()
        self._lead()

    def _call(self, redis, name, *arguments):
        if name not in self._shas:
            self._shas[name] = self._redis.script_load(script(name).source)
        return redis.evalsha(self._shas[name], 0, *arguments)

    def _submit(self, redis, priority):
        number = next(self._numbers)
        account, model = f"client-{number % self._clients}", f"model-{number % self._models}"
        limits = [Limit("", account, "running", "", 32), Limit("", account, "waiting", "", 10**6)]
        limits += [Limit("", QUEUE, "waiting", "", 10**6), Limit("", QUEUE, "bytes", "", 10**9)]
        job = Job(f"{number}.1", Principal(account, account, "", account), Requirements(model), limits, priority)
        described = wire.write_job(job._replace(prompt_cost=100, pausable="chat"), 100)
        self._call(
            redis, "submit", job.id, "front.1", account, model, described, "x" * 100, account, 10**9, 0, 60000, 1
        )

    def _lead(self):
        """Times all that the leader does between reading its inbox and writing its decisions."""
        ((_, entries),) = self._redis.xread({redis_keys.INBOX + "daemon.1": self._last_read})
        self._last_read, began = entries[-1][0], time.process_time()
        messages = ((*header.split()[:2], data) for _, fields in entries for header, data in fields.items())
        news = [
            leader.event_in(kind, subject, data)
            for name, subject, data in messages
            if (kind := MessageKind(name)) in (MessageKind.SUBMITTED, MessageKind.ENDED, MessageKind.BACKEND)
        ]
        decisions = [part for action in self._scheduler.step(news, 0) for part in leader.decision_for(action)]
        self._seconds += time.process_time() - began
        self._call(self._redis, "commit", self._token, *decisions)

    def microseconds_per_request(self):
        """The leader's, and Redis's."""
        self._redis.config_resetstat()
        self._seconds = 0
        for _ in range(REQUESTS_PER_ROUND):
            job = next(iter(self._scheduler.router.pools["model-0"].running.values()))
            used = wire.write_ended(Ended(job.id, Usage(100, 200), 0.1))
            self._call(self._redis, "finish", "daemon.1", job.id, used)
            self._submit(self._redis, job.priority)
            self._lead()
        scripts = self._redis.info("commandstats")["cmdstat_evalsha"]["usec"]
        return self._seconds * 1e6 / REQUESTS_PER_ROUND, scripts / REQUESTS_PER_ROUND


async def decisions(_open_load):
    with tempfile.TemporaryDirectory() as folder:
        servers = {case: RedisServer(Path(folder)) for case in CASES}
        try:
            queues = {case: StandingQueue(servers[case].client, **PLAIN | CASES[case]) for case in CASES}
            rounds = [{case: each.microseconds_per_request() for case, each in queues.items()} for _ in range(ROUNDS)]
        finally:
            for server in servers.values():
                server.kill()
    del queues
    gc.collect()
    return {
        figure.format(case): median(each[case][part] for each in rounds)
        for part, figure in enumerate((LEADER, REDIS))
        for case in CASES
    }


def decision_checks(results):
    def cost(case):
        return results.median(LEADER.format(case)) + results.median(REDIS.format(case))

    def per_second():
        return 1e6 / max(results.median(LEADER.format(case)) for case in CASES)

    for case in list(CASES)[1:]:
        yield Check(f"{case}, times the first case", lambda case=case: cost(case) / cost(FIRST), Bound(most=2))
    yield Check("Requests a second that a leader's core can schedule, in the dearest case", per_second)
    label = f"Engines of {ENGINE_SLOTS} slots that this would keep full of {REPLY_SECONDS} s replies"
    yield Check(label, lambda: per_second() * REPLY_SECONDS / ENGINE_SLOTS)


WORKLOADS = (
    Workload(
        "decisions",
        "The cost of a decision",
        f"CPU time to admit, start and end one request while others wait. Each backend has {SLOTS} slots. "
        "The leader's part covers decoding its events and encoding its decisions, but not its sockets.",
        None,
        decisions,
        decision_checks,
        (OURS,),
        repeats=1,
        is_in_process=True,
    ),
)
