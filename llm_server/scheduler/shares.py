"""Fair shares: counters of the tokens that each has been served.

Groups compete, then the accounts of a group, then the users of an account. The counters of one priority in one pool
last only while a job waits there, so no debt outlives a drained queue.
"""

from llm_server.protocol.principal import Path
from llm_server.scheduler.jobs import JobState
from llm_server.scheduler.ranking import Ranking

MOST_CREDIT = 16384  # how far behind the others someone may be who has been running all along
MOST_COUNTERS = 50_000
GROUP, ACCOUNT, USER = 1, 2, 3  # the levels, which are the lengths of their paths


def competing_levels(job: JobState) -> list[int]:
    """The levels at which anyone could compete with the job."""
    levels = [GROUP] if job.group is job.account else [GROUP, ACCOUNT]
    return [*levels, USER] if job.account.has_users else levels


class Shares:
    """The counters of one priority in one pool."""

    __slots__ = ("_floors", "served", "waiting")

    def __init__(self, served: dict[Path, float]) -> None:
        self.served = served
        self.waiting = 0
        self._floors: dict[Path, float] = {}  # the highest counter at which any rival under a path has started a job

    def counter(self, path: Path) -> float:
        return self.served[path] if path in self.served else self._floors.get(path[:-1], 0)

    def _set(self, path: Path, served: float) -> None:
        self.served[path] = served
        if len(self.served) > MOST_COUNTERS:  # the oldest then counts as level with its rivals
            self.served = dict(list(self.served.items())[MOST_COUNTERS // 10 :])
            self._floors = {path: floor for path, floor in self._floors.items() if not path or path in self.served}

    def add(self, job: JobState, level: int, cost: float) -> None:
        path, weight = job.path[:level], job.group.weight if level == GROUP else 1
        self._set(path, max(0, self.counter(path) + cost / weight))

    def raise_floors(self, job: JobState) -> None:
        for level in competing_levels(job):
            path = job.path[:level]
            self._floors[path[:-1]] = max(self._floors.get(path[:-1], 0), self.counter(path))

    def lift(self, job: JobState, level: int, rivals: Ranking[str] | None) -> None:
        """Idle time banks no credit: whoever joins `rivals` starts a hair behind the lowest of them.

        With no rivals they start level with those last served. Someone with work running has not been idle, and
        keeps their place.
        """
        path, scope = job.path[:level], (job.group, job.account, job.user)[level - 1]
        least = rivals.scores[rivals.first()] + len(rivals) * 1e-5 if rivals else self._floors.get(path[:-1], 0)
        if path in self.served and (job.lane.pool, job.priority) in scope.runs:
            least -= MOST_CREDIT / (scope.weight if level == GROUP else 1)
        self._set(path, max(self.served.get(path, 0), least))
