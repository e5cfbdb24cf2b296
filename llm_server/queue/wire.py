"""The scheduler's jobs, backends and residents, as Redis holds them.

Redis's times are in ms on its own clock. Adding a `clock_offset` to their seconds gives this process's monotonic time.
"""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from llm_server.protocol import jsonio
from llm_server.protocol.principal import Principal
from llm_server.protocol.usage import Usage
from llm_server.scheduler.backends import BackendState, Cache, CacheCounts, LoadState
from llm_server.scheduler.cluster import Requirements
from llm_server.scheduler.events import Charged, Ended, Resident, ResidentsChanged
from llm_server.scheduler.jobs import Job
from llm_server.scheduler.limits import Limit, Meter

NO_DAEMON = "No daemon is serving this backend."
WORKER_AWAY = "Its worker has left."


def write_job(job: Job, size: int) -> bytes:
    return jsonio.dump_tuples((size, *job))


def read_job(data: bytes) -> tuple[Job, int]:
    """The job, and its payload's size."""
    size, job_id, principal, requirements, limits, *rest = jsonio.loads(data)
    return Job(
        job_id, Principal(*principal), Requirements(*requirements), [Limit(*each) for each in limits], *rest
    ), size


def write_settled(quotas: Sequence[Limit], used: Mapping[Meter, float]) -> list[str | float]:
    return [part for limit in quotas for part in (limit.counter, used[limit.meter], limit.drains)]


def write_ended(ended: Ended) -> bytes:
    return jsonio.dump_tuples(ended[1:]) if ended.usage else b""


def read_ended(job: str, data: bytes) -> Ended:
    if not data:
        return Ended(job)
    usage, *rest = jsonio.loads(data)
    return Ended(job, Usage(*usage), *rest)


def read_charged(data: bytes) -> Charged:
    return Charged({job: Usage(*usage) for job, usage in jsonio.loads(data).items()})


class StoredJob(NamedTuple):
    """A job as someone finds it who has not followed it."""

    job: Job
    front: str
    size: int
    arrival: int
    submitted: float
    backend: str = ""  # these three are set if it runs
    daemon: str = ""
    started: float = 0
    is_cancelled: bool = False

    @property
    def id(self) -> str:
        return self.job.id

    @property
    def seconds(self) -> float:
        """Since it started, or else since it was submitted."""
        return max(0, time.monotonic() - (self.started if self.backend else self.submitted))

    @classmethod
    def read(cls, record: bytes, running: bytes, clock_offset: float) -> Self:
        head, _, data = record.partition(b"\n")
        front, *_, arrival, submitted = head.decode().split()
        job, size = read_job(data)
        stored = cls(job, front, size, int(arrival), int(submitted) / 1000 + clock_offset)
        if not running:
            return stored
        backend, daemon, started, *marks = running.decode().split()
        started_at = int(started) / 1000 + clock_offset
        return stored._replace(backend=backend, daemon=daemon, started=started_at, is_cancelled=bool(marks))


def read_backend(described: bytes, clock_offset: float) -> BackendState:
    """Takes what `describe` in the scripts gives."""
    busy, record, listing, notes = map(jsonio.loads, described.split(b"\n"))
    fields = notes | listing | record
    for name in ("unowned_since", "unreached", "instance"):  # only the scripts read these
        fields.pop(name, None)
    has_owner = "owner" in record
    return BackendState(
        **fields
        | {name: frozenset(fields.get(name, ())) for name in ("suspended", "unloaded")}
        | {
            "busy": busy,
            "up": has_owner and record.get("up", False),
            "checked": has_owner and record.get("checked", False),
            "down_since": record["down_since"] / 1000 + clock_offset,
            "continues": frozenset(record.get("continues", "").split()),
            "loads": tuple(map(LoadState._make, notes.get("loads", ()))),
            "cache": Cache(*notes["cache"]) if "cache" in notes else None,
            "cache_counts": CacheCounts(*notes["cache_counts"]) if "cache_counts" in notes else None,
            "last_error": notes.get("last_error") if has_owner else WORKER_AWAY if "joined" in record else NO_DAEMON,
            "holder": notes.get("holder", "") if has_owner else "",
        }
    )


def write_residents(machine: str, obeyed: int, residents: Sequence[Resident], now: float) -> bytes:
    return jsonio.dumps((machine, obeyed, [each._replace(since=each.since - now) for each in residents]))


def read_residents(daemon: str, data: bytes, ordered: int, reported_at: float) -> ResidentsChanged:
    machine, obeyed, described = jsonio.loads(data)
    residents = [(resident := Resident(*each))._replace(since=reported_at + resident.since) for each in described]
    return ResidentsChanged(daemon, machine, residents, obeyed, ordered)
