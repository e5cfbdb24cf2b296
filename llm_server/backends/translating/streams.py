"""Writes an OpenAI stream from the frames of an engine that has a protocol of its own."""

import time
from bisect import bisect_left
from collections.abc import Iterable
from typing import Any

from llm_server.protocol import sse
from llm_server.protocol.errors import MalformedOutput
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind
from llm_server.protocol.usage import Usage

HALF_A_CHARACTER = "\ufffd"
MAX_HELD_CHARACTERS = 256


class GrowingText:
    """Holds back an ending that the engine may yet change: half a character, or the start of one of `removable`."""

    def __init__(self, removable: Iterable[str] = ()) -> None:
        self._removable = sorted(set(removable))
        self._reach = min(MAX_HELD_CHARACTERS, max(map(len, self._removable), default=0))
        self._sent = ""

    def advance(self, text: str) -> str:
        return self._take(self._settled(text.rstrip(HALF_A_CHARACTER)))

    def finish(self, text: str) -> str:
        """What is new in the last frame, whose ending is final."""
        return self._take(text)

    def _settled(self, text: str) -> str:
        for start in range(max(0, len(text) - self._reach), len(text)):
            ending = text[start:]
            at = bisect_left(self._removable, ending)
            if at < len(self._removable) and self._removable[at].startswith(ending):
                return text[:start]
        return text

    def _take(self, text: str) -> str:
        if text.startswith(self._sent):
            start = len(self._sent)
        elif self._sent.startswith(text):
            return ""
        else:
            start = self._end_of_sent_in(text)
            if start < 0:
                return ""
        self._sent = text
        return text[start:]

    def _end_of_sent_in(self, text: str) -> int:
        """Where the sent part ends, once a tokenizer has tidied spaces away in it. -1 if `text` falls short of it."""
        sent, now = self._sent.replace(" ", ""), text.replace(" ", "")
        if not now.startswith(sent):
            if sent.startswith(now):
                return -1
            raise MalformedOutput("it changed text that it had already sent")
        end, new_characters = len(text), len(now) - len(sent)
        while new_characters or text[end - 1 : end] == " ":
            end -= 1
            new_characters -= text[end] != " "
        spaces_sent = len(self._sent) - len(self._sent.rstrip(" "))
        return end + min(spaces_sent, len(text[end:]) - len(text[end:].lstrip(" ")))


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
