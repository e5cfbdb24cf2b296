"""Builds the plain reply that a stream of chunks stands for."""

from collections.abc import Iterable
from typing import Any

from llm_server.protocol import sse
from llm_server.protocol.errors import MalformedOutput
from llm_server.protocol.jsonio import Json

MOST_NAME_CHARACTERS = 1000
_SENT_IN_PIECES = frozenset(
    {"content", "text", "reasoning", "reasoning_content", "refusal", "name", "arguments", "transcript"}
)


class _Pieces(list[str]):
    """A string that is joined once, at the end."""


class _Calls(list[Json]):
    """Tool calls, each found by its index without a search."""

    def __init__(self) -> None:
        self.latest: dict[Any, Json] = {}


class Assembler:
    def __init__(self, kind: str) -> None:
        self._is_chat = kind == "chat"
        self._head: Json = {}
        self._choices: dict[int, Json] = {}

    def add(self, chunk: Json) -> None:
        try:
            for choice in chunk.get("choices") or ():
                _merge(self._choices.setdefault(int(choice.get("index") or 0), {}), choice)
        except (AttributeError, TypeError, ValueError) as error:
            raise MalformedOutput("an event's choices have the wrong shape") from error
        self._head.update(chunk)

    def reply(self) -> Json:
        choices = [self._choice(index) for index in sorted(self._choices)]
        return {**self._head, "object": "chat.completion" if self._is_chat else "text_completion", "choices": choices}

    def _choice(self, index: int) -> Json:
        choice: Json = {"index": index, "finish_reason": None, "logprobs": None, **_joined(self._choices[index])}
        if not self._is_chat:
            return {**choice, "text": choice.get("text") or ""}
        message = {"role": "assistant", "content": None, "refusal": None, **(choice.pop("delta", None) or {})}
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [{key: _joined(call[key]) for key in call if key != "index"} for call in calls]
        elif message["content"] is None:
            message["content"] = ""
        return {**choice, "message": message}


def assemble(kind: str, runs_of_events: Iterable[bytes], usage_chunk: Json) -> Json:
    assembler = Assembler(kind)
    for chunk in (*sse.chunks(b"".join(runs_of_events)), usage_chunk):
        assembler.add(chunk)
    return assembler.reply()


def _merge(whole: Json, part: Json) -> None:
    for key, value in part.items():
        if value is None:
            continue
        if key == "tool_calls":
            for call in value:
                _merge_call(whole.setdefault(key, _Calls()), call)
        elif isinstance(value, dict):
            _merge(whole.setdefault(key, {}), value)
        elif isinstance(value, list):
            whole.setdefault(key, []).extend(value)
        elif isinstance(value, str) and key in _SENT_IN_PIECES:
            whole.setdefault(key, _Pieces()).append(value)
        elif value != "":
            whole[key] = value


def _merge_call(calls: _Calls, part: Json) -> None:
    """Some engines give every call the index 0, and some repeat its name in each piece."""
    call = calls.latest.get(part.get("index"))
    if call is None or (part.get("id") and call.get("id", part["id"]) != part["id"]):
        calls.append(call := {})
        calls.latest[part.get("index")] = call
    function, name = part.get("function") or {}, "".join(call.get("function", {}).get("name", ()))
    if len(name) > MOST_NAME_CHARACTERS:  # it is joined again for each piece
        raise MalformedOutput(f"a tool call's name is over {MOST_NAME_CHARACTERS:,} characters")
    if function.get("name") in (name, ""):
        part = {**part, "function": {**function, "name": None}}
    _merge(call, part)


def _joined(value: Any) -> Any:
    if isinstance(value, _Pieces):
        return "".join(value)
    return {key: _joined(item) for key, item in value.items()} if isinstance(value, dict) else value
