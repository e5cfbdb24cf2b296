"""What all files and batches in one front process share: their records, their folder and the tasks that run them."""

import contextlib
import dataclasses
import logging
import time

import flask

from llm_server.accounts.records.store import RecordsUnavailable
from llm_server.gateway.core import Gateway
from llm_server.protocol.errors import ApiError
from llm_server.queue.connection import QueueUnavailable
from llm_server.runtime.loops import start_loop
from llm_server.tasks.batches import storage
from llm_server.tasks.batches.feeder import Windows
from llm_server.tasks.batches.folder import Folder
from llm_server.tasks.batches.records import Batch, BatchRecords
from llm_server.tasks.batches.run import BatchRun
from llm_server.tasks.leases import Tasks

log = logging.getLogger(__name__)

SWEEP_SECONDS, STRAY_SECONDS = 5, 3600
SECONDS_TO_FIND_INPUT = 600  # after a batch should have ended; another front may be the one that has its input


def current_batches() -> "Batches":
    batches: Batches = flask.current_app.extensions["batches"]
    return batches


class Batches:
    def __init__(self, gateway: Gateway) -> None:
        self.records = BatchRecords(gateway.records.store)
        self.folder = Folder(gateway.settings.current)
        self.tasks = Tasks(gateway, "batches", self.records.unfinished_ids, self._resume)
        self._gateway = gateway
        self._windows = Windows(gateway)
        self._has_warned = False
        gateway.on_start.append(self._start)

    def _start(self) -> None:
        records, folder, settings, expected = self.records, self.folder, self._gateway.settings, (RecordsUnavailable,)
        start_loop("Expiring files", lambda: storage.remove_overdue(records, folder), SWEEP_SECONDS, expected=expected)
        start_loop(
            "Removing stray files",
            lambda: storage.remove_strays(records, folder, settings.current),
            STRAY_SECONDS,
            expected=expected,
        )

    def cancel(self, batch: Batch) -> Batch:
        """Marks a batch as cancelling. Its holder hears of it at once, or else at its next checkpoint."""

        def cancelling(batch: Batch) -> Batch:
            if batch.status in ("cancelling", "cancelled"):
                return batch
            if batch.has_ended or batch.status == "finalizing":
                raise ApiError(409, f"This batch is {batch.status}, so there is nothing to cancel.", "batch_ended")
            return batch.moved_to("cancelling")

        changed = self.records.change(Batch, batch.id, cancelling) or batch
        if batch.status == "in_progress":
            with contextlib.suppress(QueueUnavailable):
                self._gateway.cancel(None, "The batch was cancelled.", tag=batch.id)
        return changed

    def _resume(self, batch_id: str) -> None:
        if (batch := self.records.get(Batch, batch_id)) is None or batch.is_finished:
            return
        if batch.has_ended or self.folder.has(batch.input_path):
            BatchRun(self._gateway, self.records, self.folder, self._windows, batch).run()
        else:
            self._do_without_input(batch)

    def _do_without_input(self, batch: Batch) -> None:
        if not self._has_warned:
            log.warning("The input of %s is not in %s. Fronts must share batches.folder.", batch.id, self.folder.root)
        self._has_warned = True
        if time.time() > batch.reached.get("cancelling", batch.deadline) + SECONDS_TO_FIND_INPUT:
            message = "No front could find the input file. Fronts must share batches.folder."
            errors = [{"code": "input_file_missing", "message": message, "param": "input_file_id", "line": None}]

            def failed(batch: Batch) -> Batch:
                return batch if batch.has_ended else dataclasses.replace(batch.moved_to("failed"), errors=errors)

            self.records.change(Batch, batch.id, failed)
