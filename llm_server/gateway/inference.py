"""A request's life: one loop of attempts, from its admission to a whole reply or an explicit error."""

import string
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from typing import Literal
from urllib.parse import quote

import gevent

from llm_server.accounts.limits import Rate, metered, price_of
from llm_server.gateway import fallback, refusals
from llm_server.gateway.attempt import Attempt, AttemptFailed, KeepAlive, KeepAliveClock, Wait, lost
from llm_server.gateway.continuation import Transcript
from llm_server.gateway.endings import ending_of, estimated_usage, result_of, with_estimated_cache
from llm_server.gateway.held_parts import Parts
from llm_server.gateway.live_catalog import LiveCatalog
from llm_server.gateway.next_step import Fail, Finish, Setbacks, Situation, next_step
from llm_server.gateway.prepare import Plan, PreparedRequest
from llm_server.gateway.splice import EchoInDoubt, Splice
from llm_server.protocol import jsonio
from llm_server.protocol.assemble import assemble
from llm_server.protocol.errors import ApiError, MalformedOutput
from llm_server.protocol.jsonio import Json
from llm_server.protocol.support import LEFT_OUT_HEADER, is_left_out
from llm_server.protocol.usage import Usage
from llm_server.queue.connection import QueueOutOfMemory, QueueUnavailable
from llm_server.queue.front_client import JobQueue
from llm_server.queue.messages import End, Failure, MessageKind
from llm_server.scheduler.backends import BackendState
from llm_server.scheduler.limits import quotas_among
from llm_server.scheduler.overlaps import Overlap
from llm_server.telemetry.outcome import Outcome, Timeline, Traits
from llm_server.telemetry.traces import Trace

SECONDS_BETWEEN_TRIES = 0.25  # while Redis is away or out of memory
SECONDS_TO_HEAR_OF_A_REFUSAL = 1
SECONDS_WORTH_EXPLAINING = 0.1
HOPELESS_TIMEOUTS = 1.5  # times timeouts.queue: an expected wait is rough, so it must be well beyond that

_PLAIN_IN_A_HEADER = " " + string.punctuation.replace("%", "")
_DATA = MessageKind.DATA  # looked up once, since it is needed for every token

# new -> waiting -> running -> ended, and from running through retrying to waiting again. Any may lead to ended.
Status = Literal["new", "waiting", "running", "retrying", "ended"]
Stream = Generator[bytes | KeepAlive, None, None]


class Inference:
    """One request. Use `events()` if it is streamed, or else `reply()`, and always `close()` it."""

    def __init__(
        self,
        queue: JobQueue,
        catalog: LiveCatalog,
        request_id: str,
        prepared: PreparedRequest,
        on_close: Callable[[Outcome], None],
        tag: str = "",
    ) -> None:
        self.id = request_id
        self.tag = tag  # a name that the client gave it, to stop it by
        self.client_request_id: str | None = None
        self.may_truncate = False  # a prompt that proves too long is then shortened, and not refused
        self.on_start: Callable[[], None] | None = None  # called whenever it gets a slot
        self.headers: dict[str, str] = {}
        self.rate: Rate | None = None  # set once it has been counted against one
        self.timeline = Timeline()
        self.trace = Trace({}, None)
        self.attempt: Attempt | None = None  # None before the first, and between two
        self.transcript = Transcript()
        self.parts = Parts()
        self.usage: Usage | None = None  # of the whole reply, once that has ended
        self.has_had_slot = False  # for its present model, whose quotas have therefore let it in
        self._queue = queue
        self._catalog = catalog
        self._on_close: Callable[[Outcome], None] | None = on_close
        self._plan = Plan(prepared, prepared.requirements)
        self._jobs = 0  # that it has made, here or on another front
        self._setbacks = Setbacks()
        self._error: ApiError | None = None
        self._ending = b""  # the plain reply, or the backend's usage chunk
        self._draft: list[bytes] = []  # the events of a plain reply that is being continued
        self._wait_deadline = self.timeline.arrived + prepared.settings.timeouts.queue
        self._keep_alives = KeepAliveClock()
        self._overlap, self._calls_tool, self._is_deferred = Overlap(), False, False
        self._backend: BackendState | None = None  # of its last attempt, or else the last that wrote any of its reply

    @property
    def prepared(self) -> PreparedRequest:
        return self._plan.prepared

    @property
    def status(self) -> Status:
        if self._error or self.usage is not None:
            return "ended"
        if self.attempt is None or self.attempt.submitted_at is None:
            return "retrying" if self._jobs else "new"
        return "waiting" if self.attempt.started_at is None else "running"

    @property
    def _has_started_before(self) -> bool:
        return self.has_had_slot or not self.transcript.is_empty

    # What a dialect calls

    def submit(self) -> None:
        """Queues the request, unless that has been done. Raises ApiError if it is refused at once."""
        if self._jobs:
            return
        try:
            attempt = self._new_attempt()
            if refusal := self._error or self._reason_to_stop_waiting(attempt, self.timeline.arrived):
                raise refusal
            try:
                attempt.submit(self.transcript, is_first=True, has_started_before=False)
            except QueueUnavailable as error:
                raise refusals.queue_unavailable(error) from None
            finally:
                self.rate = attempt.rate
                for rate in filter(None, (attempt.rate, attempt.token_rate)):
                    self.headers |= rate.headers()
        except ApiError as error:
            self.abort(error)
            raise

    def confirm_admission(self) -> None:
        """For a caller who will not be there to hear of it: raises ApiError if the scheduler refuses it at once."""
        self.submit()
        is_waiting = (attempt := self.attempt) and self._queue.places([attempt.id])
        if attempt and not is_waiting and attempt.mailbox.peek(SECONDS_TO_HEAR_OF_A_REFUSAL) is MessageKind.SHED:
            attempt.next_piece()

    def resume(self, events: bytes) -> None:
        """Carries on a request that another front admitted, and of whose reply it had sent `events`."""
        self._jobs = 1
        if events:
            self.transcript.add(events)

    def events(self, first_keep_alive: float, keep_alive_every: float) -> Stream:
        """Runs of whole OpenAI events, without the usage chunk or the end marker. Raises ApiError."""
        self._keep_alives = KeepAliveClock(self.timeline.arrived + first_keep_alive, keep_alive_every)
        return self._run()

    def reply(self) -> bytes:
        """The whole OpenAI reply as JSON. Raises ApiError."""
        for _ in self._run_plain():
            pass
        return b"".join([*self.parts.take(), self._ending])

    def reply_in_parts(self) -> Iterator[bytes]:
        """The reply as it comes. A small JSON reply comes in one piece. Raises ApiError."""
        self.parts.holds_all = False
        yield from self._run_plain()
        yield b"".join([*self.parts.take(), self._ending])

    def usage_chunk(self) -> Json:
        assert self.usage is not None
        prepared = self.prepared
        kind = "chat.completion.chunk" if prepared.request.kind == "chat" else "text_completion"
        chunk: Json = {
            "id": prepared.reply_id,
            "object": kind,
            "created": prepared.created,
            "model": prepared.shown_model,
        }
        chunk |= jsonio.loads(self._ending or b'{"choices":[]}')
        is_right = (reported := Usage.reported_in(chunk)) and reported[:-1] == self.usage[:-1]  # but for hidden_cached
        return chunk if is_right else chunk | {"usage": self.usage.openai_form()}

    # The loop

    def _run_plain(self) -> Iterator[bytes]:
        """Yields any parts. A reply that was interrupted arrives as events instead, and is put together here."""
        for item in self._run():
            if isinstance(item, bytes) and self.transcript.is_empty:
                yield item
            elif isinstance(item, bytes):
                self._draft.append(item)
        if self._draft:
            self._ending = jsonio.dumps(assemble(self.prepared.request.kind, self._draft, self.usage_chunk()))

    def _run(self) -> Stream:
        try:
            self.submit()
            failure = (yield from self._follow(self.attempt)) if self.attempt else lost()  # as another front's was
            while failure:
                step = next_step(failure, self._end_attempt(failure), self._catalog.current)
                if isinstance(step, Fail):
                    raise step.error
                if isinstance(step, Finish):
                    yield from filter(None, [step.last_events])
                    self.usage = step.usage
                    return
                self._plan, self._setbacks, self.attempt = step.plan, step.setbacks, None
                self.transcript.starts_over |= step.transcript == "rewrite"
                self.parts.start_over()
                if step.transcript == "drop":
                    self._drop_reply()
                failure = yield from self._try_again(step.after_seconds)
        except ApiError as error:
            self._error = error
            raise

    def _new_attempt(self) -> Attempt:
        if model := self._substitute():
            self._settle(Usage(), 0)  # the other model has its own price and limits, which must let it in afresh
            self.has_had_slot, self._overlap = False, Overlap()
            prepared = fallback.with_model(self.prepared, model, self._catalog)
            self._plan = Plan(prepared, prepared.requirements)
            self._drop_reply()
        if self.transcript.is_empty:  # nothing that an earlier backend wrote is kept
            self.headers.pop("X-Hosted-By", None)
        self._jobs += 1
        self.attempt = Attempt(self._queue, self._catalog, f"{self.id}.{self._jobs}", self._plan, self._fell_behind)
        self.attempt.traced = self.trace.begin_attempt()
        return self.attempt

    def _try_again(self, after_seconds: float) -> Generator[bytes | KeepAlive, None, Failure | None]:
        """A Redis that is out of memory gets as long to recover as one that is away."""
        timeouts, began = self.prepared.settings.timeouts, time.monotonic()
        if self._has_started_before:
            self._wait_deadline = began + after_seconds + timeouts.queue
        gevent.sleep(after_seconds)
        problem = QueueUnavailable()
        while not self._error:
            if self._queue.wait_until_connected(SECONDS_BETWEEN_TRIES):
                try:
                    (attempt := self._new_attempt()).submit(self.transcript, False, self._has_started_before)
                except QueueOutOfMemory as error:
                    problem = error
                    gevent.sleep(SECONDS_BETWEEN_TRIES)
                except QueueUnavailable:
                    return lost()
                else:
                    self.timeline.add_waits({"paused" if self._plan.paused_on else "down": time.monotonic() - began})
                    return (yield from self._follow(attempt))
            if time.monotonic() > began + after_seconds + timeouts.outage:
                raise refusals.queue_unavailable(problem)
            if self._keep_alives.is_due(time.monotonic()):
                yield KeepAlive(Wait("down"))
        raise self._error

    def _follow(self, attempt: Attempt) -> Generator[bytes | KeepAlive, None, Failure | None]:
        """Yields what an attempt brings. Returns how it failed, or None once the reply is whole."""
        transcript, timeline = self.transcript, self.timeline
        splice = None if transcript.is_empty else Splice(transcript, self.prepared.request)
        try:
            while True:
                kind, data = attempt.next_piece(self.on_start)
                if kind is _DATA:
                    if splice and not (data := splice.trim(data)):
                        continue
                    if timeline.first_token_seconds is None:
                        timeline.first_token_seconds = time.monotonic() - timeline.arrived
                        self._note_start(attempt)
                    self._keep_alives.is_quiet = False
                    transcript.add(data)
                    yield data
                elif kind is MessageKind.PARTIAL_USAGE:
                    (splice or transcript).count(End.decode(data).usage)
                elif kind is MessageKind.KEEP_ALIVE:
                    self._note_start(attempt)
                    yield KeepAlive(attempt.wait() if attempt.is_waiting else None)
                elif kind is MessageKind.PART:
                    self._note_start(attempt)
                    yield from self.parts.add(data)
                elif kind is MessageKind.MEDIA_TYPE:
                    self.parts.media_type = data.decode()
                else:
                    usage, self._ending, self._calls_tool = End.decode(data)
                    self.usage = splice.whole_usage(usage) if splice else usage
                    return None
        except AttemptFailed as failed:
            return failed.failure
        except EchoInDoubt:
            return lost()._replace(cause="in_doubt")
        except MalformedOutput as error:
            raise ApiError(502, f"The backend failed: {error}.", "backend_failed") from None
        finally:
            self._note_start(attempt)
            attempt.close()

    def _end_attempt(self, failure: Failure) -> Situation:
        if self.attempt:
            self.attempt.close()
            self._note_ending(self.attempt, failure.error, failure.cause)
        has_events = not (self.transcript.is_empty or self._draft)
        seen: Literal["nothing", "events", "parts"] = "events" if has_events else "nothing"
        backend = self.attempt.backend if self.attempt else ""
        seen = "parts" if self.parts.has_begun else seen
        age = time.monotonic() - self.timeline.arrived
        return Situation(self._plan, backend, self._setbacks, self.transcript, seen, self.may_truncate, age)

    def _drop_reply(self) -> None:
        self.transcript, self._draft = Transcript(), []

    def _substitute(self) -> str | None:
        is_unseen = self.transcript.is_empty or self._draft
        return fallback.substitute_for(self.prepared, self._catalog) if is_unseen else None

    def _note_start(self, attempt: Attempt) -> None:
        self.has_had_slot |= attempt.started_at is not None
        if (backend := attempt.served_by) and backend.hosted:
            self.headers["X-Hosted-By"] = quote(backend.name, safe=_PLAIN_IN_A_HEADER)
        if backend and self.prepared.optional_fields:
            self._name_left_out(backend)
        if self.timeline.first_slot_seconds is None and attempt.started_at is not None:
            seconds = self.timeline.first_slot_seconds = attempt.started_at - self.timeline.arrived
            self.headers["X-Queue-Wait-Ms"] = str(round(seconds * 1000))
            if seconds >= SECONDS_WORTH_EXPLAINING:
                waits = Counter(self.timeline.waits) + Counter(attempt.waits(attempt.started_at))
                self.headers["X-Queue-Waits"] = ", ".join(f"{why}={each:.3f}" for why, each in waits.most_common())

    def _name_left_out(self, backend: BackendState) -> None:
        prepared = self.prepared
        lacks, kind = backend.lacks.get(prepared.requirements.model, ()), prepared.request.kind
        left_out = [
            name for name in prepared.optional_fields if name in lacks or is_left_out(backend.engine, kind, name)
        ]
        self.headers.pop(LEFT_OUT_HEADER, None)
        if left_out:
            self.headers[LEFT_OUT_HEADER] = ", ".join(left_out)

    def _note_ending(self, attempt: Attempt, error: ApiError | None, cause: str = "") -> None:
        if attempt.is_noted:
            return
        attempt.is_noted, backend = True, attempt.served_by
        self._backend = backend or (None if self.transcript.is_empty else self._backend)
        self.timeline.add_waits(attempt.waits(time.monotonic()))
        self._overlap = attempt.overlap or self._overlap
        if cause != "moved":  # it has only waited, and waits on
            ending = ending_of(error, cause)
            self.timeline.add_attempt(backend.name if backend else None, attempt.started_at, ending)
            self.trace.end_attempt(self.timeline.attempts[-1])

    # What other greenlets call. None of it blocks

    def tick(self, now: float) -> None:
        """Checks deadlines and keep-alives. It is called a few times a second, so that a wait needs no timer."""
        if (attempt := self.attempt) is None or (status := self.status) not in ("waiting", "running"):
            return
        if status == "waiting" and self._substitute():
            moved = Failure(ApiError(503, "A fallback answers in its model's place."), "moved")
            attempt.mailbox.post(MessageKind.ERROR, moved.encode())
        elif status == "waiting" and (reason := self._reason_to_stop_waiting(attempt, now)):
            self.abort(reason)
        elif self._keep_alives.is_due(now):
            attempt.mailbox.post(MessageKind.KEEP_ALIVE)

    def _reason_to_stop_waiting(self, attempt: Attempt, now: float) -> ApiError | None:
        settings = self.prepared.settings
        if refusal := self._catalog.outage_refusal(self._plan.requirements, settings, now):
            return refusal
        if now > self._wait_deadline:
            seconds = attempt.estimated_wait(attempt.position)
            return attempt.rate_refusal() or refusals.waited_too_long(settings, attempt.reason, seconds)
        expected = attempt.place.seconds if attempt.place and self.transcript.is_empty else None
        if expected and expected > HOPELESS_TIMEOUTS * settings.timeouts.queue:
            return refusals.no_room_in_time(settings, expected)
        return None

    def abort(self, reason: ApiError) -> None:
        """Frees the slot now, and ends the request with `reason`."""
        if self.status != "ended":
            self._error = reason
            if self.attempt:
                self.attempt.close()
                self.attempt.mailbox.abort(reason)

    def hand_over(self, reason: ApiError, is_deferred: bool = True) -> None:
        """Aborts it and counts no tokens. One that `is_deferred` is made again, and that request reports it whole."""
        self.abort(reason)
        self.usage, self._is_deferred = Usage(), is_deferred

    def _fell_behind(self) -> None:
        self.abort(ApiError(408, "The client read the reply too slowly, and fell over 8 MB behind.", "slow_client"))

    def close(self, undelivered: ApiError | None = None) -> None:
        """Ends the request and reports its outcome. `undelivered` says why the reply did not reach the client."""
        report, self._on_close = self._on_close, None
        if report is None:
            return
        if self.status != "ended":
            self.abort(undelivered or refusals.client_left())
        self._error = self._error or undelivered
        if self.attempt:
            self._note_start(self.attempt)
            self._note_ending(self.attempt, self._error)
        outcome = self._outcome()
        self._settle(outcome.usage, outcome.cost)  # before it is counted here, or Redis could hear of it twice
        report(outcome)
        self.trace.end(outcome)
        self.attempt = self.on_start = None  # they refer back to this inference, which would keep the body alive
        if self._error:
            self._error.drop_frames()

    def _settle(self, usage: Usage, cost: int) -> None:
        if quotas := quotas_among(self.prepared.limits):
            self._queue.settle(self.id, quotas, metered(usage, cost))

    def _outcome(self) -> Outcome:
        prepared, attempt, error, timeline = self.prepared, self.attempt, self._error, self.timeline
        catalog, result = self._catalog.current, result_of(error, self.transcript)
        backend, started_at = self._backend, attempt.started_at if attempt else None
        seen = self.usage or estimated_usage(prepared, result, started_at, self.transcript, self.parts, catalog)
        usage = with_estimated_cache(seen, prepared, self._overlap)
        return Outcome(
            id=self.id,
            caller=prepared.caller,
            model=prepared.requirements.model,
            backend=backend.name if backend else None,
            joined=backend.joined if backend else "",
            result=result,
            status=error.status if error else 200,
            code=error.code if error else None,
            attempts=self._setbacks.attempts,
            wait_seconds=timeline.first_slot_seconds,
            pauses=self._setbacks.pauses,
            first_token_seconds=timeline.first_token_seconds if prepared.request.stream else None,
            seconds=time.monotonic() - timeline.arrived,
            usage=usage,
            is_cached_estimated=usage.cached > seen.cached,
            cost=price_of(prepared.requirements.model, prepared.settings).of(usage),
            client_request_id=self.client_request_id,
            timeline=timeline,
            batch=self.tag if prepared.requirements.is_batch else None,
            traits=self._traits(),
            is_deferred=self._is_deferred,
        )

    def _traits(self) -> Traits:
        prepared, caller = self.prepared, self.prepared.caller
        size = prepared.prefixes[-1][1] if prepared.prefixes else 0
        return Traits(
            account=caller.principal.account,
            weight=caller.weight,
            most_running=(caller.limits.get("simultaneous_requests"), caller.user_limits.simultaneous_requests),
            cache="site" if not prepared.cache_salt else "group" if caller.shares_cache else "person",
            cache_tokens=prepared.cache_tokens,
            prompt_bytes=size,
            opening_bytes=min(size, prepared.opening_bytes),
            shares_with=self._overlap.request,
            shared_bytes=self._overlap.bytes,
            is_pausable=prepared.pausable,
            calls_tool=self._calls_tool,
        )
