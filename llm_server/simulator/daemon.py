"""A modelled daemon: it claims backends and runs their jobs, and runs the real scheduler while it is the leader."""

import math
from collections.abc import Callable, Mapping
from random import Random

from llm_server.scheduler import events
from llm_server.scheduler.core import Scheduler
from llm_server.scheduler.events import Event, ResidentState
from llm_server.simulator.checks import Observer
from llm_server.simulator.clock import Clock
from llm_server.simulator.engine import Engine, Generation
from llm_server.simulator.front import Life
from llm_server.simulator.process import Process
from llm_server.simulator.store import Cancel, ClusterChanged, Elected, Finished, Message, Run, Store

UNLOAD_SECONDS = 0.05


class Daemon(Process):
    def __init__(
        self,
        instance: str,
        clock: Clock,
        store: Store,
        chance: Random,
        engines: Mapping[str, Engine],
        lives: Mapping[str, Life],
        observer: Observer,
        new_scheduler: Callable[[], Scheduler],
        heartbeat: float,
    ) -> None:
        super().__init__(instance, clock, store, chance)
        self.scheduler: Scheduler | None = None
        self._engines, self._lives, self._observer, self._new_scheduler = engines, lives, observer, new_scheduler
        self._heartbeat = heartbeat
        self._running: dict[str, Generation] = {}
        self._owned: list[str] = []
        self._owned_before: list[str] = []
        self._cautious_until = 0.0  # Redis may have forgotten an owner that has yet to hang up
        self._obeyed = 0
        self._token = ""
        self._news: list[Event] = []
        self._wake_at = math.inf

    def joined(self) -> None:
        self._obeyed = 0
        self.every(self._heartbeat, self._beat)
        self.every(self._store.lease / 5, self._claim)

    def disconnected(self) -> None:
        self._owned_before, self._owned = self._owned or self._owned_before, []
        self._cautious_until = self._clock.now + self._store.lease
        self._token, self.scheduler = "", None
        for generation in self._running.values():
            generation.engine.hang_up(generation.job)
        self._running.clear()

    def kill(self) -> None:
        super().kill()
        self.disconnected()
        for engine in self._engines.values():
            engine.state = "stopped" if engine.model.device else engine.state

    def receive(self, message: Message) -> None:
        if isinstance(message, Run):
            self._start(message)
        elif isinstance(message, Cancel | events.Pause):
            self._finish(Finished(message.job, "lost" if isinstance(message, Cancel) else "paused"))
        elif isinstance(message, events.Order):
            self._obey(message)
        elif isinstance(message, ClusterChanged):
            self._claim()
        elif isinstance(message, Elected):
            self._token, self.scheduler, self._news = message.token, None, []
            if message.token:
                self.call(self._store.state, then=lambda state: self._lead(message.token, state))
        elif self._token and not isinstance(message, events.Start | events.Shed | Finished):
            self._news.append(message)
            self._step_at(self._clock.now)

    # As a worker

    def _beat(self) -> None:
        self.call(self._store.heartbeat, self.name)
        if self._running:
            totals = {job: generation.usage() for job, generation in self._running.items()}
            self.call(self._store.tell_leader, events.Charged(totals))

    def _claim(self) -> None:
        wanted = self._owned_before if self._clock.now < self._cautious_until else self._engines
        movable = {name: not self._engines[name].model.device for name in wanted}
        self.call(self._store.claim, self.name, movable, then=self._own)

    def _own(self, owned: list[str]) -> None:
        newly_owned, self._owned = [name for name in owned if name not in self._owned], owned
        for name in (name for name in owned if name in newly_owned or self._engines[name].model.stated_cache):
            self.report(self._engines[name])

    def report(self, engine: Engine) -> None:
        """Ends its jobs there too, if it has gone down."""
        if engine.model.name in self._owned:
            self.call(self._store.report_backend, self.name, engine.as_backend())
        if engine.model.device:
            residents = [each.as_resident() for each in self._engines.values() if each.model.device]
            self.call(self._store.report_residents, events.ResidentsChanged(self.name, "", residents, self._obeyed, 0))
        for job in [job for job, each in self._running.items() if not each.engine.is_up]:
            self._finish(Finished(job, "lost"))

    def _start(self, run: Run) -> None:
        engine = self._engines[run.backend]
        if not (self.has_lease and engine.is_up and engine.state == "ready"):
            self.call(self._store.finish, self.name, Finished(run.job, "lost"), events.Ended(run.job))
            return
        life = self._lives[run.job.partition(".")[0]]
        name = self.name

        def on_end() -> None:
            if name == self.name:
                self.later(self._clock.now + engine.model.latency, self._finish, Finished(run.job, "whole"))

        self._running[run.job] = engine.generate(run.job, life, name, on_end)
        self._observer.engine_changed(engine)

    def _finish(self, ending: Finished) -> None:
        if (generation := self._running.pop(ending.job, None)) is None:
            return
        usage, life, prompt = generation.usage(), generation.life, generation.prompt
        if ending.how == "paused" and prompt.written >= prompt.reply_tokens:
            ending = ending._replace(how="whole")
        first_token = prompt.first_token and prompt.first_token - generation.started
        ended = events.Ended(ending.job, usage, first_token, ending.how == "whole" and life.request.calls_tool)
        self.call(self._store.finish, self.name, ending, ended)
        generation.engine.hang_up(ending.job)
        if life.job == ending.job:
            life.generated = min(life.generated + usage.generated, life.request.tokens)
            if life.first_token is None:
                life.first_token, life.cached = prompt.first_token, prompt.cached

    def _obey(self, order: events.Order) -> None:
        engine, self._obeyed = self._engines[order.resident], order.number
        if (order.verb, engine.state) == ("load", "stopped"):
            self._change_state(engine, "loading", "ready", engine.model.load_seconds)
        elif order.verb == "unload" and engine.state in ("loading", "ready"):
            self._change_state(engine, "stopping", "stopped", UNLOAD_SECONDS)
        self.report(engine)

    def _change_state(self, engine: Engine, state: ResidentState, then: ResidentState, seconds: float) -> None:
        def arrive() -> None:
            if not self.is_dead and (engine.state, engine.since) == (state, began):  # else its load was given up
                engine.state, engine.since = then, self._clock.now
                self.later(self._clock.now, self.report, engine)

        began = self._clock.now
        engine.state, engine.since = state, began
        self._observer.engine_changed(engine)
        self._clock.at(self._clock.now + seconds, arrive)

    # As the leader

    def _lead(self, token: str, state: list[Event]) -> None:
        if token == self._token:
            self.scheduler, self._wake_at, self._news = self._new_scheduler(), math.inf, [*state, *self._news]
            self._step_at(self._clock.now)

    def _step_at(self, moment: float) -> None:
        if self.scheduler and moment < self._wake_at:
            self._wake_at = moment
            self.later(moment, self._step, self.scheduler, moment)

    def _step(self, scheduler: Scheduler, moment: float) -> None:
        if scheduler is self.scheduler and moment == self._wake_at:
            news, self._news, self._wake_at = self._news, [], math.inf
            self._observer.told(news)
            actions = scheduler.step(news, self._clock.now)
            self._observer.stepped(scheduler, actions)
            if actions:
                self.call(self._observer.commit, self._token, actions)
            self._step_at(scheduler.wake_at)
