"""What all files and batches in one front process share."""

import contextlib
import dataclasses
import time

import flask

from llm_server.protocol.errors import ApiError
from llm_server.queue.connection import QueueUnavailable
from llm_server.tasks.batches.feeder import ReadAheads
from llm_server.tasks.batches.run import BatchRun
from llm_server.tasks.records import Batch
from llm_server.tasks.service import NOT_SHARED, Tasks

SECONDS_TO_FIND_INPUT = 600  # after a batch should have ended; another front may be the one that has its input


def current_batches() -> "Batches":
    batches: Batches = flask.current_app.extensions["batches"]
    return batches


class Batches:
    def __init__(self, tasks: Tasks) -> None:
        self.tasks = tasks
        self.records = tasks.records
        self.folder = tasks.folder
        self._read_aheads = ReadAheads(tasks.gateway)
        tasks.resumers[Batch] = self._resume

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
                self.tasks.gateway.cancel(None, "The batch was cancelled.", tag=batch.id)
        return changed

    def _resume(self, batch: Batch) -> None:
        try:
            if not batch.has_ended and not self.folder.has(batch.input_path):
                raise FileNotFoundError
            run = BatchRun(self.tasks, self._read_aheads, batch)
        except OSError as error:
            self._leave_to_others(batch, self.tasks.fault(error).message)
        else:
            run.run()

    def _leave_to_others(self, batch: Batch, reason: str) -> None:
        message = f"No front could find the input file. {NOT_SHARED}"
        errors = [{"code": "input_file_missing", "message": message, "param": "input_file_id", "line": None}]

        def held(batch: Batch) -> Batch:
            if time.time() < batch.reached.get("cancelling", batch.deadline) + SECONDS_TO_FIND_INPUT:
                return dataclasses.replace(batch, hold_reason=reason)
            return batch if batch.has_ended else dataclasses.replace(batch.moved_to("failed"), errors=errors)

        self.records.change(Batch, batch.id, held)
