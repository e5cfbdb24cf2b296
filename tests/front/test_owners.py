"""What is stored, and what waits, is one person's."""

import json
import threading

import openai
import pytest

from tests.front.sign_on.people import Person
from tests.records.helpers import ADMIN_KEY, admin, new_key, run
from tests.support.batches import chat_line, ended, start
from tests.support.waiting import wait_until

SETTINGS = {
    "slots": 1,
    "admin_key": ADMIN_KEY,
    "auth_required": False,
    "trusted_proxies": ["127.0.0.1"],
    "sign_on": {"headers": {"user": "Remote-User"}, "allow": "*"},
    "scheduler": {"pause": False},
    "batches": {"max_mb_per_client": 0.1},
    "keys": [{"name": "site", "key": "site-key", "per_user": True}],
}
EVERYTHING = {"files", "batches", "input", "output", "batch", "response", "conversation", "item"}
OF_A_RESPONSE = {"response", "conversation", "item"}


def store(client):
    batch = ended(client, start(client, [chat_line("a")]))
    return batch, client.responses.create(input="secret")


def reached(stack, stored, key=None, user=None):
    """The names of the ways that lead this caller to what was stored."""
    batch, response = stored
    headers = {"X-OpenWebUI-User-Id": user} if user else {}

    def get(path):
        return stack.get(path, key=key, headers=headers)

    def post(**body):
        return stack.post("/v1/responses", body | {"user": user}, key=key)

    ways = {
        "response": get(f"/v1/responses/{response.id}").ok,
        "conversation": post(input="And?", previous_response_id=response.id).ok,
        "item": post(input=[{"id": response.output[0].id}, {"role": "user", "content": "And?"}]).ok,
    }
    if batch:
        ways["files"] = batch.input_file_id in get("/v1/files").text
        ways["batches"] = batch.id in get("/v1/batches").text
        ways["input"] = get(f"/v1/files/{batch.input_file_id}/content").ok
        ways["output"] = get(f"/v1/files/{batch.output_file_id}/content").ok
        ways["batch"] = get(f"/v1/batches/{batch.id}").ok
    return {way for way, works in ways.items() if works}


def test_a_new_key_gets_nothing_of_a_revoked_one_with_its_name(stack):
    old = new_key(stack, "ann")
    stored = store(stack.openai(old))
    assert reached(stack, stored, old) == EVERYTHING
    run(stack.path, "keys", "revoke", "ann")
    assert reached(stack, stored, new_key(stack, "ann")) == set()


def test_nor_does_a_new_key_in_the_config_file(stack):
    def give_bob(key):
        stack.save(keys=[*SETTINGS["keys"], {"name": "bob", "key": key}])
        wait_until(lambda: "bob" in stack.get("/v1/usage", key=key).text, "the key to be known")

    give_bob("first-key")
    stored = store(stack.openai("first-key"))
    give_bob("second-key")
    assert reached(stack, stored, "second-key") == set()


def test_keyless_clients_at_one_address_are_told_apart_by_what_they_send(stack):
    stored = store(stack.openai("mine"))
    assert reached(stack, stored, "mine") == EVERYTHING
    assert reached(stack, stored, "yours") == set()
    assert reached(stack, stored) == set()


@pytest.mark.parametrize("background", [False, True])
def test_a_response_belongs_to_the_user_in_its_body(stack, background):
    client = stack.openai("site-key")
    response = client.responses.create(input="secret", user="ann", background=background)
    anns = client.with_options(default_headers={"X-OpenWebUI-User-Id": "ann"})
    stored = None, wait_until(lambda: (now := anns.responses.retrieve(response.id)).output and now, "its end")
    assert reached(stack, stored, "site-key", "bob") == set()
    assert reached(stack, stored, "site-key") == set()
    assert reached(stack, stored, "site-key", "ann") == OF_A_RESPONSE


@pytest.mark.parametrize("path", ["input_tokens", "compact"])
def test_the_user_in_the_body_counts_wherever_a_response_is_named(stack, path):
    earlier = stack.openai("site-key").responses.create(input="secret", user="ann")
    body = {"model": "m", "previous_response_id": earlier.id}
    answers = [stack.post(f"/v1/responses/{path}", body | {"user": user}, key="site-key") for user in ("ann", "bob")]
    assert [answer.status_code for answer in answers] == [200, 400]


def test_a_signed_in_person_keeps_their_things_from_key_to_key(stack):
    ada = Person(stack)
    ada.call("GET", "account/sign-in", headers={"Remote-User": "ada"})
    stored = store(stack.openai(ada.new_key("laptop")))
    assert reached(stack, stored, ada.new_key("desk")) == EVERYTHING
    assert admin(stack, "GET", "batches").json()["batches"][0]["name"] == "ada"


def test_making_more_keys_gives_a_person_no_more_room(stack):
    eve, half = Person(stack), ("half.jsonl", b"x" * 60_000)
    eve.call("GET", "account/sign-in", headers={"Remote-User": "eve"})
    stack.openai(eve.new_key("first")).files.create(file=half, purpose="batch")
    with pytest.raises(openai.APIStatusError, match="max_mb_per_client"):
        stack.openai(eve.new_key("second")).files.create(file=half, purpose="batch")


@pytest.fixture
def waiting(stack, backend, background):
    """`waiting(key, **body)` puts a background response in the queue, behind a request that holds the one slot."""
    go_on = threading.Event()
    backend.script = lambda call: (call.wait(go_on), call.count())
    holding = background(stack.chat, key="somebody")
    wait_until(lambda: backend.calls, "the slot to be taken")
    yield lambda key, **body: stack.openai(key).responses.create(input="hi", background=True, **body)
    go_on.set()
    holding.result()


def test_the_queue_shows_each_person_only_their_own(stack, waiting):
    def count(key=None, **headers):
        return len(stack.get("/v1/queue", key=key, headers=headers).json()["data"])

    waiting("mine")
    waiting("site-key", user="ann")
    assert [count("mine"), count("yours"), count()] == [1, 0, 0]
    assert [count("site-key", **{"X-OpenWebUI-User-Id": "ann"}), count("site-key")] == [1, 0]


def test_nothing_listed_leads_to_a_response(stack, waiting):
    """Neighbours who send the same made-up key cannot be told apart, so its id is all that guards a response."""
    response = waiting("none")
    (listed,) = stack.get("/v1/queue", key="none").json()["data"]
    with pytest.raises(openai.NotFoundError):
        stack.openai("none").responses.retrieve(f"resp_{listed['id']}")
    assert response.id.removeprefix("resp_") not in admin(stack, "GET", "overview").text


def test_neither_the_history_nor_the_log_shows_a_responses_id(stack):
    answer = stack.post("/v1/responses", {"input": "hi"})
    request_id = answer.headers["X-Request-Id"]
    listed = wait_until(lambda: admin(stack, "GET", "requests", id=request_id).json()["requests"], "the history")
    assert answer.json()["id"].removeprefix("resp_") not in json.dumps(listed) + stack.logs
