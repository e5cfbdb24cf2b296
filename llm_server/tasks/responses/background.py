"""A background response on the front that holds it.

A streamed one logs each run of the engine's chunks, with the events that were made of them. Whoever takes it over feeds
the chunks to a new writer, which then stands where the old one did, and has a backend continue the reply. A plain one
has shown nothing, and starts again.
"""

import contextlib
import dataclasses
import time

import gevent

from llm_server.accounts.caller import Caller
from llm_server.accounts.records.store import RecordsUnavailable
from llm_server.api.content_blocks.serve import TRANSLATED, fitted, whole_reply
from llm_server.api.responses.reply import ResponseWriter
from llm_server.api.responses.request import to_chat
from llm_server.gateway.inference import Inference
from llm_server.gateway.prepare import with_defaults
from llm_server.protocol import jsonio, sse
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.protocol.trace_context import TraceHeaders
from llm_server.server.context import new_request_id
from llm_server.server.responses import as_api_error
from llm_server.tasks.holder import Holder, TakenOver, new_holder
from llm_server.tasks.log import Log, read_log
from llm_server.tasks.records import RUNNING_BOOK, NoRoom, StoredResponse
from llm_server.tasks.responses.reading import Readers, Run
from llm_server.tasks.responses.store import Packed, ResponseStore, as_items, new_record, room_in
from llm_server.tasks.responses.turn import Turn
from llm_server.telemetry.outcome import Outcome

LONGEST_SECONDS = 86400  # then it is removed, even if it still runs
UNSTORED_SECONDS = 600  # how long one with `store: false` can be fetched
SECONDS_BETWEEN_WRITES = 0.025
SECONDS_BEFORE_HANDING_OVER = 1
UNCOUNTED_BYTES = 2**16  # by which a log may outgrow its record
_NEVER = float("inf")
_THIS_FRONT_CANNOT = ("shutting_down", "queue_unavailable", "records_unavailable")


def no_room() -> ApiError:
    limits = "responses.max_mb_per_client, responses.max_mb"
    message = f"Running background responses take up all the room for them ({limits}). Wait for some to end."
    return ApiError(429, message, "storage_limit_exceeded", retry_after=5)


class BackgroundResponse:
    """Call `begin`, or `take_over` and `resume`, and then `run`."""

    _holder: Holder[StoredResponse]
    _writer: ResponseWriter
    _log: Log | None  # if it is streamed

    def __init__(self, store: ResponseStore, readers: Readers) -> None:
        self._tasks, self._store, self._readers = store.tasks, store, readers
        self._gateway = store.tasks.gateway
        self._inference: Inference | None = None
        self._failure: ApiError | None = None
        self._outcomes: list[Outcome] = []  # charged with its result, or once it is sure not to run again
        self._counted_bytes = 0  # of its log

    @property
    def is_cancelled(self) -> bool:
        return self._holder.task.status == "cancelled"

    def open(
        self,
        request_id: str,
        caller: Caller,
        response_id: str,
        chat: Json,
        sent: bytes | None,
        traced: TraceHeaders | None = None,
    ) -> Inference:
        gateway = self._gateway
        chat, charge = fitted(gateway, caller, chat), self._outcomes.append
        self._inference = gateway.open(
            request_id,
            caller,
            "chat",
            chat,
            response_id,
            chosen=TRANSLATED,
            sent_elsewhere=sent,
            charge=charge,
            traced=traced,
        )
        self._inference.on_start = self._note_start
        return self._inference

    def begin(self, turn: Turn, inference: Inference) -> tuple[StoredResponse, Json]:
        """Waits a moment for the queue to admit it, and stores it. Raises ApiError if either is refused."""
        try:
            return self._admit(turn, inference)
        except BaseException as error:
            inference.close(error if isinstance(error, ApiError) else None)
            self._charge_without_a_result()
            raise

    def _admit(self, turn: Turn, inference: Inference) -> tuple[StoredResponse, Json]:
        tasks, prepared, settings = self._tasks, inference.prepared, inference.prepared.settings
        stored = new_record(prepared.caller.owner, inference.tag, prepared.created, LONGEST_SECONDS)
        inference.may_truncate, self._writer = turn.may_truncate, turn.writer(stored, prepared.shown_model)
        queued, name = self._writer.snapshot("queued"), new_holder()
        head = {"asked": turn.asked, "caller": prepared.caller.stored(), "allow_media_urls": settings.allow_media_urls}
        files = {
            stored.request_path: Packed(jsonio.dumps(head), [item.data for item in turn.inputs]).encode(),
            stored.queued_path: Packed(jsonio.dumps(queued)).encode(),
        }
        stored = dataclasses.replace(
            stored,
            holder=name,
            model=prepared.requirements.model,
            path=stored.queued_path,
            log=f"{stored.id}/{name}.log" if turn.asked.get("stream") is True else "",
            is_on_disk=turn.asked["store"],
            bytes=sum(map(len, files.values())),
            input_bytes=len(files[stored.request_path]),
            reply_bytes=len(files[stored.queued_path]),
        )
        if tasks.records.lacking(RUNNING_BOOK, stored.client, room_in(settings), stored.bytes + stored.OVERHEAD):
            raise no_room()
        inference.confirm_admission()
        place, self._holder = tasks.place_of(stored), Holder(tasks.records, stored)
        self._log = Log(place, stored.log) if stored.log else None
        try:
            for path, data in files.items():
                place.write(path, 0, data, durably=True)
            if self._log:
                self._log.add(Run(b"", self._writer.queued()).encode())
                self._log.save()
            tasks.write([(None, stored)], room_in(settings))
        except (OSError, NoRoom) as error:
            tasks.remove_files(stored)
            raise tasks.fault(error) if isinstance(error, OSError) else no_room() from None
        return stored, queued

    def take_over(self, stored: StoredResponse, **changes: str) -> tuple[Json, Json, bytes, bool]:
        """Takes it from its holder. Returns the arguments for `resume`. Raises TakenOver, ApiError or OSError."""
        tasks, gateway, place = self._tasks, self._gateway, self._tasks.place_of(stored)
        request, queued = self._store.file_of(stored, stored.request_path), self._store.response(stored)
        head = jsonio.loads(request.head)
        chat, plan = to_chat(
            head["asked"] | {"input": list(map(jsonio.loads, request.items))}, head["allow_media_urls"]
        )
        turn = Turn(head["asked"], [], plan)
        writer = self._writer = turn.writer(stored, queued["model"])
        holder = self._holder = Holder.seize(tasks.records, stored, **changes)
        self._log, chunks = None, []
        if earlier := holder.task.log:
            self._log = Log(place, f"{stored.id}/{holder.name}.log")
            try:
                for _, entry in read_log(place, earlier):
                    self._log.add(entry)
                    chunks.append(Run.decode(entry).chunks)
                self._log.save()
            except OSError:
                place.remove(self._log.path)
                raise
            holder.set(log=self._log.path)
            place.remove(earlier)
            self._counted_bytes = self._log.bytes
            writer.queued()
        if first := next(iter(sse.chunks(b"".join(chunks[1:2]))), None):  # a fallback may have begun the reply
            defaults = gateway.catalog.defaults_for(chat.get("model"), gateway.settings.current)
            chat, writer.model = with_defaults(chat, defaults) | {"model": first["model"]}, first["model"]
        for run in chunks[1:]:
            writer.events(run)
        return chat, head["caller"], b"".join(chunks), turn.may_truncate

    def resume(self, chat: Json, stored_caller: Json, sent: bytes, may_truncate: bool) -> None:
        """Opens the rest of a response that was taken over."""
        try:
            caller = self._gateway.identifier.restore(stored_caller, self._gateway.settings.current)
            inference = self.open(new_request_id(), caller, self._holder.task.id, chat, sent)
            inference.may_truncate, inference.has_had_slot = may_truncate, self._holder.task.status == "in_progress"
        except ApiError as error:
            self._failure = error

    def run(self) -> None:
        """Generates the response, and stores it. Raises TakenOver."""
        inference, is_dropped = self._inference, False
        try:
            last_events = self._generate(inference) if inference else b""
            if self._failure and self._failure.code in _THIS_FRONT_CANNOT:
                gevent.sleep(SECONDS_BEFORE_HANDING_OVER)
                raise TakenOver
            last_events = self._writer.error(self._failure) if self._failure else last_events
            if inference:
                self._holder.patiently(self._holder.confirm)  # closing settles its quotas, which is for the holder
                inference.close()
            self._holder.patiently(lambda: self._finish(last_events), self._tasks.fault)
        except (TakenOver, gevent.GreenletExit):
            is_dropped = self._is_dropped()
            raise
        finally:
            if inference:
                reason = ApiError(409, "The response was cancelled, or another front has taken it over.", "cancelled")
                (inference.abort if is_dropped else inference.hand_over)(reason)
                inference.close()
            if is_dropped:
                self._charge_without_a_result()

    def _charge_without_a_result(self) -> None:
        for outcome in self._outcomes:
            self._gateway.records.count(outcome)

    def cancel(self) -> None:
        """Ends one that was taken over for that. Raises TakenOver or OSError."""
        self._writer.last = self._writer.snapshot("cancelled")
        self._finish(self._writer.event("response.incomplete", response=self._writer.last))

    def _generate(self, inference: Inference) -> bytes:
        """Returns a stream's last events, unless it sets `_failure`."""
        writer = self._writer
        try:
            if self._log is None:
                whole_reply(inference, writer)
                return b""
            for chunks in inference.events(_NEVER, _NEVER):
                if isinstance(chunks, bytes):
                    writer.model = inference.prepared.shown_model
                    self._append(self._log, Run(chunks, writer.events(chunks)))
                    gevent.sleep(SECONDS_BETWEEN_WRITES)  # chunks gather meanwhile, and make one run
            assert inference.usage is not None
            return writer.end(inference.usage)
        except TakenOver:
            raise
        except Exception as error:
            inference.abort(failure := as_api_error(error))
            self._failure = failure
            return b""

    def _note_start(self) -> None:
        """A stream keeps the model that it begins on, which may be a fallback."""
        assert self._inference is not None
        model = self._inference.prepared.requirements.model if self._log else self._holder.task.model
        with contextlib.suppress(RecordsUnavailable):
            self._holder.set(status="in_progress", model=model)

    def _append(self, log: Log, run: Run) -> None:
        holder = self._holder
        log.add(run.encode())
        holder.patiently(log.save, self._tasks.fault)
        self._readers.announce(holder.task.id)
        if (growth := log.bytes - self._counted_bytes) > UNCOUNTED_BYTES:
            with contextlib.suppress(RecordsUnavailable):
                holder.set(bytes=holder.task.bytes + growth)
                self._counted_bytes = log.bytes
                if self._tasks.records.lacking(
                    RUNNING_BOOK, holder.task.client, room_in(self._gateway.settings.current)
                ):
                    raise no_room()

    def _finish(self, last_events: bytes) -> None:
        """Its last events are in no log, so a reader sees them only once the response can be built on."""
        holder, place, response = self._holder, self._tasks.place_of(self._holder.task), self._writer.last
        assert response is not None
        if (running := holder.confirm()).is_finished:  # the last try went through, though its answer was lost
            return
        request, log_bytes = self._request(running), self._log.bytes if self._log else 0
        seconds = self._gateway.settings.current.responses.keep_hours * 3600
        ended = dataclasses.replace(
            running,
            path=f"{running.id}/{holder.name}.response",
            ended=(now := time.time()),
            kept_until=int(now + 1 + (seconds if running.is_on_disk else min(seconds, UNSTORED_SECONDS))),
            log_bytes=log_bytes,
            bytes=log_bytes + running.reply_bytes + (0 if running.is_on_disk else len(request)),
        )
        inputs = as_items([jsonio.loads(item) for item in Packed.decode(request).items])
        self._store.save(ended, inputs, response, last_events if self._log else b"", holder.confirm, self._outcomes)
        self._readers.announce(running.id)
        if running.is_on_disk:
            place.remove(running.request_path)

    def _request(self, running: StoredResponse) -> bytes:
        try:
            return self._tasks.place_of(running).get(running.request_path)
        except FileNotFoundError:
            if not running.is_on_disk and self._tasks.remove(running):  # the queue's Redis has restarted
                raise TakenOver from None
            raise

    def _is_dropped(self) -> bool:
        """Whether it was cancelled or deleted. What this front has written since it lost it is removed."""
        with contextlib.suppress(RecordsUnavailable):
            if (stored := self._tasks.records.get(StoredResponse, self._holder.task.id)) is None:
                self._tasks.remove_files(self._holder.task)
                return True
            if self._log and self._log.path != stored.log:
                with contextlib.suppress(OSError):
                    self._tasks.place_of(stored).remove(self._log.path)
            return stored.status == "cancelled"
        return False
