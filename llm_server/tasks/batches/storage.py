"""How much may be stored in files and batches, and for how long."""

from llm_server.protocol.errors import ApiError, bad_field
from llm_server.settings.model import MEGABYTE, Settings
from llm_server.tasks.records import FILES_BOOK, Entry, NoRoom, Records, Room

DAY = 86400


def turned_off() -> ApiError:
    return ApiError(403, "The admin has turned files and batches off (batches.enabled).", "batches_disabled")


def kept_seconds(settings: Settings, asked: int | None = None, field: str = "") -> int:
    """How long a file is kept. A client may ask for less than the setting."""
    if asked is not None and asked < 1:
        raise bad_field(field, "must be at least 1")
    most = max(1, int(settings.batches.keep_days * DAY))
    return min(asked or most, most)


def add(records: Records, entry: Entry, settings: Settings) -> None:
    """Stores a new entry, or raises ApiError if there is no room for it."""
    try:
        records.write([(None, entry)], _room(settings))
    except NoRoom as error:
        raise ApiError(413, _explain(error.args[0], settings), "storage_limit_exceeded") from None


def lack_of_room(records: Records, client: str, settings: Settings) -> str | None:
    full = records.lacking(FILES_BOOK, client, _room(settings))
    return full and _explain(full, settings)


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
