"""Which earlier prompt each prompt begins like, so that the history can tell a conversation's turns without any hash.

Only one person's prompts are compared. Otherwise whoever reads the history could send a guess at another's prompt, and
see whether the two overlap.
"""

from typing import NamedTuple

from llm_server.scheduler.jobs import Job

GENERATION_ENTRIES = 50_000  # two generations are kept


class Overlap(NamedTuple):
    request: str = ""  # the latest that had the longest prefix in common
    bytes: int = 0


class Overlaps:
    def __init__(self) -> None:
        self._recent: dict[str, str] = {}  # the latest request, by person and prefix
        self._older: dict[str, str] = {}

    def note_start(self, job: Job) -> Overlap:
        if job.has_started_before or not job.prefixes:
            return Overlap()
        if len(self._recent) > GENERATION_ENTRIES:
            self._older, self._recent = self._recent, {}
        found, person, request = Overlap(), job.principal.person, job.request
        for digest, size in reversed(job.prefixes):
            key = person + digest
            if not found.request and (other := self._recent.get(key) or self._older.get(key, request)) != request:
                found = Overlap(other, size)
            self._recent[key] = request
        return found
