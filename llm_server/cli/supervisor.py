"""Keeps child processes running, and makes sure that none outlives this one."""

import contextlib
import logging
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from llm_server.runtime.reaper import Reaper

log = logging.getLogger(__name__)

LONGEST_RESTART_PAUSE = 10
STEADY_SECONDS = 30
GRACE_SECONDS = 2  # for children that have lost their supervisor


@dataclass
class Child:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    process: subprocess.Popen[bytes]
    started: float
    pause: float = 0
    restart_at: float | None = None

    def signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)


class Supervisor:
    def __init__(self, held_files: Sequence[int] = ()) -> None:
        """`held_files` (locks) stay open until the last child is gone."""
        self.children: list[Child] = []
        self.is_in_a_hurry = False  # set it to stop waiting for children that are draining
        self._reaper = Reaper(GRACE_SECONDS, held_files)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Stops the children, in the reverse of their starting order."""
        while self.children:
            child = self.children[-1]
            child.process.terminate()
            while child.process.poll() is None and not self.is_in_a_hurry:
                time.sleep(0.02)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(0.5)
            child.signal_group(signal.SIGKILL)
            child.process.wait()
            self.children.pop()
            self._tell_reaper()
        self._reaper.reap()

    def start(self, name: str, command: Sequence[str], environment: Mapping[str, str] | None = None) -> Child:
        merged = {**os.environ, **(environment or {})}
        child = Child(name, command, merged, _spawn(command, merged), time.monotonic())
        self.children.append(child)
        self._tell_reaper()
        return child

    def first_dead(self) -> Child | None:
        return next((child for child in self.children if child.process.poll() is not None), None)

    def restart_the_dead(self) -> None:
        now = time.monotonic()
        for child in self.children:
            if child.restart_at is None and child.process.poll() is not None:
                child.signal_group(signal.SIGKILL)  # its own children may still hold a port
                is_looping = now - child.started < STEADY_SECONDS
                child.pause = min(LONGEST_RESTART_PAUSE, 2 * child.pause or 0.1) if is_looping else 0.1
                child.restart_at = now + child.pause
                log.warning("The %s exited with status %s; restarting it", child.name, child.process.returncode)
            elif child.restart_at is not None and now >= child.restart_at:
                child.process, child.started, child.restart_at = _spawn(child.command, child.environment), now, None
                self._tell_reaper()

    def _tell_reaper(self) -> None:
        self._reaper.watch(child.process.pid for child in self.children)


def _spawn(command: Sequence[str], environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    # In a session of its own, Ctrl-C reaches only the supervisor, which stops children in the right order.
    return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
