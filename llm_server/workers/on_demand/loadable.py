"""The life of anything that is loaded on demand: its state, the admin's orders, and its failures."""

import contextlib
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gevent

from llm_server.queue.messages import AdminAction
from llm_server.scheduler.backends import LoadState, ShownState
from llm_server.scheduler.events import Resident, ResidentState, Verb
from llm_server.workers.faults import BACKEND_FAULTS, describe_fault

log = logging.getLogger(__name__)

GUESSED_LOAD_SECONDS = 15
FIRST_BACK_OFF_SECONDS = 3
LONGEST_BACK_OFF_SECONDS = 120
OBSERVE_SECONDS = 5
STOPPED = "the admin stopped it"


class LoadFailed(Exception):
    """The message is for clients too. Only the admin sees `lines`."""

    def __init__(self, message: str, lines: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.lines = lines


class Loadable(ABC):
    def __init__(self, name: str, label: str, devices: tuple[str, ...], on_change: Callable[[], None]) -> None:
        self.name = name
        self.label = label  # for the log
        self.devices = devices
        self.state: ResidentState = "stopped"
        self.order: AdminAction | None = None  # the admin's, until it has been carried out
        self.changes = 0  # so that an answer to a question from before a change can be dropped
        self.is_stuck = False
        self.is_retired = False  # it has left the config, or is another daemon's now
        self._on_change = on_change
        self._since = self._last_work = time.monotonic()
        self._load_seconds: float | None = None
        self._failure: LoadFailed | None = None
        self._back_off = self._retry_at = 0.0
        self._task: gevent.Greenlet[..., Any] | None = None
        self._is_awaiting_engine = False

    @abstractmethod
    def _load(self, seconds: float) -> None:
        """Returns once it can serve. Raises LoadFailed, or a backend's fault."""

    @abstractmethod
    def _unload(self, seconds: float) -> None:
        """Returns once its memory is free. Raises a backend's fault."""

    def _expected_load_seconds(self) -> float | None:
        return self._load_seconds

    def _output(self) -> tuple[str, ...]:
        """The last lines that it has printed while it loads."""
        return ()

    @contextlib.contextmanager
    def _awaiting_engine(self, seconds: float) -> Iterator[None]:
        """For a step of a load that the admin may cut short, which raises LoadFailed."""
        self._is_awaiting_engine = True
        try:
            with gevent.Timeout(seconds, TimeoutError):
                yield
        finally:
            self._is_awaiting_engine = False

    def _must_go(self) -> bool:
        return self.order == "unload"

    def _shown_state(self) -> ShownState:
        return self.state

    @property
    def seconds(self) -> float:
        """In its present state."""
        return time.monotonic() - self._since

    @property
    def load_seconds(self) -> float:
        known = self._expected_load_seconds() if self.state in ("stopped", "loading") else self._load_seconds
        return known if known is not None else 0 if self.state == "ready" else GUESSED_LOAD_SECONDS

    @property
    def is_backing_off(self) -> bool:
        return time.monotonic() < self._retry_at

    def enter(self, state: ResidentState) -> None:
        self.state, self._since, self.changes = state, time.monotonic(), self.changes + 1
        if state == "ready":
            self.had_work(self._since)
        if (state, self.order) in (("ready", "load"), ("stopped", "unload")):
            self.order = None
        self._on_change()

    def had_work(self, at: float) -> None:
        self._last_work = max(self._last_work, at)

    def obey_admin(self, action: AdminAction) -> None:
        if action == "load":
            self._retry_at = 0
            self.order = None if self.state == "ready" else action
            self.had_work(time.monotonic())
        else:
            self.order = None if self.state == "stopped" else action
            if self._is_awaiting_engine and self._task:
                self._is_awaiting_engine = False
                self._task.kill(LoadFailed(STOPPED), block=False)

    def obey_scheduler(self, verb: Verb, seconds: float) -> None:
        """An order that no longer fits its state is dropped. The next report puts the scheduler right."""
        if (verb, self.state) == ("load", "stopped"):
            self.begin_loading(seconds)
        elif (verb, self.state) == ("unload", "ready"):
            self.begin_unloading(seconds)
        elif (verb, self.state) == ("unload", "loading"):
            log.info("Giving up the load of %s, which only a batch wants", self.label)
            self.obey_admin("unload")
            self.enter("stopping")
        elif verb == "refuse":
            advice = "A backend that shares its device has no `start`, and neither slept nor unloaded its models."
            self.fail(LoadFailed("its device is held by an engine that cannot be stopped", (advice,)))

    def describe(self, backend: str, models: Iterable[str]) -> Resident:
        return Resident(
            self.name,
            backend,
            sorted(models),
            self.devices,
            self.state,
            self._since,
            self.load_seconds,
            is_ordered=self.order == "load",
            may_load=not self.is_backing_off,
            must_go=self.state == "ready" and self._must_go(),
            may_pause=self.order != "unload",  # a paused reply would only have it loaded again
            is_stuck=self.is_stuck,
        )

    def load_state(self, model: str | None) -> LoadState:
        is_loading, measured = self.state == "loading", self._load_seconds
        failure = None if is_loading else self._failure
        return LoadState(
            model,
            self._shown_state(),
            ready_in=0 if self.state == "ready" else math.ceil(self.load_seconds),
            load_seconds=None if measured is None else round(measured, 1),
            error=str(failure) if failure else None,
            retry_in=math.ceil(self._retry_at - time.monotonic()) if self.is_backing_off else None,
            last_lines=self._output() if is_loading else failure.lines if failure else (),
            loading_for=int(self.seconds) if is_loading else None,
        )

    def begin_loading(self, seconds: float) -> None:
        log.info("Loading %s", self.label)
        self.enter("loading")
        self._task = gevent.spawn(self._run_load, seconds)

    def begin_unloading(self, seconds: float) -> None:
        self.enter("stopping")
        self._task = gevent.spawn(self._run_unload, seconds)

    def _run_load(self, seconds: float) -> None:
        try:
            self._load(seconds)
        except Exception as error:
            failure = self._as_failure(error, seconds)
            # The admin's stop counts as a failure, or whoever waits would have it started again at once.
            if not self.is_retired and self.state == "loading":
                self.fail(LoadFailed(STOPPED, failure.lines) if self.order == "unload" else failure)
            self.enter("stopped")
        else:
            self._load_seconds, self._failure, self._back_off = self.seconds, None, 0
            log.info("Loaded %s in %.1f s", self.label, self._load_seconds)
            self.enter("ready")

    def _run_unload(self, seconds: float) -> None:
        try:
            self._unload(seconds)
        except Exception as error:
            failure = self._as_failure(error, seconds)
            log.warning("Could not unload %s: %s", self.label, " ".join((str(failure), *failure.lines)))
            self._unload_failed()
        else:
            log.info("Unloaded %s", self.label)
            self.enter("stopped")

    def _unload_failed(self) -> None:
        self.enter("stopped")

    def _as_failure(self, error: Exception, seconds: float) -> LoadFailed:
        if isinstance(error, LoadFailed):
            return error
        if isinstance(error, TimeoutError):
            return LoadFailed(too_slow(seconds))
        if not isinstance(error, BACKEND_FAULTS):
            log.error("Unexpected failure with %s", self.label, exc_info=error)
        return LoadFailed(describe_fault(error, quote=False), (describe_fault(error),))

    def fail(self, failure: LoadFailed) -> None:
        """Refuses its requests for twice as long as last time."""
        self._back_off = min(2 * self._back_off or FIRST_BACK_OFF_SECONDS, LONGEST_BACK_OFF_SECONDS)
        self._failure, self._retry_at = failure, time.monotonic() + self._back_off
        self.order = None
        output = f". Its last lines: {' | '.join(failure.lines)}" if failure.lines else ""
        log.error(
            "Could not load %s: %s. Its requests are refused for %g s%s", self.label, failure, self._back_off, output
        )


def too_slow(seconds: float) -> str:
    return f"it was not ready within {seconds:g} s (timeouts.load)"
