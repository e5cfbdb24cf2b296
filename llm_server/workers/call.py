"""One job's exchange with its engine: the request, the reply as it passes, and the tokens so far."""

import contextlib
import time

import gevent

from llm_server.backends.base import Adapter
from llm_server.backends.reading import dig
from llm_server.backends.running_usage import CONTINUOUS_USAGE
from llm_server.backends.transport import BackendBroke
from llm_server.protocol import jsonio, sse
from llm_server.protocol.assemble import Assembler
from llm_server.protocol.endpoints import ENDPOINTS
from llm_server.protocol.errors import ApiError, MalformedOutput
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind
from llm_server.protocol.usage import Usage, tokens_generated_in
from llm_server.queue.messages import REASONING_NOT_RESUMED, End, MessageKind, Payload
from llm_server.queue.replies import ReplyChannel
from llm_server.scheduler.events import Ended
from llm_server.settings.model import Timeouts
from llm_server.workers.fitting import MOST_AMENDMENTS, REFUSES_A_STREAM, amended, fitted, without_cache_counts
from llm_server.workers.pausing import SHORT_REPLY_TOKENS, is_worth_keeping
from llm_server.workers.relay import Relay, read_choices
from llm_server.workers.served_backend import ServedBackend
from llm_server.workers.whole_replies import PartRelay

TOKENS_PER_CHARGE = 16
SECONDS_TO_CLOSE_AFTER_END = 0.25
MOST_TEMPLATE_TOKENS = 4096


class BackendCall:
    def __init__(self, backend: ServedBackend, channel: ReplyChannel, timeouts: Timeouts) -> None:
        self.payload = Payload("chat", b"")  # until the real one has been read
        self.body: Json = {}
        self.request_bytes = self._reply_bytes = 0
        self.relay: Relay | None = None
        self.parts: PartRelay | None = None
        self.awaits_whole_reply = False
        self.started = time.monotonic()
        self._backend = backend
        self._channel = channel
        self._timeouts = timeouts
        self._deadline = self.started + timeouts.first_token
        self._overdue = "first_token"
        self._held: list[bytes] = []  # a plain reply's events, for the front in case it is interrupted
        self._first_token_seconds: float | None = None
        self._calls_tool = False
        self._may_stream = True  # a plain request
        self._true_usage: Usage | None = None  # as the engine gave it
        self._uncounted = 0  # by how much the engine's count was last above one token an event

    def timeout_at(self, now: float) -> TimeoutError | None:
        if now <= self._deadline:
            return None
        return TimeoutError(
            f"it was silent for {getattr(self._timeouts, self._overdue):g} s (timeouts.{self._overdue})"
        )

    def run(self, adapter: Adapter) -> tuple[Json | bytes | None, Usage]:
        """Returns what `_call` does. If the engine refuses something that we chose, it mends that and asks again."""
        payload, context = self.payload, self._backend.context_of(self.body["model"])
        self.body = fitted(payload, self.body, adapter, context)
        amendments = 0
        while True:
            try:
                reply, usage = self._call(adapter, self._resumed() if payload.resumes_reasoning else self.body)
                break
            except ApiError as refusal:
                error, may_amend = adapter.explain(refusal), amendments < MOST_AMENDMENTS and not self.has_output
                is_our_stream = self.relay and not payload.stream and error.status in (400, 422)
                if may_amend and is_our_stream and REFUSES_A_STREAM.search(error.message):
                    self.relay, self._may_stream = None, False
                    continue
                if not may_amend or (body := amended(error, payload, self.body, adapter, context)) is None:
                    raise error from None
                self.body, amendments = body, amendments + 1
        if self._true_usage and self._hides_cache(adapter):
            usage = usage._replace(hidden_cached=self._true_usage.hiding_cache().hidden_cached)
        usage = self._credible(usage)
        if not self._backend.is_trusted and isinstance(reply, dict):
            reply["usage"] = usage.openai_form()  # clients add it up, and agents shorten their history by it
        return reply, usage

    def _credible(self, usage: Usage) -> Usage:
        """People's quotas and budgets pay for these counts, so a joined worker's must fit what has passed."""
        if self._backend.is_trusted or (self.parts and usage.estimated):
            return usage
        events = self.relay.tokens if self.relay else None
        return within_reason(usage, self.payload, self.request_bytes, self._reply_bytes, events)

    def _hides_cache(self, adapter: Adapter) -> bool:
        return bool(self.payload.cache_salt) and not adapter.salts_cache

    def _resumed(self) -> Json:
        forms = self._backend.reasoning if self._backend.continues_chats else None
        if forms is None or (body := forms.resumed(self.body)) is None:
            message = (
                "The backend failed. The reply cannot be continued, because this model cannot resume its reasoning."
            )
            raise ApiError(502, message, REASONING_NOT_RESUMED)
        return body

    def _call(self, adapter: Adapter, body: Json) -> tuple[Json | bytes | None, Usage]:
        """Returns the plain reply, the end of its parts, or a stream's usage chunk."""
        kind = self.payload.kind
        reply: Json | None
        if not ENDPOINTS[kind].generates_text:
            return self._relay_parts(adapter)
        if self.payload.stream:
            reply = self._stream(adapter, body, None).usage_chunk
        elif (
            self._may_stream
            and adapter.can_stream(body)
            and (adapter.always_streams or is_worth_keeping(self.payload, is_alone=self._backend.open_calls == 1))
        ):
            assembler = Assembler(kind)
            assembler.add(self._stream(adapter, body, assembler).usage_chunk or {})
            reply = assembler.reply()
            reply.setdefault("usage", self.usage_so_far().openai_form())
            return reply, self._reported_or_estimated()
        else:
            reply = self._whole_reply(adapter, kind, body)
        return reply, Usage.reported_in(reply) or self.usage_so_far()

    def _relay_parts(self, adapter: Adapter) -> tuple[bytes, Usage]:
        self._deadline, self._overdue = self.started + self._timeouts.plain_reply, "plain_reply"
        self.parts, self.awaits_whole_reply = PartRelay(self.payload, self._channel, self._note_output), True
        return self.parts.run(adapter, self.body)

    def _note_output(self) -> None:
        self._backend.last_output = time.monotonic()

    def _whole_reply(self, adapter: Adapter, kind: Kind, body: Json) -> Json:
        self._deadline, self._overdue = self.started + self._timeouts.plain_reply, "plain_reply"
        self.awaits_whole_reply = True
        reply = adapter.reply(kind, body)
        self._backend.last_output = time.monotonic()
        self._reply_bytes = 0 if self._backend.is_trusted else len(jsonio.dumps(reply))
        self._calls_tool = any(dig(choice, "message", "tool_calls") for choice in read_choices(reply))
        usage = self._true_usage = Usage.reported_in(reply)
        self._backend.count_cache_hits(usage)
        if usage and usage.generated <= SHORT_REPLY_TOKENS:  # nearly all of its time went on the prompt
            self._first_token_seconds = time.monotonic() - self.started
        if not isinstance(reply.get("choices"), list):
            raise MalformedOutput("the reply has no results")
        reply["id"] = self.payload.reply_id
        reply["model"] = self.payload.shown_model
        return without_cache_counts(reply) if self._hides_cache(adapter) else reply

    def _stream(self, adapter: Adapter, body: Json, assembler: Assembler | None) -> Relay:
        payload, backend, send, data = self.payload, self._backend, self._channel.send, MessageKind.DATA
        running = adapter.running_usage
        keep_usage = bool((running or CONTINUOUS_USAGE).is_on(body))
        relay = self.relay = Relay(
            payload.reply_id, payload.shown_model, payload.sequences, running, keep_usage, self._hides_cache(adapter)
        )
        next_charge, silence = 2 if running else TOKENS_PER_CHARGE, self._timeouts.between_tokens
        with contextlib.closing(adapter.stream(payload.kind, body)) as stream:
            try:
                for received in stream:
                    backend.last_output = now = time.monotonic()
                    self._reply_bytes += len(received)
                    events = relay.feed(received)
                    if relay.events > 1:  # the first may be a role chunk that is sent before the prompt is read
                        self._deadline, self._overdue = now + silence, "between_tokens"
                        if self._first_token_seconds is None:
                            self._first_token_seconds = now - self.started
                            if payload.resumed:
                                self.note_waste()
                    if assembler is not None:
                        if payload.pausable:
                            self._held.append(events)
                        for chunk in sse.chunks(events):
                            assembler.add(chunk)
                    elif events:
                        send(data, events)
                    if relay.error:
                        raise relay.error
                    if relay.saw_end_marker:
                        # Reading to the end keeps the connection for the next job.
                        with gevent.Timeout(SECONDS_TO_CLOSE_AFTER_END, TimeoutError):
                            next(stream, None)
                        break
                    if relay.events >= next_charge:
                        next_charge = relay.events + self._account(relay)
            except (BackendBroke, TimeoutError):
                if not relay.is_whole:
                    raise
        if not (relay.has_finished if adapter.always_finishes else relay.is_whole) or not relay.events:
            raise BackendBroke("the stream ended before the reply did")
        self._true_usage = relay.true_usage
        backend.count_cache_hits(relay.true_usage)
        return relay

    def _account(self, relay: Relay) -> int:
        """Charges the reply so far. Returns after how many events to do so again: at once, if they hide tokens."""
        usage = self.usage_so_far()
        uncounted, self._uncounted = self._uncounted, usage.generated - relay.tokens
        if self.payload.stream and (uncounted != self._uncounted or relay.events < TOKENS_PER_CHARGE):
            self.send_partial_usage()
        if relay.events >= TOKENS_PER_CHARGE or self._uncounted:
            self._channel.charge(usage)
        return TOKENS_PER_CHARGE if uncounted == self._uncounted else 1

    def send_partial_usage(self) -> None:
        if self.relay and (counted := self.relay.counted()):
            self._channel.send(MessageKind.PARTIAL_USAGE, End(self._credible(counted), b"").encode())

    def send_held(self) -> bool:
        if is_sent := bool(self._held) and self.can_be_continued():
            self._channel.send(MessageKind.DATA, b"".join(self._held))
            self.send_partial_usage()
        return is_sent

    def usage_so_far(self) -> Usage:
        return self._credible(self._reported_or_estimated()) if self.relay else self._reported_or_estimated()

    def _reported_or_estimated(self) -> Usage:
        if self.parts:
            return self.parts.usage_so_far()
        if reported := Usage.reported_in(self.relay.usage_chunk if self.relay else None):
            return reported
        if self.relay and (counted := self.relay.counted()):
            return counted
        generated = self.relay.tokens if self.relay else 0
        if self.awaits_whole_reply:
            seconds, pace = time.monotonic() - self.started, self._backend.tokens_per_second
            generated = tokens_generated_in(seconds, pace, self.payload.max_tokens) * self.payload.sequences
        return Usage(self.payload.prompt_tokens, generated, estimated=True)

    def ended(self, usage: Usage) -> Ended:
        """What the scheduler learns from it."""
        return Ended(
            "", usage, self._first_token_seconds, self._calls_tool or bool(self.relay and self.relay.calls_tool)
        )

    def note_waste(self) -> None:
        if not self.payload.is_batch:
            self._backend.waste.spend(time.monotonic() - self.started, self._backend.facts.slots or 1)

    @property
    def has_output(self) -> bool:
        return bool(self.relay and self.relay.events)

    def can_be_continued(self) -> bool:
        """Whether another attempt could go on from what the engine has sent."""
        if self.relay is None or not self.relay.is_only_text:
            return False
        if not (self.relay.has_reasoned or self.payload.resumes_reasoning):
            return True
        has_own_prefill = self.body.get("continue_final_message") and not self.payload.resumes_reasoning
        return not has_own_prefill and bool(self._backend.reasoning and self._backend.reasoning.can_resume(self.body))


def within_reason(usage: Usage, payload: Payload, request_bytes: int, reply_bytes: int, events: int | None) -> Usage:
    """Puts the proxy's estimate in the place of a count that cannot be true. A token of text has at least one byte."""
    estimate, sequences = payload.prompt_tokens, payload.sequences
    most_prompt = (request_bytes + estimate + MOST_TEMPLATE_TOKENS) * sequences
    prompt = usage.prompt if estimate / 16 <= usage.prompt <= most_prompt else estimate
    most = min(reply_bytes, payload.max_tokens * sequences if payload.max_tokens else reply_bytes)
    least, likely = (0, reply_bytes // 4) if events is None else (events // 2, events)
    generated = usage.generated if least <= usage.generated <= most else min(likely, most)
    if (prompt, generated) == usage[:2]:
        return usage
    return Usage(
        prompt, generated, min(usage.cached, prompt), True, min(usage.reasoning, generated), usage.hidden_cached
    )
