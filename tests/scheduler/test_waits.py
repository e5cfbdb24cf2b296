"""Every wait has a reason, and quotas are one of them."""

import pytest

from llm_server.scheduler import events
from llm_server.scheduler.backends import LoadState
from llm_server.scheduler.limits import Limit

QUOTA = Limit("", "class", "tokens", "today", 1000)


def waits(queue):
    return pytest.approx(queue.last(events.Start).waits)


def under_quota(queue, account, tokens, **fields):
    return queue.submit(account, group="class", limits=[QUOTA], quota_tokens=tokens, **fields)


def settle(queue, job, used):
    queue.used[QUOTA.counter] = queue.used.get(QUOTA.counter, 0) + used
    return queue.tell(events.Ended(job), events.Settled(job.partition(".")[0], queue.used))


def test_a_wait_is_divided_among_its_reasons_as_they_change(queue):
    queue.backend("one")
    queue.submit("b", pausable="")
    job = queue.submit("a")
    for seconds, reason, change in (
        (1, "slot", {"up": False}),
        (2, "down", {"loads": (LoadState(None, "loading"),)}),
        (4, "loading", {}),
    ):
        queue.wait(seconds)
        assert queue.scheduler.place_of(job, queue.now).reason == reason
        queue.backend("one", **change)
    queue.wait(8)
    queue.finish()
    assert waits(queue) == {"slot": 9, "down": 2, "loading": 4}


def test_time_at_ones_own_limit_is_told_from_time_without_a_slot(queue):
    queue.backend("one")
    limits = [Limit("", "a", "running", "", 1)]
    queue.submit("a", times=2, limits=limits, pausable="")
    queue.submit("b", priority=1, pausable="")
    for seconds in (3, 5):
        queue.wait(seconds)
        queue.finish()
    assert waits(queue) == {"own_limit": 3, "slot": 5}


def test_a_hold_for_a_cache_is_short_and_named(queue):
    queue.backend("one")
    queue.backend("two")
    queue.submit("a", times=2, prefixes=[("conversation", 4000)], pausable="")
    queue.wait(10)
    assert waits(queue) == {"cache": 1}


def test_a_hold_ends_when_its_backend_goes_down(queue):
    queue.backend("one")
    queue.backend("two")
    queue.submit("a", times=2, prefixes=[("conversation", 4000)])
    (start,) = queue.backend("one", up=False)
    assert start.backend == "two"


def test_a_request_that_waits_for_a_quota_holds_nothing_and_blocks_nobody(queue):
    queue.backend("one", slots=4)
    first = under_quota(queue, "a", 1000)
    under_quota(queue, "a", 1000)
    queue.submit("outsider")
    assert queue.accounts() == ["a", "outsider"]
    queue.wait(7)
    settle(queue, first, 10)
    assert waits(queue) == {"quota": 7}


def test_half_of_what_is_left_is_kept_for_members_who_hold_nothing(queue):
    queue.backend("one", slots=8)
    under_quota(queue, "a", 300, times=4)
    for account in "bcd":
        under_quota(queue, account, 300)
    assert queue.accounts() == ["a", "a", "b", "c"]


def test_those_who_wait_are_refused_once_the_quota_is_used_up(queue):
    queue.backend("one", slots=4)
    first, *rest = [under_quota(queue, account, 1000) for account in "abc"]
    assert [(shed.job, shed.counter) for shed in settle(queue, first, 1000)] == [(job, QUOTA.counter) for job in rest]
    assert queue.scheduler.admission.is_empty


def test_a_paused_request_keeps_its_tokens_and_goes_on_past_those_who_wait_for_them(queue):
    queue.backend("one")
    first = under_quota(queue, "a", 1000)
    under_quota(queue, "b", 1000)
    paused = queue.scheduler.jobs[first].job._replace(id="0.2", paused_on="one", has_started_before=True)
    assert queue.tell(events.Ended(first)) == []
    (start,) = queue.tell(events.Submitted(paused, "front", 1, {QUOTA.counter: 0}))
    assert start.job == "0.2"


def test_what_a_dead_front_had_set_aside_comes_free(queue):
    queue.backend("one")
    first, second = under_quota(queue, "a", 1000), under_quota(queue, "b", 1000)
    (start,) = queue.tell(events.Ended(first), events.ProcessLeft("front"))
    assert start.job == second
