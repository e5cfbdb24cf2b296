"""What fronts and daemons have in common: a connection that can be slow or break, a lease, and being frozen."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from random import Random
from typing import Any

from llm_server.simulator.clock import Clock
from llm_server.simulator.store import Message, NoLease, Store

LATENCY_SECONDS = 0.0002
RECONNECT_SECONDS = 0.25
RENEWALS_PER_LEASE = 5


class Process(ABC):
    def __init__(self, instance: str, clock: Clock, store: Store, chance: Random) -> None:
        self.instance = instance
        self.name = ""  # while it is connected
        self.is_dead = False
        self.frozen_until = self.slow_until = self.repeats_until = 0.0
        self._clock, self._store, self._chance = clock, store, chance
        self._lease_end = 0.0
        self._last_call = self._last_message = 0.0  # each direction keeps its order
        self._names = itertools.count(1)
        self.is_cut_off = False  # and has yet to notice

    @abstractmethod
    def joined(self) -> None: ...

    @abstractmethod
    def disconnected(self) -> None: ...

    @abstractmethod
    def receive(self, message: Message) -> None: ...

    @property
    def has_lease(self) -> bool:
        return bool(self.name) and self._clock.now < self._lease_end

    def _latency(self) -> float:
        return self._chance.random() * (0.3 if self._clock.now < self.slow_until else 2 * LATENCY_SECONDS)

    def later(self, moment: float, action: Callable[..., object], *arguments: Any) -> None:
        """Runs something on this process, unless it has died or reconnected by then. A freeze puts it off."""
        self._clock.at(moment, self._run, self.name, action, arguments)

    def _run(self, name: str, action: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        if self._clock.now < self.frozen_until:
            self._clock.at(self.frozen_until, self._run, name, action, arguments)
        elif name == self.name and not self.is_dead:
            action(*arguments)

    def every(self, seconds: float, action: Callable[[], object]) -> None:
        action()
        self.later(self._clock.now + seconds, self.every, seconds, action)

    def call(self, script: Callable[..., Any], *arguments: Any, then: Callable[[Any], object] | None = None) -> None:
        """What has not reached Redis when the connection breaks is lost."""
        if self.name:
            self._last_call = max(self._last_call, self._clock.now + self._latency())
            self._clock.at(self._last_call, self._execute, self.name, script, arguments, then)

    def _execute(
        self, name: str, script: Callable[..., Any], arguments: tuple[Any, ...], then: Callable[[Any], object] | None
    ) -> None:
        if name != self.name or self.is_cut_off:
            return
        try:
            result = script(*arguments)
            if self._clock.now < self.repeats_until and script not in (self._store.settle, self._store.join):
                script(*arguments)
        except NoLease:
            self.cut_off()
        else:
            if then:
                self._hand_over(then, result)

    def deliver(self, name: str, message: Message) -> None:
        if name == self.name and not self.is_cut_off:
            self._hand_over(self.receive, message)

    def _hand_over(self, action: Callable[[Any], object], argument: Any) -> None:
        self._last_message = max(self._last_message + 1e-9, self.frozen_until + 1e-9, self._clock.now + self._latency())
        self.later(self._last_message, action, argument)

    def cut_off(self) -> None:
        """Breaks its connection. It notices once it has read what was already on its way."""
        if self.name and not self.is_cut_off:
            self.is_cut_off = True
            self._hand_over(self._notice_break, None)

    def _notice_break(self, _: None) -> None:
        self.name = ""
        self.disconnected()
        self.later(self._clock.now + RECONNECT_SECONDS, self.connect)

    def connect(self) -> None:
        self.name, self.is_cut_off = f"{self.instance}.{next(self._names)}", False
        self.call(self._store.join, self.name, then=self._begin)

    def _begin(self, _: None) -> None:
        self.every(self._store.lease / RENEWALS_PER_LEASE, self._renew)
        self.joined()

    def _renew(self) -> None:
        end = self._clock.now + self._store.lease
        self._lease_end = self._lease_end or end
        self.call(self._store.renew, self.name, then=lambda _: setattr(self, "_lease_end", end))

    def kill(self) -> None:
        self.name, self.is_dead = "", True
