"""Who goes next, and where."""

import collections
import random

import pytest

from llm_server.protocol.usage import Usage
from llm_server.scheduler import events
from llm_server.scheduler.limits import BATCH_QUEUE, QUEUE, Limit
from llm_server.scheduler.ranking import Ranking

BATCH = {"is_batch": True}


@pytest.mark.parametrize(("devices", "expected"), [((), "gababab"), (["gpu"], "gbbbaaa")])
def test_work_is_charged_only_in_its_own_pool(queue, devices, expected):
    queue.backend("one", ["chat"], devices=devices)
    queue.backend("two", ["embedder"], devices=devices)
    queue.backend("hosted", ["chat", "embedder"], overflow=10)
    for account, times in (("g", 1), ("a", 3), ("b", 3)):
        queue.submit(account, times=times)
    queue.submit("a", "embedder", times=2)
    queue.finish("two", cost=100_000)
    assert queue.order("one", 7) == expected


def test_a_backlog_at_a_low_priority_keeps_no_debt_alive_above_it(queue):
    queue.backend("one")
    queue.submit("a", priority=-1, times=5)
    queue.submit("a", times=2)
    for _ in range(3):
        queue.finish(cost=100_000)
    queue.submit("a", times=3)
    queue.submit("b", times=3)
    assert queue.order("one", 7) == "a" + "ababab"


@pytest.mark.parametrize(("cost", "in_a_row"), [(100, 4), (10_000, 2)])
def test_an_account_with_work_running_keeps_its_credit_up_to_a_bound(queue, cost, in_a_row):
    queue.backend("one", slots=2)
    queue.submit("g", times=2)
    queue.submit("a")
    queue.submit("b", times=10)
    queue.order("one", 2)
    for _ in range(5):
        queue.finish(cost=cost, account="b")
    queue.submit("a", times=4)
    started = []
    for _ in range(4):
        newest = queue.scheduler.jobs[queue.last(events.Start).job]
        queue.tell(events.Ended(newest.id, Usage(cost if newest.account.id == "a" else 0)))
        started.append(queue.scheduler.jobs[queue.last(events.Start).job].account.id)
    assert started == ["a"] * in_a_row + ["b"] * (4 - in_a_row)


def test_an_account_at_its_limit_gets_its_highest_priority_next_and_blocks_nobody(queue):
    queue.backend("one", slots=3)
    for priority in (-3, -9, -1, -5):
        queue.submit("a", priority=priority, limits=[Limit("", "a", "running", "", 1)])
    queue.submit("b", priority=-20)
    assert queue.accounts() == ["a", "b"]
    assert [queue.finish(account="a").priority for _ in range(4)] == [-3, -1, -5, -9]


def test_a_long_queue_follows_its_model_to_a_new_backend(queue):
    queue.backend("one", ["a", "b"])
    queue.submit("g", "a")
    queue.submit("c", "b", times=600)
    queue.backend("two", ["b"], slots=600)
    assert collections.Counter(job.backend for job in queue.running()) == {"one": 1, "two": 600}


def test_a_deep_queue_that_has_yet_to_be_placed_again_sends_nothing_off_the_site(queue):
    queue.backend("home", up=False)
    queue.backend("api", hosted=True, overflow=5)
    queue.submit("a", times=600)
    queue.backend("home")
    queue.tell(events.Ended(queue.running("api")[0].id))
    assert queue.running("api") == []


def test_a_batch_neither_sheds_nor_is_shed_and_is_nobodys_company(queue):
    queue.backend("one", slots=2)
    live, batch = ([Limit("", scope, "waiting", "", 2)] for scope in (QUEUE, BATCH_QUEUE))
    queue.submit("b", times=4, limits=batch, needs=BATCH, pausable="")
    queue.submit("a", priority=-100, times=2, limits=live, pausable="")
    refused = queue.submit("b", limits=batch, needs=BATCH)
    assert [action.job for action in queue.actions if isinstance(action, events.Shed)] == [refused]
    assert queue.order("one", 2) == "batch:b" * 2
    assert queue.accounts() == ["a", "a"]


def test_the_spare_slot_is_given_up_when_nobody_else_has_come_for_a_quarter_of_an_hour(queue):
    queue.backend("one", slots=2)
    queue.submit("b")
    queue.finish()
    queue.submit("a", times=2, pausable="")
    for minutes, running in ((14, 1), (2, 2)):
        queue.wait(minutes * 60)
        queue.backend("one", slots=2)  # its daemon reports every few seconds
        assert len(queue.running()) == running


def test_a_paused_job_goes_back_to_its_backend(queue):
    queue.backend("one", slots=4)
    queue.backend("two", slots=4)
    queue.submit("a", times=2, paused_on="two")
    assert [job.backend for job in queue.running()] == ["two", "two"]


def test_a_newcomer_waits_behind_no_lower_priority_and_would_pause_one(queue):
    queue.backend("one")
    queue.submit("a", priority=-1, times=4)
    queue.submit("b")
    assert queue.scheduler.estimates(0) == {"chat": events.Estimate(ahead=1, would_pause=True)}
    queue.submit("c", priority=1)
    assert queue.scheduler.estimates(0) == {"chat": events.Estimate(ahead=2, would_pause=False)}
    assert queue.count(events.Pause) == 0


def test_a_silent_daemon_gets_no_job_and_its_work_does_not_overflow_for_that(queue):
    queue.backend("home", silent=True)
    queue.backend("api", hosted=True, overflow=60)
    job = queue.submit("a")
    assert queue.wait(5) == []
    assert queue.scheduler.place_of(job, queue.now).reason == "down"
    queue.backend("home")
    assert queue.last(events.Start).backend == "home"


def test_a_job_that_redis_refuses_keeps_its_place(queue):
    queue.backend("one")
    first, _ = queue.submit("a"), queue.submit("a")
    queue.backend("one", up=False)
    queue.tell(events.Refused(first))
    queue.backend("one")
    assert [job.id for job in queue.running()] == [first]


def test_a_ranking_agrees_with_a_sorted_list():
    chance, ranking, scores = random.Random(1), Ranking(), {}
    for _ in range(3000):
        member = ranking.first() if scores and chance.random() < 0.3 else chance.randrange(40)
        if chance.random() < 0.5:
            assert ranking.remove(member) == (scores.pop(member, None) is not None)
        else:
            scores[member] = chance.randrange(10)
            ranking.put(member, scores[member])
        expected = sorted(scores, key=lambda each: (scores[each], each))
        assert list(ranking) == expected
        assert ranking.rank(member) == (expected.index(member) if member in scores else None)


def test_members_of_a_group_take_turns_though_their_jobs_wait_in_different_lanes(queue):
    queue.backend("one")
    queue.submit("a", group="lab", times=9, pausable="")
    queue.submit("b", group="lab", times=3, pausable="completion")
    assert queue.order("one", 7).count("b") == 3
