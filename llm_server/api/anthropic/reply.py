"""A chat reply as a Message, whole or as a stream of events, and errors in Anthropic's shape."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from llm_server.api.content_blocks.blocks import Part, PartReader, Step
from llm_server.api.content_blocks.call_ids import CallIds
from llm_server.api.content_blocks.sealed import seal, summary_in
from llm_server.protocol import jsonio, sse
from llm_server.protocol.errors import ApiError, MalformedOutput, is_too_long
from llm_server.protocol.jsonio import Json
from llm_server.protocol.usage import Usage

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
_BETA_FIELDS = ("context_management", "input_transformations")


class Prompt(NamedTuple):
    """What the engine was given."""

    call_ids: frozenset[str] = frozenset()
    tokens: int = 0  # an estimate
    context: int | None = None  # the model's


class MessageWriter:
    """Writes a Message. Use `whole` for a plain reply. The other methods give the next bytes of a stream."""

    def __init__(self, request_id: str, model: str, asked: Json, prompt: Prompt) -> None:
        self._request_id = request_id
        self._head: Json = {"id": f"msg_{request_id}", "type": "message", "role": "assistant"}
        self._head |= dict.fromkeys(("diagnostics", "incomplete_content", *_BETA_FIELDS))
        self.model = model
        self._stop_sequences = asked.get("stop_sequences") or []
        self._only_warms = asked.get("max_tokens") == 0
        self._omits_thinking = (asked.get("thinking") or {}).get("display") == "omitted"
        self._prompt = prompt
        self._reader = PartReader(CallIds(request_id, "toolu", prompt.call_ids))
        self._has_started = False

    def whole(self, reply: Json, usage: Usage) -> Json:
        if not self._only_warms:
            self._reader.read_whole(reply)
        return self._message([self._whole_block(part) for part in self._reader.parts], self._ending(usage), usage)

    def events(self, events: bytes) -> bytes:
        chunks = () if self._only_warms else sse.chunks(events)
        data = self._start() + b"".join([self._render(self._reader.feed(chunk)) for chunk in chunks])
        return self.keep_alive() if not data and self._reader.is_holding else data

    def keep_alive(self) -> bytes:
        return self._start() + _event("ping")

    def end(self, usage: Usage) -> bytes:
        data = self._start() + self._render(self._reader.finish())
        return data + self._last_events(self._ending(usage), usage)

    def error(self, error: ApiError) -> bytes:
        """Ends a stream. It has no status, and `overloaded_error` is the one type that clients try again after."""
        body = error_body(error, self._request_id)
        if error.status in (502, 504):
            body["error"]["type"] = "overloaded_error"
        return sse.named_event("error", body)

    def _last_events(self, ending: Json, usage: Usage) -> bytes:
        last = {"delta": ending, "usage": self._usage(usage), **dict.fromkeys(_BETA_FIELDS)}
        return _event("message_delta", **last) + _event("message_stop")

    def _start(self) -> bytes:
        if self._has_started:
            return b""
        self._has_started = True
        estimate = Usage(self._prompt.tokens)  # `message_delta` has the true count
        return _event("message_start", message=self._message([], _stop(None), estimate))

    def _message(self, blocks: list[Json], ending: Json, usage: Usage) -> Json:
        return {**self._head, "model": self.model, "content": blocks, **ending, "usage": self._usage(usage)}

    def _render(self, steps: Iterable[Step]) -> bytes:
        events = []
        for step, part, text in steps:
            if step == "open":
                events.append(_event("content_block_start", index=part.index, content_block=_block(part)))
            elif step == "close":
                if part.kind == "reasoning":
                    events.append(_delta(part, type="signature_delta", signature=self._signature(part)))
                events.append(_event("content_block_stop", index=part.index, incomplete=None))
            elif part.kind == "text":
                events.append(_delta(part, type="text_delta", text=text))
            elif part.kind == "call":
                events.append(_delta(part, type="input_json_delta", partial_json=text))
            else:
                shown = "" if self._omits_thinking else text
                events.append(_delta(part, type="thinking_delta", thinking=shown, estimated_tokens=None))
        return b"".join(events)

    def _signature(self, part: Part) -> str:
        """A thinking block's signature, without which clients drop it. It holds reasoning that the block omits."""
        return seal(part.text if self._omits_thinking else "")

    def _whole_block(self, part: Part) -> Json:
        if part.kind == "text":
            return _block(part) | {"text": part.text}
        if part.kind == "reasoning":
            shown = "" if self._omits_thinking else part.text
            return _block(part) | {"thinking": shown, "signature": self._signature(part)}
        arguments = jsonio.object_or_none(part.text)
        if arguments is None and self._reader.finish_reason != "length":
            raise MalformedOutput("a tool call's arguments are not a JSON object")
        return _block(part) | {"input": arguments or {}}

    def _ending(self, usage: Usage) -> Json:
        reader, context = self._reader, self._prompt.context
        if reader.finish_reason == "length" or self._only_warms:
            is_full = context and not usage.estimated and usage.prompt + usage.generated >= context - 1
            return _stop("model_context_window_exceeded" if is_full else "max_tokens")
        if reader.finish_reason == "content_filter":
            return _stop("refusal") | {"stop_details": {"type": "refusal", "category": None, "explanation": None}}
        if any(part.kind == "call" for part in reader.parts):
            return _stop("tool_use")
        if reader.stop_string in self._stop_sequences:
            return _stop("stop_sequence") | {"stop_sequence": reader.stop_string}
        return _stop("end_turn")

    def _usage(self, usage: Usage) -> Json:
        """Usage in Anthropic's shape, which counts cached tokens beside `input_tokens` and not within them."""
        counts = {
            "input_tokens": usage.prompt - usage.cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached,
            "cache_creation": {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 0},
            "output_tokens": 0 if self._only_warms else usage.generated,
            "output_tokens_details": {"thinking_tokens": self._reader.reasoning_tokens(usage)},
            "service_tier": "standard",
            **dict.fromkeys(("server_tool_use", "inference_geo", "speed", "iterations", "fallback_credit")),
        }
        return counts | {"estimated": True} if usage.estimated else counts


class CompactionWriter(MessageWriter):
    """Answers a request for compaction with one block, which holds the model's text as the summary."""

    def whole(self, reply: Json, usage: Usage) -> Json:
        self._reader.read_whole(reply)
        return self._message([_compaction(summary_in(self._reader.parts))], _stop("compaction"), usage)

    def events(self, events: bytes) -> bytes:
        for chunk in sse.chunks(events):
            self._reader.feed(chunk)
        return self.keep_alive()

    def end(self, usage: Usage) -> bytes:
        block = _compaction(summary_in(self._reader.parts))
        delta = {"type": "compaction_delta", "content": block["content"], "encrypted_content": None}
        events = (
            _event("content_block_start", index=0, content_block=block | {"content": None}),
            _event("content_block_delta", index=0, delta=delta, replayed=None),
            _event("content_block_stop", index=0, incomplete=None),
        )
        return self._start() + b"".join(events) + self._last_events(_stop("compaction"), usage)


def _compaction(summary: str) -> Json:
    said = {"content": summary or None, "signature": seal("") if summary else None}
    return {"type": "compaction", **said, "encrypted_content": None, "tool_changes": None}


def error_body(error: ApiError, request_id: str) -> Json:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = _too_long_message(error) if is_too_long(error) else error.message
    return {"type": "error", "error": {"type": kind, "message": message}, "request_id": request_id}


def _too_long_message(error: ApiError) -> str:
    """Says that the prompt is too long, in Anthropic's very words where the sizes are known."""
    if sized := re.search(rf"{_TOO_LONG}: \d+ tokens > \d+ maximum", error.message):
        return sized[0]
    return error.message if _TOO_LONG in error.message else f"{_TOO_LONG}: {error.message}"


def _block(part: Part) -> Json:
    """A part's content block as it opens, still empty."""
    if part.kind == "call":
        call = {"type": "tool_use", "id": part.call_id, "name": part.name, "input": {}}
        return call | {"caller": {"type": "direct"}, "toolset_name": None}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": "", "citations": None}


def _stop(reason: str | None) -> Json:
    return {"stop_reason": reason, "stop_sequence": None, "stop_details": None, "container": None}


def _delta(part: Part, **delta: Any) -> bytes:
    return _event("content_block_delta", index=part.index, delta=delta, replayed=None)


def _event(kind: str, **fields: Any) -> bytes:
    return sse.named_event(kind, {"type": kind, **fields})
