"""The request history and the log line: why a request was slow, or failed."""

import json
import random
import threading
import time
import zlib
from datetime import datetime

import pytest
import requests

from llm_server.accounts.records import history
from llm_server.accounts.records.store import Store
from llm_server.api.admin.requests import read_search
from llm_server.settings.model import MEGABYTE, History
from llm_server.telemetry.history import read
from tests.front.monitoring.figures import ADMIN_KEY, once, overview, samples
from tests.support.clients import read_until, send_raw
from tests.support.processes import RedisServer
from tests.support.waiting import wait_until

PROMPT = "my diagnosis is a secret between us"
BACKEND = {"models": ("m", "other")}
SETTINGS = {
    "admin_key": ADMIN_KEY,
    "fronts": 2,
    "slots": 1,
    "timeouts": {"keep_alive": 0.6},
    "default_model": "m",
    "groups": [{"name": "staff"}],
    "keys": [
        {"name": "ann", "key": "key-of-ann"},
        {"name": "bob", "key": "key-of-bob", "models": ["other"]},
        {"name": "cy", "key": "key-of-cy", "limits": {"simultaneous_requests": 1}},
        {"name": "di", "key": "key-of-di", "tokens_per_day": 1000},
        {"name": "old", "key": "key-of-old", "expires": "2020-01-01"},
        {"name": "webui", "key": "key-of-webui", "per_user": True, "group": "staff"},
    ],
}


def find(stack, query=""):
    response = stack.get(f"/admin/api/requests?{query}", key=ADMIN_KEY)
    assert response.status_code == 200, response.text
    return response.json()


def stored(store):
    return [entry.data for entry in history.newest_first(store, history.SHARES, (2**53, 0), 0)]


def entry_of(stack, response):
    return wait_until(lambda: find(stack, f"id={response.headers['X-Request-Id']}")["requests"], "its entry")[0]


def log_line_of(stack, response):
    wanted = f"id={response.headers['X-Request-Id']}"
    return wait_until(lambda: [line for line in stack.logs.splitlines() if wanted in line], "its log line")[0]


def test_a_request_on_any_front_is_found_by_each_of_its_names(stack, backend):
    response = stack.chat(key="key-of-bob", model="other", front=1, headers={"X-Request-Id": "trace 7"})
    entry = entry_of(stack, response)
    expected = {"key": "bob", "backend": backend.url, "outcome": "ok", "prompt_tokens": 7, "generated_tokens": 3}
    assert {name: entry[name] for name in expected} == expected
    entry_of(stack, stack.chat(key="key-of-ann"))
    for query in (
        "id=trace 7",
        "key=b*",
        "model=other&outcome=ok,error",
        "search=BOB",
        "search=other  bob ok",
        f"search=about {time.strftime('%H:%M', time.gmtime(time.time() + 5.5 * 3600))} bob&utc_offset=330",
        f"key=bob&since={entry['time'] - 1}&until={entry['time'] + 1}",
        f"search={response.json()['id']}",
    ):
        assert find(stack, query)["requests"] == [entry], query
    assert find(stack, "search=bob ann")["requests"] == []
    assert find(stack, f"search=bob {time.strftime('%H:%M', time.gmtime())}&utc_offset=60")["requests"] == []
    assert find(stack, f"key=bob&until={entry['time'] - 1}")["requests"] == []
    assert find(stack, f"key=bob&since={time.time() + 1}")["requests"] == []
    assert find(stack, "key=bob&outcome=cancelled")["requests"] == []
    assert find(stack, "key=bob&address=127.0.0.0/8")["requests"] == [entry]
    assert find(stack, "key=bob&address=::1")["requests"] == []
    assert find(stack, "key=bob&slower_than=1000")["requests"] == []
    assert 'client_request_id="trace 7"' in log_line_of(stack, response)


def test_it_shows_the_wait_and_each_attempt_with_the_engines_message(stack, backend, background):
    go_on = threading.Event()

    def script(call):
        if call.text == "first":
            call.wait(go_on)
        elif len(backend.calls) == 2:
            return call.json({"error": {"message": "Loading the weights"}}, 503)
        return call.count()

    backend.script = script
    background(stack.chat, "first", key="key-of-ann")
    wait_until(lambda: backend.calls)
    waiting = background(stack.chat, key="key-of-ann")
    once(lambda: overview(stack)["queue"]["requests"], lambda line: line and line[0]["seconds"] >= 0.5)
    go_on.set()
    entry = entry_of(stack, waiting.result())
    failed, served = entry["timeline"]
    assert entry["attempts"] == 2
    assert waiting.result().headers["X-Queue-Waits"].startswith(f"slot={failed['waits']['slot']:.3f}")
    assert failed["waited_seconds"] >= 0.4
    assert failed["status"] == 503
    assert (served["ending"], served["backend"]) == ("ok", backend.url)
    assert entry["waited_seconds"] == pytest.approx(failed["waited_seconds"] + served["waited_seconds"], abs=0.01)


def test_an_engines_status_is_kept_but_not_its_message_which_may_quote_the_prompt(stack, backend):
    backend.script = lambda call: call.json({"error": {"message": f"CUDA out of memory on {call.text} again"}}, 500)
    entry = entry_of(stack, stack.chat(PROMPT, key="key-of-ann"))
    assert entry["timeline"][0]["status"] == 500
    assert "secret" not in str(stored(Store(stack.redis.url, 10))) + stack.logs


@pytest.mark.parametrize(
    ("key", "reason"), [("key-of-ann", "slot"), ("key-of-cy", "own_limit"), ("key-of-di", "quota")]
)
@pytest.mark.parametrize("is_served", [True, False], ids=["served", "left"])
def test_a_wait_is_recorded_with_its_reason(stack, backend, background, key, reason, is_served):
    go_on, trace = threading.Event(), f"{reason}-{is_served}"
    backend.script = lambda call: (call.wait(go_on), call.count())
    first = background(stack.chat, key=key, seed=1)
    wait_until(lambda: backend.calls)
    body = {"messages": [{"role": "user", "content": "hi"}], "stream": True}
    with send_raw(stack.url, "/v1/chat/completions", body, {"X-API-Key": key, "X-Request-Id": trace}) as second:
        told = read_until(second, b": queue position=1" if reason == "slot" else b" state=%b" % reason.encode())
        (own,) = stack.get("/v1/queue", key=key).json()["data"]
        assert (own["state"], b"state=" in told) == (("queued", False) if reason == "slot" else (reason, True))
        assert reason in own["waits"]
        once(lambda: samples(stack), lambda found: found["waiting_requests", reason] == 1)
        waited = samples(stack)["wait_seconds_total", "m", reason]
        if is_served:
            go_on.set()
            read_until(second, b"[DONE]")
    (entry,) = wait_until(lambda: find(stack, f"id={trace}")["requests"], "its entry")
    go_on.set()
    assert first.result().ok
    assert max(entry["waits"], key=entry["waits"].get) == reason
    assert sum(entry["waits"].values()) == pytest.approx(entry["waited_seconds"], abs=0.25)
    once(lambda: samples(stack), lambda found: found["wait_seconds_total", "m", reason] > waited + 0.3)
    assert entry in find(stack, f"search={reason.replace('_', ' ')} {key.removeprefix('key-of-')}")["requests"]
    assert entry["timeline"][0]["waits"] == entry["waits"]
    assert f" wait_{reason}_ms=" in next(line for line in stack.logs.splitlines() if trace in line)


def test_a_wait_that_runs_out_names_what_it_was_for(rig, background):
    backend = rig.backend()
    backend.script = lambda call: call.wait()
    stack = rig.stack(backend, slots=4, limits={"simultaneous_requests_per_ip": 1}, timeouts={"queue": 2.5})
    background(stack.chat)
    wait_until(lambda: backend.calls)
    assert "limit of simultaneous requests" in stack.chat().json()["error"]["message"]


def test_a_held_batch_adds_no_failures_and_a_line_that_fails_is_listed(rig):
    backend = rig.backend()
    stack = rig.stack(backend, admin_key=ADMIN_KEY, timeouts={"outage": 0})
    drain = f"/admin/api/backends/{stack.backends()[0]['id']}"
    assert stack.post(f"{drain}/drain", {}, key=ADMIN_KEY).ok
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"model": "m", "prompt": "hi"}}
    client = stack.openai()
    file = client.files.create(file=("in.jsonl", json.dumps(line).encode()), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")
    wait_until(lambda: stack.get(f"/v1/batches/{batch.id}", key="none").json().get("hold_reason"), "the hold")
    backend.script = lambda call: call.json({"error": {"message": "No"}}, 400)
    assert stack.post(f"{drain}/resume", {}, key=ADMIN_KEY).ok
    (entry,) = wait_until(lambda: find(stack)["requests"], "its entry")
    assert (entry["batch"], entry["status"]) == (batch.id, 400)
    counted = once(
        lambda: [minute["requests"] for minute in overview(stack)["minutes"]],
        lambda each: any(minute["refused"] for minute in each),
    )
    assert sum(sum(minute.values()) for minute in counted) == 1


def test_a_refused_model_is_named(stack):
    response = stack.chat(key="key-of-bob", model="m\nforged " + "x" * 200)
    assert entry_of(stack, response)["model"] == ("m\nforged " + "x" * 200)[:128]
    assert 'client=key:bob user=- model="m\\nforged x' in log_line_of(stack, response)


def test_a_key_that_has_expired_or_been_revoked_is_named(stack):
    (made,) = stack.post("/admin/api/keys", {"name": "gone"}, key=ADMIN_KEY).json()["keys"]
    assert requests.delete(f"{stack.url}/admin/api/keys/gone", headers={"Authorization": f"Bearer {ADMIN_KEY}"}).ok
    for name, key, code in (("old", "key-of-old", "expired_key"), ("gone", made["key"], "revoked_key")):
        response = stack.chat(key=key)
        assert f"client=key:{name} " in log_line_of(stack, response)
        assert entry_of(stack, response)["code"] == code
        assert key not in stack.logs


def test_the_person_behind_a_front_end_is_named_whether_served_or_refused(stack):
    names = {"Id": "7", "Name": "Zo%C3%AB Smith", "Email": "zoe@uni.example"}
    served = stack.chat(key="key-of-webui", headers={f"X-OpenWebUI-User-{name}": text for name, text in names.items()})
    assert 'user="Zo\\u00eb Smith"' in log_line_of(stack, served)
    entry = entry_of(stack, served)
    for query in ("user=Zoë Smith", "user=*@uni.example", f"user={entry['user_id']}", "group=staff", "search=ZOË"):
        assert find(stack, query)["requests"] == [entry], query
    assert entry_of(stack, stack.chat(key="key-of-webui", user="carl", model="nothing"))["user"] == "carl"


def test_the_admins_own_mistakes_are_not_traffic(stack):
    mistake = stack.post("/admin/api/bans", {"client": "nobody"}, key=ADMIN_KEY)
    assert mistake.status_code == 400
    entry_of(stack, stack.chat(key="key-of-ann"))
    assert find(stack, f"id={mistake.headers['X-Request-Id']}")["requests"] == []
    assert mistake.headers["X-Request-Id"] not in stack.logs


def test_pages_follow_each_other_through_every_outcome(stack):
    responses = [stack.chat(key="key-of-ann", model=model, headers={"X-Request-Id": "paged"}) for model in "mxmxm"]
    entry_of(stack, responses[-1])
    found, before = [], ""
    while before is not None:
        page = find(stack, f"id=paged&limit=2&before={before}")
        found, before = found + [entry["id"] for entry in page["requests"]], page["next"]
    assert found == [response.headers["X-Request-Id"] for response in reversed(responses)]


@pytest.mark.parametrize(
    "query",
    [
        "outcome=fine",
        "limit=0",
        "limit=x",
        "before=0-0",
        "slower_than=nan",
        "colour=red",
        "address=home",
        "search=25:00",
        "search=2027-02-30",
        "search=9:00+10:00",
        "since=noon",
        "utc_offset=1e3",
    ],
)
def test_a_bad_query_names_its_field(stack, query):
    response = stack.get(f"/admin/api/requests?{query}", key=ADMIN_KEY)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == query.partition("=")[0]


def test_throughput_shows_while_a_stream_runs_and_its_tokens_count_once(stack, backend):
    def counted():
        return round(60 * sum(minute["tokens_per_second"] for minute in overview(stack)["minutes"]))

    entry_of(stack, stack.chat(key="key-of-ann"))
    before, go_on = counted(), threading.Event()
    backend.script = lambda call: call.count(before_token=lambda number: number == 590 and call.wait(go_on))
    response = stack.chat(key="key-of-ann", stream=True, max_tokens=600)
    once(lambda: overview(stack)["tokens_per_second"], lambda rate: rate >= 580 / 60)
    go_on.set()
    assert response.text
    entry_of(stack, response)
    assert counted() - before == pytest.approx(600, abs=2)


@pytest.mark.parametrize(
    ("text", "words", "middle"),
    [
        ("Ann about 14:05", ["ann"], "2027-01-14T14:05"),
        ("at about 9:32 qwen3:14b", ["qwen3:14b"], "2027-01-15T09:32"),
        ("today 2:05 pm", [], "2027-01-15T14:05"),
        ("12am", [], "2027-01-15T00:00"),
        ("on Tuesday, around 14:05:30", [], "2027-01-12T14:05"),
        ("2027-01-02 8:00", [], "2027-01-02T08:00"),
        ("yesterday loading", ["loading"], "2027-01-14T12:00"),
        ("gpu1:80 10.0.0.1 2001:db8::10:20 7", ["gpu1:80", "10.0.0.1", "2001:db8::10:20", "7"], None),
    ],
)
def test_a_search_may_name_a_time(text, words, middle):
    found, period = read_search(text, datetime.fromisoformat("2027-01-15T09:30+05:30"))
    assert found == words
    assert (period and sum(period) / 2) == (middle and datetime.fromisoformat(f"{middle}+05:30").timestamp())


def test_an_entry_of_format_1_is_read(store):
    entry = (
        b'["5f0c",null,1799999400.5,"key:ann","10.0.0.1","ann",null,null,null,null,"m","gpu",null,0,"ok",200,null,'
        b'9.5,9.0,{"loading":9.0},null,7,0,3,false,1,0,[["gpu",9.0,0.5,"ok",200,{"loading":9.0}]]]'
    )
    store.call("XADD", "{llm-server-records}:history:1:of:ok", "1799999410000-0", "", zlib.compress(b"0 " + entry))
    (request,) = read(store, 1799999400, 1799999401)
    assert request.generated_tokens == 3
    assert request.as_json()["timeline"][0]["waits"] == {"loading": 9.0}


def test_what_ends_while_the_records_are_away_is_stored_once_they_are_back(rig, tmp_path):
    records = RedisServer(tmp_path, "--appendonly", "yes", "--appendfsync", "always")
    try:
        stack = rig.stack(rig.backend(), records_url=records.url, admin_key=ADMIN_KEY, history={"keep_days": 1})
        before = stack.chat()
        entry_of(stack, before)
        records.kill()
        during = stack.chat()
        once(lambda: overview(stack)["records_problems"], bool)
        assert stack.get("/admin/api/requests", key=ADMIN_KEY).status_code == 503
        records.start()
        wait_until(lambda: stack.get("/admin/api/requests", key=ADMIN_KEY).ok)
        entry_of(stack, during)
        ids = [response.headers["X-Request-Id"] for response in (during, before)]
        assert [entry["id"] for entry in find(stack)["requests"]] == ids
        stack.save(history={"keep_days": 1e-6})
        wait_until(lambda: not find(stack)["requests"], "the history to be too old")
    finally:
        records.kill()


@pytest.fixture
def store(tmp_path):
    redis = RedisServer(tmp_path, "--appendonly", "yes")
    yield Store(redis.url, 10)
    redis.kill()


@pytest.mark.parametrize("by_maxmemory", [False, True])
def test_a_flood_of_one_outcome_is_bounded_and_pushes_out_no_other(store, by_maxmemory):
    bounds, chance = History(max_mb=100 if by_maxmemory else 1), random.Random(1)
    if by_maxmemory:
        store.call("CONFIG SET", "maxmemory", 4 * MEGABYTE)
    for _ in range(2):  # as after a lost confirmation
        history.add(store, "front", 1, [("error", b"the one")], bounds)
    flood = [chance.randbytes(300).hex().encode() for _ in range(400)]
    for number, data in enumerate(flood, 2):
        history.add(store, "front", number, [("refused", data)], bounds)
    *kept, oldest = stored(store)
    assert oldest == b"the one"
    assert kept == flood[: -len(kept) - 1 : -1]
    assert 0.7 < store.call("MEMORY USAGE", history.BLOCKS + "refused", "SAMPLES", 0) / (0.05 * MEGABYTE) < 1.1


def test_what_is_too_old_leaves_the_disk_even_if_nothing_is_added(store):
    history.add(store, "front", 1, [("ok", b"old")], History())
    numbers = iter(range(2, 10**6))
    wait_until(lambda: history.add(store, "front", next(numbers), [], History(keep_days=1e-6)) or not stored(store))
    wait_until(lambda: store.call("INFO", "persistence")["aof_rewrites"] == 1, "the file to be rewritten")
