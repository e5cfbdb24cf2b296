"""A chat reply as a Response, whole or as a stream of events."""

import itertools
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from llm_server.api.content_blocks.blocks import Part, PartReader, Step
from llm_server.api.content_blocks.call_ids import CallIds
from llm_server.api.content_blocks.sealed import seal, summary_in
from llm_server.api.responses.echo import echo
from llm_server.api.responses.tools import Toolbox, unwrap_free_text
from llm_server.protocol import jsonio, sse
from llm_server.protocol.errors import ApiError, is_too_long
from llm_server.protocol.jsonio import Json
from llm_server.protocol.usage import Usage

_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_SEALED = "reasoning.encrypted_content"
_CUT_SHORT = {"length": "max_output_tokens", "content_filter": "content_filter"}


class ReplyPlan(NamedTuple):
    """What a request decides about its reply."""

    toolbox: Toolbox  # gives the calls their own names back
    taken_ids: frozenset[str] = frozenset()  # by the history's calls
    compacts: bool = False  # the reply is one compaction item, which holds the model's text


class ResponseWriter:
    """Writes a Response. Use `whole` for a plain reply. The other methods give the next bytes of a stream.

    Its id and those of its items are made from `stem`.
    """

    def __init__(self, stem: str, model: str, created: int, asked: Json, plan: ReplyPlan) -> None:
        self._stem = stem
        self._toolbox = plan.toolbox
        self._compacts = plan.compacts
        head = {"id": f"resp_{stem}", "object": "response", "created_at": created, **echo(asked)}
        self._head = jsonio.dumps(head)  # it holds the tools and instructions, and the request may have long to wait
        self.model = model
        included = asked.get("include")
        self._seals_reasoning = not head["store"] or (isinstance(included, list) and _SEALED in included)
        wishes = head["reasoning"]  # Codex shows no reasoning but a summary, so all of it goes as one
        self._summarises = (wishes["summary"] or wishes["generate_summary"] or "none") != "none"
        self._reader = PartReader(CallIds(stem, "call", plan.taken_ids))
        self._logprobs_sent = 0  # of the open part
        self._numbers = itertools.count()
        self._is_created = self._has_started = False
        self.last: Json | None = None  # the Response, once it has ended

    def whole(self, reply: Json, usage: Usage) -> Json:
        self._reader.read_whole(reply)
        return self._finished(usage)

    def events(self, events: bytes) -> bytes:
        data = self._start() + b"".join([self._render(self._reader.feed(chunk)) for chunk in sse.chunks(events)])
        is_withholding = self._reader.is_holding or any(map(self._is_sent_whole, self._reader.parts[-1:]))
        return self.keep_alive() if not data and (is_withholding or self._compacts) else data

    def keep_alive(self) -> bytes:
        """A sign of life. It is an event, because Codex does not count a comment as one."""
        return self._start() + self.event("keepalive")

    def end(self, usage: Usage) -> bytes:
        data = self._start() + self._render(self._reader.finish())
        response = self._finished(usage)
        for kind in ("added", "done") if self._compacts else ():
            data += self.event(f"response.output_item.{kind}", output_index=0, item=response["output"][0])
        return data + self.event(f"response.{response['status']}", response=response)

    def error(self, error: ApiError) -> bytes:
        failure = {"code": _failure_code(error), "message": error.message, "param": error.param}
        self.last = self.snapshot("failed", error=failure | {"type": None, "misalignment": None})
        return self._start() + self.event("response.failed", response=self.last)

    def snapshot(self, status: str, **fields: Any) -> Json:
        """The Response as it stands."""
        output = [self._item(part) for part in self._reader.parts if part.state != "held" and not self._compacts]
        blank = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        return {**jsonio.loads(self._head), "model": self.model, "status": status, "output": output, **blank, **fields}

    def queued(self) -> bytes:
        """How a background response's stream opens, before it has a slot."""
        self._is_created = True
        response = self.snapshot("queued", output=[])
        return self.event("response.created", response=response) + self.event("response.queued", response=response)

    def _start(self) -> bytes:
        if self._has_started:
            return b""
        self._has_started = True
        response = self.snapshot("in_progress", output=[])
        created = b"" if self._is_created else self.event("response.created", response=response)
        return created + self.event("response.in_progress", response=response)

    def _finished(self, usage: Usage) -> Json:
        counts = _usage(usage, self._reader.reasoning_tokens(usage))
        if self._compacts:
            output = [_compaction(self._stem, summary_in(self._reader.parts))]
            self.last = self.snapshot("completed", usage=counts, completed_at=int(time.time()), output=output)
        elif reason := _CUT_SHORT.get(self._reader.finish_reason):
            self.last = self.snapshot("incomplete", usage=counts, incomplete_details={"reason": reason})
        else:
            self.last = self.snapshot("completed", usage=counts, completed_at=int(time.time()))
        return self.last

    def _render(self, steps: Iterable[Step]) -> bytes:
        events = []
        for step, part, text in steps:
            if self._compacts:
                continue
            if step == "add":
                events.append(b"" if self._is_sent_whole(part) else self._delta(part, text))
            elif part.kind == "call" and self._toolbox.find(part.name).built_in:  # its item's type depends on it all
                events += self._open(part) + self._close(part) if step == "close" else []
            else:
                events += self._open(part) if step == "open" else self._close(part)
        return b"".join(events)

    def _open(self, part: Part) -> list[bytes]:
        item, self._logprobs_sent = self._item(part, is_new=True), 0
        events = [self.event("response.output_item.added", output_index=part.index, item=item)]
        if self._is_summary(part):
            events.append(self._event_of(part, "reasoning_summary_part.added", part=_summary("")))
        elif part.kind != "call":
            events.append(self._event_of(part, "content_part.added", part=_content(part, "")))
        return events

    def _delta(self, part: Part, text: str) -> bytes:
        if part.kind == "text":
            sent, self._logprobs_sent = self._logprobs_sent, len(part.logprobs)
            return self._event_of(part, "output_text.delta", delta=text, logprobs=part.logprobs[sent:])
        if self._is_summary(part):
            return self._event_of(part, "reasoning_summary_text.delta", delta=text)
        kind = "reasoning_text.delta" if part.kind == "reasoning" else "function_call_arguments.delta"
        return self._event_of(part, kind, delta=text)

    def _close(self, part: Part) -> list[bytes]:
        item = self._item(part)
        if item["type"] == "custom_tool_call":  # its text can be read only from whole arguments
            events = [
                self._event_of(part, "custom_tool_call_input.delta", delta=item["input"]),
                self._event_of(part, "custom_tool_call_input.done", input=item["input"]),
            ]
        elif item["type"] == "function_call":
            events = [self._event_of(part, "function_call_arguments.done", name=item["name"], arguments=part.text)]
        elif part.kind == "call":
            events = []
        elif self._is_summary(part):
            events = [
                self._event_of(part, "reasoning_summary_text.done", text=part.text),
                self._event_of(part, "reasoning_summary_part.done", part=_summary(part.text)),
            ]
        else:
            if part.kind == "text":
                events = [self._event_of(part, "output_text.done", text=part.text, logprobs=part.logprobs)]
            else:
                events = [self._event_of(part, "reasoning_text.done", text=part.text)]
            events.append(self._event_of(part, "content_part.done", part=item["content"][0]))
        return [*events, self.event("response.output_item.done", output_index=part.index, item=item)]

    def _item(self, part: Part, is_new: bool = False) -> Json:
        reader, text = self._reader, "" if is_new else part.text
        is_cut = part.state != "closed" or (part is reader.parts[-1] and reader.finish_reason in _CUT_SHORT)
        item = {"id": self._id(part), "status": "in_progress" if is_new else "incomplete" if is_cut else "completed"}
        if part.kind == "call":
            return self._call(part, item, text)
        content = [] if is_new else [_content(part, text)]
        if part.kind == "reasoning":
            sealed = seal(text) if text and self._seals_reasoning else ""  # the published schema allows no null
            summary = [_summary(text)] if self._summarises and not is_new else []
            return {"type": "reasoning", **item, "summary": summary, "content": content, "encrypted_content": sealed}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _call(self, part: Part, item: Json, text: str) -> Json:
        """A call's item. A built-in tool's whose arguments do not fit is a function's, which the client refuses."""
        tool, arguments = self._toolbox.find(part.name), None
        if tool.built_in and item["status"] != "incomplete":
            arguments = jsonio.object_or_none(part.text)
        if tool.built_in and arguments is not None and (fields := tool.built_in.fields_for(arguments)):
            return {"type": f"{tool.kind}_call", **item, "call_id": part.call_id, **fields}
        call = {**item, "call_id": part.call_id, "name": tool.name, "namespace": tool.namespace}
        call |= {"caller": None, "async": None}
        if tool.kind == "custom":
            return {"type": "custom_tool_call", **call, "input": unwrap_free_text(text)}
        return {"type": "function_call", **call, "arguments": text}

    def _id(self, part: Part) -> str:
        return f"{_ID_PREFIXES[part.kind]}_{self._stem}_{part.index}"

    def _is_sent_whole(self, part: Part) -> bool:
        return part.kind == "call" and self._toolbox.find(part.name).kind != "function"

    def _is_summary(self, part: Part) -> bool:
        return self._summarises and part.kind == "reasoning"

    def _event_of(self, owner: Part, kind: str, **fields: Any) -> bytes:
        if owner.kind != "call":
            fields["summary_index" if self._is_summary(owner) else "content_index"] = 0
        return self.event(f"response.{kind}", item_id=self._id(owner), output_index=owner.index, **fields)

    def event(self, kind: str, **fields: Any) -> bytes:
        return sse.named_event(kind, {"type": kind, "sequence_number": next(self._numbers), **fields})


def _compaction(stem: str, summary: str) -> Json:
    if not summary:
        raise ApiError(502, "The model wrote no summary. Try again, or with another model.", "compaction_failed")
    return {"type": "compaction", "id": f"cmp_{stem}", "encrypted_content": seal(summary), "created_by": None}


def error_body(error: ApiError) -> Json:
    """OpenAI's shape, with the code by which its clients know an overflow on any engine."""
    body = error.openai_body()
    if is_too_long(error):
        return {"error": body["error"] | {"code": "context_length_exceeded", "param": "input"}}
    return body


def _failure_code(error: ApiError) -> str:
    """The code of a failed Response, by which Codex decides whether to try again."""
    if is_too_long(error):
        return "context_length_exceeded"
    if error.status == 429:
        return "rate_limit_exceeded"
    if error.code == "queue_timeout":
        return "server_is_overloaded"
    return "server_error" if error.status >= 500 else "invalid_prompt"


def _summary(text: str) -> Json:
    return {"type": "summary_text", "text": text}


def _content(part: Part, text: str) -> Json:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": part.logprobs if text else []}


def _usage(usage: Usage, reasoning: int) -> Json:
    counts = {
        "input_tokens": usage.prompt,
        "input_tokens_details": {
            "cached_tokens": usage.cached,
            "cache_write_tokens": 0,
            "cache_write_tokens_details": None,
        },
        "output_tokens": usage.generated,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": usage.prompt + usage.generated,
    }
    return counts | {"estimated": True} if usage.estimated else counts
