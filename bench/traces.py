"""Reads and replays public traces. They hold times and lengths, and Mooncake's also which prompts start alike."""

import asyncio
import csv
import json
import random
import time
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from bench.load import user_message
from bench.text import TOKEN_LENGTH

BLOCK_TOKENS = 512


@dataclass(frozen=True)
class Arrival:
    seconds: float
    prompt_tokens: int
    generated_tokens: int
    blocks: list[int | str]  # equal ids stand for equal text

    def messages(self, salt):
        """Text of the right length. With another salt, no target has seen any of it."""
        size = BLOCK_TOKENS * TOKEN_LENGTH
        text = "".join(random.Random(f"{salt} {block}").randbytes(size // 2).hex() for block in self.blocks)
        return [user_message(text[: self.prompt_tokens * TOKEN_LENGTH])]


def read_trace(path, first=0, count=None):
    """Requests of Mooncake's JSON lines or of Azure's CSV. Raises ValueError."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        try:
            if path.suffix.lower() == ".csv":
                arrivals = [_from_azure(*row) for row in enumerate(csv.DictReader(file))]
            else:
                arrivals = [_from_mooncake(json.loads(line)) for line in file if line.strip()]
        except (KeyError, TypeError, ValueError, csv.Error) as error:
            raise ValueError(f"{path} is neither Mooncake's JSON lines nor Azure's .csv ({error!r}).") from None
    if first >= len(arrivals):
        raise ValueError(f"{path} has no request number {first}.")
    return arrivals[first:][:count]


def common_stretch(traces, start, seconds):
    """The same seconds of each trace, counted from when all have begun, with its times starting at 0."""
    origin = max(arrivals[0].seconds for arrivals in traces) + start
    stretches = [timed_from(origin, [a for a in arrivals if 0 <= a.seconds - origin < seconds]) for arrivals in traces]
    if not all(stretches):
        raise ValueError(f"Each trace needs requests from {start} to {start + seconds} s after both have begun.")
    return stretches


def timed_from(origin, arrivals):
    return [replace(arrival, seconds=arrival.seconds - origin) for arrival in arrivals]


async def replay(load, arrivals, caller_of, speed=1):
    """Send each request at its time, from `caller_of(its number)`. Returns each one's reply, or None if it failed."""
    salt, started = random.random(), time.monotonic()

    async def send(number, arrival):
        await asyncio.sleep(started + arrival.seconds / speed - time.monotonic())
        client = load.client(caller_of(number))
        reply = await client.ask(max(1, arrival.generated_tokens // speed), messages=arrival.messages(salt))
        client.hang_up()
        return reply

    return await asyncio.gather(*(send(*numbered) for numbered in enumerate(arrivals)))


def _from_mooncake(entry):
    return Arrival(entry["timestamp"] / 1000, entry["input_length"], entry["output_length"], entry["hash_ids"])


def _from_azure(number, row):
    tokens, moment = int(row["ContextTokens"]), datetime.fromisoformat(row["TIMESTAMP"]).replace(tzinfo=UTC)
    blocks = [f"{number} {block}" for block in range(tokens // BLOCK_TOKENS + 1)]
    return Arrival(moment.timestamp(), tokens, int(row["GeneratedTokens"]), blocks)
