"""The batches and the stored and background responses of a chaos run. Each goes through whichever front answers."""

import functools
import json
import time
import traceback

import requests

from tests.failures.chaos.clients import NOT_ACCEPTED, Clients
from tests.failures.chaos.cluster import KEYS
from tests.failures.listeners import text_of_response
from tests.failures.stories import Story
from tests.support.batches import CHAT, ENDINGS, chat_line, jsonl, text_in
from tests.support.clients import events

KINDS = ("batch", "background", "stored")
LINES = 10
PATIENCE_SECONDS = 180


class Gone(Exception):
    """The server no longer knows of it."""


class LastingWork(Clients):
    """Whatever was accepted must end whole, unless Redis has lost its record: here it keeps nothing on disk."""

    def __init__(self, cluster, seed):
        works = [("batch", self._batch)] * 2 + [("background", self._background)] * 3 + [("stored", self._stored)]
        super().__init__(cluster, seed, [functools.partial(self._judge, *work) for work in works], seconds_between=0.2)

    def _judge(self, kind, work, random):
        losses = self._cluster.data_losses
        try:
            return f"{kind} {work(random, time.monotonic() + PATIENCE_SECONDS)}"
        except Gone as error:
            if losses % 2 == 1 or losses != self._cluster.data_losses:
                return f"{kind} lost with Redis's data"
            return self._violation(f"{kind} lost", error)
        except AssertionError as error:
            return self._violation(f"{kind} damaged", traceback.format_exception(error)[-2:])

    def _once(self, random, method, path, **options):
        """The answer, or None if the front or Redis is away."""
        url, headers = (
            random.choice(self._cluster.stack.fronts).url + path,
            {"Authorization": f"Bearer {KEYS['member']}"},
        )
        try:
            answer = requests.request(method, url, headers=headers, timeout=60, **options)
        except requests.RequestException:
            return None
        if answer.status_code == 404 or (answer.status_code == 400 and "previous_response_not_found" in answer.text):
            raise Gone(path)
        assert answer.ok or answer.status_code == 503, answer.text
        return answer if answer.ok else None

    def _get(self, random, deadline, path, **options):
        while (answer := self._once(random, "GET", path, **options)) is None:
            assert time.monotonic() < deadline, f"{path} did not answer"
            time.sleep(0.2)
        return answer

    def _batch(self, random, deadline):
        stories = [_story(random, random.randint(1, 48), "-batch") for _ in range(LINES)]
        data = jsonl(chat_line(story.name, story.prompt, max_tokens=story.tokens) for story in stories)
        file = self._once(random, "POST", "/v1/files", files={"file": data}, data={"purpose": "batch"})
        asked = file and {"input_file_id": file.json()["id"], "endpoint": CHAT}
        if not (created := asked and self._once(random, "POST", "/v1/batches", json=asked)):
            return NOT_ACCEPTED
        while (batch := self._get(random, deadline, f"/v1/batches/{created.json()['id']}").json())[
            "status"
        ] not in ENDINGS:
            if not self._done.is_set():  # it ranks below the crowd, which may leave it no slot until the end
                deadline = time.monotonic() + PATIENCE_SECONDS
            assert time.monotonic() < deadline, batch
            time.sleep(0.2)
        results = [
            json.loads(line)
            for file_id in filter(None, (batch["output_file_id"], batch["error_file_id"]))
            for line in self._get(random, deadline, f"/v1/files/{file_id}/content").content.splitlines()
        ]
        assert sorted(result["custom_id"] for result in results) == sorted(story.name for story in stories), batch
        assert batch["status"] == "completed", batch
        texts = {result["custom_id"]: text_in(result) for result in results if result["response"]["status_code"] == 200}
        assert texts.items() <= {story.name: story.text for story in stories}.items()
        return "whole" if len(texts) == LINES else "with an explicit error"

    def _background(self, random, deadline):
        story, read = _story(random, random.randint(20, 120)), []
        asked = {"input": story.prompt, "max_output_tokens": story.tokens, "background": True, "stream": True}
        _read_some(self._once(random, "POST", "/v1/responses", json=asked, stream=True), read, random)
        if not read:
            return NOT_ACCEPTED
        while read[-1]["type"] not in ("response.incomplete", "response.failed"):
            assert time.monotonic() < deadline, read[-1]
            path = f"/v1/responses/{read[0]['response']['id']}?stream=true&starting_after={len(read) - 1}"
            _read_some(self._get(random, deadline, path, stream=True), read, random)
        self._once(random, "DELETE", f"/v1/responses/{read[0]['response']['id']}")
        numbers = [event["sequence_number"] for event in read]
        assert numbers == list(range(len(read))), numbers
        text = "".join(event["delta"] for event in read if event["type"] == "response.output_text.delta")
        if read[-1]["type"] == "response.failed":
            assert story.text.startswith(text), text
            return "with an explicit error"
        assert (text, text_of_response(read[-1]["response"], "reasoning")) == (story.text, story.reasoning), read[-1]
        return "whole"

    def _stored(self, random, deadline):
        """A conversation of two turns. The engine tells the story of its first message each time."""
        story, earlier = _story(random, random.randint(1, 48)), {}
        for _ in range(2):
            asked = {"input": story.prompt, "max_output_tokens": story.tokens, **earlier}
            if not (answer := self._once(random, "POST", "/v1/responses", json=asked)):
                return NOT_ACCEPTED
            response = answer.json()
            assert text_of_response(response) == story.text, response
            if not response["store"]:
                return "not kept"  # Redis was away or full
            assert self._get(random, deadline, f"/v1/responses/{response['id']}").json() == response
            earlier = {"previous_response_id": response["id"]}
        items = self._get(random, deadline, f"/v1/responses/{response['id']}/input_items").json()["data"]
        assert [item["role"] for item in items if "role" in item] == ["user", "assistant", "user"], items
        return "whole"


def _story(random, tokens, mark=""):
    return Story(tokens, f"{random.getrandbits(64):016x}{mark}", random.choice([0, random.randrange(tokens)]))


def _read_some(answer, read, random):
    """Until the stream ends or breaks, or the reader happens to leave."""
    if answer is None:
        return
    try:
        with answer:
            for event in events(answer):
                if event["type"] == "error":
                    return
                read.append(event)
                if random.random() < 0.03:
                    return
    except requests.RequestException:
        pass
