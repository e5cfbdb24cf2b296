"""Batches through the official client: their results, their endings, and their place beside live traffic."""

import codecs
import json
import threading

import openai
import pytest
import requests
from click.testing import CliRunner
from openai.types import Batch, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from llm_server.cli import main
from tests.support.batches import CHAT, chat_line, ended, jsonl, lines_of, start, text_in, upload, wait_for
from tests.support.clients import content_of
from tests.support.scripted import Call, counting
from tests.support.waiting import wait_until

ADMIN = "the-admin-key-of-this-test"
TIGHT = {"simultaneous_requests": 1, "queued_requests": 1, "requests_per_minute": 20}
KEYS = [
    *({"name": name, "key": name} for name in ("ann", "bob")),
    {"name": "tight", "key": "tight", "limits": TIGHT},
    {"name": "narrow", "key": "narrow", "models": ["other"]},
]
BACKEND = {"models": ("m", "other")}
SETTINGS = {"keys": [*KEYS, {"name": "poor", "key": "poor", "tokens_per_day": 25}], "admin_key": ADMIN, "slots": 4}


@pytest.fixture
def client(stack):
    return stack.openai("ann")


@pytest.fixture(autouse=True)
def _no_batch_left_running(stack):
    yield
    for batch in stack.get("/admin/api/batches", key=ADMIN).json()["batches"]:
        if batch["status"] == "in_progress":
            stack.post(f"/admin/api/batches/{batch['id']}/cancel", {}, key=ADMIN)


def test_every_line_gets_one_result_in_the_order_of_the_file(stack, client):
    lines = [chat_line(f"한 {number}\n", max_tokens=1 + number % 5) for number in range(30)]
    lines[7]["body"]["messages"] = []
    created = start(client, lines, metadata={"for": "é"})
    assert (created.status, created.request_counts.total) == ("validating", 0)
    batch = ended(client, created)
    Batch.model_validate(stack.get(f"/v1/batches/{batch.id}", key="ann").json(), strict=True)
    assert (batch.status, batch.metadata) == ("completed", {"for": "é"})
    assert batch.request_counts.to_dict() == {"total": 30, "completed": 29, "failed": 1}
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    answered, results = lines[:7] + lines[8:], lines_of(client, batch.output_file_id)
    assert [result["custom_id"] for result in results] == [line["custom_id"] for line in answered]
    assert [text_in(result) for result in results] == [counting(line["body"]["max_tokens"]) for line in answered]
    ChatCompletion.model_validate(results[0]["response"]["body"])
    assert batch.usage.output_tokens == sum(line["body"]["max_tokens"] for line in answered)
    (refused,) = lines_of(client, batch.error_file_id)
    assert (refused["custom_id"], refused["response"]["status_code"]) == ("한 7\n", 400)
    assert client.files.retrieve(batch.output_file_id).purpose == "batch_output"
    wait_until(lambda: not list(stack.folder.glob(f"data/batches/v1/{batch.id}/*.journal")), "the journal to go")


def embeds(call):
    data = [{"object": "embedding", "index": 0, "embedding": [0.5]}]
    reply = {"object": "list", "model": "m", "data": data, "usage": {"prompt_tokens": 1, "total_tokens": 1}}
    call.json(json.dumps(reply, indent=2).replace("\n", "\r\n").encode())


@pytest.mark.parametrize(
    ("endpoint", "body", "script", "read", "expected"),
    [
        ("/v1/completions", {"prompt": "a"}, Call.count, lambda body: body["choices"][0]["text"], counting(3)),
        ("/v1/responses", {"input": "a"}, Call.count, lambda body: Response(**body).output_text, counting(3)),
        (
            "/v1/embeddings",
            {"input": "a"},
            embeds,
            lambda body: CreateEmbeddingResponse(**body).data[0].embedding,
            [0.5],
        ),
    ],
)
def test_the_other_endpoints(client, backend, endpoint, body, script, read, expected):
    backend.script = script
    batch = ended(client, start(client, [{"custom_id": "a", "url": endpoint, "body": body | {"model": "m"}}], endpoint))
    assert batch.model == "m"
    assert read(lines_of(client, batch.output_file_id)[0]["response"]["body"]) == expected


@pytest.mark.parametrize(
    ("endpoint", "url"), [("/chat/completions", CHAT), (CHAT, "/chat/completions"), (CHAT, CHAT[1:])]
)
def test_an_endpoint_may_be_written_without_v1(client, endpoint, url):
    batch = ended(client, start(client, [chat_line("a") | {"url": url}], endpoint))
    assert batch.request_counts.completed == 1


def test_a_batchs_usage_sums_its_lines_reasoning_tokens(client, backend):
    usage = {"prompt_tokens": 1, "completion_tokens": 5, "completion_tokens_details": {"reasoning_tokens": 3}}
    choice = {"index": 0, "message": {"role": "assistant", "content": "a"}, "finish_reason": "stop"}

    def reply(call):
        if not call.body.get("stream"):
            return call.json({"object": "chat.completion", "choices": [choice], "usage": usage})
        call.send("a", "stop")
        call.send_usage(1, 5, completion_tokens_details=usage["completion_tokens_details"])
        return call.end()

    backend.script = reply
    batch = ended(client, start(client, [chat_line(name) for name in "ab"]))
    assert batch.usage.output_tokens_details.reasoning_tokens == 6


def test_a_file_as_people_save_it(client):
    first, second = (json.dumps(chat_line(name, "a\u2028b"), ensure_ascii=False).encode() for name in "ab")
    batch = ended(client, start(client, codecs.BOM_UTF8 + first + b"\r\n\r\n  \r\n" + second))
    assert [result["custom_id"] for result in lines_of(client, batch.output_file_id)] == ["a", "b"]


def test_a_bad_file_fails_with_its_line_numbers_and_runs_nothing(client, backend):
    bad = [chat_line("a"), {"body": {}}, chat_line("b") | {"url": "/v1/embeddings"}, chat_line("c", stream=True)]
    data = (
        jsonl([chat_line("a")]) + b'\n{"custom_id": \n' + jsonl(bad) + b'"\xe9"\n' + jsonl([chat_line("d", model="x")])
    )
    batch = ended(client, start(client, data))
    assert batch.status == "failed"
    assert [(error.line, error.code) for error in batch.errors.data] == [
        *((3, "invalid_json_line"), (4, "duplicate_custom_id"), (5, "invalid_value"), (6, "mismatched_url")),
        *((7, "invalid_value"), (8, "invalid_json_line"), (9, "model_not_found")),
    ]
    assert backend.calls == []


@pytest.mark.parametrize(
    ("key", "data", "cause"),
    [
        ("ann", b"\n", "no requests"),
        ("ann", jsonl([chat_line(0)]).decode().encode("utf-16"), "UTF-16"),
        ("ann", json.dumps([chat_line(0)], indent=2).encode(), "JSON, not JSONL"),
        ("ann", b"".join(b'{"custom_id":"%d","body":{}}\n' % number for number in range(50_001)), "50,000"),
        ("narrow", jsonl([chat_line(0, model="m")]), "may not use"),
    ],
    ids=["empty", "utf-16", "array", "too long", "forbidden"],
)
def test_a_file_that_cannot_be_run_gets_one_error_that_names_the_cause(stack, key, data, cause):
    (error,) = ended(stack.openai(key), start(stack.openai(key), data)).errors.data
    assert cause in error.message


@pytest.mark.parametrize(
    "change", [{"endpoint": "/v1/moderations"}, {"completion_window": "8d"}, {"metadata": {"a": "x" * 513}}]
)
def test_a_bad_request_for_a_batch_names_its_field(stack, client, change):
    body = {"input_file_id": upload(client, b"").id, "endpoint": CHAT, **change}
    assert stack.post("/v1/batches", body, key="ann").json()["error"]["param"] in change


@pytest.mark.parametrize("ending", ["cancelled", "cancelled by the admin", "expired"])
def test_finished_lines_outlast_a_cancel_and_an_expiry(stack, client, backend, ending):
    backend.script = lambda call: call.count() if call in backend.calls[:2] else call.wait()
    batch = start(client, [chat_line(number) for number in range(40)], window="4s" if ending == "expired" else "24h")
    wait_for(client, batch, lambda latest: latest.request_counts.completed == 2)
    if ending == "cancelled":
        assert client.batches.cancel(batch.id).status == "cancelling"
    elif ending != "expired":
        listed = stack.get("/admin/api/batches", key=ADMIN).json()["batches"][0]
        assert (listed["id"], listed["client"]) == (batch.id, "key:ann")
        assert stack.post(f"/admin/api/batches/{batch.id}/cancel", {}, key=ADMIN).ok
    batch, status = ended(client, batch), ending.split()[0]
    assert batch.status == status
    finished = {call.text for call in backend.calls[:2]}
    assert {result["custom_id"] for result in lines_of(client, batch.output_file_id)} == finished
    not_run = [(result["custom_id"], result["error"]["code"]) for result in lines_of(client, batch.error_file_id)]
    assert not_run == [(str(number), f"batch_{status}") for number in range(40) if str(number) not in finished]
    wait_until(lambda: not backend.open_calls, "the engine to be left alone")


def test_a_batch_takes_every_slot_and_a_small_window_and_gives_way_even_to_its_owner(stack, backend):
    client, finish = stack.openai("tight"), threading.Event()
    backend.script = lambda call: (call.text == "live" or call.wait(finish), call.count())
    file = upload(client, [chat_line(number, seed=1) for number in range(60)])
    batch = client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
    wait_until(lambda: len(backend.open_calls) == 4, "every slot to be taken")
    stack.wait_for_waiting(8)
    assert content_of(stack.chat("live", key="tight")) == counting(3)
    wait_until(lambda: len(backend.open_calls) == 4, "every slot to be taken again")
    finish.set()
    assert [text_in(result) for result in lines_of(client, ended(client, batch).output_file_id)] == [counting(3)] * 60
    assert backend.most_open == 4


def test_owners_share_alike_however_many_batches_they_have(stack, backend):
    ann, bob, go = stack.openai("ann"), stack.openai("bob"), threading.Event()
    backend.script = lambda call: (call.wait(go), call.count(pace=0.01))
    batches = [(ann, start(ann, [chat_line(number, "ann") for number in range(40)])) for _ in range(3)]
    batches.append((bob, start(bob, [chat_line(number, "bob") for number in range(60)])))
    stack.wait_for_waiting(20)
    go.set()
    for client, batch in batches:
        ended(client, batch)
    assert 30 <= [call.text for call in backend.calls[:84]].count("bob") <= 50


def test_lines_that_begin_alike_run_together(client, backend):
    lines = [chat_line(number, "abc"[number % 3] * 2000 + str(number)) for number in range(90)]
    ended(client, start(client, lines))
    for letter in "abc":
        places = [place for place, call in enumerate(backend.calls) if call.text[0] == letter]
        assert places[-4] - places[3] < 45  # in the file's order it would be 69


def test_a_used_up_quota_holds_a_batch_until_there_is_more(stack, backend):
    client = stack.openai("poor")
    backend.script = lambda call: call.count(pace=0.05)
    batch = start(client, [chat_line(number) for number in range(30)])
    held = wait_for(client, batch, lambda latest: "tokens_per_day" in getattr(latest, "hold_reason", ""))
    assert (held.status, held.request_counts.failed) == ("in_progress", 0)
    wait_until(lambda: stack.get("/v1/usage", key="poor").json()["day"]["remaining"] == 0, "the front to know")
    assert stack.chat(key="poor").status_code == 429
    listed = CliRunner().invoke(main, ["batch", "list"], env={"LLM_SERVER_URL": stack.url, "LLM_SERVER_KEY": "poor"})
    assert f"{batch.id} is held: {held.hold_reason}" in listed.output
    stack.save(keys=[*KEYS, {"name": "poor", "key": "poor"}])
    assert ended(client, batch).request_counts.completed == 30

    def counted():
        rows = stack.get("/admin/api/usage?by=key&key=poor", key=ADMIN).json()["usage"]
        return rows and rows[0]["generated_tokens"] == 30 * 3 and rows[0]

    usage = wait_until(counted, "every line's tokens")
    assert usage["requests"] == 30
    assert usage["errors"] == 0


def test_a_missing_group_holds_a_batch_until_it_is_back(stack, backend):
    gate = threading.Event()
    backend.script = lambda call: (call.wait(gate), call.count())
    stack.save(groups=[{"name": "class"}], aliases={"grouped": "m"})
    wait_until(lambda: "grouped" in stack.get("/v1/models", key="ann").text)
    key = stack.post("/admin/api/keys", {"name": "pupil", "group": "class"}, key=ADMIN).json()["keys"][0]["key"]
    batch = start(stack.openai(key), [chat_line(number) for number in range(30)])
    wait_until(lambda: backend.open_calls)
    stack.save(groups=[])
    wait_until(lambda: stack.get("/v1/models", key=key).status_code == 403)
    gate.set()
    wait_until(lambda: "does not exist" in stack.get("/admin/api/batches", key=ADMIN).text, "the batch to be held")
    stack.save(groups=[{"name": "class"}])
    wait_until(lambda: stack.get("/v1/models", key=key).ok)
    assert ended(stack.openai(key), batch).request_counts.completed == 30


def test_revoking_a_key_cancels_its_batch(stack, backend):
    backend.script = lambda call: call.wait()
    key = stack.post("/admin/api/keys", {"name": "passing"}, key=ADMIN).json()["keys"][0]["key"]
    batch = start(stack.openai(key), [chat_line(number) for number in range(20)])
    wait_until(lambda: backend.open_calls)
    assert requests.delete(f"{stack.url}/admin/api/keys/passing", headers={"Authorization": f"Bearer {ADMIN}"}).ok

    def status():
        return next(b for b in stack.get("/admin/api/batches", key=ADMIN).json()["batches"] if b["id"] == batch.id)

    wait_until(lambda: status()["status"] == "cancelled", "the batch to be cancelled")


def test_turning_batches_off_refuses_new_ones_and_holds_the_others(stack, client, backend):
    go = threading.Event()
    backend.script = lambda call: (call.wait(go), call.count())
    batch = start(client, [chat_line(number) for number in range(30)])
    wait_until(lambda: backend.open_calls)
    stack.save(batches={"enabled": False})
    wait_for(client, batch, lambda latest: "batches.enabled" in getattr(latest, "hold_reason", ""))
    with pytest.raises(openai.PermissionDeniedError, match=r"batches\.enabled"):
        upload(client, b"")
    go.set()
    wait_for(client, batch, lambda latest: latest.request_counts.completed >= 12)  # its window
    assert len(backend.calls) < 16
    stack.save(batches={})
    assert ended(client, batch).request_counts.completed == 30
