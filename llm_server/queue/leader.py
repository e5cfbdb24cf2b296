"""Runs the scheduler in whichever daemon is elected: it is told events through its inbox, and commits its decisions.

Every daemon sends heartbeats, which also elect a leader when there is none, or when that one has gone silent.
"""

import logging
import time
from collections.abc import Callable, Iterator
from types import MappingProxyType
from typing import Any

import gevent
from gevent.event import Event

from llm_server.protocol import jsonio
from llm_server.queue import recovery, wire
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.link import Link
from llm_server.queue.messages import MessageKind
from llm_server.queue.scripts import Argument
from llm_server.runtime.loops import start_loop
from llm_server.scheduler import events
from llm_server.scheduler.core import Scheduler
from llm_server.scheduler.jobs import Waits

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.25
SILENT_SECONDS = 1.25
FORECAST_SECONDS = 0.25
SAVE_SECONDS = 5
MOST_PREFIXES_SAVED = 500  # at a time: the latest
DECISIONS_PER_COMMIT = 256  # so that no script keeps Redis for long

Decision = tuple[str, Argument, Argument, Argument]  # as commit.lua takes it


def _submitted(_: str, data: bytes) -> events.Submitted:
    front, used, described = data.split(b"\n")
    job, size = wire.read_job(described)
    return events.Submitted(job, front.decode(), size, jsonio.loads(used))


def _residents(daemon: str, data: bytes) -> events.ResidentsChanged:
    ordered, report = data.split(b"\n")
    return wire.read_residents(daemon, report, int(ordered), time.monotonic())


_EVENTS: MappingProxyType[MessageKind, Callable[[str, bytes], events.Event]] = MappingProxyType(
    {
        MessageKind.SUBMITTED: _submitted,
        MessageKind.ENDED: wire.read_ended,
        MessageKind.CHARGED: lambda _, data: wire.read_charged(data),
        MessageKind.PAUSABILITY: lambda _, data: events.PausabilityChanged(jsonio.loads(data)),
        MessageKind.REFUSED: lambda job, _: events.Refused(job),
        MessageKind.SETTLED: lambda request, data: events.Settled(request, jsonio.loads(data)),
        MessageKind.BACKEND: lambda _, data: events.BackendChanged(wire.read_backend(data, 0)),
        MessageKind.RESIDENTS: _residents,
        MessageKind.LEFT: lambda process, data: events.ProcessLeft(process, time.monotonic() - int(data) / 1000),
    }
)
FOR_THE_LEADER = frozenset(
    {*_EVENTS, MessageKind.ASK, MessageKind.ASK_CACHES, MessageKind.ELECTED, MessageKind.DEPOSED}
)


def decision_for(action: events.Action) -> Decision:
    if isinstance(action, events.Start):
        overlap = b"\n" + jsonio.dump_tuples(action.overlap) if any(action.overlap) else b""
        return "start", action.job, f"{action.backend} {action.daemon}", _encode_waits(action.waits) + overlap
    if isinstance(action, events.Pause):
        return "pause", action.job, int(action.is_for_unload), ""
    if isinstance(action, events.Shed):
        return "shed", action.job, jsonio.dumps(action.limit), _encode_waits(action.waits)
    return "order", action.daemon, action.number, jsonio.dumps(action)


def event_in(kind: MessageKind, subject: bytes, data: bytes) -> events.Event:
    return _EVENTS[kind](subject.decode(), data)


def _encode_waits(waits: Waits) -> bytes:
    return jsonio.dumps(waits) if waits else b"{}"


class Term:
    """One leader's time in office. All that it knows comes from Redis, so the next can begin without it."""

    def __init__(self, link: Link, token: str, config: Callable[[], events.Configured]) -> None:
        self.token = token
        self._link = link
        self._config = config
        self._configured = config()
        self._inbox: list[tuple[MessageKind, bytes, bytes]] = []
        self._woken = Event()
        self._scheduler = Scheduler(self._configured)
        self._forecast: tuple[Any, Any] = None, None
        self._next_forecast, self._next_save = 0.0, time.monotonic() + SAVE_SECONDS

    def receive(self, kind: MessageKind, subject: bytes, data: bytes) -> None:
        self._inbox.append((kind, subject, data))
        self._woken.set()

    def run(self) -> None:
        """Returns once another has been elected. Raises QueueUnavailable."""
        scheduler = self._scheduler
        recovery.restore_saved(self._link, scheduler)
        actions = scheduler.step(recovery.state_as_events(self._link), time.monotonic())
        scheduler.waiting.saved_shares.clear()
        decisions = list(map(decision_for, actions))
        while self._commit(decisions):
            if not self._inbox:
                self._woken.clear()
                self._woken.wait(max(0.001, min(scheduler.wake_at, self._next_forecast) - time.monotonic()))
            decisions = list(self._decide())

    def _decide(self) -> Iterator[Decision]:
        scheduler, now = self._scheduler, time.monotonic()
        messages, self._inbox = self._inbox, []
        news = [event_in(*message) for message in messages if message[0] in _EVENTS]
        if (config := self._config()) is not self._configured:
            self._configured = config
            news.insert(0, config)
        yield from map(decision_for, scheduler.step(news, now))
        for kind, question, jobs in messages:
            if kind is MessageKind.ASK:
                places = {job: place for job in jobs.decode().split() if (place := scheduler.place_of(job, now))}
                yield "answer", question, jsonio.dumps(places), ""
            elif kind is MessageKind.ASK_CACHES:
                yield "answer", question, jsonio.dumps(scheduler.rooms.views(now)), ""
        are_loads_new = scheduler.loader.forecasts != self._forecast[1]
        if are_loads_new or now >= self._next_forecast:
            self._next_forecast, before = now + FORECAST_SECONDS, self._forecast
            self._forecast = scheduler.estimates(now), scheduler.loader.forecasts
            if self._forecast != before:
                yield "forecast", jsonio.dumps(self._forecast), int(are_loads_new), ""
        if now >= self._next_save:
            self._next_save = now + SAVE_SECONDS
            yield self.what_to_save()

    def what_to_save(self) -> Decision:
        return "save", *recovery.to_save(self._scheduler, MOST_PREFIXES_SAVED)

    def _commit(self, decisions: list[Decision]) -> bool:
        for start in range(0, len(decisions), DECISIONS_PER_COMMIT):
            some = decisions[start : start + DECISIONS_PER_COMMIT]
            if not self._link.call("commit", self.token, *(part for decision in some for part in decision)):
                return False
        return True


class Candidate:
    """A daemon's part in all this."""

    def __init__(self, link: Link, config: Callable[[], events.Configured] | None) -> None:
        """Without a `config`, it sends heartbeats but does not stand for election."""
        self.leader = b""  # its token, as last heard
        self.beat_now = Event()
        self._link = link
        self._config = config
        self._term: Term | None = None
        self._leading: gevent.Greenlet[..., Any] | None = None
        self._given_up = ""

    def start(self) -> None:
        start_loop(
            "Sending heartbeats", self._beat, HEARTBEAT_SECONDS, wake=self.beat_now, expected=(QueueUnavailable,)
        )

    def _beat(self) -> None:
        silent_ms = int(SILENT_SECONDS * 1000)
        self.leader = self._link.call("heartbeat", self._link.process, silent_ms, self._given_up, int(not self._config))

    def receive(self, kind: MessageKind, subject: bytes, data: bytes) -> None:
        """Takes any message that is `FOR_THE_LEADER`. Does not block."""
        if kind is MessageKind.ELECTED and self._config:
            self.step_down()
            self._term = Term(self._link, data.decode(), self._config)
            self._leading = gevent.spawn(self._lead, self._term)
        elif kind is MessageKind.DEPOSED:
            log.warning("Another daemon runs the scheduler now, since this one had missed its heartbeats.")
            self.step_down()
        elif self._term:
            self._term.receive(kind, subject, data)

    def _lead(self, term: Term) -> None:
        """Whatever goes wrong, it asks for a new election, which starts again from what Redis holds."""
        try:
            term.run()
        except QueueUnavailable:
            pass
        except Exception:
            log.exception("The scheduler failed, and starts again from what Redis holds")
        self._given_up = term.token
        if self._term is term:
            self._term = None

    def hand_over(self) -> None:
        """Saves what would help the next leader, before this daemon leaves."""
        if self._term:
            self._link.send("commit", self._term.token, *self._term.what_to_save())

    def step_down(self) -> None:
        if self._leading is not None:
            self._leading.kill(block=False)
        self._term = self._leading = None
