"""Finding an engine's slots from the load that it reports."""

import threading

import pytest

from llm_server.backends.base import Load
from llm_server.workers.slots import FIRST_SLOTS, READ_SECONDS, SlotSearch
from tests.support.waiting import wait_until

READINGS = int(20 / READ_SECONDS)


def follow(search, room, memory_each=0.0, others=0, most=None):
    """An engine with room for so many, under more demand than that. Returns the slots after each reading."""
    found = []
    for _ in range(READINGS):
        running = min(search.slots + others, room)
        search.observe(Load(running, search.slots + others - running, running * memory_each), search.slots, most)
        found.append(search.slots)
    return found


@pytest.mark.parametrize("room", [1, 6, 96, 700])
def test_the_slots_settle_just_above_the_engines_room(room):
    assert set(follow(SlotSearch(), room)[READINGS // 2 :]) == {room + 1}


def test_the_slots_follow_the_room_down_and_up():
    search = SlotSearch()
    assert [follow(search, room)[-1] for room in (96, 10, 50)] == [97, 11, 51]


def test_the_slots_stop_short_of_a_full_kv_cache():
    assert 85 <= max(follow(SlotSearch(), 1000, memory_each=0.01)) <= 96


def test_other_callers_of_the_engine_are_left_their_part():
    assert follow(SlotSearch(), 40, others=30)[-1] == 11


@pytest.mark.parametrize(("reserved", "idle"), [(0, 1), (4, 4)])
def test_slots_that_a_flood_may_not_use_do_not_stop_the_search(reserved, idle):
    search = SlotSearch()
    for _ in range(10):
        search.observe(Load(search.slots - idle, 0, 0.1), search.slots - idle, None, reserved)
    assert search.slots > 4 * FIRST_SLOTS


@pytest.mark.parametrize(("running", "memory"), [(1e308, 0.01), (8, 1e-320), (8, -1e-320)])
def test_a_senseless_reading_raises_the_slots_by_one_step_at_most(running, memory):
    search = SlotSearch()
    search.observe(Load(running, 0, memory), FIRST_SLOTS, None)
    assert search.slots == FIRST_SLOTS + 2


def test_a_number_that_the_engine_states_is_the_most():
    assert max(follow(SlotSearch(), 96, most=20)) == 20


def test_a_preemption_lowers_the_slots_and_keeps_them_down_for_a_while():
    search = SlotSearch()
    follow(search, 100, most=100)
    for _ in range(10):
        search.observe(Load(search.slots, 0, 0.5, preemptions=3), search.slots, None)
    assert search.slots == 90


def test_neither_light_traffic_nor_a_burst_of_prompts_changes_anything():
    search = SlotSearch()
    for running, waiting in ((2, 0), (2, 0), (1, 7), (3, 5), (6, 2)):
        search.observe(Load(running, waiting, 0.1), running + waiting, None)
    assert search.slots == FIRST_SLOTS


def reporting_backend(rig, owner, room, gate):
    """It spreads its requests over two ranks."""
    backend = rig.backend(models=[f"{owner}-{room}"], owner=owner)
    backend.script = lambda call: (call.wait(gate), call.count())

    def ranks():
        running = min(len(backend.open_calls), room)
        return [(running // 2, 0), (running - running // 2, len(backend.open_calls) - running)]

    def metrics(call):
        lines = ["# TYPE vllm:num_requests_running gauge", 'vllm:num_requests_waiting_by_reason{reason="x"} 99.0']
        for rank, (running, waiting) in enumerate(ranks()):
            values = {"num_requests_running": running, "num_requests_waiting": waiting, "kv_cache_usage_perc": 0.1}
            lines += [
                f'vllm:{name}{{engine="{rank}",model_name="a }} b"}} {value:.1f}' for name, value in values.items()
            ]
        call.json("\n".join(lines).encode())

    def loads(call):
        call.json({"loads": [{"num_running_reqs": r, "num_waiting_reqs": w, "token_usage": 0.1} for r, w in ranks()]})

    pool = {"max_running_requests": None, "internal_states": [{"effective_max_running_requests_per_dp": 2048}]}
    backend.routes |= {"/metrics": metrics, "/v1/loads": loads, "/server_info": lambda call: call.json(pool)}
    return backend


def test_a_daemon_finds_the_slots_of_vllm_and_sglang_unless_they_are_stated(rig, background):
    gate = threading.Event()
    engines = [reporting_backend(rig, *each, gate) for each in (("vllm", 12), ("sglang", 3), ("vllm", 50))]
    stack = rig.stack(*engines[:2], {"backend_url": engines[2].url, "concurrent_gens": 2})

    def slots():
        return {next(iter(backend["contexts"])): backend["slots"] for backend in stack.backends()}

    replies = [background(stack.chat, model=model) for model in ["vllm-12"] * 20 + ["sglang-3", "vllm-50"] * 6]
    wanted = {"vllm-12": 13, "sglang-3": 4, "vllm-50": 2}
    wait_until(lambda: slots() == wanted)

    for backend, path, garbage in (
        (engines[0], "/metrics", b"vllm:num_requests_running{"),
        (engines[1], "/v1/loads", {"loads": [1]}),
    ):
        backend.routes[path] = lambda call, garbage=garbage: call.json(garbage)
        backend.gets.clear()
    wait_until(lambda: all(len(backend.gets) > 6 for backend in engines[:2]))
    assert slots() == wanted
    assert engines[2].most_open == 2
    gate.set()
    assert all(reply.result().ok for reply in replies)

    engines[0].stop()
    wait_until(lambda: stack.backends_up() == 2)
    engines[0].listing[0]["owned_by"] = "someone else"
    engines[0].start()
    wait_until(lambda: slots()["vllm-12"] == 4, "the guess for an unknown engine")
