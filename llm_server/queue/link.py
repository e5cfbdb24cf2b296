"""A process's membership of the queue: its lease, its inbox and its outbox.

Any doubt (a broken connection, a swept lease, a restarted or failed-over Redis) is handled one way: the process
drops its attempts, and joins again under a new name.
"""

import contextlib
import logging
import secrets
import time
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import gevent
from gevent.event import Event
from redis import RedisError

from llm_server.queue import inbox, redis_keys
from llm_server.queue.connection import (
    QueueOutOfMemory,
    QueueUnavailable,
    ScriptFailed,
    connect,
    describe_failure,
    has_moved,
    set_large,
)
from llm_server.queue.messages import MessageKind
from llm_server.queue.outbox import Call, Outbox
from llm_server.queue.scripts import Argument, all_scripts
from llm_server.runtime.loops import start_loop
from llm_server.settings.values import without_credentials

log = logging.getLogger(__name__)

RENEWALS_PER_LEASE = 5
RECONNECT_SECONDS = 0.25
DOUBT_POLL_SECONDS = 0.01
LARGE_BYTES = 128 * 1024  # anything larger goes around Lua and the inboxes


class Member(Protocol):
    """None of these may block."""

    def joined(self) -> None: ...
    def disconnected(self) -> None: ...
    def receive(self, kind: MessageKind, job: bytes, sequence: int, data: bytes) -> None: ...
    def gather(self) -> list[Call]: ...


class Link:
    def __init__(self, url: str, lease_seconds: float) -> None:
        self.lease_seconds = lease_seconds
        self.interval = lease_seconds / RENEWALS_PER_LEASE
        # An interval and a timeout together are shorter than the lease, so a cut-off daemon hangs up in time.
        self.redis = connect(url, timeout=2 * self.interval)
        self.process = ""
        self.connected = Event()
        self._where = without_credentials(url)
        self._instance_id = ""
        self._outbox: Outbox | None = None
        self._lease_end = 0.0
        self._epoch: bytes | None = None
        self._last_problem: str | None = None
        self._membership: gevent.Greenlet[..., Any] | None = None

    def start(self, member: Member, instance_id: str) -> None:
        """Joins, and stays joined. Any earlier process with this `instance_id` is taken to be gone."""
        self._instance_id = instance_id
        self._membership = start_loop("The link to Redis", lambda: self._join_and_serve(member), RECONNECT_SECONDS)

    def leave(self) -> None:
        """Give the lease back, after everything that was sent before."""
        try:
            self.call("renew", self.process, 0)
            _sweep(self.call)
        except QueueUnavailable:
            pass  # the lease runs out by itself
        if self._membership is not None:
            self._membership.kill()

    @property
    def has_lease(self) -> bool:
        """False as well in a process that has just woken from a freeze and not yet heard from Redis."""
        return self._outbox is not None and time.monotonic() < self._lease_end

    def wait_while_in_doubt(self) -> None:
        """Once the lease has run out, waits until it is renewed, or the member has been told to drop its work."""
        if self.has_lease:
            return
        while self._outbox is not None and not self.has_lease:
            gevent.sleep(DOUBT_POLL_SECONDS)
        gevent.sleep(0)  # the member hangs up through callbacks, which must come first

    def send(self, name: str, *arguments: Argument) -> None:
        """Without a connection there is nothing to do: the next join clears up this process's state."""
        if self._outbox is not None:
            self._outbox.send(name, *arguments)

    def call(self, name: str, *arguments: Argument) -> Any:
        if self._outbox is None:
            raise QueueUnavailable
        return self._outbox.call(name, *arguments)

    def wake(self) -> None:
        if self._outbox is not None:
            self._outbox.wake()

    def command(self, *arguments: Argument) -> Any:
        """One plain command on a connection of its own, off the path that tokens take."""
        return self._off_path(self.redis.execute_command, *arguments)

    def _off_path(self, call: Callable[..., Any], *arguments: Any) -> Any:
        if self._outbox is None:
            raise QueueUnavailable
        try:
            return call(*arguments)
        except RedisError as error:
            raise (QueueOutOfMemory if "maxmemory" in str(error) else QueueUnavailable)() from error

    def job_count(self) -> int:
        """Jobs that Redis counts as this process's, those still on their way to it included."""
        return int(self.command("SCARD", redis_keys.JOBS_OF + self.process))

    def put_blob(self, name: str, data: bytes, seconds: float) -> None:
        """If the caller is interrupted, the blob is dropped, since nobody will hear of it."""

        def put() -> QueueUnavailable | None:
            try:
                self._off_path(set_large, self.redis, redis_keys.BLOB + name, data, int(seconds) + 1)
            except QueueUnavailable as error:
                return error
            return None

        putting = gevent.spawn(put)
        try:
            failure = putting.get()
        except BaseException:
            putting.link(lambda _: self.drop_blob(name))
            raise
        if failure:
            raise failure

    def take_blob(self, name: str) -> bytes:
        data: bytes | None = self.command("GETDEL", redis_keys.BLOB + name)
        if data is None:
            raise QueueUnavailable
        return data

    def drop_blob(self, name: str) -> None:
        """For one that nobody will take. Does not block; if it fails, the blob expires."""

        def drop() -> None:
            with contextlib.suppress(QueueUnavailable):
                self.command("UNLINK", redis_keys.BLOB + name)

        gevent.spawn(drop)

    def _join_and_serve(self, member: Member) -> None:
        try:
            self._serve(member)
        except (RedisError, OSError, QueueUnavailable) as error:
            if (problem := describe_failure(error)) != self._last_problem:
                log.warning("Redis at %s is unavailable; trying again. %s", self._where, problem)
            self._last_problem = problem

    def _serve(self, member: Member) -> None:
        pool = self.redis.connection_pool
        pool.disconnect(inuse_connections=False)
        connections: list[Any] = []
        loops: list[gevent.Greenlet[..., Any]] = []
        try:
            for script in all_scripts():
                self.redis.script_load(script.source)
            connections.extend(pool.get_connection() for _ in range(2))
            outbox = Outbox(connections[0], member.gather)
            self.process = f"{self._instance_id}.{secrets.token_hex(3)}"
            tasks = (
                outbox.run,
                lambda: self._keep_lease(outbox, member),
                lambda: inbox.read_forever(connections[1], self.process, self.interval, member.receive),
                lambda: self._follow_master(connections[0]),
            )
            loops = [gevent.spawn(_failure_of, task) for task in tasks]
            try:
                raise gevent.wait(loops, count=1)[0].get()
            finally:
                was_joined, self._outbox = self._outbox is not None, None
                self.connected.clear()
                if was_joined:
                    member.disconnected()
                gevent.killall(loops)
                outbox.fail_callers()
        finally:
            for connection in connections:
                connection.disconnect()
                pool.release(connection)

    def _keep_lease(self, outbox: Outbox, member: Member) -> NoReturn:
        lease_ms = int(self.lease_seconds * 1000)
        asked = time.monotonic()
        epoch = outbox.call("join", self.process, lease_ms, secrets.token_hex(8))
        _sweep(outbox.call)
        if self._epoch is not None or self._last_problem:
            restarted = self._epoch not in (None, epoch)
            log.info("Connected to Redis at %s%s", self._where, ", which has lost its data" if restarted else "")
        self._outbox, self._epoch, self._last_problem = outbox, epoch, None
        self._lease_end = asked + self.lease_seconds
        self.connected.set()
        member.joined()
        while True:
            asked = time.monotonic()
            is_sweep_due = outbox.call("renew", self.process, lease_ms)
            self._lease_end = asked + self.lease_seconds
            if is_sweep_due:
                _sweep(outbox.call)
            gevent.sleep(max(0, asked + self.interval - time.monotonic()))

    def _follow_master(self, connection: Any) -> NoReturn:
        while True:
            gevent.sleep(self.interval / 2)
            if has_moved(self.redis, connection):
                raise QueueUnavailable("Sentinel has chosen another master.")


def _sweep(call: Callable[[str], Any]) -> None:
    """Clears up after lapsed processes. If their state breaks the script, the next renewal tries again."""
    with contextlib.suppress(ScriptFailed):
        while call("sweep"):
            pass


def _failure_of(loop: Any) -> Exception:
    """Returns the exception, since gevent would print a raised one."""
    try:
        loop()
    except Exception as error:
        return error
    return QueueUnavailable()
