"""A batch's results as they come in. This is what makes each line count exactly once.

Each holder of a batch appends to a journal of its own, so a frozen one can damage nobody else's. A new holder reads
them all and keeps the first result of each request. A journal's line is
`CRC request verdict prompt-tokens generated-tokens cached-tokens JSON`.
"""

import contextlib
import enum
import zlib
from array import array
from collections import Counter

from llm_server.protocol.usage import Usage
from llm_server.tasks.batches.folder import Folder, in_thread, sync

SUFFIX = ".journal"
_CRC_BYTES = 9


class Verdict(enum.IntEnum):
    ANSWERED = 1
    REFUSED = 2
    NOT_RUN = 3


class Journal:
    """Methods that touch the folder raise OSError."""

    def __init__(self, folder: Folder, batch_id: str, holder: str, requests: int) -> None:
        self.counts: Counter[int] = Counter()  # by verdict. This and `tokens` cover only what is on the disk
        self.tokens = [0, 0, 0]
        self.bytes = 0
        self.unsaved_bytes = 0
        self._folder = folder
        self._batch_id = batch_id
        self._paths = [f"{batch_id}/{holder}{SUFFIX}"]  # its own comes first
        self._own_bytes = 0
        self._unsaved: list[bytes] = []
        self._verdicts = bytearray(requests)
        self._journals, self._offsets = array("I", [0]) * requests, array("Q", [0]) * requests

    def read_earlier(self) -> None:
        for name in self._folder.names_in(self._batch_id):
            if name.endswith(SUFFIX):
                self._paths.append(f"{self._batch_id}/{name}")
                for offset, entry in self._folder.lines(self._paths[-1]):
                    if entry[:_CRC_BYTES] == _checksum(memoryview(entry)[_CRC_BYTES:]):  # else a crash tore it
                        self._index(len(self._paths) - 1, offset, entry)

    def has(self, request: int) -> bool:
        return bool(self._verdicts[request])

    def add(self, request: int, verdict: Verdict, usage: Usage, result: bytes) -> None:
        """`result` is JSON, in which a raw line break can only be white space."""
        text = result.replace(b"\n", b" ").replace(b"\r", b" ")
        entry = b"%d %d %d %d %d %b\n" % (request, verdict, usage.prompt, usage.generated, usage.cached, text)
        self._unsaved.append(_checksum(entry) + entry)
        self.unsaved_bytes += len(self._unsaved[-1])

    def save(self) -> None:
        """After a failure nothing is lost, and it may be called again."""
        if not (entries := self._unsaved.copy()):
            return
        self._folder.write(self._paths[0], self._own_bytes, b"".join(entries), durably=True)
        del self._unsaved[: len(entries)]
        for entry in entries:
            self._index(0, self._own_bytes, entry)
            self._own_bytes += len(entry)
            self.unsaved_bytes -= len(entry)

    def _index(self, journal: int, offset: int, entry: bytes) -> None:
        request, verdict, *tokens = map(int, entry[:128].split(b" ", 6)[1:6])
        self.bytes += len(entry)
        if not self._verdicts[request]:
            self._verdicts[request], self._journals[request], self._offsets[request] = verdict, journal, offset
            self.counts[verdict] += 1
            self.tokens = [total + count for total, count in zip(self.tokens, tokens, strict=True)]

    def export(self, path: str, *verdicts: Verdict) -> int:
        """Writes the results that have these verdicts as JSONL, in the order of the input. Returns the size."""

        def export() -> int:
            with contextlib.ExitStack() as files:
                target = files.enter_context(self._folder.open_to_write(path))
                sources = {}
                for request, verdict in enumerate(self._verdicts):
                    if verdict in verdicts:
                        if (journal := self._journals[request]) not in sources:
                            sources[journal] = files.enter_context(open(self._folder.root / self._paths[journal], "rb"))
                        sources[journal].seek(self._offsets[request])
                        target.write(sources[journal].readline().split(b" ", 6)[6])
                sync(target)
                return target.tell()

        return in_thread(export)


def _checksum(data: bytes | memoryview) -> bytes:
    return b"%08x " % zlib.crc32(data)
