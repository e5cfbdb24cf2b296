"""An engine's process: its environment, the lock files that keep it alone on its devices, and its start and stop."""

import fcntl
import hashlib
import logging
import os
import re
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import parse_qsl

import gevent

from llm_server.runtime.reaper import STOP_COMMAND_SECONDS, Reaper
from llm_server.settings.model import Backend, Settings, key_digest

_OWN_NAME = re.compile("_?LLM_SERVER_(?!ENGINE_)")  # the bundled engine's are for an engine
_GENERATED_KEY = re.compile(r"(sk-llm|join)-[0-9a-f]{48}|admin-[\w-]{43}")  # these are in no setting
_FOR_A_TERMINAL = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\a\x1b\n]*(\a|\x1b\\)|\x1b\(B|[\0-\b\v\f\x0e-\x1f]")
SHORTEST_PIECE = 5  # a shorter value, such as a device's number, may be in a secret by chance

log = logging.getLogger(__name__)

GRACE_SECONDS = 10  # between SIGTERM and SIGKILL
KEPT_BYTES = 2**14
KEPT_LINES = 30
LONGEST_LINE = 400


class Locks:
    """A set of locks. An engine's reaper inherits them, so they outlast a daemon until the engine is gone.

    The engine does not, or any helper that it detaches would hold them for good.
    """

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        """Raises OSError."""
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        paths = (folder / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.lock" for name in sorted(set(names)))
        self.files = [os.open(path, os.O_RDWR | os.O_CREAT, 0o600) for path in paths]

    def take(self) -> bool:
        """All of them or none. Does not block."""
        try:
            for file in self.files:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.release()
            return False
        return True

    def release(self) -> None:
        for file in self.files:
            fcntl.flock(file, fcntl.LOCK_UN)

    def close(self) -> None:
        self.release()
        while self.files:
            os.close(self.files.pop())


def engine_environment(variables: Mapping[str, str], settings: Settings, own: Backend) -> dict[str, str]:
    """It goes by values, so it also finds a secret's copy under a name that the config never reads."""
    urls = [url for url in (settings.redis_url, settings.records_url) if url]
    urls += [backend.backend_url for backend in settings.cluster if backend.id != own.id]
    logins = [login for url in urls for login in re.findall("://([^/]+@)", url)]
    queries = [value for url in urls for name, value in parse_qsl(url.partition("?")[2]) if not name.startswith("ssl_")]
    passwords = [login.removesuffix("@").split(":", 1)[-1] for login in logins]
    secrets = [*filter(None, _keys(settings, own)), *passwords, *queries]
    whole = {*secrets, settings.redis_url, settings.records_url}
    digests = {*settings.keys_by_digest, *(token.digest for token in settings.join_tokens)}
    marks = [*logins, *(f"?{url.partition('?')[2]}" for url in urls if "?" in url)]  # however the URL was spelled

    def is_secret(value: str) -> bool:
        return value != own.api_key and bool(
            value in whole
            or any(mark in value for mark in marks)
            or (len(value) >= SHORTEST_PIECE and any(value in secret for secret in secrets))
            or key_digest(value) in digests
            or _GENERATED_KEY.fullmatch(value)
        )

    return {name: value for name, value in variables.items() if not (_OWN_NAME.match(name) or is_secret(value.strip()))}


def _keys(settings: Settings, own: Backend) -> Iterator[str | None]:
    yield from settings.service_keys.values()
    yield from (key.key for key in settings.keys)
    yield from (backend.api_key for backend in settings.cluster if backend.id != own.id)
    yield from (value for backend in settings.cluster if backend.id != own.id for value in backend.headers.values())
    if settings.sign_on and settings.sign_on.oidc:
        yield settings.sign_on.oidc.client_secret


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
        """Waits a moment for those that are still in the pipe."""
        self._reader.join(0.2)
        return self.lines_so_far()

    def lines_so_far(self) -> tuple[str, ...]:
        text = _FOR_A_TERMINAL.sub("", (self._output or b"").decode(errors="replace"))
        if self._config.api_key:
            text = text.replace(self._config.api_key, "***")
        lines = (line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))  # a progress bar redraws itself
        return tuple(line[:LONGEST_LINE] for line in lines if line.strip())[-KEPT_LINES:]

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
