"""The batches and background responses of a chaos run. Each goes through whichever front answers."""

import collections
import json
import threading
import time
from random import Random

import requests

from tests.failures.chaos.cluster import KEY
from tests.failures.stories import Story
from tests.support.batches import CHAT, ENDINGS, chat_line, jsonl, text_in
from tests.support.clients import events

KINDS = ("batch", "background")
LINES = 10
PATIENCE_SECONDS = 180


class Gone(Exception):
    """The server no longer knows of it."""


class LastingWork:
    """Whatever was accepted must end whole, unless Redis has lost its record: here it keeps nothing on disk."""

    def __init__(self, cluster, seed):
        self.counts = collections.Counter()
        self._cluster = cluster
        self._lock, self._done = threading.Lock(), threading.Event()
        work = [("batch", self._batch)] * 2 + [("background", self._background)] * 3
        self._threads = [
            threading.Thread(target=self._repeat, args=(*each, Random(f"{seed}/lasting/{number}")), daemon=True)
            for number, each in enumerate(work)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()

    def _repeat(self, kind, work, random):
        while not self._done.wait(0.2):
            losses = self._cluster.data_losses
            try:
                verdict = work(random, time.monotonic() + PATIENCE_SECONDS)
            except Exception as error:
                may_be_lost = losses % 2 == 1 or losses != self._cluster.data_losses
                verdict = "lost with Redis's data" if isinstance(error, Gone) and may_be_lost else "damaged"
                if verdict == "damaged":
                    self._cluster.violations.append(f"a {kind} did not end whole: {error!r}"[:2000])
            with self._lock:
                self.counts[f"{kind} {verdict}"] += 1

    def _once(self, random, method, path, **options):
        """The answer, or None if the front or Redis is away."""
        url, headers = random.choice(self._cluster.stack.fronts).url + path, {"Authorization": f"Bearer {KEY}"}
        try:
            answer = requests.request(method, url, headers=headers, timeout=60, **options)
        except requests.RequestException:
            return None
        if answer.status_code == 404:
            raise Gone(path)
        assert answer.ok or answer.status_code == 503, answer.text
        return answer if answer.ok else None

    def _get(self, random, deadline, path, **options):
        while (answer := self._once(random, "GET", path, **options)) is None:
            assert time.monotonic() < deadline, f"{path} did not answer"
            time.sleep(0.2)
        return answer

    def _batch(self, random, deadline):
        stories = [Story(random.randint(1, 24)) for _ in range(LINES)]
        data = jsonl(chat_line(story.name, story.prompt, max_tokens=story.tokens) for story in stories)
        file = self._once(random, "POST", "/v1/files", files={"file": data}, data={"purpose": "batch"})
        asked = file and {"input_file_id": file.json()["id"], "endpoint": CHAT}
        if not (created := asked and self._once(random, "POST", "/v1/batches", json=asked)):
            return "not accepted"
        while (batch := self._get(random, deadline, f"/v1/batches/{created.json()['id']}").json())[
            "status"
        ] not in ENDINGS:
            assert time.monotonic() < deadline, batch
            time.sleep(0.2)
        results = [
            json.loads(line)
            for file_id in filter(None, (batch["output_file_id"], batch["error_file_id"]))
            for line in self._get(random, deadline, f"/v1/files/{file_id}/content").content.splitlines()
        ]
        assert sorted(result["custom_id"] for result in results) == sorted(story.name for story in stories), batch
        texts = {result["custom_id"]: text_in(result) for result in results if result["response"]["status_code"] == 200}
        assert texts.items() <= {story.name: story.text for story in stories}.items()
        return "whole" if len(texts) == LINES else "with an explicit error"

    def _background(self, random, deadline):
        story, read = Story(random.randint(20, 120)), []
        asked = {"input": story.prompt, "max_output_tokens": story.tokens, "background": True, "stream": True}
        _read_some(self._once(random, "POST", "/v1/responses", json=asked, stream=True), read, random)
        if not read:
            return "not accepted"
        while read[-1]["type"] not in ("response.incomplete", "response.failed"):
            assert time.monotonic() < deadline, read[-1]
            path = f"/v1/responses/{read[0]['response']['id']}?stream=true&starting_after={len(read) - 1}"
            _read_some(self._get(random, deadline, path, stream=True), read, random)
        self._once(random, "DELETE", f"/v1/responses/{read[0]['response']['id']}")
        assert [event["sequence_number"] for event in read] == list(range(len(read)))
        text = "".join(event["delta"] for event in read if event["type"] == "response.output_text.delta")
        if read[-1]["type"] == "response.failed":
            assert story.text.startswith(text), text
            return "with an explicit error"
        assert text == story.text, text
        return "whole"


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
