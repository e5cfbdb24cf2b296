"""The batches' folder: the one place where prompts and replies reach the disk.

An uploaded file is named by its id. A batch has a folder of that kind of name, for its journals and its results.
The disk may be a slow network share, so it is only ever touched from a thread. Each call opens its file for itself,
so a greenlet that is killed meanwhile leaves nothing open.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, ParamSpec, TypeVar

import gevent

from llm_server.settings.model import Settings
from llm_server.tasks.batches.records import FORMAT

P = ParamSpec("P")
T = TypeVar("T")

PIECE_BYTES = 2**18
_LINES_AT_ONCE, _LINE_BYTES_AT_ONCE = 100, 2**17  # what the caller works through before other greenlets get a turn
_OUR_NAMES = re.compile(r"(file-|batch_)[0-9a-f]{30}")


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

    def untouched_since(self, moment: float) -> list[str]:
        """The ids of files and batches that were last written before then."""

        def find() -> list[str]:
            ours = (path for path in self.root.glob("*") if _OUR_NAMES.fullmatch(path.name))
            return [path.name for path in ours if path.stat().st_mtime < moment]

        return in_thread(find)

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

    def lines(self, path: str, longest: int = -1) -> Iterator[tuple[int, bytes]]:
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

        offset = 0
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


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _remove(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
