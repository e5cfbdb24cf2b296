"""Who runs each task. One front does under a lease, and another takes over if that lapses.

A lease only decides who should be working. What keeps a frozen front that wakes from writing is in `holder.py`.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gevent
from gevent.event import Event

from llm_server.accounts.records.store import RecordsUnavailable
from llm_server.gateway.core import Gateway
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.task_leases import TaskLeases
from llm_server.runtime.loops import start_loop
from llm_server.tasks.holder import TakenOver

log = logging.getLogger(__name__)

OUTAGES = (QueueUnavailable, RecordsUnavailable)


class Leases:
    """`unfinished` lists the tasks' ids, and `resume` carries one on from wherever it stands."""

    def __init__(self, gateway: Gateway, unfinished: Callable[[], Iterable[str]], resume: Callable[[str], None]):
        self.look_now = Event()
        self._gateway = gateway
        self._unfinished = unfinished
        self._resume = resume
        self._held: dict[str, gevent.Greenlet[..., Any] | None] = {}  # None until its work has begun
        gateway.on_start.append(self._start)
        gateway.on_stop.insert(0, self._hand_over)  # first, so that what they have used is still counted

    @functools.cached_property
    def _leases(self) -> TaskLeases:
        return TaskLeases(self._gateway.link)

    def _start(self) -> None:
        seconds = self._gateway.link.interval
        start_loop("Renewing the leases on tasks", self._renew, seconds, expected=OUTAGES)
        start_loop("Looking for tasks to run", self._adopt, seconds, wake=self.look_now, expected=OUTAGES)

    @contextlib.contextmanager
    def beginning(self, task: str, work: Callable[[], None]) -> Iterator[None]:
        """Holds a new task while the block stores it, so that nobody adopts it, and then runs `work`."""
        self._leases.hold([task])
        self._held[task] = None
        try:
            yield
        except BaseException:
            del self._held[task]
            raise
        self._spawn(task, work)

    def _adopt(self) -> None:
        if self._gateway.is_draining:
            return
        for task in sorted(self._leases.hold(set(self._unfinished()) - self._held.keys()) - self._held.keys()):
            self._spawn(task, functools.partial(self._resume, task))

    def _renew(self) -> None:
        asked = set(self._held)
        for task in asked - self._leases.hold(asked):
            if running := self._held.get(task):
                running.kill(block=False)

    def _spawn(self, task: str, work: Callable[[], None]) -> None:
        running = self._held[task] = gevent.spawn(self._run, task, work)
        running.rawlink(lambda _: self._held.pop(task, None))

    def _run(self, task: str, work: Callable[[], None]) -> None:
        try:
            with contextlib.suppress(TakenOver, *OUTAGES):
                work()
        except Exception:
            log.exception("%s failed, and will be taken up again", task)
            gevent.sleep(self._gateway.link.lease_seconds)
        with contextlib.suppress(QueueUnavailable):
            self._leases.release([task])

    def _hand_over(self) -> None:
        tasks = dict(self._held)
        gevent.killall([running for running in tasks.values() if running])
        with contextlib.suppress(QueueUnavailable):
            self._leases.release(tasks)
