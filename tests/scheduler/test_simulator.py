"""Seeded runs of the whole cluster under faults. A failure names its seed: `World(random_scenario(seed), SETTINGS)`."""

import collections
import functools
import time

import pytest

from llm_server.queue import recovery, redis_keys
from llm_server.scheduler import admission, lanes, ledger, limits, loading, pausing, pools, shares
from llm_server.scheduler.limits import Limit
from llm_server.settings.model import Settings
from llm_server.simulator.checks import Violation
from llm_server.simulator.scenario import Client, EngineModel, Fault, Request, Scenario
from llm_server.simulator.world import World
from tests.scheduler.random_scenario import random_scenario
from tests.scheduler.real_store import RealStore
from tests.support.processes import RedisServer

SETTINGS = Settings(scheduler={"swap_wait": 1})
ANN, BOB = Client.named("ann"), Client.named("bob")


def play(seeds, run=lambda scenario: World(scenario, SETTINGS)):
    seen = collections.Counter()
    for seed in seeds:
        world = run(random_scenario(seed))
        seen.update(life.ending for life in world.run(longest=400))
        seen += world.checks.seen
    return seen


@pytest.mark.parametrize("seeds", [range(500), pytest.param(range(500, 2000), marks=pytest.mark.large)], ids=str)
def test_the_invariants_hold_in_thousands_of_runs(seeds):
    seen = play(seeds)
    reached = {"whole", "refused", "left", "front died", "stale commit", "Refused", "Pause", "Order", "overflowed"}
    reached |= {"waits for tokens", "waits for cost", "waits for token_rate"}
    assert (
        reached | {"slot", "cache", "loading", "own_limit", "quota", "paused", "down", "in line for room"}
        <= seen.keys()
    )


def test_a_run_is_the_same_every_time():
    first, second = (World(random_scenario(7), SETTINGS).run() for _ in range(2))
    assert first == second


def floods(clients, faults=(), tokens=(40, 40), **more):
    """The tokens that each account was served, for as long as all of them had requests waiting."""
    requests = [
        Request(0.3, client, tokens=size, prompt_tokens=0)
        for _ in range(80)
        for client, size in zip(clients, tokens, strict=False)
    ]
    lives = World(Scenario([EngineModel("a", slots=4)], requests, faults, **more), SETTINGS).run()
    accounts = [client.principal.account for client in clients]
    until = min(max(life.started for life in lives if life.request.client is client) for client in clients)
    early = [life for life in lives if life.started <= until]
    return [sum(life.generated for life in early if life.request.client.principal.account == name) for name in accounts]


def test_shares_are_served_by_tokens_and_weight():
    ann, bob = floods([ANN, BOB._replace(weight=3)])
    assert bob / ann == pytest.approx(3, rel=0.2)
    ann, bob = floods([ANN, BOB], tokens=(10, 80))
    assert bob / ann == pytest.approx(1, rel=0.25)
    ann, *members = floods([ANN, *(Client.named(name, group="class") for name in "xy")], tokens=(40, 40, 40))
    assert sum(members) / ann == pytest.approx(1, rel=0.2)


@pytest.mark.parametrize("kind", ["kill", "freeze", "disconnect"])
def test_shares_stay_fair_across_a_change_of_leader(kind):
    ann, bob = floods([ANN, BOB._replace(weight=3)], [Fault(1.5, kind, "leader", 3)], daemons=2, lease=2.5)
    assert bob / ann == pytest.approx(3, rel=0.3)


def test_a_quota_is_overshot_by_one_request_at_most():
    quota = Limit("", "class", "tokens", "today", 1000)
    requests = [Request(0.3, Client.named(name, group="class").limited(quota)) for name in "abcdefgh" * 4]
    lives = World(Scenario([EngineModel("a", slots=16)], requests, fronts=2), SETTINGS).run()
    assert 1000 <= sum(140 for life in lives if life.ending == "whole") < 1000 + 140


@pytest.mark.parametrize("kind", ["kill", "freeze"])
@pytest.mark.parametrize("seed", range(10))
def test_new_requests_start_within_two_seconds_of_losing_the_leader(kind, seed):
    at = 1 + seed / 40  # anywhere between two heartbeats
    scenario = Scenario(
        [EngineModel("a")], [Request(at + 0.001, ANN)], [Fault(at, kind, "leader", 30)], seed, daemons=2
    )
    (life,) = World(scenario, SETTINGS).run()
    assert 1 < life.started - life.arrived < 2


def test_a_leader_that_is_only_slow_costs_no_attempt():
    stalls = [Fault(0.5 + 2 * number, "freeze", "leader", 1.6) for number in range(5)]
    requests = [Request(0.3 + number / 10, ANN, tokens=100) for number in range(100)]
    lives = World(
        Scenario([EngineModel("a", slots=4), EngineModel("b", slots=4)], requests, stalls, daemons=2), SETTINGS
    ).run()
    assert {(life.ending, life.attempts) for life in lives} == {("whole", 1)}


def nothing(*_, **__):
    pass


PLANTED_IN_THE_POLICY = {
    "weights are ignored": (
        shares.Shares,
        "add",
        lambda self, job, level, cost: self._set(job.path[:level], self.counter(job.path[:level]) + cost),
    ),
    "nobody is charged": (shares.Shares, "add", nothing),
    "a line is a stack": (lanes.JobState, "order", property(lambda job: (True, -job.seq))),
    "a running limit never holds": (limits.Scope, "check_limit", nothing),
    "the throttled are forgotten": (lanes.WaitingJobs, "put_back", lambda self, throttled: set()),
    "nothing is set aside": (limits.Quota, "check_limit", nothing),
    "a token rate forgets what was used": (limits.TokenRate, "_drained_at", lambda self: 0),
    "a token rate never opens": (limits.TokenRate, "opens_at", nothing),
    "a dead front keeps its tokens": (admission.Admission, "release_all_of", nothing),
    "the spare slot is kept from everyone": (
        pools.Pool,
        "find_room",
        lambda self, lane, is_idle, now, find=pools.Pool.find_room: find(self, lane, False, now),
    ),
    "anyone is owed a slot": (pausing, "is_owed", lambda job, victim: True),
    "an engine is unloaded under its jobs": (loading.Residency, "needs", lambda self, job: False),
    "a strict cache is overfilled": (ledger.Ledger, "size", lambda self, job: 1),
}
CAUGHT_BY = {  # the seeded runs catch the rest
    "weights are ignored": test_shares_are_served_by_tokens_and_weight,
    "nobody is charged": test_shares_are_served_by_tokens_and_weight,
    "nothing is set aside": test_a_quota_is_overshot_by_one_request_at_most,
}


@pytest.mark.parametrize("fault", PLANTED_IN_THE_POLICY)
def test_a_fault_in_the_policy_is_caught(fault, monkeypatch):
    monkeypatch.setattr(*PLANTED_IN_THE_POLICY[fault])
    with pytest.raises(AssertionError):
        CAUGHT_BY.get(fault, lambda: play(range(2000)))()


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    yield server.client
    server.kill()


@pytest.fixture
def on_real_redis(redis, monkeypatch):
    def world_for(scenario, patches=()):
        world = World(scenario, SETTINGS, functools.partial(RealStore, redis, patches=patches))
        monkeypatch.setattr(time, "monotonic", lambda: world.clock.now)
        return world

    monkeypatch.setattr(recovery.gevent, "sleep", nothing)
    return world_for


def test_the_invariants_hold_on_the_real_scripts_and_they_leave_nothing_behind(on_real_redis, redis):
    held = ("QUEUE", "JOBS", "PAYLOADS", "RUNNING", "BUSY", "JOBS_OF", "WAITING_OF", "WAITING_OWNERS", "WAITING_FOR")
    seen = collections.Counter()
    for seed in range(50):
        seen += play([seed], on_real_redis)
        assert [key for name in held for key in redis.keys(getattr(redis_keys, name) + "*")] == []
    assert {"stale commit", "Shed", "Pause", "Order", "ProcessLeft", "Cancel"} <= seen.keys()


# A daemon's calls are slow or repeated while another takes its place, or while it changes what a backend can do.
BUSY = [Request(0.3 + number / 20, ANN, tokens=100) for number in range(30)]
PLANTED_IN_THE_FENCE = {
    "any token will do": (
        "if call('GET', K.leader) ~= ARGV[1] then return 0 end",
        "",
        [Fault(0.6, "freeze", "leader", 2)],
    ),
    "a job may start twice": (
        "if not job or job.daemon then return end  --",
        "if job and job.daemon then return tell(daemon, M.run, id, backend_id) end if not job then return end --",
        [Fault(0, "repeat", "daemon0", 3), Fault(0, "repeat", "daemon1", 3)],
    ),
}


@pytest.mark.parametrize("fault", PLANTED_IN_THE_FENCE)
def test_a_fault_in_the_fence_is_caught(on_real_redis, fault):
    *patch, faults = PLANTED_IN_THE_FENCE[fault]
    scenario = Scenario([EngineModel("a")], BUSY, faults, daemons=2)
    on_real_redis(scenario).run()
    with pytest.raises(Violation):
        on_real_redis(scenario, [patch]).run()


@pytest.mark.parametrize("is_guarded", [True, False])
def test_redis_keeps_a_mistaken_leader_from_overfilling_an_engine(on_real_redis, monkeypatch, is_guarded):
    monkeypatch.setattr(pools.Slots, "has_room", lambda self, *_, **__: len(self.jobs) <= self.state.slots)
    monkeypatch.setattr(pools.Slots, "rank_in_pools", lambda self: [pool.open.put(self.id, 0) for pool in self.pools])
    patches = [] if is_guarded else [("busy_slots(backend_id) < backend.slots", "true")]
    world = on_real_redis(Scenario([EngineModel("a")], [Request(0.3, ANN, tokens=5)] * 3), patches)
    if is_guarded:
        assert {life.ending for life in world.run()} == {"whole"}
    else:
        with pytest.raises(Violation, match="3 requests in 2 slots"):
            world.run()
