"""Starts a target's processes and accounts for them and all their descendants. Needs Linux."""

import asyncio
import ipaddress
import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

STOP_SECONDS = 2


class Amount(NamedTuple):
    total: float
    redis: float  # the part of the total that is Redis's

    def since(self, earlier):
        return Amount(self.total - earlier.total, self.redis - earlier.redis)


class Processes:
    def __init__(self, folder, log):
        self.folder, self.log = folder, log
        self._roots = []
        self._commands = []

    def start(self, *command, **variables):
        # A bare environment, so that no key, proxy or telemetry setting of the user's reaches a target.
        environment = {"PATH": os.environ["PATH"], "HOME": str(self.folder), "LANG": "C.UTF-8", "DO_NOT_TRACK": "1"}
        with open(self.log, "ab") as log:
            process = subprocess.Popen(
                [str(word) for word in command],
                cwd=self.folder,
                env=environment | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._roots.append(process)
        self._commands.append((command, variables))
        return process

    def running(self, role):
        return [process for process in self._tree() if role in process.cmdline()]

    def kill_and_restart(self):
        """SIGKILL for every process at once, as in a crash of the machine."""
        for process in self._tree():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for root in self._roots:
            root.wait()
        commands, self._commands, self._roots = self._commands, [], []
        for command, variables in commands:
            self.start(*command, **variables)

    async def stop(self):
        everyone = self._tree()
        for root in self._roots:
            root.terminate()
        deadline = time.monotonic() + STOP_SECONDS
        while any(root.poll() is None for root in self._roots) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        for process in everyone:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        for root in self._roots:
            root.wait()

    def require_alive(self):
        for root in self._roots:
            if root.poll() is not None:
                output = self.log.read_text(errors="replace")
                raise RuntimeError(f"{root.args[0]} exited with status {root.returncode}:\n{output[-2000:]}")

    def require_loopback(self):
        for process in self._tree():
            with suppress(psutil.NoSuchProcess):
                for socket in process.net_connections():
                    if not ipaddress.ip_address(socket.laddr.ip).is_loopback:
                        raise RuntimeError(f"{process.name()} has a socket on {socket.laddr.ip}:{socket.laddr.port}")

    def cpu_seconds(self):
        # A process's CPU clock, as clock_getcpuclockid(3) names it: nanoseconds, where /proc counts 10 ms ticks.
        return self._sum(lambda process: time.clock_gettime(~process.pid << 3 | 2))

    def megabytes(self):
        """Proportional set size: a page that several processes share is divided between them."""
        return self._sum(lambda process: process.memory_full_info().pss / 1e6)

    def peak_megabytes(self, role=None):
        """The largest resident size that any one process has had. With a role, any that runs that subcommand."""
        return self.largest_megabytes(role, "VmHWM")

    def largest_megabytes(self, role, field="VmRSS"):
        peaks = [0.0]
        for process in self._tree():
            with suppress(OSError, TypeError, psutil.NoSuchProcess):
                if role is None or role in process.cmdline():
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peaks.append(int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 / 1e6)
        return max(peaks)

    def resident_megabytes(self):
        """Quicker to read than `megabytes`, and never lower."""
        return self._sum(lambda process: process.memory_info().rss / 1e6).total

    async def settle(self, seconds=60):
        """Wait until the processes have done the work that they were given: under a fifth of a core for 0.2 s."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            before = self.cpu_seconds()
            await asyncio.sleep(0.2)
            if self.cpu_seconds().since(before).total < 0.04:
                return
        raise TimeoutError(f"still busy after {seconds} s")

    def _sum(self, measure):
        total = redis = 0.0
        for process in self._tree():
            with suppress(psutil.NoSuchProcess, OSError):
                amount = measure(process)
                total += amount
                redis += amount if process.name().startswith(("redis", "valkey")) else 0
        return Amount(total, redis)

    def _tree(self):
        roots = [psutil.Process(root.pid) for root in self._roots if root.poll() is None]
        return [process for root in roots for process in (root, *root.children(recursive=True))]
