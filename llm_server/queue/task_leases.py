"""Leases on tasks. Unlike a process's own lease, they outlast a broken connection to Redis."""

import secrets
from collections.abc import Collection

from llm_server.queue.link import Link


class TaskLeases:
    """Make it after the fork, so that each process is a holder of its own. Its methods raise QueueUnavailable."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._holder = secrets.token_hex(8)

    def hold(self, tasks: Collection[str]) -> set[str]:
        """Takes or renews their leases. Returns those that no other process holds."""
        return self._set(tasks, int(self._link.lease_seconds * 1000))

    def release(self, tasks: Collection[str]) -> None:
        self._set(tasks, 0)

    def _set(self, tasks: Collection[str], lease_ms: int) -> set[str]:
        if not tasks:
            return set()
        return {task.decode() for task in self._link.call("hold_tasks", self._holder, lease_ms, *tasks)}
