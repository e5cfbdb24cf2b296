"""What one engine's KV cache holds, in tokens, as far as the scheduler can tell.

Engines evict what was used longest ago. So a session is still cached if all that has been used since fits beside it,
and a new one has room only if what it would push out is nothing that must be kept.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from llm_server.protocol.usage import Usage
from llm_server.runtime.recent import put_latest
from llm_server.scheduler.backends import BackendState, Cache
from llm_server.scheduler.calibration import Calibration
from llm_server.scheduler.events import CacheView, Ended, ShownSession
from llm_server.scheduler.jobs import JobState
from llm_server.scheduler.sessions import Session

FILLED_SHARE = 0.95  # the rest is for short prompts, and for what the estimates miss
LONG_TOKENS, LONG_SHARES = 2048, (1 / 100, 1 / 8)  # a shorter prompt is cheap to read again, and is not followed
WARM_SHARE = 0.5  # of a prompt, that must be cached for it to count as warm
LIKELY_REPLY_TOKENS, MOST_REPLY_SHARE = 512, 1 / 16
FEWEST_BYTES_PER_TOKEN = 2  # whatever else a prompt has is media, which its hashes do not cover
CACHES_PER_COMPARISON = 3  # prompts of this many times the cache are sent before the engine's hits are compared
MOST_IDLE_SESSIONS = 128  # which bounds the cost of a decision where the reach is very large
MOST_OPENINGS = 256


class Room(NamedTuple):
    """Tokens that would be left beside a newcomer. It has no room if they are negative."""

    now: float
    soon: float  # once the sessions that are kept have had their next turns, and are no longer the oldest


class Claim(NamedTuple):
    """The first in line for a cache, whom no long prompt may pass."""

    job: JobState
    is_promised: bool = False  # it has room, and waits for a slot
    is_owed: Callable[[Session], bool] | None = None  # set if those sessions must give way for it to get room


class Ledger:
    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.calibration = Calibration()
        self.claim: Claim | None = None
        self.running: dict[JobState, None] = {}  # with a session
        self.idle: dict[Session, None] = {}  # the oldest first
        self.short: set[JobState] = set()  # running, with none
        self.short_tokens = 0.0  # of those
        self._passed = 0.0  # all that such jobs have ever added to the cache
        self._openings: dict[str, None] = {}  # that they have lately had
        self._longest_prompt: float = cache.tokens
        self._reread_seconds = 0.0

    def follow(self, state: BackendState, cache: Cache, is_lost: bool) -> None:
        self.cache = cache
        self._longest_prompt = max((each or cache.tokens for each in state.contexts.values()), default=cache.tokens)
        counts = state.cache_counts
        if is_lost or (counts and self.calibration.has_restarted(counts)):
            self.idle.clear()
            self._openings.clear()
        if counts:
            self.calibration.compare(counts, CACHES_PER_COMPARISON * min(cache.tokens, self.reach))

    # Sizes

    @property
    def reach(self) -> float:
        """How many tokens can be used before the oldest are evicted."""
        return max(self.cache.tokens, self.cache.offloaded) * self.calibration.reach_factor

    @property
    def running_tokens(self) -> float:
        return self.short_tokens + sum(job.tokens for job in self.running)

    def is_long(self, job: JobState) -> bool:
        least, most = (share * self.cache.tokens for share in LONG_SHARES)
        return job.job.prompt_tokens > min(max(LONG_TOKENS, least), most)

    def size(self, job: JobState) -> float:
        """What a job would take. That of a short prompt leaves out an opening that is cached."""
        return self._prompt_tokens(job) * (1 - self._share_of_opening(job)) + self._reply_tokens(job)

    def _prompt_tokens(self, job: JobState) -> float:
        correction = (job.session and job.session.correction) or self.calibration.correction(job.account.id)
        correction = max(correction, 1) if self.cache.is_strict else correction
        return min(job.job.prompt_tokens * correction, self._longest_prompt)

    def _reply_tokens(self, job: JobState) -> float:
        return min(job.job.most_reply_tokens, LIKELY_REPLY_TOKENS, MOST_REPLY_SHARE * self.cache.tokens)

    def _share_of_opening(self, job: JobState) -> float:
        if job.session or self.cache.is_strict:
            return 0
        digest, size = job.job.opening
        return size / job.job.prefixes[-1][1] if digest in self._openings else 0

    def reread_seconds(self, session: Session | None = None) -> float:
        """What the engine takes to read a session, or its typical one."""
        if session:
            return session.tokens * self.calibration.seconds_per_token
        sizes = [each.tokens for each in self.sessions()] or [0]
        return sum(sizes) / len(sizes) * self.calibration.seconds_per_token

    # What it holds

    def sessions(self) -> list[Session]:
        """The latest to have been used first."""
        return [*[job.session for job in self.running if job.session], *reversed(self.idle)]

    def _stack(self, without: Session | None = None) -> Iterator[tuple[Session, float, float]]:
        """Each session, what it adds, and all that is at least as recent. An opening counts once."""
        depth, openings = min(self.short_tokens, self.cache.tokens / 2), set[str]()
        for session in self.sessions():
            if session is not without:
                own = session.tokens
                if session.opening not in openings:
                    openings.add(session.opening)
                elif not self.cache.is_strict:
                    own *= 1 - session.opening_bytes / session.bytes
                depth += own
                yield session, own, depth + (self._passed - session.mark if session in self.idle else 0)

    def cached_share(self, job: JobState) -> float:
        """How much of a job's prompt the engine has."""
        if (session := job.session) is None:
            return self._share_of_opening(job)
        share, reach = 0.0, self.reach
        for other, own, depth in self._stack():
            if other is session.previous:
                left = other.bytes * (1 - min(own, max(0, depth - reach)) / other.tokens)
                return max(share, session.share_of(min(session.kept_bytes, int(left))))
            if other.opening == session.opening and depth <= reach:
                share = session.share_of(session.opening_bytes)
        return share

    def room(self, job: JobState, is_kept: Callable[[Session], bool]) -> Room:
        """Endless if no other session runs or is kept, since waiting would then make no more."""
        newcomer, size = job.session, self.size(job)
        running = now = soon = 0.0
        has_opening = False
        for session, own, depth in self._stack(newcomer and newcomer.previous) if self.calibration.is_trusted else ():
            if session not in self.idle:
                running = now = soon = depth
            elif is_kept(session):
                now, soon = depth, soon + own
            else:
                continue
            has_opening = has_opening or (newcomer is not None and session.opening == newcomer.opening)
        is_shared, reach = has_opening and not self.cache.is_strict, self.reach
        shared = size * newcomer.share_of(newcomer.opening_bytes) if newcomer and is_shared else 0
        most = FILLED_SHARE * min(self.cache.tokens, reach) - running + shared - size if running else math.inf
        most = min(most, self.strict_room() - size)

        def left(used: float) -> float:
            return min(most, FILLED_SHARE * reach - used + shared - size) if used > running else most

        return Room(left(now), left(soon))

    def strict_room(self) -> float:
        """What may start without making the running requests fail."""
        is_limited = self.cache.is_strict and (self.short or self.running)
        return self.cache.tokens - self.running_tokens if is_limited else math.inf

    def view(self, now: float) -> CacheView:
        sessions = [
            ShownSession(
                session.path[1],
                session.path[2],
                round(own),
                "running" if session not in self.idle else "held" if session.held_until > now else "idle",
                round(now - session.admitted, 1),
            )
            for session, own, depth in self._stack()
            if depth - own / 2 <= self.reach or session not in self.idle
        ]
        hit_rate, lost_seconds = self.calibration.hit_rate, round(self._reread_seconds, 3)
        return CacheView(self.cache.tokens, round(self.reach), hit_rate, lost_seconds, sessions)

    # A job's way through

    def __contains__(self, job: JobState) -> bool:
        return job in self.running or job in self.short

    def add(self, job: JobState, now: float) -> None:
        session, prompt_tokens, cached = job.session, self._prompt_tokens(job), self.cached_share(job)
        job.tokens = self.size(job)
        if session is None:
            self.short.add(job)
            self.short_tokens += job.tokens
            if opening := job.job.opening[0]:
                put_latest(self._openings, opening, None, MOST_OPENINGS)
        else:
            previous = session.previous
            stays = previous in self.idle and cached >= WARM_SHARE
            session.tokens, session.admitted = job.tokens, previous.admitted if previous and stays else now
            self._reread_seconds += max(0, session.share_of(session.kept_bytes) - cached) * self.reread_seconds(session)
            cached *= min(1, session.bytes / FEWEST_BYTES_PER_TOKEN / prompt_tokens)
            job.cached_share, self.running[job] = cached, None
            if previous:
                self.idle.pop(previous, None)
        self.calibration.expect(prompt_tokens, cached)

    def note_progress(self, job: JobState, usage: Usage) -> None:
        """The engine's count replaces the estimate, and a reply that outgrows what was set aside for it gets more."""
        if job.session or self.cache.is_strict:
            set_aside = self._reply_tokens(job)
            margin = min(set_aside / 2, max(0, job.job.most_reply_tokens - usage.generated))
            prompt = self._prompt_tokens(job) if usage.estimated or not usage.prompt else usage.prompt
            self._resize(job, prompt + max(set_aside, usage.generated + margin))

    def _resize(self, job: JobState, tokens: float) -> None:
        if job.session:
            job.session.tokens = tokens
        else:
            self.short_tokens += tokens - job.tokens
        job.tokens = tokens

    def remove(self, job: JobState, ended: Ended) -> None:
        """What the engine never began on leaves nothing behind."""
        session, usage = job.session, ended.usage if ended.usage and ended.usage.prompt else None
        if usage:
            self._learn_from(job, usage, ended.first_token_seconds)
        if session is None:
            self.short.remove(job)
            self.short_tokens = self.short_tokens - job.tokens if self.short else 0
            self._passed += job.tokens if usage else 0
            return
        del self.running[job]
        if usage:
            self.idle[session], session.mark = None, self._passed
        reach = self.reach
        for evicted in [each for each, own, depth in self._stack() if depth - own > reach]:
            self.idle.pop(evicted, None)
        if len(self.idle) > MOST_IDLE_SESSIONS:
            del self.idle[next(iter(self.idle))]

    def _learn_from(self, job: JobState, usage: Usage, first_token_seconds: float | None) -> None:
        prompt = job.tokens - self._reply_tokens(job)
        if not usage.estimated:
            correction = self.calibration.note_size(job.account.id, usage.prompt, job.job.prompt_tokens)
            prompt = usage.prompt if job.session else min(prompt, usage.prompt)
            if job.session:
                job.session.correction = correction
        self._resize(job, max(1, prompt + usage.generated))
        unread = prompt - (usage.cached or prompt * job.cached_share)
        if job.session and first_token_seconds and unread > max(0, prompt * (1 - WARM_SHARE)):
            self.calibration.note_reading(unread, first_token_seconds)
