"""Tells the scheduler what this daemon can load, and carries out its orders and the admin's."""

import contextlib
import os
import socket
from collections.abc import Mapping

import gevent
from gevent.event import Event

from llm_server.queue import ownership
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.link import Link
from llm_server.queue.messages import AdminOrder
from llm_server.runtime.loops import start_loop
from llm_server.scheduler.events import Order, Resident
from llm_server.settings.live import LiveSettings
from llm_server.workers.on_demand.engine import Engine
from llm_server.workers.on_demand.managed import ManagedBackend
from llm_server.workers.on_demand.process import engine_environment
from llm_server.workers.on_demand.started import Host
from llm_server.workers.served_backend import ServedBackend

WATCH_SECONDS = 0.1


class OnDemand:
    def __init__(self, settings: LiveSettings, link: Link) -> None:
        self._settings = settings
        self._link = link
        self._host = Host(
            settings.source.folder,
            settings.current.data_dir / "engines",
            lambda backend: engine_environment(os.environ, settings.current, backend),
        )
        self._machine = f"{socket.gethostname()}:{self._host.locks}"  # daemons that see the same lock files
        self._managed: dict[str, ManagedBackend] = {}
        self._owned: dict[str, ServedBackend] = {}
        self._is_draining = False
        self._obeyed = "", 0  # under which name it had its last order, and that order's number
        self._reported: tuple[str, int, list[Resident]] | None = None
        self._changed = Event()
        self._loop = start_loop(
            "Watching engines", self._watch, WATCH_SECONDS, wake=self._changed, expected=(QueueUnavailable,)
        )

    def follow(self, backends: Mapping[str, ServedBackend]) -> None:
        """Takes on the owned backends. Call it when Redis has just named the owners, not when it is out of reach."""
        self._owned = {key: backend for key, backend in backends.items() if backend.is_owned and backend.is_on_demand}
        for key, managed in self._managed.items():
            if managed.backend is not self._owned.get(key):
                managed.retire()
        self._changed.set()

    def obey_admin(self, order: AdminOrder) -> None:
        if managed := self._managed.get(order.backend):
            managed.obey_admin(order)
            self._changed.set()

    def obey_scheduler(self, order: Order) -> None:
        for each in (each for managed in self._managed.values() for each in managed.loadables()):
            if each.name == order.resident:
                if isinstance(each, Engine):
                    each.running = order.running
                each.obey_scheduler(order.verb, self._settings.current.timeouts.load)
        self._obeyed = order.daemon, order.number
        self._changed.set()

    def drain(self) -> None:
        """Has each engine stopped once its replies have finished."""
        self._is_draining = True
        self.follow({})

    def close(self) -> None:
        """Returns once every engine that this daemon started has exited."""
        self._loop.kill()
        gevent.joinall([gevent.spawn(each.engine.close) for each in self._managed.values() if each.engine])
        with contextlib.suppress(QueueUnavailable):
            self._report([])

    def _watch(self) -> None:
        self._renew_managed()
        startable = [config for config in self._settings.current.cluster if config.start]
        for managed in list(self._managed.values()):
            if engine := managed.engine:
                others = (config for config in startable if config.id != engine.name)
                engine.rivals = [config for config in others if set(config.own_devices) & set(engine.devices)]
            managed.watch()
            managed.publish()
        residents = (resident for managed in self._managed.values() for resident in managed.residents())
        # While it drains, there may be no other daemon to continue a paused reply.
        self._report([each._replace(may_pause=each.may_pause and not self._is_draining) for each in residents])

    def _report(self, residents: list[Resident]) -> None:
        process = self._link.process
        obeyed = self._obeyed[1] if self._obeyed[0] == process else 0
        if (process, obeyed, residents) != self._reported:
            ownership.report_residents(self._link, self._machine, obeyed, residents)
            self._reported = process, obeyed, residents

    def _renew_managed(self) -> None:
        """Adds new backends, and replaces one that has a new way to run once its old engine has exited."""
        for key, managed in list(self._managed.items()):
            if managed.is_outdated:
                managed.retire()
            if managed.is_finished:
                del self._managed[key]
                managed.backend.loading = None
        for key, backend in self._owned.items():
            if key not in self._managed and backend.is_on_demand:
                self._managed[key] = ManagedBackend(backend, self._host, self._link.interval, self._changed.set)
