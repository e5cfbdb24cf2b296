"""A task's append-only log. Each holder has one of its own, so a frozen one can damage nobody else's.

An entry is one line, after its CRC.
"""

import zlib
from collections.abc import Iterator

from llm_server.tasks.folder import Place

CRC_BYTES = 9


class Log:
    def __init__(self, place: Place, path: str) -> None:
        self.path = path
        self.bytes = 0  # that have been saved
        self.unsaved_bytes = 0
        self._place = place
        self._unsaved: list[bytes] = []

    def add(self, entry: bytes) -> None:
        """`entry` has no line break."""
        self._unsaved.append(b"%b%b\n" % (_checksum(entry + b"\n"), entry))
        self.unsaved_bytes += len(self._unsaved[-1])

    def save(self) -> list[tuple[int, bytes]]:
        """Returns what it has written, as `read_log` would. After an OSError nothing is lost: call it again."""
        saved = []
        if lines := self._unsaved.copy():
            self._place.write(self.path, self.bytes, b"".join(lines), durably=True)
            del self._unsaved[: len(lines)]
        for line in lines:
            saved.append((self.bytes, line[CRC_BYTES:-1]))
            self.bytes += len(line)
            self.unsaved_bytes -= len(line)
        return saved


def read_log(place: Place, path: str, offset: int = 0) -> Iterator[tuple[int, bytes]]:
    """Each entry with its line's offset, up to one that is being written, or that a crash has torn. Raises OSError."""
    for start, line in place.lines(path, offset=offset):
        if line[:CRC_BYTES] != _checksum(memoryview(line)[CRC_BYTES:]):
            return
        yield start, line[CRC_BYTES:-1]


def size_in_log(entry: bytes) -> int:
    return CRC_BYTES + len(entry) + 1


def _checksum(data: bytes | memoryview) -> bytes:
    return b"%08x " % zlib.crc32(data)
