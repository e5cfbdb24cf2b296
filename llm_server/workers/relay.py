"""Watches a backend's stream as it passes, parsing only the events that need it."""

import re

from llm_server.protocol import jsonio, sse
from llm_server.protocol.errors import ApiError, MalformedOutput, backend_error
from llm_server.protocol.jsonio import Json

# Quotes inside JSON strings are escaped, so generated text cannot match a key.
_NEEDS_PARSING = re.compile(rb'"(?:finish_reason"\s*:\s*"|error"|usage"\s*:\s*\{)')
_MORE_THAN_TEXT = re.compile(rb'"(?:tool_calls|function_call|reasoning\w*|refusal|audio)"\s*:\s*[\[{"][^]}"]')


class Relay:
    """Gives every event the reply's own id and model, and holds back usage, errors and the end marker."""

    def __init__(self, reply_id: str, model: str, sequences: int, keep_usage: bool = False) -> None:
        self._names = {"id": reply_id, "model": model}
        self._sequences = sequences
        self._finished: set[str] = set()
        self._keep_usage = keep_usage
        self._swaps: tuple[bytes, bytes, bytes, bytes] | None = None
        self._empty_events = 0
        self.events = 0
        self.usage_chunk: Json | None = None
        self.error: ApiError | MalformedOutput | None = None
        self.saw_end_marker = False
        self.is_only_text = True

    @property
    def is_whole(self) -> bool:
        return self.error is None and (self.saw_end_marker or len(self._finished) >= self._sequences)

    @property
    def tokens(self) -> int:
        """An estimate: one per event, but for those that only open or close the reply."""
        return self.events - self._empty_events

    def feed(self, events: bytes) -> bytes:
        self.is_only_text = self.is_only_text and not _MORE_THAN_TEXT.search(events)
        if self._swaps and events.endswith(b"}\n\n") and b"[DONE]" not in events and not _NEEDS_PARSING.search(events):
            old_id, new_id, old_model, new_model = self._swaps
            count = events.count(b"\n\n")
            if events.count(old_id) == count:
                self.events += count
                return events.replace(old_id, new_id).replace(old_model, new_model)
        return b"".join([self._parse(data) for data in sse.split(events)])

    def _parse(self, data: bytes) -> bytes:
        if self.error or self.saw_end_marker:
            return b""
        if data == b"[DONE]":
            self.saw_end_marker = True
            return b""
        try:
            chunk = sse.parse(data)
        except MalformedOutput as error:
            self.error = error  # not raised, so that the events before it still reach the client
            return b""
        if chunk.get("error") or chunk.get("object") == "error":
            self.error = backend_error(None, chunk)
            return b""
        if not self.events:
            self._learn_swaps(data, chunk)
        chunk.update(self._names)
        choices = chunk.get("choices")
        if isinstance(chunk.get("usage"), dict):
            self.usage_chunk = {**chunk, "choices": []}
            if not choices:
                return b""
            if not self._keep_usage:
                del chunk["usage"]
        choices = [choice for choice in choices if isinstance(choice, dict)] if isinstance(choices, list) else []
        self._finished.update(str(choice.get("index")) for choice in choices if choice.get("finish_reason"))
        self._empty_events += not any(map(_has_output, choices))
        self.events += 1
        return sse.event(chunk)

    def _learn_swaps(self, data: bytes, chunk: Json) -> None:
        """Find how this backend spells its id and model. If that fails, every event is parsed instead."""
        swaps = []
        for field, name in self._names.items():
            key = b'"%s":' % field.encode()
            value = jsonio.dumps(chunk.get(field))
            old = next((text for text in (key + value, key + b" " + value) if text in data), None)
            if old is None or not chunk.get(field):
                return
            swaps.append((old, key + jsonio.dumps(name)))
        self._swaps = (*swaps[0], *swaps[1])


def _has_output(choice: Json) -> bool:
    delta = choice.get("delta")
    return bool(choice.get("text")) or (isinstance(delta, dict) and any(delta[key] for key in delta if key != "role"))
