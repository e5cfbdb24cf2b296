"""A batch, made and followed with the official `openai` package."""

import asyncio
import json
from collections import Counter
from contextlib import suppress

import openai

from bench.load import ANN, user_message
from bench.targets.base import key_of
from bench.text import expected_text


class Batch:
    """`lengths` has each line's `max_tokens`. The package's calls block, so they run in a thread."""

    def __init__(self, load, lengths, prompt_bytes=0):
        self.lengths, self.prompt_bytes, self.state = lengths, prompt_bytes, None
        self.path = load.deployment.processes.folder / "requests.jsonl"
        url = f"http://127.0.0.1:{load.deployment.ports[0]}/v1"
        self._client = openai.OpenAI(base_url=url, api_key=key_of(ANN), max_retries=0)
        with self.path.open("w") as file:
            for number, tokens in enumerate(lengths):
                body = {"messages": self._messages(number), "max_tokens": tokens}
                print(json.dumps({"custom_id": str(number), "url": "/v1/chat/completions", "body": body}), file=file)

    async def start(self):
        def create():
            with self.path.open("rb") as data:
                file = self._client.files.create(file=data, purpose="batch")
            return self._client.batches.create(
                input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
            )

        self.state = await asyncio.to_thread(create)
        await self.until(lambda state: state.status != "validating")

    async def until(self, condition):
        while not condition(self.state):
            if self.state.status in ("failed", "expired"):
                raise RuntimeError(f"the batch {self.state.status}: {self.state.errors}")
            await asyncio.sleep(0.25)
            with suppress(openai.APIConnectionError, openai.InternalServerError):
                self.state = await asyncio.to_thread(self._client.batches.retrieve, self.state.id)

    async def cancel(self):
        await asyncio.to_thread(self._client.batches.cancel, self.state.id)
        await self.until(lambda state: state.status == "cancelled")

    async def answers(self):
        """Each line's number and text, in the output file."""
        return [
            (int(result["custom_id"]), result["response"]["body"]["choices"][0]["message"]["content"])
            for result in await self._lines_of(self.state.output_file_id)
        ]

    async def count_failed_lines(self):
        errors = await self._lines_of(self.state.error_file_id)
        return sum((result["error"] or {}).get("code") != "batch_cancelled" for result in errors)

    async def count_wrong_lines(self):
        found = Counter(await self.answers())
        wanted = Counter((number, self.right_answer(number)) for number in range(len(self.lengths)))
        return (found - wanted).total() + (wanted - found).total()

    def right_answer(self, number):
        return expected_text(self._messages(number), self.lengths[number])

    def _messages(self, number):
        return [user_message(f"Question {number}".ljust(self.prompt_bytes, "."))]

    async def _lines_of(self, file_id):
        if not file_id:
            return []
        response = await asyncio.to_thread(self._client.files.content, file_id)
        return [json.loads(line) for line in response.content.splitlines()]
