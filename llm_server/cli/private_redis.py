"""Redis servers that only this user can reach, and the lock on the data directory that they belong to."""

import contextlib
import fcntl
import hashlib
import logging
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import click

from llm_server.cli.supervisor import Supervisor

log = logging.getLogger(__name__)

SECONDS_TO_START = 60
SECONDS_TO_LISTEN = 3
SECONDS_TO_WAIT_FOR_LOCK = 4  # the children of a killed `serve` hold it while they exit
QUEUE, RECORDS = "queue", "records"


def find_server() -> str:
    # ./run puts a Redis from conda-forge into the environment's folder.
    folders = (None, str(Path(sys.prefix, "redis", "bin")))
    for path in (shutil.which(name, path=folder) for folder in folders for name in ("redis-server", "valkey-server")):
        version = path and re.search(
            r" v=(\d+)", subprocess.run([path, "--version"], capture_output=True).stdout.decode()
        )
        if path and version and int(version[1]) >= 7:
            return path
    raise click.ClickException(
        "Found no redis-server (7 or later) or valkey-server on PATH. Install one, for example with "
        "`sudo apt-get install redis-server` or `brew install redis`, or set redis_url in the config."
    )


def socket_url(data_dir: Path, role: str) -> str | None:
    """Where the `serve` that runs on this data directory has its private Redis, if one does."""
    path = (data_dir / "sockets").resolve() / f"{role}.sock"
    return f"unix://{path}" if _has_own_sockets(data_dir) and _answers(path) else None


def _has_own_sockets(data_dir: Path) -> bool:
    """Whether the linked folder was made for this data directory. A copy of one still links to the original's."""
    with contextlib.suppress(OSError):
        return (data_dir / "sockets").resolve().name.startswith(_folder_prefix(data_dir))
    return False


def _folder_prefix(data_dir: Path) -> str:
    found = data_dir.stat()
    return f"llm-server-{hashlib.sha256(b'%d %d' % (found.st_dev, found.st_ino)).hexdigest()[:8]}-"


def restore_sockets(supervisor: Supervisor, data_dir: Path) -> None:
    """If a cleaner of temporary files has removed a socket, stops that Redis, so that it is restarted and makes one."""
    folder = (data_dir / "sockets").resolve()
    for child in supervisor.children:
        role = child.name.removesuffix(" Redis")
        has_settled = child.process.poll() is None and time.monotonic() > child.started + SECONDS_TO_LISTEN
        if role != child.name and has_settled and not (folder / f"{role}.sock").exists():
            with contextlib.suppress(OSError):
                folder.mkdir(mode=0o700, exist_ok=True)
                if folder.lstat().st_uid == os.getuid():  # anyone may have taken the name meanwhile
                    log.warning("The socket of the %s was removed from %s", child.name, folder)
                    child.process.terminate()
                    child.process.wait()


@contextlib.contextmanager
def records_redis(data_dir: Path) -> Iterator[str]:
    """For a command: the URL of the running `serve`'s records, or else of a Redis that runs just for this block."""
    with contextlib.ExitStack() as cleanup:
        # One command at a time, so that none is using a Redis that another is about to stop.
        fcntl.flock(cleanup.enter_context(_open_lock(data_dir, "commands.lock")), fcntl.LOCK_EX)
        if (url := socket_url(data_dir, RECORDS)) is None:
            try:
                url = start_redis(cleanup.enter_context(own_data_dir(data_dir)), data_dir, RECORDS)
            except click.ClickException:
                if (url := socket_url(data_dir, RECORDS)) is None:  # else a `serve` was just starting
                    raise
        yield url


def _open_lock(data_dir: Path, name: str) -> TextIO:
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        return (data_dir / name).open("a")
    except OSError as error:
        raise click.ClickException(f"Cannot use {data_dir}: {error.strerror}. Set data_dir in the config.") from None


@contextlib.contextmanager
def own_data_dir(data_dir: Path) -> Iterator[Supervisor]:
    """Locks the data directory, and gives it a private folder for sockets."""
    with _open_lock(data_dir, "lock") as lock:
        _acquire(lock.fileno(), data_dir)
        link = data_dir / "sockets"
        if link.is_symlink():  # left by a process that was killed
            _remove_sockets(link)
        # A socket's path is limited to about 100 bytes, so it cannot live under data_dir, or a long TMPDIR.
        short_enough = len(tempfile.gettempdir()) < 50
        link.symlink_to(tempfile.mkdtemp(prefix=_folder_prefix(data_dir), dir=None if short_enough else "/tmp"))
        folder = os.open(link, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):
                fcntl.flock(folder, fcntl.LOCK_SH)  # systemd-tmpfiles leaves a locked folder alone, however old
            with Supervisor([lock.fileno()]) as supervisor:
                yield supervisor
        finally:
            os.close(folder)
            _remove_sockets(link)


def _remove_sockets(link: Path) -> None:
    if _has_own_sockets(link.parent):
        folder = link.resolve()
        for role in (QUEUE, RECORDS):
            _ask(folder / f"{role}.sock", b"SHUTDOWN")  # one that outlived its `serve` would share the append-only file
        shutil.rmtree(folder, ignore_errors=True)
    link.unlink(missing_ok=True)


def _acquire(descriptor: int, data_dir: Path) -> None:
    deadline = time.monotonic() + SECONDS_TO_WAIT_FOR_LOCK
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(0.1)
    raise click.ClickException(f"Another llm-server is using {data_dir}. Stop it, or give this one its own data_dir.")


def start_redis(supervisor: Supervisor, data_dir: Path, role: str) -> str:
    """Starts one, and returns its URL. The queue's writes nothing to disk; the records' writes before it answers."""
    sockets = (data_dir / "sockets").resolve()
    path, folder = sockets / f"{role}.sock", data_dir / RECORDS if role == RECORDS else sockets
    folder.mkdir(mode=0o700, exist_ok=True)
    options = {
        "port": "0",
        "unixsocket": str(path),
        "unixsocketperm": "700",
        "dir": str(folder),
        "save": "",
        "appendonly": "yes" if role == RECORDS else "no",
        "appendfsync": "always",
        "aof-use-rdb-preamble": "no",  # plain commands, which an older Redis or Valkey can load too
        "slowlog-max-len": "0",  # it would keep the start of prompts
        "logfile": str(data_dir / f"redis-{role}.log") if role == RECORDS else "/dev/null",
        "loglevel": "warning",
    }
    command = [find_server(), *(word for name, value in options.items() for word in (f"--{name}", value))]
    child = supervisor.start(f"{role} Redis", command)
    deadline = time.monotonic() + SECONDS_TO_START
    while not _answers(path):
        if child.process.poll() is not None or time.monotonic() > deadline:
            hint = f"See {options['logfile']}." if role == RECORDS else f"Try `{command[0]} --port 0` to see why."
            raise click.ClickException(f"The private Redis for the {role} did not start. {hint}")
        time.sleep(0.01)
    return f"unix://{path}"


def _answers(path: Path) -> bool:
    return _ask(path, b"PING").startswith(b"+PONG")


def _ask(path: Path, command: bytes) -> bytes:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(2)
        connection.connect(str(path))
        connection.sendall(command + b"\r\n")
        return connection.recv(16)
    return b""
