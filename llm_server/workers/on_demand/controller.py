"""Applies the policy to a daemon's backends, several times a second.

Every daemon plans for all engines from what they share in Redis, and acts only on its own.
"""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterable, Mapping

import gevent
from gevent.event import Event

from llm_server.loops import start_loop
from llm_server.queue import cluster, turns
from llm_server.queue.errors import QueueUnavailable
from llm_server.queue.link import Link
from llm_server.queue.messages import Order
from llm_server.queue.turns import Contender, Resident, Waiting
from llm_server.settings.live import LiveSettings
from llm_server.settings.model import Settings
from llm_server.workers.job import JobRunner
from llm_server.workers.on_demand import policy
from llm_server.workers.on_demand.demand import Demand
from llm_server.workers.on_demand.engine import EngineTurn, devices_of
from llm_server.workers.on_demand.environment import engine_environment
from llm_server.workers.on_demand.managed import ManagedBackend
from llm_server.workers.on_demand.process import longest_stop
from llm_server.workers.on_demand.started import Host
from llm_server.workers.on_demand.turn import LoadFailed
from llm_server.workers.served_backend import ServedBackend

TICK_SECONDS = 0.1
RUNNING_JOBS_SECONDS = 0.5


class OnDemand:
    def __init__(self, settings: LiveSettings, link: Link, runners: Callable[[], Iterable[JobRunner]]) -> None:
        self._settings = settings
        self._link = link
        self._runners = runners
        self._host = Host(
            settings.source.folder,
            settings.current.data_dir / "engines",
            lambda backend: engine_environment(os.environ, settings.current, backend),
        )
        self._machine = f"{socket.gethostname()}:{self._host.locks}"  # daemons that see the same lock files
        self._managed: dict[str, ManagedBackend] = {}
        self._owned: dict[str, ServedBackend] = {}
        self._process = link.process
        self._cautious_until = 0.0
        self._running: tuple[float, list[cluster.JobView]] = (float("-inf"), [])
        self._changed = Event()
        self._loop = start_loop(
            "Taking turns", self._tick, TICK_SECONDS, wake=self._changed, expected=(QueueUnavailable,)
        )

    def follow(self, backends: Mapping[str, ServedBackend]) -> None:
        """Takes on the owned backends. Call it when Redis has just named the owners, not when it is out of reach."""
        self._owned = {key: backend for key, backend in backends.items() if backend.is_owned and backend.takes_turns}
        for key, managed in self._managed.items():
            if managed.backend is not self._owned.get(key):
                managed.retire()
        self._changed.set()

    def had_job(self, runner: JobRunner) -> None:
        if managed := self._managed.get(runner.backend.config.id):
            managed.had_job(runner)

    def obey(self, order: Order) -> None:
        if managed := self._managed.get(order.backend):
            managed.obey(order)
            self._changed.set()

    def drain(self) -> None:
        """Stops each engine once its replies have finished."""
        for managed in self._managed.values():
            managed.may_pause = False  # there may be no other daemon to continue them
        self.follow({})

    def close(self) -> None:
        """Returns once every engine that this daemon started has exited."""
        self._loop.kill()
        gevent.joinall([gevent.spawn(each.engine.close) for each in self._managed.values() if each.engine])
        with contextlib.suppress(QueueUnavailable):
            turns.share(self._link, self._machine, ())

    def _tick(self) -> None:
        settings = self._settings.current
        self._renew_managed()
        everything = list(self._managed.values())
        demand = self._read_demand(settings, everything)
        for managed in everything:
            managed.take_in(demand, self._runners_on(managed))
        engines = self._take_turns_on_devices(settings, demand, [each for each in everything if each.engine])
        for managed in everything:
            managed.swap_models(demand, self._runners_on(managed), settings)
            managed.publish(engines, settings.scheduler.swap_wait)

    def _renew_managed(self) -> None:
        """Adds new backends, and replaces one that has a new way to run once its old engine has exited."""
        for key, managed in list(self._managed.items()):
            if managed.is_outdated:
                managed.retire()
            if managed.is_finished:
                del self._managed[key]
                managed.backend.turns = None
        for key, backend in self._owned.items():
            if key not in self._managed and backend.takes_turns:
                self._managed[key] = ManagedBackend(backend, self._host, self._link.interval, self._changed.set)

    def _runners_on(self, managed: ManagedBackend) -> list[JobRunner]:
        return [runner for runner in self._runners() if runner.backend is managed.backend]

    def _read_demand(self, settings: Settings, everything: list[ManagedBackend]) -> Demand:
        models = {model for managed in everything for model in managed.backend.models}
        waiting = turns.demand(self._link, models)
        hosted = {backend.id for backend in settings.cluster if backend.overflow_after is not None}
        overflowed = (
            [job for job in self._running_jobs() if job.backend in hosted and job.model in models] if hosted else []
        )
        is_needed = waiting or overflowed or any(managed.is_yielding for managed in everything)
        views = cluster.snapshot(self._link).backends if is_needed else []
        places = {backend.id: place for place, backend in enumerate(settings.cluster)}
        views.sort(key=lambda view: places.get(view.id, len(places)))
        for job in overflowed:  # or a model that is slow to load would be sent away for ever, and never loaded
            home = (
                view.id for view in views if view.available and job.model in view.contexts and view.id not in hosted
            )
            waiting.append(Waiting(job.model, job.priority, 1, frozenset(home)))
        return Demand(waiting, {view.id: view for view in views}, self._youngest_job)

    def _running_jobs(self) -> list[cluster.JobView]:
        if time.monotonic() - self._running[0] > RUNNING_JOBS_SECONDS:
            self._running = time.monotonic(), cluster.running_jobs(self._link)
        return self._running[1]

    def _youngest_job(self, model: str) -> float:
        return min((job.seconds for job in self._running_jobs() if job.model == model), default=0)

    def _take_turns_on_devices(self, settings: Settings, demand: Demand, own: list[ManagedBackend]) -> list[Contender]:
        """Returns every engine of the cluster that takes turns."""
        shared = [
            managed.engine.resident()._replace(contender=managed.contender()) for managed in own if managed.engine
        ]
        residents = {each.contender.name: each for each in shared}
        others = turns.share(self._link, self._machine, shared)
        residents |= others
        contenders = [each.contender for each in residents.values()] + self._unheard_of(settings, residents)
        plan = policy.plan(contenders, 1, settings.scheduler.swap_wait)
        for managed in own:
            engine = managed.engine
            assert engine is not None
            engine.rivals = [
                config
                for config in settings.cluster
                if config.start and config.id != engine.name and set(devices_of(config)) & set(engine.devices)
                if config.id not in residents or not residents[config.id].stop_seconds
            ]
            if engine.name in plan.load and engine.name not in others:
                self._load(engine, settings)
            elif engine.state == "stopped":
                self._refuse_if_blocked(engine, contenders)
            elif engine.state == residents[engine.name].contender.state or engine.is_retired:
                must_leave = engine.name in plan.leave or engine.is_retired
                managed.follow(engine, must_leave, demand, self._runners_on(managed), settings.timeouts.load)
        return contenders

    def _unheard_of(self, settings: Settings, residents: Mapping[str, Resident]) -> list[Contender]:
        """Engines that no daemon describes, yet may hold their devices: someone else runs them, or Redis restarted."""
        if self._process != self._link.process:
            self._process, self._cautious_until = self._link.process, time.monotonic() + self._link.lease_seconds
        return [
            Contender(config.id, devices_of(config), "stopping")
            for config in settings.cluster
            if config.id not in residents and (not config.start or time.monotonic() < self._cautious_until)
        ]

    def _load(self, engine: EngineTurn, settings: Settings) -> None:
        stop_seconds = longest_stop(engine.config) if engine.config.start else 0
        loading = Resident(engine.contender()._replace(state="loading"), stop_seconds)
        if turns.take_devices(self._link, self._machine, loading) and engine.state == "stopped":
            engine.begin_loading(settings.timeouts.load)

    def _refuse_if_blocked(self, engine: EngineTurn, contenders: list[Contender]) -> None:
        stuck = [each for each in contenders if each.is_stuck and set(each.devices) & set(engine.devices)]
        if stuck and engine.contender().waited is not None:
            advice = "A backend that shares its device has no `start`, and neither slept nor unloaded its models."
            engine.fail(LoadFailed("its device is held by an engine that cannot be stopped", (advice,)))
