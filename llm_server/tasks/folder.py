"""The folder: the one place where prompts and replies reach the disk.

Each entry of the records has a file or a folder that is named by its id.
The disk may be a slow network share, so it is only ever touched from a thread. Each call opens its file for itself,
so a greenlet that is killed meanwhile leaves nothing open.
"""

import contextlib
import errno
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, ParamSpec, TypeVar

import gevent

from llm_server.queue import redis_keys
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.link import Link
from llm_server.queue.scripts import Argument
from llm_server.settings.model import Settings
from llm_server.tasks.records import FORMAT

P = ParamSpec("P")
T = TypeVar("T")

PIECE_BYTES = 2**18
_LINES_AT_ONCE, _LINE_BYTES_AT_ONCE = 100, 2**17  # what the caller works through before other greenlets may run
_OUR_NAMES = re.compile(r"(file-|batch_|items_)[0-9a-f]{30}|resp_[0-9a-f]{24}")
_LONGEST_IN_MEMORY_SECONDS = 2 * 86400  # in case no front is there to remove it


def in_thread(function: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
    def run() -> T | OSError:
        try:
            return function(*arguments, **named)
        except OSError as error:
            return error  # gevent would print a raised one

    result: T | OSError = gevent.get_hub().threadpool.apply(run)
    if isinstance(result, OSError):
        raise result
    return result


class Folder:
    """Reads and writes the folder. Paths are relative to it, and methods raise OSError."""

    def __init__(self, settings: Settings) -> None:
        self.root = settings.data_dir / settings.batches.folder.expanduser() / f"v{FORMAT}"

    def has(self, path: str) -> bool:
        return in_thread(os.path.isfile, self.root / path)

    def names_in(self, path: str) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            return sorted(in_thread(os.listdir, self.root / path))
        return []

    def ages(self) -> dict[str, float]:
        """When each id's file or folder was last written."""

        def find() -> dict[str, float]:
            ages: dict[str, float] = {}
            for path in self.root.glob("*"):
                with contextlib.suppress(FileNotFoundError):
                    if _OUR_NAMES.fullmatch(path.name):
                        ages[path.name] = path.stat().st_mtime
            return ages

        return in_thread(find)

    def get(self, path: str) -> bytes:
        return in_thread((self.root / path).read_bytes)

    def read(self, path: str, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        """The bytes of each span, which is an offset and a size."""

        def read() -> list[bytes]:
            with open(self.root / path, "rb") as file:
                return [os.pread(file.fileno(), size, offset) for offset, size in spans]

        return in_thread(read)

    def pieces(self, path: str) -> Iterator[bytes]:
        offset = 0
        while piece := self.read(path, [(offset, PIECE_BYTES)])[0]:
            offset += len(piece)
            yield piece

    def lines(self, path: str, longest: int = -1, offset: int = 0) -> Iterator[tuple[int, bytes]]:
        """Each line with its offset and its line break. One that is longer than `longest` comes in parts."""

        def read(offset: int) -> list[bytes]:
            with open(self.root / path, "rb") as file:
                file.seek(offset)
                lines: list[bytes] = []
                while len(lines) < _LINES_AT_ONCE and file.tell() < offset + _LINE_BYTES_AT_ONCE:
                    if not (line := file.readline(longest)):
                        break
                    lines.append(line)
                return lines

        while lines := in_thread(read, offset):
            for line in lines:
                yield offset, line
                offset += len(line)

    def write(self, path: str, offset: int, data: bytes, durably: bool = False) -> None:
        """Writes at an offset, so it may be repeated after a failure."""

        def write() -> None:
            with self.open_to_write(path) as file:
                file.seek(offset)
                file.write(data)
                if durably:
                    sync(file)

        in_thread(write)

    def open_to_write(self, path: str) -> BinaryIO:
        """Opens a file, from a thread. Only this user can read what is made."""
        target = self.root / path
        for folder in (self.root.parent, self.root, target.parent):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return open(os.open(target, os.O_WRONLY | os.O_CREAT, 0o600), "wb")

    def remove(self, path: str) -> None:
        in_thread(_remove, self.root / path)


class Memory:
    """Takes the folder's place for what must not reach the disk. Its files are strings in the queue's Redis."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def get(self, path: str) -> bytes:
        data: bytes | None = self._command("GET", path)
        if data is None:
            raise FileNotFoundError(errno.ENOENT, "the queue's Redis has lost it")
        return data

    def lines(self, path: str, offset: int = 0) -> Iterator[tuple[int, bytes]]:
        """Each whole line. It reads in pieces, since a reader takes only a few lines at a time."""
        rest = b""
        while piece := self._command("GETRANGE", path, start := offset + len(rest), start + PIECE_BYTES - 1):
            *lines, rest = (rest + piece).split(b"\n")
            for line in lines:
                yield offset, line + b"\n"
                offset += len(line) + 1

    def write(self, path: str, offset: int, data: bytes, durably: bool = False) -> None:
        self._command("SET", path, "", "NX", "EX", _LONGEST_IN_MEMORY_SECONDS)
        self._command("SETRANGE", path, offset, data)

    def remove(self, path: str) -> None:
        self._command("UNLINK", path)

    def _command(self, name: str, path: str, *arguments: Argument) -> Any:
        try:
            return self._link.command(name, redis_keys.UNSTORED + path, *arguments)
        except QueueUnavailable:
            raise OSError(errno.EIO, "the queue's Redis is away, or out of memory") from None


Place = Folder | Memory


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _remove(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
