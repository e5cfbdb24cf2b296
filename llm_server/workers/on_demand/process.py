"""The process of an engine that the daemon has started."""

import logging
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import gevent

from llm_server.reaper import STOP_COMMAND_SECONDS, Reaper
from llm_server.settings.model import Backend

log = logging.getLogger(__name__)

GRACE_SECONDS = 10  # between SIGTERM and SIGKILL
KEPT_BYTES = 2**14
KEPT_LINES = 30
LONGEST_LINE = 400


def longest_stop(config: Backend) -> float:
    return 2 * GRACE_SECONDS + (STOP_COMMAND_SECONDS if config.stop else 0)


def run_stop_command(config: Backend, folder: Path, environment: Mapping[str, str]) -> None:
    """Stops an engine that no running daemon has started."""
    Reaper(GRACE_SECONDS, (), config.stop or (), folder, environment).reap()


class EngineProcess:
    def __init__(
        self, config: Backend, folder: Path, environment: Mapping[str, str], held_files: Sequence[int]
    ) -> None:
        """Runs `start` in `folder`. Raises OSError."""
        assert config.start is not None
        self._config = config
        self._output: bytes | None = b""
        self._reaper = Reaper(GRACE_SECONDS, held_files, config.stop or (), folder, environment)
        try:
            self._process = subprocess.Popen(
                config.start,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                cwd=folder,
                env=environment,
                start_new_session=True,
                pass_fds=held_files,
            )
        except OSError:
            self._reaper.reap()
            raise
        self._reaper.watch([self._process.pid])
        self._is_watched = True
        self._reader = gevent.spawn(self._read)

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            while piece := pipe.read(KEPT_BYTES):
                if self._output is not None:
                    self._output = (self._output + piece)[-KEPT_BYTES:]
                gevent.sleep(0.001)  # a pipe that is never empty would starve the jobs

    def forget_output(self) -> None:
        """Keeps no more of what it prints, which from now on may hold prompts."""
        self._output = None

    def last_lines(self) -> tuple[str, ...]:
        self._reader.join(0.2)
        text = (self._output or b"").decode(errors="replace")
        if self._config.api_key:
            text = text.replace(self._config.api_key, "***")
        return tuple(line[:LONGEST_LINE] for line in text.splitlines() if line.strip())[-KEPT_LINES:]

    def exit_problem(self) -> str | None:
        """How it ended, if it has. With a `stop` command, `start` may be one that launches the engine and returns."""
        status = self._process.poll()
        if status is None:
            return None
        if self._is_watched and not _has_members(self._process.pid):
            self._is_watched = False
            self._reaper.watch([])  # the number may come to mean another group
        if status == 0 and self._config.stop:
            return None
        return f"it exited with status {status}" if status >= 0 else f"it was killed by signal {-status}"

    def stop(self) -> None:
        """Returns once every process of its group has exited."""
        self.exit_problem()
        if status := self._reaper.reap():
            log.warning("The stop command of backend %s exited with status %s", self._config.label, status)
        self._process.wait()
        self._reader.kill()


def _has_members(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except (ProcessLookupError, PermissionError):
        return False
    return True
