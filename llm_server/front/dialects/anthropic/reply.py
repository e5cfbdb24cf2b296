"""A chat reply as a Message, whole or as a stream of events, and errors in Anthropic's shape."""

from collections.abc import Iterable
from typing import Any

from llm_server.front.dialects.content_blocks.context import is_overflow
from llm_server.front.dialects.content_blocks.parts import Part, PartReader, Step
from llm_server.protocol import jsonio, sse
from llm_server.protocol.errors import ApiError, MalformedOutput
from llm_server.protocol.jsonio import Json
from llm_server.protocol.usage import Usage

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_TOO_LONG = "prompt is too long"  # Claude Code compacts its history when it reads these words


class MessageWriter:
    """Use `whole` for a plain reply. The other methods give the next bytes of a stream."""

    def __init__(self, request_id: str, model: str, stop_sequences: list[str]) -> None:
        self._request_id = request_id
        self._head = {"id": f"msg_{request_id}", "type": "message", "role": "assistant", "model": model}
        self._stop_sequences = stop_sequences
        self._reader = PartReader(request_id)
        self._has_started = False

    def whole(self, reply: Json, usage: Usage) -> Json:
        self._reader = PartReader.of_reply(self._request_id, reply)
        blocks = [self._whole_block(part) for part in self._reader.parts]
        return {**self._head, "content": blocks, **self._ending(), "usage": _usage(usage)}

    def events(self, events: bytes) -> bytes:
        data = self._start() + b"".join([_render(self._reader.feed(chunk)) for chunk in sse.chunks(events)])
        return self.keep_alive() if not data and self._reader.is_holding else data

    def keep_alive(self) -> bytes:
        return self._start() + _event("ping")

    def end(self, usage: Usage) -> bytes:
        data = self._start() + _render(self._reader.finish())
        return data + _event("message_delta", delta=self._ending(), usage=_usage(usage)) + _event("message_stop")

    def error(self, error: ApiError) -> bytes:
        return sse.named_event("error", error_body(error, self._request_id))

    def _start(self) -> bytes:
        if self._has_started:
            return b""
        self._has_started = True
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(Usage())}
        return _event("message_start", message=self._head | empty)

    def _whole_block(self, part: Part) -> Json:
        if part.kind != "call":
            return _block(part, part.text)
        arguments = jsonio.object_or_none(part.text)
        if arguments is None and self._reader.finish_reason != "length":
            raise MalformedOutput("a tool call's arguments are not a JSON object")
        return _block(part) | {"input": arguments or {}}

    def _ending(self) -> Json:
        reader = self._reader
        reason = {"length": "max_tokens", "content_filter": "refusal"}.get(reader.finish_reason)
        if not reason and any(part.kind == "call" for part in reader.parts):
            reason = "tool_use"
        if not reason and reader.stop_string in self._stop_sequences:
            return {"stop_reason": "stop_sequence", "stop_sequence": reader.stop_string}
        return {"stop_reason": reason or "end_turn", "stop_sequence": None}


def error_body(error: ApiError, request_id: str) -> Json:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = _overflow_message(error) if is_overflow(error) else error.message
    return {"type": "error", "error": {"type": kind, "message": message}, "request_id": request_id}


def _overflow_message(error: ApiError) -> str:
    if _TOO_LONG in error.message:
        return error.message
    details = error.original or {}
    if "n_prompt_tokens" in details and "n_ctx" in details:  # llama.cpp
        return f"{_TOO_LONG}: {details['n_prompt_tokens']} tokens > {details['n_ctx']} maximum"
    return f"{_TOO_LONG}: {error.message}"


def _render(steps: Iterable[Step]) -> bytes:
    events = []
    for step, part, text in steps:
        if step == "add":
            kind, field = _DELTAS[part.kind]
            events.append(_event("content_block_delta", index=part.index, delta={"type": kind, field: text}))
        elif step == "open":
            events.append(_event("content_block_start", index=part.index, content_block=_block(part)))
        else:
            events.append(_event("content_block_stop", index=part.index))
    return b"".join(events)


def _block(part: Part, text: str = "") -> Json:
    if part.kind == "call":
        return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": {}}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _usage(usage: Usage) -> Json:
    """Anthropic counts cached tokens beside `input_tokens`, not within them."""
    counts = {
        "input_tokens": usage.prompt - usage.cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached,
        "output_tokens": usage.generated,
    }
    return counts | {"estimated": True} if usage.estimated else counts


def _event(kind: str, **fields: Any) -> bytes:
    return sse.named_event(kind, {"type": kind, **fields})
