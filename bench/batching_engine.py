"""Simulated engines that batch as vLLM does, with the simulator's model of its steps and its cache.

`python -m bench.batching_engine COUNT SPEED CACHE_TOKENS OFFLOADED_TOKENS` serves them, SPEED times faster than life. A
reply of an odd length ends in a tool call. Like vLLM on its defaults, they do not tell a client what was cached.
"""

import asyncio
import sys
import time

from bench.engine import Engine, Generation, serve
from bench.framing import STREAM_HEAD
from bench.text import TOKEN_LENGTH, token_at
from llm_server.simulator.batcher import BLOCK_TOKENS, H100, Batcher, Prompt

SECONDS_BETWEEN_EVENTS = 0.02  # each has all the tokens since the last, since these engines run faster than life
TOOL_CALL = b'{"tool_calls":[{"index":0,"id":"call","type":"function","function":{"name":"run","arguments":"{}"}}]}'


class BatchedGeneration(Generation):
    def start(self):
        size, digest, blocks = BLOCK_TOKENS * TOKEN_LENGTH, self.salt, []
        for end in range(size, len(self.prompt) + 1, size):
            blocks.append(digest := hash((digest, self.prompt[end - size : end])))
        self.inside = Prompt(blocks, len(self.prompt) // TOKEN_LENGTH, self.tokens)
        self.engine.begin(self)

    def send_what_is_written(self):
        written = range(self.first_position + self.made, self.first_position + self.inside.written)
        output = b"" if self.made else STREAM_HEAD + self._event(b'{"role":"assistant","content":""}')
        self.made, text = self.inside.written, b"".join(token_at(self.seed, position) for position in written)
        counts = b',"usage":{"prompt_tokens":%d,"completion_tokens":%d}' % (self.inside.tokens, self.made)
        output += self._event(b'{"content":"%s"}' % text, more=counts * self.wants_running_usage)
        if self.made == self.tokens:
            self.over = True
            self.engine.release(self)
            calls_tool = (self.first_position + self.tokens) % 2
            output += self._event(TOOL_CALL) + self._last_events(b'"tool_calls"') if calls_tool else self._last_events()
        if self.streamed or self.over:
            self.transport.write(output if self.streamed else self._plain_reply())


class BatchingEngine(Engine):
    generation_class = BatchedGeneration

    def __init__(self, speed, cache_tokens, offloaded_tokens):
        super().__init__(slots=10**6)
        self.sizes = cache_tokens, offloaded_tokens
        self.batcher = Batcher(H100.faster(speed), *self.sizes)
        self._timer, self._next_events = None, 0.0

    def control(self, **changes):
        self.counts.blocks, self.counts.cached_blocks = self.batcher.asked, self.batcher.found
        return super().control(**changes)

    def metrics(self):
        batcher, (tokens, offloaded) = self.batcher, self.sizes
        values = {
            "num_requests_running": len(batcher.running),
            "num_requests_waiting": len(batcher.waiting),
            "kv_cache_usage_perc": batcher.share_in_use,
            "prefix_cache_queries_total": batcher.asked,
            "prefix_cache_hits_total": batcher.found,
        }
        lines = [f'vllm:{name}{{engine="0"}} {value:f}' for name, value in values.items()]
        sizes = f'block_size="16",kv_cache_size_tokens="{tokens}",num_gpu_blocks="{tokens // 16}"'
        lines.append(f'vllm:cache_config_info{{enable_prefix_caching="True",engine="0",{sizes}}} 1.0')
        lines += [f'vllm:kv_offload_config_info{{cpu_kv_cache_size_tokens="{offloaded}"}} 1.0'] * bool(offloaded)
        return "\n".join([*lines, ""]).encode()

    def begin(self, generation):
        self.batcher.advance(now := time.monotonic())
        self.batcher.add(generation.inside, now)
        self._wake_at(min(self.batcher.next_change, now + SECONDS_BETWEEN_EVENTS))

    def release(self, generation):
        self.batcher.advance(now := time.monotonic())
        self.batcher.remove(generation.inside, now)
        super().release(generation)

    def _wake_at(self, moment):
        if self._timer is None or moment < self._timer.when():
            if self._timer:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_at(moment, self._send)

    def _send(self):
        """A first and a last token leave at once."""
        self._timer = None
        self.batcher.advance(now := time.monotonic())
        if is_due := now >= self._next_events:
            self._next_events = now + SECONDS_BETWEEN_EVENTS
        for each in list(self.running):
            written = each.inside.written
            if written > each.made and not each.over and (is_due or not each.made or written == each.tokens):
                each.send_what_is_written()
        if self.running:
            self._wake_at(min(self.batcher.next_change, self._next_events))


if __name__ == "__main__":
    count, *arguments = map(int, sys.argv[1:])
    asyncio.run(serve([BatchingEngine(*arguments) for _ in range(count)]))
