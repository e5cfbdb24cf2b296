"""Every wait has a reason, and quotas are one of them."""

import gc
from dataclasses import replace

import pytest

from llm_server.scheduler import events
from llm_server.scheduler.backends import LoadState
from llm_server.scheduler.limits import Limit

QUOTA = Limit("", "class", "tokens", "today", 1000)


def waits(queue):
    return pytest.approx(queue.last(events.Start).waits)


def under_quota(queue, account, tokens, **fields):
    return queue.submit(account, group="class", limits=[QUOTA], estimates={"tokens": tokens}, **fields)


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
    assert [(shed.job, shed.limit) for shed in settle(queue, first, 1000)] == [(job, QUOTA) for job in rest]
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


def retry(queue, job_id):
    job = queue.scheduler.jobs[job_id].job
    again = job._replace(id=f"{job.request}.2", has_started_before=True, rank=1)
    return queue.tell(events.Ended(job_id), events.Submitted(again, "front", 1, queue.used))


def test_a_retry_does_not_bring_back_a_quota_that_has_been_raised(queue):
    queue.backend("one")
    old = under_quota(queue, "a", 100)
    queue.used[QUOTA.counter] = 1500
    queue.submit("a", group="class", times=3, limits=[QUOTA._replace(amount=10**6)], estimates={"tokens": 100})
    retry(queue, old)
    settle(queue, queue.running()[0].id, 100)
    assert (queue.count(events.Shed), queue.accounts()) == (0, ["a"])


def test_a_retry_does_not_bring_back_a_limit_that_has_been_lowered(queue):
    queue.backend("one", slots=8)
    old = queue.submit("a", limits=[Limit("", "a", "running", "", 8)])
    queue.submit("a", times=7, limits=[Limit("", "a", "running", "", 1)])
    retry(queue, old)
    assert queue.accounts() == ["a"]


@pytest.mark.parametrize("other", [{"scope": "key:second"}, {"window": "tomorrow"}])
def test_a_job_does_not_wait_behind_one_with_another_quota(queue, other):
    queue.backend("one", slots=8)
    quota = QUOTA._replace(scope="key:first")
    queue.submit("member", times=2, limits=[quota], estimates={"tokens": 2000})
    job = queue.submit("member", limits=[quota._replace(**other)], estimates={"tokens": 10})
    assert queue.last(events.Start).job == job


def test_time_at_a_quota_does_not_send_a_prompt_away(queue):
    queue.backend("own", seconds_per_request=1)
    queue.backend("api", hosted=True, overflow=30)
    first = under_quota(queue, "a", 1000, pausable="")
    under_quota(queue, "a", 10)
    queue.wait(40)
    queue.submit("b", priority=1, pausable="")
    settle(queue, first, 10)
    queue.wait(25)
    assert not queue.running("api")
    queue.wait(5)
    assert queue.running("api")


def test_a_job_whose_backend_was_removed_as_it_started_goes_to_another(queue):
    queue.backend("one")
    job = queue.submit("a")
    queue.backend("two")
    removed = replace(queue.scheduler.router.backends["one"].state, removed=True, up=False, contexts={})
    (start,) = queue.tell(events.BackendChanged(removed), events.Refused(job))
    assert start.backend == "two"


def test_a_job_waits_for_a_backend_that_is_down_rather_than_return_to_one_that_declined_it(queue):
    queue.backend("lacking")
    queue.backend("able", up=False)
    job = queue.submit("a", needs={"declined_by": "lacking"})
    assert queue.running() == []
    assert queue.scheduler.place_of(job, queue.now).reason == "down"
    (start,) = queue.backend("able")
    assert start.backend == "able"


def test_a_client_that_is_never_idle_leaves_nothing_behind(queue):
    def objects_after_more_requests():
        for _ in range(200):
            queue.submit("a")
            queue.wait(0.1)
            queue.finish()
        queue.actions.clear()
        gc.collect()
        return len(gc.get_objects())

    queue.backend("one", slots=2)
    queue.submit("a", times=2)
    before = objects_after_more_requests()
    assert objects_after_more_requests() < before + 100


def test_jobs_in_different_lanes_have_different_places(queue):
    queue.backend("one")
    queue.submit("running", pausable="")
    jobs = [
        queue.submit(account, pausable=kind) for account, kind in zip("abcd", ["", "chat", "", "chat"], strict=True)
    ]
    assert [queue.scheduler.place_of(job, queue.now).position for job in jobs] == [1, 2, 3, 4]


RATE = Limit("", "a", "token_rate", "minute", 600)


def test_a_request_over_a_rate_starts_and_the_next_waits_out_its_debt(queue):
    queue.backend("one", slots=4)
    large = queue.submit("a", limits=[RATE], estimates={"token_rate": 5000})
    queue.submit("a", limits=[RATE], estimates={"token_rate": 10})
    queue.submit("b")
    assert queue.accounts() == ["a", "b"]
    queue.wait(3)
    queue.tell(events.Ended(large), events.Settled(large.partition(".")[0], {RATE.counter: 5000}))
    assert queue.wait(439.9) == []
    queue.wait(0.2)
    assert waits(queue) == {"quota": 443.001}


def test_a_spent_limit_for_one_model_holds_up_no_other_on_the_same_slots(queue):
    queue.backend("one", models=("big", "small"), slots=4)
    for_big = RATE._replace(models="big")
    queue.submit("a", "big", times=2, limits=[RATE._replace(amount=10**6), for_big], estimates={"token_rate": 600})
    queue.submit("a", "small", limits=[RATE._replace(amount=10**6)], estimates={"token_rate": 600})
    assert [job.model for job in queue.running()] == ["big", "small"]
