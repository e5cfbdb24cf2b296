"""A request's life: one loop of attempts, from admission to a whole reply or an explicit error."""

import dataclasses
import itertools
import string
import time
from collections.abc import Callable, Generator, Iterator
from urllib.parse import quote

import gevent

from llm_server.front import refusals
from llm_server.front.inference import fallback, truncation
from llm_server.front.inference.admission import Admission
from llm_server.front.inference.attempt import Attempt, AttemptFailed, lost
from llm_server.front.inference.continuation import Transcript
from llm_server.front.inference.endings import ending_of, estimated_usage, result_of
from llm_server.front.inference.keep_alive import KeepAlive, KeepAliveClock, keep_alive_for
from llm_server.front.inference.outcome import Outcome
from llm_server.front.inference.parts import Parts
from llm_server.front.inference.pauses import MAX_PAUSES
from llm_server.front.inference.prepare import PreparedRequest
from llm_server.front.inference.retries import Retries
from llm_server.front.inference.seam import EchoInDoubt, Seam
from llm_server.front.inference.timeline import Timeline
from llm_server.front.live_catalog import LiveCatalog
from llm_server.protocol import jsonio
from llm_server.protocol.assemble import assemble
from llm_server.protocol.errors import ApiError, MalformedOutput, is_overflow
from llm_server.protocol.jsonio import Json
from llm_server.protocol.usage import Usage
from llm_server.queue.errors import QueueOutOfMemory, QueueUnavailable
from llm_server.queue.front_client import JobQueue
from llm_server.queue.messages import REASONING_NOT_RESUMED, End, MessageKind, Verdict

SECONDS_BETWEEN_TRIES = 0.25  # while Redis is away or out of memory
_PLAIN_IN_A_HEADER = " " + string.punctuation.replace("%", "")
_DATA = MessageKind.DATA  # looked up once, since it is needed for every token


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
        self.prepared = prepared
        self.tag = tag  # a name that the client gave it, to stop it by
        self.client_request_id: str | None = None
        self.may_truncate = False  # a prompt that proves too long is then shortened, and not refused
        self.headers: dict[str, str] = {}
        self.transcript = Transcript()
        self.parts = Parts()
        self.usage: Usage | None = None  # of the whole reply, once that has ended
        self.attempt: Attempt | None = None
        self.admission: Admission | None = None
        self.verdict: Verdict | None = None  # the queue's answer to the first attempt
        self._queue = queue
        self._catalog = catalog
        self._on_close = on_close
        self._ending = b""  # the plain reply, or the backend's usage chunk
        self._draft: list[bytes] = []  # the events of a plain reply that is being continued
        self._retries = Retries()
        self._error: ApiError | None = None
        self._is_admitted = self._has_waited_for_admission = False
        self._was_taken_over = False
        self._is_closed = False
        self.arrived = time.monotonic()
        self._timeline = Timeline(self.arrived)
        self._wait_deadline = self.arrived + prepared.settings.timeouts.queue
        self._wait_seconds: float | None = None
        self._first_token_seconds: float | None = None
        self._keep_alives = KeepAliveClock()

    def resume(self, events: bytes) -> None:
        """Carries on a request that another front admitted, and of whose reply it had sent `events`."""
        self._is_admitted = self._was_taken_over = True
        if events:
            self.transcript.add(events)

    def events(self, first_keep_alive: float, keep_alive_every: float) -> Generator[bytes | KeepAlive, None, None]:
        """Runs of whole OpenAI events, without the usage chunk or the end marker. Raises ApiError."""
        self._keep_alives = KeepAliveClock(self.arrived + first_keep_alive, keep_alive_every)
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

    def _run_plain(self) -> Iterator[bytes]:
        """Yields any parts. A reply that was interrupted arrives as events instead, and is put together here."""
        for item in self._run():
            if isinstance(item, bytes) and self.transcript.is_empty:
                yield item
            elif isinstance(item, bytes):
                self._draft.append(item)
        if self._draft:
            self._ending = jsonio.dumps(assemble(self.prepared.request.kind, self._draft, self.usage_chunk()))

    def _start_over_unless_continuable(self, failure: AttemptFailed) -> None:
        """Nobody has seen the start of a plain reply, so it may be dropped."""
        prepared, transcript = self.prepared, self.transcript
        continuing = dataclasses.replace(prepared.requirements, continues=prepared.request.kind)
        is_allowed = transcript.tokens and (prepared.settings.failover or failure.cause == "paused")
        is_allowed = is_allowed and failure.error.code != REASONING_NOT_RESUMED
        if not is_allowed or transcript.obstacle(prepared.request) or not self._catalog.current.placement(continuing):
            self.transcript, self._draft = Transcript(), []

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
        return chunk if Usage.reported_in(chunk) == self.usage else chunk | {"usage": self.usage.openai_form()}

    def _run(self) -> Generator[bytes | KeepAlive, None, None]:
        request, requirements = self.prepared.request, self.prepared.requirements
        try:
            if self.admission:
                yield from self._wait_for_admission(self.admission)
            for number in itertools.count(1):
                if model := self._substitute():
                    self.prepared = fallback.with_model(self.prepared, model)
                    self.transcript, self._draft = Transcript(), []
                    request, requirements = self.prepared.request, self.prepared.requirements
                if self.transcript.is_empty:  # nothing that an earlier backend wrote is kept
                    self.headers.pop("X-Hosted-By", None)
                job_id = f"{self.id}.{number}"
                attempt = Attempt(self._queue, self._catalog, self.prepared, job_id, requirements, self._overflow)
                self.attempt = attempt
                try:
                    if self._was_taken_over:
                        self._was_taken_over = False
                        raise lost()  # as the other front's attempt was
                    if self._is_admitted:
                        yield from self._resubmit(attempt)
                    else:
                        self._admit(attempt)
                    yield from self._follow(attempt)
                    return
                except AttemptFailed as failure:
                    failed = failure
                    if failure.error.code == REASONING_NOT_RESUMED and self.transcript.has_only_reasoned:
                        failed, self.transcript.starts_over = AttemptFailed(failure.error, "lost"), True
                except EchoInDoubt:
                    failed, self.transcript.starts_over = lost(), True
                finally:
                    attempt.close()
                if failed.cause == "handed_back":  # nothing has happened to it, so it only waits on
                    continue
                self._note_ending(attempt, failed.error, failed.cause)
                if self.parts.has_begun:
                    raise failed.error
                self.parts.start_over()
                if is_overflow(failed.error) and self._shorten_prompt():
                    request, requirements = self.prepared.request, dataclasses.replace(requirements, least_context=0)
                    continue
                if not self.transcript.is_empty and (yield from self._end_if_nothing_is_missing()):
                    return
                if self._draft:
                    self._start_over_unless_continuable(failed)
                self._retries.allow_or_raise(failed, attempt, self.transcript, self.prepared)
                if self._retries.pauses >= MAX_PAUSES and not self.prepared.background:
                    self.prepared = self.prepared._replace(pausable=False)
                continues = request.kind if self.transcript.tokens and not self.transcript.has_only_reasoned else ""
                failed_on = "" if failed.cause in ("lost", "paused") else attempt.backend
                paused_on = attempt.backend if failed.cause == "paused" else ""
                requirements = dataclasses.replace(
                    requirements, continues=continues, failed_on=failed_on, paused_on=paused_on
                )
                self._retries.require_backend(failed, requirements, self._catalog.current)
                yield from self._back_off(self._retries.back_off_seconds(failed, requirements, self._catalog.current))
        except ApiError as error:
            self._error = error
            raise

    def _shorten_prompt(self) -> bool:
        may_cut = self.may_truncate and self._first_token_seconds is None and self._retries.cuts < truncation.MAX_CUTS
        if not may_cut or (shorter := truncation.shortened(self.prepared)) is None:
            return False
        self.prepared = shorter
        self._retries.cuts += 1
        return True

    def _substitute(self) -> str | None:
        is_unseen = self.transcript.is_empty or self._draft
        return fallback.substitute_for(self.prepared, self._catalog) if is_unseen else None

    def _wait_for_admission(self, admission: Admission) -> Iterator[KeepAlive]:
        """Once it is waiting, it outlasts an outage of Redis, as it would in the queue."""
        while not self._error:
            try:
                if admission.is_granted():
                    return
            except QueueUnavailable as error:
                if not self._has_waited_for_admission:
                    raise refusals.queue_unavailable(error) from None
                yield from self._back_off(SECONDS_BETWEEN_TRIES)
            if time.monotonic() > self._wait_deadline:
                raise refusals.waited_too_long(self.prepared.settings, 1)
            admission.wait()
            self._has_waited_for_admission = True
            if self._keep_alives.is_due(time.monotonic()):
                yield KeepAlive()

    def _admit(self, attempt: Attempt) -> None:
        prepared = self.prepared
        if refusal := self._error or attempt.check_wait(self.arrived, self._wait_deadline):
            raise refusal
        try:
            verdict = attempt.submit(prepared.request.content, is_admitted=False, has_had_turn=False)
        except QueueUnavailable as error:
            refusal = refusals.queue_unavailable(error)
            raise (AttemptFailed(refusal, "lost") if self._has_waited_for_admission else refusal) from None
        self.verdict = verdict
        self.headers |= refusals.rate_headers(verdict, prepared.caller)
        if not verdict.is_accepted:
            raise refusals.over_limit(verdict, prepared.caller, prepared.settings, attempt.seconds_until_turn(1))
        self._is_admitted = True

    def _resubmit(self, attempt: Attempt) -> Iterator[KeepAlive]:
        """A Redis that is out of memory gets as long to recover as one that is away."""
        timeouts, began = self.prepared.settings.timeouts, time.monotonic()
        if has_had_turn := self._wait_seconds is not None:
            self._wait_deadline = began + timeouts.queue
        request = self.prepared.request
        body = request.content if self.transcript.is_empty else self.transcript.continued(request)
        prefill = None if self.transcript.is_empty else self.transcript.prefill(request)
        while not self._error:
            try:
                attempt.submit(body, is_admitted=True, has_had_turn=has_had_turn, prefill=prefill)
                return
            except QueueOutOfMemory as error:
                if time.monotonic() > began + timeouts.outage:
                    raise refusals.queue_unavailable(error) from None
            except QueueUnavailable:
                raise lost() from None
            gevent.sleep(SECONDS_BETWEEN_TRIES)
            if self._keep_alives.is_due(time.monotonic()):
                yield KeepAlive()
        raise self._error

    def _follow(self, attempt: Attempt) -> Iterator[bytes | KeepAlive]:
        transcript = self.transcript
        seam = None if transcript.is_empty else Seam(transcript, self.prepared.request)
        try:
            while True:
                kind, data = attempt.next_piece()
                if kind is _DATA:
                    if seam and not (data := seam.trim(data)):
                        continue
                    if self._first_token_seconds is None:
                        self._first_token_seconds = time.monotonic() - self.arrived
                        self._note_start(attempt)
                    self._keep_alives.is_quiet = False
                    transcript.add(data)
                    yield data
                elif kind is MessageKind.TALLY:
                    (seam or transcript).count(End.decode(data).usage)
                elif kind is MessageKind.KEEP_ALIVE:
                    self._note_start(attempt)
                    yield keep_alive_for(attempt)
                elif kind is MessageKind.PART:
                    self._note_start(attempt)
                    yield from self.parts.add(data)
                elif kind is MessageKind.MEDIA_TYPE:
                    self.parts.media_type = data.decode()
                else:
                    usage, self._ending = End.decode(data)
                    self.usage = seam.whole_usage(usage) if seam else usage
                    return
        except MalformedOutput as error:
            raise ApiError(502, f"The backend failed: {error}.", "backend_failed") from None
        finally:
            self._note_start(attempt)

    def _note_start(self, attempt: Attempt) -> None:
        if (backend := self._catalog.current.backends.get(attempt.backend)) and backend.hosted:
            self.headers["X-Hosted-By"] = quote(backend.name, safe=_PLAIN_IN_A_HEADER)
        if self._wait_seconds is None and attempt.started_at is not None:
            self._wait_seconds = attempt.started_at - self.arrived
            self.headers["X-Queue-Wait-Ms"] = str(round(self._wait_seconds * 1000))

    def _note_ending(self, attempt: Attempt, error: ApiError | None, cause: str = "") -> None:
        ending = ending_of(error, cause, self.prepared.request, self.transcript)
        backend = self._catalog.current.backends.get(attempt.backend)
        self._timeline.add(attempt.id, backend.name if backend else None, attempt.started_at, ending)

    def _end_if_nothing_is_missing(self) -> Generator[bytes, None, bool]:
        request, transcript = self.prepared.request, self.transcript
        if not transcript.has_finished(request):
            if request.work > 1 or request.max_tokens is None or transcript.tokens < request.max_tokens:
                return False
            if transcript.obstacle(request):
                return False
            yield transcript.length_reached(request)
        self.usage = Usage(transcript.prompt_tokens or self.prepared.prompt_tokens, transcript.tokens, estimated=True)
        return True

    def _back_off(self, seconds: float) -> Iterator[KeepAlive]:
        """Between attempts: back off, and wait for Redis if it is away."""
        self.attempt = None
        gevent.sleep(seconds)
        deadline = time.monotonic() + self.prepared.settings.timeouts.outage
        while not self._queue.wait_until_connected(SECONDS_BETWEEN_TRIES) and not self._error:
            if time.monotonic() > deadline:
                raise refusals.queue_unavailable(QueueUnavailable())
            if self._keep_alives.is_due(time.monotonic()):
                yield KeepAlive()

    def tick(self, now: float) -> None:
        """Checks deadlines and keep-alives. It is called a few times a second, so that a wait needs no timer."""
        if (attempt := self.attempt) is None or not attempt.is_submitted or self._error:
            return
        if attempt.is_waiting and self._substitute():
            attempt.mailbox.post(MessageKind.LOST)  # so that the next attempt is made, for the other model
        elif attempt.is_waiting and (reason := attempt.check_wait(now, self._wait_deadline)):
            self.abort(reason)
        elif self._keep_alives.is_due(now):
            attempt.mailbox.post(MessageKind.KEEP_ALIVE)

    def abort(self, reason: ApiError) -> None:
        """Free the slot now, and end the request with `reason`. Does not block; any greenlet may call it."""
        if self._error is None and self.usage is None:
            self._error = reason
            if self.admission:
                self.admission.wake()
            if self.attempt:
                self.attempt.close()
                self.attempt.mailbox.abort(reason)

    def hand_over(self, reason: ApiError) -> None:
        """Aborts it and counts no tokens, since the front that resumes it will count the whole reply."""
        self.abort(reason)
        self.usage = self.usage or Usage()

    def _overflow(self) -> None:
        self.abort(ApiError(408, "The client read the reply too slowly, and fell over 8 MB behind.", "slow_client"))

    def close(self, undelivered: ApiError | None = None) -> None:
        """Ends the request and reports its outcome. `undelivered` says why the reply did not reach the client."""
        if self._is_closed:
            return
        self._is_closed = True
        if self.usage is None:
            self.abort(undelivered or refusals.client_left())
        self._error = self._error or undelivered
        attempt, error = self.attempt, self._error
        if attempt:
            self._note_start(attempt)
            self._note_ending(attempt, error)
        backend = self._catalog.current.backends.get(attempt.backend) if attempt else None
        result = result_of(error, self.transcript)
        usage = self.usage or estimated_usage(
            self.prepared,
            result,
            attempt.started_at if attempt else None,
            self.transcript,
            self.parts,
            self._catalog.current,
        )
        outcome = Outcome(
            id=self.id,
            caller=self.prepared.caller,
            model=self.prepared.requirements.model,
            backend=backend.name if backend else None,
            result=result,
            status=error.status if error else 200,
            code=error.code if error else None,
            attempts=self._retries.attempts,
            wait_seconds=self._wait_seconds,
            pauses=self._retries.pauses,
            first_token_seconds=self._first_token_seconds if self.prepared.request.stream else None,
            seconds=time.monotonic() - self.arrived,
            usage=usage,
            client_request_id=self.client_request_id,
            timeline=self._timeline,
            batch=self.tag if self.prepared.background else None,
        )
        if self.admission:
            self.admission.close(outcome.usage)
        self._on_close(outcome)
        self.attempt = None  # it refers back to this inference, which would keep the body alive
