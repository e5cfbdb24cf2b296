"""The scripts on a real Redis with no process round them, and the design's rules stated again in Python."""

import json

from llm_server.queue import redis_keys
from llm_server.queue.scripts import script

LEASE_MS = 10**8  # leases end only when a test ends them


class ScriptedQueue:
    def __init__(self, client):
        self.redis = client
        client.flushall()

    def call(self, name, *arguments, twice=False):
        """`twice` is as after a lost reply."""
        source = script(name)
        if not self.redis.script_exists(source.sha)[0]:
            self.redis.script_load(source.source)
        replies = [self.redis.evalsha(source.sha, 0, *arguments) for _ in range(1 + twice)]
        return replies[0]

    def table(self, key):
        return {name.decode(): json.loads(value) for name, value in self.redis.hgetall(key).items()}

    def let_time_pass(self, milliseconds):
        latest, set_back = (self.redis.get(redis_keys.CLOCK) or b"0 0").split()
        self.redis.set(redis_keys.CLOCK, b"%b %d" % (latest, int(set_back) + milliseconds))

    def view(self):
        return View(self)


def person(job):
    return job["client"], job["user"]


def standing(job):
    return job["priority"], job.get("rank", 0)


class View:
    """The state at one moment."""

    def __init__(self, queue):
        self.jobs = queue.table(redis_keys.JOBS)
        listings = queue.table(redis_keys.LISTINGS)
        self.backends = {name: each | listings[name] for name, each in queue.table(redis_keys.BACKENDS).items()}
        self.running = [job for job in self.jobs.values() if "daemon" in job]
        self.in_slots = [job for job in self.running if "behind" not in job]
        self.waiting = [job for job in self.jobs.values() if "daemon" not in job]
        self.pausable = {
            name.decode()
            for pool in {job["pool"] for job in self.running}
            for name in queue.redis.zrange(redis_keys.PAUSABLE + pool, 0, -1)
        }

    def runs_of(self, job):
        """The running jobs of its person. A job without a user is the whole client's."""
        return [
            other for other in self.running if other["client"] == job["client"] and job["user"] in ("", other["user"])
        ]

    def is_idle(self, job):
        return all(other["pool"] != job["pool"] for other in self.runs_of(job))

    def is_below_limits(self, job, terms):
        of_client = sum(other["client"] == job["client"] for other in self.running)
        of_user = len(self.runs_of(job)) if job["user"] else 0
        return of_client < terms.get("running", 99) and of_user < terms.get("user_running", 99)

    def suits(self, job, backend):
        context = dict(backend["contexts"]).get(job["model"], -1)
        return (
            backend.get("owner")
            and backend["up"]
            and not backend.get("drained")
            and job["model"] not in backend["withheld"]
            and (context == 0 or context >= job["context"])
            and job["avoid"] != backend["id"] == job.get("only", backend["id"])
            and (not job["continues"] or job["continues"] in backend["continues"])
            and job.get("overflow", -1) >= backend.get("overflow", -1)
        )

    def has_room(self, job, backend, freed=0):
        reserve = 0 if job["priority"] > 0 or self.is_idle(job) else backend["reserved"]
        return self.suits(job, backend) and backend["busy"] - freed < backend["slots"] - reserve

    def may_be_spare(self, job, backend):
        """Whether the backend's free slot is one that may be kept from this job."""
        offering = [each for each in self.backends.values() if job["model"] in each["contexts"]]
        free = sum(
            max(0, each["slots"] - each["busy"])
            for each in offering
            if "overflow" not in each and self.suits({**ANY_NEEDS, "model": job["model"]}, each)
        )
        could_pause = any(other["id"] in self.pausable and other["pool"] == job["pool"] for other in self.running)
        gives_it_back = job.get("pausable") in ("afresh", *backend["continues"])
        return free == 1 and not ("overflow" in backend or self.is_idle(job) or could_pause or gives_it_back)

    def could_start(self, job, backend):
        return self.has_room(job, backend) and not self.may_be_spare(job, backend)


ANY_NEEDS = {"context": 0, "avoid": "", "continues": ""}
