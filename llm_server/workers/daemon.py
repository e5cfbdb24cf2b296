"""Claims backends, hands their jobs to workers, and drains on request."""

import contextlib
import logging
import secrets
import time
from typing import NoReturn

import gevent
from gevent.event import Event

from llm_server.protocol import jsonio
from llm_server.queue import registry
from llm_server.queue.errors import QueueUnavailable
from llm_server.queue.link import Link
from llm_server.queue.outbox import Call
from llm_server.queue.replies import ReplyBatcher, ReplyChannel
from llm_server.settings.live import LiveSettings
from llm_server.settings.model import Backend
from llm_server.workers.job import Cancelled, JobRunner
from llm_server.workers.served_backend import BACKEND_FAULTS, ServedBackend

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.5
COUNT_SECONDS = 10
LEASES_BEFORE_FORGETTING = 3


class Daemon:
    def __init__(self, settings: LiveSettings, instance_id: str | None = None) -> None:
        """A daemon that is given a dead one's `instance_id` takes over without waiting for that one's lease to end."""
        self._settings = settings
        current = settings.current
        self._link = Link(current.queue_url, current.timeouts.lease, f"daemon-{instance_id or secrets.token_hex(4)}")
        self._batcher = ReplyBatcher(self._link)
        self._registry = registry.Registry(self._link)
        self._backends: dict[str, ServedBackend] = {}
        self._runners: dict[bytes, JobRunner] = {}
        self._changed = Event()
        self._stopping = Event()
        self._owned_before_rejoining: set[str] | None = None
        self._cautious_until = 0.0

    def run(self) -> None:
        self._settings.on_change = self._changed.set
        self._link.start(self)
        claimer = gevent.spawn(self._claim_forever)
        loops = [claimer, gevent.spawn(self._watch_forever), gevent.spawn(self._settings.follow)]
        for loop in loops:
            loop.link_exception(lambda _: self.stop())
        self._stopping.wait()
        if any(loop.dead for loop in loops):
            raise SystemExit("A loop of the daemon failed.")
        claimer.kill()
        self._drain()
        gevent.killall(loops)

    def stop(self) -> None:
        self._stopping.set()

    def _drain(self) -> None:
        for backend_id in self._backends:
            self._release(backend_id, has_left=False)
        deadline = time.monotonic() + self._settings.current.timeouts.drain
        while time.monotonic() < deadline and self._is_running_jobs():
            gevent.sleep(0.05)
        self._hang_up(QueueUnavailable)  # their fronts continue them elsewhere
        gevent.sleep(0.01)
        self._link.leave()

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

    def disconnected(self) -> None:
        owned = {backend_id for backend_id, backend in self._backends.items() if backend.is_owned}
        if owned or time.monotonic() >= self._cautious_until:
            self._owned_before_rejoining = owned
        for backend in self._backends.values():
            backend.disown()
        self._hang_up(Cancelled)  # the sweep tells their fronts; QueueUnavailable could pass for a failed write

    def _hang_up(self, reason: type[Exception]) -> None:
        for runner in self._runners.values():
            runner.interrupt(reason())
        for backend in self._backends.values():
            backend.abandon_trial()

    def gather(self) -> list[Call]:
        return self._batcher.gather()

    def receive(self, kind: bytes, job: bytes, sequence: int, data: bytes) -> None:
        if kind == b"run":
            self._start(job, *data.split(b" ", 2))
        elif kind == b"cancel" and job in self._runners:
            self._runners[job].interrupt(Cancelled())
        elif kind == b"count":
            gevent.spawn(self._count_tokens, job, *data.split(b" ", 2))
        elif kind == b"roll":
            for missing in set(data.split()) - self._runners.keys():
                self._link.send("finish", self._link.process, missing, "", b"lost %b 0" % missing, b"")
        elif kind == b"cluster":
            self._changed.set()

    def _start(self, job: bytes, backend_id: bytes, front: bytes, payload: bytes) -> None:
        channel = ReplyChannel(self._batcher, front, job)
        if (backend := self._backends.get(backend_id.decode())) is None:
            channel.finish(None, (b"lost", b""))
            return
        self._runners[job] = JobRunner(job, backend, channel, self._settings.current.timeouts)
        gevent.spawn_raw(self._work, job, payload)

    def _work(self, job: bytes, payload: bytes) -> None:
        try:
            self._runners[job].run(self._link, payload)
        finally:
            del self._runners[job]

    def _count_tokens(self, errand: bytes, backend_id: bytes, front: bytes, payload: bytes) -> None:
        backend, counted = self._backends.get(backend_id.decode()), None
        with contextlib.suppress(*BACKEND_FAULTS, QueueUnavailable), gevent.Timeout(COUNT_SECONDS, TimeoutError):
            order = jsonio.loads(payload or self._link.take_blob(errand.decode()))
            if backend and backend.adapter:
                counted = backend.adapter.count_tokens(order["kind"], order["body"])
        ReplyChannel(self._batcher, front, errand).send(b"end", jsonio.dumps(counted))

    def _watch_forever(self) -> NoReturn:
        while True:
            gevent.sleep(WATCH_SECONDS)
            now = time.monotonic()
            for runner in self._runners.values():
                runner.watch(now)

    def _claim_forever(self) -> NoReturn:
        while True:
            self._changed.wait(self._link.interval / 2)
            self._changed.clear()
            with contextlib.suppress(QueueUnavailable):
                self._claim()

    def _wanted(self) -> dict[str, Backend]:
        settings = self._settings.current
        registered = self._registry.backends() if settings.registration_key else []
        return {backend.id: backend for backend in (*registered, *settings.cluster)}

    def _claim(self) -> None:
        wanted = self._wanted()
        for backend_id in self._backends.keys() - wanted.keys():
            self._release(backend_id, has_left=True)
            del self._backends[backend_id]
        for backend_id, config in wanted.items():
            if backend_id not in self._backends:
                self._backends[backend_id] = ServedBackend(config, self._link)
            elif self._backends[backend_id].config != config:
                self._backends[backend_id].reconfigure(config)
        claimable = set(wanted)
        if time.monotonic() < self._cautious_until:
            claimable &= self._owned_before_rejoining or set()
        forget_ms = int(LEASES_BEFORE_FORGETTING * self._link.lease_seconds * 1000)
        process = self._link.process
        for owned in self._link.call("claim", process, forget_ms, *sorted(claimable)):
            backend = self._backends[owned.decode()]
            if not backend.is_owned and self._link.has_lease and process == self._link.process:
                backend.own()

    def _release(self, backend_id: str, has_left: bool) -> None:
        self._backends[backend_id].disown()
        self._link.send("release", self._link.process, backend_id, int(has_left))
