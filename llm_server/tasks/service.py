"""What all tasks in one front process share: their records, their folder, their leases, and the removal of the old."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from gevent import GreenletExit
from gevent.event import Event
from gevent.lock import RLock

from llm_server.accounts.records.store import RecordsUnavailable
from llm_server.gateway.core import Gateway
from llm_server.protocol.errors import ApiError
from llm_server.runtime.loops import start_loop
from llm_server.tasks.folder import Folder, Memory, Place
from llm_server.tasks.leases import Leases
from llm_server.tasks.records import Batch, Changes, Entry, File, Items, Records, Room, Segment, StoredResponse, Task
from llm_server.telemetry.outcome import Outcome

log = logging.getLogger(__name__)

SWEEP_SECONDS, STRAY_SECONDS = 5, 3600
NOT_SHARED = "Fronts must share batches.folder."


class Tasks:
    def __init__(self, gateway: Gateway) -> None:
        self.gateway = gateway
        self.records = Records(gateway.records.store)
        self.folder = Folder(gateway.settings.current)
        self.leases = Leases(gateway, self.records.unfinished_ids, self._resume)
        self.resumers: dict[type[Task], Callable[[Any], None]] = {}  # each carries on an unfinished task of its kind
        self.has_migrated = Event()  # what 0.2.0 kept elsewhere has been moved here
        self.evicting = RLock()  # two at once would each make the same room
        self._memory = Memory(gateway.link)
        self._leftovers: dict[str, Entry] = {}  # by id. Their files may be there without a record
        self._unrecorded: set[str] = set()  # those of them that had none at the last look
        self._last_fault: str | None = None
        gateway.on_start.append(self._start)

    def _start(self) -> None:
        start_loop("Expiring what is stored", self._remove_overdue, SWEEP_SECONDS, expected=(RecordsUnavailable,))
        start_loop("Removing leftovers", self._remove_leftovers, SWEEP_SECONDS, expected=(RecordsUnavailable,))
        start_loop("Removing stray files", self._remove_strays, STRAY_SECONDS, expected=(RecordsUnavailable,))

    def _resume(self, task_id: str) -> None:
        if (task := self.records.get(Task, task_id)) and not task.is_finished:
            self.resumers[type(task)](task)

    def place_of(self, entry: Items) -> Place:
        return self.folder if entry.is_on_disk else self._memory

    def fault(self, error: OSError) -> ApiError:
        """What a client is told about a fault of the folder. The admin is told too, once."""
        is_missing = isinstance(error, FileNotFoundError)
        problem = f"A file is missing. {NOT_SHARED}" if is_missing else f"{error.strerror}."
        if problem != self._last_fault:
            log.warning("Cannot use %s (batches.folder): %s", self.folder.root, problem)
        self._last_fault = problem
        if is_missing:
            return ApiError(500, f"This front cannot find a stored file. {NOT_SHARED}", "file_missing")
        return ApiError(507, f"The server cannot use batches.folder: {problem} Tell the admin.", "storage_failed")

    def remove(self, entry: Entry) -> bool:
        """Removes an entry, and the segments that only it needed. False if it has changed, or is needed.

        The record goes first. Should this front die before the files go, `_remove_strays` finds them.
        """
        if not self._remove_one(entry):
            return False
        needs = entry.needs
        while needs:
            needs = [
                need for each in self.records.read(Segment, needs) if self._remove_one(each) for need in each.needs
            ]
        return True

    def _remove_one(self, entry: Entry) -> bool:
        is_removed = self.write([(entry, None)])
        if is_removed and not self.remove_files(entry):
            self._leftovers[entry.id] = entry
        return is_removed

    def write(self, changes: Changes, room: Room | None = None, outcomes: Sequence[Outcome] = ()) -> bool:
        """`Records.write`, for entries that have files. If it gets no answer, those left without a record go soon."""
        try:
            return self.records.write(changes, room, outcomes)
        except (RecordsUnavailable, GreenletExit):
            self._leftovers |= {entry.id: entry for change in changes for entry in change if entry}
            raise

    def remove_files(self, entry: Entry) -> bool:
        """False if the folder fails."""
        try:
            if isinstance(entry, StoredResponse) and not entry.is_on_disk:
                for path in {entry.request_path, entry.queued_path, entry.log, entry.path}:
                    self._memory.remove(path)
            else:
                self.folder.remove(entry.path if isinstance(entry, File) else entry.id)
        except OSError as error:
            self.fault(error)
            return False
        return True

    def _remove_leftovers(self) -> None:
        """A record must be missing twice, since a write that timed out may still be on its way."""
        for entry in list(self._leftovers.values()):
            if isinstance(entry, StoredResponse) and not self.has_migrated.is_set():
                continue  # the migration's next try writes the same files
            if not self.records.has(entry.id):
                if entry.id not in self._unrecorded:
                    self._unrecorded.add(entry.id)
                    continue
                if not self.remove_files(entry):
                    continue
            del self._leftovers[entry.id]
            self._unrecorded.discard(entry.id)

    def _remove_overdue(self) -> None:
        kept = 0
        while overdue := self.records.overdue(kept):
            needed = {name for batch in self.records.unfinished_batches() for name in (batch.id, batch.input_file_id)}
            kept += sum(entry.id in needed or not self.remove(entry) for entry in overdue)

    def _remove_strays(self) -> None:
        """Removes what has lost its record, once it would have expired in any case."""
        settings = self.gateway.settings.current
        for name, written in self.folder.ages().items():
            is_batches = name.startswith((File.ID_PREFIX, Batch.ID_PREFIX))
            hours = settings.batches.keep_days * 24 if is_batches else settings.responses.keep_hours
            if time.time() > written + hours * 3600 and not self.records.has(name):
                self.folder.remove(name)
