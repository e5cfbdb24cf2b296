"""Which backends have seen each prefix, so that a conversation returns to the cache that holds it."""

from collections.abc import Mapping
from typing import NamedTuple

from llm_server.scheduler.jobs import JobState
from llm_server.scheduler.pools import Slots

GENERATION_ENTRIES, GENERATION_SECONDS = 50_000, 900  # two generations bound the entries in number and in age
MOST_HOLDERS = 8  # a prefix that so many backends have counts as everybody's
SHARED_AFTER_FORKS, WORTH_SHARING_BYTES = 2, 512
WORTH_WAITING_BYTES, BYTES_PER_SECOND_OF_WAIT = 2048, 4000
TRAFFIC_HALF_LIFE = 256  # in jobs


class Prefix(NamedTuple):
    forks: int  # how many prompts have parted ways there
    holders: tuple[str, ...]  # backends, the latest first


class Known(NamedTuple):
    """A prefix of one job that some backend has seen."""

    place: int  # among the job's prefixes
    bytes: int
    prefix: Prefix
    is_shared: bool  # it is an opening that many prompts have, rather than one conversation


class Choice(NamedTuple):
    backend: Slots
    hold_seconds: float = 0  # for how long to wait for it, since it is full
    room: str = ""  # set if the job must wait in a lane with this `room` instead

    @property
    def must_wait(self) -> bool:
        return bool(self.hold_seconds or self.room)


class Affinity:
    def __init__(self, backends: Mapping[str, Slots]) -> None:
        self.unsaved: dict[str, Prefix] = {}
        self._backends = backends
        self._recent: dict[str, Prefix] = {}
        self._older: dict[str, Prefix] = {}
        self._generation_began = float("-inf")
        self._traffic: dict[str, tuple[float, int]] = {}  # by backend: new conversations, as of which job

    def restore(self, saved: Mapping[str, Prefix], now: float) -> None:
        """Takes what an earlier leader knew."""
        self._age(now)
        self._older.update(saved)

    def _age(self, now: float) -> None:
        age = now - self._generation_began
        if age > GENERATION_SECONDS or len(self._recent) > GENERATION_ENTRIES:
            self._older = self._recent if age < 2 * GENERATION_SECONDS else {}
            self._recent, self._generation_began = {}, now

    def known_prefixes(self, job: JobState, now: float) -> list[Known]:
        """The longest first."""
        self._age(now)
        known = [
            Known(place, size, prefix, prefix.forks >= SHARED_AFTER_FORKS or size <= job.job.opening_bytes)
            for place, (digest, size) in enumerate(job.job.prefixes)
            if (prefix := self._recent.get(digest) or self._older.get(digest))
        ]
        return known[::-1]

    def choose(self, job: JobState, free: Slots, known: list[Known], longest_hold: float, seq: int) -> Choice:
        """Where a job should go, given that `free` has room for it."""
        warm, gain = self._backends.get(job.job.paused_on), job.bytes
        if not (warm and warm.takes_jobs and warm.suits(job.lane)):
            warm, gain = self._warmest(job, free, known, seq)
        if warm is None:
            return Choice(free)
        is_large = gain >= WORTH_WAITING_BYTES
        if warm.has_room(job.lane, job.is_idle):
            return Choice(warm if is_large or warm.share_in_use <= free.share_in_use + 0.5 else free)
        if is_large and longest_hold > 0 and warm.held < warm.state.slots:
            return Choice(warm, min(longest_hold, gain / BYTES_PER_SECOND_OF_WAIT))
        return Choice(free)

    def _warmest(self, job: JobState, free: Slots, known: list[Known], seq: int) -> tuple[Slots | None, int]:
        """The least busy backend with the longest known prefix, and how many bytes of it `free` lacks.

        An opening that many prompts share is not followed for little, nor to backends that draw far more than `free`.
        """
        for each in known:
            holders = [
                backend
                for backend in map(self._backends.get, each.prefix.holders)
                if backend and backend.takes_jobs and backend.state.overflow is None and backend.suits(job.lane)
            ]
            if holders:
                gain = each.bytes - _cached_bytes(known, free.id)
                most_traffic = max(self._traffic_of(backend.id, seq) for backend in holders)
                is_lopsided = gain < WORTH_SHARING_BYTES or most_traffic > 2 * self._traffic_of(free.id, seq)
                if gain > 0 and not (is_lopsided and each.is_shared):
                    return min(holders, key=lambda backend: backend.share_in_use), gain
                break
        return None, 0

    def _traffic_of(self, backend: str, seq: int) -> float:
        """How many conversations have lately begun on a backend."""
        traffic, counted_at = self._traffic.get(backend, (0, 0))
        return traffic * float(0.5 ** ((seq - counted_at) / TRAFFIC_HALF_LIFE))

    def remember(self, job: JobState, backend: str, known: list[Known], seq: int) -> bool:
        """Notes that a backend now has the job's prompt. Returns whether it had this conversation already."""
        prefixes, longest = job.job.prefixes, known[0] if known else None
        seen = {each.place: each.prefix for each in known}
        for place, (digest, _) in enumerate(prefixes):
            forks, holders = seen.get(place, (0, ()))
            is_longest = longest is not None and place == longest.place
            if is_longest or backend not in holders:
                holders = holders if backend in holders else (backend, *holders[: MOST_HOLDERS - 1])
                has_forked = is_longest and place < len(prefixes) - 1
                self._recent[digest] = self.unsaved[digest] = Prefix(forks + has_forked, holders)
        carries_on = longest is not None and backend in longest.prefix.holders and not longest.is_shared
        if not carries_on:
            self._traffic[backend] = self._traffic_of(backend, seq) + 1, seq
        return carries_on


def _cached_bytes(known: list[Known], backend: str) -> int:
    cached = (each for each in known if backend in each.prefix.holders or len(each.prefix.holders) >= MOST_HOLDERS)
    return next((each.bytes for each in cached), 0)
