"""Sends chat requests to a deployed target and checks every reply."""

import asyncio
import random
import time
from collections import Counter
from dataclasses import dataclass

from bench.client import Connection
from bench.replies import fault_of
from bench.text import TOKEN_LENGTH, expected_text

BACK_OFF_SECONDS = 0.5


@dataclass(frozen=True)
class Caller:
    name: str
    priority: int = 0
    weight: int = 1
    address: str | None = None  # an anonymous caller has this instead of a key
    agent: int = 0  # these two are for the targets that must be told
    session: str | None = None


ANN, BOB = Caller("ann"), Caller("bob")
WEIGHTY, URGENT = Caller("weighty", weight=3), Caller("urgent", priority=10)
CHAT, CODE = Caller("chat", priority=10), Caller("code", priority=10)
KEY_HOLDERS = (ANN, BOB, WEIGHTY, URGENT, CHAT, CODE)


def anonymous(number):
    return Caller(f"anonymous-{number}", address=f"10.0.{number // 250}.{number % 250 + 1}")


def user_message(text):
    return {"role": "user", "content": text}


def random_message(tokens):
    """It shares no prefix that a router could follow."""
    return user_message(random.randbytes(tokens * TOKEN_LENGTH // 2).hex())


class Load:
    """All the requests of one measurement. Leaving its `async with` block ends whatever still runs."""

    def __init__(self, deployment, faults):
        self.deployment = deployment
        self.faults = faults
        self.whole = 0
        self.stopping = False
        self._clients = []
        self._tasks = []

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for client in self._clients:
            client.hang_up()

    def client(self, caller=ANN, replica=0):
        self._clients.append(Client(self, caller, self.deployment.ports[replica]))
        return self._clients[-1]

    def start(self, work):
        self._tasks.append(asyncio.create_task(work))
        return self._tasks[-1]

    def keep_asking(self, tokens, caller=ANN, replica=0, **options):
        """Start a client that sends one request after another until `finish`. `tokens` is a count or makes one."""
        client = self.client(caller, replica)

        async def repeat():
            while not self.stopping:
                await client.ask_or_back_off(tokens() if callable(tokens) else tokens, **options)

        self.start(repeat())
        return client

    def abandon(self, task, client):
        """Hang up on purpose, which counts as no fault."""
        self._tasks.remove(task)
        task.cancel()
        client.hang_up()

    async def finish(self):
        """Let every request under way end, so that its reply is checked too."""
        self.stopping = True
        await asyncio.gather(*self._tasks)

    async def have_all_begun(self):
        return not any(client.awaits_first_token for client in self._clients)

    def tokens_received(self):
        totals = Counter()
        for client in self._clients:
            totals[client.caller] += client.tokens_received
        return totals


class Client:
    """One connection, kept alive between requests."""

    def __init__(self, load, caller, port):
        self.load, self.caller, self.port = load, caller, port
        self._connection = None
        self._asking = False
        self._earlier_tokens = 0

    @property
    def tokens_received(self):
        return self._earlier_tokens + (self._connection.reply.tokens if self._asking else 0)

    @property
    def awaits_first_token(self):
        return self._asking and self._connection.usable and not self._connection.reply.tokens

    async def ask(self, tokens, stream=True, messages=None, simulated=True, ending="length", **fields):
        """Return the reply if it is whole; otherwise count its fault and return None."""
        load, target = self.load, self.load.deployment.target
        messages = messages or [random_message(2)]
        body = {"model": load.deployment.model, "messages": messages, "max_tokens": tokens, "stream": stream}
        body |= fields | target.fields(self.caller)
        if not (self._connection and self._connection.usable):
            self.hang_up()
            try:
                self._connection = await Connection.open(self.port)
            except ConnectionError:
                load.faults["the connection was refused"] += 1
                return None
        self._asking = True
        reply = await self._connection.exchange("/v1/chat/completions", body, target.headers(self.caller))
        self._asking = False
        self._earlier_tokens += reply.tokens if stream else 0
        if not simulated:
            self.hang_up()  # llama-server closes a connection after a stream without saying so
        if fault := fault_of(reply, stream, expected_text(messages, tokens) if simulated else None, ending):
            load.faults[fault] += 1
            return None
        load.whole += 1
        return reply

    async def ask_or_back_off(self, tokens, **options):
        """For a client that asks in a loop: after a failure it rests, as a real one's retry would."""
        if not (reply := await self.ask(tokens, **options)):
            await asyncio.sleep(BACK_OFF_SECONDS)
        return reply

    def hang_up(self):
        if self._connection:
            self._connection.close()


async def until(condition, seconds, what):
    """Wait until the coroutine function `condition` returns something true."""
    deadline = time.monotonic() + seconds
    while not await condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        await asyncio.sleep(0.02)
