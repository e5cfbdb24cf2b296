"""A backend that this daemon serves, and what the queue is told about it: its models, slots, health and pace."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import gevent

from llm_server.backends.base import Adapter, Description
from llm_server.backends.hosted import transport_for
from llm_server.backends.ticks import TickedReads
from llm_server.backends.transport import BackendUnreachable, Transport
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind
from llm_server.protocol.usage import Usage
from llm_server.queue import ownership
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.link import Link
from llm_server.queue.messages import BackendFacts, BackendNotes, BackendReport, Listing
from llm_server.runtime.loops import start_loop
from llm_server.scheduler.backends import Cache, CacheCounts, LoadState
from llm_server.settings.model import Backend
from llm_server.workers.faults import describe_fault
from llm_server.workers.health import Checker, Health
from llm_server.workers.pausing import WasteBudget
from llm_server.workers.reasoning import ReasoningForms
from llm_server.workers.slots import SlotCount
from llm_server.workers.trials import Trials, model_works

log = logging.getLogger(__name__)

HOSTED_CHECK_SECONDS, HOSTED_RETRY_SECONDS = 60, 6  # while it is up, and down. It may count, or bill, every request
NEW_SAMPLE_WEIGHT = 0.1


class Loading(NamedTuple):
    """What being loaded on demand means for a backend just now."""

    is_stopped: bool  # on purpose, so it is neither checked nor down
    loads: tuple[LoadState, ...]


class ServedBackend:
    is_trusted = True  # to know who is asking, and to count their tokens

    def __init__(self, config: Backend, link: Link, ticks: TickedReads, holder: str) -> None:
        """`holder` names this process for the admin."""
        self.last_output = float("-inf")  # when it last sent anything for a job
        self.seconds_per_request: float | None = None
        self.tokens_per_second: float | None = None
        self.facts = BackendFacts(up=False, hosted=config.is_hosted)  # as last reported
        self.waste = WasteBudget()
        self.open_calls = 0
        self.last_call_began = 0.0
        self.loading: Loading | None = None  # set by on_demand/
        self._link = link
        self._ticks = ticks
        self._holder = holder
        self._checker = Checker(config, link, lambda: self.last_output, self._connect, self._accept)
        self._slots = SlotCount(self._checker, lambda: self.open_calls, self.report)
        self._trials = Trials()
        self._cache_counts = CacheCounts(0, 0)  # from replies, for an engine that has no counters
        self._reported: BackendReport | None = None
        self._checked_at, self._resting_until = float("-inf"), 0.0
        self._logged: str | None = None
        self._checking: gevent.Greenlet[..., Any] | None = None
        self._trying: gevent.Greenlet[..., Any] | None = None
        self.has_answered_a_try = False

    def _connect(self) -> Transport:
        return transport_for(self.config, self._rest, self._ticks, self._link.wait_while_in_doubt)

    def _accept(self, found: Description) -> Description:
        """What is believed of the engine's description of itself."""
        return found

    @property
    def config(self) -> Backend:
        return self._checker.config

    @property
    def adapter(self) -> Adapter | None:
        return self._checker.adapter

    @property
    def reasoning(self) -> ReasoningForms | None:
        return self._checker.reasoning

    @property
    def health(self) -> Health:
        return self._checker.health

    @property
    def _description(self) -> Description | None:
        return self._checker.description

    @property
    def is_owned(self) -> bool:
        return self._checking is not None

    @property
    def models(self) -> frozenset[str]:
        return frozenset(self._contexts())

    @property
    def max_loaded(self) -> int | None:
        return self.config.max_loaded_models or (self._description.max_loaded if self._description else None)

    @property
    def is_on_demand(self) -> bool:
        return bool(self.config.start or self.config.devices or self.max_loaded)

    def awaits_load(self, model: str) -> bool:
        """Whether the model waits to be loaded. Nothing may then ask the engine about it, which could load it."""
        if self.loading is None:
            return self.is_on_demand
        return any(load.model in (None, model) and load.state != "ready" for load in self.loading.loads)

    @property
    def _is_stopped(self) -> bool:
        return self.loading.is_stopped if self.loading else bool(self.config.start)

    def check_now(self) -> bool:
        """Checks an engine that has just been started or has loaded a model. Returns whether it is healthy."""
        if self._is_stopped:
            self._checker.forget()
        self._checker.check()
        return self.health.is_up

    def own(self) -> None:
        self._reported, self._checker.is_recognised = None, False
        self._checked_at, self._resting_until = float("-inf"), 0.0  # it may have a new key
        self._checking = start_loop(f"Checking {self.config.label}", self._check, self._checker.seconds_between_checks)

    def disown(self) -> None:
        if self._checking is not None:
            self._checking.kill(block=False)
            self._checking = self.health.silent_since = None
        self._slots.end_search()
        self._stop_trying()

    def keep_trying(self, is_wanted: bool, on_answer: Callable[[], None]) -> None:
        """Checks it while its owner, another daemon, cannot reach it. If this one can, it should take it over."""

        def try_once() -> None:
            self.has_answered_a_try = self._checker.check() and self.health.is_up
            if self.has_answered_a_try:
                on_answer()

        if not is_wanted:
            self._stop_trying()
        elif self._trying is None:
            seconds = HOSTED_RETRY_SECONDS if self.config.is_hosted else self._link.interval
            self._trying = start_loop(f"Trying to reach {self.config.label}", try_once, seconds)

    def _stop_trying(self) -> None:
        if self._trying is not None:
            self._trying.kill(block=False)
        self._trying, self.has_answered_a_try = None, False

    def reconfigure(self, config: Backend) -> None:
        was_owned = self.is_owned
        self.disown()
        self._checker.config = config
        if was_owned:
            self.own()

    def _check(self) -> None:
        if time.monotonic() >= self._next_check() and not self._is_stopped:
            self._checker.check()
            self._checked_at = time.monotonic()
            self._slots.begin_search()
        self.report()

    def _next_check(self) -> float:
        if not self.config.is_hosted or self.health.is_recovering:
            return self._resting_until
        seconds = HOSTED_CHECK_SECONDS if self.health.is_up else HOSTED_RETRY_SECONDS
        return max(self._checked_at + seconds, self._resting_until)

    def _rest(self, seconds: float, why: str) -> None:
        """Gives it no jobs for a time."""
        if (until := time.monotonic() + seconds) > self._resting_until:
            self._resting_until = until
            self.health.note_error(f"it gets no requests for {seconds:g} s, since {why}")
            self.report()

    def has_died(self) -> bool:
        """Checks it now, after an error that may be the engine's death or just one request's fault."""
        if self.config.is_hosted and not self.continues_chats:  # a provider, rather than an engine of the admin's
            return False
        has_died = self._checker.has_died()
        self.report()
        return has_died

    def is_gone(self, now: float) -> bool:
        return self._checker.is_gone(now)

    def recognise_again(self) -> None:
        """Has the next check ask what it is, since something else may have taken its address."""
        if not self.config.is_hosted:
            self._checker.is_recognised = False

    def report(self) -> None:
        if not self.is_owned or (self.is_on_demand and self.loading is None):
            return
        report = BackendReport(self._facts(), self._listing(), self._notes())
        is_news, self._reported, self.facts = report != self._reported, report, report.facts
        self._log_change(report.facts)
        counted = self._cache_counts if self._cache_counts.found else None
        notes = report.notes._replace(
            last_error_at=self.health.last_error_at,
            seconds_per_request=self._pace(),
            tokens_per_second=self.tokens_per_second,
            cache_counts=(self._description and self._description.cache_counts) or counted,
        )
        with contextlib.suppress(QueueUnavailable):
            ownership.report(self._link, self.config.id, report._replace(notes=notes), is_news)

    def _pace(self) -> float | None:
        """While every slot is taken, no less than the newest call has lasted. Or estimates would stand still."""
        if self.seconds_per_request is None or self.open_calls < max(1, self.facts.slots or 0):
            return self.seconds_per_request
        return max(self.seconds_per_request, time.monotonic() - self.last_call_began)

    def report_waste(self) -> None:
        """Reports now if it has begun or ceased to keep its jobs."""
        if self._reported and self._reported.notes.keeps_jobs != self.waste.is_spent:
            self.report()

    def _contexts(self) -> dict[str, int]:
        listed = self._description.contexts if self._description else {}
        return {name: self.context_of(name) for name in self.config.models or listed}

    def context_of(self, model: str) -> int:
        """The model's context length, or 0 if that is unknown."""
        return self.config.context_length or (self._description.contexts.get(model, 0) if self._description else 0)

    @property
    def continues_chats(self) -> bool:
        return "chat" in (self._continued_kinds() or ())

    def _continued_kinds(self) -> list[Kind] | None:
        """None if unknown. A stopped engine is trusted until it is seen, or a broken reply could never start it."""
        can_continue = self.config.continues_replies
        if can_continue is None and self._description:
            return sorted(self._description.continues)
        if can_continue is None and not self._is_stopped:
            return None
        return [] if can_continue is False else ["chat", "completion"]

    def _facts(self) -> BackendFacts:
        is_unreached = not (self.config.start or self.health.is_up or self.health.is_recovering)
        if self._description is None and not self.config.models:
            return BackendFacts(up=False, hosted=self.config.is_hosted, unreached=is_unreached)
        models, kinds = self._contexts().keys(), self._continued_kinds()
        is_up = self._is_stopped or (self.health.is_up and not (models and models <= self.health.suspended))
        continues = None if kinds is None else " ".join(kinds)
        return BackendFacts(is_up, self.config.is_hosted, self._slots.count, continues, is_unreached)

    def _listing(self) -> Listing | None:
        config, found, contexts = self.config, self._description, self._contexts()
        if found is None and not config.models:
            return None
        is_resting = time.monotonic() < self._resting_until
        return Listing(
            contexts=dict(sorted(contexts.items())),
            reserved=min(config.reserved_slots, self._slots.count),
            suspended=sorted(contexts if is_resting else self.health.suspended),
            unloaded=sorted(found.unloaded if found else ()),
            devices=config.devices,
            overflow=config.overflow_after,
        )

    def _notes(self) -> BackendNotes:
        found = self._description
        kinds = {
            name: self.config.kind_of(name) or (found.kinds.get(name) if found else None) for name in self._contexts()
        }
        return BackendNotes(
            kinds={name: kind for name, kind in kinds.items() if kind},
            lacks=found.lacks if found else {},
            url=self.config.public_url,
            name=self.config.label,
            engine=found.engine if found else "",
            slots_guessed=self._slots.are_guessed,
            last_error=None if self._is_stopped else self.health.last_error,
            keeps_jobs=self.waste.is_spent,
            loads=self.loading.loads if self.loading else (),
            cache=self._cache(),
            holder=self._holder,
        )

    def _cache(self) -> Cache | None:
        reported = self._description.cache if self._description else None
        if tokens := self.config.cache_tokens:
            return reported._replace(tokens=tokens) if reported else Cache(tokens)
        return reported

    def count_cache_hits(self, usage: Usage | None) -> None:
        if usage:
            asked, found = self._cache_counts
            self._cache_counts = CacheCounts(asked + usage.prompt, found + usage.cached)

    def _log_change(self, facts: BackendFacts) -> None:
        slots = "self-adjusting" if self._slots.adjust_themselves else facts.slots
        state = f"up with {slots} slots" if facts.up else "down"
        if state == self._logged or self._is_stopped:
            return
        self._logged = state
        if not facts.up:
            log.warning("Backend %s is down: %s", self.config.label, self.health.last_error)
            return
        guess = " (a guess; set concurrent_gens)" if self._slots.are_guessed else ""
        log.info("Backend %s is %s%s: %s", self.config.label, state, guess, ", ".join(self._contexts()))
        for warning in self._description.warnings_about(self.config) if self._description else ():
            log.warning("%s", warning)

    def job_succeeded(self, model: str, seconds: float, tokens: int) -> None:
        self.health.request_succeeded(model)
        if self.seconds_per_request is None:
            gevent.spawn(self.report)  # until then, waits are estimated from a guess
        self.seconds_per_request = _blend(self.seconds_per_request, seconds)
        if tokens > 1 and seconds > 0:
            self.tokens_per_second = _blend(self.tokens_per_second, tokens / seconds)

    def job_failed(self, error: Exception, model: str) -> bool:
        """Counts a failure against the backend or the model. Returns whether the model is due a trial."""
        now = time.monotonic()
        if isinstance(error, BackendUnreachable) or self.is_gone(now):
            self.health.check_failed(describe_fault(error, quote=False), at_once=True, silent_since=now)
            self.report()
            return False
        return self.health.request_failed(model, describe_fault(error, quote=False))

    def test_model(self, kind: Kind, model: str, seconds: float) -> None:
        """Call while still holding the job's slot."""
        self._trials.run(lambda: self._try_model(kind, model, seconds))

    def _try_model(self, kind: Kind, model: str, seconds: float) -> None:
        """Leaves the model out if it fails a request of the daemon's own. So no client's bad requests ever do that."""
        assert self.adapter is not None
        if model_works(self.adapter, kind, model, seconds, lambda: self.last_output):
            self.health.request_succeeded(model)
            return
        seconds = self.health.suspend(model)
        self.health.note_error(
            f"{self.health.last_error}; it fails requests for {model}, which is left out for {seconds:g} s"
        )
        log.warning("Backend %s: %s", self.config.label, self.health.last_error)
        self.report()

    def should_test_reasoning(self, model: str) -> bool:
        """Whether to find out now how its reasoning continues. A full backend may want a pause, which must know."""
        is_full = self.open_calls + 1 >= (self.facts.slots or 1)
        may_test = self.continues_chats and not self.config.is_hosted
        return is_full and may_test and self.reasoning is not None and self.reasoning.is_due(model)

    def test_reasoning(self, body: Json, seconds: float) -> None:
        """Finds out how the reasoning of this request's model continues. Call while still holding the job's slot."""
        if forms := self.reasoning:
            self._trials.run(lambda: forms.find_if_possible(body, seconds))

    def abandon_trial(self) -> None:
        self._trials.abandon()


def _blend(average: float | None, sample: float) -> float:
    return sample if average is None else average + NEW_SAMPLE_WEIGHT * (sample - average)
