"""A background response on the front that holds it.

A streamed one logs each run of the engine's chunks. Whoever takes it over feeds those to a new writer, which then
stands where the old one did, and has a backend continue the reply. A plain one has shown nothing, and starts again.
"""

import contextlib
import secrets
from typing import Any, Self

import gevent
from gevent.event import Event

from llm_server.accounts.caller import Caller
from llm_server.api.content_blocks.serve import TRANSLATED, fitted, whole_reply
from llm_server.api.responses.reply import ResponseWriter
from llm_server.api.responses.request import to_chat
from llm_server.gateway.core import Gateway
from llm_server.gateway.inference import Inference
from llm_server.gateway.prepare import with_defaults
from llm_server.protocol import jsonio, sse
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.queue.responses import Ref, ResponseStore, Run
from llm_server.server.context import new_request_id
from llm_server.server.responses import as_api_error
from llm_server.tasks.leases import TakenOver
from llm_server.tasks.responses.log import Log, no_room
from llm_server.tasks.responses.turn import Turn, as_items, room_in

LONGEST_SECONDS = 86400  # then it is removed, even if it still runs
SECONDS_BETWEEN_WRITES = 0.025
QUIET_SECONDS = 1  # between checks that it has not been cancelled or taken over
_NEVER = float("inf")
_THIS_FRONT_CANNOT = ("shutting_down", "queue_unavailable", "records_unavailable")


def _no_longer_ours() -> ApiError:
    return ApiError(409, "The response was cancelled, or another front has taken it over.", "cancelled")


class BackgroundResponse:
    def __init__(self, gateway: Gateway, ref: Ref, user: str, turn: Turn, writer: ResponseWriter, holder: str) -> None:
        self.writer = writer
        self._gateway = gateway
        self._store = ResponseStore(gateway.link)
        self._log = Log(self._store, gateway.settings, ref, holder)
        self._user = user
        self._inputs = turn.inputs
        self._may_truncate = turn.may_truncate
        self._is_streamed = turn.asked.get("stream") is True
        self._inference: Inference | None = None
        self._generating: gevent.Greenlet[..., Any] | None = None
        self._failure: ApiError | None = None
        self._last_events = b""
        self._has_news = Event()
        self._add_run(b"", writer.queued())

    @classmethod
    def new(cls, gateway: Gateway, ref: Ref, user: str, turn: Turn, inference: Inference) -> Self:
        prepared = inference.prepared
        writer = ResponseWriter(
            ref.id.removeprefix("resp_"), prepared.shown_model, prepared.created, turn.asked, turn.plan
        )
        return cls(gateway, ref, user, turn, writer, secrets.token_hex(8))

    @classmethod
    def seize(cls, gateway: Gateway, ref: Ref, to_cancel: bool = False) -> tuple[Self, Json, Json] | None:
        """Takes it from its holder. Returns it with its chat request and its stored caller, unless it has ended."""
        store, holder = ResponseStore(gateway.link), secrets.token_hex(8)
        logged = store.seize(ref, holder, to_cancel)
        if logged is None or (stored := store.read(ref, with_inputs=True)) is None:
            return None
        request, items = jsonio.loads(stored.request), [jsonio.loads(data) for _, data in stored.inputs]
        chat, plan = to_chat(request["asked"] | {"input": items}, request["allow_media_urls"])
        turn, head = Turn(request["asked"], as_items(items), plan), stored.response
        writer = ResponseWriter(ref.id.removeprefix("resp_"), head["model"], head["created_at"], turn.asked, plan)
        seized = cls(gateway, ref, stored.user, turn, writer, holder)
        if first := next(iter(sse.chunks(b"".join(logged[1:2]))), None):  # a fallback may have begun the reply
            defaults = gateway.catalog.defaults_for(chat.get("model"), gateway.settings.current)
            chat, writer.model = with_defaults(chat, defaults) | {"model": first["model"]}, first["model"]
        for chunks in logged[1:]:
            seized._add_run(chunks, writer.events(chunks))
        seized._log.saved = len(logged)
        return seized, chat, request["caller"]

    def begin(self, caller: Caller, asked: Json, inference: Inference) -> Json:
        """Waits a moment for the queue to admit it, and stores it. Raises ApiError if either is refused."""
        log, settings, queued = self._log, self._gateway.settings.current, self.writer.snapshot("queued")
        request = {"asked": asked, "caller": caller.stored(), "allow_media_urls": settings.allow_media_urls}
        try:
            self._inference = inference
            inference.confirm_admission()
            self._generate(inference)
            what = (log.ref, self._user, self._inputs, queued, room_in(settings), LONGEST_SECONDS)
            if self._store.save(*what, holder=log.holder, request=jsonio.dumps(request)) != "done":
                raise no_room()
        except BaseException as error:
            self._stop(error if isinstance(error, ApiError) else None)
            raise
        return queued

    def resume(self, chat: Json, stored_caller: Json) -> None:
        """Queues the rest of a response that was taken over. Call `run` next."""
        gateway, sent = self._gateway, b"".join(run.chunks for run in self._log.runs)
        try:
            caller = gateway.identifier.restore(stored_caller, gateway.settings.current)
            chat = fitted(gateway, caller, chat)
            inference = gateway.open(
                new_request_id(), caller, "chat", chat, self._log.ref.id, chosen=TRANSLATED, sent_elsewhere=sent
            )
        except ApiError as error:
            self._failure = error
        else:
            self._generate(inference)

    def run(self) -> None:
        """Copies what is generated to Redis, until the response ends. Raises TakenOver or QueueUnavailable."""
        try:
            while self._generating:
                self._has_news.clear()
                has_started = self._inference is not None and self._inference.status == "running"
                if not self._log.flush(has_started) and self._generating:
                    self._stop(failure := no_room())
                    self._failure = failure
                gevent.sleep(SECONDS_BETWEEN_WRITES)
                self._has_news.wait(QUIET_SECONDS)
        except gevent.GreenletExit:  # this front is stopping, or has lost the lease
            if self._inference:
                self._inference.hand_over(_no_longer_ours())
            raise
        except TakenOver:  # by a cancel, or by a front that went on with it while this one was frozen
            if self._inference and (stored := self._store.read(self._log.ref)) and not stored.is_cancelled:
                self._inference.hand_over(_no_longer_ours())
            raise
        finally:
            self._stop(_no_longer_ours())
        if self._failure and self._failure.code in _THIS_FRONT_CANNOT:
            gevent.sleep(QUIET_SECONDS)
            raise TakenOver
        self._finish(self._last_events if self._failure is None else self.writer.error(self._failure))

    def cancel(self) -> None:
        self.writer.last = self.writer.snapshot("cancelled")
        self._finish(self.writer.event("response.incomplete", response=self.writer.last))

    def _finish(self, last_events: bytes) -> None:
        assert self.writer.last is not None
        self._log.finish(self._user, self._inputs, self.writer.last, last_events if self._is_streamed else b"")

    def _add_run(self, chunks: bytes, events: bytes) -> None:
        if self._is_streamed:
            self._log.runs.append(Run(chunks, events))
            self._has_news.set()

    def _generate(self, inference: Inference) -> None:
        inference.may_truncate = self._may_truncate
        self._inference, self._generating = inference, gevent.spawn(self._follow, inference)

    def _follow(self, inference: Inference) -> None:
        writer = self.writer
        with contextlib.closing(inference):
            try:
                if self._is_streamed:
                    for chunks in inference.events(_NEVER, _NEVER):
                        if isinstance(chunks, bytes):
                            writer.model = inference.prepared.shown_model
                            self._add_run(chunks, writer.events(chunks))
                            gevent.sleep(SECONDS_BETWEEN_WRITES)  # chunks gather meanwhile, and make one run
                    assert inference.usage is not None
                    self._last_events = writer.end(inference.usage)
                else:
                    whole_reply(inference, writer)
            except Exception as error:
                self._failure = as_api_error(error)
                end = inference.hand_over if self._failure.code in _THIS_FRONT_CANNOT else inference.abort
                end(self._failure)
        self._has_news.set()

    def _stop(self, reason: ApiError | None) -> None:
        if self._inference:
            self._inference.close(reason)
        if self._generating:
            self._generating.kill()
            self._has_news.set()
