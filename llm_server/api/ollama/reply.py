"""A reply in Ollama's form: one JSON object, or a stream of them with one to a line."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any, NamedTuple

from llm_server.api.content_blocks.blocks import Part, PartReader, Step
from llm_server.api.content_blocks.call_ids import CallIds
from llm_server.api.ollama import generate_context
from llm_server.api.textgen.output import choices_in, logprobs_in
from llm_server.protocol import jsonio, sse
from llm_server.protocol.errors import MalformedOutput
from llm_server.protocol.jsonio import Json
from llm_server.protocol.usage import Usage


class Durations(NamedTuple):
    """In seconds since the request arrived."""

    started: float  # it had a slot
    first_token: float
    ended: float


class ReplyWriter:
    """Turns a reply into Ollama's objects, less the fields of `stamp`. Use `whole`, or else `events` and `end`."""

    def __init__(self, ids: CallIds, is_chat: bool, messages: Callable[[], list[Json]] | None = None) -> None:
        """`messages` gives those that the model was sent, for a reply that ends with a `context`."""
        self._reader = PartReader(ids)
        self._is_chat = is_chat
        self._messages = messages
        self._calls = 0

    def whole(self, reply: Json, usage: Usage, durations: Durations) -> Json:
        choices = [{"message": {"content": choice.get("text")}, **choice} for choice in choices_in([reply])]
        self._reader.read_whole({"choices": choices})
        steps: list[Step] = [("close" if p.kind == "call" else "add", p, p.text) for p in self._reader.parts]
        return (self._piece(steps, choices) or self.blank()) | self._ending(usage, durations)

    def events(self, events: bytes) -> Json | None:
        """The next piece, if any. A call's arguments are an object, so empty pieces stand in until it is whole."""
        steps: list[Step] = []
        choices = list(choices_in(sse.chunks(events)))
        for choice in choices:
            steps += self._reader.feed({"choices": [{"delta": {"content": choice.get("text")}, **choice}]})
        is_withholding = any(part.kind == "call" for part in self._reader.parts[-1:])
        return self._piece(steps, choices) or (self.blank() if is_withholding else None)

    def end(self, usage: Usage, durations: Durations) -> list[Json]:
        rest = self._piece(list(self._reader.finish()), ())
        return [*([rest] if rest else []), self.blank() | self._ending(usage, durations)]

    def blank(self) -> Json:
        return self._said("") | {"done": False}

    def _said(self, text: str, **others: Any) -> Json:
        if self._is_chat:
            return {"message": {"role": "assistant", "content": text, **_given(**others)}}
        return {"response": text, **_given(**others)}

    def _piece(self, steps: list[Step], choices: Iterable[Json]) -> Json | None:
        text, thinking = (
            "".join([text for step, part, text in steps if step == "add" and part.kind == kind])
            for kind in ("text", "reasoning")
        )
        closed = [part for step, part, _ in steps if step == "close" and part.kind == "call"]
        calls = list(filter(None, map(self._call, closed)))
        logprobs = [entry for choice in choices for entry in logprobs_in(choice)]
        if not (text or thinking or calls or logprobs):
            return None
        return self._said(text, thinking=thinking, tool_calls=calls) | _given(logprobs=logprobs) | {"done": False}

    def _call(self, part: Part) -> Json | None:
        if (arguments := jsonio.object_or_none(part.text)) is None or not part.name:
            if self._reader.finish_reason == "length":
                return None
            raise MalformedOutput("a tool call's arguments are not a JSON object")
        self._calls += 1
        return {"id": part.call_id, "function": {"index": self._calls - 1, "name": part.name, "arguments": arguments}}

    def _ending(self, usage: Usage, durations: Durations) -> Json:
        started, first_token, ended = (round(seconds * 1e9) for seconds in durations)
        ending = {
            "done": True,
            "done_reason": "length" if self._reader.finish_reason == "length" else "stop",
            "total_duration": ended,
            "load_duration": started,
            "prompt_eval_count": usage.prompt,
            "prompt_eval_duration": max(1, first_token - started),  # clients divide by these two
            "eval_count": usage.generated,
            "eval_duration": max(1, ended - first_token),
        }
        if self._messages is None:
            return ending
        answer = "".join(part.text for part in self._reader.parts if part.kind == "text")
        return ending | {"context": generate_context.pack(self._messages(), answer)}


def stamp(model: str) -> Json:
    return {"model": model, "created_at": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")}


def _given(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}
