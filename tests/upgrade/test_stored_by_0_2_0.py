"""What 0.2.0 stored opens whole, and stays its owner's.

Never edit the fixture. It is what 0.2.0 (45edd4f) left behind when it was killed, with its times of expiry moved to the
year 2100: its Redis as commands, its batches' folder and its backup. `site.json` has its settings, and what it answered
each person about their things. The key of "successor" has the name of "revoked".
"""

import json
import shutil

import pytest
import yaml

from llm_server.accounts.records import migration
from llm_server.accounts.records.redis_keys import META
from llm_server.accounts.records.store import Store
from llm_server.tasks.records import ENTRIES
from tests.records.helpers import coming_from, comparable, in_format_3, new_key, run, verdict
from tests.support.batches import chat_line, ended, lines_of, text_in, upload
from tests.support.installs import REPOSITORY
from tests.support.processes import RedisServer
from tests.support.scripted import counting
from tests.support.waiting import wait_until

FIXTURE = REPOSITORY / "tests/records/fixtures/0.2.0"
SITE = json.loads((FIXTURE / "site.json").read_text())
BACKUP = in_format_3(FIXTURE / "backup.json")
PEOPLE = SITE["people"]
IN_FORCE = [name for name in PEOPLE if name != "revoked"]


def fill(redis):
    with redis.client.pipeline() as together:
        for line in (FIXTURE / "redis.jsonl").read_text().splitlines():
            together.execute_command(*json.loads(line))
        together.execute()


def upgrade(rig, backend, folder, **changes):
    redis = RedisServer(folder)
    fill(redis)
    settings = SITE["settings"] | {"batches": {"folder": str(shutil.copytree(FIXTURE / "folder", folder / "batches"))}}
    return rig.stack(backend, redis=redis, **settings | changes)


@pytest.fixture(scope="module")
def engine(module_rig):
    return module_rig.backend()


@pytest.fixture(scope="module")
def proxy(module_rig, engine, tmp_path_factory):
    return upgrade(module_rig, engine, tmp_path_factory.mktemp("upgraded"))


@pytest.fixture
def config(tmp_path):
    """For commands, on a Redis of their own."""
    redis, path = RedisServer(tmp_path), tmp_path / "config.yml"
    path.write_text(yaml.safe_dump({"redis_url": redis.url, "data_dir": "data"}))
    yield path, redis
    redis.kill()


def backup_of(path):
    return comparable(json.loads(run(path, "backup", "-").stdout))


def credentials(name):
    return {"key": PEOPLE[name]["key"], "headers": PEOPLE[name]["headers"]}


def objects_of(name, kind):
    return [json.loads(text) for path, text in PEOPLE[name]["replies"].items() if path.split("/")[2:-1] == [kind]]


def without_expiry(path, text):
    return text if path.endswith("/content") else json.loads(text) | {"expires_at": None}


def reached(proxy, name, **who):
    """The ways in which a caller gets at something of this person's."""
    (response,), replies = objects_of(name, "responses"), PEOPLE[name]["replies"]
    listed = proxy.get("/v1/files", **who).text + proxy.get("/v1/batches", **who).text
    ways = [path for path in replies if proxy.get(path, **who).ok or path.split("/")[3] in listed]
    for item in (*response["output"], *json.loads(replies[f"/v1/responses/{response['id']}/input_items"])["data"]):
        if proxy.post("/v1/responses/input_tokens", {"input": [{"id": item["id"]}]}, **who).ok:
            ways.append(item["id"])
    return ways


def test_the_records_are_whole(config):
    path, redis = config
    fill(redis)
    assert backup_of(path) == BACKUP
    migration.migrate(Store(redis.url, 5))
    assert redis.client.hget(META, "format") == b"3"
    assert backup_of(path) == BACKUP


def test_the_backup_is_restored_whole(config):
    path, _ = config
    run(path, "restore", FIXTURE / "backup.json")
    assert backup_of(path) == BACKUP


def test_a_revocation_and_a_ban_hold(proxy):
    assert verdict(proxy.get("/v1/files", **credentials("revoked"))) == (401, "revoked_key")
    assert verdict(proxy.get("/v1/files", headers=coming_from("203.0.113.7"))) == (403, "banned")


@pytest.mark.parametrize("name", IN_FORCE)
def test_each_person_reads_what_they_read_before(proxy, name):
    for path, text in PEOPLE[name]["replies"].items():
        assert without_expiry(path, proxy.get(path, **credentials(name)).text) == without_expiry(path, text)


@pytest.mark.parametrize("name", IN_FORCE)
def test_a_conversation_goes_on(proxy, engine, name):
    (earlier,) = objects_of(name, "responses")
    body = {"input": "Thanks.", "previous_response_id": earlier["id"], **PEOPLE[name]["body"]}
    proxy.post("/v1/responses", body, **credentials(name)).raise_for_status()
    (call,) = (call for call in engine.calls if call.text == f"I am {name}.")
    assert [message["content"] for message in call.body["messages"]] == [f"I am {name}.", counting(2), "Thanks."]


@pytest.mark.parametrize("name", IN_FORCE)
def test_an_item_can_be_referred_to(proxy, engine, name):
    (earlier,) = objects_of(name, "responses")
    items = [{"role": "user", "content": name}, {"id": earlier["output"][0]["id"]}, {"role": "user", "content": "So?"}]
    proxy.post("/v1/responses", {"input": items, **PEOPLE[name]["body"]}, **credentials(name)).raise_for_status()
    (call,) = (call for call in engine.calls if call.text == name)
    assert call.body["messages"][1]["content"] == counting(2)


def test_an_unfinished_batch_runs_only_what_it_lacks(proxy, engine):
    client = proxy.openai(PEOPLE["in the file"]["key"])
    batch = ended(client, client.batches.retrieve(SITE["unfinished_batch"]))
    results = {result["custom_id"]: text_in(result) for result in lines_of(client, batch.output_file_id)}
    assert results == dict.fromkeys("abc", counting(2))
    assert [call.text for call in engine.calls if call.text in ("a", "b", "c")] == ["c"]


def test_a_background_stream_goes_on(proxy):
    events = proxy.openai(PEOPLE["in the file"]["key"]).responses.retrieve(SITE["running_response"], stream=True)
    assert "".join(getattr(event, "delta", "") for event in events) == counting(6)


def test_no_text_of_a_response_is_left_in_redis(proxy):
    wait_until(lambda: not proxy.redis.client.keys("{llm-server}:responses:1:*"), "the old keys to go")


def test_with_storing_off_the_responses_stay_off_the_disk_and_can_be_read(rig, tmp_path):
    proxy = upgrade(rig, rig.backend(), tmp_path, responses={"enabled": False})
    for path, text in PEOPLE["managed"]["replies"].items():
        assert without_expiry(path, proxy.get(path, **credentials("managed")).text) == without_expiry(path, text)
    test_a_background_stream_goes_on(proxy)
    assert [*tmp_path.glob("batches/v1/resp_*"), *tmp_path.glob("batches/v1/items_*")] == []


def test_a_list_has_the_old_and_the_new_in_order(proxy):
    client = proxy.openai(PEOPLE["managed"]["key"])
    ids = [*sorted(file["id"] for file in objects_of("managed", "files")), upload(client, [chat_line("a")]).id]
    assert [file.id for file in client.files.list(order="asc", limit=3)] == ids
    assert [file.id for file in client.files.list(limit=2)] == ids[::-1]


def test_an_input_item_can_be_referred_to(proxy):
    assert len(reached(proxy, "managed", **credentials("managed"))) == len(PEOPLE["managed"]["replies"]) + 2


def test_a_key_that_already_had_a_revoked_ones_name_loses_its_things(proxy):
    assert reached(proxy, "revoked", **credentials("successor")) == []


@pytest.mark.parametrize("name", ["user in a header", "user in the body"])
def test_another_user_of_the_key_gets_nothing(proxy, name):
    assert reached(proxy, name, key="key-of-site", headers={"X-OpenWebUI-User-Id": "other"}) == []


def test_keys_that_get_a_name_after_the_upgrade_get_nothing(rig, tmp_path):
    proxy = upgrade(rig, rig.backend(), tmp_path)
    run(proxy.path, "keys", "revoke", "bob")
    bobs = new_key(proxy, "bob")
    proxy.fronts.pop().terminate()
    proxy.save(keys=[{"name": "ann", "key": "a-new-key"}])
    proxy.add_front()
    wait_until(lambda: "ann" in proxy.get("/v1/usage", key="a-new-key").text, "the key to be known")
    assert reached(proxy, "managed", key=bobs) == []
    assert reached(proxy, "in the file", key="a-new-key") == []


def test_results_that_came_after_a_revocation_are_not_the_next_keys(proxy):
    late, redis = objects_of("revoked", "batches")[0]["output_file_id"], proxy.redis.client
    successors_time = objects_of("successor", "batches")[0]["created_at"]
    redis.hset(ENTRIES, late, json.dumps(json.loads(redis.hget(ENTRIES, late)) | {"created": successors_time}))
    assert proxy.get(f"/v1/files/{late}", **credentials("successor")).status_code == 404
