"""Which earlier prompt each prompt begins like, so that the history can tell a conversation's turns without any hash.

Only one person's prompts are compared. Otherwise whoever reads the history could send a guess at another's prompt, and
see whether the two overlap.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from llm_server.runtime.recent import put_latest
from llm_server.scheduler.jobs import JobState

GENERATION_ENTRIES = 50_000  # two generations are kept
CACHED_SECONDS = 600  # for which a prompt that no ledger follows is taken to stay cached
MOST_UNSAVED = 200

Seen = tuple[str, str, float]  # a request, its backend and its start


class Overlap(NamedTuple):
    request: str = ""  # the latest that had the longest prefix in common
    bytes: int = 0
    cached_share: float = 0  # of the prompt, as far as the scheduler can tell


class Overlaps:
    def __init__(self) -> None:
        self.unsaved: dict[str, Seen] = {}  # each prompt's longest prefix, which its next turn will have too
        self._recent: dict[str, Seen] = {}  # by person and prefix
        self._older: dict[str, Seen] = {}
        self._inherited_until = -math.inf  # no ledger knows of the prompts that began before this

    def restore(self, saved: Mapping[str, Seen], now: float) -> None:
        """Takes what an earlier leader knew, or everyone would pay for their history again."""
        self._older.update(saved)
        self._inherited_until = now

    def note_start(self, state: JobState, has_ledger: bool) -> Overlap:
        job = state.job
        if job.has_started_before or not job.prefixes:
            return Overlap()
        if len(self._recent) > GENERATION_ENTRIES:
            self._older, self._recent = self._recent, {}
        found, person, own = Overlap(), job.principal.person, (job.request, state.backend, state.started)
        for digest, size in reversed(job.prefixes):
            key = person + digest
            if not found.request and (other := self._recent.get(key) or self._older.get(key, own))[0] != own[0]:
                is_followed = has_ledger and state.session is not None and other[2] >= self._inherited_until
                is_warm = not is_followed and other[1] == own[1] and own[2] - other[2] < CACHED_SECONDS
                found = Overlap(other[0], size, size / job.prefixes[-1][1] if is_warm else 0)
            self._recent[key] = own
        put_latest(self.unsaved, person + job.prefixes[-1][0], own, MOST_UNSAVED)
        return found._replace(cached_share=state.cached_share) if state.cached_share > found.cached_share else found
