"""Token counts."""

import math
from typing import Any, NamedTuple

from llm_server.protocol.jsonio import Json

GUESSED_TOKENS_PER_SECOND = 50
TOKENS_PER_SLOT_SECOND = 50  # about what a chat would have generated in that slot
CACHED_TOKENS_PER_TOKEN = 10  # in quotas and rates
UNREPORTED = 2**40


def counted_tokens(prompt: int, generated: int, cached: int) -> int:
    """What counts against a quota or a rate."""
    return prompt + generated - cached + math.ceil(cached / CACHED_TOKENS_PER_TOKEN)


class Usage(NamedTuple):
    prompt: int = 0
    generated: int = 0
    cached: int = 0
    estimated: bool = False
    reasoning: int = 0  # of the generated ones, where the engine says
    hidden_cached: int = UNREPORTED  # the engine's count where no client may see it, and 0 where `cached` has it

    @property
    def counted(self) -> int:
        return counted_tokens(self.prompt, self.generated, self.cached)

    def hiding_cache(self) -> "Usage":
        return self._replace(cached=0, hidden_cached=max(self.cached, self.hidden_cached))

    @classmethod
    def reported_in(cls, reply: Json | None) -> "Usage | None":
        usage = reply.get("usage") if reply else None
        if not isinstance(usage, dict) or not isinstance(usage.get("prompt_tokens"), int):
            return None
        details = usage.get("prompt_tokens_details")
        prompt = _count(usage["prompt_tokens"])
        cached = details.get("cached_tokens") if isinstance(details, dict) else None
        generated, details = _count(usage.get("completion_tokens")), usage.get("completion_tokens_details")
        reasoning = _count((details if isinstance(details, dict) else usage).get("reasoning_tokens"))  # or SGLang's
        hidden = UNREPORTED if cached is None else 0
        return cls(prompt, generated, min(_count(cached), prompt), False, min(reasoning, generated), hidden)

    def openai_form(self) -> Json:
        form: Json = {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.generated,
            "total_tokens": self.prompt + self.generated,
        }
        if self.cached:
            form["prompt_tokens_details"] = {"cached_tokens": self.cached}
        if self.reasoning:
            form["completion_tokens_details"] = {"reasoning_tokens": self.reasoning}
        return form


def _count(value: Any) -> int:
    return value if isinstance(value, int) and 0 <= value < 2**40 else 0


def usage_for_slot_time(seconds: float) -> Usage:
    """What a request without tokens, such as speech or an image, counts as."""
    return Usage(0, math.ceil(seconds * TOKENS_PER_SLOT_SECOND), estimated=True)


def tokens_generated_in(seconds: float, tokens_per_second: float | None, max_tokens: int | None) -> int:
    """An estimate for one sequence of a plain reply, which shows nothing until it ends."""
    return min(int(seconds * (tokens_per_second or GUESSED_TOKENS_PER_SECOND)), max_tokens or 2**31)
