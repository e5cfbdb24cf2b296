"""Random sequences of the real scripts on a real Redis, with the design's invariants checked after every step."""

import collections
import json

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from llm_server.queue import redis_keys
from llm_server.queue.scripts import script
from tests.support.processes import RedisServer

LEASE_MS = 10**8  # leases end only when a step ends them
BACKENDS = {
    "small": {"slots": 2, "reserved": 0, "contexts": {"a": 100}, "continues": {}},
    "both": {"slots": 2, "reserved": 1, "contexts": {"a": 1000, "b": 0}, "continues": {"chat": True}},
}
CLIENTS = {"one": {"running": 1, "weight": 1}, "two": {"running": 2, "weight": 3}, "free": {"weight": 1}}
QUEUE_REQUESTS, CLIENT_REQUESTS = 7, 4
JOBS = st.fixed_dictionaries(
    {
        "client": st.sampled_from(sorted(CLIENTS)),
        "user": st.sampled_from(["", "", "u1", "u2"]),
        "model": st.sampled_from("aab"),
        "priority": st.sampled_from([0, 0, 0, 5, -1]),
        "context": st.sampled_from([0, 0, 0, 500]),
        "avoid": st.sampled_from(["", "", "", "small"]),
        "continues": st.sampled_from(["", "", "", "chat"]),
    },
    optional={"hashes": st.sampled_from([["h1"], ["h1", "h2"], ["h3"]])},
)
PICK = st.integers(0, 50)


class Queue(RuleBasedStateMachine):
    """Plays two fronts and two daemons. Every script runs twice where `twice` is drawn, as after a lost reply."""

    def __init__(self, client, seen):
        super().__init__()
        self.redis, self.seen = client, seen
        client.flushall()
        self.processes, self.serial = {}, 0
        self.open = {}  # job -> front, for jobs that were accepted and that their front still awaits
        self.runs, self.endings = collections.Counter(), collections.Counter()
        self.last_read = {}

    def call(self, name, *arguments, twice=False):
        reply = self.redis.eval(script(name).source, 0, *arguments)
        if twice:
            self.redis.eval(script(name).source, 0, *arguments)
        return reply

    def table(self, key):
        return {name.decode(): json.loads(value) for name, value in self.redis.hgetall(key).items()}

    def pick(self, index, condition):
        jobs = [job for _, job in sorted(self.table(redis_keys.JOBS).items()) if condition(job)]
        return jobs[index % len(jobs)] if jobs else None

    def join(self, seat):
        self.serial += 1
        self.processes[seat] = f"{seat}.{self.serial}"
        self.call("join", self.processes[seat], LEASE_MS, "epoch")
        while self.call("sweep"):
            pass

    @initialize()
    def start(self):
        for seat in ("front0", "front1", "daemon0", "daemon1"):
            self.join(seat)
        for number, backend in enumerate(BACKENDS):
            self.report(f"daemon{number}", backend, up=True, twice=False)

    @rule(
        seat=st.sampled_from(["daemon0", "daemon1"]),
        backend=st.sampled_from(sorted(BACKENDS)),
        up=st.sampled_from([True, True, False]),
        twice=st.booleans(),
    )
    def report(self, seat, backend, up, twice):
        self.call("claim", self.processes[seat], LEASE_MS, backend, twice=twice)
        facts = json.dumps({**BACKENDS[backend], "up": up, "unloaded": {}})
        self.call("report_backend", self.processes[seat], backend, facts, "{}", 0, twice=twice)

    @rule(seat=st.sampled_from(["front0", "front1"]), jobs=st.lists(JOBS, min_size=1, max_size=4), twice=st.booleans())
    def submit(self, seat, jobs, twice):
        for fields in jobs:
            self.serial += 1
            job = {"id": f"j{self.serial}", "front": self.processes[seat], "bytes": 10, "prompt_cost": 5, **fields}
            job["pausable"] = "afresh"
            terms = {"queue_requests": QUEUE_REQUESTS, "client_requests": CLIENT_REQUESTS, **CLIENTS[job["client"]]}
            terms |= {"prefix_sizes": [9000, 9900], "warm_wait_ms": 1000}
            arguments = json.dumps(job), json.dumps(terms), "payload"
            verdict = self.call("submit", *arguments)[0].decode()
            self.seen[verdict] += 1
            if verdict == "accepted":
                self.open[job["id"]] = job["front"]
                if twice:
                    assert self.call("submit", *arguments)[0] == b"accepted"

    @rule(index=PICK, cost=st.integers(0, 500), twice=st.booleans())
    def deliver(self, index, cost, twice):
        if job := self.pick(index, lambda job: "daemon" in job):
            self.call("deliver", job["front"], f"data {job['id']} 1", "x", twice=twice)
            self.call("charge", job["daemon"], job["id"], job["charged"] + cost, twice=twice)
            assert self.table(redis_keys.JOBS)[job["id"]]["charged"] == job["charged"] + cost

    @rule(index=PICK, cost=st.integers(0, 500), twice=st.booleans())
    def finish(self, index, cost, twice):
        if job := self.pick(index, lambda job: "daemon" in job):
            self.call("finish", "a stranger", job["id"], cost, f"end {job['id']} 2", "")
            assert job["id"] in self.table(redis_keys.JOBS)
            self.call("finish", job["daemon"], job["id"], cost, f"end {job['id']} 2", "", twice=twice)

    @precondition(lambda self: self.open)
    @rule(index=PICK, twice=st.booleans())
    def cancel(self, index, twice):
        job_id = sorted(self.open)[index % len(self.open)]
        self.call("cancel", self.open.pop(job_id), job_id, twice=twice)

    @rule(index=PICK, twice=st.booleans())
    def wake_a_held_job(self, index, twice):
        if job := self.pick(index, lambda job: "only" in job and "daemon" not in job):
            self.call("reroute", job["front"], job["id"], job["context"], job["avoid"], twice=twice)

    @rule(backend=st.sampled_from(sorted(BACKENDS)), drained=st.sampled_from([0, 0, 1]))
    def drain(self, backend, drained):
        self.call("drain", backend, drained)

    @rule(backend=st.sampled_from(sorted(BACKENDS)), seat=st.sampled_from(["daemon0", "daemon1"]))
    def hand_over(self, backend, seat):
        if owner := self.table(redis_keys.BACKENDS)[backend].get("owner"):
            self.call("release", owner, backend, 0)
        self.report(seat, backend, up=True, twice=False)

    @rule(seat=st.sampled_from(["front0", "daemon0", "daemon1"]))
    def kill_and_sweep(self, seat):
        self.open = {job: front for job, front in self.open.items() if front != self.processes[seat]}
        self.call("renew", self.processes[seat], 0)
        self.join(seat)

    def read_inboxes(self):
        for process in self.processes.values():
            for entry_id, fields in self.redis.xrange(
                redis_keys.INBOX + process, "(" + self.last_read.get(process, "0-1")
            ):
                self.last_read[process] = entry_id.decode()
                for kind, job_id, _ in (header.decode().split() for header in fields):
                    self.seen[kind] += 1
                    self.runs[job_id] += kind == "run"
                    if kind in ("end", "lost", "shed"):
                        self.endings[job_id] += 1
                        self.open.pop(job_id, None)

    @invariant()
    def every_job_runs_and_ends_at_most_once_and_none_vanishes(self):
        self.read_inboxes()
        assert max([0, *self.runs.values(), *self.endings.values()]) <= 1
        jobs = self.table(redis_keys.JOBS)
        assert self.open.keys() <= jobs.keys()
        assert all("daemon" in jobs[cancelled] for cancelled in jobs.keys() - self.open.keys())

    @invariant()
    def counts_are_true_and_no_slot_idles(self):
        jobs, backends = self.table(redis_keys.JOBS).values(), self.table(redis_keys.BACKENDS)
        running = [job for job in jobs if "daemon" in job]
        waiting = [job for job in jobs if "daemon" not in job]
        for name, backend in backends.items():
            assert backend["busy"] == sum(job["backend"] == name for job in running) <= backend["slots"]
        state = json.loads(self.redis.get(redis_keys.STATE))
        assert (state["waiting"], state["bytes"]) == (len(waiting), 10 * len(waiting))
        assert len(waiting) <= QUEUE_REQUESTS
        for name, terms in CLIENTS.items():
            client = json.loads(self.redis.get(redis_keys.CLIENT + name) or '{"running": 0, "waiting": 0}')
            own = [job for job in waiting if job["client"] == name]
            limit = terms.get("running", 99)
            assert client["running"] == sum(job["client"] == name for job in running) <= limit
            assert client["waiting"] == len(own) <= CLIENT_REQUESTS
            for job in own if client["running"] < limit else ():
                assert not [backend for backend in backends.values() if could_start(job, client, backend)], job

    def teardown(self):
        for seat in list(self.processes):
            self.join(seat)
        lasting = (
            redis_keys.CLOCK,
            redis_keys.STATE,
            redis_keys.LEASES,
            redis_keys.INBOX,
            redis_keys.BACKENDS,
            redis_keys.BACKEND_NOTES,
            redis_keys.LISTINGS,
            redis_keys.OFFERS,
            redis_keys.ROUTES,
        )
        names = [name.decode() for name in self.redis.scan_iter() if self.redis.ttl(name) == -1]
        assert [name for name in names if not name.startswith(lasting)] == []


def could_start(job, client, backend):
    context = BACKENDS[backend["id"]]["contexts"].get(job["model"], -1)
    reserve = 0 if job["priority"] > 0 or client["running"] == 0 else backend["reserved"]
    return (
        backend.get("owner")
        and backend["up"]
        and not backend.get("drained")
        and backend["busy"] < backend["slots"] - reserve
        and (context == 0 or context >= job["context"])
        and job["avoid"] != backend["id"] == job.get("only", backend["id"])
        and (not job["continues"] or job["continues"] in backend["continues"])
    )


@pytest.fixture
def redis(tmp_path):
    server = RedisServer(tmp_path)
    yield server.client
    server.kill()


def test_the_invariants_hold_after_every_step(redis):
    seen = collections.Counter()
    run_state_machine_as_test(lambda: Queue(redis, seen), settings=settings(max_examples=60, stateful_step_count=60))
    reached = {"run", "started", "held", "end", "lost", "shed", "cancel", "client_requests", "queue_requests"}
    assert reached <= seen.keys(), "the sequences should reach every kind of transition"
