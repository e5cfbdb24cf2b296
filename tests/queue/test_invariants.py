"""Random sequences of the real scripts on a real Redis, with the design's invariants checked after every step."""

import collections
import json
import random
import sys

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
from tests.queue.scripted_queue import ANY_NEEDS, LEASE_MS, ScriptedQueue, person, standing
from tests.support.processes import RedisServer

CHAT = {"chat": True}
BACKENDS = {
    "small": {"slots": 2, "reserved": 0, "contexts": {"a": 100}, "continues": CHAT},
    "both": {"slots": 2, "reserved": 1, "contexts": {"a": 1000, "b": 0, "c": 100}, "continues": CHAT},
    "apart": {"slots": 2, "reserved": 0, "contexts": {"d": 0}, "continues": {}},
    "hosted": {"slots": 1, "reserved": 0, "contexts": {"a": 0, "d": 0}, "continues": {}, "overflow": 5},
}
# A shared device joins two pools, and a withheld model leaves its group.
VARIANTS = st.sampled_from([{}, {}, {"devices": ["gpu"]}, {"withheld": {"b": True}}])
CLIENTS = {
    "one": {"running": 1, "weight": 1},
    "two": {"running": 2, "weight": 3},
    "mate": {"weight": 3},
    "free": {"weight": 1},
    "webui": {"weight": 1, "user_running": 1},
    "batch": {"weight": 1},
}
FIELDS_OF = {"two": {"share": "class"}, "mate": {"share": "class"}, "batch": {"background": True, "pausable": "afresh"}}
QUEUE_REQUESTS, CLIENT_REQUESTS = 7, 4
JOBS = st.fixed_dictionaries(
    {
        "client": st.sampled_from([*sorted(CLIENTS), "free", "webui"]),
        "user": st.sampled_from(["", "", "u1", "u2"]),
        "model": st.sampled_from("aaaabcd"),
        "priority": st.sampled_from([0, 0, 0, 0, 5, -1]),
        "context": st.sampled_from([0, 0, 0, 0, 500]),
        "avoid": st.sampled_from(["", "", "", "", "small"]),
        "continues": st.sampled_from(["", "", "", "chat"]),
        "pausable": st.sampled_from(["chat", "chat", None]),
        "overflow": st.sampled_from([None, None, None, 0, 5]),
        "rank": st.sampled_from([None] * 5 + [2]),
        "hashes": st.sampled_from([None, ["h1"], ["h1", "h2"], ["h3"]]),
    }
)
PICK = st.integers(0, 50)


class Queue(RuleBasedStateMachine, ScriptedQueue):
    """Plays two fronts and two daemons. Every script runs twice where `twice` is drawn, as after a lost reply."""

    def __init__(self, client, seen):
        RuleBasedStateMachine.__init__(self)
        ScriptedQueue.__init__(self, client)
        self.seen = seen
        self.processes, self.serial = {}, 0
        self.open = {}  # job -> front, for jobs that were accepted and that their front still awaits
        self.runs, self.endings = collections.Counter(), collections.Counter()
        self.last_read = {}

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
            self.report(f"daemon{number % 2}", backend, up=True, twice=False, variant={})

    @rule(
        seat=st.sampled_from(["daemon0", "daemon1"]),
        backend=st.sampled_from(sorted(BACKENDS)),
        up=st.sampled_from([True, True, True, False]),
        twice=st.booleans(),
        variant=VARIANTS,
    )
    def report(self, seat, backend, up, twice, variant):
        self.call("claim", self.processes[seat], LEASE_MS, backend, twice=twice)
        facts = json.dumps({**BACKENDS[backend], "up": up, "unloaded": {}, **variant})
        self.call("report_backend", self.processes[seat], backend, facts, "{}", 0, twice=twice)

    @rule(seat=st.sampled_from(["front0", "front1"]), jobs=st.lists(JOBS, min_size=2, max_size=6), twice=st.booleans())
    def submit(self, seat, jobs, twice):
        for fields in jobs:
            self.submit_one(seat, fields, twice, queue_requests=QUEUE_REQUESTS, client_requests=CLIENT_REQUESTS)

    def submit_one(self, seat, fields, twice=False, **limits):
        self.serial += 1
        job = {"id": f"j{self.serial}", "front": self.processes[seat], "bytes": 10, "prompt_cost": 5, **fields}
        job = {name: value for name, value in (job | FIELDS_OF.get(job["client"], {})).items() if value is not None}
        terms = {"prefix_sizes": [9000, 9900], "warm_wait_ms": 1000, **limits, **CLIENTS[job["client"]]}
        arguments = json.dumps(job), json.dumps(terms), "payload"
        before = self.view()
        verdict = self.call("submit", *arguments)[0].decode()
        self.seen[verdict] += 1
        after = self.view()
        for shed in (before.jobs[name] for name in before.jobs.keys() - after.jobs.keys()):
            assert not {"background", "rank", "resumed"} & shed.keys()
            assert "background" not in job
        for scope, count in (
            ("client_requests", self.waiting_of(job["client"])),
            ("queue_requests", self.waiting_like(job)),
        ):
            assert count(after) <= max(count(before), limits.get(scope, 99))
        if verdict == "accepted":
            self.open[job["id"]] = job["front"]
            if twice:
                assert self.call("submit", *arguments)[0] == b"accepted"
        for victim in after.running:
            if "yields_to" in victim and "yields_to" not in before.jobs.get(victim["id"], {}):
                assert "background" in victim or victim["yields_to"] != job["id"], "only a batch makes way at once"
                self.seen["asked at once"] += 1
                self.decline(victim)

    def waiting_of(self, client):
        return lambda view: sum(job["client"] == client for job in view.waiting)

    def waiting_like(self, newcomer):
        return lambda view: sum(("background" in job) == ("background" in newcomer) for job in view.waiting)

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
            self.end_in_order(job, cost, twice)

    @rule(model=st.sampled_from("ad"), lines=st.integers(3, 6))
    def run_short_lines(self, model, lines):
        for _ in range(lines):
            self.submit_one("front0", {**ANY_NEEDS, "client": "batch", "user": "", "model": model, "priority": 0})
        self.end_a_short_line(0)

    @rule(index=PICK)
    def end_a_short_line(self, index):
        if job := self.pick(index, lambda job: "daemon" in job and "background" in job):
            job["started"] += LEASE_MS  # however slowly this test runs
            self.redis.hset(redis_keys.JOBS, job["id"], json.dumps(job))
            self.end_in_order(job, 10)

    def check_prefetch(self, view, job):
        """It overtakes no live job that could have had the slot."""
        self.seen["prefetched"] += 1
        for rival in view.waiting:
            if "background" not in rival and view.is_below_limits(rival, CLIENTS[rival["client"]]):
                backend = view.backends[job["backend"]]
                assert not view.could_start(rival, backend | {"busy": backend["busy"] - 1}), rival

    def end_in_order(self, job, cost, twice=False):
        """Ends a job, and checks that its slot goes to nobody out of turn."""
        before = self.view()
        self.call("finish", job["daemon"], job["id"], cost, f"end {job['id']} 2", "", twice=twice)
        after = self.view()
        for each in after.running:
            if "behind" in each and "daemon" not in before.jobs[each["id"]]:
                self.check_prefetch(after, each)
        self.seen.update(field for field in ("behind", "next") if field in job)
        started = [each for each in after.in_slots if "daemon" not in before.jobs[each["id"]]]
        if len(started) != 1 or {"yields_to", "behind", "next"} & job.keys():
            return
        winner, backend = before.jobs[started[0]["id"]], started[0]["backend"]
        between = before  # as it was while the slot was free
        between.running = [each for each in before.running if each["id"] != job["id"]]
        between.pausable.discard(job["id"])
        between.backends[job["backend"]]["busy"] -= 1
        for rival in after.waiting:
            terms = CLIENTS[rival["client"]]
            if between.is_below_limits(rival, terms) and between.could_start(rival, between.backends[backend]):
                self.seen["contested"] += 1
                assert standing(rival) <= standing(winner), (rival, winner)
                if person(rival) == person(winner) and rival["lane"] == winner["lane"]:
                    assert ("resumed" not in winner, winner["seq"]) < ("resumed" not in rival, rival["seq"])

    @rule(accepts=st.sampled_from([True, True, False]), twice=st.booleans())
    def pause(self, accepts, twice):
        self.let_time_pass(100)
        before, daemon = self.view(), self.processes["daemon0"]
        self.call("reclaim", daemon, json.dumps(dict.fromkeys(BACKENDS, False)), "[]", "[]", twice=twice)
        victims = [job for job in self.view().running if "yields_to" in job]
        assert len({victim["pool"] for victim in victims}) == len(victims)
        for job in before.waiting:
            if any(self.is_plainly_owed(before, job, other) for other in before.running):
                assert job["pool"] in {victim["pool"] for victim in victims}, job
        for victim in victims:
            self.check_is_owed(before, before.jobs[victim["yields_to"]], victim)
        for victim in victims:
            self.give_way(victim) if accepts else self.decline(victim)

    def is_plainly_owed(self, view, job, victim):
        """Some of the cases: a person with nothing running against a lower priority, or a larger share."""
        runs = collections.Counter(each["share"] for each in view.running if each["pool"] == job["pool"])
        is_outnumbered = not runs[job["share"]] and runs[victim["share"]] > 1 and "background" not in job
        return (
            victim["id"] in view.pausable
            and victim["pool"] == job["pool"]
            and "only" not in job
            and view.is_idle(job)
            and view.is_below_limits(job, CLIENTS[job["client"]])
            and view.has_room(job, view.backends[victim["backend"]], freed=1)
            and (job["priority"] > victim["priority"] or (job["priority"] == victim["priority"] and is_outnumbered))
            and not any(other["lane"] == job["lane"] and other["share"] != job["share"] for other in view.waiting)
        )

    def check_is_owed(self, view, job, victim):
        assert victim["id"] in view.pausable
        assert view.has_room(job, view.backends[victim["backend"]], freed=1)
        assert view.is_below_limits(job, CLIENTS[job["client"]])
        assert job["priority"] >= victim["priority"]
        if job["priority"] == victim["priority"]:
            self.seen["paused for an equal"] += 1
            assert view.is_idle(job)
            assert sum(each["share"] == victim["share"] for each in view.running) > 1

    def give_way(self, victim):
        if "next" in victim:
            self.call("finish", victim["daemon"], victim["next"], 0, f"end {victim['next']} 1", "")
        before = self.view()
        self.end_in_order(victim, victim["charged"])
        claimant = self.table(redis_keys.JOBS)[victim["yields_to"]]
        if before.is_below_limits(claimant, CLIENTS[claimant["client"]]):
            assert "daemon" in claimant
        fields = {
            name: victim[name] for name in ("client", "user", "model", "priority", "context", "avoid", "pausable")
        }
        self.submit_one("front1", {**fields, "continues": "", "resumed": victim["backend"]})
        for job in self.view().running:  # the end of one pause asks for the next
            if "yields_to" in job and job["pool"] == victim["pool"]:
                self.decline(job)

    def decline(self, victim):
        self.seen["declined"] += 1
        self.call("reclaim", victim["daemon"], "{}", json.dumps([victim["id"]]), "[]")
        after = self.view()
        assert victim["id"] not in after.pausable
        for job in after.running:
            if "yields_to" in job and job["pool"] == victim["pool"]:
                self.decline(job)

    def check_nobody_starves(self):
        """Under a flood that never ends, every job of its priority or above still gets a slot."""
        for number, backend in enumerate(BACKENDS):
            self.call("drain", backend, 0)
            self.hand_over(backend, f"daemon{number % 2}")
        owed = {job["id"] for job in self.view().waiting if job["priority"] >= 0 and fits_somewhere(job)}
        flood = {**ANY_NEEDS, "client": "free", "user": "", "model": "a", "priority": 0}
        for _ in range(6):
            self.submit_one("front1", flood)
        for _ in range(100):
            view = self.view()
            if not owed & {job["id"] for job in view.waiting}:
                return
            for job in view.waiting:
                if "only" in job:
                    self.call("reroute", job["front"], job["id"], job["context"], job["avoid"], "")
            oldest = min(self.view().running, key=lambda job: (job["started"], job["seq"]))
            self.call("finish", oldest["daemon"], oldest["id"], 200, f"end {oldest['id']} 2", "")
            if oldest["client"] == "free":
                self.submit_one("front1", flood)
        raise AssertionError(f"these never started: {[job for job in view.waiting if job['id'] in owed]}")

    @precondition(lambda self: self.open)
    @rule(index=PICK, twice=st.booleans())
    def cancel(self, index, twice):
        job_id = sorted(self.open)[index % len(self.open)]
        self.call("cancel", self.open.pop(job_id), job_id, twice=twice)

    @rule(index=PICK, twice=st.booleans())
    def wake_a_held_job(self, index, twice):
        if job := self.pick(index, lambda job: "only" in job and "daemon" not in job):
            self.call("reroute", job["front"], job["id"], job["context"], job["avoid"], "", twice=twice)

    @rule(backend=st.sampled_from(sorted(BACKENDS)), drained=st.sampled_from([0, 0, 1]))
    def drain(self, backend, drained):
        self.call("drain", backend, drained)

    @rule(backend=st.sampled_from(sorted(BACKENDS)), seat=st.sampled_from(["daemon0", "daemon1"]))
    def hand_over(self, backend, seat):
        if owner := self.table(redis_keys.BACKENDS)[backend].get("owner"):
            self.call("release", owner, backend, 0)
        self.report(seat, backend, up=True, twice=False, variant={})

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
        view = self.view()
        for name, backend in view.backends.items():
            assert backend["busy"] == sum(job["backend"] == name for job in view.in_slots) <= backend["slots"]
        pairs = {(job["behind"], job["id"]) for job in view.running if "behind" in job}
        assert pairs == {(job["id"], job["next"]) for job in view.in_slots if "next" in job}
        for ahead, behind in ([view.jobs[name] for name in pair] for pair in pairs):
            assert all(ahead[field] == behind[field] for field in ("daemon", "backend", "model", "background"))
            assert behind["id"] not in view.pausable
        state = json.loads(self.redis.get(redis_keys.STATE))
        assert (state["waiting"], state["bytes"]) == (len(view.waiting), 10 * len(view.waiting))
        for name, terms in CLIENTS.items():
            client = json.loads(self.redis.get(redis_keys.CLIENT + name) or '{"running": 0, "waiting": 0}')
            assert client["running"] == sum(job["client"] == name for job in view.running) <= terms.get("running", 99)
            assert client["waiting"] == self.waiting_of(name)(view)
        for job in view.running:
            assert not job["user"] or len(view.runs_of(job)) <= CLIENTS[job["client"]].get("user_running", 99)
        for job in view.waiting:
            if view.is_below_limits(job, CLIENTS[job["client"]]):
                assert not [name for name, backend in view.backends.items() if view.could_start(job, backend)], job

    def teardown(self):
        if self.processes and sys.exception() is None:
            self.check_nobody_starves()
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


def fits_somewhere(job):
    return not (job["model"] == "c" and job["context"]) and not (job["model"] == "d" and job["continues"])


@pytest.fixture
def redis(tmp_path):
    server = RedisServer(tmp_path)
    yield server.client
    server.kill()


def play_both_kinds_of_pause(queue):
    """Random sequences are not sure to reach these."""
    queue.start()
    job = {"user": "", "model": "a", "priority": 0, "context": 0, "avoid": "", "continues": "", "pausable": "chat"}
    for client in ("free", "free", "batch", "one", "two"):  # the last finds every slot taken
        queue.submit_one("front0", job | {"client": client})
    queue.pause(accepts=True, twice=False)


def test_the_invariants_hold_after_every_step(redis):
    seen = collections.Counter()
    play_both_kinds_of_pause(Queue(redis, seen))
    run_state_machine_as_test(lambda: Queue(redis, seen), settings=settings(max_examples=40, stateful_step_count=50))
    reached = {"run", "started", "held", "end", "lost", "shed", "cancel", "client_requests", "queue_requests"}
    reached |= {
        "pause",
        "paused for an equal",
        "declined",
        "contested",
        "asked at once",
        "prefetched",
        "behind",
        "next",
    }
    assert reached <= seen.keys(), "the sequences should reach every kind of transition"


@pytest.mark.parametrize("seed", range(3))
def test_shares_that_keep_waiting_are_served_by_weight(redis, seed):
    weights, dearest, chance = {"free": 1, "mate": 3}, 500, random.Random(seed)
    fields = {**ANY_NEEDS, "user": "", "model": "d", "priority": 0, "pausable": "afresh"}  # so no slot is kept spare
    queue, served = Queue(redis, collections.Counter()), collections.Counter()
    queue.start()
    for client in [*weights] * 4:
        queue.submit_one("front0", fields | {"client": client})
    for _ in range(60):
        job, cost = min(queue.view().running, key=lambda job: (job["started"], job["seq"])), chance.randint(50, dearest)
        queue.submit_one("front0", fields | {"client": job["client"]})
        queue.call("finish", job["daemon"], job["id"], cost, f"end {job['id']} 2", "")
        served[job["client"]] += cost / weights[job["client"]]
        assert abs(served["free"] - served["mate"]) <= dearest * (BACKENDS["apart"]["slots"] + 1)
