"""Coding agents that replay recorded sessions, on engines whose caches they may outgrow."""

import asyncio
import functools
import random
import time
from collections import Counter
from dataclasses import replace
from statistics import mean, median

from bench.batch import Batch
from bench.deployment import Batching, Cluster
from bench.load import ANN, anonymous, random_message
from bench.sessions import OPENING_TOKENS, read_sessions, turns_of
from bench.text import TOKEN_LENGTH
from bench.workloads.base import OURS, Bound, Check, Workload, ratio
from llm_server.simulator.batcher import BLOCK_TOKENS

SPEED, WARM_UP, MEASURED, CHAT_EVERY = 10, 300, 1500, 10  # all but the first in simulated seconds
TWO_H100S = Cluster(engines=2, slots=256, batching=Batching(SPEED, cache_tokens=870_000))
OFFLOADING = replace(TWO_H100S, batching=replace(TWO_H100S.batching, offloaded_tokens=4_000_000))
STICKY = "haproxy-session"
PEERS = (STICKY, "smg", "thunderagent", OURS)
TURNS, CACHED, FIRST_TOKEN = "Agents' turns a minute", "Prompt found in the cache, %", "A turn's median first token, s"
CHAT, LONGEST, FEWEST = "A chat's median first token, s", "The longest wait, s", "The fewest turns of any agent"
OTHERS, LINES = "Turns of a person with one agent", "The batch's lines a minute"
LINE_PROMPT, LINE_REPLY = 1000, 200


@functools.lru_cache(maxsize=40_000)
def text_of(block):
    return random.Random(block).randbytes(BLOCK_TOKENS * TOKEN_LENGTH // 2).hex()


def messages_of(blocks, starts):
    """The opening, and then a reply and a result for each turn, which begins at one of the blocks in `starts`."""
    opening = OPENING_TOKENS // BLOCK_TOKENS
    cuts = [index for index in range(opening, len(blocks)) if index == opening or blocks[index] in starts]
    messages = [{"role": "system", "content": "".join(map(text_of, blocks[:opening]))}]
    for start, end in zip(cuts, [*cuts[1:], len(blocks)], strict=True):
        text = "".join(map(text_of, blocks[start:end]))
        messages += [{"role": "assistant", "content": text[:200]}] * (start > opening)
        messages.append({"role": "user", "content": text[200:] if start > opening else text})
    return messages


class Day:
    """One measurement. Its times are simulated seconds."""

    def __init__(self, load):
        self.load, self.began = load, time.monotonic()
        self.turns, self.first_tokens, self.chats = Counter(), [], []
        self.longest = 0.0
        self.sent = {}  # by client that is asking

    def simulated(self, moment):
        return (moment - self.began) * SPEED

    async def ask(self, client, tokens, messages):
        """Returns its time to a first token, if it has ended whole while the day is measured."""
        self.sent[client] = time.monotonic()
        reply = await client.ask_or_back_off(tokens, messages=messages, ending="tool_calls" if tokens % 2 else "length")
        del self.sent[client]
        if reply and self.simulated(reply.ended_at) > WARM_UP:
            self.longest = max(self.longest, waited := reply.first_token_ms / 1000 * SPEED)
            return waited
        return None

    async def agent(self, number, person, turns):
        client, target, starts, before = self.load.client(person), self.load.deployment.target, set(), set()
        for turn in turns:
            if client.caller.session not in (None, turn.session):
                await target.end_session(client.port, client.caller.session)
            client.caller = replace(person, agent=number, session=turn.session)
            starts.add(next(block for block in turn.blocks if block not in before))
            before = set(turn.blocks)
            await asyncio.sleep(turn.gap / SPEED)
            tokens = turn.reply_tokens + (turn.reply_tokens % 2 != turn.calls_tool)
            if (waited := await self.ask(client, tokens, messages_of(turn.blocks, starts))) is not None:
                self.turns[number] += 1
                self.first_tokens.append(waited)

    async def chat(self, number):
        await asyncio.sleep(number * CHAT_EVERY / SPEED)
        client = self.load.client(replace(anonymous(1000 + number), agent=number, session=f"chat-{number}"))
        if (waited := await self.ask(client, 200, [random_message(500)])) is not None:
            self.chats.append(waited)
        await self.load.deployment.target.end_session(client.port, client.caller.session)

    def longest_wait(self):
        """Those who still wait count too."""
        waiting = (sent for client, sent in self.sent.items() if client.awaits_first_token)
        return max(self.longest, (time.monotonic() - min(waiting, default=time.monotonic())) * SPEED)


async def work(load, sessions, seeds, agents, hogged=0):
    """The first `hogged` agents are one person's."""
    day, engines = Day(load), load.deployment.engines
    seeds[load.deployment.target] += 1
    for number in range(agents):
        turns = turns_of(number, sessions, seeds[load.deployment.target])
        load.start(day.agent(number, anonymous(max(number, hogged - 1)), turns))
    for number in range((WARM_UP + MEASURED) // CHAT_EVERY):
        load.start(day.chat(number))
    await asyncio.sleep(WARM_UP / SPEED)
    asked, found = await engines.total("blocks"), await engines.total("cached_blocks")
    await asyncio.sleep(MEASURED / SPEED)
    figures = {
        TURNS: day.turns.total() * 60 / MEASURED,
        CACHED: 100 * (await engines.total("cached_blocks") - found) / (await engines.total("blocks") - asked),
        FIRST_TOKEN: median(day.first_tokens),
        CHAT: median(day.chats),
        LONGEST: day.longest_wait(),
        FEWEST: min(day.turns[number] for number in range(agents)),
    }
    return figures | ({OTHERS: mean(day.turns[number] for number in range(hogged, agents))} if hogged else {})


async def work_beside_a_batch(load, **options):
    """Only llm-server has batches. For the others, a script keeps the same lines open, 16 at a time."""
    batch, lines = None, Counter()

    async def script(client):
        while True:
            lines["done"] += bool(await client.ask_or_back_off(LINE_REPLY, messages=[random_message(LINE_PROMPT)]))

    if load.deployment.target.name == OURS:
        batch = Batch(load, [LINE_REPLY] * 20_000, prompt_bytes=LINE_PROMPT * TOKEN_LENGTH)
        await batch.start()
    for number in range(0 if batch else 16):
        load.start(script(load.client(replace(ANN, agent=number))))
    figures = await work(load, **options)
    if batch:
        await batch.cancel()
    done = batch.state.request_counts.completed if batch else lines["done"]
    del figures[CACHED]  # the engines' counters include the batch
    return figures | {LINES: done * 60 / (WARM_UP + MEASURED)}


def prepare(options):
    """The scheduler's constants were chosen on the sessions with even numbers."""
    return {"sessions": read_sessions(options["sessions"])[1::2], "seeds": Counter()}


def times(results, figure, peer, must, aim=None):
    def value():
        return ratio(results.median(figure), results.median(figure, peer))

    return Check(f"{figure}, times {peer}'s", value, must, aim)


def outgrown_checks(results):
    yield times(results, TURNS, "smg", Bound(2), Bound(2.5))
    yield times(results, TURNS, "thunderagent", Bound(1))
    yield results.typically(CACHED, Bound(80), Bound(90))
    yield times(results, FIRST_TOKEN, "thunderagent", Bound(most=1))
    yield Check(f"{CHAT}, times less than smg's", lambda: results.times_less(CHAT, "smg"), Bound(50), Bound(150))
    yield results.at_worst(LONGEST, Bound(most=300))
    yield results.at_worst(FEWEST, Bound(4))


def agents_workload(name, title, description, checks, peers, cluster=TWO_H100S, measure=work, charted=None, **load):
    measure = functools.partial(measure, **load)
    options = {"at_once": True, "redeploys": True, "needs": "sessions", "prepare": prepare, "charted": charted}
    return Workload(name, title, description, cluster, measure, checks, peers, on_request=PEERS, **options)


WORKLOADS = (
    agents_workload(
        "agents",
        "Agents that outgrow the caches",
        f"48 coding agents, and a short chat every {CHAT_EVERY} s, share two engines with 870,000 tokens of cache "
        f"each, for {MEASURED // 60} minutes. It runs {SPEED} times faster than life, and the times are scaled back.",
        outgrown_checks,
        PEERS,
        charted=TURNS,
        agents=48,
    ),
    agents_workload(
        "agents-hog",
        "One person with most of the agents",
        "The same, but 36 of the 48 agents are one person's.",
        lambda results: [times(results, OTHERS, STICKY, Bound(2.5)), times(results, TURNS, STICKY, Bound(1.8))],
        (STICKY, OURS),
        agents=48,
        hogged=36,
    ),
    agents_workload(
        "agents-day",
        "Agents, chats and a batch",
        f"24 agents and the chats, beside a batch whose lines have {LINE_PROMPT:,} tokens in and {LINE_REPLY} out.",
        lambda results: [times(results, TURNS, "smg", Bound(1)), results.at_worst(LONGEST, Bound(most=300))],
        (STICKY, "smg", OURS),
        measure=work_beside_a_batch,
        agents=24,
    ),
    agents_workload(
        "agents-fitting",
        "Agents that fit",
        "The same engines with 20 agents, whose sessions fit in the caches.",
        lambda results: [times(results, TURNS, STICKY, Bound(0.95))],
        (STICKY, OURS),
        agents=20,
    ),
    agents_workload(
        "agents-offload",
        "Agents on engines that offload",
        "48 agents on the same engines, which now also keep 4 million tokens each in their machines' memory.",
        lambda results: [times(results, TURNS, STICKY, Bound(0.95))],
        (STICKY, OURS),
        OFFLOADING,
        agents=48,
    ),
)
