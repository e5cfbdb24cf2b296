"""Coding agents that replay recorded sessions. The records hold lengths and times, and how much each prompt kept."""

import csv
import itertools
import random
from typing import NamedTuple

from llm_server.simulator.batcher import BLOCK_TOKENS

COLUMNS = ("session", "input", "shared", "output", "gap", "calls_tool")
OPENING_TOKENS = 12_288  # the tools and the system prompt, which all sessions have in common
LONGEST_PROMPT = 122_000  # which leaves room for any reply in a context of 131,072
LONGEST_GAP = 120  # after a longer one the person has left, and is not among those at work
ARRIVAL_SECONDS = 120  # within which all the agents begin


class Turn(NamedTuple):
    gap: float  # since the last reply ended
    session: str
    blocks: list[int]  # equal ones stand for equal text, with all that comes before it
    reply_tokens: int
    calls_tool: bool


def read_sessions(path):
    """Each session's rows. Raises ValueError."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        try:
            rows = [{name: float(row[name]) for name in COLUMNS} for row in csv.DictReader(file)]
            if len(rows) < 2:
                raise ValueError("it has too few rows")
            return [list(each) for _, each in itertools.groupby(rows, lambda row: row["session"])]
        except (KeyError, TypeError, ValueError, csv.Error) as error:
            columns = ", ".join(COLUMNS)
            raise ValueError(f"{path} must be a .csv with numbers in the columns {columns} ({error!r}).") from None


def turns_of(agent, sessions, seed):
    """One agent's endless turns. It is met at a random moment of its work, and then goes from session to session."""
    chance, new_blocks = random.Random(f"{seed} {agent}"), itertools.count((agent + 1) * 10**9)
    (rows,) = chance.choices(sessions, map(len, sessions))
    rows, delay = rows[chance.randrange(len(rows)) :], chance.uniform(0, ARRIVAL_SECONDS)
    opening = list(range(OPENING_TOKENS // BLOCK_TOKENS))
    for number in itertools.count():
        blocks, last_tokens = opening, 0
        for row in itertools.takewhile(lambda row: row["input"] <= LONGEST_PROMPT, rows):
            if row["shared"] < last_tokens - BLOCK_TOKENS / 2:  # the agent has edited its history
                blocks = blocks[: max(len(opening), int(row["shared"]) // BLOCK_TOKENS)]
            added = max(1, int(row["input"]) // BLOCK_TOKENS - len(blocks))
            blocks, last_tokens = [*blocks, *itertools.islice(new_blocks, added)], row["input"]
            gap, delay = delay + min(row["gap"], LONGEST_GAP), 0
            yield Turn(gap, f"{seed}-{agent}-{number}", blocks, max(1, int(row["output"])), bool(row["calls_tool"]))
        rows = chance.choice(sessions)
