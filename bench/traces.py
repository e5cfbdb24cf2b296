"""Reads public traces of real traffic. They hold times and lengths, and Mooncake's also which prompts start alike."""

import csv
import json
import random
from dataclasses import dataclass
from datetime import datetime
from itertools import islice

from bench.text import TOKEN_LENGTH

BLOCK_TOKENS = 512


@dataclass(frozen=True)
class Arrival:
    seconds: float
    prompt_tokens: int
    generated_tokens: int
    blocks: list[int | str]  # equal ids stand for equal text

    def prompt(self, salt):
        """Text of the right length. With another salt, no target has seen any of it."""
        size = BLOCK_TOKENS * TOKEN_LENGTH
        text = "".join(random.Random(f"{salt} {block}").randbytes(size // 2).hex() for block in self.blocks)
        return text[: self.prompt_tokens * TOKEN_LENGTH]


def read_trace(path, first, count):
    """A stretch of Mooncake's JSON lines or of Azure's CSV. Raises ValueError."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        try:
            if path.suffix == ".csv":
                arrivals = [_from_azure(*row) for row in islice(enumerate(csv.DictReader(file)), first, first + count)]
            else:
                arrivals = [_from_mooncake(json.loads(line)) for line in islice(file, first, first + count)]
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is neither Mooncake's JSON lines nor Azure's .csv ({error!r}).") from None
    if not arrivals:
        raise ValueError(f"{path} has no request number {first}.")
    return arrivals


def _from_mooncake(entry):
    return Arrival(entry["timestamp"] / 1000, entry["input_length"], entry["output_length"], entry["hash_ids"])


def _from_azure(number, row):
    tokens = int(row["ContextTokens"])
    blocks = [f"{number} {block}" for block in range(tokens // BLOCK_TOKENS + 1)]
    return Arrival(datetime.fromisoformat(row["TIMESTAMP"]).timestamp(), tokens, int(row["GeneratedTokens"]), blocks)
