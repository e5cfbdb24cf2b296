"""Claims the configured backends that it can reach, stands for leader, and drains on request."""

import logging
import secrets
import time
from typing import TYPE_CHECKING

import gevent
from gevent.event import Event

from llm_server.backends.ticks import TickedReads
from llm_server.protocol import jsonio
from llm_server.queue import ownership
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.messages import AdminOrder, MessageKind
from llm_server.queue.ownership import Registry
from llm_server.runtime.loops import start_loop
from llm_server.runtime.memory import keep_memory_flat
from llm_server.scheduler.events import Configured, Order
from llm_server.settings.daemon_names import DaemonName
from llm_server.settings.live import LiveSettings
from llm_server.settings.model import Backend
from llm_server.workers.dispatcher import Dispatcher
from llm_server.workers.served_backend import ServedBackend

if TYPE_CHECKING:
    from llm_server.workers.on_demand.controller import OnDemand

log = logging.getLogger(__name__)


class Daemon(Dispatcher):
    def __init__(self, settings: LiveSettings, instance_id: str | None = None, name: str | None = None) -> None:
        """A daemon that is given a dead one's `instance_id` takes over without waiting for that one's lease to end."""
        super().__init__(settings, self._config_for_scheduler)
        self._instance_id = f"daemon-{instance_id or secrets.token_hex(4)}"
        self._registry = Registry(self._link)
        self._configured = Configured(settings.current)
        self._ticks = TickedReads()
        self._changed = Event()
        self._stopping = Event()
        self._owned_before_rejoining: set[str] | None = None
        self._cautious_until = 0.0
        self._name = DaemonName(name)
        self._left_to_others: set[str] = set()
        self._on_demand: OnDemand | None = None

    def run(self) -> None:
        keep_memory_flat()
        self._settings.on_change = self._changed.set
        self._begin(self._instance_id)
        self._settings.follow()
        seconds = self._link.interval / 2
        claimer = start_loop(
            "Claiming backends", self._claim, seconds, wake=self._changed, expected=(QueueUnavailable,)
        )
        self._stopping.wait()
        claimer.kill()
        self._drain()

    def stop(self) -> None:
        self._stopping.set()

    def _drain(self) -> None:
        for backend in self._backends.values():
            self._release(backend, has_left=False)
        if self._on_demand:
            self._on_demand.drain()
        deadline = time.monotonic() + self._settings.current.timeouts.drain
        while time.monotonic() < deadline and self._is_running_jobs():
            gevent.sleep(0.05)
        self._hang_up(QueueUnavailable)  # their fronts continue them elsewhere
        gevent.sleep(0.01)
        if self._on_demand:
            self._on_demand.close()
        self._candidate.hand_over()
        self._link.leave()

    def _config_for_scheduler(self) -> Configured:
        """The same object for as long as nothing has changed."""
        settings, uncertain_until = self._configured
        if settings is not self._settings.current or uncertain_until != self._cautious_until:
            self._configured = Configured(self._settings.current, self._cautious_until)
        return self._configured

    def _is_running_jobs(self) -> bool:
        try:
            return bool(self._runners or self._link.job_count())
        except QueueUnavailable:
            return False

    def joined(self) -> None:
        # If Redis forgot who owned what, the real owner may not have hung up yet.
        if self._owned_before_rejoining is not None:
            self._cautious_until = time.monotonic() + self._link.lease_seconds
        self._changed.set()
        super().joined()

    def disconnected(self) -> None:
        owned = {backend_id for backend_id, backend in self._backends.items() if backend.is_owned}
        if owned or time.monotonic() >= self._cautious_until:
            self._owned_before_rejoining = owned
        super().disconnected()

    def _receive_other(self, kind: MessageKind, data: bytes) -> None:
        if kind is MessageKind.ORDER and self._on_demand:
            self._on_demand.obey_scheduler(Order(*jsonio.loads(data)))
        elif kind is MessageKind.ADMIN_ORDER and self._on_demand:
            self._on_demand.obey_admin(AdminOrder.decode(data))
        elif kind is MessageKind.CLUSTER:
            self._changed.set()
            self._candidate.beat_now.set()  # the leader may have left

    def _wanted(self) -> dict[str, Backend]:
        settings = self._settings.current
        registered = self._registry.backends() if settings.registration_key else []
        backends = {backend.id: backend for backend in (*registered, *settings.cluster)}
        others = {self._name.why_not(each) for each in backends.values() if not self._name.may_serve(each)}
        for note in sorted(others - self._left_to_others):
            log.warning("%s", note)
        self._left_to_others = others
        return {key: each for key, each in backends.items() if self._name.may_serve(each)}

    def _claim(self) -> None:
        wanted = self._wanted()
        for backend_id in self._backends.keys() - wanted.keys():
            self._release(self._backends.pop(backend_id), has_left=True)
        for backend_id, config in wanted.items():
            if backend_id not in self._backends:
                self._backends[backend_id] = ServedBackend(config, self._link, self._ticks, self._name.text)
            elif self._backends[backend_id].config != config:
                self._backends[backend_id].reconfigure(config)
        claimable = set(wanted)
        if time.monotonic() < self._cautious_until:
            claimable &= self._owned_before_rejoining or set()
        process = self._link.process
        reached = {backend_id for backend_id in claimable if self._backends[backend_id].has_answered_a_try}
        owned, unreached = ownership.claim(self._link, (wanted[each] for each in sorted(claimable)), reached)
        if not self._link.has_lease or process != self._link.process:
            return
        for backend_id, backend in self._backends.items():
            if backend_id in owned and not backend.is_owned:
                backend.own()
            elif backend_id not in owned and backend.is_owned:  # it was silent, or could not reach it
                backend.disown()
            backend.keep_trying(backend_id in unreached, self._changed.set)
        if self._on_demand is None and any(backend.is_on_demand for backend in self._backends.values()):
            from llm_server.workers.on_demand.controller import OnDemand

            self._on_demand = OnDemand(self._settings, self._link)
        if self._on_demand:
            self._on_demand.follow(self._backends)
