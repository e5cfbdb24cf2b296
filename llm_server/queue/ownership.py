"""Which daemon serves which backend, the workers that joined by themselves included."""

import time
from collections.abc import Container, Iterable, Sequence

from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError
from llm_server.queue import wire
from llm_server.queue.link import Link
from llm_server.queue.messages import BackendReport
from llm_server.scheduler.events import Resident
from llm_server.settings.model import Backend, JoinToken

LEASES_BEFORE_FORGETTING = 3

MAX_WORKERS = 256
LONGEST_SILENCE_SECONDS = 135  # three of a stock FastChat worker's beats


def claim(link: Link, backends: Iterable[Backend], reached: Container[str]) -> tuple[set[str], set[str]]:
    """Takes the backends that have no working owner. Returns those it owns, and those that other owners cannot reach.

    Of the latter, it takes those that it has `reached`. One with a `start` stays with a silent owner until its lease
    ends, since moving it would restart its engine.
    """
    forget_ms = int(LEASES_BEFORE_FORGETTING * link.lease_seconds * 1000)
    wanted = (part for each in backends for part in (each.id, 0 if each.start else 2 if each.id in reached else 1))
    owned, unreached = ({each.decode() for each in ids} for ids in link.call("claim", link.process, forget_ms, *wanted))
    return owned, unreached


def claim_joined(link: Link, worker: Backend, token: JoinToken, instance: str) -> None:
    """Takes a worker that has dialled this process, or raises ApiError."""
    answer = link.call("claim_joined", link.process, worker.id, worker.label, token.name, token.max_workers, instance)
    if answer == b"in_use":
        raise ApiError(409, f"Another worker has joined as {worker.label}. Give each its own --name.", "name_in_use")
    if answer == b"full":
        message = f"This join token already has {token.max_workers} workers (its max_workers)."
        raise ApiError(429, message, "too_many_workers", retry_after=5)


def forget(link: Link, backend: str) -> None:
    """Removes a joined backend from the cluster, unless its worker is back. Does not block."""
    link.send("release", "", backend, 1)


def report(link: Link, backend: str, what: BackendReport, is_news: bool) -> None:
    """Stores what the owner has learnt. With `is_news`, the fronts hear of it at once."""
    link.call("report_backend", link.process, backend, *what.encode(), int(is_news))


def report_residents(link: Link, machine: str, obeyed: int, residents: Sequence[Resident]) -> None:
    link.call("report_residents", link.process, wire.write_residents(machine, obeyed, residents, time.monotonic()))


def release(link: Link, backend: str, has_left: bool) -> None:
    """Gives up a backend. `has_left` says that it is no longer in the cluster. Does not block."""
    link.send("release", link.process, backend, int(has_left))


def register(link: Link, worker: Backend) -> bool:
    """False if there is no room."""
    return _register(link, worker, is_registration=True)


def beat(link: Link, worker: Backend) -> bool:
    """False if the worker must register again."""
    return _register(link, worker, is_registration=False)


def _register(link: Link, worker: Backend, is_registration: bool) -> bool:
    limits = (int(link.lease_seconds * 1000), LONGEST_SILENCE_SECONDS * 1000, MAX_WORKERS)
    return bool(link.call("register_worker", worker.id, worker.backend_url, int(is_registration), *limits))


class Registry:
    """A daemon's view. It puts the registrations back if Redis loses them, as the next beats may be far off."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._records: list[bytes] = []
        self._read_as = ""

    def backends(self) -> list[Backend]:
        process = self._link.process
        self._records = self._link.call(
            "list_workers", MAX_WORKERS, *(self._records if process != self._read_as else ())
        )
        self._read_as = process
        return [Backend(backend_url=jsonio.loads(record)["url"]) for record in self._records[1::2]]
