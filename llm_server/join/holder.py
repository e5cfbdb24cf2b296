"""The front's side of joining: it serves each worker that has dialled it as a daemon serves a configured backend."""

import logging
import secrets
import socket
import time
from math import inf

import gevent
from gevent.event import Event
from wsproto.frame_protocol import CloseReason

from llm_server.gateway.core import Gateway
from llm_server.join.backend import JoinedBackend, JoinedConfig
from llm_server.join.hello import Hello
from llm_server.join.tunnel import MOST_MESSAGE_BYTES, PING_SECONDS, SILENCE_SECONDS, BrokenTunnel, Frame, Tunnel
from llm_server.protocol.errors import ApiError
from llm_server.queue import ownership
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.messages import MessageKind
from llm_server.server.websocket import WebSocket
from llm_server.settings.model import JoinToken, Timeouts
from llm_server.workers.dispatcher import Dispatcher
from llm_server.workers.job import JobRunner

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.2
SECONDS_TO_PAUSE = 0.05
SECONDS_FOR_REDIS = 2
SECONDS_PER_JOIN = 0.1  # with one token, after a first rush of twice its max_workers


class Holder(Dispatcher):
    """It has a lease of its own, apart from its front's, and never runs the scheduler."""

    def __init__(self, gateway: Gateway) -> None:
        super().__init__(gateway.settings, config_for_scheduler=None)
        self._gateway = gateway
        self._visits: dict[str, Visit] = {}  # by backend
        self._joins_paid_at: dict[str, float] = {}  # by token
        self._begin(f"holder-{secrets.token_hex(4)}")
        gateway.on_stop.append(self._link.leave)

    def serve(self, token: JoinToken, hello: Hello) -> None:
        """Accepts the current request's websocket, and returns once that has closed. Raises ApiError to refuse it."""
        visit, config = Visit(token), JoinedConfig.of(token, hello)
        if refusal := self._refusal(token, config):
            raise refusal
        self._pace(token)
        self._link.connected.wait(SECONDS_FOR_REDIS)
        ownership.claim_joined(self._link, config, token, hello.instance)
        if earlier := self._visits.get(config.id):
            earlier.end("it has dialled again")
        backend = JoinedBackend(
            config, self._link, socket.gethostname(), visit.tunnel, lambda model: self._allows(visit.token, model)
        )
        self._visits[config.id], self._backends[config.id] = visit, backend
        try:
            visit.accept()
            log.info("Worker %s has joined", config.label)
            backend.own()
            while not visit.ending:
                self._look(visit, backend)
                visit.wait(LOOK_SECONDS)
            log.info("Worker %s has left: %s", config.label, visit.ending)
        finally:
            self._see_off(visit, backend)

    def _allows(self, token: JoinToken, model: str) -> bool:
        """A real name would win over the admin's alias, so a glob does not stretch to one."""
        return model in token.models or (token.allows(model) and model not in self._settings.current.aliases)

    def _refusal(self, token: JoinToken, config: JoinedConfig) -> ApiError | None:
        if any(backend.label == config.label for backend in self._settings.current.cluster):
            return ApiError(403, f"A configured backend is named {config.label}. Choose another --name.", "name_taken")
        if model := next((each for each in config.models or () if not self._allows(token, each)), None):
            message = f"This join token is for {', '.join(token.models)}, and not for {model!r}."
            return ApiError(403, message, "model_not_allowed")
        return None

    def _pace(self, token: JoinToken) -> None:
        """Each join is news for every process."""
        now = time.monotonic()
        paid_at = max(now, self._joins_paid_at.get(token.name, now)) + SECONDS_PER_JOIN
        if paid_at - now > 2 * token.max_workers * SECONDS_PER_JOIN + 1:
            raise ApiError(429, "Workers are joining too often with this token.", "too_many_joins", retry_after=1)
        self._joins_paid_at[token.name] = paid_at

    def _look(self, visit: "Visit", backend: JoinedBackend) -> None:
        """Ends the visit if it is due to end. Otherwise it tells the worker how its engine is faring."""
        gateway, runners = self._gateway, self._runners_on(backend)
        if gateway.is_draining:
            visit.ask_to_move(self._settings.current.timeouts.drain)
        # A front that is stopping may need this engine for its own requests, until another front has the worker.
        if visit.is_leaving or (gateway.is_draining and not any(gateway.requests)):
            self._let_go(backend)
        if problem := self._follow_token(visit, backend):
            visit.end(problem)
        elif any(each.label == backend.config.label for each in self._settings.current.cluster):
            visit.end("a configured backend has its name")
        elif not backend.is_owned and (not runners or time.monotonic() >= visit.deadline):
            if sum(runner.pause() for runner in runners):
                gevent.sleep(SECONDS_TO_PAUSE)
            visit.end("it was stopped" if visit.is_leaving else "it has moved to another front")
        elif backend.facts.up:
            models = ", ".join(sorted(backend.models))
            visit.tell(f"Serving {models} as {backend.config.label}, with {backend.facts.slots} slots")
        elif backend.health.last_error:
            visit.tell(f"The proxy sends this engine nothing, because {backend.health.last_error}")

    def _follow_token(self, visit: "Visit", backend: JoinedBackend) -> str | None:
        """Takes up a change to its token, or says why it cannot. A disconnection would break some replies for good."""
        before, tokens = visit.token, self._gateway.join_tokens
        if before in tokens:
            return None
        token = next((each for each in tokens if (each.name, each.digest) == (before.name, before.digest)), None)
        if token is None:
            return "its join token was revoked"
        if token.chat_template != before.chat_template or not all(self._allows(token, each) for each in backend.models):
            return "its join token has changed"
        visit.token = token
        return None

    def _runners_on(self, backend: JoinedBackend) -> list[JobRunner]:
        return [runner for runner in self._runners.values() if runner.backend is backend]

    def _let_go(self, backend: JoinedBackend) -> None:
        if backend.is_owned:
            self._release(backend, has_left=False)

    def _see_off(self, visit: "Visit", backend: JoinedBackend) -> None:
        """Its jobs end as lost, which does not count against them as an engine's crash would."""
        backend.disown()
        if self._visits.get(backend.config.id) is visit:
            del self._visits[backend.config.id], self._backends[backend.config.id]
            self._release(backend, has_left=False)
        for runner in self._runners_on(backend):
            runner.interrupt(QueueUnavailable())
        backend.abandon_trial()
        gevent.sleep(0)  # the runners must hear that before their streams break
        visit.close()

    def disconnected(self) -> None:
        super().disconnected()
        for visit in self._visits.values():
            visit.end("this front has lost Redis")

    def _receive_other(self, kind: MessageKind, data: bytes) -> None:
        if kind is MessageKind.TAKEN and (backend := self._backends.get(data.decode())):
            backend.disown()


class Visit:
    """One connection of one worker."""

    def __init__(self, token: JoinToken) -> None:
        self.token = token
        self.tunnel = Tunnel(self._hear)
        self.is_leaving = False
        self.deadline = inf  # for its replies to end
        self.ending: str | None = None  # why
        self._changed = Event()
        self._socket: WebSocket | None = None
        self._told = ""

    def accept(self) -> None:
        liveness = Timeouts(keep_alive=PING_SECONDS, client=SILENCE_SECONDS - PING_SECONDS)
        self._socket = WebSocket(self, liveness, on_message=self._receive)
        self._socket.on_end = self._note_end
        if self._socket.end:
            self._note_end(self._socket.end)
        gevent.spawn(self.tunnel.write_until_closed, self._socket.send)

    def take(self, more: int, message_size: int) -> None:
        if message_size > MOST_MESSAGE_BYTES:
            raise ApiError(413, f"it sent a message of over {MOST_MESSAGE_BYTES >> 10} KB", "too_large")

    def _note_end(self, error: ApiError) -> None:
        reasons = {"client_left": "its connection closed", "slow_client": f"it was silent for {SILENCE_SECONDS} s"}
        self.end(reasons.get(error.code or "", error.message))

    def _receive(self, message: bytes) -> None:
        try:
            if not self.ending:
                self.tunnel.receive(message)
        except BrokenTunnel as error:
            self.end(str(error))

    def _hear(self, kind: Frame, _: bytes) -> None:
        if kind is Frame.HAND_OVER:
            self.deadline = 0
        if kind in (Frame.LEAVE, Frame.HAND_OVER):
            self.is_leaving = True
            self._changed.set()

    def ask_to_move(self, seconds: float) -> None:
        if self.deadline == inf:
            self.deadline = time.monotonic() + seconds
            self.tunnel.send(Frame.MOVE)

    def tell(self, notice: str) -> None:
        if notice != self._told:
            self._told = notice
            self.tunnel.send(Frame.NOTICE, notice.encode(errors="replace"))

    def wait(self, seconds: float) -> None:
        self._changed.wait(seconds)
        self._changed.clear()

    def end(self, reason: str) -> None:
        self.ending = self.ending or reason
        self._changed.set()

    def close(self) -> None:
        self.tunnel.close()
        if self._socket:
            self._socket.close(CloseReason.GOING_AWAY)
