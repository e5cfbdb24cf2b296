"""Background responses, on two fronts."""

import itertools
import json
import signal
import threading
import time

import httpx
import openai
import psutil
import pytest
import requests

from llm_server.queue import redis_keys
from llm_server.tasks.records import ENTRIES, PREFIX, UNFINISHED
from llm_server.tasks.responses.background import SECONDS_BETWEEN_WRITES
from tests.front.dialects.chat_scripts import fragment
from tests.support.scripted import counting
from tests.support.serve import Serve
from tests.support.stored import text_on_disk
from tests.support.waiting import wait_until

SETTINGS = {
    "fronts": 2,
    "keys": [
        {"name": "ann", "key": "ann"},
        {"name": "slow", "key": "slow", "limits": {"requests_per_minute": 1}},
        *({"name": name, "key": name, "tokens_per_day": 12} for name in ("stays", "leaves", "wakes")),
    ],
    "responses": {"max_mb_per_client": 1},
    "timeouts": {"keep_alive": 0.4, "drain": 0.5},
}
TOKENS = 40


@pytest.fixture
def here(stack):
    return stack.openai("ann")


@pytest.fixture
def there(stack):
    return stack.openai("ann", front=1)


@pytest.fixture
def go_on(backend):
    """The engine stops after ten tokens, until this is set."""
    event = threading.Event()
    backend.script = lambda call: call.count(0.003, lambda number: number < 10 or call.wait(event))
    return event


def begin(client, **fields):
    return client.responses.create(input="hi", background=True, max_output_tokens=TOKENS, **fields)


def text_in(events):
    return "".join(event.delta for event in events if event.type == "response.output_text.delta")


def read_ten_tokens(stream):
    events = []
    while text_in(events) != counting(10):
        events.append(next(stream))
    return events


def rest_after(client, events):
    return client.responses.retrieve(events[0].response.id, stream=True, starting_after=events[-1].sequence_number)


def wait_for_status(client, response, status):
    wait_until(lambda: client.responses.retrieve(response.id).status == status, f"the status {status}")
    return client.responses.retrieve(response.id)


def assert_whole(events):
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert text_in(events) == counting(TOKENS)
    assert events[-1].response.output_text == counting(TOKENS)
    assert events[-1].response.usage.output_tokens == TOKENS


def test_those_that_wait_cost_redis_nothing(stack, here, go_on):
    responses = [begin(here) for _ in range(22)]
    stack.wait_for_waiting(20)
    with stack.redis.client.monitor() as monitor:
        commands = (each["command"] for each in monitor.listen() if each["client_type"] != "lua")
        renewals = 0
        while renewals < 2:  # which name them all at once
            command = next(commands)
            named = sum(response.id in command for response in responses[2:])
            assert named in (0, 20)
            renewals += named == 20
    go_on.set()
    wait_for_status(here, responses[-1], "incomplete")


def test_it_is_queued_at_once_and_polled_through_any_front(here, there, backend, go_on):
    running, waiting = [begin(here) for _ in range(2)], begin(here)
    assert waiting.status == "queued"
    wait_for_status(there, running[0], "in_progress")
    assert there.responses.retrieve(waiting.id).status == "queued"
    with pytest.raises(openai.BadRequestError, match="still running"):
        there.responses.create(input="next", previous_response_id=waiting.id)
    with pytest.raises(openai.BadRequestError, match="'background' and 'stream'"):
        there.responses.retrieve(waiting.id, stream=True)
    go_on.set()
    assert wait_for_status(there, waiting, "incomplete").output_text == counting(TOKENS)
    there.responses.create(input="next", previous_response_id=waiting.id)
    assert backend.calls[-1].body["messages"][1]["content"] == counting(TOKENS)


def test_a_stream_goes_on_without_its_client_and_is_resumed_from_any_event(here, there, backend, go_on):
    with begin(here, stream=True) as stream:
        first = read_ten_tokens(stream)
    assert [event.type for event in first[:3]] == ["response.created", "response.queued", "response.in_progress"]
    rest = rest_after(there, first)
    go_on.set()
    assert_whole(events := [*first, *rest])
    assert len(backend.calls) == 1
    for count in (1, 4, len(events) - 1, len(events)):
        assert list(rest_after(here, events[:count])) == events[count:]
    with there.responses.stream(response_id=first[0].response.id, starting_after=3) as replay:
        assert next(iter(replay)).sequence_number == 4


def test_no_reader_waits_for_ever_if_redis_loses_its_end_as_in_a_failover(stack, here, there, go_on):
    with begin(here, stream=True) as stream:
        first = read_ten_tokens(stream)
    redis, response = stack.redis.client, first[0].response
    wait_for_status(here, response, "in_progress")
    before = {name: redis.dump(name) for name in redis.keys(PREFIX + "batches:*")}
    go_on.set()
    assert_whole([*first, *rest_after(here, first)])
    wait_until(lambda: not list(stack.folder.rglob(f"{response.id}/request")), "its request to be removed")
    with redis.pipeline() as rollback:
        rollback.delete(*redis.keys(PREFIX + "batches:*"))
        for name, value in before.items():
            rollback.restore(name, 0, value)
        rollback.execute()
    wait_until(lambda: f"{response.id} cannot go on" in stack.logs, "a front to give it up")
    with pytest.raises(openai.NotFoundError):
        list(rest_after(there, first))
    assert not list(stack.folder.rglob(response.id))


def test_a_silent_stream_gets_keep_alives_that_are_no_events(stack, here, go_on):
    response_id = next(begin(here, stream=True)).response.id
    url = f"{stack.fronts[1].url}/v1/responses/{response_id}?stream=true&starting_after=999"
    with httpx.stream("GET", url, headers={"Authorization": "Bearer ann"}) as answer:
        assert list(itertools.islice(filter(None, answer.iter_lines()), 1, 3)) == [": keep-alive"] * 2
    go_on.set()


def test_a_cancel_through_another_front_keeps_the_text_and_frees_the_slot(here, there, backend, go_on):
    stream = begin(here, stream=True)
    first = read_ten_tokens(stream)
    cancelled = there.responses.cancel(first[0].response.id)
    assert (cancelled.status, cancelled.output_text) == ("cancelled", counting(10))
    (last,) = stream
    assert (last.sequence_number, last.response.status) == (len(first), "cancelled")
    assert here.responses.cancel(cancelled.id) == cancelled
    wait_until(lambda: not backend.open_calls, "the engine to be left alone")


def test_deleting_a_running_response_stops_it(stack, here, there, backend, go_on):
    response = begin(here)
    wait_until(lambda: backend.open_calls)
    there.responses.delete(response.id)
    wait_until(lambda: not backend.open_calls, "the engine to be left alone")
    with pytest.raises(openai.NotFoundError):
        here.responses.retrieve(response.id)
    assert not list(stack.folder.glob(f"data/batches/v1/{response.id}"))


def test_a_refusal_has_its_true_status_and_stores_nothing(stack):
    client = stack.openai("slow")
    wait_for_status(client, begin(client), "incomplete")
    with pytest.raises(openai.RateLimitError):
        begin(client)
    with pytest.raises(openai.NotFoundError):
        begin(stack.openai("ann"), model="unknown")
    assert stack.redis.client.smembers(UNFINISHED) == set()


def test_the_log_has_its_clients_own_request_id(stack, here):
    begin(here, extra_headers={"X-Request-Id": "my-essay"})
    wait_until(lambda: "client_request_id=my-essay " in stack.logs, "its log line", 5)


def test_an_engines_error_is_stored(here, backend):
    backend.script = lambda call: (call.wait(seconds=0.2), call.json({"error": {"message": "bad sampler"}}, 400))
    *_, last = begin(here, stream=True)
    assert last.type == "response.failed"
    assert here.responses.retrieve(last.response.id).error.message == "bad sampler"


def test_a_reply_that_outgrows_its_room_fails_and_says_why(here, backend):
    backend.script = lambda call: ([call.send("x" * 50_000) for _ in range(15)], call.wait())
    events = list(begin(here, stream=True))
    assert "responses.max_mb_per_client" in events[-1].response.error.message
    assert [event.sequence_number for event in events] == list(range(len(events)))


def test_without_store_it_never_reaches_the_disk_and_is_kept_for_ten_minutes(stack, here, there, go_on):
    first = read_ten_tokens(begin(here, stream=True, store=False, instructions="Unstored."))
    assert "Unstored." not in text_on_disk(stack)
    go_on.set()
    assert_whole([*first, *rest_after(there, first)])
    response = there.responses.retrieve(first[0].response.id)
    assert response.instructions == "Unstored."
    assert "Unstored." not in text_on_disk(stack)
    assert 595 < json.loads(stack.redis.client.hget(ENTRIES, response.id))["kept_until"] - response.created_at < 660
    there.responses.delete(response.id)
    assert stack.redis.client.keys(redis_keys.UNSTORED + "*") == []


def test_a_holder_that_writes_on_after_a_cancel_leaves_nothing_in_redis(stack, here, there, backend):
    backend.script = lambda call: call.count(0.002)
    for turn in range(12):
        with here.responses.create(input="hi", background=True, stream=True, store=False, max_output_tokens=9000) as s:
            response_id = next(s).response.id
            next(event for event in s if event.type == "response.output_text.delta")
        time.sleep(turn * SECONDS_BETWEEN_WRITES / 12)  # so that some cancel comes just before a write
        there.responses.cancel(response_id)
        wait_until(lambda: not backend.open_calls, "the engine to be left alone")
        there.responses.delete(response_id)
    wait_until(lambda: not stack.redis.client.keys(redis_keys.UNSTORED + "*"), "the logs to go")


def test_a_long_stream_without_store_is_read_a_piece_at_a_time(stack, here, backend):
    backend.script = lambda call: (call.send("x" * 300_000), call.send(finish="stop"), call.end())
    *_, last = begin(here, stream=True, store=False)
    with stack.redis.client.monitor() as monitor:
        assert text_in(here.responses.retrieve(last.response.id, stream=True)) == "x" * 300_000
        first, final = next(each for each in monitor.listen() if "GETRANGE" in each["command"])["command"].split()[-2:]
    assert 0 < int(final) - int(first) < 300_000
    here.responses.delete(last.response.id)


@pytest.mark.parametrize("end", ["restart", "crash"])
def test_responses_outlive_the_whole_server_and_are_charged_once(rig, tmp_path, end):
    backend, go_on = rig.backend(), threading.Event()
    serve = Serve(tmp_path, backend, keys=[{"name": "ann", "key": "ann"}], timeouts={"drain": 0.2})
    try:
        client = openai.OpenAI(base_url=f"{serve.url}/v1", api_key="ann", max_retries=0)

        def spent():
            return requests.get(f"{serve.url}/v1/usage", headers={"Authorization": "Bearer ann"}, timeout=30).json()[
                "day"
            ]["tokens"]

        stored = client.responses.create(input="one")
        backend.script = lambda call: call.count(0.003, lambda number: number < 10 or call.wait(go_on))
        with begin(client, stream=True) as stream:
            first = read_ten_tokens(stream)
        plain = begin(client, previous_response_id=stored.id)
        wait_until(lambda: serve.run("usage", "--json").stdout.count('"requests": 1'), "the first to be in the records")
        everything = serve.descendants()
        if end == "restart":
            assert serve.terminate() == 0
        else:
            for process in (serve.popen, *everything):
                process.kill()
        psutil.wait_procs(everything, timeout=1)
        go_on.set()
        serve.start()
        assert client.responses.retrieve(stored.id) == stored
        assert_whole(events := [*first, *rest_after(client, first)])
        plain = wait_for_status(client, plain, "incomplete")
        assert plain.output_text == counting(TOKENS)
        total = sum(response.usage.total_tokens for response in (stored, plain, events[-1].response))
        wait_until(lambda: spent() >= total, "all to be counted")
        assert spent() == total
    finally:
        serve.terminate()


def test_when_its_front_is_killed_another_carries_on(stack, here, there, backend, go_on):
    counts = backend.script
    backend.script = lambda call: (
        (call.send(**fragment(0, '{"ci', "call_abc", "weather")), call.wait()) if call.text == "call" else counts(call)
    )
    first = read_ten_tokens(begin(here, stream=True))
    calling = here.responses.create(input="call", background=True, stream=True)
    before_the_call = [next(calling) for _ in range(4)]
    plain = begin(here)
    stack.fronts[0].kill()
    rest = rest_after(there, first)
    wait_until(lambda: len(backend.calls) > 2, "the other front to take over")
    go_on.set()
    assert_whole([*first, *rest])
    assert wait_for_status(there, plain, "incomplete").output_text == counting(TOKENS)
    *_, last = rest_after(there, before_the_call)
    assert "cannot be continued" in last.response.error.message
    stack.fronts[0].start()


def test_a_front_that_is_stopped_hands_over(stack, here, there, backend, go_on):
    first = read_ten_tokens(stream := begin(here, stream=True))
    assert stack.fronts[0].terminate() == 0
    stream.close()
    go_on.set()
    assert_whole([*first, *rest_after(there, first)])
    stack.fronts[0].start()


@pytest.mark.parametrize("reader", ["stays", "leaves"])
def test_a_reply_that_is_handed_over_is_counted_once_and_outlasts_its_quota(stack, backend, go_on, reader):
    here, there = (stack.openai(reader, front) for front in range(2))
    first = read_ten_tokens(stream := begin(here, stream=True))
    if reader == "leaves":
        stream.close()
    assert stack.fronts[0].terminate() == 0
    stream.close()
    go_on.set()
    assert_whole(events := [*first, *rest_after(there, first)])

    def spent():
        return stack.get("/v1/usage", key=reader, front=1).json()["day"]["tokens"]

    wait_until(lambda: spent() >= TOKENS, "the reply to be counted")
    assert spent() == events[-1].response.usage.total_tokens
    stack.fronts[0].start()


def test_a_frozen_front_that_wakes_adds_nothing(stack, here, there, backend, go_on):
    stream = begin(here, stream=True)
    first = read_ten_tokens(stream)
    stack.fronts[0].signal_group(signal.SIGSTOP)
    try:
        wait_until(lambda: len(backend.calls) == 2, "the other front to take over")
    finally:
        stack.fronts[0].signal_group(signal.SIGCONT)
    go_on.set()
    assert_whole([*first, *stream])


def test_a_frozen_front_that_wakes_after_the_end_counts_nothing(stack, backend, go_on):
    here, there = (stack.openai("wakes", front) for front in range(2))
    with begin(here, stream=True, instructions="Mine.") as stream:
        first = read_ten_tokens(stream)
    stack.fronts[0].signal_group(signal.SIGSTOP)
    try:
        wait_until(
            lambda: sum("Mine." in str(call.body) for call in backend.calls) == 2, "the other front to take over"
        )
        go_on.set()
        rest_after(there, first)
    finally:
        stack.fronts[0].signal_group(signal.SIGCONT)
    request = f"request id={stream.response.headers['X-Request-Id']} "
    logged = wait_until(lambda: [line for line in stack.fronts[0].log.splitlines() if request in line], "its log line")
    assert {"prompt_tokens=0", "tokens=0"} <= set(logged[0].split())
