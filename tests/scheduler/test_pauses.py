"""A reply is paused whenever that brings two sides nearer to their fair shares, and never back and forth."""

import collections

import pytest

from llm_server.protocol.usage import Usage
from llm_server.scheduler import events


def slots_of(queue):
    return collections.Counter(job.user.id for job in queue.running())


def test_someone_with_one_slot_of_eight_gets_a_second_within_a_tenth_of_a_second(queue):
    queue.backend("one", slots=8)
    queue.submit("bob")
    queue.submit("ann", times=30)
    queue.wait(5)
    queue.submit("bob")
    queue.obey_pauses(0.1)
    assert slots_of(queue) == {"ann": 6, "bob": 2}


@pytest.mark.parametrize(("weight", "slots", "fair"), [(1, 8, 4), (1, 7, 3), (3, 8, 6), (1 / 7, 8, 1), (100, 8, 7)])
def test_pauses_stop_at_the_fair_share_and_none_is_undone(queue, weight, slots, fair):
    queue.backend("one", slots=slots)
    queue.submit("ann", times=30)
    queue.wait(1)
    queue.submit("bob", times=30, weight=weight)
    queue.obey_pauses(5)
    assert slots_of(queue)["bob"] == fair
    assert queue.count(events.Pause) == fair


def test_the_users_of_one_key_are_evened_out_too(queue):
    queue.backend("one", slots=4)
    queue.submit("portal", user="u", times=9)
    queue.wait(1)
    queue.submit("portal", user="v", times=9)
    queue.obey_pauses()
    assert slots_of(queue) == {"portal|u": 2, "portal|v": 2}


def test_inventing_users_wins_no_more_than_the_accounts_share(queue):
    queue.backend("one", slots=8)
    queue.submit("ann", times=9)
    queue.wait(1)
    for user in "abcdefgh":
        queue.submit("portal", user=user, times=2)
    queue.obey_pauses()
    assert slots_of(queue)["ann"] == 4


def test_a_slot_that_was_won_in_line_is_not_taken_away(queue):
    queue.backend("one", slots=4)
    queue.submit("bob")
    queue.submit("ann", times=3, pausable="")
    queue.submit("ann", times=9)
    queue.submit("bob")
    queue.tell(events.Charged({queue.running()[0].id: Usage(100_000)}))
    for _ in range(3):
        queue.wait(1)
        queue.finish(account="ann")
    queue.obey_pauses()
    assert queue.count(events.Pause) == 0


def test_a_daemon_that_declines_has_the_next_reply_asked_and_one_that_is_mute_holds_up_none(queue):
    queue.backend("one", slots=3)
    queue.submit("ann", times=3)
    queue.submit("bob")
    (first,) = queue.wait(0.5)
    (second,) = queue.tell(events.PausabilityChanged({first.job: False}))
    (third,) = queue.wait(1.1)
    assert len({first.job, second.job, third.job}) == 3
