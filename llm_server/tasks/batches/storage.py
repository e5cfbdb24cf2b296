"""How much may be stored and for how long, and the removal of what is past its time."""

import time

from llm_server.protocol.errors import ApiError, bad_field
from llm_server.settings.model import MEGABYTE, Settings
from llm_server.tasks.batches.folder import Folder
from llm_server.tasks.batches.records import Batch, BatchRecords, Entry, File, Room

DAY = 86400


def turned_off() -> ApiError:
    return ApiError(403, "The admin has turned files and batches off (batches.enabled).", "batches_disabled")


def kept_seconds(settings: Settings, asked: int | None = None, field: str = "") -> int:
    """How long a file is kept. A client may ask for less than the setting."""
    if asked is not None and asked < 1:
        raise bad_field(field, "must be at least 1")
    most = max(1, int(settings.batches.keep_days * DAY))
    return min(asked or most, most)


def add(records: BatchRecords, entry: Entry, settings: Settings) -> None:
    """Stores a new entry, or raises ApiError if there is no room for it."""
    if full := records.add(entry, _room(settings)):
        raise ApiError(413, _explain(full, settings), "storage_limit_exceeded")


def lack_of_room(taken: Room, settings: Settings) -> str | None:
    full = (name for name, used, most in zip(Room._fields, taken, _room(settings), strict=True) if used > most)
    return next((_explain(name, settings) for name in full), None)


def _room(settings: Settings) -> Room:
    return Room(settings.batches.max_mb_per_client * MEGABYTE, settings.batches.max_mb * MEGABYTE)


def _explain(full: str, settings: Settings) -> str:
    limits = settings.batches
    if full == "client_room":
        return (
            f"Your files may take up {limits.max_mb_per_client:g} MB (batches.max_mb_per_client). Delete some. "
            "A finished batch also takes a little room until it expires (batches.keep_days)."
        )
    return f"The server's {limits.max_mb:g} MB for files are taken (batches.max_mb). Delete some, or ask the admin."


def remove(records: BatchRecords, folder: Folder, entry: File | Batch) -> None:
    """Removes the record, and then what is on the disk. Should that fail, `remove_strays` finds it."""
    if records.remove(entry):
        folder.remove(entry.path if isinstance(entry, File) else entry.id)


def remove_overdue(records: BatchRecords, folder: Folder) -> None:
    if not (overdue := records.overdue()):
        return
    needed = {name for batch in records.unfinished() for name in (batch.id, batch.input_file_id)}
    for entry in overdue:
        if entry.id not in needed:
            remove(records, folder, entry)


def remove_strays(records: BatchRecords, folder: Folder, settings: Settings) -> None:
    """Removes what has lost its record, once it would have expired in any case."""
    for name in folder.untouched_since(time.time() - kept_seconds(settings)):
        if not records.has(name):
            folder.remove(name)
