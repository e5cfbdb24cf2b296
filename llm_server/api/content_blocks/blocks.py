"""Reads a chat reply as parts that follow one another: reasoning, text and tool calls.

A chat stream may interleave its calls. Here one part is open at a time, and the others are held until it is whole.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from llm_server.api.content_blocks.call_ids import CallIds
from llm_server.protocol import jsonio
from llm_server.protocol.errors import MalformedOutput
from llm_server.protocol.jsonio import Json
from llm_server.protocol.usage import Usage

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class Part:
    kind: Literal["reasoning", "text", "call"]
    index: int
    engine_id: str = ""
    call_id: str = ""  # the client's, once the part is open
    name: str = ""
    pieces: list[str] = field(default_factory=list)  # of the text, or of a call's arguments
    logprobs: list[Json] = field(default_factory=list)  # of a text's tokens
    sent: int = 0
    state: Literal["held", "open", "closed"] = "held"

    @property
    def text(self) -> str:
        return "".join(self.pieces)


Step = tuple[Literal["open", "add", "close"], Part, str]


class PartReader:
    """Use `read_whole` for a plain reply. For a stream, `feed` and `finish` give the steps to tell the client."""

    def __init__(self, ids: CallIds) -> None:
        self.parts: list[Part] = []
        self.finish_reason = ""
        self.stop_string: str | None = None  # the one that ended the reply, where the engine says
        self._ids = ids
        self._unclosed: deque[Part] = deque()
        self._calls: dict[int, Part] = {}

    def read_whole(self, reply: Json) -> None:
        if not (choices := _objects(reply, "choices")):
            raise MalformedOutput("its reply has no choices")
        message = _field(choices[0], "message", dict)
        calls = [{**call, "index": index} for index, call in enumerate(_objects(message, "tool_calls"))]
        self._read({**choices[0], "delta": {**message, "tool_calls": calls}})
        list(self.finish())

    def reasoning_tokens(self, usage: Usage) -> int:
        """The engine's count, or else reasoning's share of the reply's characters."""
        if usage.reasoning:
            return usage.reasoning
        sizes = [(part.kind, sum(map(len, part.pieces))) for part in self.parts]
        if not (reasoned := sum(size for kind, size in sizes if kind == "reasoning")):
            return 0
        return math.ceil(usage.generated * reasoned / sum(size for _, size in sizes))

    @property
    def is_holding(self) -> bool:
        return bool(self._unclosed) and self._unclosed[-1].state == "held"

    def feed(self, chunk: Json) -> Iterator[Step]:
        for choice in _objects(chunk, "choices"):
            self._read(choice)
        return self._advance(is_over=False)

    def finish(self) -> Iterator[Step]:
        return self._advance(is_over=True)

    def _read(self, choice: Json) -> None:
        delta = _field(choice, "delta", dict)
        if reasoning := _field(delta, "reasoning_content", str) or _field(delta, "reasoning", str):
            self._last_or_new("reasoning").pieces.append(reasoning)
        if text := _field(delta, "content", str) or _field(delta, "refusal", str):
            part = self._last_or_new("text")
            part.pieces.append(text)
            if isinstance(logprobs := choice.get("logprobs"), dict):
                part.logprobs += map(_logprob, _objects(logprobs, "content"))
        for fragment in _objects(delta, "tool_calls"):
            self._read_call(fragment)
        if reason := _field(choice, "finish_reason", str):
            matched = choice.get("stop_reason") or choice.get("matched_stop")  # vLLM's name, and SGLang's
            self.finish_reason, self.stop_string = reason, matched if isinstance(matched, str) else None

    def _read_call(self, fragment: Json) -> None:
        function, call_id = _field(fragment, "function", dict), _field(fragment, "id", str)
        index, name = _field(fragment, "index", int), _field(function, "name", str)
        given = function.get("arguments")
        arguments = jsonio.dumps(given).decode() if isinstance(given, dict) else _field(function, "arguments", str)
        call = self._calls.get(index)
        # Some engines give every call the index 0, or none. Then a name under a new id starts the next.
        if call is None or (name and call.name and call_id != call.engine_id and (call_id or _is_whole(call))):
            call = self._calls[index] = self._new("call")
        call.engine_id = call.engine_id or call_id
        if call.state == "held" and name != call.name:
            call.name += name
        if call.state == "closed" and arguments.strip():
            raise MalformedOutput("a tool call's arguments go on after their end")
        if arguments and call.state != "closed":
            call.pieces.append(arguments)

    def _last_or_new(self, kind: Literal["reasoning", "text"]) -> Part:
        return self._unclosed[-1] if self._unclosed and self._unclosed[-1].kind == kind else self._new(kind)

    def _new(self, kind: Literal["reasoning", "text", "call"]) -> Part:
        part = Part(kind, len(self.parts))
        self.parts.append(part)
        self._unclosed.append(part)
        return part

    def _advance(self, is_over: bool) -> Iterator[Step]:
        while self._unclosed:
            part = self._unclosed[0]
            if part.state == "held":
                if part.kind == "call":
                    if not is_over and not (part.name and part.pieces):  # the name may be partial until then
                        return
                    self._name_call(part)
                part.state = "open"
                yield "open", part, ""
            if part.sent < len(part.pieces):
                text, part.sent = "".join(part.pieces[part.sent :]), len(part.pieces)
                yield "add", part, text
            if not is_over and (len(self._unclosed) == 1 or (part.kind == "call" and not _is_whole(part))):
                return
            self._unclosed.popleft().state = "closed"
            yield "close", part, ""

    def _name_call(self, call: Part) -> None:
        if not call.name and self.finish_reason != "length":
            raise MalformedOutput("a tool call has no name")
        call.call_id = self._ids.for_client(call.engine_id, call.index)
        call.pieces = call.pieces or ["{}"]


def _logprob(entry: Json) -> Json:
    return _token(entry) | {"top_logprobs": list(map(_token, _objects(entry, "top_logprobs")))}


def _token(entry: Json) -> Json:
    """A token with its log probability and its bytes, which not every engine gives."""
    token = _field(entry, "token", str)
    data = _field(entry, "bytes", list) or list(token.encode(errors="replace"))
    return {"token": token, "logprob": entry.get("logprob"), "bytes": data}


def _is_whole(call: Part) -> bool:
    last = next((piece for piece in reversed(call.pieces) if not piece.isspace()), "")
    return last.rstrip().endswith("}") and jsonio.object_or_none(call.text) is not None


def _field(parent: Json, name: str, expected: type[T]) -> T:
    """A field of an engine's reply. One that is missing or null reads as empty."""
    value: Any = parent.get(name)
    if value is None:
        return expected()
    if not isinstance(value, expected):
        raise MalformedOutput(f"its reply's {name!r} has the wrong type")
    return value


def _objects(parent: Json, name: str) -> list[Json]:
    items = _field(parent, name, list)
    if not all(isinstance(item, dict) for item in items):
        raise MalformedOutput(f"its reply's {name!r} has the wrong type")
    return items
