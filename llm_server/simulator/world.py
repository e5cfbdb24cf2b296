"""Runs a scenario."""

from collections.abc import Callable, Iterator
from random import Random

from llm_server.scheduler.core import Scheduler
from llm_server.scheduler.events import Configured
from llm_server.settings.model import Settings
from llm_server.simulator.checks import Checks, Observer, Violation, require
from llm_server.simulator.clock import Clock
from llm_server.simulator.daemon import Daemon
from llm_server.simulator.engine import Engine
from llm_server.simulator.front import Front, Life
from llm_server.simulator.process import Process
from llm_server.simulator.scenario import Fault, Request, Scenario
from llm_server.simulator.store import Message, Store

NewStore = Callable[[Clock, float, Callable[[str, Message], None]], Store]


class World:
    def __init__(
        self, scenario: Scenario, settings: Settings, new_store: NewStore = Store, observer: type[Observer] = Checks
    ) -> None:
        self.scenario = scenario
        self.clock = Clock()
        self.began = self.clock.now
        self.store = new_store(self.clock, scenario.lease, self._deliver)
        self.engines = {model.name: Engine(model, self.clock) for model in scenario.engines}
        self.lives: dict[str, Life] = {}
        self.processes: dict[str, Process] = {}  # by instance, dead ones too
        self.checks = observer(self.clock, self.store, self.engines, self.processes)
        self._config = Configured(settings)
        self._chance = Random(scenario.seed)
        self._unsent = 0
        self._seats: dict[str, Process] = {}  # the latest process in each

    def run(self, longest: float = 120) -> list[Life]:
        """Until every request has ended, and all that it held is back. Raises Violation, which names the seed."""
        scenario, clock = self.scenario, self.clock
        for role, count in (("daemon", scenario.daemons), ("front", scenario.fronts)):
            for number in range(count):
                self._start(f"{role}{number}")
        for request in scenario.requests:
            self._send(request)
        for agent in scenario.agents:
            self._take_turn(agent)
        for fault in scenario.faults:
            clock.at(self.began + fault.at, self._strike, fault)
        try:
            while clock.now < self.began + longest and self._leftovers():
                clock.run(until=clock.now + scenario.heartbeat)
            require(not (leftovers := self._leftovers()), f"after {longest} s there remain {leftovers}")
            if not scenario.faults:
                self.checks.ended(self.lives.values())
        except Exception as error:
            raise Violation(f"seed {scenario.seed}, at {clock.now - self.began:.4f} s: {error!r}") from error
        return list(self.lives.values())

    def _leftovers(self) -> object:
        if self._unsent:
            return "requests that have not arrived"
        if starved := next((life for life in reversed(self.lives.values()) if not life.ending), None):
            return starved
        leader = self.processes.get(self.store.leader.partition(".")[0])
        if not (isinstance(leader, Daemon) and leader.scheduler):
            return "no leader"
        if not leader.scheduler.admission.is_empty:
            return f"counts or reservations in the scheduler, with the jobs {list(leader.scheduler.jobs)}"
        return [event for event in self.store.state() if hasattr(event, "submitted")]

    def _start(self, seat: str) -> None:
        parts = f"{seat}-{len(self.processes)}", self.clock, self.store, self._chance
        engines = {name: each for name, each in self.engines.items() if seat == "daemon0" or not each.model.device}
        process: Process = (
            Daemon(*parts, engines, self.lives, self.checks, lambda: Scheduler(self._config), self.scenario.heartbeat)
            if seat.startswith("daemon")
            else Front(*parts)
        )
        self.processes[process.instance] = self._seats[seat] = process
        process.connect()

    def _deliver(self, name: str, message: Message) -> None:
        self.checks.delivered(message)
        self.processes[name.partition(".")[0]].deliver(name, message)

    def _send(self, request: Request, then: Callable[[], object] = lambda: None) -> None:
        self._unsent += 1
        self.clock.at(self.clock.now + request.at, self._arrive, request, then)

    def _take_turn(self, agent: Iterator[Request]) -> None:
        request = next(agent, None)
        if request and self.clock.now + request.at < self.began + request.until:
            self._send(request, lambda: self._take_turn(agent))

    def _arrive(self, request: Request, then: Callable[[], object]) -> None:
        fronts = [each for each in self._seats.values() if isinstance(each, Front) and not each.is_dead]
        life = Life(f"r{len(self.lives)}", request, self.clock.now, then=then)
        self.lives[life.id], self._unsent = life, self._unsent - 1
        if fronts:
            self._chance.choice(fronts).accept(life)
        else:
            life.ending = "front died"

    def _strike(self, fault: Fault) -> None:
        end = self.clock.now + fault.seconds
        seat = self.store.leader.partition("-")[0] if fault.target == "leader" else fault.target
        if fault.kind == "engine_down":
            self._set_up(self.engines[fault.target], False)
            self.clock.at(end, self._set_up, self.engines[fault.target], True)
        elif fault.kind == "lose_data":
            for each in self.processes.values():
                each.cut_off()
            self.store.lose_data()
        elif (process := self._seats.get(seat)) and not process.is_dead:
            if fault.kind == "kill":
                process.kill()
                self.clock.at(end, self._start, seat)
            elif fault.kind == "disconnect":
                process.cut_off()
            else:
                until = {"freeze": "frozen_until", "delay": "slow_until", "repeat": "repeats_until"}[fault.kind]
                setattr(process, until, max(end, getattr(process, until)))

    def _set_up(self, engine: Engine, is_up: bool) -> None:
        engine.is_up = is_up
        for daemon in self.processes.values():
            if isinstance(daemon, Daemon):
                daemon.later(self.clock.now, daemon.report, engine)
