"""A backend that this daemon serves: its adapter, its health and its pace, as reported to the queue."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import gevent

from llm_server.backends.base import Adapter, Description
from llm_server.backends.hosted import transport_for
from llm_server.backends.recognise import adapter_for
from llm_server.backends.transport import BackendBroke, BackendUnreachable
from llm_server.loops import start_loop
from llm_server.protocol.endpoints import ENDPOINTS
from llm_server.protocol.errors import ApiError, MalformedOutput
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind
from llm_server.queue import ownership, redis_keys
from llm_server.queue.errors import QueueUnavailable
from llm_server.queue.link import Link
from llm_server.queue.messages import BackendFacts, BackendNotes, TurnNote
from llm_server.settings.model import Backend
from llm_server.workers.health import Health
from llm_server.workers.pausing import WasteBudget
from llm_server.workers.reasoning import ReasoningForms
from llm_server.workers.relay import Relay
from llm_server.workers.slot_search import READ_SECONDS, SlotSearch

log = logging.getLogger(__name__)

BACKEND_FAULTS = (ApiError, BackendUnreachable, BackendBroke, MalformedOutput, TimeoutError)
CHECK_TIMEOUT_SECONDS = 5
HOSTED_CHECK_SECONDS = 60
NEW_SAMPLE_WEIGHT = 0.1


class Turns(NamedTuple):
    """What being loaded on demand means for a backend just now."""

    is_stopped: bool = False  # on purpose, so it is neither checked nor down
    serving: frozenset[str] | None = None  # the models that may get jobs; None for all
    notes: tuple[TurnNote, ...] = ()


class ServedBackend:
    def __init__(self, config: Backend, link: Link) -> None:
        self.config = config
        self.adapter: Adapter | None = None
        self.reasoning: ReasoningForms | None = None  # for that adapter
        self.health = Health(link.interval)
        self.last_output = float("-inf")  # when it last sent anything for a job
        self.seconds_per_request: float | None = None
        self.tokens_per_second: float | None = None
        self.facts = BackendFacts(up=False)  # as last reported
        self.waste = WasteBudget()
        self.open_calls = 0
        self.turns: Turns | None = None  # set by on_demand/, for one that takes turns
        self._link = link
        self._recognised: Adapter | None = None  # until a check fails
        self._description: Description | None = None
        self._reported: tuple[BackendFacts, BackendNotes] | None = None
        self._next_check = self._resting_until = 0.0
        self._logged: str | None = None
        self._checker: gevent.Greenlet[..., Any] | None = None
        self._urgent_check: gevent.Greenlet[..., Any] | None = None
        self._search: SlotSearch | None = None  # once the engine has reported its load
        self._load_reader: gevent.Greenlet[..., Any] | None = None
        self._trial: gevent.Greenlet[..., Any] | None = None

    @property
    def is_owned(self) -> bool:
        return self._checker is not None

    @property
    def models(self) -> frozenset[str]:
        return frozenset(self._contexts())

    @property
    def max_loaded(self) -> int | None:
        return self.config.max_loaded_models or (self._description.max_loaded if self._description else None)

    @property
    def takes_turns(self) -> bool:
        return bool(self.config.start or self.config.devices or self.max_loaded)

    def awaits_turn(self, model: str) -> bool:
        """Nothing may then ask the engine about this model, since that could load or wake it."""
        if self.turns is None:
            return self.takes_turns
        return self.turns.serving is not None and model not in self.turns.serving

    @property
    def _is_stopped(self) -> bool:
        return self.turns.is_stopped if self.turns else bool(self.config.start)

    def check_afresh(self) -> bool:
        """For an engine that has just been started or has loaded a model. Returns whether it is healthy."""
        if self._is_stopped:
            self.health, self._recognised = Health(self._link.interval), None
        self._ask_engine()
        return self.health.is_up

    def own(self) -> None:
        self._reported = self._recognised = None
        self._next_check = 0.0
        self._checker = start_loop(f"Checking {self.config.label}", self._check, self._link.interval)

    def disown(self) -> None:
        if self._checker is not None:
            self._checker.kill(block=False)
            self._checker = self.health.silent_since = None
        if self._load_reader is not None:
            self._load_reader.kill(block=False)
            self._load_reader = None

    def reconfigure(self, config: Backend) -> None:
        was_owned = self.is_owned
        self.disown()
        self.config = config
        if was_owned:
            self.own()

    def _check(self) -> None:
        if time.monotonic() >= self._next_check and not self._is_stopped:
            self._ask_engine()
            self._begin_slot_search()
        if self.config.is_hosted and time.monotonic() >= self._next_check:  # it may count, or bill, every request
            self._next_check = time.monotonic() + HOSTED_CHECK_SECONDS * (1 if self.health.is_up else 0.1)
        self.report()

    def _begin_slot_search(self) -> None:
        if self._search and self._description and self._description.engine != self._search.engine:
            self._search = None  # another kind of engine has come back on this address
        is_wanted = self.health.is_up and not (self.config.concurrent_gens or self.config.is_hosted)
        if self._load_reader is None and is_wanted and self._read_load():
            self._load_reader = start_loop(f"Reading the load of {self.config.label}", self._follow_load, READ_SECONDS)

    def _follow_load(self) -> None:
        if self.open_calls and self._read_load() and self._slots() != self.facts.slots:
            self.report()

    def _read_load(self) -> bool:
        """A reading that fails changes nothing."""
        with contextlib.suppress(*BACKEND_FAULTS), gevent.Timeout(CHECK_TIMEOUT_SECONDS, TimeoutError):
            if not self._is_stopped and self._recognised and self._description and (load := self._recognised.load()):
                self._search = self._search or SlotSearch(self._description.engine)
                self._search.observe(load, self.open_calls, self._description.slots, self.config.reserved_slots)
                return True
        return False

    def _slots(self) -> int:
        found = self._description or Description("", {})
        return self.config.concurrent_gens or (
            self._search.slots if self._search else found.slots or found.guessed_slots
        )

    def _rest(self, seconds: float) -> None:
        """Gives it no jobs for as long as its Retry-After has asked."""
        self._resting_until = self._next_check = time.monotonic() + seconds
        self.health.note_error(f"it asked for no requests for {seconds:g} s (Retry-After)")
        self.report()

    def has_died(self) -> bool:
        """Checks it now, after an error that may be the engine's death or just one request's fault."""
        if self.config.is_hosted and not self.continues_chats:  # a provider, rather than an engine of the admin's
            return False
        if self._urgent_check is None or self._urgent_check.dead:
            self._urgent_check = gevent.spawn(self._ask_engine, True)
        self._urgent_check.join()
        self.report()
        return self.health.silent_since is not None

    def is_gone(self, now: float) -> bool:
        """Whether it has answered no check and sent nothing for so long that its jobs should go elsewhere."""
        if (since := self.health.silent_since) is None or self.config.is_hosted:
            return False
        return now - max(since, self.last_output) > CHECK_TIMEOUT_SECONDS + 2 * self._link.interval

    def recognise_again(self) -> None:
        """Something else may have taken its address."""
        if not self.config.is_hosted:
            self._recognised = None

    def _ask_engine(self, is_urgent: bool = False) -> None:
        began = time.monotonic()
        try:
            with gevent.Timeout(CHECK_TIMEOUT_SECONDS, TimeoutError("no answer to a health check")):
                adapter = self._recognised or adapter_for(self.config, transport_for(self.config, self._rest))
                self._description = adapter.describe()
            if self._description.is_asleep and (self.config.start or not self.config.devices):
                raise ApiError(503, "someone has put it to sleep")
            if adapter is not self.adapter:
                self.reasoning = ReasoningForms(adapter)
            self.adapter = self._recognised = adapter
            self.health.check_passed()
        except Exception as error:
            if not isinstance(error, BACKEND_FAULTS):
                log.exception("Could not understand backend %s", self.config.label)
            self._recognised = None  # another kind of engine may come back on this address
            self._check_failed(error, began, is_urgent)

    def _check_failed(self, error: Exception, began: float, is_urgent: bool) -> None:
        is_refused = isinstance(error, BackendUnreachable)
        is_dead = isinstance(error, BackendBroke) or (isinstance(error, ApiError) and error.status in (502, 503, 504))
        is_certain = is_refused or (is_urgent and is_dead)
        if not is_certain and time.monotonic() - self.last_output < self._link.interval:
            self.health.check_passed()  # too busy to answer, but sending tokens
        else:
            is_silent = is_refused or is_dead or isinstance(error, TimeoutError)
            self.health.check_failed(describe_fault(error), is_certain, began if is_silent else None)

    def report(self) -> None:
        if not self.is_owned or (self.takes_turns and self.turns is None):
            return
        facts, notes = self._facts(), self._notes()
        is_news = (facts, notes) != self._reported
        self._reported, self.facts = (facts, notes), facts
        self._log_change(facts)
        notes = notes._replace(seconds_per_request=self.seconds_per_request, tokens_per_second=self.tokens_per_second)
        notes = notes._replace(last_error_at=self.health.last_error_at)
        with contextlib.suppress(QueueUnavailable):
            ownership.report(self._link, self.config.id, facts, notes, is_news)

    def _contexts(self) -> dict[str, int]:
        listed = self._description.contexts if self._description else {}
        return {name: self.config.context_length or listed.get(name, 0) for name in self.config.models or listed}

    def context_of(self, model: str) -> int:
        """0 if it is unknown."""
        return self.config.context_length or (self._description.contexts.get(model, 0) if self._description else 0)

    @property
    def continues_chats(self) -> bool:
        if self.config.continues_replies is not None:
            return self.config.continues_replies
        return self._description is not None and "chat" in self._description.continues

    def _facts(self) -> BackendFacts:
        config, found = self.config, self._description or Description("", {})
        if self._description is None and not config.models:
            return BackendFacts(up=False)
        slots = self._slots()
        continues: dict[Kind, bool] = dict.fromkeys(found.continues, True)
        if config.continues_replies is not None:
            continues = {"chat": True, "completion": True} if config.continues_replies else {}
        models, suspended = self._contexts().keys(), self.health.suspended
        return BackendFacts(
            up=self._is_stopped or (self.health.is_up and not (models and models <= suspended)),
            slots=slots,
            reserved=min(config.reserved_slots, slots),
            contexts={redis_keys.safe(name): context for name, context in self._contexts().items()},
            devices=list(config.devices),
            unloaded={redis_keys.safe(name): True for name in found.unloaded},
            overflow=config.overflow_after,
            continues=continues if self._description or config.continues_replies is not None else None,
            withheld={
                redis_keys.safe(name): True
                for name in models
                if name in suspended or self.awaits_turn(name) or time.monotonic() < self._resting_until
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
            slots_guessed=not (self.config.concurrent_gens or self._search or (found and found.slots)),
            last_error=None if self._is_stopped else self.health.last_error,
            turns=self.turns.notes if self.turns else (),
        )

    def _log_change(self, facts: BackendFacts) -> None:
        slots = facts.slots if self.config.concurrent_gens or not self._search else "self-adjusting"
        state = f"up with {slots} slots" if facts.up else "down"
        if state == self._logged or self._is_stopped:
            return
        self._logged = state
        if not facts.up:
            log.warning("Backend %s is down: %s", self.config.label, self.health.last_error)
            return
        guess = " (a guess; set concurrent_gens)" if self._notes().slots_guessed else ""
        log.info("Backend %s is %s%s: %s", self.config.label, state, guess, ", ".join(self._contexts()))

    def job_succeeded(self, model: str, seconds: float, tokens: int) -> None:
        self.health.request_succeeded(model)
        self.seconds_per_request = _blend(self.seconds_per_request, seconds)
        if tokens > 1 and seconds > 0:
            self.tokens_per_second = _blend(self.tokens_per_second, tokens / seconds)

    def job_failed(self, error: Exception, kind: Kind, model: str, trial_seconds: float) -> None:
        """Call while still holding the job's slot, which a trial request may use."""
        if isinstance(error, BackendUnreachable):
            self.health.check_failed(describe_fault(error), at_once=True, silent_since=time.monotonic())
            self.report()
        elif self.health.request_failed(model, describe_fault(error, quote=False)):
            self._in_a_held_slot(lambda: self._hold_trial(kind, model, trial_seconds))

    def should_test_reasoning(self, model: str) -> bool:
        """Once it has been full, a pause may be wanted, and has to know beforehand that the reply can go on."""
        is_full = self.open_calls + 1 >= (self.facts.slots or 1)
        may_test = self.continues_chats and not self.config.is_hosted
        return is_full and may_test and self.reasoning is not None and self.reasoning.is_due(model)

    def test_reasoning(self, body: Json, seconds: float) -> None:
        """Call while still holding the job's slot."""
        if forms := self.reasoning:
            self._in_a_held_slot(lambda: forms.find_if_possible(body, seconds))

    def _in_a_held_slot(self, trial: Callable[[], object]) -> None:
        """Runs requests of the daemon's own, in the slot of a job that has ended, unless others are running."""
        if self._trial is None:
            self._trial = gevent.spawn(trial)
            try:
                self._trial.join()
            finally:
                self._trial = None

    def abandon_trial(self) -> None:
        """For when the slot that it uses is no longer this daemon's. Does not block."""
        if self._trial is not None:
            self._trial.kill(block=False)

    def _hold_trial(self, kind: Kind, model: str, seconds: float) -> None:
        """Only a request of the daemon's own can take a model out, so no client's bad requests ever do."""
        assert self.adapter is not None
        try:
            with gevent.Timeout(seconds, TimeoutError()):
                works = _answers_a_tiny_request(self.adapter, kind, model)
        except ApiError as error:
            status = self.adapter.explain(error).status
            works = status < 500 or status == 501  # it is alive, and merely lacks this kind of request
        except TimeoutError:
            works = time.monotonic() - self.last_output < seconds
        except BACKEND_FAULTS:
            works = False
        if works:
            self.health.request_succeeded(model)
        else:
            seconds = self.health.suspend(model)
            self.health.note_error(
                f"{self.health.last_error}; it fails requests for {model}, which is left out for {seconds:g} s"
            )
            log.warning("Backend %s: %s", self.config.label, self.health.last_error)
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
    return relay.has_finished if adapter.always_finishes else relay.is_whole


def describe_fault(error: Exception, quote: bool = True) -> str:
    """`quote=False` for an answer to a client's request, which may repeat the prompt."""
    if not isinstance(error, ApiError):
        return str(error) or type(error).__name__
    if error.code == "backend_unauthorized":
        return "it answered 401; check its api_key"
    if error.status in (401, 403):
        return f"it answered {error.status}; check its api_key"
    return f"it answered {error.status}" + (f": {error.message[:200]}" if quote else "")


def _blend(average: float | None, sample: float) -> float:
    return sample if average is None else average + NEW_SAMPLE_WEIGHT * (sample - average)
