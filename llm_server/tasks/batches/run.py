"""A batch's life on the front that holds it: from wherever it stands, to its end."""

import dataclasses
import logging
import secrets
import time
from collections.abc import Callable, Iterator, Sequence

from gevent.event import Event

from llm_server.accounts.records.store import RecordsUnavailable
from llm_server.gateway.core import Gateway
from llm_server.protocol.errors import ApiError
from llm_server.protocol.usage import Usage
from llm_server.tasks.batches import storage
from llm_server.tasks.batches.feeder import Feeder, Windows
from llm_server.tasks.batches.folder import Folder
from llm_server.tasks.batches.journal import Journal, Verdict
from llm_server.tasks.batches.lines import not_run
from llm_server.tasks.batches.plan import Plan, make_plan, read_line, requests_in
from llm_server.tasks.batches.records import Batch, BatchRecords, File
from llm_server.tasks.leases import TakenOver

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 0.5
_UNSAVED_BYTES = 2**20


class BatchRun:
    def __init__(self, gateway: Gateway, records: BatchRecords, folder: Folder, windows: Windows, batch: Batch) -> None:
        self._gateway = gateway
        self._records = records
        self._folder = folder
        self._windows = windows
        self._batch = batch
        self._holder = secrets.token_hex(6)
        self._news = Event()

    def run(self) -> None:
        """Raises TakenOver, RecordsUnavailable or OSError. Whoever holds the batch next carries on from there."""
        self._batch = self._records.change(Batch, self._batch.id, self._seized) or self._batch
        if not self._batch.has_ended:
            plan = make_plan(self._input(), self._batch.endpoint, self._batch.longest_line, self._model_of)
            if self._batch.status == "validating":
                self._check_models(plan)
            if plan.errors:
                self._change(lambda batch: dataclasses.replace(batch.moved_to("failed"), errors=plan.errors))
            else:
                self._carry_out(plan)
        self._tidy_up()

    def _seized(self, batch: Batch) -> Batch:
        return dataclasses.replace(batch, holder=self._holder)

    def _change(self, edit: Callable[[Batch], Batch], adding: Sequence[File] = ()) -> None:
        def edit_if_ours(batch: Batch) -> Batch:
            if batch.holder != self._holder:
                raise TakenOver
            return edit(batch)

        if (changed := self._records.change(Batch, self._batch.id, edit_if_ours, adding)) is None:
            raise TakenOver
        self._batch = changed

    def _input(self) -> Iterator[tuple[int, bytes]]:
        return self._folder.lines(self._batch.input_path, self._batch.longest_line + 1)

    def _find_model(self, name: str) -> str:
        caller = self._gateway.identifier.restore(self._batch.caller, self._gateway.settings.current)
        return self._gateway.find_model(name or None, caller)

    def _model_of(self, name: str) -> str:
        try:
            return self._find_model(name)
        except ApiError:
            return name

    def _check_models(self, plan: Plan) -> None:
        for name, line in plan.first_lines.items():
            try:
                self._find_model(name)
            except ApiError as error:
                if error.code in ("model_not_found", "model_not_allowed"):  # anything else may pass
                    plan.add_error(error, line)

    def _carry_out(self, plan: Plan) -> None:
        total, model = len(plan.offsets), next(iter(plan.first_lines)) if len(plan.first_lines) == 1 else ""
        journal = Journal(self._folder, self._batch.id, self._holder, total)
        journal.read_earlier()
        self._change(
            lambda batch: dataclasses.replace(_advanced(batch, "in_progress"), total=total, model=model or None)
        )
        if self._should_run():
            self._feed(plan, journal)
        journal.save()
        self._change(lambda batch: _with_progress(_advanced(batch, "finalizing"), journal, None))
        self._report_the_rest(journal)
        self._publish(journal)

    def _should_run(self) -> bool:
        return self._batch.status == "in_progress" and time.time() < self._batch.deadline

    def _feed(self, plan: Plan, journal: Journal) -> None:
        feeder = Feeder(self._gateway, self._folder, self._batch, plan, journal, self._news.set)
        try:
            for models in self._windows.side_by_side(plan.by_model):
                feeder.start(models, lambda model: self._windows.of(self._batch, model))
            while self._should_run() and not feeder.is_done:
                self._news.clear()
                self._checkpoint(feeder, journal)
                self._news.wait(CHECKPOINT_SECONDS)
        finally:
            feeder.stop()
        if self._should_run():
            while not self._checkpoint(feeder, journal):  # the last results must not be run again for a full disk
                time.sleep(CHECKPOINT_SECONDS)
            assert journal.counts.total() == self._batch.total, "a line has no result"

    def _checkpoint(self, feeder: Feeder, journal: Journal) -> bool:
        """Saves the results and then the counts, reads the batch's status, and says whether the results were saved."""
        settings, obstacle = self._gateway.settings.current, feeder.obstacle
        stop = None if settings.batches.enabled else storage.turned_off().message
        try:
            journal.save()
        except OSError as error:
            stop = f"Results cannot be written to batches.folder: {error.strerror}."
        is_saved = stop is None or not journal.unsaved_bytes
        try:
            stop = stop or storage.lack_of_room(self._records.taken(self._batch.client), settings)
            reason = stop or (obstacle.message if obstacle else None)
            self._change(lambda batch: _with_progress(batch, journal, reason))
            if obstacle and obstacle.code == "revoked_key":
                self._change(lambda batch: _advanced(batch, "cancelling"))
        except RecordsUnavailable:
            pass  # lines go on, as live requests do
        feeder.may_go_on.clear() if stop else feeder.may_go_on.set()
        return is_saved

    def _report_the_rest(self, journal: Journal) -> None:
        if journal.counts.total() == self._batch.total:
            return
        ending = "cancelled" if self._batch.status == "cancelling" else "expired"
        for request, (_, _, data) in enumerate(requests_in(self._input())):
            if not journal.has(request):
                journal.add(request, Verdict.NOT_RUN, Usage(), not_run(read_line(data, self._batch.endpoint), ending))
            if journal.unsaved_bytes > _UNSAVED_BYTES:
                journal.save()
        journal.save()

    def _publish(self, journal: Journal) -> None:
        """The status and the files appear together, since clients look for the files as soon as it has ended."""
        output = self._export(journal, "output", Verdict.ANSWERED)
        errors = self._export(journal, "error", Verdict.REFUSED, Verdict.NOT_RUN)

        def ended(batch: Batch) -> Batch:
            unless_cancelled = "expired" if journal.counts[Verdict.NOT_RUN] else "completed"
            return dataclasses.replace(
                _with_progress(batch, journal, None).moved_to(
                    "cancelled" if batch.status == "cancelling" else unless_cancelled
                ),
                output_file_id=output.id if output else None,
                error_file_id=errors.id if errors else None,
                bytes=0,
            )

        self._change(ended, [file for file in (output, errors) if file])

    def _export(self, journal: Journal, name: str, *verdicts: Verdict) -> File | None:
        if not any(journal.counts[verdict] for verdict in verdicts):
            return None
        batch, now = self._batch, int(time.time())
        path = f"{batch.id}/{self._holder}.{name}"
        return File(
            id=File.new_id(),
            client=batch.client,
            user=batch.user,
            created=now,
            kept_until=now + batch.output_seconds,
            bytes=journal.export(path, *verdicts),
            path=path,
            filename=f"{batch.id}_{name}.jsonl",
            purpose="batch_output",
        )

    def _tidy_up(self) -> None:
        batch = self._batch
        results = [self._records.get(File, each) for each in (batch.output_file_id, batch.error_file_id) if each]
        paths = {f"{batch.id}/{name}" for name in self._folder.names_in(batch.id)}
        for path in paths - {file.path for file in results if file}:
            self._folder.remove(path)
        kept_until = int(time.time()) + max(batch.output_seconds, storage.kept_seconds(self._gateway.settings.current))
        self._change(lambda batch: dataclasses.replace(batch, is_finished=True, kept_until=kept_until))
        log.info(
            "%s of %s: %s, %d of %d lines answered", batch.id, batch.client, batch.status, batch.completed, batch.total
        )


def _advanced(batch: Batch, status: str) -> Batch:
    """A status follows only those that come before it, so a cancel that came meanwhile stands."""
    earlier = ("validating",) if status == "in_progress" else ("validating", "in_progress")
    return batch.moved_to(status) if batch.status in earlier else batch


def _with_progress(batch: Batch, journal: Journal, hold_reason: str | None) -> Batch:
    answered = journal.counts[Verdict.ANSWERED]
    return dataclasses.replace(
        batch,
        completed=answered,
        failed=journal.counts.total() - answered,
        tokens=journal.tokens,
        bytes=journal.bytes,
        hold_reason=hold_reason,
    )
