"""An engine that the daemon starts when it is wanted."""

import contextlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import gevent

from llm_server.backends.statuses import UNAVAILABLE
from llm_server.backends.transport import Transport
from llm_server.protocol.errors import ApiError
from llm_server.queue.messages import AdminAction
from llm_server.settings.model import Backend
from llm_server.workers.faults import BACKEND_FAULTS
from llm_server.workers.on_demand.engine import Engine
from llm_server.workers.on_demand.loadable import LoadFailed, too_slow
from llm_server.workers.on_demand.process import GRACE_SECONDS, EngineProcess, Locks, run_stop_command
from llm_server.workers.served_backend import ServedBackend

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
STRAY_SECONDS = 3  # for an engine that is on its way out to close its port


class Host(NamedTuple):
    """What this daemon's engines are run with."""

    work: Path  # where commands run
    locks: Path
    environment_for: Callable[[Backend], Mapping[str, str]]


class StartedEngine(Engine):
    def __init__(self, backend: ServedBackend, on_change: Callable[[], None], host: Host) -> None:
        super().__init__(backend, on_change)
        self._host = host
        self._process: EngineProcess | None = None
        self._own_lock: Locks | None = None
        self._device_locks: Locks | None = None
        self._shown: tuple[int, tuple[str, ...]] = 0, ()  # its output, and the second in which that was read

    @property
    def has_process(self) -> bool:
        return self._process is not None or self.state != "stopped"

    def obey_admin(self, action: AdminAction) -> None:
        super().obey_admin(action)
        if action == "unload" and self.is_asleep:
            self.order = action

    def watch(self) -> None:
        if self._process is None or self.state in ("loading", "stopping"):
            return
        if problem := self._process.exit_problem():
            log.warning("The engine of %s has gone: %s", self.label, problem)
            self._failure = LoadFailed(problem)
            self.order = "unload"
            self.begin_unloading(GRACE_SECONDS)
        elif self.is_asleep and (self.is_retired or self.order == "unload" or self._is_in_the_way_asleep()):
            self.begin_unloading(GRACE_SECONDS)

    def close(self) -> None:
        self.is_retired = True
        if self._task is not None:
            self._task.join()
        self._stop()

    def _is_in_the_way_asleep(self) -> bool:
        return any(rival.address == self.config.address for rival in self.rivals)

    def _output(self) -> tuple[str, ...]:
        """It changes once a second at most, since each change is reported."""
        if self._shown[0] != (second := int(self.seconds)):
            self._shown = second, self._process.lines_so_far() if self._process else ()
        return self._shown[1]

    def _must_go(self) -> bool:
        return super()._must_go() or (self._backend.is_owned and not self._backend.health.is_up)

    def _load(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        try:
            self._wait_for(self._take_locks, deadline, "an earlier engine still holds its device or its address")
            self._clear_away([rival for rival in self.rivals if rival.id not in self.running])
            if self.is_asleep and self._woke(deadline):
                return
            self._start()
            self._wait_for(self._is_ready, deadline, too_slow(seconds))
        except Exception as error:
            if isinstance(error, LoadFailed) and self._process is not None:
                error.lines = error.lines or self._process.last_lines()
            self._stop()
            raise

    def _take_locks(self) -> bool:
        try:
            self._own_lock = self._own_lock or Locks(self._host.locks, [f"address {self.config.address}"])
            self._device_locks = self._device_locks or Locks(self._host.locks, self.config.devices)
        except OSError as error:
            raise LoadFailed("the daemon cannot write to its data_dir", (str(error),)) from None
        return self._own_lock.take() and self._device_locks.take()

    def _clear_away(self, configs: Sequence[Backend]) -> None:
        """Stops engines that answer although no daemon runs them: started by hand, or left over from a `stop`."""
        for config in filter(_answers, configs):
            if config.stop and config.runs_on in (None, self.config.runs_on):
                run_stop_command(config, self._host.work, self._host.environment_for(config))
            if not _falls_silent(config, STRAY_SECONDS):
                advice = f"Something that no daemon has started answers at {config.public_url}. Stop it."
                raise LoadFailed("another program holds its device or its address", (advice,))

    def _woke(self, deadline: float) -> bool:
        with contextlib.suppress(*BACKEND_FAULTS), self._awaiting_engine(deadline - time.monotonic()):
            self._wake()
            if self._backend.check_now():
                return True
        log.warning("Could not wake %s, so it is started again", self.label)
        self._stop_process()
        return False

    def _start(self) -> None:
        assert self.config.start and self._own_lock and self._device_locks
        self._clear_away([self.config])
        try:
            files = (*self._own_lock.files, *self._device_locks.files)
            self._process = EngineProcess(self.config, self._host.work, self._host.environment_for(self.config), files)
        except OSError as error:
            detail = f"{self.config.start[0]}: {error.strerror}"
            raise LoadFailed(f"its start command could not be run ({error.strerror})", (detail,)) from None

    def _is_ready(self) -> bool:
        assert self._process is not None
        is_healthy = self._backend.check_now()
        if problem := self._process.exit_problem():
            raise LoadFailed(problem)
        if is_healthy:
            self._process.forget_output()
        return is_healthy

    def _wait_for(self, condition: Callable[[], bool], deadline: float, problem: str) -> None:
        while not condition():
            if self.is_retired or self.order == "unload" or time.monotonic() > deadline:
                lines = self._process.last_lines() if self._process else ()
                last_check = (f"Its last health check: {self._backend.health.last_error}",) if self._process else ()
                raise LoadFailed(problem, lines + last_check)
            gevent.sleep(POLL_SECONDS)

    def _unload(self, seconds: float) -> None:
        is_for_good = self.is_retired or self.order == "unload" or self.is_asleep or not self._backend.health.is_up
        if not (is_for_good or self._is_in_the_way_asleep()):
            with contextlib.suppress(*BACKEND_FAULTS), gevent.Timeout(seconds, TimeoutError):
                if self._sleep() and self._device_locks:
                    self._device_locks.release()
                    return
        self._stop()

    def _stop(self) -> None:
        self._stop_process()
        for locks in filter(None, (self._device_locks, self._own_lock)):
            locks.close()
        self._device_locks = self._own_lock = None

    def _stop_process(self) -> None:
        if self._process is not None:
            self._process.stop()
            if self.config.stop:  # the engine need not have been among the processes that have exited
                _falls_silent(self.config, GRACE_SECONDS)
        self._process, self.is_asleep = None, False


def _answers(config: Backend) -> bool:
    """Whether an engine is at its address. A proxy in front of one that is gone does not count."""
    try:
        with gevent.Timeout(1, TimeoutError):
            Transport(config).read("/v1/models")
    except ApiError as error:
        return error.status not in UNAVAILABLE
    except BACKEND_FAULTS:
        return False
    return True


def _falls_silent(config: Backend, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while _answers(config):
        if time.monotonic() > deadline:
            return False
        gevent.sleep(POLL_SECONDS)
    return True
