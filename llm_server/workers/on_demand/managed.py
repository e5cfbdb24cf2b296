"""One backend that takes turns: as a whole on its devices, among its own models, or both."""

import time
from collections.abc import Callable, Iterator, Sequence

from gevent.event import Event

from llm_server.loops import start_loop
from llm_server.queue.messages import Order, TurnNote
from llm_server.queue.turns import Contender
from llm_server.settings.model import Backend, Settings
from llm_server.workers.faults import BACKEND_FAULTS
from llm_server.workers.job import JobRunner
from llm_server.workers.on_demand import policy
from llm_server.workers.on_demand.demand import Demand
from llm_server.workers.on_demand.engine import EngineTurn, RunningEngine
from llm_server.workers.on_demand.models import ModelTurns
from llm_server.workers.on_demand.started import Host, StartedEngine
from llm_server.workers.on_demand.turn import Turn
from llm_server.workers.served_backend import ServedBackend, Turns

SECONDS_TO_FINISH = 1  # what a running reply gets at the end of a turn, before it is paused
FIRST_LOOK_SECONDS = 0.1


class ManagedBackend:
    def __init__(self, backend: ServedBackend, host: Host, interval: float, on_change: Callable[[], None]):
        self.backend = backend
        self.engine: EngineTurn | None = None
        self.is_retired = False
        self.may_pause = True
        self._config = backend.config
        self._models = ModelTurns(backend, on_change)
        self._orders: list[Order] = []  # for models of an engine that is not ready yet
        self._look = Event()
        if self._config.start:
            self.engine = StartedEngine(backend, on_change, host)
        elif self._config.devices:
            self.engine = RunningEngine(backend, on_change)
        self._observer = start_loop(
            f"Watching what {self._config.label} has loaded",
            self._observe,
            lambda: FIRST_LOOK_SECONDS if backend.health.last_error is None and not backend.health.is_up else interval,
            wake=self._look,
            expected=BACKEND_FAULTS,
        )
        self._next_look = 0.0

    @property
    def is_outdated(self) -> bool:
        return _how_it_runs(self._config) != _how_it_runs(self.backend.config) or not self.backend.takes_turns

    @property
    def is_finished(self) -> bool:
        return self.is_retired and not (self.engine and self.engine.has_process)

    @property
    def is_yielding(self) -> bool:
        return any(turn.state == "yielding" for turn, _ in self._turns())

    def retire(self) -> None:
        self.is_retired = True
        self._observer.kill(block=False)
        if self.engine:
            self.engine.is_retired = True

    def _is_open(self) -> bool:
        return self.engine is None or self.engine.state == "ready"

    def _swaps(self) -> bool:
        return bool(self.backend.max_loaded) and self.backend.adapter is not None

    def _observe(self) -> None:
        if self.engine:
            self.engine.observe()
        if self._swaps() and self._is_open() and self.backend.health.is_up:
            self._models.observe()

    def _turns(self) -> Iterator[tuple[Turn, frozenset[str]]]:
        if self.engine:
            yield self.engine, self.backend.models
        for turn in self._models.turns.values():
            yield turn, turn.models

    def had_job(self, runner: JobRunner) -> None:
        for turn, models in self._turns():
            if runner.payload.model in models:
                turn.had_work(runner.payload.priority)

    def obey(self, order: Order) -> None:
        if self.engine and (order.model is None or order.action == "load" or not self._swaps()):
            self.engine.obey(order.action)
        if order.model is not None or (self.engine is None and order.action == "unload"):
            self._orders = [*(each for each in self._orders if each.model != order.model), order]

    def take_in(self, demand: Demand, runners: Sequence[JobRunner]) -> None:
        """Brings its turns up to date with the jobs that run and wait."""
        if self.engine:
            self.engine.watch()
        if not self._swaps() or (self.engine and self.engine.state not in ("ready", "yielding")):
            self._models.forget()
        elif not self._models.is_known and time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + FIRST_LOOK_SECONDS
            self._look.set()
        while self._orders and self._models.is_known:
            order = self._orders.pop(0)
            for model in self._models.turns.values():
                if order.model is None or order.model in model.models:
                    model.obey(order.action)
        for runner in runners:
            self.had_job(runner)
        for turn, models in self._turns():
            is_called = turn.state != "stopped"
            priority = demand.priority_for(self._config.id, models, None if is_called else turn.load_seconds)
            turn.want(None if self.is_retired else priority)

    def contender(self) -> Contender:
        """Its engine, as the policy sees it: loading, until the model that it has loaded has had its first jobs."""
        assert self.engine is not None
        contender = self.engine.contender()
        is_loading = any(
            turn.state == "loading" or (turn.state == "ready" and turn.seconds < turn.load_seconds)
            for turn in self._models.turns.values()
        )
        if contender.state == "ready" and is_loading:
            self.engine.had_work(0)
            return contender._replace(state="loading", must_go=False)
        return contender

    def follow(
        self, turn: Turn, must_leave: bool, demand: Demand, runners: Sequence[JobRunner], seconds: float
    ) -> None:
        """Ends a turn, step by step. `demand` must have been read after the last `publish`."""
        if turn.state == "ready" and must_leave:
            turn.enter("yielding")
        elif turn.state == "yielding" and not must_leave:
            turn.enter("ready")
        elif turn.state == "yielding":
            models = next(models for each, models in self._turns() if each is turn)
            own = [runner for runner in runners if turn is self.engine or runner.payload.model in models]
            view = demand.backends.get(self._config.id)
            # Redis also counts jobs that are on their way here, and those that an earlier owner is finishing.
            if not own and (view is None or view.busy <= len(runners)):
                turn.begin_unloading(seconds)
            elif self.may_pause and turn.seconds >= SECONDS_TO_FINISH:
                for runner in own:
                    runner.pause()

    def swap_models(self, demand: Demand, runners: Sequence[JobRunner], settings: Settings) -> None:
        if not (self._models.is_known and self._is_open() and self.backend.is_owned) or self.is_retired:
            return
        turns = self._models.turns.values()
        contenders = [turn.contender() for turn in turns]
        plan = policy.plan(contenders, self.backend.max_loaded or 1, settings.scheduler.swap_wait)
        for turn in turns:
            if turn.name in plan.load:
                turn.begin_loading(settings.timeouts.load)
            else:
                self.follow(turn, turn.name in plan.leave, demand, runners, settings.timeouts.load)

    def publish(self, engines: Sequence[Contender], swap_wait: float) -> None:
        """Tells the scheduler which models may get jobs, and the fronts why the others may not."""
        engine, notes = self.engine, list[TurnNote]()
        if engine:
            notes.append(engine.note(None, policy.seconds_until_ready(engine.contender(), engines, 1, swap_wait)))
        serving = None if self._is_open() else frozenset[str]()
        if self._swaps() and self._is_open():
            if not self._models.is_known:
                self._models.list_models()
            turns, room = self._models.turns.values(), self.backend.max_loaded or 1
            contenders = [turn.contender() for turn in turns]
            for turn, contender in zip(turns, contenders, strict=True):
                ready_in = policy.seconds_until_ready(contender, contenders, room, swap_wait)
                notes += (turn.note(model, ready_in) for model in sorted(turn.models))
            serving = frozenset(model for turn in turns if turn.state == "ready" for model in turn.models)
        is_stopped = isinstance(engine, StartedEngine) and engine.state not in ("ready", "yielding")
        if (news := Turns(is_stopped, serving, tuple(notes))) != self.backend.turns:
            self.backend.turns = news
            self.backend.report()


def _how_it_runs(config: Backend) -> tuple[object, ...]:
    return config.backend_url, config.start, config.stop, config.devices
