"""What all requests in one front process share: the settings, the link to the queue and the catalog."""

import contextlib
import logging
import secrets
import time
from collections.abc import Callable
from typing import NoReturn

import gevent
from gevent.event import Event

from llm_server.front.auth.caller import Caller, Identifier
from llm_server.front.catalog import Catalog, Requirements, may_use, unknown_model
from llm_server.front.http.body_budget import BodyBudget
from llm_server.front.inference import refusals
from llm_server.front.inference.lifecycle import Inference
from llm_server.front.inference.outcome import Outcome, log_outcome
from llm_server.front.inference.prepare import prepare
from llm_server.front.server.connections import Connections
from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind
from llm_server.queue import cluster
from llm_server.queue.errors import QueueUnavailable
from llm_server.queue.link import Link
from llm_server.queue.mailbox import Mailbox
from llm_server.queue.outbox import Call
from llm_server.settings.live import LiveSettings

log = logging.getLogger(__name__)

TICK_SECONDS = 0.25
SNAPSHOT_SECONDS = 1
SECONDS_TO_FIRST_SURVEY = 2


class Gateway:
    def __init__(self, settings: LiveSettings) -> None:
        current = settings.current
        self.settings = settings
        self.link = Link(current.queue_url, current.timeouts.lease, f"front-{secrets.token_hex(4)}")
        self.identifier = Identifier()
        self.body_budget = BodyBudget()
        self.connections = Connections(0)
        self.is_started = False
        self.is_draining = False
        self.catalog = Catalog(cluster.Snapshot())
        self.catalog_version = 0
        self.inferences: dict[str, Inference] = {}
        self.mailboxes: dict[bytes, Mailbox] = {}
        self.on_start: list[Callable[[], None]] = []
        self.before_open: list[Callable[[Caller], None]] = []  # may refuse a request by raising ApiError
        self.on_outcome: list[Callable[[Outcome], None]] = [log_outcome]  # none may block
        self.on_stop: list[Callable[[], None]] = []
        self._cluster_changed = Event()
        self._refreshed = Event()
        self._joined_at = time.monotonic()
        self._last_listed: dict[str, float] = {}  # model -> when the catalog last had it
        self._next_to_place = 0

    def start(self, connection_capacity: int = 1000) -> None:
        self.is_started = True
        self.connections = Connections(connection_capacity)
        for _ in range(2):  # the file may have changed since this worker's parent read it
            self.settings.check()
        self.link.start(self)
        for loop in (self._survey_forever, self._tick_forever, self.settings.follow):
            gevent.spawn(loop)
        for step in self.on_start:
            step()
        self._refreshed.wait(SECONDS_TO_FIRST_SURVEY)

    def stop(self) -> None:
        for step in self.on_stop:
            step()
        self.link.leave()

    def open(self, request_id: str, caller: Caller, kind: Kind, body: Json, tag: str = "") -> Inference:
        """`body` is in the OpenAI form, and its `stream` field says which kind of reply it gets."""
        for check in self.before_open:
            check(caller)
        return Inference(self, request_id, prepare(self, request_id, caller, kind, body), tag)

    def record(self, outcome: Outcome) -> None:
        for listener in self.on_outcome:
            listener(outcome)

    def find_model(self, name: str | None, caller: Caller) -> str:
        """While a backend has only just gone missing, an unknown name may be one of its models: wait and see."""
        while (model := self.catalog.resolve(name, caller, self.settings.current)) is None:
            if not self.link.connected.is_set():
                raise refusals.queue_unavailable(QueueUnavailable())
            if not self._expects_more_models():
                if not self.catalog.models:
                    raise refusals.no_backend(None, self.settings.current)
                raise unknown_model(name, self.catalog.names_for(caller, self.settings.current))
            self._refreshed.clear()
            self._refreshed.wait(SNAPSHOT_SECONDS)
        if not may_use(caller, name, model):
            fix = "Ask the admin for access" if caller.key else "It needs an API key"
            raise ApiError(403, f"You may not use the model {model!r}. {fix}.", "model_not_allowed", param="model")
        return model

    def _expects_more_models(self) -> bool:
        settings, backends = self.settings.current, self.catalog.backends
        since = [backend.down_since for backend in backends.values() if not backend.contexts and not backend.up]
        if any(backend.id not in backends for backend in settings.cluster):
            since.append(self._joined_at)
        return any(time.monotonic() - moment < settings.timeouts.outage for moment in since)

    def outage_is_over_long(self, requirements: Requirements, now: float) -> bool:
        since = self.catalog.down_since(requirements) or self._last_listed.get(requirements.model, 0)
        return now - max(since, self._joined_at) >= self.settings.current.timeouts.outage

    def joined(self) -> None:
        self._joined_at = time.monotonic()

    def disconnected(self) -> None:
        for mailbox in self.mailboxes.values():
            mailbox.post(b"lost")
        self.mailboxes.clear()

    def gather(self) -> list[Call]:
        return []

    def receive(self, kind: bytes, job: bytes, sequence: int, data: bytes) -> None:
        if (mailbox := self.mailboxes.get(job)) is not None:
            mailbox.receive(kind, sequence, data)
        elif kind.startswith(b"large-"):  # its request has ended
            self.link.drop_blob(f"{job.decode()}/{sequence}")
        elif kind == b"roll":
            for unknown in set(data.split()) - self.mailboxes.keys():
                self.link.send("cancel", self.link.process, unknown)
        elif kind == b"cluster":
            self._cluster_changed.set()
        elif kind == b"stop":
            self._stop_matching(jsonio.loads(data))

    def _stop_matching(self, wanted: Json) -> None:
        for inference in self.inferences.values():
            caller = inference.prepared.caller
            actual = {"request": inference.id, "client": caller.id, "user": caller.user, "tag": inference.tag}
            if wanted["match"].items() <= actual.items():
                inference.abort(ApiError(409, wanted["message"], "cancelled"))

    def _tick_forever(self) -> NoReturn:
        while True:
            gevent.sleep(TICK_SECONDS * (1 + len(self.inferences) // 4000))
            now = time.monotonic()
            for inference in self.inferences.values():
                inference.tick(now)

    def _survey_forever(self) -> NoReturn:
        while True:
            self.link.connected.wait()
            self._cluster_changed.clear()
            with contextlib.suppress(QueueUnavailable):
                self._read_snapshot()
            self._cluster_changed.wait(SNAPSHOT_SECONDS)

    def _read_snapshot(self) -> None:
        """One bounded call. In a deep queue the waiting streams take turns to learn their place."""
        waiting = [
            attempt
            for inference in self.inferences.values()
            if (attempt := inference.attempt) and attempt.is_waiting and inference.prepared.request.stream
        ]
        start = self._next_to_place if self._next_to_place < len(waiting) else 0
        self._next_to_place = start + cluster.MAX_POSITIONS
        asked = waiting[start : self._next_to_place]
        snapshot = cluster.snapshot(self.link, [attempt.id for attempt in asked])
        for attempt, position in zip(asked, snapshot.positions, strict=True):
            attempt.position = position
        catalog, now = Catalog(snapshot), time.monotonic()
        self.catalog_version += catalog.shape != self.catalog.shape
        self.catalog = catalog
        outage = self.settings.current.timeouts.outage
        self._last_listed = {model: seen for model, seen in self._last_listed.items() if now - seen < outage}
        self._last_listed |= dict.fromkeys(catalog.models, now)
        self._refreshed.set()
