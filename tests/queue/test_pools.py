"""Shares by pool and priority, on the scripts alone, where every cost and every ending is exact."""

import collections
import itertools

import pytest

from llm_server.queue import cluster, redis_keys
from llm_server.queue.messages import BackendFacts, Job, Limits
from tests.queue.scripted_queue import LEASE_MS, ScriptedQueue
from tests.support.processes import RedisServer


class Pools(ScriptedQueue):
    def __init__(self, client):
        super().__init__(client)
        self.numbers = itertools.count()
        for process in ("front.1", "daemon.1"):
            self.call("join", process, LEASE_MS, "epoch")

    def backend(self, name, models, slots=1, **facts):
        self.call("claim", "daemon.1", LEASE_MS, name)
        encoded = BackendFacts(True, slots, 0, dict.fromkeys(models, 0), {}, {"chat": True}, **facts).encode()
        while self.call("report_backend", "daemon.1", name, encoded, "{}", 0):
            pass

    def submit(self, client, model="chat", priority=0, times=1, limits=None, **fields):
        for _ in range(times):
            job = Job(f"{next(self.numbers)}.1", client, "", model, priority, 0, "", "", 0, pausable="chat")
            terms = Limits(1, None)._replace(**limits or {})
            verdict = self.call("submit", job._replace(**fields).encode("front.1", 1, False), terms.encode(), "")[0]
        return verdict.decode()

    def finish(self, backend, cost=100, client=None):
        """Ends the oldest job there, or the client's, and returns it."""
        running = (job for job in self.view().running if job["backend"] == backend and client in (None, job["client"]))
        job = min(running, key=lambda job: job["seq"])
        self.call("finish", "daemon.1", job["id"], cost)
        return job

    def order(self, backend, count):
        return "".join(self.finish(backend)["client"] for _ in range(count))


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    yield server.client
    server.kill()


@pytest.fixture
def pools(redis):
    return Pools(redis)


@pytest.mark.parametrize(("devices", "expected"), [(None, "gababab"), (["gpu"], "gbbbaaa")])
def test_work_costs_a_turn_only_in_its_own_pool(pools, devices, expected):
    pools.backend("one", ["chat"], devices=devices)
    pools.backend("two", ["embedder"], devices=devices)
    pools.backend("hosted", ["chat", "embedder"], overflow=10)
    for client, times in (("g", 1), ("a", 3), ("b", 3)):
        pools.submit(client, times=times)
    pools.submit("a", "embedder", times=2)
    pools.finish("two", cost=100_000)
    assert pools.order("one", 7) == expected


def test_a_backlog_at_a_low_priority_keeps_no_debt_alive_above_it(pools):
    pools.backend("one", ["chat"])
    pools.submit("a", priority=-1, times=5)
    pools.submit("a", times=2)
    for _ in range(3):
        pools.finish("one", cost=100_000)
    pools.submit("a", times=3)
    pools.submit("b", times=3)
    assert pools.order("one", 7) == "a" + "ababab"


@pytest.mark.parametrize(("cost", "in_a_row"), [(100, 4), (10_000, 2)])
def test_a_client_with_work_running_keeps_its_credit_up_to_a_bound(pools, cost, in_a_row):
    pools.backend("one", ["chat"], slots=2)
    pools.submit("g", times=2)
    pools.submit("a")
    pools.submit("b", times=10)
    pools.order("one", 2)
    for _ in range(5):
        pools.finish("one", cost, client="b")
    pools.submit("a", times=4)
    started = []
    for _ in range(4):
        newest = max(pools.view().running, key=lambda job: (job["client"] == "b", job["seq"]))
        pools.call("finish", "daemon.1", newest["id"], cost if newest["client"] == "a" else 0)
        started.append(max(pools.view().running, key=lambda job: (job["client"] == "b", job["seq"]))["client"])
    assert started == ["a"] * in_a_row + ["b"] * (4 - in_a_row)


def test_a_client_at_its_limit_gets_its_highest_priority_next_and_blocks_nobody(pools):
    pools.backend("one", ["chat"], slots=3)
    for priority in (-3, -9, -1, -5):
        pools.submit("a", priority=priority, limits={"running": 1})
    pools.submit("b", priority=-20)
    assert sorted(job["client"] for job in pools.view().running) == ["a", "b"]
    assert [pools.finish("one", client="a")["priority"] for _ in range(4)] == [-3, -1, -5, -9]


def test_a_long_queue_follows_its_model_to_a_new_backend(pools):
    pools.backend("one", ["a", "b"])
    pools.submit("g", "a")
    pools.submit("c", "b", times=300)
    pools.backend("two", ["b"], slots=300)
    assert collections.Counter(job["backend"] for job in pools.view().running) == {"one": 1, "two": 300}


def test_background_work_neither_sheds_nor_is_shed_and_is_nobodys_company(pools):
    pools.backend("one", ["chat"], slots=2)
    full = {"queue_requests": 2}
    assert pools.submit("batch", times=4, limits=full, background=True) == "accepted"
    assert pools.submit("a", priority=-100, times=2, limits=full, pausable=None) == "accepted"
    assert pools.submit("batch", limits=full, background=True) == "queue_requests"
    assert len(pools.view().waiting) == 4
    assert pools.order("one", 2) == "batch" * 2
    assert [job["client"] for job in pools.view().running] == ["a", "a"]


def test_the_spare_slot_is_given_up_when_nobody_else_has_come_for_a_quarter_of_an_hour(pools):
    pools.backend("one", ["chat"], slots=2)
    pools.submit("b")
    pools.finish("one")
    pools.submit("a", times=2, pausable=None)
    for minutes, running in ((14, 1), (2, 2)):
        pools.let_time_pass(minutes * 60_000)
        pools.call("rematch", "daemon.1")
        assert len(pools.view().running) == running


def test_a_paused_job_goes_back_to_its_backend(pools):
    pools.backend("one", ["chat"], slots=4)
    pools.backend("two", ["chat"], slots=4)
    pools.submit("a", times=2, resumed="two")
    assert [job["backend"] for job in pools.view().running] == ["two", "two"]


def test_a_newcomer_waits_behind_no_lower_priority_and_would_pause_one(pools):
    pools.backend("one", ["chat"])
    pools.submit("a", priority=-1, times=4)
    pools.submit("b")
    assert cluster.snapshot(pools).outlooks == {"chat": cluster.Outlook(ahead=1, would_pause=True)}
    pools.submit("c", priority=1)
    assert cluster.snapshot(pools).outlooks == {"chat": cluster.Outlook(ahead=2, would_pause=False)}
    assert not pools.redis.exists(redis_keys.PAUSING + "chat")
