"""The rules for loading and unloading, with no process and no clock."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_server.scheduler.backends import BackendState, LoadState
from llm_server.scheduler.events import Resident
from llm_server.scheduler.jobs import BATCH_PRIORITY
from llm_server.scheduler.loading import Demand, Residency, is_worth_loading
from llm_server.scheduler.pools import Slots
from llm_server.scheduler.swapping import Contender, plan, seconds_until_ready

SWAP_WAIT = 30


def loaded(name="a", devices="0", *, state="ready", seconds=100, quiet=((0, 0),), **more):
    return Contender(name, tuple(devices), state, seconds, load_seconds=10, quiet=quiet, **more)


def wanted(name="b", devices="0", *, waited=0, priority=0):
    return Contender(name, tuple(devices), "stopped", load_seconds=10, waited=waited, priority=priority)


@pytest.mark.parametrize(
    ("resident", "challenger", "leaves"),
    [
        (loaded(), wanted(waited=29), False),
        (loaded(), wanted(waited=30), True),
        (loaded(quiet=((0, 3),)), wanted(), True),
        (loaded(quiet=((0, 0.2),)), wanted(), False),
        (loaded(seconds=9), wanted(waited=99), False),
        (loaded(seconds=3, quiet=((0, 3),)), wanted(), True),
        (loaded(state="loading", quiet=()), wanted(waited=99, priority=9), False),
        (loaded(state="loading", quiet=(), priority=BATCH_PRIORITY), wanted(), True),
        (loaded(state="loading", quiet=(), priority=BATCH_PRIORITY), wanted(waited=99, priority=BATCH_PRIORITY), False),
        (loaded(), wanted(priority=1), True),
        (loaded(seconds=9), wanted(priority=1), False),
        (loaded(quiet=((1, 0),)), wanted(waited=99), False),
        (loaded(quiet=((1, 5), (0, 0))), wanted(waited=30), True),
        (loaded(quiet=((0, 29),)), wanted(waited=999, priority=BATCH_PRIORITY), False),
        (loaded(quiet=((0, 30),)), wanted(priority=BATCH_PRIORITY), True),
        (loaded(seconds=0, quiet=((BATCH_PRIORITY, 0),)), wanted(), True),
        (loaded(state="yielding", seconds=0), wanted(), True),
        (loaded(state="yielding"), wanted(waited=None), False),
        (loaded(quiet=(), is_stuck=True), wanted(waited=99), False),
    ],
    ids=[
        "a busy model keeps its device",
        "until another has waited swap_wait",
        "an idle one goes at once",
        "a gap between requests is not idleness",
        "a turn repays its load",
        "unless nobody uses it",
        "a load is not cut short",
        "unless only a batch wants it",
        "and a person wants its place",
        "a higher priority does not wait for swap_wait",
        "but lets the turn repay its load",
        "a lower priority never ends a turn",
        "until the higher has finished",
        "a batch waits out a conversation's pauses",
        "until they last swap_wait",
        "a batch's turn ends for anyone",
        "new requests do not revive one that yields",
        "it resumes once nobody waits",
        "one that cannot be unloaded is not asked",
    ],
)
def test_when_a_turn_ends(resident, challenger, leaves):
    assert plan([resident, challenger], 1, SWAP_WAIT) == (set(), {"a"} if leaves else set())


def test_the_line_goes_by_priority_and_then_by_wait():
    assert plan([wanted("a", waited=5), wanted("b", waited=9)], 1, SWAP_WAIT).load == {"b"}
    assert plan([wanted("a", priority=1), wanted("b", waited=9)], 1, SWAP_WAIT).load == {"a"}


def test_one_that_needs_two_devices_is_not_starved_by_those_that_need_one():
    others = [loaded("a", "0", seconds=1), wanted("c", "1")]
    assert plan([*others, wanted("big", "01", waited=1)], 1, SWAP_WAIT).load == {"c"}
    assert plan([*others, wanted("big", "01", waited=30)], 1, SWAP_WAIT).load == set()


def test_with_room_for_two_only_the_quietest_makes_way():
    residents = [loaded("a", quiet=((0, 5),)), loaded("b", quiet=((0, 50),))]
    assert plan([*residents, wanted("c")], 2, SWAP_WAIT).leave == {"b"}
    assert plan([residents[0], loaded("b", state="stopping"), wanted("c")], 2, SWAP_WAIT) == (set(), set())


def test_of_two_that_someone_else_has_loaded_the_busier_stays():
    assert plan([loaded("a", quiet=((0, 5),)), loaded("b")], 1, SWAP_WAIT).leave == {"a"}


def test_the_estimate_is_the_rest_of_the_turn_and_a_load():
    everyone = [loaded(), wanted(waited=18)]
    assert seconds_until_ready(everyone[1], everyone, 1, SWAP_WAIT) == 12 + 10


CONTENDERS = st.lists(
    st.builds(
        Contender,
        name=st.sampled_from("abcde"),
        devices=st.sampled_from([("0",), ("1",), ("0", "1"), ()]),
        state=st.sampled_from(["stopped", "stopped", "loading", "ready", "yielding", "stopping"]),
        seconds=st.integers(0, 60),
        load_seconds=st.integers(0, 20),
        waited=st.none() | st.integers(0, 60),
        priority=st.sampled_from([BATCH_PRIORITY, 0, 1]),
        quiet=st.lists(st.tuples(st.integers(-1, 1), st.integers(0, 40)), max_size=2).map(tuple),
    ),
    unique_by=lambda each: each.name,
)


@given(CONTENDERS, st.integers(1, 2))
def test_a_plan_is_safe_and_the_same_in_any_order(contenders, room):
    result = plan(contenders, room, SWAP_WAIT)
    assert result == plan(contenders[::-1], room, SWAP_WAIT)
    present = [each for each in contenders if each.state != "stopped" or each.name in result.load]
    for each in contenders:
        if each.name in result.load:
            assert each.waited is not None
            assert all(sum(device in other.devices for other in present) <= room for device in each.devices)
        if each.name in result.leave:
            assert each.state in ("ready", "yielding") or (each.state, each.priority) == ("loading", BATCH_PRIORITY)


def test_one_that_was_slow_to_leave_does_not_cut_the_next_stay_short():
    engine = Residency("daemon", Resident("a", "a", ["a"], ["0"], "stopping", 0, 10), now=0)
    engine.want(0, now=0)
    engine.enter("stopped", now=SWAP_WAIT)
    assert plan([engine.contender(SWAP_WAIT), loaded("b", seconds=10)], 1, SWAP_WAIT).leave == set()


def backend(name, state=None, ready_in=10, busy=0, retry_in=None, **more):
    loads = (LoadState(None, state, ready_in, retry_in=retry_in),) if state else ()
    slots = Slots(BackendState(name, slots=4, contexts={"m": 0}, loads=loads, **more))
    slots.jobs = {number: SimpleNamespace(model="m", started=0) for number in range(busy)}
    return slots


def is_called(other, jobs, youngest_job=0):
    demand = Demand("m", 0, jobs, [other, second := backend("second", "stopped")])
    return is_worth_loading(second, 10, demand, [demand], now=youngest_job)


def test_a_second_backend_is_called_only_for_a_line_that_would_outlast_its_load():
    full = backend("first", busy=4, seconds_per_request=2)
    assert not is_called(full, 20)
    assert is_called(full, 21)
    assert is_called(full, 1, youngest_job=41)
    assert not is_called(backend("first", busy=1, seconds_per_request=2), 99)
    assert not is_called(backend("first", "loading"), 99)


def test_of_stopped_backends_the_one_that_can_be_ready_first_is_called():
    assert not is_called(backend("first", "stopped"), 1)
    assert is_called(backend("first", "stopped", ready_in=40), 1)
    assert is_called(backend("first", "stopped", retry_in=5), 1)
