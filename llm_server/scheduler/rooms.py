"""Who gets room in an engine's KV cache, so that sessions which outgrow it together do not keep evicting each other.

A session that is cached goes on at once, and keeps its room through a tool call. Any other long prompt that does not
fit waits in the line, which `line.py` orders. Every time is a multiple of what the engine takes to read a context
again, since that is what a change of places costs.
"""

import itertools
import math
from collections.abc import Callable, Mapping

from llm_server.protocol.usage import Usage
from llm_server.scheduler.affinity import Choice
from llm_server.scheduler.events import CacheView, Ended
from llm_server.scheduler.jobs import IN_LINE, JobState
from llm_server.scheduler.ledger import WARM_SHARE, Ledger
from llm_server.scheduler.pools import Pool, Slots
from llm_server.scheduler.sessions import Session, Sessions

REREADS_TO_HOLD, LONGEST_HOLD_SECONDS = 5, 60  # after a tool call. An engine that has nothing to do holds for one
REREADS_TO_LIVE, LONGEST_LIFE_SECONDS = 24, 120  # for which a batch may not evict a session
QUIET_SHARE = 0.25  # of a cache, in use by what runs


def is_kept_from(job: JobState, ledger: Ledger, now: float) -> Callable[[Session], bool]:
    """Which idle sessions a job may not evict."""
    is_busy = bool(ledger.running or ledger.short)

    def is_kept(session: Session) -> bool:
        if job.is_batch:
            return session.held_until > now or (session.is_at_work and session.live_until > now)
        is_brief = now - session.idle_since < ledger.reread_seconds(session)
        return job.session is not None and session.held_until > now and (is_busy or is_brief or session.awaits_slot)

    return is_kept


def load_with(job: JobState, backend: Slots, now: float) -> float:
    """The share of a cache that would be in use, where what must be read counts twice."""
    if (ledger := backend.ledger) is None:
        return backend.share_in_use
    live = sum(session.tokens for session in ledger.idle if session.live_until > now)
    return (ledger.running_tokens + live + 2 * ledger.size(job) * (1 - ledger.cached_share(job))) / ledger.cache.tokens


def is_worth_moving_to(backend: Slots) -> bool:
    """For a session that is cached elsewhere. Reading it again would only slow an engine that is busy too."""
    return backend.ledger is None or backend.ledger.running_tokens < QUIET_SHARE * backend.ledger.cache.tokens


def home_of(job: JobState, backends: Mapping[str, Slots]) -> Slots | None:
    """The backend that still has a session's history."""
    session = job.session
    if not (session and session.previous and (home := backends.get(session.previous.backend))):
        return None
    if home.ledger is None or not (home.takes_jobs and home.suits(job.lane._replace(room=""))):
        return None
    least = min(WARM_SHARE, 0.9 * session.share_of(session.kept_bytes))
    return home if session.previous in home.ledger.idle and home.ledger.cached_share(job) >= least else None


def _may_go_on(job: JobState, home: Slots) -> bool:
    """Whether a session passes the line: it fits beside what runs, has not swollen, and owes nobody its room."""
    ledger, previous = home.ledger, job.session and job.session.previous
    assert ledger is not None and previous is not None
    has_swollen = ledger.size(job) > 2 * previous.tokens + ledger.cache.tokens / 20
    must_yield = job.is_batch or (ledger.claim and ledger.claim.is_owed and ledger.claim.is_owed(previous))
    return not (has_swollen or must_yield) and ledger.room(job, lambda _: False).now >= 0


def _lets_pass(job: JobState, ledger: Ledger | None) -> bool:
    """A short prompt passes the line, unless that could keep the first in line out for ever."""
    if ledger is None or not ledger.cache.is_strict:
        return True
    first = ledger.claim and ledger.claim.job
    beside_first = ledger.cache.tokens - ledger.short_tokens - ledger.size(first) if first else math.inf
    return ledger.size(job) <= min(ledger.strict_room(), beside_first)


def _has_free_room(job: JobState, ledger: Ledger | None, now: float) -> bool:
    """Room that nobody holds or waits for."""
    return ledger is None or (ledger.claim is None and ledger.room(job, is_kept_from(job, ledger, now)).now >= 0)


class Rooms:
    def __init__(self, backends: Mapping[str, Slots]) -> None:
        self._backends = backends
        self._sessions = Sessions()

    def place(self, job: JobState, chosen: Slots, follows_a_prefix: bool, pool: Pool, now: float) -> Choice:
        """Where a job goes that could have a slot on `chosen`."""
        if not job.job.prompt_tokens or (chosen.ledger is None and job.session is None):
            return Choice(chosen)
        if job.room:
            fits = chosen.ledger is None or chosen.ledger.size(job) <= chosen.ledger.strict_room()
            return Choice(chosen, room="" if fits else IN_LINE)
        self._recognise(job, chosen.ledger)
        others = (self._backends[name] for name in pool.open if name != chosen.id)
        able = itertools.chain([chosen], (each for each in others if each.ledger and each.could_take(job)))
        if job.session is None and not job.is_batch:
            found = next((each for each in able if _lets_pass(job, each.ledger)), None)
            return Choice(found or chosen, room="" if found else IN_LINE)
        home = home_of(job, self._backends)
        goes_on = home is not None and _may_go_on(job, home)
        if home and goes_on and home.could_take(job):
            return Choice(home)
        fitting = (each for each in able if home in (None, each) or is_worth_moving_to(each))
        if roomy := [each for each in fitting if _has_free_room(job, each.ledger, now)]:
            stays = chosen in roomy and follows_a_prefix
            return Choice(chosen if stays else min(roomy, key=lambda each: load_with(job, each, now)))
        return Choice(chosen, room=home.id if home and goes_on else IN_LINE)

    def _recognise(self, job: JobState, ledger: Ledger | None) -> None:
        if job.session is None and ledger and ledger.is_long(job):
            job.session = Session(job.path, job.priority, job.group.weight, job.job.prefixes)
            self._sessions.recognise(job.session, job.job.opening_bytes, job.submitted)

    def start(self, job: JobState, backend: Slots, now: float) -> None:
        ledger = backend.ledger if job.job.prompt_tokens else None
        self._recognise(job, ledger)
        if ledger:
            ledger.add(job, now)
        if session := job.session:
            session.backend = backend.id
            self._sessions.remember(session)

    def note_progress(self, job: JobState, usage: Usage) -> bool:
        """Returns whether its cache is about to overflow."""
        ledger = self._backends[job.backend].ledger
        if ledger is None or job not in ledger:
            return False
        ledger.note_progress(job, usage)
        return ledger.strict_room() < 0

    def end(self, job: JobState, ended: Ended, now: float) -> None:
        if (ledger := self._backends[job.backend].ledger) and job in ledger:
            ledger.remove(job, ended)
            if (session := job.session) and session in ledger.idle:
                reread = 0 if job.is_batch or not job.job.prefixes else ledger.reread_seconds(session)
                session.idle_since, session.calls_tool = now, ended.calls_tool
                session.live_until = now + min(REREADS_TO_LIVE * reread, LONGEST_LIFE_SECONDS)
                if self._sessions.is_expected_back(session) or job.yields_to:
                    session.held_until = now + min(REREADS_TO_HOLD * reread, LONGEST_HOLD_SECONDS)
        job.session = None

    def views(self, now: float) -> dict[str, CacheView]:
        """By backend."""
        return {name: each.ledger.view(now) for name, each in self._backends.items() if each.ledger}
