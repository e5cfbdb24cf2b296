"""A backend that this daemon serves: its adapter, its health and its pace, as reported to the queue."""

import contextlib
import logging
import time
from typing import Any

import gevent

from llm_server.backends.base import Adapter, Description
from llm_server.backends.hosted import transport_for
from llm_server.backends.recognise import adapter_for
from llm_server.backends.transport import BackendBroke, BackendUnreachable
from llm_server.loops import start_loop
from llm_server.protocol.endpoints import ENDPOINTS
from llm_server.protocol.errors import ApiError, MalformedOutput
from llm_server.protocol.request import Kind
from llm_server.queue import ownership, redis_keys
from llm_server.queue.errors import QueueUnavailable
from llm_server.queue.link import Link
from llm_server.queue.messages import BackendFacts, BackendNotes
from llm_server.settings.model import Backend
from llm_server.workers.health import Health
from llm_server.workers.pausing import WasteBudget
from llm_server.workers.relay import Relay

log = logging.getLogger(__name__)

BACKEND_FAULTS = (ApiError, BackendUnreachable, BackendBroke, MalformedOutput, TimeoutError)
CHECK_TIMEOUT_SECONDS = 5
HOSTED_CHECK_SECONDS = 60
NEW_SAMPLE_WEIGHT = 0.1


class ServedBackend:
    def __init__(self, config: Backend, link: Link) -> None:
        self.config = config
        self.adapter: Adapter | None = None
        self.health = Health(link.interval)
        self.last_output = float("-inf")  # when it last sent anything for a job
        self.seconds_per_request: float | None = None
        self.tokens_per_second: float | None = None
        self.facts = BackendFacts(up=False)  # as last reported
        self.waste = WasteBudget()
        self.open_calls = 0
        self._link = link
        self._recognised: Adapter | None = None  # until a check fails
        self._description: Description | None = None
        self._reported: tuple[BackendFacts, BackendNotes] | None = None
        self._next_check = self._resting_until = 0.0
        self._logged: str | None = None
        self._checker: gevent.Greenlet[..., Any] | None = None
        self._trial: gevent.Greenlet[..., Any] | None = None

    @property
    def is_owned(self) -> bool:
        return self._checker is not None

    def own(self) -> None:
        self._reported = self._recognised = None
        self._next_check = 0.0
        self._checker = start_loop(f"Checking {self.config.label}", self._check, self._link.interval)

    def disown(self) -> None:
        if self._checker is not None:
            self._checker.kill(block=False)
            self._checker = None

    def reconfigure(self, config: Backend) -> None:
        was_owned = self.is_owned
        self.disown()
        self.config = config
        if was_owned:
            self.own()

    def _check(self) -> None:
        if time.monotonic() >= self._next_check:
            self._ask_engine()
        if self.config.is_hosted and time.monotonic() >= self._next_check:  # it may count, or bill, every request
            self._next_check = time.monotonic() + HOSTED_CHECK_SECONDS * (1 if self.health.is_up else 0.1)
        self.report()

    def _rest(self, seconds: float) -> None:
        """Gives it no jobs for as long as its Retry-After has asked."""
        self._resting_until = self._next_check = time.monotonic() + seconds
        self.health.last_error = f"it asked for no requests for {seconds:g} s (Retry-After)"
        self.report()

    def _ask_engine(self) -> None:
        try:
            with gevent.Timeout(CHECK_TIMEOUT_SECONDS, TimeoutError("no answer to a health check")):
                self._recognised = self._recognised or adapter_for(self.config, transport_for(self.config, self._rest))
                self._description = self._recognised.describe()
            self.adapter = self._recognised
            self.health.check_passed()
        except Exception as error:
            if not isinstance(error, BACKEND_FAULTS):
                log.exception("Could not understand backend %s", self.config.label)
            self._recognised = None  # another kind of engine may come back on this address
            self._check_failed(error)

    def _check_failed(self, error: Exception) -> None:
        is_refused = isinstance(error, BackendUnreachable)
        if not is_refused and time.monotonic() - self.last_output < self._link.interval:
            self.health.check_passed()  # too busy to answer, but sending tokens
        else:
            self.health.check_failed(describe_fault(error), at_once=is_refused)

    def report(self) -> None:
        if not self.is_owned:
            return
        facts, notes = self._facts(), self._notes()
        is_news = (facts, notes) != self._reported
        self._reported, self.facts = (facts, notes), facts
        self._log_change(facts)
        notes = notes._replace(seconds_per_request=self.seconds_per_request, tokens_per_second=self.tokens_per_second)
        with contextlib.suppress(QueueUnavailable):
            ownership.report(self._link, self.config.id, facts, notes, is_news)

    def _contexts(self) -> dict[str, int]:
        listed = self._description.contexts if self._description else {}
        return {name: self.config.context_length or listed.get(name, 0) for name in self.config.models or listed}

    def _facts(self) -> BackendFacts:
        config, found = self.config, self._description or Description("", {})
        if self._description is None and not config.models:
            return BackendFacts(up=False)
        slots = config.concurrent_gens or found.slots or found.guessed_slots
        continues: dict[Kind, bool] = dict.fromkeys(found.continues, True)
        if config.continues_replies is not None:
            continues = {"chat": True, "completion": True} if config.continues_replies else {}
        return BackendFacts(
            up=self.health.is_up,
            slots=slots,
            reserved=min(config.reserved_slots, slots),
            contexts={redis_keys.safe(name): context for name, context in self._contexts().items()},
            unloaded={redis_keys.safe(name): True for name in found.unloaded},
            continues=continues,
            overflow=config.overflow_after,
            withheld={
                redis_keys.safe(name): True for name in self._contexts() if time.monotonic() < self._resting_until
            },
        )

    def _notes(self) -> BackendNotes:
        found = self._description
        kinds = {
            name: self.config.kind_of(name) or (found.kinds.get(name) if found else None) for name in self._contexts()
        }
        return BackendNotes(
            kinds={name: kind for name, kind in kinds.items() if kind},
            url=self.config.public_url,
            name=self.config.label,
            engine=found.engine if found else "",
            slots_guessed=not (self.config.concurrent_gens or (found and found.slots)),
            last_error=self.health.last_error,
        )

    def _log_change(self, facts: BackendFacts) -> None:
        state = f"up with {facts.slots} slots" if facts.up else "down"
        if state == self._logged:
            return
        self._logged = state
        if not facts.up:
            log.warning("Backend %s is down: %s", self.config.label, self.health.last_error)
            return
        guess = " (a guess; set concurrent_gens)" if self._notes().slots_guessed else ""
        log.info("Backend %s is %s%s: %s", self.config.label, state, guess, ", ".join(self._contexts()))

    def job_succeeded(self, seconds: float, tokens: int) -> None:
        self.health.request_succeeded()
        self.seconds_per_request = _blend(self.seconds_per_request, seconds)
        if tokens > 1 and seconds > 0:
            self.tokens_per_second = _blend(self.tokens_per_second, tokens / seconds)

    def job_failed(self, error: Exception, kind: Kind, model: str, trial_seconds: float) -> None:
        """Call while still holding the job's slot, which a trial request may use."""
        if isinstance(error, BackendUnreachable):
            self.health.check_failed(describe_fault(error), at_once=True)
            self.report()
        elif self.health.request_failed(describe_fault(error, quote=False)) and self._trial is None:
            self._trial = gevent.spawn(self._hold_trial, kind, model, trial_seconds)
            try:
                self._trial.join()
            finally:
                self._trial = None

    def abandon_trial(self) -> None:
        """For when the slot that it uses is no longer this daemon's. Does not block."""
        if self._trial is not None:
            self._trial.kill(block=False)

    def _hold_trial(self, kind: Kind, model: str, seconds: float) -> None:
        """Only a request of the daemon's own can take a backend out, so no client's bad requests ever do."""
        assert self.adapter is not None
        try:
            with gevent.Timeout(seconds, TimeoutError()):
                works = _answers_a_tiny_request(self.adapter, kind, model)
        except ApiError as error:
            works = error.status < 500 or error.status == 501  # it is alive, and merely lacks this kind of request
        except TimeoutError:
            works = time.monotonic() - self.last_output < seconds
        except BACKEND_FAULTS:
            works = False
        if works:
            self.health.request_succeeded()
        else:
            seconds = self.health.suspend()
            self.health.last_error = f"{self.health.last_error}; it fails requests, and is left out for {seconds:g} s"
            self.report()


def _answers_a_tiny_request(adapter: Adapter, kind: Kind, model: str) -> bool:
    if kind == "embedding":
        return "data" in adapter.reply(kind, {"model": model, "input": "Hi"})
    if not ENDPOINTS[kind].generates_text:
        return True  # audio and images have no request that is both tiny and valid everywhere
    prompt = {"messages": [{"role": "user", "content": "Hi"}]} if kind == "chat" else {"prompt": "Hi"}
    relay = Relay("trial", model, 1)
    with contextlib.closing(adapter.stream(kind, {"model": model, "max_tokens": 1, **prompt})) as stream:
        for events in stream:
            relay.feed(events)
    return relay.is_whole


def describe_fault(error: Exception, quote: bool = True) -> str:
    """`quote=False` for an answer to a client's request, which may repeat the prompt."""
    if not isinstance(error, ApiError):
        return str(error) or type(error).__name__
    if error.status in (401, 403):
        return f"it answered {error.status}; check its api_key"
    return f"it answered {error.status}" + (f": {error.message[:200]}" if quote else "")


def _blend(average: float | None, sample: float) -> float:
    return sample if average is None else average + NEW_SAMPLE_WEIGHT * (sample - average)
