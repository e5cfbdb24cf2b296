"""A daemon's calls about the backends that it owns."""

import time
from collections.abc import Iterable, Sequence

from llm_server.queue import wire
from llm_server.queue.link import Link
from llm_server.queue.messages import BackendReport
from llm_server.scheduler.events import Resident
from llm_server.settings.model import Backend

LEASES_BEFORE_FORGETTING = 3


def claim(link: Link, backends: Iterable[Backend]) -> list[str]:
    """Takes those of the backends that have no working owner. Returns all that this daemon now owns.

    One with a `start` stays with a silent owner until its lease ends, since moving it would restart its engine.
    """
    forget_ms = int(LEASES_BEFORE_FORGETTING * link.lease_seconds * 1000)
    wanted = (part for backend in backends for part in (backend.id, int(not backend.start)))
    return [owned.decode() for owned in link.call("claim", link.process, forget_ms, *wanted)]


def report(link: Link, backend: str, what: BackendReport, is_news: bool) -> None:
    """Stores what the owner has learnt. With `is_news`, the fronts hear of it at once."""
    link.call("report_backend", link.process, backend, *what.encode(), int(is_news))


def report_residents(link: Link, machine: str, obeyed: int, residents: Sequence[Resident]) -> None:
    link.call("report_residents", link.process, wire.write_residents(machine, obeyed, residents, time.monotonic()))


def release(link: Link, backend: str, has_left: bool) -> None:
    """Gives up a backend. `has_left` says that it is no longer in the cluster. Does not block."""
    link.send("release", link.process, backend, int(has_left))
