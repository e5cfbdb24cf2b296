"""Plans for simulated sites, against what those sites then really do. The planner sees only their histories."""

import functools
import os
import time

import pytest

from bench.simulated_site import Site, agents, chats, script
from llm_server.planner import history, traffic
from llm_server.planner.plan import make_plan
from llm_server.scheduler.backends import BackendState, Cache
from llm_server.scheduler.limits import Limit
from llm_server.settings.model import Settings
from llm_server.simulator.batcher import H100, Costs
from llm_server.simulator.scenario import Client, EngineModel, Request
from llm_server.telemetry.question import Question

pytestmark = pytest.mark.slow

GPU = EngineModel("", slots=64, costs=H100, cache_tokens=110_000, stated_cache=Cache(110_000))
CPU = EngineModel("", slots=4, costs=Costs(0.01, 1e-7, 3e-4, written_token=0.003))
SITES = {
    "agents": (GPU, lambda: agents(12, 120), {}),
    "chats": (CPU, lambda: chats(0.9, 110), {"reports_cache": True}),
    "plain replies": (CPU, lambda: script(16, 60), {"streams": False}),
}


@functools.cache
def site(name, count):
    engine, clients, options = SITES[name]
    return Site(engine, count, clients(), **options)


@functools.cache
def plan(name):
    return site(name, 2).plan(engines=(2, 4), wait=1e-3)  # which keeps the search for more traffic short


@pytest.mark.parametrize(
    "name", [*(pytest.param(name, marks=pytest.mark.large) for name in ("agents", "chats")), "plain replies"]
)
def test_a_plan_from_two_engines_foretells_two_and_four(name):
    two, four = plan(name)["scenarios"]
    assert site(name, 4).mean_seconds < 0.6 * site(name, 2).mean_seconds  # or any guess would do
    assert (two["engines"], two["mean_seconds"]) == (2, pytest.approx(site(name, 2).mean_seconds, rel=0.25))
    assert (four["engines"], four["mean_seconds"]) == (4, pytest.approx(site(name, 4).mean_seconds, rel=0.4))
    assert four["requests"] == pytest.approx(len(site(name, 4).lives), rel=0.2)
    assert plan(name)["observed"]["mean_seconds"] == pytest.approx(site(name, 2).mean_seconds, rel=0.01)


@pytest.mark.large
def test_faster_service_brings_more_turns_from_agents_but_no_more_chats():
    def growth(name):
        two, four = plan(name)["scenarios"]
        return four["requests"] / two["requests"]

    assert (growth("agents") > 1.3, growth("chats")) == (True, 1)
    assert "more requests" in plan("agents")["answer"][1]


@pytest.mark.large
def test_the_speeds_come_from_the_history():
    for fit in plan("chats")["fits"]:
        seconds = fit["seconds"]
        assert seconds["step"] + 4 * seconds["written_token"] == pytest.approx(0.022, rel=0.1)
        assert seconds["read_token"] == pytest.approx(3e-4, rel=0.25)


@pytest.mark.large
def test_a_lack_of_cache_is_told_from_a_lack_of_compute():
    assert (plan("agents")["limit"]["cause"], plan("chats")["limit"]["cause"]) == ("cache", "compute")
    doubled = Site(GPU._replace(cache_tokens=220_000, stated_cache=Cache(220_000)), 2, agents(12, 120))
    assert plan("agents")["twice_the_cache"]["mean_seconds"] == pytest.approx(doubled.mean_seconds, rel=0.4)
    assert plan("chats")["twice_the_cache"] is None  # nothing was ever seen to leave that one


@pytest.mark.large
@pytest.mark.parametrize("reports_cache", [True, False])
def test_a_cache_whose_size_is_not_stated_is_found_too_small(reports_cache):
    unstated = GPU._replace(slots=2, cache_tokens=80_000, stated_cache=None)
    (fit,) = Site(unstated, 1, agents(8, 100), reports_cache=reports_cache).plan(engines=[1], wait=1e-3)["fits"]
    assert 40_000 < fit["cache_tokens"] < 160_000


@pytest.mark.large
def test_an_engine_that_reuses_nothing_is_found_out():
    (fit,) = Site(CPU._replace(reuses_prefixes=False), 1, chats(0.2, 200)).plan(engines=[1], wait=1e-3)["fits"]
    assert fit["cache_tokens"] == 0


def test_no_engine_helps_someone_at_their_own_limit():
    client = Client.named("eval").limited(Limit("running", "eval", "running", "", 1))
    made = Site(CPU, 1, script(5, 60, client)).plan(wait=1e-3)
    one, two = made["scenarios"]
    assert (made["limit"]["cause"], two["mean_seconds"]) == ("own_limits", pytest.approx(one["mean_seconds"], rel=0.05))
    assert "people's own limits" in made["answer"][0]


def test_a_wait_for_a_load_is_named_and_kept():
    requests = [
        Request(at, Client.named(f"{at}"), model) for at, model in zip(range(1, 300, 10), "mn" * 15, strict=True)
    ]
    swapping = Site(CPU._replace(device="gpu", load_seconds=5), 2, [iter([each]) for each in requests], models="mn")
    made = swapping.plan(model="n", wait=1e-3)
    assert (made["scenarios"], made["other_models"]) == ([], ["m"])
    assert "too little to go on" in made["answer"][0]
    swapping.history = [each._replace(model="m") for each in swapping.history]
    made = swapping.plan(engines=[4], wait=1e-3)
    assert (made["limit"]["cause"], made["scenarios"][0]["mean_wait_seconds"] > 4) == ("loading", True)


@pytest.mark.large
def test_a_batch_an_overflow_backend_and_those_who_left_are_all_replayed():
    def crowd():
        lines = [(each._replace(is_batch=True) for each in worker) for worker in script(6, 80, Client.named("batch"))]
        return [*lines, *((each._replace(patience=4) for each in turns) for turns in chats(0.7, 80))]

    api = CPU._replace(name="api", slots=2, overflow_after=2)
    one, three = (Site(CPU, count, crowd(), beside=[api]) for count in (1, 3))
    made, live = one.plan(engines=[1, 3], wait=1e-3), [life for life in one.lives if not life.request.is_batch]
    assert (made["engines"], len(made["fits"]), made["observed"]["requests"]) == (1, 2, len(live))
    assert made["observed"]["gave_up_share"] > 0.1 > made["scenarios"][1]["gave_up_share"]
    for real, planned in zip((one, three), made["scenarios"], strict=True):
        seconds = [life.ended - life.arrived for life in real.lives if not life.request.is_batch]
        assert planned["mean_seconds"] == pytest.approx(sum(seconds) / len(seconds), rel=0.25)


def plan_on(name_for, backends=(), cluster=(), model_for=lambda number: "m"):
    """Of sixty requests, ten seconds apart, each on the backend that is named for its number."""
    once = Site(CPU, 1, [iter([Request(1, Client.named("ann"))])])
    (one,) = history.read_records(once.history)
    records = [
        one._replace(
            id=f"{number}",
            model=model_for(number),
            arrival=10 * number,
            first_token=None,
            runs=[history.Run(name_for(number), 10 * number, 10 * number + one.seconds)],
        )
        for number in range(60)
    ]
    return make_plan(records, backends, Settings(cluster=cluster), Question([1], wait=1e-3))


@pytest.mark.parametrize(("entry", "is_running"), [({"hosted": True}, True), ({"overflow_after": 5}, False)])
def test_a_hosted_backend_is_no_engine_and_brings_no_other_model_onto_one(entry, is_running):
    cloud = BackendState("c", name="cloud", hosted=True, overflow=entry.get("overflow_after"))
    made = plan_on(
        lambda number: "cloud" if number % 3 else "gpu",
        [BackendState("g", name="gpu"), cloud] if is_running else [],
        [{"backend_url": "http://127.0.0.1:1", "name": "cloud", **entry}],
        lambda number: "theirs" if number % 3 == 2 else "m",
    )
    assert (made["models"], made["engines"], made["requests"]) == (["m"], 1, 40)


def test_with_no_server_the_config_gives_the_slots_and_the_cache():
    cluster = [{"backend_url": "http://127.0.0.1:1", "name": "gpu", "concurrent_gens": 7, "cache_tokens": 90_000}]
    (fit,) = plan_on(lambda number: "gpu", cluster=cluster)["fits"]
    assert (fit["slots"], fit["cache_tokens"]) == (7, 90_000)


@pytest.mark.parametrize("last_owner", ["", "front"])
def test_workers_that_followed_each_other_are_one_engine(last_owner):
    workers = [BackendState(f"{n}", name=f"node{n}", joined="lab", owner=last_owner * (n == 2)) for n in range(3)]
    assert plan_on(lambda number: f"node{number // 20}", workers)["engines"] == 1


@pytest.mark.large
def test_the_traffic_that_is_said_to_fit_does_and_much_more_does_not():
    def slow_share(per_second):
        lives = Site(CPU, 2, chats(per_second, 300)).lives
        return sum(life.first_token - life.arrived > 5 for life in lives) / len(lives)

    times = Site(CPU, 2, chats(0.2, 300)).plan(engines=[2], wait=5)["headroom"]["times"]
    assert slow_share(0.2 * times * 0.7) < 0.05 < slow_share(0.2 * times * 1.4)


@pytest.mark.large
def test_the_hours_are_those_of_this_machine(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(os.environ, "TZ", "IST-5:30")
        time.tzset()
        made = site("plain replies", 2).plan(engines=[2], wait=1e-3)
    time.tzset()
    assert "limited by compute, mostly from 17:00 to 18:00 IST" in made["answer"][0]
    assert [each["hour"] for each in made["hours"] if each["requests"]] == [17]


def test_it_says_when_the_replay_is_far_off_and_what_it_has_guessed():
    records = history.read_records(site("plain replies", 2).history)
    stalled = [each._replace(seconds=each.seconds + 30) for each in records]
    caveats = " ".join(make_plan(stalled, [], Settings(), Question([2], wait=1e-3))["caveats"])
    assert all(words in caveats for words in ("too far off", "less than a day", "guessed from the history"))
    assert "too far off" not in " ".join(plan("plain replies")["caveats"])


@pytest.mark.parametrize(
    ("clients", "keeps_working"),
    [
        (lambda: script(1, 100), True),
        (lambda: script(6, 60), True),
        (lambda: chats(0.3, 300, Client.named("portal")), False),
        (lambda: [iter([Request(at, Client.named("timer"), tokens=200 + at % 7 * 9)]) for at in range(1, 60)], False),
    ],
    ids=["one after another", "six at a time", "many people behind one key", "a timer"],
)
def test_only_a_client_that_waits_for_replies_is_taken_to_send_more(clients, keeps_working):
    threads = traffic.threads_in(history.read_records(Site(CPU, 2, clients()).history))
    assert {thread.keeps_working for thread in threads} == {keeps_working}


def test_a_person_with_a_few_questions_waits_for_each_answer_and_asks_no_more():
    questions = iter([Request(2, Client.named("ann"))] * 3)
    (thread,) = traffic.threads_in(history.read_records(Site(CPU, 1, [questions]).history))
    assert (len(thread.records), thread.keeps_working) == (3, False)


def test_a_sample_stands_for_the_whole_and_has_the_worst_stretch():
    (one, *_) = history.read_records(site("plain replies", 2).history)
    records = [one._replace(arrival=n, seconds=60 if 40_000 <= n < 41_000 else 1 + n // 20_000) for n in range(100_000)]
    taken = history.sample(records, 8000)
    assert sum(len(stretch.records) for stretch in taken) <= 8000
    assert any(each.seconds == 60 for stretch in taken for each in stretch.counted)
    weighted = sum(stretch.weight * each.seconds for stretch in taken for each in stretch.counted)
    assert weighted == pytest.approx(sum(each.seconds for each in records), rel=0.25)
