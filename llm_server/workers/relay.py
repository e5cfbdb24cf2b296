"""Watches a backend's stream as it passes, parsing only the events that need it."""

import re

from llm_server.backends.running_usage import RunningUsage
from llm_server.backends.transport import BackendBroke
from llm_server.protocol import jsonio, sse
from llm_server.protocol.errors import ApiError, MalformedOutput, backend_error
from llm_server.protocol.jsonio import Json
from llm_server.protocol.usage import Usage
from llm_server.workers.fitting import without_cache_counts

# Quotes inside JSON strings are escaped, so generated text cannot match a key.
_SPECIAL = rb'finish_reason"\s*:\s*"|error"|usage"\s*:\s*\{|choices"\s*:\s*\[\]'
_OUTPUT = rb'(%b|tool_calls|function_call|refusal|audio)"\s*:\s*[\[{"][^]}"]'
_ANY_OUTPUT = re.compile(b'"' + _OUTPUT % rb"content|reasoning\w*")
# What needs parsing at each stage of a reply: a special event, or output that ends the stage.
_AT_START, _WHILE_REASONING, _WHILE_ANSWERING = (
    re.compile(rb'"(?:%b|%b)' % (_SPECIAL, _OUTPUT % fields))
    for fields in (rb"content|reasoning\w*", b"content", rb"reasoning\w*")
)
_AFTER_TEXT = re.compile(rb'"(?:%b)' % _SPECIAL)


class Relay:
    """Gives every event the reply's own id and model, and holds back usage, errors and the end marker.

    `running` is the count that the engine adds to each event. It is cut out unless the client has asked for it.
    """

    def __init__(
        self,
        reply_id: str,
        model: str,
        sequences: int,
        running: RunningUsage | None = None,
        keep_usage: bool = False,
        hides_cache: bool = False,
    ) -> None:
        self._names = {"id": reply_id, "model": model}
        self._sequences = sequences
        self._finished: set[str] = set()
        self._running = running
        self._keep_usage = keep_usage
        self._hides_cache = hides_cache
        self._cut = running.pattern.sub if running and not keep_usage else None
        self._swaps: tuple[bytes, bytes, bytes, bytes] | None = None
        self._empty_events = 0
        self._latest = b""  # events as they came, ending in the last one with output
        self.events = 0
        self.usage_chunk: Json | None = None
        self.error: ApiError | BackendBroke | MalformedOutput | None = None
        self.saw_end_marker = False
        self.true_usage: Usage | None = None  # with the cached tokens, even where the client is not shown them
        self.has_reasoned = self.calls_tool = False
        self.is_only_text = True  # an answer, and perhaps reasoning before it
        self._needs_parsing = _AT_START

    @property
    def has_finished(self) -> bool:
        """Whether every choice has had its finish reason."""
        return self.error is None and len(self._finished) >= self._sequences

    @property
    def is_whole(self) -> bool:
        return self.has_finished or (self.error is None and self.saw_end_marker)

    @property
    def tokens(self) -> int:
        """An estimate: one per event, but for those that only open or close the reply."""
        return self.events - self._empty_events

    def counted(self) -> Usage | None:
        """The engine's own count of what has been relayed. With several choices it counts each apart."""
        if self._running is None or self._sequences > 1 or not self._latest:
            return None
        usage = self._running.read(jsonio.object_or_none(sse.split(self._latest)[-1]) or {})
        return usage.hiding_cache() if usage and self._hides_cache else usage

    def feed(self, received: bytes) -> bytes:
        events = self._cut(b"", received) if self._cut else received
        if self._needs_parsing.search(events):
            self._note_stage(events)
        elif self._swaps and events.endswith(b"}\n\n") and b"[DONE]" not in events:
            old_id, new_id, old_model, new_model = self._swaps
            count = events.count(b"\n\n")
            if events.count(old_id) == count:
                self.events += count
                self._latest = received
                return events.replace(old_id, new_id).replace(old_model, new_model)
        return b"".join([self._parse(data) for data in sse.split(received)])

    def _note_stage(self, events: bytes) -> None:
        if not self.is_only_text:
            return
        for field in _ANY_OUTPUT.findall(events):
            if field == b"content":
                self._needs_parsing = _WHILE_ANSWERING
            elif field.startswith(b"reasoning") and self._needs_parsing is not _WHILE_ANSWERING:
                self._needs_parsing, self.has_reasoned = _WHILE_REASONING, True
            else:
                self.is_only_text = False
                self.calls_tool |= field == b"tool_calls"
        if not self.is_only_text:
            self._needs_parsing = _AFTER_TEXT

    def _parse(self, data: bytes) -> bytes:
        if self.error or self.saw_end_marker:
            return b""
        if data == b"[DONE]":
            self.saw_end_marker = True
            return b""
        try:
            chunk = sse.parse(data)
            choices = read_choices(chunk)
        except (ApiError, BackendBroke, MalformedOutput) as error:
            self.error = error  # not raised, so that the events before it still reach the client
            return b""
        if not self.events:
            self._learn_swaps(data, chunk)
        chunk.update(self._names)
        self.true_usage = Usage.reported_in(chunk) or self.true_usage
        self.calls_tool |= any(choice.get("finish_reason") == "tool_calls" for choice in choices)
        if self._hides_cache:
            chunk = without_cache_counts(chunk)
        self._finished.update(str(choice.get("index")) for choice in choices if choice.get("finish_reason"))
        if isinstance(chunk.get("usage"), dict):
            if not (self._running and choices) or self.has_finished:
                self.usage_chunk = {**chunk, "choices": []}
            if not chunk.get("choices"):
                return b""
            if not self._keep_usage:
                del chunk["usage"]
        if self._running and not self._keep_usage:
            chunk.pop(self._running.field, None)
        if any(map(_has_output, choices)):
            self._latest = b"data: %b\n\n" % data
        else:
            self._empty_events += 1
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


def read_choices(reply: Json) -> list[Json]:
    """The choices of an event or a plain reply, with OpenAI's finish reasons. Raises if it reports a failure."""
    if reply.get("error") or reply.get("object") == "error":
        raise backend_error(None, reply)
    given = reply.get("choices")
    choices = [choice for choice in given if isinstance(choice, dict)] if isinstance(given, list) else []
    for choice in choices:
        if (reason := choice.get("finish_reason")) in ("abort", "error"):
            raise BackendBroke(f"it gave the reply up, with the finish reason {reason!r}")
        if reason in ("eos_token", "stop_sequence"):  # TGI's
            choice["finish_reason"] = "stop"
    return choices


def _has_output(choice: Json) -> bool:
    delta = choice.get("delta")
    return bool(choice.get("text")) or (isinstance(delta, dict) and any(delta[key] for key in delta if key != "role"))
