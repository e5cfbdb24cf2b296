"""Token counts."""

from typing import Any, NamedTuple

from llm_server.wire.jsonio import Json


class Usage(NamedTuple):
    prompt: int = 0
    generated: int = 0
    cached: int = 0
    estimated: bool = False

    @classmethod
    def reported_in(cls, reply: Json | None) -> "Usage | None":
        usage = reply.get("usage") if reply else None
        if not isinstance(usage, dict) or not isinstance(usage.get("prompt_tokens"), int):
            return None
        details = usage.get("prompt_tokens_details")
        prompt = _count(usage["prompt_tokens"])
        cached = _count(details.get("cached_tokens")) if isinstance(details, dict) else 0
        return cls(prompt, _count(usage.get("completion_tokens")), min(cached, prompt))

    def openai_form(self) -> Json:
        form: Json = {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.generated,
            "total_tokens": self.prompt + self.generated,
        }
        if self.cached:
            form["prompt_tokens_details"] = {"cached_tokens": self.cached}
        return form


def _count(value: Any) -> int:
    return value if isinstance(value, int) and 0 <= value < 2**40 else 0
