"""The scheduler alone, on a clock that the test drives, where every cost and every ending is exact."""

import itertools

from llm_server.protocol.principal import Principal
from llm_server.protocol.usage import Usage
from llm_server.scheduler import events
from llm_server.scheduler.backends import BackendState
from llm_server.scheduler.cluster import Requirements
from llm_server.scheduler.core import Scheduler
from llm_server.scheduler.jobs import Job
from llm_server.settings.model import Settings


class ByHand:
    def __init__(self, **settings):
        self.scheduler = Scheduler(events.Configured(Settings(**settings)))
        self.now, self.actions, self.used = 0.0, [], {}
        self._numbers = itertools.count()

    def tell(self, *news):
        actions = self.scheduler.step(news, self.now)
        while self.scheduler.wake_at <= self.now:
            actions = actions + self.scheduler.step((), self.now)
        self.actions += actions
        return actions

    def wait(self, seconds):
        """Returns what the scheduler did meanwhile."""
        end, actions = self.now + seconds, []
        while self.scheduler.wake_at <= end:
            self.now = self.scheduler.wake_at
            actions += self.tell()
        self.now = end
        return actions

    def backend(self, name, models=("chat",), slots=1, up=True, **fields):
        fields = {"contexts": dict.fromkeys(models, 0), "continues": frozenset({"chat"}), "checked": True, **fields}
        return self.tell(events.BackendChanged(BackendState(name, owner="daemon", up=up, slots=slots, **fields)))

    def submit(self, account, model="chat", times=1, *, group=None, user="", needs=None, **fields):
        """Returns the last job's id."""
        requirements = Requirements(model, **needs or {})
        principal = Principal(group or account, account, user, "")
        principal = principal.in_batch() if requirements.is_batch else principal
        for _ in range(times):
            job = Job(f"{next(self._numbers)}.1", principal, requirements, **{"pausable": "chat", **fields})
            used = {limit.counter: self.used.get(limit.counter, 0) for limit in job.limits}
            self.tell(events.Submitted(job, "front", 1, used))
        return job.id

    def running(self, backend=None):
        """The oldest first."""
        return [job for job in self.scheduler.jobs.values() if job.backend and backend in (None, job.backend)]

    def accounts(self):
        return sorted(job.account.id for job in self.running())

    def finish(self, backend=None, cost=100, account=None):
        """Ends the oldest job there, or the account's, and returns it."""
        job = next(job for job in self.running(backend) if account in (None, job.account.id))
        self.tell(events.Ended(job.id, Usage(cost)))
        return job

    def order(self, backend, count):
        return "".join(self.finish(backend).account.id for _ in range(count))

    def last(self, kind):
        return next(action for action in reversed(self.actions) if isinstance(action, kind))

    def count(self, kind):
        return sum(isinstance(action, kind) for action in self.actions)

    def obey_pauses(self, seconds=1):
        """Each job that is asked to pause does, and comes back as its front would send it."""
        for _ in range(int(seconds / 0.01)):
            self.wait(0.01)
            for job in [job for job in self.running() if job.yields_to]:
                again = job.job._replace(id=f"{job.job.request}.{next(self._numbers)}", paused_on=job.backend)
                self.tell(events.Ended(job.id))
                self.tell(events.Submitted(again, "front", 1, {}))
