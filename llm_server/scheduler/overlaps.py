"""Which earlier prompt each prompt begins like, so that the history can tell a conversation's turns without any hash.

Only one person's prompts are compared. Otherwise whoever reads the history could send a guess at another's prompt, and
see whether the two overlap.
"""

from typing import NamedTuple

from llm_server.scheduler.jobs import JobState

GENERATION_ENTRIES = 50_000  # two generations are kept
CACHED_SECONDS = 600  # for which a prompt that no ledger follows is taken to stay cached


class Overlap(NamedTuple):
    request: str = ""  # the latest that had the longest prefix in common
    bytes: int = 0
    cached_share: float = 0  # of the prompt, as far as the scheduler can tell


class Overlaps:
    def __init__(self) -> None:
        self._recent: dict[str, tuple[str, str, float]] = {}  # by person and prefix: a request, its backend and start
        self._older: dict[str, tuple[str, str, float]] = {}

    def note_start(self, state: JobState) -> Overlap:
        job = state.job
        if job.has_started_before or not job.prefixes:
            return Overlap()
        if len(self._recent) > GENERATION_ENTRIES:
            self._older, self._recent = self._recent, {}
        found, person, own = Overlap(), job.principal.person, (job.request, state.backend, state.started)
        for digest, size in reversed(job.prefixes):
            key = person + digest
            if not found.request and (other := self._recent.get(key) or self._older.get(key, own))[0] != own[0]:
                is_warm = state.session is None and other[1] == own[1] and own[2] - other[2] < CACHED_SECONDS
                found = Overlap(other[0], size, size / job.prefixes[-1][1] if is_warm else 0)
            self._recent[key] = own
        return found._replace(cached_share=state.cached_share) if state.cached_share > found.cached_share else found
