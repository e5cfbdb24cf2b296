"""A model of an engine that batches continuously, as vLLM does. Reading prompts competes with writing replies, and a
finite cache evicts what was used longest ago. It has no clock: `advance` brings it up to a moment.
"""

import math
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

BLOCK_TOKENS = 256
TOKENS_PER_STEP = 8192


class Costs(NamedTuple):
    """The seconds that one step takes."""

    step: float
    context_token: float = 0  # for each token that a running request has so far
    read_token: float = 0
    read_pair: float = 0  # for each token that is read, and each before it
    loaded_token: float = 0  # that comes back from the machine's memory
    written_token: float = 0  # for each reply that it adds to

    def faster(self, times: float) -> "Costs":
        return Costs(*(seconds / times for seconds in self))


# Qwen3-Coder-30B-A3B in FP8, from the measurements in github.com/zetxqx/thunderagent-original-verification.
# The last term is 96 KB a token over PCIe at 25 GB/s.
H100 = Costs(0.004, 5e-8, 1.6e-5, 1.3e-9, 4e-6)


class Known(NamedTuple):
    """The start of a prompt that has been sent before. Where its blocks are cached, so are all these tokens."""

    blocks: int
    tokens: int


NOTHING = Known(0, 0)


class Prompt:
    """A request inside the engine."""

    def __init__(self, blocks: Sequence[Hashable], tokens: int, reply_tokens: int, known: Known = NOTHING) -> None:
        """Equal `blocks` stand for equal text, with all that comes before it."""
        self.blocks, self.tokens, self.reply_tokens, self.known = blocks, tokens, reply_tokens, known
        self.cached = self.read = self.written = self.own_blocks = 0
        self.first_token: float | None = None


class Phase(NamedTuple):
    """Steps in which the same requests do the same."""

    start: float
    steps: int
    step_seconds: float
    reads: dict[Prompt, int]
    writers: list[Prompt]


class Batcher:
    def __init__(
        self,
        costs: Costs,
        cache_tokens: int,
        offloaded_tokens: int = 0,
        block_tokens: int = BLOCK_TOKENS,
        tokens_per_step: int = TOKENS_PER_STEP,
    ) -> None:
        self.costs, self._block_tokens, self._tokens_per_step = costs, block_tokens, tokens_per_step
        self.waiting: list[Prompt] = []
        self.running: list[Prompt] = []
        self.asked = self.found = 0  # prompt tokens
        self._blocks, self._offloaded_blocks = cache_tokens // block_tokens, offloaded_tokens // block_tokens
        self._users: dict[Hashable, int] = {}  # of the blocks in use
        self._unused: OrderedDict[Hashable, None] = OrderedDict()
        self._offloaded: OrderedDict[Hashable, None] = OrderedDict()
        self._own_blocks = 0
        self._phase: Phase | None = None

    @property
    def share_in_use(self) -> float:
        return (len(self._users) + self._own_blocks) / self._blocks

    @property
    def next_change(self) -> float:
        """When a first or a last token may next come."""
        phase = self._phase
        return phase.start + phase.steps * phase.step_seconds if phase else math.inf

    def add(self, prompt: Prompt, now: float) -> None:
        """Call `advance` first, as for `remove`."""
        blocks = math.ceil((prompt.tokens + prompt.reply_tokens) / self._block_tokens)
        prompt.own_blocks = max(0, blocks - len(prompt.blocks))
        self.waiting.append(prompt)
        self._replan(now)

    def remove(self, prompt: Prompt, now: float) -> None:
        if prompt in self.waiting:
            self.waiting.remove(prompt)
        elif prompt in self.running:
            self._release(prompt)
            self._replan(now)

    def _replan(self, now: float) -> None:
        """The step that is under way still runs to its end."""
        self._phase = self._phase._replace(steps=1) if self._phase else self._plan(now)

    def advance(self, now: float) -> list[Prompt]:
        """Runs every step that is over by then. Returns the requests that have ended."""
        ended = []
        while phase := self._phase:
            passed = phase.steps if now >= self.next_change else (now - phase.start) / phase.step_seconds + 1e-6
            if not (steps := min(phase.steps, int(passed))):
                break
            end = phase.start + steps * phase.step_seconds
            for prompt, tokens in phase.reads.items():
                prompt.read += tokens
            for prompt in filter(self.running.__contains__, phase.writers):
                prompt.written += steps
                prompt.first_token = prompt.first_token or phase.start + phase.step_seconds
                if prompt.written >= prompt.reply_tokens:
                    ended.append(prompt)
                    self._release(prompt)
            is_over = steps == phase.steps
            self._phase = self._plan(end) if is_over else phase._replace(start=end, steps=phase.steps - steps)
        return ended

    def _plan(self, start: float) -> Phase | None:
        costs, seconds, left, reads, writers = self.costs, 0.0, self._tokens_per_step, {}, []
        for index in range(len(self.running) + len(self.waiting)):
            if index == len(self.running):
                if left <= 0 or (loaded := self._admit(self.waiting[0])) is None:
                    break
                seconds += loaded * costs.loaded_token
            prompt = self.running[index]
            if tokens := min(max(0, left), prompt.tokens - prompt.read):
                reads[prompt], left = tokens, left - tokens
                seconds += tokens * (costs.read_token + costs.read_pair * (prompt.read + tokens / 2))
            if prompt.read + tokens == prompt.tokens:
                writers.append(prompt)
        if not (reads or writers):
            return None
        steps = 1 if reads else max(1, min(each.reply_tokens - each.written for each in writers))
        context = sum(each.read + each.written + steps / 2 for each in self.running)
        seconds += costs.step + context * costs.context_token + len(writers) * costs.written_token
        return Phase(start, steps, seconds, reads, writers)

    def _admit(self, prompt: Prompt) -> int | None:
        """Returns how many tokens it has to load, or None if it does not fit."""
        needed = sum(block not in self._users for block in prompt.blocks) + prompt.own_blocks
        if self.running and len(self._users) + self._own_blocks + needed > self._blocks:
            return None
        found = loaded = 0
        for block in prompt.blocks:
            is_near = block in self._users or block in self._unused
            if not (is_near or block in self._offloaded):
                break
            found, loaded = found + 1, loaded + (not is_near)
        for block in prompt.blocks:
            self._unused.pop(block, None)
            self._users[block] = self._users.get(block, 0) + 1
        self._own_blocks += prompt.own_blocks
        while self._unused and len(self._users) + self._own_blocks + len(self._unused) > self._blocks:
            self._unused.popitem(last=False)
        cached = max(found * self._block_tokens, prompt.known.tokens if found >= prompt.known.blocks else 0)
        prompt.cached = prompt.read = min(cached, max(0, prompt.tokens - 1))
        self.asked, self.found = self.asked + prompt.tokens, self.found + prompt.cached
        self.running.append(self.waiting.pop(0))
        return loaded * self._block_tokens

    def _release(self, prompt: Prompt) -> None:
        """A prompt's end is evicted before its start."""
        self.running.remove(prompt)
        self._own_blocks -= prompt.own_blocks
        whole = prompt.read // self._block_tokens
        for index, block in reversed(list(enumerate(prompt.blocks))):
            if (users := self._users.pop(block) - 1) > 0:
                self._users[block] = users
            elif index < whole:
                self._unused[block] = None
            if self._offloaded_blocks and index < whole:
                self._offloaded[block] = None
                self._offloaded.move_to_end(block)
        while len(self._offloaded) > self._offloaded_blocks:
            self._offloaded.popitem(last=False)
