"""A batch's life on the front that holds it: from wherever it stands, to its end."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from gevent.event import Event

from llm_server.accounts.records.store import RecordsUnavailable
from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError
from llm_server.protocol.fields import parse_object
from llm_server.protocol.usage import Usage
from llm_server.scheduler.cluster import Requirements, spellings
from llm_server.tasks.batches import storage
from llm_server.tasks.batches.feeder import Feeder, ReadAheads
from llm_server.tasks.batches.journal import SUFFIX, Journal, Verdict
from llm_server.tasks.batches.lines import not_run
from llm_server.tasks.batches.plan import Parse, Plan, make_plan, read_line, requests_in
from llm_server.tasks.holder import Holder, TakenOver
from llm_server.tasks.records import Batch, File
from llm_server.tasks.service import Tasks

log = logging.getLogger(__name__)

T = TypeVar("T")

CHECKPOINT_SECONDS = 0.5
_UNSAVED_BYTES = 2**20


class BatchRun:
    """It raises TakenOver or RecordsUnavailable. Whoever holds the batch next carries on from there."""

    def __init__(self, tasks: Tasks, read_aheads: ReadAheads, batch: Batch) -> None:
        self._tasks = tasks
        self._gateway, self._records, self._folder = tasks.gateway, tasks.records, tasks.folder
        self._read_aheads = read_aheads
        self._earlier_files = self._folder.names_in(batch.id)  # listed first, so that none is a later holder's
        self._holder = Holder.seize(tasks.records, batch)
        self._news = Event()

    @property
    def _batch(self) -> Batch:
        return self._holder.task

    def run(self) -> None:
        if not self._batch.has_ended:
            self._patiently(self._remove_earlier_exports)
            endpoint, longest = self._batch.endpoint, self._batch.longest_line
            # Limits that have changed since it was accepted must not cost it its results.
            parse: Parse = jsonio.loads_accepted if "in_progress" in self._batch.reached else parse_object
            plan = self._patiently(lambda: make_plan(self._input(), endpoint, longest, self._model_of, parse))
            if self._batch.status == "validating":
                self._check_models(plan)
            if plan.errors:
                self._holder.change(lambda batch: dataclasses.replace(batch.moved_to("failed"), errors=plan.errors))
            else:
                self._carry_out(plan)
        self._patiently(self._tidy_up)

    def _patiently(self, step: Callable[[], T]) -> T:
        return self._holder.patiently(
            step, lambda error: self._holder.set(hold_reason=self._tasks.fault(error).message)
        )

    def _remove_earlier_exports(self) -> None:
        for name in self._earlier_files:
            if not name.endswith(SUFFIX):
                self._folder.remove(f"{self._batch.id}/{name}")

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
        """Refuses only what will not pass. A model whose machine is away is waited for."""
        for name, line in plan.first_lines.items():
            try:
                self._find_model(name)
            except ApiError as error:
                if error.code == "model_not_allowed" or (error.code == "model_not_found" and not self._may_come(name)):
                    plan.add_error(error, line)

    def _may_come(self, name: str) -> bool:
        catalog = self._gateway.catalog
        model = catalog.target_of(name, self._gateway.settings.current)
        return bool(catalog.configured.intersection(spellings(model)) or catalog.awaited(Requirements(model, 0, 0)))

    def _carry_out(self, plan: Plan) -> None:
        total, model = len(plan.offsets), next(iter(plan.first_lines)) if len(plan.first_lines) == 1 else ""
        journal = self._patiently(lambda: Journal(self._folder, self._batch, total))
        self._count(  # before the first line, or all of its journal would count
            journal,
            lambda batch: dataclasses.replace(_advanced(batch, "in_progress"), total=total, model=model or None),
        )
        if self._should_run():
            self._feed(plan, journal)
        self._patiently(journal.save)
        self._patiently(lambda: self._count(journal, _finalizing))
        self._patiently(lambda: self._report_the_rest(journal))
        self._publish(journal)

    def _count(
        self, journal: Journal, edit: Callable[[Batch], Batch] = lambda batch: batch, adding: Sequence[File] = ()
    ) -> None:
        """Makes the saved results count and charges them, in one write with `edit` and `adding`."""
        self._holder.change(lambda batch: edit(journal.counted_in(batch)), adding, journal.owed)

    def _should_run(self) -> bool:
        return self._batch.status == "in_progress" and time.time() < self._batch.deadline

    def _feed(self, plan: Plan, journal: Journal) -> None:
        feeder = Feeder(self._tasks, self._read_aheads, self._batch, plan, journal, self._news.set)
        try:
            while self._should_run() and not feeder.is_done:
                self._news.clear()
                self._checkpoint(feeder, journal)
                self._news.wait(CHECKPOINT_SECONDS)
        finally:
            feeder.stop()
            with contextlib.suppress(OSError, RecordsUnavailable):  # if this front is stopping, the next is spared them
                journal.save()
                self._count(journal)
        if self._should_run():
            self._patiently(journal.save)
            assert journal.counts.total() == self._batch.total, "a line has no result"

    def _checkpoint(self, feeder: Feeder, journal: Journal) -> None:
        """Saves the results and then the counts, and reads the batch's status."""
        settings, obstacle = self._gateway.settings.current, feeder.obstacle
        stop = None if settings.batches.enabled else storage.turned_off().message
        try:
            journal.save()
        except OSError as error:
            stop = self._tasks.fault(error).message
        with contextlib.suppress(RecordsUnavailable):  # lines go on, as live requests do
            self._count(journal)
            stop = stop or storage.lack_of_room(self._records, self._batch.client, settings)
            self._holder.set(hold_reason=stop or (obstacle.message if obstacle else None))
            if obstacle and obstacle.code == "revoked_key":
                self._holder.change(lambda batch: _advanced(batch, "cancelling"))
        feeder.may_go_on.clear() if stop else feeder.may_go_on.set()

    def _report_the_rest(self, journal: Journal) -> None:
        journal.save()
        if journal.counts.total() == self._batch.total:
            return
        ending = "cancelled" if self._batch.status == "cancelling" else "expired"
        for request, (_, _, data) in enumerate(requests_in(self._input())):
            if not journal.has(request):
                result = not_run(read_line(data, self._batch.endpoint), ending)
                journal.add(request, Verdict.NOT_RUN, result, Usage(), [])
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
                batch.moved_to("cancelled" if batch.status == "cancelling" else unless_cancelled),
                output_file_id=output.id if output else None,
                error_file_id=errors.id if errors else None,
                bytes=0,
                hold_reason=None,
            )

        self._count(journal, ended, [file for file in (output, errors) if file])

    def _export(self, journal: Journal, name: str, *verdicts: Verdict) -> File | None:
        if not any(journal.counts[verdict] for verdict in verdicts):
            return None
        batch, path = self._batch, f"{self._batch.id}/{self._holder.name}.{name}"
        size, now = self._patiently(lambda: journal.export(path, *verdicts)), int(time.time())
        return File(
            id=File.new_id(),
            client=batch.client,
            user=batch.user,
            created=now,
            kept_until=now + batch.output_seconds,
            bytes=size,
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
        self._holder.set(is_finished=True, kept_until=kept_until)
        log.info(
            "%s of %s: %s, %d of %d lines answered", batch.id, batch.client, batch.status, batch.completed, batch.total
        )


def _advanced(batch: Batch, status: str) -> Batch:
    """A status follows only those that come before it, so a cancel that came meanwhile stands."""
    earlier = ("validating",) if status == "in_progress" else ("validating", "in_progress")
    return batch.moved_to(status) if batch.status in earlier else batch


def _finalizing(batch: Batch) -> Batch:
    if batch.status == "validating":  # Redis has lost its start, so the next holder must make that again
        raise TakenOver
    return dataclasses.replace(_advanced(batch, "finalizing"), hold_reason=None)
