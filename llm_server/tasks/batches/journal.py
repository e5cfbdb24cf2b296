"""A batch's results as they come in. This is what makes each line count exactly once.

A result counts once the batch's record says how far its log goes, and that same write charges it. A new holder reads
the earlier logs that far, and runs the other lines again. An entry is `request verdict prompt-tokens generated-tokens
cached-tokens reasoning-tokens JSON`. The logs of 0.2.0 lack the last count, and all of them counts.
"""

import contextlib
import dataclasses
import enum
import errno
import itertools
import math
import os
import shutil
from array import array
from collections import Counter

from llm_server.protocol.usage import Usage
from llm_server.tasks.folder import Folder, in_thread, sync
from llm_server.tasks.log import Log, read_log, size_in_log
from llm_server.tasks.records import Batch
from llm_server.telemetry.outcome import Outcome

SUFFIX = ".journal"


class Verdict(enum.IntEnum):
    ANSWERED = 1
    REFUSED = 2
    NOT_RUN = 3


class Journal:
    """Methods that touch the folder raise OSError, and may be called again."""

    def __init__(self, folder: Folder, batch: Batch, requests: int) -> None:
        """For the holder that `batch` names."""
        self.counts: Counter[int] = Counter()  # by verdict. This and `tokens` cover only what is on the disk
        self.tokens = [0, 0, 0, 0]
        self.bytes = 0
        self._folder = folder
        self._holder = batch.holder
        self._log = Log(folder, f"{batch.id}/{batch.holder}{SUFFIX}")
        self._paths = [self._log.path]
        self._charges: list[tuple[int, Outcome]] = []  # each with the offset at which its result ends
        self._sizes: Counter[int] = Counter()  # by verdict
        self._verdicts = bytearray(requests)
        self._journals, self._offsets = array("I", [0]) * requests, array("Q", [0]) * requests
        for name in folder.names_in(batch.id):
            if name.endswith(SUFFIX):
                self._paths.append(f"{batch.id}/{name}")
                end = batch.journals.get(name.removesuffix(SUFFIX), math.inf)
                for offset, entry in read_log(folder, self._paths[-1]):
                    if offset < end:
                        self._index(len(self._paths) - 1, offset, entry)

    @property
    def unsaved_bytes(self) -> int:
        return self._log.unsaved_bytes

    def has(self, request: int) -> bool:
        return bool(self._verdicts[request])

    def add(self, request: int, verdict: Verdict, result: bytes, usage: Usage, outcomes: list[Outcome]) -> None:
        """`result` is JSON, in which a raw line break can only be white space."""
        text = result.replace(b"\n", b" ").replace(b"\r", b" ")
        tokens = usage.prompt, usage.generated, usage.cached, usage.reasoning
        self._log.add(b"%d %d %d %d %d %d %b" % (request, verdict, *tokens, text))
        self._charges += [(self._log.bytes + self._log.unsaved_bytes, outcome) for outcome in outcomes]

    def save(self) -> None:
        for offset, entry in self._log.save():
            self._index(0, offset, entry)

    def counted_in(self, batch: Batch) -> Batch:
        """The batch with all that is saved. Storing that must charge what is `owed` on the batch as it was."""
        answered = self.counts[Verdict.ANSWERED]
        return dataclasses.replace(
            batch,
            completed=answered,
            failed=self.counts.total() - answered,
            unrun=self.counts[Verdict.NOT_RUN],
            tokens=self.tokens,
            bytes=self.bytes,
            journals={**batch.journals, self._holder: self._log.bytes},
        )

    def owed(self, batch: Batch) -> list[Outcome]:
        """The record says what has been charged, since a write may go through although its answer is lost."""
        charged = batch.journals.get(self._holder, 0)
        self._charges = [(end, outcome) for end, outcome in self._charges if end > charged]
        return [outcome for end, outcome in self._charges if end <= self._log.bytes]

    def _index(self, journal: int, offset: int, entry: bytes) -> None:
        request, verdict, *tokens = map(int, entry[: entry.index(b"{")].split())
        self.bytes += size_in_log(entry)
        if not self._verdicts[request]:
            self._verdicts[request], self._journals[request], self._offsets[request] = verdict, journal, offset
            self.counts[verdict] += 1
            self._sizes[verdict] += len(entry)
            self.tokens = [*map(sum, itertools.zip_longest(self.tokens, tokens, fillvalue=0))]

    def export(self, path: str, *verdicts: Verdict) -> int:
        """Writes the results that have these verdicts as JSONL, in the order of the input. Returns the size.

        It leaves nothing if it fails, and does not begin without room, since it would take what others need.
        """

        def export() -> int:
            if shutil.disk_usage(self._folder.root).free < sum(self._sizes[verdict] for verdict in verdicts):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            with contextlib.ExitStack() as files:
                target = files.enter_context(self._folder.open_to_write(path))
                sources = {}
                for request, verdict in enumerate(self._verdicts):
                    if verdict in verdicts:
                        if (journal := self._journals[request]) not in sources:
                            sources[journal] = files.enter_context(open(self._folder.root / self._paths[journal], "rb"))
                        sources[journal].seek(self._offsets[request])
                        line = sources[journal].readline()
                        target.write(line[line.index(b"{") :])
                sync(target)
                return target.tell()

        try:
            return in_thread(export)
        except OSError:
            self._folder.remove(path)
            raise
