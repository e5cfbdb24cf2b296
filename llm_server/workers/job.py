"""Runs one job in one slot of a backend."""

import contextlib
import logging
import time
from math import inf
from typing import Any

import gevent

from llm_server.backends.base import Adapter
from llm_server.backends.running_usage import CONTINUOUS_USAGE
from llm_server.backends.transport import BackendBroke
from llm_server.pacing import HUGE_BYTES, Pacer
from llm_server.protocol import jsonio, sse
from llm_server.protocol.assemble import Assembler
from llm_server.protocol.endpoints import ENDPOINTS
from llm_server.protocol.errors import ApiError, MalformedOutput
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind
from llm_server.protocol.usage import Usage, tokens_generated_in
from llm_server.queue.costs import cost
from llm_server.queue.errors import QueueUnavailable
from llm_server.queue.link import Link
from llm_server.queue.messages import REASONING_NOT_RESUMED, End, Failure, MessageKind, Payload, Piece
from llm_server.queue.replies import ReplyChannel
from llm_server.settings.model import Timeouts
from llm_server.workers.faults import failure_for
from llm_server.workers.fitting import MOST_AMENDMENTS, amended, fitted, without_cache_counts
from llm_server.workers.parts import PartRelay
from llm_server.workers.pausing import PAUSED, Paused, WasteBudget, is_worth_keeping
from llm_server.workers.relay import Relay, read_choices
from llm_server.workers.served_backend import BACKEND_FAULTS, ServedBackend

log = logging.getLogger(__name__)

TOKENS_PER_CHARGE = 16
LONGEST_TRIAL_SECONDS = 30
SECONDS_TO_CLOSE_AFTER_END = 0.25


class Cancelled(Exception):
    """The front no longer wants the reply."""


class JobRunner:
    def __init__(self, job: bytes, backend: ServedBackend, channel: ReplyChannel, timeouts: Timeouts) -> None:
        self._job = job
        self._backend = backend
        self._channel = channel
        self._timeouts = timeouts
        self._started = time.monotonic()
        self._deadline = self._started + timeouts.first_token
        self._overdue = "first_token"
        self._payload = Payload("chat", b"")  # until the real one has been read
        self._body: Json = {}
        self._relay: Relay | None = None
        self._held: list[bytes] = []  # a plain reply's events, for the front in case it is interrupted
        self._parts: PartRelay | None = None
        self._uncounted = 0  # by how much the engine's count was last above one token an event
        self._awaits_whole_reply = False
        self._interruption: Exception | None = None
        self._calling: Any = None  # the greenlet, while it is talking to the backend

    @property
    def backend(self) -> ServedBackend:
        return self._backend

    @property
    def payload(self) -> Payload:
        return self._payload

    def interrupt(self, reason: Exception) -> None:
        """Hang up on the backend. Does not block."""
        if self._interruption is None:
            self._interruption = reason
            gevent.get_hub().loop.run_callback(lambda: self._calling is not None and self._calling.throw(reason))

    @property
    def backend_id(self) -> str:
        return self._backend.config.id

    @property
    def waste(self) -> WasteBudget:
        return self._backend.waste

    @property
    def is_ending(self) -> bool:
        return self._interruption is not None

    @property
    def is_offered(self) -> bool:
        return self._payload.pausable or (self._payload.background and self._payload.unseen)

    def can_be_continued(self) -> bool:
        """Whether another attempt could go on from what the engine has sent."""
        if self._relay is None or not self._relay.is_only_text:
            return False
        if not (self._relay.has_reasoned or self._payload.resumes_reasoning):
            return True
        has_own_prefill = self._body.get("continue_final_message") and not self._payload.resumes_reasoning
        return not has_own_prefill and bool(self._backend.reasoning and self._backend.reasoning.can_resume(self._body))

    def can_make_way(self) -> bool:
        """Whether the scheduler may have this slot for another job."""
        return self._can_pause() and (self._payload.background or not self._backend.waste.is_spent)

    def _can_pause(self) -> bool:
        payload, relay = self._payload, self._relay
        if self._calling is None or self.is_ending or not self.is_offered or (relay and relay.is_whole):
            return False
        if payload.background and payload.unseen:
            return ENDPOINTS[payload.kind].generates_text
        if payload.kind not in (self._backend.facts.continues or ()):
            return False
        if relay and relay.tokens >= (self._body.get("max_tokens") or self._body.get("max_completion_tokens") or inf):
            return False  # only its ending is missing
        # A single token would be hard to tell from an engine's echo of it.
        return relay is None or not relay.tokens or (relay.tokens > 1 and self.can_be_continued())

    def pause(self) -> bool:
        """Gives up the slot, so that the reply goes on later. Returns False if it cannot. Does not block."""

        def hang_up() -> None:
            if self._can_pause():  # more may have arrived meanwhile
                self._interruption = Paused()
                self._calling.throw(self._interruption)

        if can_pause := self._can_pause():
            gevent.get_hub().loop.run_callback(hang_up)
        return can_pause

    def _give_way(self) -> None:
        is_kept = bool(self._relay and self._relay.tokens) and (self._payload.stream or self._send_held())
        if not is_kept:
            self._note_waste()
        elif self._payload.stream:
            self._send_tally()
        usage = self._usage_so_far() if is_kept else Usage(self._payload.prompt_tokens)
        self._channel.finish(self._cost(usage), (MessageKind.ERROR, PAUSED.encode()))

    def _send_held(self) -> bool:
        if is_sent := bool(self._held) and self.can_be_continued():
            self._channel.send(MessageKind.DATA, b"".join(self._held))
            self._send_tally()
        return is_sent

    def _note_waste(self) -> None:
        if not self._payload.background:
            self._backend.waste.spend(time.monotonic() - self._started, self._backend.facts.slots or 1)

    def _cost(self, usage: Usage) -> float:
        return cost(Usage(0, usage.generated) if self._payload.resumed else usage)

    def watch(self, now: float) -> None:
        if now > self._deadline:
            seconds = getattr(self._timeouts, self._overdue)
            self.interrupt(TimeoutError(f"it was silent for {seconds:g} s (timeouts.{self._overdue})"))
        elif self._backend.is_gone(now):
            self.interrupt(BackendBroke("it went silent, and fails its health checks"))
        elif self._awaits_whole_reply:
            self._channel.charge(self._cost(self._usage_so_far()))

    def _read(self, data: bytes, pacer: Pacer) -> None:
        pacer.wait_for_turn(len(data))
        payload = Payload.decode(data)
        del data  # each copy of a large body goes as soon as the next is made
        self._body, self._payload = jsonio.loads(payload.body), payload._replace(body=b"")
        if len(payload.body) > HUGE_BYTES:
            pacer.wait_for_turn(len(payload.body))  # encoding it again is a turn's work too

    def run(self, link: Link, payload: bytes, pacer: Pacer) -> None:
        try:
            self._read(payload or link.take_blob(self._job.decode()), pacer)
            if not link.has_lease or self._backend.adapter is None:
                raise QueueUnavailable
            self._calling = gevent.getcurrent()
            self._backend.open_calls += 1
            try:
                if self._interruption:
                    raise self._interruption
                reply, usage = self._call_until_accepted(self._backend.adapter)
            finally:
                self._calling = None
                self._backend.open_calls -= 1
        except Paused:
            self._give_way()
        except Cancelled:
            self._channel.finish(self._cost(self._usage_so_far()))
        except QueueUnavailable:
            self._channel.finish(None, (MessageKind.LOST, b""))
        except BACKEND_FAULTS as error:
            self._fail(error)
        except Exception:
            log.exception("Job %s failed in the daemon", self._job.decode())
            failure = Failure(ApiError(502, "The backend's reply was unusable."))
            self._channel.finish(None, (MessageKind.ERROR, failure.encode()))
        else:
            seconds = time.monotonic() - self._started
            self._backend.job_succeeded(self._body["model"], seconds, 0 if self._parts else usage.generated)
            end = End(usage, reply if isinstance(reply, bytes) else jsonio.dumps(reply) if reply else b"")
            self._finish(self._cost(usage), (MessageKind.END, end.encode()))

    def _finish(self, total_cost: float, ending: Piece) -> None:
        if not (self._relay and self._relay.has_reasoned and self._backend.should_test_reasoning(self._body["model"])):
            self._channel.finish(total_cost, ending)
            return
        self._channel.send(*ending)
        try:
            self._backend.test_reasoning(self._body, LONGEST_TRIAL_SECONDS)
        finally:
            self._channel.finish(total_cost)

    def _call_until_accepted(self, adapter: Adapter) -> tuple[Json | bytes | None, Usage]:
        payload, context = self._payload, self._backend.context_of(self._body["model"])
        self._body = fitted(payload, self._body, adapter, context)
        amendments = 0
        while True:
            try:
                reply, usage = self._call(adapter, self._resumed() if payload.resumes_reasoning else self._body)
                break
            except ApiError as refusal:
                error, may_amend = adapter.explain(refusal), amendments < MOST_AMENDMENTS and not self._has_output
                if not may_amend or (body := amended(error, payload, self._body, adapter, context)) is None:
                    raise error from None
                self._body, amendments = body, amendments + 1
        if payload.cache_salt and not adapter.salts_cache and not isinstance(reply, bytes):
            return without_cache_counts(reply), usage._replace(cached=0)
        return reply, usage

    def _resumed(self) -> Json:
        forms = self._backend.reasoning if self._backend.continues_chats else None
        if forms is None or (body := forms.resumed(self._body)) is None:
            message = (
                "The backend failed. The reply cannot be continued, because this model cannot resume its reasoning."
            )
            raise ApiError(502, message, REASONING_NOT_RESUMED)
        return body

    @property
    def _has_output(self) -> bool:
        return bool(self._relay and self._relay.events)

    def _call(self, adapter: Adapter, body: Json) -> tuple[Json | bytes | None, Usage]:
        """Returns the plain reply, the end of its parts, or a stream's usage chunk."""
        kind = self._payload.kind
        reply: Json | None
        if not ENDPOINTS[kind].generates_text:
            return self._relay_parts(adapter)
        if self._payload.stream:
            reply = self._stream(adapter, body, None).usage_chunk
        elif adapter.can_stream(body) and (
            adapter.always_streams or is_worth_keeping(self._payload, is_alone=self._backend.open_calls == 1)
        ):
            assembler = Assembler(kind)
            assembler.add(self._stream(adapter, body, assembler).usage_chunk or {})
            reply = assembler.reply()
            reply.setdefault("usage", self._usage_so_far().openai_form())
            return reply, self._usage_so_far()
        else:
            reply = self._whole_reply(adapter, kind, body)
        return reply, Usage.reported_in(reply) or self._usage_so_far()

    def _relay_parts(self, adapter: Adapter) -> tuple[bytes, Usage]:
        self._deadline, self._overdue = self._started + self._timeouts.plain_reply, "plain_reply"
        self._parts, self._awaits_whole_reply = PartRelay(self._payload, self._channel, self._note_output), True
        return self._parts.run(adapter, self._body)

    def _note_output(self) -> None:
        self._backend.last_output = time.monotonic()

    def _whole_reply(self, adapter: Adapter, kind: Kind, body: Json) -> Json:
        self._deadline, self._overdue = self._started + self._timeouts.plain_reply, "plain_reply"
        self._awaits_whole_reply = True
        reply = adapter.reply(kind, body)
        self._backend.last_output = time.monotonic()
        read_choices(reply)
        if not isinstance(reply.get("choices"), list):
            raise MalformedOutput("the reply has no results")
        reply["id"] = self._payload.reply_id
        reply["model"] = self._payload.shown_model
        return reply

    def _stream(self, adapter: Adapter, body: Json, assembler: Assembler | None) -> Relay:
        payload, backend, send, data = self._payload, self._backend, self._channel.send, MessageKind.DATA
        running = adapter.running_usage
        keep_usage = bool((running or CONTINUOUS_USAGE).is_on(body))
        relay = self._relay = Relay(payload.reply_id, payload.shown_model, payload.sequences, running, keep_usage)
        next_charge, silence = 2 if running else TOKENS_PER_CHARGE, self._timeouts.between_tokens
        is_rereading = payload.resumed
        with contextlib.closing(adapter.stream(payload.kind, body)) as stream:
            try:
                for received in stream:
                    backend.last_output = now = time.monotonic()
                    events = relay.feed(received)
                    if relay.events > 1:  # the first may be a role chunk that is sent before the prompt is read
                        self._deadline, self._overdue = now + silence, "between_tokens"
                        if is_rereading:
                            is_rereading = False
                            self._note_waste()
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
        return relay

    def _account(self, relay: Relay) -> int:
        """Charges the reply so far. Returns after how many events to do so again: at once, if they hide tokens."""
        usage = self._usage_so_far()
        uncounted, self._uncounted = self._uncounted, usage.generated - relay.tokens
        if self._payload.stream and (uncounted != self._uncounted or relay.events < TOKENS_PER_CHARGE):
            self._send_tally()
        if relay.events >= TOKENS_PER_CHARGE or self._uncounted:
            self._channel.charge(self._cost(usage))
        return TOKENS_PER_CHARGE if uncounted == self._uncounted else 1

    def _send_tally(self) -> None:
        if self._relay and (counted := self._relay.counted()):
            self._channel.send(MessageKind.TALLY, End(counted, b"").encode())

    def _usage_so_far(self) -> Usage:
        if self._parts:
            return self._parts.usage_so_far()
        if reported := Usage.reported_in(self._relay.usage_chunk if self._relay else None):
            return reported
        if self._relay and (counted := self._relay.counted()):
            return counted
        generated = self._relay.tokens if self._relay else 0
        if self._awaits_whole_reply:
            seconds, pace = time.monotonic() - self._started, self._backend.tokens_per_second
            generated = tokens_generated_in(seconds, pace, self._payload.max_tokens) * self._payload.sequences
        return Usage(self._payload.prompt_tokens, generated, estimated=True)

    def _fail(self, fault: Exception) -> None:
        has_output = self._has_output
        if self._payload.stream:
            self._send_tally()
        failure = failure_for(fault, has_output, self._backend.has_died)
        piece = (MessageKind.ERROR, failure.encode())
        total = self._cost(self._usage_so_far()) if has_output or isinstance(fault, TimeoutError) else 0
        self._awaits_whole_reply = False
        if failure.cause == "broken":
            self._send_held()
        if failure.error.status == 404:
            self._backend.recognise_again()
        if failure.error.status < 500 or failure.error.code == REASONING_NOT_RESUMED:
            self._channel.finish(total, piece)
            return
        self._channel.send(*piece)  # first, so that the client's next attempt does not wait for a trial
        trial_seconds = min(self._timeouts.first_token, LONGEST_TRIAL_SECONDS)
        try:
            self._backend.job_failed(fault, self._payload.kind, self._body["model"], trial_seconds)
        finally:
            self._channel.finish(total)
