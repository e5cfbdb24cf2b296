"""Responses that are kept: chains, references, owners and limits."""

import shutil
import threading

import openai
import pytest
import requests

from tests.front.dialects.chat_scripts import SCHEMA, fragment, streams
from tests.support.stored import stored_files, stored_keys, text_on_disk
from tests.support.waiting import wait_until

LIMITS = {"max_mb_per_client": 1, "max_mb": 1.5}
BACKEND = {"owner": "llamacpp"}
SETTINGS = {
    "keys": [*({"name": name, "key": name} for name in ("ann", "bob")), {"name": "ui", "key": "ui", "per_user": True}],
    "responses": LIMITS,
    "queue": {"max_mb_per_client": 8},
}
ONLY_THE_QUEUE_IS_WRITTEN = ("~{llm-server}:*", "%R~*")
TOOLS = [{"type": "function", "name": "weather", "parameters": SCHEMA}]


@pytest.fixture
def client(stack, backend):
    backend.script = streams("Hello")
    for key in stored_keys(stack):
        stack.redis.client.delete(key)
    shutil.rmtree(stack.folder / "data/batches", ignore_errors=True)
    return stack.openai("ann")


def stored_bytes(stack):
    return sum(path.stat().st_size for path in stored_files(stack))


def everything(stack):
    return [*stored_keys(stack), *stored_files(stack)]


def sent(backend):
    return [(message["role"], message["content"]) for message in backend.calls[-1].body["messages"]]


def is_kept(stack, response, key="ann"):
    return stack.get(f"/v1/responses/{response.id}", key=key).ok


def set_limits(stack, **limits):
    reloads = stack.fronts[0].log.count("Reloaded")
    stack.save(responses=limits)
    wait_until(lambda: stack.fronts[0].log.count("Reloaded") > reloads, "the front to reload")


@pytest.fixture
def limits(stack):
    yield lambda **changed: set_limits(stack, **LIMITS | changed)
    set_limits(stack, **LIMITS)


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_stored_by_default_and_comes_back_the_same(stack, client, stream):
    created = client.responses.create(input="한é🙂", instructions="Be brief.", tools=TOOLS, stream=stream)
    response = list(created)[-1].response if stream else created
    assert response.store is True
    assert client.responses.retrieve(response.id).to_dict() == response.to_dict()
    assert {path.stat().st_mode & 0o077 for file in stored_files(stack) for path in (file, file.parent)} == {0}
    client.responses.delete(response.id)
    assert not is_kept(stack, response)
    assert everything(stack) == []


def test_store_false_keeps_nothing(stack, client):
    assert client.responses.create(input="a", store=False).store is False
    assert everything(stack) == []


def test_a_chain_carries_its_items_but_not_its_instructions_and_may_fork(client, backend):
    first = client.responses.create(input="one", instructions="Old.")
    second = client.responses.create(input="two", previous_response_id=first.id)
    assert second.previous_response_id == first.id
    client.responses.create(input="fork", previous_response_id=first.id)
    assert sent(backend) == [("user", "one"), ("assistant", "Hello"), ("user", "fork")]
    client.responses.delete(first.id)
    client.responses.create(input="three", instructions="New.", previous_response_id=second.id)
    assert [text for _, text in sent(backend)] == ["New.", "one", "Hello", "two", "Hello", "three"]


def test_a_deleted_turn_leaves_the_disk_but_for_what_a_later_one_includes(stack, client, backend):
    backend.script = lambda call: streams(f"reply-{len(backend.calls)}")(call)
    first = client.responses.create(input="ask-1", instructions="rule-1", metadata={"note": "note-1"})
    again = client.responses.create(input="ask-1")
    second = client.responses.create(input="ask-3", previous_response_id=first.id)
    third = client.responses.create(input="ask-4", previous_response_id=second.id)

    def left_after(deleted):
        client.responses.delete(deleted.id)
        words = ("rule-1", "note-1", "ask-1", "reply-1", "reply-2", "ask-3", "reply-3", "ask-4", "reply-4")
        return " ".join(word for word in words if word in text_on_disk(stack))

    assert left_after(first) == "ask-1 reply-1 reply-2 ask-3 reply-3 ask-4 reply-4"
    client.responses.input_tokens.count(model="m", input=[{"id": first.output[0].id}])
    assert left_after(again) == "ask-1 reply-1 ask-3 reply-3 ask-4 reply-4"
    assert left_after(third) == "ask-1 reply-1 ask-3 reply-3"
    assert left_after(second) == ""
    assert everything(stack) == []


@pytest.mark.parametrize("by", ["previous_response_id", "item_reference"])
def test_what_a_small_request_loads_counts_against_its_clients_bytes(stack, client, backend, background, by):
    first, go_on = (
        client.responses.create(input=[{"id": "big", "role": "user", "content": "x" * 900_000}]),
        threading.Event(),
    )
    backend.script = lambda call: (call.wait(go_on), streams("Hello")(call))
    body = {"input": "a", by: first.id} if by == "previous_response_id" else {"input": [{"type": by, "id": "big"}]}
    asked = [background(stack.post, "/v1/responses", body | {"store": False}, key="ann") for _ in range(30)]
    wait_until(lambda: sum(each.done() for each in asked) >= 21, "all that 8 MB cannot hold to be refused")
    go_on.set()
    refusals = {each.result().json()["error"]["message"] for each in asked if not each.result().ok}
    assert refusals == {"Your open requests exceed 8 MB (queue.max_mb_per_client)."}
    assert any(each.result().ok for each in asked)


def test_a_refused_background_request_costs_nobody_a_conversation(stack, client, backend):
    kept, go_on = (
        {key: stack.openai(key).responses.create(input=key * 100_000) for key in ("ann", "bob")},
        threading.Event(),
    )
    backend.script = lambda call: (call.wait(go_on), streams("Hello")(call))
    running = client.responses.create(input="x" * 700_000, background=True)
    with pytest.raises(openai.RateLimitError, match=r"responses\.max_mb_per_client"):
        client.responses.create(input="y" * 700_000, background=True)
    assert [is_kept(stack, response, key) for key, response in kept.items()] == [True, True]
    assert "yyy" not in text_on_disk(stack)
    client.responses.delete(running.id)
    go_on.set()


def test_a_response_that_cannot_be_written_is_still_answered(stack, client):
    (obstacle := stack.folder / "data/batches").touch()
    try:
        assert client.responses.create(input="a").store is False
        with pytest.raises(openai.InternalServerError, match=r"batches\.folder"):
            client.responses.create(input="a", background=True)
    finally:
        obstacle.unlink()
    assert everything(stack) == []


def test_nothing_stays_on_the_disk_of_responses_that_the_records_refuse(stack, client):
    stack.redis.client.execute_command("ACL", "SETUSER", "default", "resetkeys", *ONLY_THE_QUEUE_IS_WRITTEN)
    try:
        assert client.responses.create(input="a").store is False
        with pytest.raises(openai.InternalServerError):
            client.responses.create(input="b", background=True)
    finally:
        stack.redis.client.execute_command("ACL", "SETUSER", "default", "allkeys")
    wait_until(lambda: everything(stack) == [], "the files to go", 30)


def test_a_response_that_is_deleted_while_the_folder_fails_leaves_it_afterwards(stack, client):
    response, folder = client.responses.create(input="a"), stack.folder / "data/batches"
    away = folder.rename(folder.with_name("away"))
    folder.touch()
    client.responses.delete(response.id)
    folder.unlink()
    away.rename(folder)
    wait_until(lambda: everything(stack) == [], "the files to go", 30)


def test_references_stand_for_the_items_of_a_tool_loop(client, backend):
    deltas = ({"reasoning_content": "Think."}, "Looking.", fragment(0, "{}", "call_abc", "weather"))
    backend.script = streams(*deltas, finish="tool_calls")
    output = client.responses.create(input="Weather?", tools=TOOLS).output
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "Sunny"}
    question = {"role": "user", "content": "Weather?"}
    client.responses.create(input=[question, *(item.to_dict() for item in output), result], tools=TOOLS)
    references = [{"type": "item_reference", "id": output[0].id}, *({"id": item.id} for item in output[1:])]
    client.responses.create(input=[question, *references, result], tools=TOOLS)
    assert backend.calls[-1].body["messages"] == backend.calls[-2].body["messages"]
    assert backend.calls[-1].body["messages"][1]["reasoning_content"] == "Think."


def test_input_items_have_ids_and_come_newest_first_a_page_at_a_time(client, backend):
    first = client.responses.create(input=[{"role": "user", "content": "same"}] * 2)
    second = client.responses.create(input="last", previous_response_id=first.id)
    items = list(client.responses.input_items.list(second.id, limit=1))
    assert [item.content[0].text for item in items] == ["last", "Hello", "same", "same"]
    assert list(client.responses.input_items.list(second.id, order="asc")) == items[::-1]
    client.responses.create(input=[{"type": "item_reference", "id": items[0].id}])
    assert sent(backend) == [("user", "last")]


def test_an_error_names_an_item_by_its_place_in_the_request(client):
    first = client.responses.create(input="one")
    with pytest.raises(openai.BadRequestError) as raised:
        client.responses.create(input=[{"role": "nobody", "content": "a"}], previous_response_id=first.id)
    assert raised.value.param == "input[0].role"


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        *((method, "/{response}", None, 404) for method in ("GET", "DELETE")),
        ("GET", "/{response}?stream=true", None, 404),
        ("GET", "/{response}/input_items", None, 404),
        ("POST", "/{response}/cancel", None, 404),
        *(("POST", path, '"previous_response_id": "{response}"', 400) for path in ("", "/input_tokens", "/compact")),
        ("POST", "", '"input": [{{"type": "item_reference", "id": "{item}"}}]', 404),
    ],
)
@pytest.mark.parametrize("other", [{"Authorization": "Bearer bob"}, {"X-OpenWebUI-User-Id": "two"}])
def test_somebody_elses_id_answers_as_an_unknown_one_does(stack, client, method, path, body, status, other):
    own = {"Authorization": "Bearer ui", "X-OpenWebUI-User-Id": "one"}
    kept = stack.post("/v1/responses", {"input": "secret"}, headers=own).json()

    def ask(**ids):
        data = body and '{"model": "m", ' + body.format(**ids) + "}"
        url = f"{stack.url}/v1/responses{path.format(**ids)}"
        answer = requests.request(method, url, data=data, headers=own | other, timeout=30)
        return answer.status_code, answer.text.replace(ids["response"], "ID").replace(ids["item"], "ID")

    answer = ask(response=kept["id"], item=kept["output"][0]["id"])
    assert answer == ask(response="resp_" + "0" * 24, item="msg_0")
    assert answer[0] == status
    assert stack.get(f"/v1/responses/{kept['id']}", headers=own).ok


@pytest.mark.parametrize("way", ["chained", "in the background", "sent again", "sent again with a passing reminder"])
def test_a_long_conversation_takes_room_in_proportion_to_its_text(stack, client, limits, way):
    limits(max_mb_per_client=20, max_mb=20)
    history, responses = [], []
    for turn in range(20):
        history.append({"role": "user", "content": f"{turn:20000}"})
        if way.startswith("sent"):
            asked = {"input": history + [{"role": "user", "content": f"Turn {turn}."}] * way.endswith("reminder")}
        else:
            asked = {"input": history[-1:], "previous_response_id": responses[-1].id if responses else None}
        responses.append(client.responses.create(instructions="x" * 5000, background="background" in way, **asked))
        wait_until(lambda: client.responses.retrieve(responses[-1].id).status == "completed")
        history.append({"role": "assistant", "content": "Hello"})
    assert all(is_kept(stack, response) for response in responses)
    assert stored_bytes(stack) < 2.5 * 20 * 20_000  # its square would be 10 times the text
    for response in responses:
        client.responses.delete(response.id)
    assert everything(stack) == []


def test_a_client_loses_its_own_oldest_and_a_full_store_takes_from_whoever_has_most(stack, client):
    def keep(key, count):
        return [stack.openai(key).responses.create(input=f"{key}{number:200000}") for number in range(count)]

    small, anns = stack.openai("ui").responses.create(input="a"), keep("ann", 7)
    assert [is_kept(stack, response) for response in anns] == [False] * 2 + [True] * 5
    bobs = keep("bob", 3)
    assert [is_kept(stack, response) for response in anns] == [False] * 3 + [True] * 4
    assert all(is_kept(stack, response, "bob") for response in bobs)
    assert is_kept(stack, small, "ui")


def test_a_response_too_large_to_keep_is_still_answered_and_costs_no_other(stack, client):
    small, large = client.responses.create(input="a"), client.responses.create(input="x" * 2**20)
    assert (large.output_text, large.store) == ("Hello", False)
    assert is_kept(stack, small)


def test_a_response_expires_while_its_clients_later_ones_stay(stack, client, limits):
    lasting = client.responses.create(input="a")
    limits(keep_hours=1 / 3600)
    before, passing = stored_bytes(stack), client.responses.create(input="x" * 100_000)
    wait_until(lambda: stored_bytes(stack) < before + 50_000, "its files to go")
    assert not is_kept(stack, passing)
    assert is_kept(stack, lasting)


def test_with_storing_off_requests_are_answered_and_what_needs_it_names_the_setting(stack, client, limits):
    limits(enabled=False)
    response = client.responses.create(input="a")
    assert (response.output_text, response.store) == ("Hello", False)
    assert everything(stack) == []
    for needs in ({"previous_response_id": response.id}, {"background": True}, {"input": [{"id": "msg_1"}]}):
        with pytest.raises(openai.BadRequestError, match=r"responses\.enabled"):
            client.responses.create(**{"input": "a", **needs})


def test_input_tokens_counts_the_whole_conversation(client, backend):
    first = client.responses.create(input="word " * 400)
    alone = client.responses.input_tokens.count(model="m", input="next")
    chained = client.responses.input_tokens.count(model="m", input="next", previous_response_id=first.id)
    assert 0 < alone.input_tokens < 20
    assert chained.input_tokens > 400


def test_a_compacted_conversation_goes_on_from_its_summary(client, backend):
    rules = {"role": "developer", "content": "Rules."}
    first = client.responses.create(input=[rules, {"role": "user", "content": "document " * 9000}])
    backend.script = streams("The gist.")
    compacted = client.responses.compact(model="m", input="And now?", previous_response_id=first.id)
    assert "document" in str(sent(backend))
    assert [item.type for item in compacted.output] == ["message", "message", "compaction"]
    assert compacted.usage.output_tokens == 1
    client.responses.create(
        input=[*(item.to_dict(warnings=False) for item in compacted.output), {"role": "user", "content": "Go."}]
    )
    prompt = str(sent(backend))
    assert [text in prompt for text in ("Rules.", "And now?", "The gist.", "document")] == [True, True, True, False]
