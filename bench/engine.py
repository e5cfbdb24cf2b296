"""A simulated inference engine: fixed slots, a first-come queue, paced tokens and a prefix cache.

`python -m bench.engine SLOTS COUNT` serves COUNT engines on loopback and prints their ports. `POST /control` sets
an engine's `Behaviour` and returns its `Counts`. SIGTERM stops them as it stops vLLM, and SIGUSR1 kills their core.
"""

import asyncio
import json
import signal
import sys
import time
from collections import OrderedDict
from dataclasses import asdict, dataclass, replace
from zlib import crc32

from bench.bulk import completion, embeddings
from bench.framing import STREAM_HEAD, MessageReader, chunk, response
from bench.text import TOKEN_LENGTH, prompt_of, token_at

MODEL = "simulated"
BLOCK_BYTES = 256
MODEL_LIST = {
    "object": "list",
    "data": [{"id": MODEL, "object": "model", "created": 0, "owned_by": "vllm", "max_model_len": 1 << 20}],
}
CORE_DIED = b'{"error":{"message":"The server had an error.","type":"InternalServerError","param":null,"code":500}}'
CORE_MISSED_SECONDS, LINGERING_SECONDS = 1.5, 0.5  # as seen in vLLM 0.35
END_OF_STREAM = chunk(b"data: [DONE]\n\n") + chunk(b"")


@dataclass(frozen=True)
class Behaviour:
    token_seconds: float = 0.0
    crowding_seconds: float = 0.0  # added to a token's time by each request that runs
    prefill_token_seconds: float = 0.0  # for each prompt token that is not in the cache
    cache_blocks: int = 0
    states_cache: bool = False  # its size, in its metrics
    held: bool = False  # replies stop after their first token until this is lifted


@dataclass
class Counts:
    open: int = 0  # running, or waiting inside the engine
    peak_open: int = 0
    started: int = 0
    busy_seconds: float = 0.0  # summed over the slots
    embedding_calls: int = 0
    reread_seconds: float = 0.0  # spent on the prompts of replies that had begun before
    blocks: int = 0
    cached_blocks: int = 0
    last_hang_up: float = 0.0  # on time.monotonic(), which all processes share


class Generation:
    """One chat request. Like vLLM, it continues a final assistant message only when asked to."""

    def __init__(self, engine, transport, request):
        self.engine, self.transport = engine, transport
        messages = request["messages"]
        self.prompt = prompt_of(messages)
        self.first_position, self.seed = 0, crc32(self.prompt)
        if request.get("continue_final_message"):
            self.seed = crc32(prompt_of(messages[:-1]))
            self.first_position = len(messages[-1]["content"]) // TOKEN_LENGTH
        self.tokens = int(request.get("max_tokens") or request.get("max_completion_tokens") or 16)
        self.streamed = request.get("stream", False)
        self.wants_usage = (request.get("stream_options") or {}).get("include_usage", False)
        self.wants_running_usage = (request.get("stream_options") or {}).get("continuous_usage_stats", False)
        self.envelope = b'{"id":"chatcmpl-%08x","object":"chat.completion%s","created":%d,"model":"%s","choices":' % (
            (self.seed, b".chunk" if self.streamed else b"", time.time(), MODEL.encode())
        )
        self.salt = request.get("cache_salt")
        self.made = self.cached = 0
        self.rereads_until = 0.0
        self.over = False

    def start(self):
        self.cached = self.engine.cached_tokens(self.prompt)
        uncached = len(self.prompt) // TOKEN_LENGTH - self.cached
        if seconds := uncached * self.engine.behaviour.prefill_token_seconds:
            if self.seed in self.engine.begun:
                self.engine.counts.reread_seconds += seconds
                self.rereads_until = time.monotonic() + seconds
            self.engine.begun.add(self.seed)
        self.schedule(seconds + self.engine.step_seconds)

    def schedule(self, delay, since=None):
        self.due = (since or time.monotonic()) + delay
        asyncio.get_running_loop().call_at(self.due, self._step)

    def abandon(self):
        if not self.over:
            self.over = True
            self.engine.counts.last_hang_up = time.monotonic()
            self.engine.counts.reread_seconds -= max(0, self.rereads_until - time.monotonic())  # it never got that far
            self.engine.release(self)

    def fail(self):
        self.over = True
        self.engine.release(self)
        if self.streamed and self.made:
            self.transport.write(chunk(b"data: %s\n\n" % CORE_DIED) + END_OF_STREAM)
        else:
            self.transport.write(response(CORE_DIED, b"500 Internal Server Error"))

    def _step(self):
        if self.over or self.transport.is_closing():
            return
        if self.made and self.engine.behaviour.held:
            self.engine.paused.append(self)
            return
        output = self._next_event() if self.streamed else b""
        self.made += 1
        if self.made < self.tokens:
            self.transport.write(output)
            self.schedule(self.engine.step_seconds, since=self.due)
            return
        self.over = True
        self.engine.release(self)
        self.transport.write(output + self._last_events() if self.streamed else self._plain_reply())

    def _event(self, delta, finish_reason=b"null", more=b""):
        choice = b'[{"index":0,"delta":%s,"logprobs":null,"finish_reason":%s}]' % (delta, finish_reason)
        return chunk(b"data: %s%s%s}\n\n" % (self.envelope, choice, more))

    def _next_event(self):
        event = self._event(b'{"content":"%s"}' % token_at(self.seed, self.first_position + self.made))
        return event if self.made else STREAM_HEAD + self._event(b'{"role":"assistant","content":""}') + event

    def _last_events(self, finish_reason=b'"length"'):
        usage = chunk(b"data: %s[],%s}\n\n" % (self.envelope, self._usage())) if self.wants_usage else b""
        return self._event(b"{}", finish_reason) + usage + END_OF_STREAM

    def _plain_reply(self):
        text = b"".join(token_at(self.seed, self.first_position + index) for index in range(self.tokens))
        choice = b'[{"index":0,"message":{"role":"assistant","content":"%s"},"finish_reason":"length"}]' % text
        return response(b"%s%s,%s}" % (self.envelope, choice, self._usage()))

    def _usage(self):
        prompt_tokens = len(self.prompt) // TOKEN_LENGTH
        return (
            b'"usage":{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d,'
            b'"prompt_tokens_details":{"cached_tokens":%d}}'
        ) % (prompt_tokens, self.tokens, prompt_tokens + self.tokens, self.cached)


class Engine:
    generation_class = Generation

    def __init__(self, slots):
        self.slots = slots
        self.behaviour = Behaviour()
        self.counts = Counts()
        self.running = set()
        self.waiting = {}
        self.paused = []
        self.begun = set()  # the seeds of the replies whose prompts took time to read
        self.connections = set()
        self.has_core = True
        self.server = None
        self._cache = OrderedDict()
        self._counted_until = time.monotonic()

    @property
    def step_seconds(self):
        return self.behaviour.token_seconds + self.behaviour.crowding_seconds * len(self.running)

    async def listen(self, port=0):
        loop = asyncio.get_running_loop()
        self.server = await loop.create_server(lambda: Connection(self), "127.0.0.1", port, backlog=4096)
        return self.server.sockets[0].getsockname()[1]

    def lose_core(self):
        """As in vLLM: a silence, then a 500 for every request, inside a stream too, and soon the port closes."""
        self.behaviour = replace(self.behaviour, held=True)
        asyncio.get_running_loop().call_later(CORE_MISSED_SECONDS, self._report_the_loss)

    def terminate(self):
        """On SIGTERM vLLM stops its core and closes its port, and leaves open requests without a word."""
        self.server.close()
        for connection in self.connections:
            if connection.generation and not connection.generation.over:
                connection.generation.over = True
            else:
                connection.transport.close()

    def control(self, reset=False, **changes):
        self._count_busy_time()
        if reset:
            self.behaviour = Behaviour()
            self.counts = Counts(open=self.counts.open, peak_open=self.counts.open)
            self._cache.clear()
            self.begun.clear()
        self.behaviour = replace(self.behaviour, **changes)
        if not self.behaviour.held:
            paused, self.paused = self.paused, []
            for generation in paused:
                generation.schedule(0)
        return asdict(self.counts)

    def metrics(self):
        load = b"vllm:num_requests_running %d\nvllm:num_requests_waiting %d\n" % (len(self.running), len(self.waiting))
        tokens = self.behaviour.cache_blocks * BLOCK_BYTES // TOKEN_LENGTH
        return load + b'vllm:cache_config_info{kv_cache_size_tokens="%d"} 1\n' % tokens * self.behaviour.states_cache

    def admit(self, generation):
        if self.has_core:
            self.waiting[generation] = None
            self._fill_slots()
        else:
            generation.fail()

    def release(self, generation):
        self._count_busy_time()
        self.running.discard(generation)
        self.waiting.pop(generation, None)
        self._fill_slots()

    def cached_tokens(self, prompt):
        """How much of the prompt's start was in the cache. The whole prompt is in it afterwards."""
        if not self.behaviour.cache_blocks:
            return 0
        blocks, digest = [], 0
        for end in range(BLOCK_BYTES, len(prompt) + 1, BLOCK_BYTES):
            digest = hash((digest, prompt[end - BLOCK_BYTES : end]))
            blocks.append(digest)
        hits = next((index for index, block in enumerate(blocks) if block not in self._cache), len(blocks))
        for block in reversed(blocks):  # a prompt's end is evicted before its start
            self._cache[block] = None
            self._cache.move_to_end(block)
        while len(self._cache) > self.behaviour.cache_blocks:
            self._cache.popitem(last=False)
        self.counts.blocks += len(blocks)
        self.counts.cached_blocks += hits
        return hits * BLOCK_BYTES // TOKEN_LENGTH

    def _report_the_loss(self):
        self.has_core = False
        for generation in [*self.waiting, *self.running]:
            generation.fail()
        asyncio.get_running_loop().call_later(LINGERING_SECONDS, self.terminate)

    def _fill_slots(self):
        self._count_busy_time()
        while self.waiting and len(self.running) < self.slots:
            generation = next(iter(self.waiting))
            del self.waiting[generation]
            self.running.add(generation)
            self.counts.started += 1
            generation.start()
        self.counts.open = len(self.running) + len(self.waiting)
        self.counts.peak_open = max(self.counts.peak_open, self.counts.open)

    def _count_busy_time(self):
        now = time.monotonic()
        self.counts.busy_seconds += len(self.running) * (now - self._counted_until)
        self._counted_until = now


class Connection(MessageReader):
    def __init__(self, engine):
        super().__init__()
        self.engine = engine
        self.generation = None
        self.unsent, self.is_full = iter(()), False

    def connection_made(self, transport):
        super().connection_made(transport)
        self.engine.connections.add(self)

    def pause_writing(self):
        self.is_full = True

    def resume_writing(self):
        """A large reply goes a piece in each turn, so that the engine's own streams do not stall."""
        self.is_full = False
        if not self.transport.is_closing() and (piece := next(self.unsent, None)):
            self.transport.write(piece)
            asyncio.get_running_loop().call_soon(lambda: self.is_full or self.resume_writing())

    def on_head(self, first_line, headers):
        self.route, self.pieces = first_line.rpartition(" ")[0], []

    def on_body(self, piece):
        self.pieces.append(piece)

    def on_end(self):
        body, self.pieces = b"".join(self.pieces), []
        match self.route:
            case "POST /v1/chat/completions":
                self.generation = self.engine.generation_class(self.engine, self.transport, json.loads(body))
                self.engine.admit(self.generation)
            case "POST /v1/embeddings":
                self.engine.counts.embedding_calls += 1
                self.unsent = embeddings(body)
                self.resume_writing()
            case "POST /v1/completions":
                self.transport.write(completion(body))
            case "POST /control":
                self._answer(self.engine.control(**json.loads(body)))
            case "GET /v1/models":
                self._answer(MODEL_LIST)
            case "GET /metrics":
                self.transport.write(response(self.engine.metrics()))
            case "GET /health":
                self._answer({}, b"200 OK" if self.engine.has_core else b"503 Service Unavailable")
            case _:
                self._answer({"error": {"message": f"No route {self.route}"}}, b"404 Not Found")

    def connection_lost(self, error):
        self.engine.connections.discard(self)
        if self.generation:
            self.generation.abandon()

    def _answer(self, value, status=b"200 OK"):
        self.transport.write(response(json.dumps(value).encode(), status))


async def serve(engines):
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, lambda: [engine.terminate() for engine in engines])
    loop.add_signal_handler(signal.SIGUSR1, lambda: [engine.lose_core() for engine in engines])
    print(*[await engine.listen() for engine in engines], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # ends with the process that started it


if __name__ == "__main__":
    slots, count = map(int, sys.argv[1:])
    asyncio.run(serve([Engine(slots) for _ in range(count)]))
