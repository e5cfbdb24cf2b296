"""Lock files, which keep an engine and its devices to one process on this machine, whatever Redis knows."""

import fcntl
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path


class Locks:
    """A set of locks. The engine and its reaper inherit them, so they outlast a daemon until both are gone."""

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
