"""Writes an OpenAI stream for an engine that has a protocol of its own."""

import time
from typing import Any

from llm_server.protocol import sse
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind
from llm_server.protocol.usage import Usage


class ChunkWriter:
    def __init__(self, kind: Kind, body: Json) -> None:
        self._is_chat = kind == "chat"
        name = "chat.completion.chunk" if self._is_chat else "text_completion"
        # The relay puts in the reply's own id and model.
        self._head = {"id": "-", "object": name, "created": int(time.time()), "model": "-"}
        self._role = {"role": "assistant"}
        self._echo = "".join(body["prompt"]) if not self._is_chat and body.get("echo") else ""
        self._text_events = 0

    def text(self, text: str, tokens_so_far: int = 0) -> bytes:
        """Writes a text of several tokens as that many events, since failover and fair shares count events."""
        count = min(len(text), max(1, tokens_so_far - self._text_events))
        self._text_events += count
        return b"".join(
            self.chunk(text[len(text) * at // count : len(text) * (at + 1) // count]) for at in range(count)
        )

    def chunk(self, text: str, finish_reason: str | None = None, logprobs: Json | None = None, **delta: Any) -> bytes:
        if self._is_chat:
            part: Json = {"delta": {**self._role, **({"content": text} if text else {}), **delta}}
        else:
            part = {"text": self._echo + text}
        self._role, self._echo = {}, ""
        choice = {"index": 0, **part, "logprobs": logprobs, "finish_reason": finish_reason}
        return sse.event({**self._head, "choices": [choice]})

    def end(self, finish_reason: str, usage: Usage | None = None) -> bytes:
        counts = sse.event({**self._head, "choices": [], "usage": usage.openai_form()}) if usage else b""
        return self.chunk("", finish_reason) + counts + sse.DONE
