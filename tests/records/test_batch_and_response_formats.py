"""Files, batches and responses that were stored in format 1 open whole, and unfinished ones go on.

The fixture is what a killed front left behind, with its times of expiry moved to the year 2100.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.batches import ended, lines_of, text_in
from tests.support.processes import RedisServer
from tests.support.scripted import counting

FIXTURE = Path(__file__).with_name("fixtures") / "batches-and-responses-v1"
COMMANDS = [json.loads(line) for line in (FIXTURE / "redis.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def restored(module_rig, tmp_path_factory):
    backend, redis = module_rig.backend(), RedisServer(folder := tmp_path_factory.mktemp("restored"))
    for command in COMMANDS:
        redis.client.execute_command(*command)
    batches = {"folder": str(shutil.copytree(FIXTURE / "folder", folder / "batches"))}
    stack = module_rig.stack(backend, redis=redis, keys=[{"name": "ann", "key": "key-of-ann"}], batches=batches)
    return stack.openai("key-of-ann"), backend


def response_with(text):
    return next(command[2][2:] for command in COMMANDS if str(command[2]).startswith("b:") and text in command[3])


def test_a_finished_batch_has_its_results_and_an_unfinished_one_runs_what_it_lacks(restored):
    client, backend = restored
    unfinished, finished = client.batches.list().data
    assert [text_in(result) for result in lines_of(client, finished.output_file_id)] == [counting(2)]
    results = lines_of(client, ended(client, unfinished).output_file_id)
    assert [result["custom_id"] for result in results] == ["a", "b", "c"]
    assert {call.text for call in backend.calls}.isdisjoint("ab")


def test_a_conversation_goes_on(restored):
    client, backend = restored
    client.responses.create(input="Thanks.", previous_response_id=response_with('"second"'))
    (call,) = (call for call in backend.calls if call.text == "Name a river.")
    texts = [message["content"] for message in call.body["messages"]]
    assert texts == ["Name a river.", counting(2), "How long is it?", counting(2), "Thanks."]


def test_a_background_stream_goes_on(restored):
    events = list(restored[0].responses.retrieve(response_with('"background":true'), stream=True))
    assert "".join(getattr(event, "delta", "") for event in events) == counting(6)
    assert [event.sequence_number for event in events] == list(range(len(events)))
