"""Real processes: Redis, fronts and daemons."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import redis

from llm_server.cli.private_redis import find_server
from tests.support.fork_server import ROLES, ForkedProcess
from tests.support.waiting import free_port, wait_until

LLM_SERVER = [sys.executable, "-m", "llm_server"]


class Process:
    """Runs in a process group of its own, with its output in a file.

    A front or a daemon is forked, unless it has an `env` or a `cwd`, which might change what it imports. So is a
    worker, whose `env` holds its token.
    """

    def __init__(self, command, log_path, env=None, cwd=None):
        self.command, self.log_path, self.env, self.cwd = [str(word) for word in command], log_path, env or {}, cwd
        self.start()

    def start(self):
        with open(self.log_path, "ab") as log:
            words = self.command[len(LLM_SERVER) :]
            is_role = self.command == LLM_SERVER + words and words[0] in ROLES
            if is_role and not self.cwd and (not self.env or words[0] == "join"):
                self.popen = ForkedProcess(words, self.log_path, os.environ | self.env)
                return
            self.popen = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | self.env,
                cwd=self.cwd,
                start_new_session=True,
            )

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def signal_group(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)

    def kill(self):
        self.signal_group(signal.SIGKILL)
        self.popen.wait()

    def terminate(self, timeout=30):
        self.popen.terminate()
        return self.popen.wait(timeout)


class RedisServer(Process):
    def __init__(self, folder, *options, program=None):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)
        home = folder / f"redis-{self.port}"
        home.mkdir()
        basics = ["--bind", "127.0.0.1", "--port", self.port, "--save", "", "--dir", home]
        super().__init__([program or find_server(), *basics, *options], home / "log")

    def start(self):
        super().start()
        wait_until(self._answers, "Redis to start")

    def _answers(self):
        try:
            return self.client.ping()
        except redis.AuthenticationError:
            return True
        except redis.RedisError:
            return False


def is_alive(process):
    """Of a psutil.Process."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
