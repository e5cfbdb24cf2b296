"""What a proxy costs when nothing has to wait."""

import asyncio
import random
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

from bench.deployment import Cluster
from bench.load import random_message, until
from bench.workloads.base import EVERYONE, OURS, PROXIES, RELEASE, Bound, Check, Workload, percentile_99, ratio

ROOMY = Cluster(engines=1, slots=256)
LATENCY, REQUEST_CPU, TOKEN_CPU = "Median latency, ms", "CPU per request, µs", "CPU per token, µs"
REPLY_CPU, MEMORY = "CPU per reply, ms", "Memory afterwards, MB"
STREAM_CLOSE, PLAIN_CLOSE = "Stream: slowest close, ms", "Plain request: slowest close, ms"
CLOSE_PATIENCE_SECONDS = 0.5
AGENTS_CALLS = 78  # which makes 300 KB with the tools


async def latency(load):
    client, times = load.client(), []
    deadline = time.monotonic() + 1.5
    while time.monotonic() < deadline and len(times) < 1000:
        if reply := await client.ask(1, stream=False):
            times.append((reply.ended_at - reply.sent_at) * 1000)
    return {LATENCY: median(times), "99th percentile, ms": percentile_99(times)}


def latency_checks(results):
    def added(target):
        return results.median(LATENCY, target) - results.median(LATENCY, "direct")

    yield Check("Latency that llm-server adds, ms", lambda: added(OURS))
    yield Check(
        "Latency above the last release's, ms",
        lambda: results.median(LATENCY) - results.median(LATENCY, RELEASE),
        Bound(most=0.5),
    )
    yield Check("Times less added than LiteLLM", lambda: ratio(added("litellm"), added(OURS)), Bound(6), Bound(10))


async def requests(load):
    processes = load.deployment.processes
    before, started = processes.cpu_seconds(), time.monotonic()
    for _ in range(32):
        load.keep_asking(1, stream=False)
    await asyncio.sleep(2)
    await load.finish()
    seconds = time.monotonic() - started
    await processes.settle()
    cpu = processes.cpu_seconds().since(before)
    figures = {REQUEST_CPU: cpu.total / load.whole * 1e6, "Requests per second": load.whole / seconds}
    return figures | ({"Redis's part per request, µs": cpu.redis / load.whole * 1e6} if cpu.redis else {})


def request_checks(results):
    yield Check(
        "Times the CPU of the last release", lambda: 1 / results.times_less(REQUEST_CPU, RELEASE), Bound(most=1)
    )
    yield Check("Times less CPU than LiteLLM", lambda: results.times_less(REQUEST_CPU, "litellm"), Bound(9), Bound(15))
    yield Check("Times the CPU of SMG", lambda: 1 / results.times_less(REQUEST_CPU, "smg"))
    yield Check("Times the CPU of HAProxy", lambda: 1 / results.times_less(REQUEST_CPU, "haproxy"))


async def cost_of_streams(load, streams, length, prompt, start_seconds):
    """The CPU time and the seconds that streams of 50 tokens a second take, and their whole replies.

    `prompt()` makes one request's fields.
    """
    processes, prompts = load.deployment.processes, [prompt() for _ in range(streams)]
    await load.deployment.engines.control(token_seconds=0.02)

    async def stream(index):
        await asyncio.sleep(index / streams * start_seconds)
        return await load.client().ask(length, **prompts[index])

    before, started = processes.cpu_seconds(), time.monotonic()
    replies = await asyncio.gather(*map(stream, range(streams)))
    seconds = time.monotonic() - started
    await processes.settle()
    return processes.cpu_seconds().since(before), seconds, list(filter(None, replies))


def chat_of(tokens):
    return lambda: {"messages": [random_message(tokens)]}


def agents_history():
    """A coding agent's request: its tools, and calls of them whose results are source code. No two begin alike."""
    code, messages = Path(asyncio.base_events.__file__).read_text(), [random_message(200)]
    parameters = {"type": "object", "properties": {"path": {"type": "string", "description": code[:400]}}}
    functions = [{"name": f"tool_{n}", "description": code[:1500], "parameters": parameters} for n in range(20)]
    for number in range(AGENTS_CALLS):
        start, function = random.randrange(len(code) - 3000), {"name": "tool_0", "arguments": '{"path": "events.py"}'}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": "I will read that file.", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": "1→" + code[start : start + 3000]})
    return {"messages": messages, "tools": [{"type": "function", "function": each} for each in functions]}


async def agents_turn(load):
    cpu, _, replies = await cost_of_streams(load, streams=48, length=400, prompt=agents_history, start_seconds=2)
    return {
        REPLY_CPU: cpu.total / load.whole * 1000,
        "First token, median, ms": median(reply.first_token_ms for reply in replies),
    }


def agents_turn_checks(results):
    yield Check("Times the CPU of SMG", lambda: 1 / results.times_less(REPLY_CPU, "smg"), Bound(most=3), Bound(most=2))


async def typical(load):
    cpu, seconds, replies = await cost_of_streams(load, streams=64, length=300, prompt=chat_of(1000), start_seconds=1)
    figures = {
        REPLY_CPU: cpu.total / load.whole * 1000,
        "Tokens per second": load.whole * 300 / seconds,
        "First token, median, ms": median(reply.first_token_ms for reply in replies),
        "A reply's longest silence, median, ms": median(reply.longest_silence for reply in replies) * 1000,
        "The longest silence of all, ms": max(reply.longest_silence for reply in replies) * 1000,
        MEMORY: load.deployment.processes.megabytes().total,
    }
    return figures | ({"Redis's part per reply, ms": cpu.redis / load.whole * 1000} if cpu.redis else {})


def typical_checks(results):
    yield Check("Times less CPU than LiteLLM", lambda: results.times_less(REPLY_CPU, "litellm"), Bound(10))
    yield Check(
        "Times the CPU of SMG", lambda: 1 / results.times_less(REPLY_CPU, "smg"), Bound(most=1.6), Bound(most=1.2)
    )
    yield Check("Times less memory than LiteLLM", lambda: results.times_less(MEMORY, "litellm"), Bound(2.2), Bound(4))


def own_parts_checks(results):
    def transports_gain():
        return ratio(results.median(REPLY_CPU, "no-transport"), results.median(REPLY_CPU, "no-ticks"))

    yield Check("Times less CPU through the transport", transports_gain, Bound(1.1))
    yield Check("Times less CPU through the ticks", lambda: results.times_less(REPLY_CPU, "no-ticks"), Bound(1.1))


async def tokens(load):
    cpu, seconds, _ = await cost_of_streams(load, streams=200, length=100, prompt=chat_of(2), start_seconds=0.2)
    received, memory = load.whole * 100, load.deployment.processes.megabytes()
    figures = {TOKEN_CPU: cpu.total / received * 1e6, "Tokens per second": received / seconds, MEMORY: memory.total}
    redis = {"Redis's part per token, µs": cpu.redis / received * 1e6, "Redis's part of the memory, MB": memory.redis}
    return figures | (redis if cpu.redis else {})


def token_checks(results):
    yield Check("Times less CPU than LiteLLM", lambda: results.times_less(TOKEN_CPU, "litellm"), Bound(10))
    yield Check("Times the CPU of SMG", lambda: 1 / results.times_less(TOKEN_CPU, "smg"), aim=Bound(most=2))
    yield Check("Times the CPU of HAProxy", lambda: 1 / results.times_less(TOKEN_CPU, "haproxy"))
    yield Check("Times less memory than LiteLLM", lambda: results.times_less(MEMORY, "litellm"), Bound(2), Bound(4))


async def hang_up(load):
    engines = load.deployment.engines

    async def running():
        return await engines.total("open")

    async def closed():
        return not await running()

    async def milliseconds_to_close(stream):
        # The engine is silent meanwhile, so the proxy cannot learn of the hang-up from a failed write.
        await engines.control(held=True)
        client = load.client()
        asking = load.start(client.ask(10, stream=stream))
        await until(running, 10, "the request to reach the engine")
        await asyncio.sleep(0.05)
        left_at = time.monotonic()
        load.abandon(asking, client)
        with suppress(TimeoutError):
            await until(closed, CLOSE_PATIENCE_SECONDS, "the close")
        closed_at = await engines.total("last_hang_up")
        await engines.control(held=False)
        await until(closed, 10, "the engine to finish")
        return (closed_at - left_at) * 1000 if closed_at > left_at else float("inf")

    return {
        figure: max([await milliseconds_to_close(stream) for _ in range(3)])
        for figure, stream in ((STREAM_CLOSE, True), (PLAIN_CLOSE, False))
    }


def hang_up_checks(results):
    yield Check(
        "Slowest of all, ms", lambda: max(results.values(STREAM_CLOSE) + results.values(PLAIN_CLOSE)), Bound(most=100)
    )


WORKLOADS = (
    Workload(
        "typical",
        "A typical reply",
        "64 streams start within a second. Each has 1,000 tokens of prompt and 300 of reply, at 50 tokens a second. "
        "The engine leaves 20 ms between tokens, and any longer silence is the proxy's or the machine's.",
        ROOMY,
        typical,
        typical_checks,
        PROXIES,
        charted=REPLY_CPU,
    ),
    Workload(
        "own-parts",
        "What the engine transport and the shared ticks gain",
        "The typical reply again. Without its own transport, llm-server has no ticks either.",
        ROOMY,
        typical,
        own_parts_checks,
        ("no-transport", "no-ticks", OURS),
    ),
    Workload(
        "agents-turn",
        "An agent's turn",
        "48 streams start within two seconds. Each has 300 KB of tools, calls and source code as its prompt, and 400 "
        "tokens of reply, at 50 tokens a second.",
        ROOMY,
        agents_turn,
        agents_turn_checks,
        PROXIES,
    ),
    Workload(
        "latency",
        "Latency",
        "One client asks for one-token plain replies, one after another, from an engine that answers at once.",
        ROOMY,
        latency,
        latency_checks,
        EVERYONE,
    ),
    Workload(
        "requests",
        "CPU per request",
        "32 clients ask for one-token plain replies for 2 s.",
        ROOMY,
        requests,
        request_checks,
        PROXIES,
    ),
    Workload(
        "tokens",
        "CPU per token, and memory",
        "200 streams of 100 tokens, each at 50 tokens a second. The cost of starting each stream is included.",
        ROOMY,
        tokens,
        token_checks,
        PROXIES,
        repeats=1,
    ),
    Workload(
        "hang-up",
        "Hang-up",
        "The time from a client closing its connection to the engine seeing its own closed, while the engine is "
        f"silent; three tries of each kind. ∞ means still open after {CLOSE_PATIENCE_SECONDS} s.",
        ROOMY,
        hang_up,
        hang_up_checks,
        PROXIES,
    ),
)
