"""A whole engine that shares its devices: it is started and stopped, or put to sleep and woken."""

import time
from collections.abc import Callable, Iterable, Sequence

import gevent

from llm_server.scheduler.backends import ShownState
from llm_server.scheduler.events import Resident, ResidentState
from llm_server.settings.model import Backend
from llm_server.workers.on_demand.loadable import OBSERVE_SECONDS, Loadable
from llm_server.workers.on_demand.process import longest_stop
from llm_server.workers.served_backend import ServedBackend

GUESSED_WAKE_SECONDS = 3


class Engine(Loadable):
    def __init__(self, backend: ServedBackend, on_change: Callable[[], None]) -> None:
        self.config = config = backend.config  # as it was when this began
        super().__init__(config.id, f"backend {config.label}", config.own_devices, on_change)
        self.is_asleep = False
        self.rivals: Sequence[Backend] = ()  # the others with a `start` on its devices
        self.running: Sequence[str] = ()  # those that some daemon had a process for, when this one was told to load
        self._backend = backend
        self._known_seconds: dict[bool, float] = {True: GUESSED_WAKE_SECONDS}  # by whether it was asleep

    @property
    def has_process(self) -> bool:
        return False

    def describe(self, backend: str, models: Iterable[str]) -> Resident:
        resident = super().describe(backend, models)
        stop_seconds = longest_stop(self.config) if self.has_process else 0
        return resident._replace(stop_seconds=stop_seconds, may_load=resident.may_load and not self.is_retired)

    def watch(self) -> None:
        """Notices what has happened to it unasked. Does not block."""

    def observe(self) -> None:
        """Asks it what has happened to it unasked."""

    def close(self) -> None:
        """Returns once nothing that it started is running."""

    def enter(self, state: ResidentState) -> None:
        if (self.state, state) == ("loading", "ready"):
            self._known_seconds[self.is_asleep], self.is_asleep = self.seconds, False
        super().enter(state)

    def _expected_load_seconds(self) -> float | None:
        return self._known_seconds.get(self.is_asleep)

    def _shown_state(self) -> ShownState:
        return "asleep" if self.is_asleep and self.state == "stopped" else super()._shown_state()

    def _must_go(self) -> bool:
        idle_stop = self._backend.config.idle_stop
        is_idle = idle_stop is not None and time.monotonic() - self._last_work >= idle_stop
        return not self.is_stuck and (is_idle or self.is_retired or super()._must_go())

    def _sleep(self) -> bool:
        """Returns whether it has a sleep mode."""
        sleeper = self._backend.adapter.sleeper() if self._backend.adapter else None
        if sleeper is None or sleeper.is_asleep() is None:
            return False
        sleeper.sleep()
        self.is_asleep = True
        return True

    def _wake(self) -> None:
        if self.is_asleep and self._backend.adapter and (sleeper := self._backend.adapter.sleeper()):
            sleeper.wake()


class RunningEngine(Engine):
    """One with `devices` and no `start`. Someone else runs it, and it frees its devices when it is asked to."""

    def __init__(self, backend: ServedBackend, on_change: Callable[[], None]) -> None:
        super().__init__(backend, on_change)
        self.state = "stopping"  # until it has been seen, it may hold its devices
        self._has_been_seen = False

    def observe(self) -> None:
        backend, changes = self._backend, self.changes
        if self._has_been_seen and self.state not in ("stopped", "ready"):
            return
        is_asleep = loaded = None
        if not backend.health.is_up or backend.adapter is None:
            if backend.health.last_error is None:
                return
            is_present = False
        else:
            with gevent.Timeout(OBSERVE_SECONDS, TimeoutError):
                is_asleep = sleeper.is_asleep() if (sleeper := backend.adapter.sleeper()) else None
                loaded = backend.adapter.swapper().loaded()
            is_present = not is_asleep if loaded is None else bool(loaded) or self.state == "ready"
        if changes != self.changes:
            return
        self._has_been_seen, self.is_asleep = True, bool(is_asleep)
        self.is_stuck = is_present and is_asleep is None and loaded is None
        state: ResidentState = "ready" if is_present else "stopped"
        if state != self.state:
            self.enter(state)

    def _load(self, seconds: float) -> None:
        with self._awaiting_engine(seconds):
            self._wake()

    def _unload(self, seconds: float) -> None:
        assert self._backend.adapter is not None
        swapper = self._backend.adapter.swapper()
        with gevent.Timeout(seconds, TimeoutError):
            if not self._sleep():
                for model in swapper.loaded() or ():
                    swapper.unload(model)

    def _unload_failed(self) -> None:
        self.is_stuck, self.order = True, None  # until it is next observed
        self.enter("ready")
