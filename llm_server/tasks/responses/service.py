"""What all stored and background responses in one front process share."""

import contextlib
import logging
import time

import flask
import gevent
from gevent.lock import Semaphore

from llm_server.gateway.catalog import open_to
from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError
from llm_server.queue.connection import QueueUnavailable
from llm_server.runtime.loops import start_loop
from llm_server.runtime.pacing import Limiter
from llm_server.tasks.holder import TakenOver
from llm_server.tasks.leases import OUTAGES
from llm_server.tasks.records import StoredResponse
from llm_server.tasks.responses.background import BackgroundResponse
from llm_server.tasks.responses.migration import migrate
from llm_server.tasks.responses.reading import Readers
from llm_server.tasks.responses.store import ResponseStore
from llm_server.tasks.service import Tasks

log = logging.getLogger(__name__)

SECONDS_BETWEEN_TRIES = 1
RESUMED_AT_ONCE = 4  # after a restart there may be thousands


def current_responses() -> "StoredResponses":
    responses: StoredResponses = flask.current_app.extensions["responses"]
    return responses


class StoredResponses:
    def __init__(self, tasks: Tasks) -> None:
        self.tasks = tasks
        self.store = ResponseStore(tasks)
        self.readers = Readers(tasks)
        self.admissions = Limiter()
        self._gateway = tasks.gateway
        self._resuming = Semaphore(RESUMED_AT_ONCE)
        tasks.resumers[StoredResponse] = self._resume
        tasks.gateway.on_start.append(self._start)

    def _start(self) -> None:
        def move() -> None:
            migrate(self.tasks, self.store)
            self.tasks.has_migrated.set()
            moving.kill()

        moving = start_loop("Moving the responses of 0.2.0", move, SECONDS_BETWEEN_TRIES, expected=OUTAGES)

    def background(self) -> BackgroundResponse:
        return BackgroundResponse(self.store, self.readers)

    def _resume(self, stored: StoredResponse) -> None:
        if self.store.has_lost_files(stored):
            if self.tasks.remove(stored):
                log.warning("%s cannot go on, and is removed, since Redis has lost a change to it.", stored.id)
                self.readers.announce(stored.id)
            return
        self._wait_for_engine(stored)
        response = self.background()
        with self._resuming:
            try:
                taken = response.take_over(stored)
                if response.is_cancelled:  # by a front that died before it had stored that
                    response.cancel()
                    return
            except OSError as error:
                self.tasks.fault(error)
                return
            except ApiError:  # its files cannot be read here, or not now
                return
            response.resume(*taken)
            del taken  # only its bytes are kept while it waits
        response.run()

    def _wait_for_engine(self, stored: StoredResponse) -> None:
        """After a restart of the whole machine, engines take far longer to come back than timeouts.outage."""
        gateway, settings = self._gateway, self._gateway.settings.current
        try:
            with self._resuming:
                owner = jsonio.loads(self.store.file_of(stored, stored.request_path).head)["caller"]
            caller = gateway.identifier.restore(owner, settings)
        except (ApiError, OSError):  # taking it over meets the same, and deals with it
            return
        wanted, deadline = open_to(caller, stored.model), time.monotonic() + settings.timeouts.queue
        keeps_its_model = stored.log and stored.status != "queued"
        while stored.model and time.monotonic() < deadline and not gateway.catalog.can_serve_request(wanted):
            if not keeps_its_model and gateway.catalog.fallback(wanted, caller, settings):
                return
            gevent.sleep(SECONDS_BETWEEN_TRIES)

    def cancel(self, stored: StoredResponse) -> None:
        """Ends a background response, whether or not its holder is alive. The news only frees its slot sooner."""
        try:
            with contextlib.suppress(TakenOver):  # it has ended, or whoever has it now sees that it is cancelled
                (response := self.background()).take_over(stored, status="cancelled")
                response.cancel()
        except OSError as error:
            raise self.tasks.fault(error) from None
        finally:
            self._stop(stored)

    def delete(self, stored: StoredResponse) -> None:
        latest: StoredResponse | None = stored
        while latest and not self.tasks.remove(latest):
            latest = self.tasks.records.get(StoredResponse, stored.id)
        if not stored.is_finished:
            self._stop(stored)

    def _stop(self, stored: StoredResponse) -> None:
        self.readers.announce(stored.id)
        with contextlib.suppress(QueueUnavailable):
            self._gateway.cancel(None, "The response was cancelled.", tag=stored.id)
