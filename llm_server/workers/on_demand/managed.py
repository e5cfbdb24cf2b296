"""One backend that is loaded on demand: as a whole on its devices, model by model, or both."""

import time
from collections.abc import Callable, Iterator

from gevent.event import Event

from llm_server.queue.messages import AdminOrder
from llm_server.runtime.loops import start_loop
from llm_server.scheduler.events import Resident
from llm_server.settings.model import Backend
from llm_server.workers.faults import BACKEND_FAULTS
from llm_server.workers.on_demand.engine import Engine, RunningEngine
from llm_server.workers.on_demand.loadable import Loadable
from llm_server.workers.on_demand.models import SwappedModel, SwappedModels
from llm_server.workers.on_demand.started import Host, StartedEngine
from llm_server.workers.served_backend import Loading, ServedBackend

FIRST_LOOK_SECONDS = 0.1


class ManagedBackend:
    def __init__(self, backend: ServedBackend, host: Host, interval: float, on_change: Callable[[], None]):
        self.backend = backend
        self.engine: Engine | None = None
        self.is_retired = False
        self._config = backend.config
        self._models = SwappedModels(backend, on_change)
        self._orders: list[AdminOrder] = []  # for models of an engine that is not ready yet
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
        return _how_it_runs(self._config) != _how_it_runs(self.backend.config) or not self.backend.is_on_demand

    @property
    def is_finished(self) -> bool:
        return self.is_retired and not (self.engine and self.engine.has_process)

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

    def loadables(self) -> Iterator[Loadable]:
        """Those that the scheduler may load or unload just now."""
        if self.engine:
            yield self.engine
        if self._models.is_known and self._is_open() and self.backend.is_owned and not self.is_retired:
            yield from self._models.by_name.values()

    def obey_admin(self, order: AdminOrder) -> None:
        if self.engine and (order.model is None or order.action == "load" or not self._swaps()):
            self.engine.obey_admin(order.action)
        if order.model is not None or (self.engine is None and order.action == "unload"):
            self._orders = [*(each for each in self._orders if each.model != order.model), order]

    def watch(self) -> None:
        """Notices what has happened unasked, and passes on the admin's orders that had to wait. Does not block."""
        if self.engine:
            self.engine.watch()
            self.engine.had_work(time.monotonic() if self.backend.open_calls else self.backend.last_call_began)
        if not self._swaps() or not self._is_open():
            self._models.forget()
        elif not self._models.is_known:
            self._models.list_models()
            if time.monotonic() > self._next_look:
                self._next_look = time.monotonic() + FIRST_LOOK_SECONDS
                self._look.set()
        while self._orders and self._models.is_known:
            order = self._orders.pop(0)
            for model in self._models.by_name.values():
                if order.model is None or order.model in model.models:
                    model.obey_admin(order.action)

    def residents(self) -> Iterator[Resident]:
        for each in self.loadables():
            if isinstance(each, SwappedModel):
                yield each.describe(self._config.id, each.models)._replace(room=self.backend.max_loaded or 1)
            else:
                yield each.describe(self._config.id, self.backend.models)

    def publish(self) -> None:
        """Reports which models may get jobs, and why the others may not."""
        loads = [self.engine.load_state(None)] if self.engine else []
        for each in self._models.by_name.values() if self._swaps() and self._is_open() else ():
            loads += map(each.load_state, sorted(each.models))
        is_stopped = isinstance(self.engine, StartedEngine) and self.engine.state != "ready"
        if (news := Loading(is_stopped, tuple(loads))) != self.backend.loading:
            self.backend.loading = news
            self.backend.report()


def _how_it_runs(config: Backend) -> tuple[object, ...]:
    return config.backend_url, config.start, config.stop, config.devices
