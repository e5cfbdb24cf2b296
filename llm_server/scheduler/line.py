"""The line for room in a cache: who is next, and which sessions must give way to them between two turns."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from llm_server.protocol.principal import Path
from llm_server.runtime.recent import put_latest
from llm_server.scheduler import rooms
from llm_server.scheduler.jobs import IN_LINE, JobState
from llm_server.scheduler.lanes import WaitingJobs
from llm_server.scheduler.ledger import Claim, Ledger
from llm_server.scheduler.pools import Pool, Slots
from llm_server.scheduler.sessions import Session

REREADS_TO_STAY = 20  # before a session makes way for an equal
REREADS_TO_WAIT = 24  # before it must
LONGEST_WAIT_SECONDS = 150  # whatever the engine's speed, since agents send again after 300 s
LOOKS_PER_REREAD, LOOK_SECONDS = 8, (0.05, 1.0)
MOST_PLACES_KEPT = 1024
TURNOVER_SAMPLES = 8


class Turnover:
    """How fast a pool's line has moved since it was last empty."""

    def __init__(self, now: float) -> None:
        self.heads = 0  # people in line
        self._samples, self._seconds, self._last = 0, 0.0, now

    def note_departure(self, now: float) -> None:
        self._samples += 1
        self._seconds += (now - self._last - self._seconds) / min(self._samples, 2 * TURNOVER_SAMPLES)
        self._last = now

    @property
    def seconds_each(self) -> float | None:
        return self._seconds if self._samples >= TURNOVER_SAMPLES else None


class Holdings(defaultdict[Path, int]):
    """The tokens that each group, account and user has running or held in a pool."""

    def __init__(self, ledgers: Iterable[Ledger], now: float) -> None:
        super().__init__(int)
        for ledger in ledgers:
            held: list[Session | JobState] = list(ledger.short) if ledger.cache.is_strict else []
            held += [each for each in ledger.sessions() if each not in ledger.idle or each.held_until > now]
            for holder in held:
                path, tokens = holder.path, round(holder.tokens)
                self[path[:1]] += tokens
                self[path[:2]] += tokens
                self[path] += tokens

    def order(self, job: JobState) -> tuple[float, ...]:
        path = job.path
        return job.lane.precedence, self[path[:1]] / job.group.weight, self[path[:2]], self[path], job.in_line_since

    def sides(self, job: JobState, session: Session, moved: tuple[float, float] = (0, 0)) -> tuple[float, float]:
        """What the two hold where their paths part, once the job has gained and the session lost what is `moved`."""
        level = 1 if job.path[0] != session.path[0] else 2 if job.path[1] != session.path[1] else len(job.path)
        ours, theirs = self[job.path[:level]] + moved[0], self[session.path[:level]] - moved[1]
        return (ours / job.group.weight, theirs / session.weight) if level == 1 else (ours, theirs)


def _is_overdue(job: JobState, ledger: Ledger, now: float) -> bool:
    return now - job.in_line_since > min(REREADS_TO_WAIT * ledger.reread_seconds(), LONGEST_WAIT_SECONDS)


def _is_owed(job: JobState, ledger: Ledger, holdings: Holdings, now: float) -> Callable[[Session], bool]:
    """Whose room a job in line is owed: that of a lower priority, of a larger share, or in time of an equal."""
    is_overdue, size = _is_overdue(job, ledger, now), ledger.size(job)

    def is_owed(session: Session) -> bool:
        if job.priority != session.priority:
            return job.priority > session.priority
        ours, theirs = holdings.sides(job, session, (size, session.tokens))
        if session.path != job.path and ours < theirs:
            return True
        if not (is_overdue and now - session.admitted > REREADS_TO_STAY * ledger.reread_seconds(session)):
            return False
        ours, theirs = holdings.sides(job, session)
        return ours <= theirs

    return is_owed


def _has_room(job: JobState, ledger: Ledger, is_owed: Callable[[Session], bool], now: float) -> bool:
    is_kept = rooms.is_kept_from(job, ledger, now)
    return ledger.room(job, lambda session: is_kept(session) and not is_owed(session)).now >= 0


def _owes(ledger: Ledger, job: JobState, is_owed: Callable[[Session], bool], now: float) -> bool:
    is_kept = rooms.is_kept_from(job, ledger, now)
    return any(is_owed(session) for session in ledger.sessions() if session not in ledger.idle or is_kept(session))


def _claim(job: JobState, able: dict[Slots, Ledger], holdings: Holdings, now: float) -> Slots | None:
    """Gives the job room on one of these, or else has the nearest make room as its sessions come back."""
    owed = {ledger: _is_owed(job, ledger, holdings, now) for ledger in able.values()}
    if roomy := [backend for backend, ledger in able.items() if _has_room(job, ledger, owed[ledger], now)]:
        found = min(roomy, key=lambda each: (not each.has_room(job.lane, job.is_idle), rooms.load_with(job, each, now)))
        able[found].claim = Claim(job, is_promised=True)
        return found
    soon = {}
    for ledger in owed:
        soon[ledger], ledger.claim = ledger.room(job, rooms.is_kept_from(job, ledger, now)).soon, Claim(job)
    if max(soon.values(), default=0) < 0:
        ranked = sorted(soon, key=soon.__getitem__, reverse=True)
        nearest = next((each for each in ranked if _owes(each, job, owed[each], now)), ranked[0])
        nearest.claim = Claim(job, is_owed=owed[nearest])
    return None


class Line:
    def __init__(self, backends: Mapping[str, Slots], waiting: WaitingJobs) -> None:
        self._backends, self._waiting = backends, waiting
        self._turnovers: dict[str, Turnover] = {}  # by pool
        self._places: dict[tuple[Path, str], tuple[int, float, float]] = {}  # of those who have left, and when

    def move(self, job: JobState, room: str, now: float) -> None:
        """Gives a waiting job its new `room`. A request that is sent again gets its place back."""
        if room in ("", IN_LINE):
            self._release_claims(job)
        job.room = room
        if room and job.session and (previous := job.session.previous):
            previous.held_until = previous.live_until = math.inf if room == previous.backend else 0
        if room == IN_LINE and job.job.prefixes:
            seq, since, left = self._places.pop((job.path, job.job.prefixes[-1][0]), (0, 0, -math.inf))
            if now - left < LONGEST_WAIT_SECONDS:
                job.seq, job.in_line_since = seq, since

    def note_leaving(self, job: JobState, now: float) -> None:
        """Call it for a job that ends while it waits."""
        if job.session and job.session.previous and job.session.previous.awaits_slot:
            job.session.previous.let_go()
        if job.room and job.job.prefixes:
            place = job.seq, job.in_line_since, now
            put_latest(self._places, (job.path, job.job.prefixes[-1][0]), place, MOST_PLACES_KEPT)
        self._release_claims(job)

    def _release_claims(self, job: JobState) -> None:
        for backend in self._backends.values() if job.room else ():
            if backend.ledger and backend.ledger.claim and backend.ledger.claim.job is job:
                backend.ledger.claim = None

    def next_in(self, pool: Pool, now: float) -> tuple[JobState, Slots] | None:
        """The job that now has room, and where. Each backend is left claimed by the first that has none."""
        ledgers, unclaimed = self._ledgers(pool), {}
        for backend, ledger in ledgers.items():
            if not (ledger.claim and ledger.claim.is_promised and not ledger.claim.job.is_throttled):
                unclaimed[backend], ledger.claim = ledger, None
        if not (heads := list(self._heads(pool))):
            self._turnovers.pop(pool.name, None)
            return None
        holdings = Holdings(ledgers.values(), now)
        heads.sort(key=holdings.order)
        turnover = self._turnovers.setdefault(pool.name, Turnover(now))
        turnover.heads = len(heads)
        for place, job in enumerate(heads):
            job.place_in_line = place
        for job in heads:
            able = self._able_to_take(job, unclaimed, now)
            if found := _claim(job, able, holdings, now):
                turnover.note_departure(now)
                return job, found
            if not (unclaimed := {each: ledger for each, ledger in unclaimed.items() if each not in able}):
                break
        return None

    def _able_to_take(self, job: JobState, ledgers: dict[Slots, Ledger], now: float) -> dict[Slots, Ledger]:
        """A session that is still cached waits for that cache, until it is overdue."""
        lane, home = job.lane._replace(room=""), rooms.home_of(job, self._backends)
        stays = home and home.ledger and not _is_overdue(job, home.ledger, now)
        return {
            each: ledger
            for each, ledger in ledgers.items()
            if each.takes_jobs and each.suits(lane) and (not stays or each is home or rooms.is_worth_moving_to(each))
        }

    def _ledgers(self, pool: Pool) -> dict[Slots, Ledger]:
        return {each: each.ledger for each in self._backends.values() if each.ledger and pool in each.pools}

    def _heads(self, pool: Pool) -> Iterator[JobState]:
        for lane in self._waiting.lanes.get(pool.name, {}).values():
            for line in lane.lines.values() if lane.key.room == IN_LINE else ():
                if not (job := self._waiting.jobs[line.first()]).is_throttled:
                    yield job

    def seconds_between_looks(self, pool: Pool) -> float | None:
        """None if nobody is in line."""
        if not any(key.room == IN_LINE for key in self._waiting.lanes.get(pool.name, ())):
            return None
        reread = min((ledger.reread_seconds() for ledger in self._ledgers(pool).values()), default=math.inf)
        return min(max(reread / LOOKS_PER_REREAD, LOOK_SECONDS[0]), LOOK_SECONDS[1])

    def expected_wait(self, job: JobState) -> tuple[int, float | None]:
        """A job's position, as if people alternated, and the seconds until it starts if those are known."""
        lane, turnover = self._waiting.lanes[job.lane.pool][job.lane], self._turnovers.get(job.lane.pool)
        own = lane.lines[job.path]
        first = self._waiting.jobs[own.first()].place_in_line
        later = (own.rank(job.id) or 0) * (turnover.heads if turnover else 1)
        position = max(first, min(first + later, lane.size - 1)) + 1
        seconds_each = turnover and turnover.seconds_each
        return position, position * seconds_each if seconds_each else None
