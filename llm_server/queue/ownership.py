"""A daemon's calls about the backends that it owns."""

from collections.abc import Iterable

from llm_server.queue.link import Link
from llm_server.queue.messages import BackendFacts, BackendNotes

LEASES_BEFORE_FORGETTING = 3


def claim(link: Link, backends: Iterable[str]) -> list[str]:
    """Takes those of the backends that have no owner. Returns all that this daemon now owns."""
    forget_ms = int(LEASES_BEFORE_FORGETTING * link.lease_seconds * 1000)
    return [owned.decode() for owned in link.call("claim", link.process, forget_ms, *sorted(backends))]


def report(link: Link, backend: str, facts: BackendFacts, notes: BackendNotes, is_news: bool) -> None:
    """Stores what the owner has learnt. With `is_news`, the fronts hear of it at once."""
    while link.call("report_backend", link.process, backend, facts.encode(), notes.encode(), int(is_news)):
        is_news = False


def release(link: Link, backend: str, has_left: bool) -> None:
    """Gives up a backend. `has_left` says that it is no longer in the cluster. Does not block."""
    link.send("release", link.process, backend, int(has_left))


def rematch(link: Link) -> None:
    """Fills any slot that an earlier match left free because its budget ran out."""
    while link.call("rematch", link.process):
        pass
