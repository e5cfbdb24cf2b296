"""A chat reply as a Response, whole or as a stream of events."""

import itertools
from collections.abc import Iterable
from typing import Any

from llm_server.front.dialects.content_blocks.context import is_overflow
from llm_server.front.dialects.content_blocks.history import without_nulls
from llm_server.front.dialects.content_blocks.parts import Part, PartReader, Step
from llm_server.front.dialects.responses.tools import Toolbox, unwrap_free_text
from llm_server.protocol import sse
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.protocol.usage import Usage

_ECHOED = ("instructions", "max_output_tokens", "temperature", "top_p", "reasoning", "user")
_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_CUT_SHORT = {"length": "max_output_tokens", "content_filter": "content_filter"}


class ResponseWriter:
    """Use `whole` for a plain reply. The other methods give the next bytes of a stream."""

    def __init__(self, request_id: str, model: str, created: int, asked: Json, toolbox: Toolbox) -> None:
        self._request_id = request_id
        self._toolbox = toolbox
        self._head = {
            "id": f"resp_{request_id}",
            "object": "response",
            "created_at": created,
            "model": model,
            **{field: asked.get(field) for field in _ECHOED},
            "metadata": asked.get("metadata") or {},
            "text": asked.get("text") or {"format": {"type": "text"}},
            "tools": asked.get("tools") or [],
            "tool_choice": asked.get("tool_choice") or "auto",
            "parallel_tool_calls": asked.get("parallel_tool_calls") is not False,
            "previous_response_id": None,
            "store": False,
        }
        self._reader = PartReader(request_id)
        self._numbers = itertools.count()
        self._has_started = False

    def whole(self, reply: Json, usage: Usage) -> Json:
        self._reader = PartReader.of_reply(self._request_id, reply)
        return self._finished(usage)

    def events(self, events: bytes) -> bytes:
        data = self._start() + b"".join([self._render(self._reader.feed(chunk)) for chunk in sse.chunks(events)])
        is_withholding = self._reader.is_holding or any(map(self._is_custom, self._reader.parts[-1:]))
        return self.keep_alive() if not data and is_withholding else data

    def keep_alive(self) -> bytes:
        """An event, because Codex does not count a comment as a sign of life."""
        return self._start() + self._event("keepalive")

    def end(self, usage: Usage) -> bytes:
        data = self._start() + self._render(self._reader.finish())
        response = self._finished(usage)
        return data + self._event(f"response.{response['status']}", response=response)

    def error(self, error: ApiError) -> bytes:
        failed = self._response("failed", error={"code": _failure_code(error), "message": error.message})
        return self._start() + self._event("response.failed", response=failed)

    def _start(self) -> bytes:
        if self._has_started:
            return b""
        self._has_started = True
        empty = self._response("in_progress", output=[])
        return self._event("response.created", response=empty) + self._event("response.in_progress", response=empty)

    def _finished(self, usage: Usage) -> Json:
        if reason := _CUT_SHORT.get(self._reader.finish_reason):
            return self._response("incomplete", usage=_usage(usage), incomplete_details={"reason": reason})
        return self._response("completed", usage=_usage(usage))

    def _response(self, status: str, **fields: Any) -> Json:
        output = [self._item(part) for part in self._reader.parts if part.state != "held"]
        blank = {"error": None, "incomplete_details": None, "usage": None}
        return {**self._head, "status": status, "output": output, **blank, **fields}

    def _render(self, steps: Iterable[Step]) -> bytes:
        events = []
        for step, part, text in steps:
            if step == "add":
                events.append(b"" if self._is_custom(part) else self._delta(part, text))
            else:
                events += self._open(part) if step == "open" else self._close(part)
        return b"".join(events)

    def _open(self, part: Part) -> list[bytes]:
        item = self._item(part, is_new=True)
        events = [self._event("response.output_item.added", output_index=part.index, item=item)]
        if part.kind != "call":
            events.append(self._event_of(part, "content_part.added", part=_content(part, "")))
        return events

    def _delta(self, part: Part, text: str) -> bytes:
        if part.kind == "text":
            return self._event_of(part, "output_text.delta", delta=text, logprobs=[])
        kind = "reasoning_text.delta" if part.kind == "reasoning" else "function_call_arguments.delta"
        return self._event_of(part, kind, delta=text)

    def _close(self, part: Part) -> list[bytes]:
        item = self._item(part)
        if self._is_custom(part):  # its text can be read only from whole arguments
            events = [
                self._event_of(part, "custom_tool_call_input.delta", delta=item["input"]),
                self._event_of(part, "custom_tool_call_input.done", input=item["input"]),
            ]
        elif part.kind == "call":
            events = [self._event_of(part, "function_call_arguments.done", name=item["name"], arguments=part.text)]
        else:
            if part.kind == "text":
                events = [self._event_of(part, "output_text.done", text=part.text, logprobs=[])]
            else:
                events = [self._event_of(part, "reasoning_text.done", text=part.text)]
            events.append(self._event_of(part, "content_part.done", part=item["content"][0]))
        return [*events, self._event("response.output_item.done", output_index=part.index, item=item)]

    def _item(self, part: Part, is_new: bool = False) -> Json:
        reader, text = self._reader, "" if is_new else part.text
        is_cut = part.state != "closed" or (part is reader.parts[-1] and reader.finish_reason in _CUT_SHORT)
        item = {"id": self._id(part), "status": "in_progress" if is_new else "incomplete" if is_cut else "completed"}
        if part.kind == "call":
            tool = self._toolbox.find(part.name)
            call = item | without_nulls(call_id=part.call_id, name=tool.name, namespace=tool.namespace)
            if tool.is_custom:
                return {"type": "custom_tool_call", **call, "input": unwrap_free_text(text)}
            return {"type": "function_call", **call, "arguments": text}
        content = [] if is_new else [_content(part, text)]
        if part.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _id(self, part: Part) -> str:
        return f"{_ID_PREFIXES[part.kind]}_{self._request_id}_{part.index}"

    def _is_custom(self, part: Part) -> bool:
        return part.kind == "call" and self._toolbox.find(part.name).is_custom

    def _event_of(self, owner: Part, kind: str, **fields: Any) -> bytes:
        if owner.kind != "call":
            fields["content_index"] = 0
        return self._event(f"response.{kind}", item_id=self._id(owner), output_index=owner.index, **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        return sse.named_event(kind, {"type": kind, "sequence_number": next(self._numbers), **fields})


def error_body(error: ApiError) -> Json:
    """OpenAI's shape, with the code by which its clients know an overflow on any engine."""
    body = error.openai_body()
    if is_overflow(error):
        return {"error": body["error"] | {"code": "context_length_exceeded", "param": "input"}}
    return body


def _failure_code(error: ApiError) -> str:
    """Codex decides by this whether to try again."""
    if is_overflow(error):
        return "context_length_exceeded"
    if error.status == 429:
        return "rate_limit_exceeded"
    if error.code == "queue_timeout":
        return "server_is_overloaded"
    return "server_error" if error.status >= 500 else "invalid_prompt"


def _content(part: Part, text: str) -> Json:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _usage(usage: Usage) -> Json:
    counts = {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.generated,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": usage.prompt + usage.generated,
    }
    return counts | {"estimated": True} if usage.estimated else counts
